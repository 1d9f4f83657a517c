"""`Source`, the interface through which a data set is read, and the wrappers that select its rows and views."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, wraps
from itertools import pairwise
from typing import Any, Literal, cast

import numpy as np

from tmlc_dist.data.embedding.cache import CachedRows
from tmlc_dist.data.encoders.base import MIN_GROUP_COUNT, ColumnEncoder
from tmlc_dist.data.encoders.fitting import MIN_UNKNOWN_VALUE_COUNT, fit_column_encoders, reject_recoded_columns
from tmlc_dist.data.joining.view_matching import ViewSelection, format_missing_columns, has_origin_conflict, match_views
from tmlc_dist.data.matrices import Matrix, select_columns
from tmlc_dist.data.schema import Schema, View
from tmlc_dist.data.spec import Spec, to_yaml
from tmlc_dist.data.validation import get_missing_mask, validate_ids, validate_labels
from tmlc_dist.errors import DataError

BATCH_BYTES = 32 << 20
_SPARSE_ROW_BYTES = 8 << 10  # an estimate that only sets the batch size

SINGLETON_GROUP_FORMAT = "(row {} alone)"  # the group of a row whose group cell is empty
KeyRole = Literal["label", "id", "group", "test", "time", "timestamp"]
type Embedder = Callable[[Source], CachedRows]  # its source has one view, of the parsed values of one column
type ViewRequest = tuple[int, View]  # an index into a schema, and that view or a re-encoding of its columns


@dataclass(frozen=True)
class Batch:
    """Consecutive rows from `start`: per view a float32 (rows, width) matrix with no infinite value.

    A row whose stored values are all NaN is an absent view, and any other NaN is a missing cell. The matrices may be
    read-only.
    """

    start: int
    views: list[Matrix]

    @property
    def stop(self) -> int:
        return self.start + int(self.views[0].shape[0])


def find_overlapping_parts(edges: Sequence[int], start: int, stop: int) -> list[tuple[int, int, int]]:
    """Return (part index, local start, local stop) for each part between `edges` that overlaps [start, stop)."""
    ranges = [(i, max(start, low) - low, min(stop, high) - low) for i, (low, high) in enumerate(pairwise(edges))]
    return [(i, low, high) for i, low, high in ranges if low < high]


def locate_row(edges: Sequence[int], row: int) -> tuple[int, int]:
    """Return the index of the part between `edges` that contains `row`, and the row's index within that part."""
    part = bisect_right(edges, row) - 1
    return part, row - edges[part]


def _cache_result[Method: Callable[..., Any]](method: Method) -> Method:
    @wraps(method)
    def call_cached(source: Source, *arguments: Any) -> Any:
        if (key := (method.__name__, *arguments)) not in source._cache:
            source._cache[key] = method(source, *arguments)
        return source._cache[key]

    return cast(Method, call_cached)


def _estimate_row_bytes(view: View) -> int:
    if view.holds_values:
        return sum(encoder.value_bytes for encoder in view.encoders)
    return min(4 * view.width, _SPARSE_ROW_BYTES) if view.sparse else 4 * view.width


