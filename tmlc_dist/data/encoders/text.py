"""Text columns as hashed n-gram counts. Hashing needs no vocabulary, so the model stores no text."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import Any, Self

import numpy as np

from tmlc_dist.data.encoders.base import Cells, ColumnEncoder, list_sample_texts
from tmlc_dist.data.encoders.embedding import EmbeddingEncoder
from tmlc_dist.data.matrices import Matrix, convert_matrix, create_csr, insert_absent_rows
from tmlc_dist.data.spec import Dialect, ReadOptions
from tmlc_dist.data.validation import RowDescriber

HASHED_WIDTH = 2**16
_WORD = re.compile(r"\w+")
# Scripts without spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_SAMPLE_SIZE = 1000


def is_prose(values: Collection[object] | np.ndarray, min_words: int = 3) -> bool:
    """Whether `values` are sentences: at least `min_words` words long on average."""
    texts = [str(value) for value in islice(values, _SAMPLE_SIZE) if value is not None]
    # A Chinese or Thai character takes three bytes, and three characters count as a word.
    word_counts = [max(len(text.split()), 0 if text.isascii() else len(text.encode()) / 9) for text in texts]
    return bool(word_counts) and sum(word_counts) >= min_words * len(word_counts)


def format_whole_text_name(column: str) -> str:
    """Return the name under which a text's attribution is reported if its words are unknown. No word can equal it."""
    return f"({column} as a whole)"


@dataclass(frozen=True)
class NgramEncoder(ColumnEncoder):
    description = "free text (--category changes it)"
    example_value = "a"
    has_dedicated_view = is_sparse = outputs_token_counts = True

    @property
    def feature_names(self) -> None:
        return None

    @property
    def width(self) -> int:
        return HASHED_WIDTH

    @abstractmethod
    def _count_ngrams(self, texts: list[str]) -> Matrix:
        """Return the (texts, width) counts."""

    @abstractmethod
    def _tokenize_text(self, text: str) -> list[str]:
        """Split `text` into tokens whose `_hash_tokens` rows sum to its `_count_ngrams` row."""

    @abstractmethod
    def _hash_tokens(self, tokens: list[str]) -> Matrix:
        """Return the (tokens, width) counts."""

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> Matrix:
        values = self.parse_values(cells)
        present = values.astype(bool)
        counts = self._count_ngrams(values[present].tolist()) if present.any() else (0, self.width)
        return insert_absent_rows(create_csr(counts), present)

    def sum_attributions(self, features: Matrix, attributions: Matrix, values: np.ndarray) -> tuple[np.ndarray, Matrix]:
        """Divide a feature's attribution equally among the n-grams hashed to it, and a token's among its words."""
        attributions = convert_matrix(attributions, sparse=True)
        tokens, token_counts = _count_tokens((text or "" for text in values), self._tokenize_text)
        uses = token_counts.tocoo()  # one entry per row and distinct token
        token_features = create_csr(self._hash_tokens(tokens) if tokens else (0, self.width))
        per_ngram = create_csr(attributions.multiply(create_csr(features).power(-1)))
        ngrams = token_features[uses.col].tocoo()
        weights = ngrams.data * per_ngram[uses.row[ngrams.row], ngrams.col] if ngrams.nnz else ngrams.data
        per_use = np.bincount(ngrams.row, weights, uses.nnz) * uses.data

        words = [_WORD.findall(token) or [token] for token in tokens]
        word_counts = np.array(list(map(len, words)), int)
        all_words = np.array([*chain.from_iterable(words), format_whole_text_name(self.column)], object)
        names, codes = np.unique(all_words, return_inverse=True)
        word_fractions = create_csr(
            (np.repeat(1 / word_counts, word_counts), codes[:-1], np.r_[0, word_counts.cumsum()]),
            shape=(len(tokens), len(names)),
        )
        textless = np.flatnonzero([text is None for text in values])
        whole_texts = create_csr(
            (attributions.sum(1)[textless], (textless, np.full(len(textless), codes[-1]))),
            shape=(len(values), len(names)),
        )
        sums = create_csr((per_use, (uses.row, uses.col)), shape=uses.shape) @ word_fractions + whole_texts
        used = np.unique(sums.indices)
        return names[used], create_csr(sums[:, used])

    def describe_input(self) -> dict[str, Any]:
        return super().describe_input() | {"kind": "text"}


@dataclass(frozen=True)
class WordEncoder(NgramEncoder):
    """Counts of words and word pairs."""

    splits_characters: bool = False  # each character of a script without spaces is a word

    kind = "words"
    spec_key = "text"

    def inspect_column(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        texts = next(filter(None, map(list_sample_texts, batches)), [])
        return replace(self, splits_characters=any(map(re.compile(f"[{_UNSPACED}]").search, texts)))

    def expand_views(self, view_name: str, options: ReadOptions) -> dict[str, ColumnEncoder]:
        encoders: list[ColumnEncoder] = [self, CharacterEncoder(self.column)]
        if options.embed:
            encoders.append(EmbeddingEncoder(self.column, options.embed, 0, is_chunked=True).pin_model())
        return {f"{view_name}_{encoder.kind}": encoder for encoder in encoders}

    @property
    def _vectorizer(self) -> Any:
        pattern = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+" if self.splits_characters else _WORD.pattern
        return _create_vectorizer(ngram_range=(1, 2), token_pattern=pattern)

    def _count_ngrams(self, texts: list[str]) -> Matrix:
        return self._vectorizer.transform(texts)

    def _tokenize_text(self, text: str) -> list[str]:
        return list(self._vectorizer.build_analyzer()(text))

    def _hash_tokens(self, tokens: list[str]) -> Matrix:
        from sklearn.feature_extraction import FeatureHasher

        return FeatureHasher(self.width, input_type="string", alternate_sign=False).transform([t] for t in tokens)


@dataclass(frozen=True)
class CharacterEncoder(NgramEncoder):
    """Counts of character 3- to 5-grams within whitespace-delimited tokens."""

    kind = "characters"

    def _count_ngrams(self, texts: list[str]) -> Matrix:
        # No n-gram spans whitespace, so each distinct token is hashed once, which is several times faster.
        tokens, token_counts = _count_tokens(texts, str.split)
        return token_counts @ self._hash_tokens(tokens)

    def _tokenize_text(self, text: str) -> list[str]:
        return text.lower().split()

    def _hash_tokens(self, tokens: list[str]) -> Matrix:
        return _create_vectorizer(analyzer="char_wb", ngram_range=(3, 5)).transform(tokens)


@cache
def _create_vectorizer(**options: Any) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    return HashingVectorizer(n_features=HASHED_WIDTH, alternate_sign=False, norm=None, dtype=np.float32, **options)


def _count_tokens(texts: Iterable[str], tokenize: Callable[[str], list[str]]) -> tuple[list[str], Matrix]:
    """Return the distinct tokens and their (texts, tokens) counts."""
    indices: dict[str, int] = {}
    codes = [[indices.setdefault(token, len(indices)) for token in tokenize(text)] for text in texts]
    offsets = np.cumsum([0, *map(len, codes)])
    entries = np.ones(offsets[-1]), np.fromiter(chain.from_iterable(codes), int), offsets
    return list(indices), create_csr(entries, shape=(len(codes), len(indices)))
