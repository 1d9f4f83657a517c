"""Reads a Source with Ray Data, preserving row order and dropping no row."""

import logging
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import DataContext, Datasource, ExecutionResources, ReadTask
from ray.data.block import BlockMetadata

from tmlc_dist.data import Batch, Source, from_arrays
from tmlc_dist.data.encoders.encoding import encode_vectors
from tmlc_dist.data.parquet_io import to_arrow
from tmlc_dist.distributed import nodes
from tmlc_dist.errors import ConfigError, TMLCError

type BatchFunction = Callable[[Batch], pa.Table]
TASK_BYTES, BLOCK_BYTES = 2**28, 2**24
ERROR_COLUMN = "error"  # errors are returned as data, since Ray prints a traceback for raised ones


class _RowRangeDatasource(Datasource):
    """Rows `start` to `stop`, split into tasks at offsets where the source can seek."""

    def __init__(self, source: Source, start: int, stop: int, function: BatchFunction) -> None:
        super().__init__()
        self.arguments_ref = ray.put((source, function))
        self.sections = source.split_into_sections(start, stop, TASK_BYTES / source.row_bytes)

    def estimate_inmemory_data_size(self) -> None:
        return None  # with an estimate, Ray would split the blocks again

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        metadata = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(partial(_read_section, self.arguments_ref, *section), metadata) for section in self.sections]


def _read_section(arguments_ref: ray.ObjectRef, start: int, stop: int) -> Iterator[pa.Table]:
    source, function = ray.get(arguments_ref)
    try:
        yield from map(function, source.iter_batches(start, stop))
    except TMLCError as error:
        yield pa.table({ERROR_COLUMN: [pickle.dumps(error)]})


def _configure_ray_data() -> None:
    context = DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = BLOCK_BYTES
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def read_dataset(source: Source, start: int, stop: int, function: BatchFunction, **options: Any) -> ray.data.Dataset:
    """Return the lazy dataset of `function` applied to each batch of the rows from `start` to `stop`."""
    _configure_ray_data()
    datasource = _RowRangeDatasource(source, start, stop, function)
    return ray.data.read_datasource(datasource, override_num_blocks=len(datasource.sections), **options)


def iter_tables(dataset: ray.data.Dataset) -> Iterator[pa.Table]:
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        if ERROR_COLUMN in table.column_names:
            raise pickle.loads(table[ERROR_COLUMN].drop_null()[0].as_py())
        yield table


def map_on_cluster(source: Source, function: BatchFunction) -> Iterator[pa.Table]:
    """Apply `function` to each batch of `source` in Ray tasks. Only the results are sent to the driver."""
    wait_for_cpus()
    return iter_tables(read_dataset(source, 0, source.n_rows, function))


def wait_for_cpus() -> None:
    if not nodes.get_max_resources():
        raise ConfigError("The cluster has no CPUs and cannot scale up. Add a node that has CPUs, or use --local.")
    if not nodes.get_alive_resources():
        nodes.wait_for_resources({"CPU": 1}, 1)


def read_shard(source: Source, start: int, stop: int) -> Iterator[Batch]:
    """Read rows `start` to `stop` once, in tasks on the calling worker's node.

    The tasks reserve no CPU: the workers may hold them all, and they wait while their rows are read.
    """
    options = {
        "num_cpus": 0,
        "compute": ray.data.TaskPoolStrategy(size=1),
        "label_selector": nodes.make_node_selector(),
    }
    # By default, each worker's reader takes half the object store, and Ray then spills blocks to disk.
    DataContext.get_current().execution_options.resource_limits = ExecutionResources.for_limits(
        object_store_memory=4 * BLOCK_BYTES
    )
    for table in iter_tables(read_dataset(source, start, stop, _as_table, **options)) if stop > start else ():
        for record_batch in table.to_batches():
            yield Batch(
                start,
                [
                    encode_vectors(view, cells, str)
                    for view, cells in zip(source.schema, record_batch.columns, strict=True)
                ],
            )
            start += len(record_batch)


def start_ray_data_on_driver() -> None:
    """Read one synthetic row, so that Ray Data is first used on the driver.

    Ray Data's first use in a cluster starts permanent actors on the caller's node. On a worker node they
    would prevent the autoscaler from terminating it.
    """
    list(read_shard(from_arrays([np.zeros((1, 1))]), 0, 1))


def _as_table(batch: Batch) -> pa.Table:
    return pa.table({str(index): to_arrow(view) for index, view in enumerate(batch.views)})
