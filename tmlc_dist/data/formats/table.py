"""The `Table` interface of all formats (named columns, read in batches), and its format-independent implementations."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from tmlc_dist.data.formats.cells import (
    Cells,
    ColumnKind,
    get_column_kind,
    to_matrix,
    to_numeric_array,
    to_scalar_array,
    unpack_vectors,
    unwrap_type,
)
from tmlc_dist.data.images.decoding import encode_image
from tmlc_dist.data.matrices import is_sparse
from tmlc_dist.data.names import deduplicate_names, format_list
from tmlc_dist.data.schema import View
from tmlc_dist.data.source import find_overlapping_parts, locate_row
from tmlc_dist.data.values import unify_key_types
from tmlc_dist.errors import DataError

type ColumnBatch = dict[str, Cells]


class Table(ABC):
    name: str
    kinds: dict[str, ColumnKind]  # every column, in order
    n_rows: int
    has_names: bool = True  # False if the columns are only numbered
    index_columns: tuple[str, ...] = ()  # columns that the file declares to be row names
    roles: Mapping[str, str | None] = {}  # roles that the file declares, such as its id
    untyped_columns: frozenset[str] = frozenset()  # columns whose first rows are empty, so their kind is unknown
    categorical_columns: frozenset[str] = frozenset()  # columns that a typed file declares categorical
    class_names: Mapping[str, Sequence[str]] = {}  # for each column of class indices that is decoded, its names
    image_columns: tuple[str, ...] = ()  # columns that the format declares to hold images
    directories: tuple[str, ...] = ()  # those in which a relative path in a cell is looked up
    origins: Mapping[str, str] = {}  # for each matrix column of an AnnData file, its element, such as layers/counts
    duplicate_names: tuple[str, ...] = ()  # names that occur more than once in a text file's header
    settings: Mapping[str, Any] = {}  # spec keys that record how the file was read
    excluded: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    has_final_labels: bool = False  # if True, labels are not normalized, so NA is a class
    vocabulary_hash: int = 0  # hash of the category levels that its views were encoded with
    offset_views: Mapping[str, View] = {}  # the vector columns of a converted file that are stored minus an offset
    in_memory: bool = False
    is_parsed: bool = False  # whether numbers are stored as text and must be parsed
    keep_blank_rows: bool = False  # when tables are aligned by position, a blank row is an absent view

    @property
    def is_resolved(self) -> bool:
        """Whether the reader already assigned the views and roles, as it does for MATLAB variables."""
        return "views" in self.settings

    @abstractmethod
    def read_column(self, name: str) -> np.ndarray:
        """Return the entire label, id, group or split column `name`. An empty cell is None."""

    @abstractmethod
    def read_batches(
        self, columns: list[str], start: int, stop: int, size: int, text: Collection[str] = ()
    ) -> Iterator[ColumnBatch]:
        """Yield rows `start` to `stop` in batches of about `size`. Columns not in `text` are parsed as numbers."""

    def get_boundaries(self) -> list[int]:
        return [0, self.n_rows]

    def describe_row(self, row: int) -> str:
        return f"{self.name}, row {row}"

    def get_directories(self, row: int) -> tuple[str, ...]:
        """Return the directories in which a relative path in `row` is looked up, in order."""
        return self.directories or (os.getcwd(),)

    def register_columns(self, columns: Sequence[str]) -> None:  # noqa: B027
        """Declare future `read_column` calls for `columns`, so that one pass over the file serves them all."""

    def get_blank_rows(self) -> list[int]:
        return []

    def get_zero_padded_columns(self) -> set[str]:
        """Return the integer columns of a text file in which some value has a leading zero, such as 0236."""
        return set()

    def has_fractions(self, name: str) -> bool:
        """Return whether the first rows of the column `name` hold non-integers, which rules out a label or an id."""
        if self.kinds[name] != "number":
            return False
        values = to_numeric_array(next(self.read_batches([name], 0, self.n_rows, 256))[name])
        return values.dtype.kind == "f" and bool((values[np.isfinite(values)] % 1).any())

    def estimate_distinct_ratio(self, name: str) -> float:
        """Return the ratio of distinct values in the first rows of the numeric column `name`."""
        values = to_numeric_array(next(self.read_batches([name], 0, self.n_rows, 256))[name])
        return len(np.unique(values)) / len(values)

    def get_vector_view(self, column: str) -> View:
        """Return the view that the vector `column` holds. Its width is 0 if every row is null."""
        for batch in self.read_batches([column], 0, self.n_rows, 64):
            lists, lengths, sparse = unpack_vectors(batch[column])
            if get_column_kind(value_type := unwrap_type(lists.type).value_type) != "number":
                raise DataError(
                    f"{self.name}: view {column!r} is not numeric: it holds lists of {value_type}. "
                    f"Make each row one flat list of numbers, or leave it out with --ignore {column}."
                )
            widths, counts = np.unique(lengths[~np.isnan(lengths)], return_counts=True)
            if len(widths):  # use the modal length, so that an error names the ragged row even if it is the first
                return View(column, int(widths[counts.argmax()]), sparse=bool(sparse.any()))
        return View(column, 0)


@dataclass(frozen=True)
class ColumnBatches:
    """The unparsed cells of one column, in batches. Each iteration reads them again."""

    table: Table
    column: str

    def __iter__(self) -> Iterator[Cells]:
        for batch in self.table.read_batches([self.column], 0, self.table.n_rows, 16384, [self.column]):
            yield batch[self.column]


class MemoryTable(Table):
    """In-memory columns: Arrow arrays, NumPy vectors, and matrices. `features` names the columns of the matrices."""

    in_memory = True

    def __init__(self, name: str, columns: ColumnBatch, features: Mapping[str, tuple[str, ...]] | None = None) -> None:
        self.name, self.columns, self._features = name, columns, features or {}
        sizes = {key: cells.shape[0] if is_sparse(cells) else len(cells) for key, cells in columns.items()}
        self.n_rows = next(iter(sizes.values()), 0)
        if not self.n_rows:
            raise DataError(f"{name} has no rows or no columns, while a minimum of 1 is required.")
        if len(set(sizes.values())) > 1:
            counts = ", ".join(f"{key!r} has {size:,}" for key, size in sizes.items())
            raise DataError(f"{name} has inconsistent numbers of samples: {counts}.")
        self.kinds = {key: self._get_kind(cells) for key, cells in columns.items()}
        self.untyped_columns = frozenset(
            key for key, cells in columns.items() if getattr(cells, "type", None) == pa.null()
        )

    @staticmethod
    def _get_kind(cells: Cells) -> ColumnKind:
        if isinstance(cells, pa.Array):
            return "category" if pa.types.is_dictionary(cells.type) else get_column_kind(cells.type)
        return "vector" if cells.ndim == 2 else "number" if cells.dtype.kind in "biuf" else "text"

    def read_column(self, name: str) -> np.ndarray:
        cells = self.columns[name]
        return to_scalar_array(cells) if isinstance(cells, pa.Array) else cells

    def read_batches(
        self, columns: list[str], start: int, stop: int, size: int, text: Collection[str] = ()
    ) -> Iterator[ColumnBatch]:
        for offset in range(start, stop, size):
            yield {name: self.columns[name][offset : min(offset + size, stop)] for name in columns}

    def get_vector_view(self, column: str) -> View:
        if isinstance(cells := self.columns[column], pa.Array):
            return super().get_vector_view(column)
        return View(column, int(cells.shape[1]), self._features.get(column), is_sparse(cells))


def convert_data_frame(name: str, frame: Any) -> MemoryTable:
    """Convert the columns of the pandas `frame` to a table. The index is dropped."""
    notes: list[str] = []
    names = deduplicate_names(list(map(str, frame.columns)), name, notes)
    cells: dict[int, Cells] = {}
    dtypes = frame.dtypes.tolist()
    for dtype in set(dtypes):
        indices = [i for i, column_dtype in enumerate(dtypes) if column_dtype is dtype or column_dtype == dtype]
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":  # one block, since pandas is slow per column
            cells.update(
                zip(indices, (frame.iloc[:, indices] if len(indices) < len(names) else frame).to_numpy().T, strict=True)
            )
        else:
            cells.update({i: _convert_series(frame.iloc[:, i]) for i in indices})
    table = MemoryTable(name, {column: cells[i] for i, column in enumerate(names)})
    table.has_names, table.notes = any(isinstance(column, str) for column in frame.columns), tuple(notes)
    return table


def _convert_series(series: Any) -> pa.Array:
    if series.dtype.kind == "c":
        raise DataError(f"Complex data not supported: column {series.name!r} must hold real numbers.")
    if series.dtype == object and hasattr(next(iter(series.dropna()), None), "getexif"):  # Pillow images
        series = series.map(encode_image, na_action="ignore")
    if getattr(getattr(series.dtype, "categories", None), "inferred_type", None) == "interval":  # from pandas.cut
        series = series.cat.rename_categories(str)
    try:
        array = pa.array(series, from_pandas=True)
    except pa.ArrowException, OverflowError:  # numbers and text in one column
        array = pa.array(series.astype(object).map(str, na_action="ignore"), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


class ConcatenatedTable(Table):
    """Row-wise concatenation of `tables` with equal columns. `constants` adds columns with one value per table."""

    def __init__(self, name: str, tables: Sequence[Table], constants: Mapping[str, np.ndarray]) -> None:
        first = tables[0]
        self._row_offsets = [0, *accumulate(table.n_rows for table in tables)]  # scans text files, which sets `kinds`
        self.name, self._tables, self.kinds = name, tables, dict(first.kinds)
        self.has_names, self.roles, self.image_columns = first.has_names, first.roles, first.image_columns
        self.has_final_labels, self.in_memory = first.has_final_labels, first.in_memory
        self.index_columns = tuple(
            column for column in first.index_columns if all(column in table.index_columns for table in tables)
        )
        self.settings = {key: v for key, v in first.settings.items() if all(t.settings.get(key) == v for t in tables)}
        self.notes = tuple(dict.fromkeys(note for table in tables for note in table.notes))
        self.excluded, self.untyped_columns = first.excluded, first.untyped_columns
        self.categorical_columns = frozenset[str]().union(*(table.categorical_columns for table in tables))
        self.class_names, self.duplicate_names = first.class_names, first.duplicate_names
        self.is_parsed = first.is_parsed
        for table in tables[1:]:
            self._merge_schema(first, table)
        self.n_rows = self._row_offsets[-1]
        self._constants = {key: values for key, values in constants.items() if key not in self.kinds}
        self.kinds.update(dict.fromkeys(self._constants, "category"))

    def _merge_schema(self, first: Table, table: Table) -> None:
        if mismatched := table.kinds.keys() ^ first.kinds.keys():
            raise DataError(
                f"{table.name} and {first.name} differ in the columns {format_list(sorted(mismatched))}. "
                "Files of one data set need the same columns; write null where a view is absent."
            )
        if table.vocabulary_hash != first.vocabulary_hash:
            raise DataError(f"{table.name} and {first.name} have different categories. Convert their rows together.")
        for column, kind in table.kinds.items():
            if kind != self.kinds[column] and column not in table.untyped_columns:
                if "vector" in (kind, self.kinds[column]) and column not in self.untyped_columns:
                    raise DataError(
                        f"{table.name}: column {column!r} holds lists in some files only. Use one type in all."
                    )
                self.kinds[column] = self.kinds[column] if kind == "number" else kind
        self.untyped_columns &= table.untyped_columns
        self.is_parsed |= table.is_parsed

    def register_columns(self, columns: Sequence[str]) -> None:
        for table in self._tables:
            table.register_columns([column for column in columns if column not in self._constants])

    def read_column(self, name: str) -> np.ndarray:
        if name in self._constants:
            return np.repeat(self._constants[name], np.diff(self._row_offsets))
        return np.concatenate(unify_key_types([table.read_column(name) for table in self._tables]))

    def get_zero_padded_columns(self) -> set[str]:
        return {column for table in self._tables for column in table.get_zero_padded_columns()}

    def has_fractions(self, name: str) -> bool:
        return name not in self._constants and self._tables[0].has_fractions(name)

    def estimate_distinct_ratio(self, name: str) -> float:
        return 0 if name in self._constants else self._tables[0].estimate_distinct_ratio(name)

    def read_batches(
        self, columns: list[str], start: int, stop: int, size: int, text: Collection[str] = ()
    ) -> Iterator[ColumnBatch]:
        stored_columns = [column for column in columns if column not in self._constants] or list(self.kinds)[:1]
        constant_columns = self._constants.keys() & set(columns)
        for i, low, high in find_overlapping_parts(self._row_offsets, start, stop):
            for batch in self._tables[i].read_batches(stored_columns, low, high, size, text):
                constants = {key: [self._constants[key][i]] * len(batch[stored_columns[0]]) for key in constant_columns}
                yield self._shift_to_first_offsets(batch, self._tables[i]) | constants

    def _shift_to_first_offsets(self, batch: ColumnBatch, table: Table) -> ColumnBatch:
        """Files that were converted separately have offsets of their own, and the view has those of the first."""
        own, first, shifted = table.offset_views, self._tables[0].offset_views, {}
        for column in (own.keys() | first.keys()) & batch.keys():
            raw = (own.get(column) or first[column]).raw
            matrix = to_matrix(batch[column], raw, lambda _: table.name)
            shifted[column] = first.get(column, raw).shift_matrix(matrix, own.get(column, raw))
        return batch | shifted

    def get_boundaries(self) -> list[int]:
        return sorted(
            {
                offset + boundary
                for offset, table in zip(self._row_offsets, self._tables, strict=False)
                for boundary in table.get_boundaries()
            }
        )

    def describe_row(self, row: int) -> str:
        index, local_row = locate_row(self._row_offsets, row)
        return self._tables[index].describe_row(local_row)

    def get_directories(self, row: int) -> tuple[str, ...]:
        index, local_row = locate_row(self._row_offsets, row)
        return self._tables[index].get_directories(local_row)

    def get_vector_view(self, column: str) -> View:
        views = (table.get_vector_view(column) for table in self._tables)
        return next((view for view in views if view.width), View(column, 0))
