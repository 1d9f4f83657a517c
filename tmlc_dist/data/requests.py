"""Encoding rows that are given as dictionaries, such as those of a request to the server."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tmlc_dist.data.encoders.encoding import encode_vectors, encode_view
from tmlc_dist.data.encoders.fitting import MIN_UNKNOWN_VALUE_COUNT, reject_recoded_columns
from tmlc_dist.data.joining.view_matching import check_missing_columns, list_missing_columns
from tmlc_dist.data.matrices import Matrix, compute_block_slices, insert_absent_rows
from tmlc_dist.data.names import find_name_indices
from tmlc_dist.data.schema import Schema, View
from tmlc_dist.errors import DataError

type Row = Mapping[str, Any]
type RowCells = Sequence[Any] | None  # one value per column of a view, or None if the view is absent


def from_rows(rows: Sequence[Row], schema: Schema, request_sizes: Iterable[int] | None = None) -> list[Matrix]:
    """Encode `rows`, which have the columns of a file to predict. Other columns are ignored.

    A null is a missing cell. A view may also be given under its name: as null if it is absent, as a list of its
    features, or as an object of its columns, which is required if two views share column names.
    If `rows` concatenates several requests, `request_sizes` has their row counts, so that each is checked separately.
    """
    if not isinstance(rows, list | tuple) or not rows or not all(isinstance(row, Mapping) for row in rows):
        raise DataError("The rows must be a list of one or more objects, each of the form {column: value}.")
    view_counts = Counter(column for view in schema if not view.dedicated_encoder for column in view.columns)
    has_shared_columns = len(view_counts) < view_counts.total()
    requests = compute_block_slices(request_sizes or [len(rows)])
    matrices = []
    for view in schema:
        is_ambiguous = has_shared_columns and any(view_counts[column] > 1 for column in view.columns)
        cells = [_extract_cells(row, view, is_ambiguous, f"Row {index}") for index, row in enumerate(rows)]
        matrices.append(_encode_rows(cells, view))
        for request in requests if view.encoders else ():
            _reject_recoded_cells([row for row in cells[request] if row is not None], view)
    return matrices


def _extract_cells(row: Row, view: View, is_ambiguous: bool, row_name: str) -> RowCells:
    entry, columns = row.get(view.name, row), view.columns
    if isinstance(entry, list) and any(e.accepts_lists and e.column == view.name for e in view.encoders):
        entry = row if row.keys() >= set(columns) else entry  # the cell of that column, or else the view's cells
    if isinstance(entry, list):
        if len(entry) != (width := len(columns) or view.width):
            raise DataError(
                f"{row_name}: {view.name!r} has {len(entry):,} values, but the model is expecting {width:,}."
            )
        return entry
    if entry is None and (view.name not in columns or len(columns) == 1):
        return None
    if entry is not row and not isinstance(entry, Mapping):
        entry = row
    if not columns and entry is row:
        raise DataError(f"{row_name} lacks the view {view.name!r}. Send a list of {view.width:,} numbers, or null.")
    if is_ambiguous and entry is row:
        raise DataError(
            f"{row_name}: views share column names, so send {view.name!r} as an object of its columns, or null."
        )
    columns = columns or tuple(map(str, range(view.width)))
    try:
        return list(map(entry.__getitem__, columns))
    except KeyError:
        keys = list(entry)
        indices = find_name_indices(columns, keys)
    named_view = view if view.columns else View(view.name, view.width, columns)
    check_missing_columns(named_view, list_missing_columns(named_view, keys), row_name)
    return [None if index is None else entry[keys[index]] for index in indices]


def _encode_rows(cells: list[RowCells], view: View) -> Matrix:
    present = np.array([row is not None for row in cells])
    if not (rows := [row for row in cells if row is not None]):
        return view.create_absent_rows(len(cells))

    def describe_row(row: int) -> str:
        return f"Row {np.flatnonzero(present)[row]}"

    types = set(map(type, chain.from_iterable(rows)))
    for row, values in enumerate(rows) if types & {list, dict} else ():
        for column, cell in enumerate(values):
            accepts_lists = bool(view.encoders) and view.encoders[column].accepts_lists
            if isinstance(cell, dict) or (isinstance(cell, list) and not accepts_lists):
                name = view.columns[column] if view.columns else view.name
                raise DataError(f"{describe_row(row)}, column {name!r}: send a single value.")
    if not view.encoders and types <= {float, int, bool, type(None)}:  # fast path without a loop over the columns
        try:
            return insert_absent_rows(encode_vectors(view, np.array(rows, np.float64), describe_row, view.raw), present)
        except OverflowError:
            pass  # an integer exceeds float64; `encode_view` reports its column
    return insert_absent_rows(encode_view(view, list(map(list, zip(*rows, strict=True))), describe_row), present)


def _reject_recoded_cells(rows: list[Sequence[Any]], view: View) -> None:
    """A request often describes one entity, so a column with a single unknown value is accepted."""
    for index, encoder in enumerate(view.encoders if len(rows) >= MIN_UNKNOWN_VALUE_COUNT else ()):
        if encoder.requires_fit:
            values = encoder.parse_values([row[index] for row in rows])
            reject_recoded_columns([encoder], [values[:, None]], "The request", allow_constant=True)