class Source(ABC):
    """A data set that is read in batches. It is picklable, so that each worker can read its shard."""

    name: str
    schema: Schema
    n_rows: int
    ignored: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # messages about what was inferred
    missing_column_notes: tuple[str, ...] = ()  # those of `notes` about a model's columns that the data lacks
    roles: Mapping[str, str] = {}  # for the label, id and group, a description of the column
    resolved_spec: Spec | None = None  # for files, the spec that reproduces this source
    parts: Sequence[Source] = ()  # the sources that this one reads from
    in_memory: bool = False
    has_labels: bool = True
    has_ids: bool = False

    @cached_property
    def _cache(self) -> dict[tuple[Any, ...], Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": {}}

    @property
    def spec(self) -> str | None:
        """`resolved_spec` as YAML."""
        return to_yaml(self.resolved_spec) if self.resolved_spec else None

    @property
    def width(self) -> int:
        return sum(view.width for view in self.schema)

    @property
    def row_bytes(self) -> int:
        return sum(map(_estimate_row_bytes, self.schema))

    @property
    def batch_rows(self) -> int:
        return max(1, BATCH_BYTES // max(self.row_bytes, 1))

    @property
    def is_parsed(self) -> bool:
        """Whether every pass parses text, which is much slower than reading binary numbers."""
        return any(part.is_parsed for part in self.parts)

    @abstractmethod
    def iter_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """Yield rows [start, stop) in order, in batches of about BATCH_BYTES."""

    @_cache_result
    def get_key(self, role: KeyRole) -> np.ndarray | None:
        """Return each row's label, id, group or test flag, unvalidated and with None for an empty cell.

        "time" is a hash of all its dates and times, and "timestamp" the value of the time column as a number.
        """
        return self._read_key(role)

    def _read_key(self, role: KeyRole) -> np.ndarray | None:
        return None

    def describe_row(self, row: int) -> str:
        """Return the file and line of `row`, for a message."""
        return f"{self.name}, row {row}"

    @_cache_result
    def get_labels(self) -> np.ndarray:
        """Return one label per row, with its original value and type. An unlabelled row is an error."""
        if (labels := self.get_key("label")) is None:
            raise DataError(
                f"{self.name} has no label column. Name the column with --label (-1 is the last), or give a file of "
                "labels with --label-file. In Python, this requires y to be passed."
            )
        self.get_ids()  # rejects duplicate ids, which could cross a split
        return validate_labels(labels, self.describe_row)

    @_cache_result
    def get_ids(self) -> np.ndarray:
        """Return the id column, or else the row indices."""
        ids = self.get_key("id")
        return np.arange(self.n_rows) if ids is None else validate_ids(ids, self.describe_row)

    @_cache_result
    def get_groups(self) -> np.ndarray | None:
        """Return each row's group of dependent rows, such as its patient."""
        groups = self.get_key("group")
        if groups is None or (groups.dtype.kind != "O" and not get_missing_mask(groups).any()):
            return groups
        rows = enumerate(get_missing_mask(groups))
        return np.array([SINGLETON_GROUP_FORMAT.format(i) if is_missing else str(groups[i]) for i, is_missing in rows])

    def get_test_mask(self) -> np.ndarray | None:
        """Return the mask of the test rows, if the data has a predefined split."""
        mask = self.get_key("test")
        return mask if mask is not None and 0 < mask.sum() < len(mask) else None

    def get_boundaries(self) -> list[int]:
        """Return the rows at which reading can start without decoding earlier ones, including 0 and `n_rows`."""
        return [0, self.n_rows]

    def split_into_sections(self, start: int, stop: int, min_rows: float) -> list[tuple[int, int]]:
        """Split [start, stop) at boundaries at least `min_rows` apart, for parallel reading."""
        edges = [start]
        for edge in self.get_boundaries():
            if edges[-1] + min_rows <= edge < stop:
                edges.append(edge)
        return list(pairwise([*edges, stop]))

    def iter_batch_ranges(self, start: int, stop: int | None) -> Iterator[tuple[int, int]]:
        """Split [start, stop) into ranges of `batch_rows`."""
        stop = self.n_rows if stop is None else min(stop, self.n_rows)
        for batch_start in range(start, stop, self.batch_rows):
            yield batch_start, min(batch_start + self.batch_rows, stop)

    def precompute_embeddings(self, embedder: Embedder) -> None:
        """Embed the columns of pretrained models, so that later passes read only the cache."""
        for part in self.parts:
            part.precompute_embeddings(embedder)

    def drop_unlabelled_rows(self) -> Source:
        """Return the labelled rows, or all the rows if none is labelled."""
        if (labels := self.get_key("label")) is None:
            return self
        is_labelled = ~get_missing_mask(labels)
        return LabelledSource(self, is_labelled) if 0 < is_labelled.sum() < len(labels) else self

    def reencode_views(self, requests: Sequence[ViewRequest]) -> Source:
        """Return a source whose batches hold just the requested views. `requests` is sorted by index.

        This default converts the stored features. Sources with access to the cells encode those instead.
        """
        return SelectedSource(self, [ViewSelection(*request) for request in requests], self)

    def select_views(self, selections: Sequence[ViewSelection]) -> Source:
        """Return the same rows with the selected views, in any order and encoding."""
        requests = [
            (index, position, selection.get_requested_view(self.schema[index]))
            for position, selection in enumerate(selections)
            if (index := selection.view_index) is not None
        ]
        if all(view is self.schema[index] for index, _, view in requests):
            return SelectedSource(self, selections, self)
        requests.sort(key=lambda request: request[0])
        reader = self.reencode_views([(index, view) for index, _, view in requests])
        indices = {position: index for index, (_, position, _) in enumerate(requests)}
        return SelectedSource(self, [s._replace(view_index=indices.get(i)) for i, s in enumerate(selections)], reader)

    def align_to(self, schema: Schema) -> Source:
        """Return the same rows with the views, features and encoders of `schema`."""
        if schema == self.schema and not any(map(has_origin_conflict, self.schema, schema, strict=True)):
            return self
        selections = match_views(self.schema, schema, self.name)
        source, used = self.select_views(selections), {selection.view_index for selection in selections}
        source.missing_column_notes = format_missing_columns(selections, self.name)
        source.notes += source.missing_column_notes
        source.ignored += tuple(view.name for index, view in enumerate(self.schema) if index not in used)
        return source

    def pad_to(self, schema: Schema) -> Source:
        """Return the same rows with the views of `schema`, of which those that this source lacks are absent."""
        indices = {view.name: index for index, view in enumerate(self.schema)}
        return self.select_views([ViewSelection(indices.get(view.name), view) for view in schema])

    def fit_encoders(self, train_mask: np.ndarray) -> Source:
        """Return the same rows, encoded by encoders that are fitted on the rows of `train_mask` alone."""
        if not (encoders := self._list_fitted_encoders()):
            return self
        groups = self.get_groups()
        if groups is None or len(np.unique(groups[train_mask])) < MIN_GROUP_COUNT:  # no value could have enough
            groups = np.arange(self.n_rows)
        batches = ((values[train_mask[rows]], groups[rows][train_mask[rows]]) for rows, values in self._iter_values())
        fitted = iter(fit_column_encoders(encoders, batches))
        schema = tuple(
            view.replace_encoders([next(fitted) if e.requires_fit else e for e in view.encoders])
            if any(encoder.requires_fit for encoder in view.encoders)
            else view
            for view in self.schema
        )
        return (
            self if schema == self.schema else self.select_views([ViewSelection(*pair) for pair in enumerate(schema)])
        )

    def prepare_for_model(self, schema: Schema) -> Source:
        """Align new data to a model's `schema`, and reject a column in which the model knows no value."""
        source = self.align_to(schema)
        if source.n_rows >= MIN_UNKNOWN_VALUE_COUNT and (encoders := source._list_fitted_encoders()):
            reject_recoded_columns(encoders, (values for _, values in source._iter_values()), self.name)
        return source

    def _list_fitted_encoders(self) -> list[ColumnEncoder]:
        return [encoder for view in self.schema for encoder in view.encoders if encoder.requires_fit]

    def _iter_values(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield row ranges with the parsed values of `_list_fitted_encoders`. No other column is read."""
        selections = [
            ViewSelection(index, view.to_value_view(encoders))
            for index, view in enumerate(self.schema)
            if (encoders := [encoder for encoder in view.encoders if encoder.requires_fit])
        ]
        for batch in self.select_views(selections).iter_batches():
            yield slice(batch.start, batch.stop), np.hstack(batch.views)


class DerivedSource(Source):
    """A wrapper that delegates to another source whatever it does not override."""

    def __init__(self, source: Source) -> None:
        self._source, self.parts = source, [source]
        self.name, self.schema, self.n_rows, self.in_memory = (
            source.name,
            source.schema,
            source.n_rows,
            source.in_memory,
        )
        self.ignored, self.notes, self.roles = source.ignored, source.notes, source.roles
        self.resolved_spec, self.has_labels, self.has_ids = source.resolved_spec, source.has_labels, source.has_ids

    def _read_key(self, role: KeyRole) -> np.ndarray | None:
        return self._source.get_key(role)

    def get_ids(self) -> np.ndarray:
        return self._source.get_ids()

    def describe_row(self, row: int) -> str:
        return self._source.describe_row(row)

    def get_boundaries(self) -> list[int]:
        return self._source.get_boundaries()

    def reencode_views(self, requests: Sequence[ViewRequest]) -> Source:
        source = copy(self)
        source._source = self._source.reencode_views(requests)
        source.schema, source.parts = source._source.schema, [source._source]
        return source


class SelectedSource(DerivedSource):
    """The keys of `source` with views from `reader`, which has the same rows. `selections` index the reader's views."""

    def __init__(self, source: Source, selections: Sequence[ViewSelection], reader: Source) -> None:
        super().__init__(source)
        self._selections, self._reader, self.parts = selections, reader, [reader]
        self.schema = tuple(selection.view for selection in selections)

    @property
    def row_bytes(self) -> int:
        """A sparse row stores a value and an index for each missing cell."""
        return super().row_bytes + sum(8 * len(s.missing_columns) for s in self._selections if s.view.sparse)

    def reencode_views(self, requests: Sequence[ViewRequest]) -> Source:
        selections = []
        for index, view in requests:
            selection = self._selections[index]
            if view != selection.view and not view.requires_reencoding(
                selection.view
            ):  # only its preprocessing differs
                selection = selection._replace(view=view)
            elif view != selection.view:
                stored = None if selection.view_index is None else self._reader.schema[selection.view_index]
                if stored and (selection.missing_columns or not stored.encoders):
                    return Source.reencode_views(self, requests)  # only this source's schema has the encoding
                selection = ViewSelection(selection.view_index, view)
            selections.append(selection)
        return self._reader.select_views(selections)

    def iter_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        for batch in self._reader.iter_batches(start, stop):
            # A batch is split further if a sparse view becomes dense.
            for low, high in self.iter_batch_ranges(batch.start, batch.stop):
                matrices = batch.views
                if (low, high) != (batch.start, batch.stop):
                    matrices = [matrix[low - batch.start : high - batch.start] for matrix in matrices]
                yield Batch(low, [self._select_matrix(matrices, selection) for selection in self._selections])

    def _select_matrix(self, matrices: list[Matrix], selection: ViewSelection) -> Matrix:
        index, view, features, _ = selection
        if index is None:
            return view.create_absent_rows(matrices[0].shape[0])
        if view.requires_reencoding(current := self._reader.schema[index]):
            return view.reencode_matrix(matrices[index], current)
        matrix = select_columns(matrices[index], view.sparse, features)
        if view.offsets != current.offsets and isinstance(features, slice) and view.width == current.width:
            matrix = view.shift_matrix(matrix, current).astype(np.float32)  # the reader has only float32 features
        return view.scale_matrix(matrix, current)


class LabelledSource(DerivedSource):
    """The rows that have a label. Without an id column, their ids are their indices in the file."""

    def __init__(self, source: Source, is_labelled: np.ndarray) -> None:
        super().__init__(source)
        self._mask, self._rows = is_labelled, np.flatnonzero(is_labelled)
        self.n_rows = len(self._rows)
        self.notes += (
            f"Samples without a label: {source.n_rows - self.n_rows:,} of {source.n_rows:,}, the first at "
            f"{source.describe_row(int(is_labelled.argmin()))}. Training and scoring use the {self.n_rows:,} labelled "
            "ones; `tmlc predict` takes all.",
        )

    def _read_key(self, role: KeyRole) -> np.ndarray | None:
        if (values := self._source.get_key(role)) is None:
            return None
        values = values[self._rows]
        if role == "label" and values.dtype.kind == "f" and not (values % 1).any():
            return values.astype(np.int64)  # the dtype was float only to represent NaN
        return values.astype(str) if role == "label" and isinstance(values[0], str) else values

    def get_ids(self) -> np.ndarray:
        return np.asarray(self._source.get_ids()[self._rows])

    def describe_row(self, row: int) -> str:
        return self._source.describe_row(int(self._rows[row]))

    def get_boundaries(self) -> list[int]:
        return sorted(set(np.searchsorted(self._rows, self._source.get_boundaries()).tolist()))

    def iter_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        rows = self._rows[start:stop]
        for batch in self._source.iter_batches(int(rows[0]), int(rows[-1]) + 1) if len(rows) else ():
            if (mask := self._mask[batch.start : batch.stop]).any():
                yield Batch(start, [matrix[mask] for matrix in batch.views])
                start += int(mask.sum())
