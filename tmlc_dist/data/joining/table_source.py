"""The views of one table as a `Source`, in the table's row order."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple, Self

from tmlc_dist.data.embedding.cache import CachedRows
from tmlc_dist.data.embedding.streaming import embed_locally
from tmlc_dist.data.encoders.base import Cells, ColumnEncoder
from tmlc_dist.data.encoders.encoding import encode_vectors, encode_view
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.formats.table import ColumnBatch, Table
from tmlc_dist.data.matrices import Matrix
from tmlc_dist.data.schema import View
from tmlc_dist.data.source import Batch, Embedder, Source, ViewRequest
from tmlc_dist.data.validation import RowDescriber

MAX_COUNT_CACHE_BYTES = 256 << 20
MAX_UNCACHED_ROWS = 32  # of a data frame. A shard for each small call of `predict` would fragment the cache


class _ViewColumns(NamedTuple):
    view: View
    columns: list[str]  # the table's names for `view.columns`, or one vector column
    stored_view: View | None  # the encoding of that vector column


class TableSource(Source):
    def __init__(self, table: Table, views: dict[View, list[str]]) -> None:
        self.name, self.schema, self.n_rows, self._table = table.name, tuple(views), table.n_rows, table
        self._views = [
            _ViewColumns(view, columns, view if table.kinds[columns[0]] == "vector" else None)
            for view, columns in views.items()
        ]
        self._embeddings: dict[ColumnEncoder, CachedRows] = {}  # shared with re-encoded copies
        self._max_batch_rows = super().batch_rows

    @property
    def batch_rows(self) -> int:
        """Re-encoded copies keep the original's batch size if they can, so that they hit its cache of counts."""
        return min(super().batch_rows, self._max_batch_rows)

    @property
    def is_parsed(self) -> bool:
        return self._table.is_parsed or any(view.dedicated_encoder for view in self.schema)

    def get_boundaries(self) -> list[int]:
        return self._table.get_boundaries()

    def reencode_views(self, requests: Sequence[ViewRequest]) -> Self:
        if list(requests) == list(enumerate(self.schema)):
            return self
        source = copy(self)
        source.schema, source._views, source._cache = tuple(view for _, view in requests), [], self._cache
        for index, view in requests:
            current, columns, stored_view = self._views[index]
            if stored_view is None and view.encoders:
                table_columns = dict(zip(current.columns, columns, strict=True))
                columns = [table_columns[column] for column in view.columns]
            # An equal view can differ in its encoders' notation, which must stay this table's.
            source._views.append(_ViewColumns(current if view == current else view, columns, stored_view))
        return source

    def precompute_embeddings(self, embedder: Embedder) -> None:
        for index, encoder in self._list_cached_encoders().items():
            if encoder not in self._embeddings:
                self._embeddings[encoder] = embedder(self._select_values(index))

    def _list_cached_encoders(self) -> dict[int, ColumnEncoder]:
        """Return the encoder of each view that is read from the embedding cache, by the view's index."""
        if self._table.in_memory and self.n_rows <= MAX_UNCACHED_ROWS:
            return {}
        return {
            index: encoder
            for index, (view, _, stored_view) in enumerate(self._views)
            if (encoder := view.dedicated_encoder)
            and encoder.pretrained_model
            and not (stored_view or view.holds_values)
        }

    def _select_values(self, index: int) -> Source:
        return self.reencode_views([(index, self.schema[index].to_value_view(self.schema[index].encoders))])

    def _open_embeddings(self, index: int, encoder: ColumnEncoder, start: int, stop: int) -> tuple[CachedRows, int]:
        """Return embeddings that cover the rows from `start` to `stop`, and the row at which they begin."""
        if (rows := self._embeddings.get(encoder)) and rows.is_readable:
            return rows, 0
        rows = embed_locally(self._select_values(index), start, stop)
        if stop - start == self.n_rows:
            self._embeddings[encoder] = rows
        return rows, start

    def iter_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        stop = self.n_rows if stop is None else min(stop, self.n_rows)
        if start >= stop:
            return
        cached = {i: self._open_embeddings(i, e, start, stop) for i, e in self._list_cached_encoders().items()}
        entries = [entry for index, entry in enumerate(self._views) if index not in cached]
        if entries:
            batches = self._iter_encoded_batches(entries, start, stop)
        else:
            batches = ((low, high, []) for low, high in self.iter_batch_ranges(start, stop))
        for low, high, matrices in batches:
            for index, (rows, first_row) in cached.items():
                matrices.insert(index, rows.read_rows(low - first_row, high - first_row))
            yield Batch(low, matrices)

    def _iter_encoded_batches(
        self, entries: list[_ViewColumns], start: int, stop: int
    ) -> Iterator[tuple[int, int, list[Matrix]]]:
        all_columns = list(dict.fromkeys(column for entry in entries for column in entry.columns))
        string_columns = {
            column
            for entry in entries
            for column, encoder in zip(entry.columns, entry.view.encoders, strict=False)
            if not encoder.is_identity
        }
        for cells in self._table.read_batches(all_columns, start, stop, self.batch_rows, string_columns):
            batch = Batch(start, [self._encode_batch(cells, start, *entry) for entry in entries])
            yield start, batch.stop, batch.views
            start = batch.stop

    def _encode_batch(
        self, cells: ColumnBatch, start: int, view: View, columns: list[str], stored_view: View | None
    ) -> Matrix:
        def describe_row(row: int) -> str:
            return self._table.describe_row(start + row)

        if stored_view and view.requires_reencoding(stored_view):
            return view.reencode_matrix(encode_vectors(stored_view, cells[columns[0]], describe_row), stored_view)
        if stored_view:
            return encode_vectors(view, cells[columns[0]], describe_row, stored_view)
        if isinstance(encoder := view.dedicated_encoder, ImageEncoder):  # only here can a string become a path
            values = encoder.parse_values(cells[columns[0]], self._table.get_directories(start))
            return encode_view(view, [values], describe_row)
        if view.holds_counts:
            return self._encode_counts(view, cells[columns[0]], start, describe_row)
        return encode_view(view, [cells[column] for column in columns], describe_row)

    def _encode_counts(self, view: View, cells: Cells, start: int, describe_row: RowDescriber) -> Matrix:
        """Hashing dominates the time of a pass, so up to MAX_COUNT_CACHE_BYTES of counts are cached."""
        key = (view, start, len(cells))
        if (counts := self._cache.get(key)) is None:
            counts = encode_view(view, [cells], describe_row)
            cache_bytes = sum(matrix.data.nbytes + matrix.indices.nbytes for matrix in [counts, *self._cache.values()])
            if cache_bytes <= MAX_COUNT_CACHE_BYTES:
                self._cache[key] = counts
        return counts
