"""Conversion of one column batch, of any Arrow type, to NumPy vectors and matrices."""

from contextlib import suppress
from decimal import MAX_PREC, Context, Decimal
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmlc_dist.data.matrices import Matrix, create_csr, insert_absent_rows
from tmlc_dist.data.schema import View
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.data.values import parse_numbers
from tmlc_dist.errors import DataError

Cells = Any  # an Arrow array, a NumPy vector, a list of Python values, or a matrix with one row per sample
ColumnKind = Literal["number", "text", "category", "vector", "other"]
SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]  # `type` is 0 for sparse and 1 for dense


def unwrap_type(dtype: pa.DataType) -> pa.DataType:
    if isinstance(dtype, pa.BaseExtensionType):
        dtype = dtype.storage_type
    if pa.types.is_struct(dtype) and [field.name for field in dtype] in (["data", "shape"], SPARK_VECTOR_FIELDS):
        return dtype.field("data" if dtype.num_fields == 2 else "values").type  # Ray's ragged tensor, or Spark's vector
    return dtype.value_type if pa.types.is_dictionary(dtype) else dtype


def get_column_kind(dtype: pa.DataType) -> ColumnKind:
    dtype, types = unwrap_type(dtype), pa.types
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype):
        return "vector"
    numeric_predicates = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null)
    if any(predicate(dtype) for predicate in numeric_predicates):
        return "number"
    return "text" if types.is_string(dtype) or types.is_large_string(dtype) or types.is_string_view(dtype) else "other"


def to_scalar_array(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert a label or id `column` to NumPy, keeping its type. Dates, bytes and nested values become strings."""
    dtype = unwrap_type(column.type)
    if pa.types.is_decimal(dtype):
        return _convert_decimals(column)
    if isinstance(column.type, pa.BaseExtensionType) or get_column_kind(dtype) == "other":
        values = [v.decode(errors="backslashreplace") if isinstance(v, bytes) else v for v in column.to_pylist()]
        return np.array([None if value is None else str(value) for value in values], object)
    is_text = get_column_kind(dtype) == "text"
    column = column.cast(pa.large_string() if is_text else dtype)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if is_text:  # dictionary encoding makes equal values share one Python string
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        return np.asarray(np.array(encoded.dictionary.to_pylist(), object)[to_numeric_array(encoded.indices)])
    if column.null_count:
        return np.array(column.to_pylist(), object)
    return to_numeric_array(column) == 1 if dtype == pa.bool_() else to_numeric_array(column).copy()


def _convert_decimals(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert a decimal column exactly: to int64 or float64 if that holds every value, and otherwise to strings."""
    with suppress(pa.ArrowInvalid):
        return to_scalar_array(column.cast(pa.int64()))
    exact = Context(prec=MAX_PREC)
    values = [None if value is None else value.normalize(exact) for value in column.to_pylist()]
    if all(value is None or (abs(value) < 2**53 and Decimal(str(float(value))) == value) for value in values):
        return to_scalar_array(pa.array([None if value is None else float(value) for value in values]))
    return np.array([None if value is None else f"{value:f}" for value in values], object)


def to_numeric_array(cells: Cells, column: str = "", describe_row: RowDescriber = str) -> np.ndarray:
    """Return `cells` as numbers, with NaN for nulls. Uses DLPack, because Arrow's `to_numpy` imports pandas."""
    if isinstance(cells, np.ndarray):
        return cells
    if isinstance(cells, list):
        if all(type(cell) is float for cell in cells):
            return np.array(cells)
        cells = pa.array([None if cell is None else str(cell) for cell in cells], pa.string())
    if not (pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)):
        if get_column_kind(cells.type) not in ("number", "text"):
            raise DataError(f"{describe_row(0)}, column {column!r} holds {cells.type}, where numbers are expected.")
        cells = (
            parse_numbers(cells, column, describe_row)
            if get_column_kind(cells.type) == "text"
            else cells.cast(pa.float64())
        )
    if not cells.null_count:
        return np.from_dlpack(cells)
    valid = np.from_dlpack(cells.is_valid().cast(pa.uint8())).view(bool)
    values = np.full(len(cells), np.nan, np.float32 if cells.type == pa.float32() else np.float64)
    values[valid] = np.from_dlpack(cells.drop_null())
    return values


def unpack_vectors(column: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Return each row's stored values, its vector length (NaN for a null), and whether it is stored as sparse."""
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if pa.types.is_null(column.type):
        column = column.cast(pa.list_(pa.float32()))
    is_spark_vector = pa.types.is_struct(column.type) and column.type.num_fields == len(SPARK_VECTOR_FIELDS)
    lists = (
        pc.struct_field(column, "values" if is_spark_vector else "data") if pa.types.is_struct(column.type) else column
    )
    lengths = to_numeric_array(pc.list_value_length(lists))
    if not is_spark_vector:
        return lists, lengths, np.zeros(len(column), bool)
    is_sparse = to_numeric_array(pc.struct_field(column, "type")) == 0
    return lists, np.where(is_sparse, to_numeric_array(pc.struct_field(column, "size")), lengths), is_sparse


def to_matrix(cells: Cells, view: View, describe_row: RowDescriber) -> Matrix:
    """Convert a column of lists, tensors or Spark vectors to a matrix. A null row is an absent view."""
    if not isinstance(cells, pa.Array):
        return cells
    lists, lengths, is_sparse = unpack_vectors(cells)
    present = ~np.isnan(lengths)
    if (ragged := present & (lengths != view.width)).any():
        row = int(ragged.argmax())
        raise DataError(
            f"{describe_row(row)}: view {view.name!r} is ragged, with {int(lengths[row])} values where {view.width} "
            "are expected. Give every row the same length, and null for an absent view."
        )
    values = to_numeric_array(lists.flatten(), view.name, describe_row)
    if not is_sparse.any():
        return insert_absent_rows(values.reshape(-1, view.width), present)
    counts = to_numeric_array(pc.list_value_length(lists))[present].astype(np.int64)
    offsets, is_sparse_value = np.concatenate([[0], np.cumsum(counts)]), np.repeat(is_sparse[present], counts)
    indices = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)  # correct for dense rows only
    sparse_indices = to_numeric_array(pc.struct_field(cells, "indices").filter(pa.array(is_sparse)).flatten())
    if (
        len(sparse_indices) != is_sparse_value.sum()
        or not ((sparse_indices >= 0) & (sparse_indices < view.width)).all()
    ):
        raise DataError(
            f"{describe_row(0)} or a later one: view {view.name!r} has sparse indices that do not fit its size."
        )
    indices[is_sparse_value] = sparse_indices
    return insert_absent_rows(create_csr((values, indices, offsets), shape=(len(counts), view.width)), present)
