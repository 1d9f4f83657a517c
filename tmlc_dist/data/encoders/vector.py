"""A vector of numbers that is written in one text cell, as pandas writes an embedding to CSV."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tmlc_dist.data.encoders.base import Cells, ColumnEncoder, factorize_cells, list_sample_texts
from tmlc_dist.data.spec import Dialect
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.errors import DataError

_WRAPPER = re.compile(r"(?:np\.float\d+|array|tensor)\(|dtype=[\w.]+")
_TO_SPACES = str.maketrans(dict.fromkeys("[](){},;|'", " "))
_SAMPLE_SIZE = 100


@dataclass(frozen=True)
class VectorEncoder(ColumnEncoder):
    dimension: int = 0

    kind = "vector"
    description = "vectors"
    spec_key = "vectors"
    has_dedicated_view = accepts_lists = True
    detection_priority = 2

    @classmethod
    def detect_column(cls, column: str, sample: Cells) -> Self | None:
        """Accept lists of numbers with fractions, or whole numbers in lists of one length that are not choices."""
        texts = list_sample_texts(sample[:_SAMPLE_SIZE])
        # NumPy abbreviates a long array with "...". It is detected, so that `transform` reports the lost values.
        vectors = [v for text in texts if (v := _parse_vector(text.replace("...", ""))) is not None and len(v) > 1]
        if len(vectors) <= 0.9 * len(texts):
            return None
        is_bracketed = all(text[-1] in "])}" for text in texts)
        has_fractions = any((vector % 1 > 0).any() for vector in vectors)
        length, count = Counter(map(len, vectors)).most_common(1)[0]
        has_one_length = count > 0.9 * len(vectors)
        has_repeats = length > 3 and any(len(set(vector)) < len(vector) for vector in vectors)
        is_vector = (is_bracketed and has_fractions) or (
            has_one_length and (is_bracketed or has_fractions or has_repeats)
        )
        return cls(column) if is_vector else None

    def inspect_column(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        """Use the modal length, so that an error names the ragged row even if it is the first."""
        texts = next(filter(None, map(list_sample_texts, batches)), [])[:_SAMPLE_SIZE]
        lengths = Counter(len(vector) for vector in map(_parse_vector, texts) if vector is not None and len(vector))
        return replace(self, dimension=max(lengths, key=lengths.__getitem__, default=1))

    @property
    def feature_names(self) -> None:
        return None

    @property
    def width(self) -> int:
        return self.dimension

    def parse_values(self, cells: Cells) -> np.ndarray:
        values, codes = factorize_cells(cells)
        return np.asarray(np.fromiter(values, object, len(values))[codes])

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> np.ndarray:
        values, codes = factorize_cells(cells)
        matrix = np.full((len(values), self.dimension), np.nan)
        for index, value in enumerate(values):
            vector = np.empty(0) if value is None else _parse_vector(str(value))
            if vector is None or (len(vector) != self.dimension and not np.isnan(vector).all()):
                problem = (
                    "is not a list of numbers" if vector is None else f"has {len(vector):,} values, not {self.width:,}"
                )
                raise DataError(
                    f"{describe_row(int((codes == index).argmax()))}, column {self.column!r}: {str(value)[:40]!r} "
                    f"{problem}. Write every vector in full, without '...', "
                    "and leave the cell empty for an absent view."
                )
            matrix[index] = vector if len(vector) == self.dimension else np.nan
        return matrix[codes]

    def describe_input(self) -> dict[str, Any]:
        return super().describe_input() | {"length": self.dimension}


def _parse_vector(text: str) -> np.ndarray | None:
    text = _WRAPPER.sub("", text) if ")" in text else text
    try:
        return np.array(text.replace("None", "nan").replace("null", "nan").translate(_TO_SPACES).split(), np.float64)
    except ValueError:
        return None
