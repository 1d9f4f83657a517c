"""Tables joined into one `Source`. It applies the annotated roles and infers none."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import accumulate, groupby
from typing import Self

import numpy as np

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.joining.derived_sources import read_all_rows
from tmlc_dist.data.joining.row_alignment import align_rows, merge_columns
from tmlc_dist.data.joining.table_source import TableSource
from tmlc_dist.data.joining.view_masks import read_presence_mask
from tmlc_dist.data.matrices import Matrix, insert_absent_rows, stack_rows
from tmlc_dist.data.schema import check_schema
from tmlc_dist.data.source import Batch, KeyRole, Source, ViewRequest, locate_row
from tmlc_dist.data.spec import DatasetOptions
from tmlc_dist.data.splitting.event_times import hash_event_times, read_ordering_times
from tmlc_dist.data.splitting.predefined_split import describe_unused_split, parse_split_column
from tmlc_dist.data.validation import check_memory_available
from tmlc_dist.data.values import MISSING_TOKENS, normalize_labels


class JoinedSource(Source):
    """A table whose rows are in sample order is streamed. Any other is loaded into memory."""

    def __init__(
        self, name: str, tables: list[AnnotatedTable], options: DatasetOptions, report_join_method: bool = True
    ) -> None:
        self.name, self._options = name, options
        self._tables = tables = sorted(tables, key=lambda annotated: not annotated.views)
        self._view_tables = [annotated for annotated in tables if annotated.views]  # one per entry of `parts`
        self.schema = tuple(view for annotated in tables for view in annotated.views)
        check_schema(self.schema, name)
        notes = [note for annotated in tables for note in (*annotated.table.notes, *annotated.notes)]
        alignment, self._id_prefixes = align_rows(tables, options, notes, report_join_method)
        self.n_rows, self._alignment = len(alignment[tables[0]]), alignment if len(tables) > 1 else None
        self.parts = [TableSource(annotated.table, annotated.views) for annotated in self._view_tables]
        self._unordered = {t for t in self._view_tables if (np.diff(alignment[t][alignment[t] >= 0]) < 0).any()}
        for annotated, part in zip(self._view_tables, self.parts, strict=True):
            if annotated in self._unordered and not all(other.table.in_memory for other in tables):
                check_memory_available(part.n_rows * part.row_bytes, f"{part.name}, whose rows are in another order,")
        self.in_memory = all(annotated.table.in_memory for annotated in self._view_tables)
        self.has_labels = any(annotated.label for annotated in tables)
        self.has_ids = any(annotated.id and not annotated.joins_on for annotated in tables)
        self.roles = {
            role: _describe_column_origin(annotated, getattr(annotated, role), is_only_table=len(tables) == 1)
            for annotated in reversed(tables)
            for role in ("label", "id", "group", "time")
            if getattr(annotated, role)
        }
        if self._id_prefixes is not None:
            self.roles.setdefault("group", f"the first {options.id_prefix} characters of the id")
        self.ignored = tuple(dict.fromkeys(c for t in tables for c in (*t.table.excluded, *_list_unused_columns(t))))
        if (split_columns := [t.split for t in tables if t.split]) and self.get_key("test") is None:
            self.ignored += tuple(split_columns)
            notes.append(describe_unused_split(split_columns))
        self._presence_mask = read_presence_mask(alignment, self.schema, notes)
        self._cache["get_key", "label"] = self._read_labels(notes)
        self.notes = tuple(dict.fromkeys(notes))

    def _merge_key_columns(self, role: str, columns: list[tuple[AnnotatedTable, np.ndarray]]) -> np.ndarray | None:
        if not columns or self._alignment is None:
            return columns[0][1] if columns else None
        return merge_columns(role, columns, self._alignment, require_equal=role != "id")

    def _read_labels(self, notes: list[str]) -> np.ndarray | None:
        columns = {annotated: annotated.get_values(annotated.label) for annotated in self._tables if annotated.label}
        is_final = all(annotated.table.has_final_labels for annotated in columns)
        labels = normalize_labels(list(columns.values()), self._options, is_final, notes)
        return self._merge_key_columns("label", list(zip(columns, labels, strict=True)))

    def _read_key(self, role: KeyRole) -> np.ndarray | None:
        tables = self._tables
        if role == "label":
            return self._read_labels([])
        if role == "id":
            return self._merge_key_columns(role, [(t, t.get_values(t.id)) for t in tables if t.id and not t.joins_on])
        if role == "group":
            groups = self._merge_key_columns(role, [(t, t.get_values(t.group)) for t in tables if t.group])
            if groups is not None and groups.dtype.kind in "OU":
                groups = np.array([None if group in MISSING_TOKENS else group for group in groups.tolist()], object)
            return self._id_prefixes if groups is None else groups
        if role == "timestamp":
            columns = [(t, read_ordering_times(t.table, t.time, t.spec.date_order)) for t in tables if t.time]
            return self._merge_key_columns("id", columns)
        if role == "time":
            times = {t: hash_event_times(t.table, _list_time_candidates(t)) for t in tables}
            return self._merge_key_columns("id", [(t, hashes) for t, hashes in times.items() if hashes is not None])
        masks = {t: parse_split_column(t.get_values(t.split), t.split, t.table.describe_row) for t in tables if t.split}
        test_mask = self._merge_key_columns("split", [(t, mask) for t, mask in masks.items() if mask is not None])
        return None if test_mask is None else test_mask.astype(bool)

    def describe_row(self, row: int) -> str:
        """Describe the sample's row in the table of labels, or else in the first table that contains the sample."""
        if self._alignment is None:
            return self._tables[0].table.describe_row(row)
        annotated = next(t for t in sorted(self._tables, key=lambda t: not t.label) if self._alignment[t][row] >= 0)
        return annotated.table.describe_row(int(self._alignment[annotated][row]))

    def get_boundaries(self) -> list[int]:
        """Use the part with the fewest boundaries, which would otherwise decode the most rows repeatedly."""
        if self._unordered:
            return [0, self.n_rows]
        boundaries = min((part.get_boundaries() for part in self.parts), key=len)
        return sorted({*(edge for edge in boundaries if edge < self.n_rows), self.n_rows})

    def reencode_views(self, requests: Sequence[ViewRequest]) -> Self:
        offsets = [0, *accumulate(len(part.schema) for part in self.parts)]
        source, parts = copy(self), {}
        for i, part_requests in groupby(requests, lambda request: locate_row(offsets, request[0])[0]):
            part_views = [(index - offsets[i], view) for index, view in part_requests]
            parts[self._view_tables[i]] = self.parts[i].reencode_views(part_views)
        source._view_tables, source.parts, source._cache = list(parts), list(parts.values()), self._cache
        source.schema = tuple(view for _, view in requests)
        if self._presence_mask is not None:
            source._presence_mask = self._presence_mask[:, [index for index, _ in requests]]
        return source

    def iter_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        read_batches = self.parts[0].iter_batches if self._alignment is None else self._iter_joined_batches
        for batch in read_batches(start, stop):
            if self._presence_mask is not None:
                pairs = zip(batch.views, self._presence_mask[batch.start : batch.stop].T, strict=True)
                batch = Batch(batch.start, [insert_absent_rows(matrix[present], present) for matrix, present in pairs])
            yield batch

    def _iter_joined_batches(self, start: int, stop: int | None) -> Iterator[Batch]:
        ranges = list(self.iter_batch_ranges(start, stop))
        streams = [self._iter_table_views(*pair, ranges) for pair in zip(self._view_tables, self.parts, strict=True)]
        for (batch_start, _), *part_views in zip(ranges, *streams, strict=True):
            yield Batch(batch_start, [matrix for matrices in part_views for matrix in matrices])

    def _iter_table_views(
        self, annotated: AnnotatedTable, part: Source, ranges: list[tuple[int, int]]
    ) -> Iterator[list[Matrix]]:
        """Yield the views of one table for each range of samples."""
        assert self._alignment is not None
        table_rows, cache_key = self._alignment[annotated], ("all_rows", annotated, part.schema)
        if annotated in self._unordered and cache_key not in self._cache:
            self._cache[cache_key] = Batch(0, read_all_rows(part))
        batch: Batch | None = self._cache.get(cache_key)
        batches: Iterator[Batch] | None = None
        for start, stop in ranges:
            present = table_rows[start:stop] >= 0
            pending, chunks = table_rows[start:stop][present], []
            while len(pending):
                if batch is None or pending[0] >= batch.stop:
                    batches = batches or part.iter_batches(int(pending[0]))
                    batch = next(batches)
                    continue
                rows = pending[: np.count_nonzero(pending < batch.stop)] - batch.start
                indexer = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows  # a slice avoids a copy
                chunks.append([matrix[indexer] for matrix in batch.views])
                pending = pending[len(rows) :]
            matrices = [insert_absent_rows(stack_rows(view), present) for view in zip(*chunks, strict=True)]
            yield matrices or [view.create_absent_rows(stop - start) for view in part.schema]


def _describe_column_origin(annotated: AnnotatedTable, column: str, is_only_table: bool) -> str:
    table = annotated.table
    if table.settings.get("samples") == "columns" and column == annotated.id:
        return f"the header of {table.name}"
    return (repr(column) if table.has_names else f"column {column}") + ("" if is_only_table else f" in {table.name}")


def _list_unused_columns(annotated: AnnotatedTable) -> list[str]:
    used = {column for columns in annotated.views.values() for column in columns}
    unassigned = (column for column in annotated.get_unassigned_columns() if column not in used)
    return [*annotated.ignored, *unassigned]


def _list_time_candidates(annotated: AnnotatedTable) -> list[str]:
    """Return the unused and the date columns. The features of a date do not identify it."""
    views = annotated.views.items()
    dates = (c for view, columns in views for e, c in zip(view.encoders, columns, strict=False) if e.kind == "date")
    return [*_list_unused_columns(annotated), *dates]
