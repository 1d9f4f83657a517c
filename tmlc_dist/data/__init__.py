"""Reading files, data frames and arrays in batches. Imports neither torch nor Ray.

Reading has three steps. `formats/` turns each file into a table. `infer/` completes the `spec`, which gives each column
its role. `encoders/` and `joining/` apply the spec and produce a `Source`.
"""

from tmlc_dist.data.arrays import from_arrays
from tmlc_dist.data.datasets.paper import PAPER_SETS, is_cached
from tmlc_dist.data.joining.derived_sources import read_all_rows, read_rows
from tmlc_dist.data.loading import Views, load_views
from tmlc_dist.data.memory_source import MemorySource
from tmlc_dist.data.opening import list_input_paths, open_source, open_with_absent_views
from tmlc_dist.data.parquet_io import create_parquet_writer, read_table, write_parquet, write_table
from tmlc_dist.data.requests import from_rows
from tmlc_dist.data.schema import Schema, View
from tmlc_dist.data.source import Batch, Source
from tmlc_dist.data.spec import ReadOptions
from tmlc_dist.data.summary import describe_source, log_source_summary

__all__ = [
    "PAPER_SETS",
    "Batch",
    "MemorySource",
    "ReadOptions",
    "Schema",
    "Source",
    "View",
    "Views",
    "create_parquet_writer",
    "describe_source",
    "from_arrays",
    "from_rows",
    "is_cached",
    "list_input_paths",
    "load_views",
    "log_source_summary",
    "open_source",
    "open_with_absent_views",
    "read_all_rows",
    "read_rows",
    "read_table",
    "write_parquet",
    "write_table",
]
