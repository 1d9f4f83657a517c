"""Text columns as the embeddings of a pretrained sentence model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tmlc_dist.data.encoders.pretrained import PretrainedEncoder

# Fraction of the window that a chunk fills, since the ends of a chunk may be tokenized differently than in the text.
_CHUNK_FILL = 0.9


@dataclass(frozen=True)
class EmbeddingEncoder(PretrainedEncoder):
    is_chunked: bool = False  # False in format 2 models, which truncate a long text

    kind = "embedding"
    description = "sentence embeddings"
    example_value = "a"
    extra, flag, batch_size = "embeddings", "--embed", 512

    @property
    def method_version(self) -> int:
        return int(self.is_chunked)

    def read_content(self, value: str) -> bytes:
        return value.encode(errors="replace")

    def _list_repositories(self) -> list[str]:
        return [self.model] if "/" in self.model else [f"sentence-transformers/{self.model}", self.model]

    def _create_backbone(self, name: str, revision: str | None, device: str | None) -> SentenceBackbone:
        from sentence_transformers import SentenceTransformer

        return SentenceBackbone(SentenceTransformer(name, revision=revision, device=device), self.is_chunked)

    def describe_input(self) -> dict[str, Any]:
        return super().describe_input() | {"kind": "text"}


class SentenceBackbone:
    def __init__(self, model: Any, is_chunked: bool) -> None:
        self._model, self._window = model, math.inf  # tokens of text per forward pass
        if is_chunked and hasattr(model[0], "auto_model"):  # only a transformer has a window
            prompt = model.prompts.get(model.default_prompt_name) or ""
            self._window = model.max_seq_length - len(model.tokenizer(prompt)["input_ids"])

    def prepare_input(self, content: bytes) -> list[tuple[str, int]]:
        """Split a text into chunks of nearly equal length that fit the window, and return each with its weight."""
        text = content.decode()
        if len(content) < self._window:  # a token has at least one byte
            return [(text, 1)]
        tokens = self._model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [start for start, _ in tokens["offset_mapping"]]
        if len(starts) <= self._window:
            return [(text, 1)]
        chunk_count = math.ceil(len(starts) / (_CHUNK_FILL * self._window))
        edges, starts = [len(starts) * i // chunk_count for i in range(chunk_count + 1)], [*starts, len(text)]
        return [(text[starts[low] : starts[high]], high - low) for low, high in pairwise(edges)]

    def embed_inputs(self, inputs: Sequence[list[tuple[str, int]]]) -> np.ndarray:
        """Average each text's chunks. The mean is rescaled to their mean norm, or long texts would have small ones."""
        vectors = self._model.encode([text for chunks in inputs for text, _ in chunks], show_progress_bar=False)
        offsets = np.cumsum([0, *map(len, inputs)])
        rows = vectors[offsets[:-1]].astype(np.float32)
        for row in np.flatnonzero(np.diff(offsets) > 1).tolist():
            chunk_vectors, weights = vectors[offsets[row] : offsets[row + 1]], [weight for _, weight in inputs[row]]
            mean = np.average(chunk_vectors, 0, weights)
            rows[row] = mean * np.linalg.norm(chunk_vectors, axis=1).mean() / (np.linalg.norm(mean) or 1)
        return np.asarray(rows)
