"""Writing parquet with page checksums: a Source in the converted layout, and the small tables of a run."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tmlc_dist.data.formats.cells import SPARK_VECTOR_FIELDS
from tmlc_dist.data.formats.parquet import METADATA_KEY, TIME_COLUMN
from tmlc_dist.data.matrices import Matrix, create_absent_view, find_absent_rows, is_sparse
from tmlc_dist.data.names import format_list
from tmlc_dist.data.source import Batch, Source
from tmlc_dist.data.validation import get_missing_mask, validate_labels
from tmlc_dist.errors import DataError
from tmlc_dist.support import storage


def create_parquet_writer(stream: Any, schema: pa.Schema, **options: Any) -> pq.ParquetWriter:
    """Create a writer whose pages carry checksums, so that corruption raises an error on reading."""
    return pq.ParquetWriter(stream, schema, write_page_checksum=True, **options)


def write_table(table: pa.Table, stream: Any, **options: Any) -> None:
    with create_parquet_writer(stream, table.schema, **options) as writer:
        writer.write_table(table)


def read_table(location: storage.Location) -> pa.Table:
    """Read a small table that `write_table` wrote."""
    return pq.ParquetFile(pa.BufferReader(storage.read_bytes(location)), page_checksum_verification=True).read()


def write_parquet(source: Source, location: storage.Location) -> None:
    """Write `source` to `location` atomically, with one row group per batch."""
    key_columns = {}
    if source.has_ids:
        key_columns["id"] = pa.array(source.get_ids())
    if (labels := source.get_key("label")) is not None:
        is_unlabelled = get_missing_mask(labels)  # unlabelled samples are kept, to be predicted
        valid_labels = validate_labels(
            labels[~is_unlabelled], lambda row: source.describe_row(int(np.flatnonzero(~is_unlabelled)[row]))
        )
        key_columns["label"] = pa.array(valid_labels).take(pa.array(np.cumsum(~is_unlabelled) - 1, mask=is_unlabelled))
    if (groups := source.get_groups()) is not None:
        key_columns["group"] = pa.array(groups)
    if (test_mask := source.get_test_mask()) is not None:
        key_columns["split"] = pa.array(["train", "test"]).take(pa.array(test_mask.astype(np.int8)))
    if (times := source.get_key("timestamp")) is not None:
        key_columns[TIME_COLUMN] = pa.array(np.array(times, np.float64), from_pandas=True)
    if conflicts := [view.name for view in source.schema if view.name in key_columns]:
        raise DataError(
            f"{source.name}: a view cannot be named {format_list(conflicts)} in parquet. Rename it with --view."
        )
    columns = {view.name: to_arrow(create_absent_view(1, view.width, view.sparse)) for view in source.schema}
    metadata = {"views": {view.name: view.to_json() for view in source.schema}, "grouped": groups is not None}
    schema = pa.schema(
        [(name, c.type) for name, c in (key_columns | columns).items()], {METADATA_KEY: json.dumps(metadata)}
    )
    # Dictionaries and statistics are slow to compute for feature values, and no reader uses them.
    key_names = list(key_columns)
    with (
        storage.open_atomic_writer(location) as stream,
        create_parquet_writer(stream, schema, use_dictionary=key_names, write_statistics=key_names) as writer,
    ):

        def write_batch(batch: Batch) -> None:
            keys = [column[batch.start : batch.stop] for column in key_columns.values()]
            writer.write_table(pa.table(keys + list(map(to_arrow, batch.views)), schema=schema))

        with ThreadPoolExecutor(1) as executor:  # the next batch is parsed while this one is written
            list(executor.map(write_batch, source.iter_batches(), buffersize=1))


def to_arrow(matrix: Matrix) -> pa.Array:
    """Convert `matrix` to a list array, or to Spark vectors if it is sparse. An absent view is null."""
    absent, (n_rows, width) = find_absent_rows(matrix), matrix.shape
    if is_sparse(matrix):
        offsets = matrix.indptr.astype(np.int32)
        lists = [pa.ListArray.from_arrays(offsets, values) for values in (matrix.indices.astype(np.int32), matrix.data)]
        type_and_size = [pa.array(np.zeros(n_rows, np.int8)), pa.array(np.full(n_rows, width, np.int32))]
        return pa.StructArray.from_arrays(type_and_size + lists, SPARK_VECTOR_FIELDS, mask=pa.array(absent))
    offsets = np.concatenate([[0], np.cumsum(~absent) * width]).astype(np.int32)
    return pa.ListArray.from_arrays(
        offsets, (matrix[~absent] if absent.any() else matrix).ravel(), mask=pa.array(absent)
    )
