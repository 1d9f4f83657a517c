"""Concatenating sources, and reading a source's rows into matrices."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import accumulate
from typing import Self

import numpy as np

from tmlc_dist.data.matrices import Matrix, stack_rows
from tmlc_dist.data.source import Batch, KeyRole, Source, ViewRequest, find_overlapping_parts, locate_row
from tmlc_dist.data.spec import DatasetOptions
from tmlc_dist.data.validation import check_memory_available, get_missing_mask
from tmlc_dist.data.values import is_row_counter, normalize_labels, unify_key_types


class StackedSource(Source):
    """The concatenated parts of a predefined split, which are named train, validation or test."""

    def __init__(
        self,
        name: str,
        named_parts: Iterable[tuple[str, Source]],
        options: DatasetOptions | None = None,
        has_final_labels: bool = True,
    ) -> None:
        parts = dict(named_parts)
        first_part = next(iter(parts.values()))
        self.name, self.schema, self.roles = name, first_part.schema, first_part.roles
        self._part_names, self._options = list(parts), options or DatasetOptions()
        self._has_final_labels = has_final_labels
        self.parts = [part.align_to(self.schema) for part in parts.values()]
        self._offsets = [0, *accumulate(part.n_rows for part in self.parts)]
        self.n_rows = self._offsets[-1]
        self.ignored = tuple(dict.fromkeys(column for part in self.parts for column in part.ignored))
        self.in_memory = all(part.in_memory for part in self.parts)
        self.has_labels = any(part.has_labels for part in self.parts)
        self.has_ids = all(p.has_ids for p in self.parts) and not all(is_row_counter(p.get_ids()) for p in self.parts)
        notes = [note for part in self.parts for note in part.notes]
        notes += ["The validation rows count as training rows."] * ("validation" in parts)
        self._cache["get_key", "label"] = self._read_labels(notes)
        self.notes = tuple(dict.fromkeys(notes))

    def _read_key_per_part(self, role: KeyRole) -> list[np.ndarray]:
        keys = [part.get_key(role) for part in self.parts]
        return [np.full(part.n_rows, None) if key is None else key for part, key in zip(self.parts, keys, strict=True)]

    def _read_labels(self, notes: list[str]) -> np.ndarray | None:
        if not self.has_labels:
            return None
        columns = self._read_key_per_part("label")
        if self._part_names[-1] == "test" and (columns[-1] == -1).all() and not (columns[0] == -1).any():
            columns[-1] = np.full(len(columns[-1]), None)  # Hugging Face masks the test labels with -1
        return np.concatenate(normalize_labels(columns, self._options, self._has_final_labels, notes))

    def _read_key(self, role: KeyRole) -> np.ndarray | None:
        if role == "label":
            return self._read_labels([])
        if role == "test":
            return np.repeat([name == "test" for name in self._part_names], np.diff(self._offsets))
        column = np.concatenate(unify_key_types(self._read_key_per_part(role)))
        return column if (self.has_ids if role == "id" else not get_missing_mask(column).all()) else None

    def describe_row(self, row: int) -> str:
        index, part_row = locate_row(self._offsets, row)
        return self.parts[index].describe_row(part_row)

    def get_boundaries(self) -> list[int]:
        pairs = zip(self._offsets, self.parts, strict=False)
        return sorted({offset + edge for offset, part in pairs for edge in part.get_boundaries()})

    def reencode_views(self, requests: Sequence[ViewRequest]) -> Self:
        source = copy(self)
        source.parts = [part.reencode_views(requests) for part in self.parts]
        source.schema = source.parts[0].schema
        return source

    def iter_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        for index, low, high in find_overlapping_parts(self._offsets, start, self.n_rows if stop is None else stop):
            for batch in self.parts[index].iter_batches(low, high):
                yield Batch(self._offsets[index] + batch.start, batch.views)


def read_all_rows(source: Source) -> list[Matrix]:
    """Return each view as one matrix. Sparse views stay sparse."""
    dense_width = sum(view.width for view in source.schema if not view.sparse)
    check_memory_available(4 * source.n_rows * dense_width, source.name)
    matrices: list[Matrix] = [
        [] if view.sparse or view.holds_values else np.empty((source.n_rows, view.width), np.float32)
        for view in source.schema
    ]
    for batch in source.iter_batches():
        for matrix, rows in zip(matrices, batch.views, strict=True):
            if isinstance(matrix, list):
                matrix.append(rows)
            else:
                matrix[batch.start : batch.stop] = rows
    return [stack_rows(matrix) if isinstance(matrix, list) else matrix for matrix in matrices]


def read_rows(source: Source, rows: np.ndarray) -> list[Matrix]:
    """Return each view of `rows`, which must be ascending. Sections that contain none of them are not read."""
    chunks, sections = [], np.searchsorted(source.get_boundaries(), rows, "right")
    for run in np.split(rows, np.flatnonzero(np.diff(sections) > 1) + 1):
        for batch in source.iter_batches(int(run[0]), int(run[-1]) + 1):
            low, high = np.searchsorted(run, [batch.start, batch.stop])
            chunks.append([matrix[run[low:high] - batch.start] for matrix in batch.views])
    return [stack_rows(matrices) for matrices in zip(*chunks, strict=True)]
