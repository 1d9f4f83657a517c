"""Loading a whole data set into arrays."""

import os
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.arrays import from_arrays
from tmlc_dist.data.formats.table import MemoryTable, convert_data_frame
from tmlc_dist.data.infer.completion import infer_spec
from tmlc_dist.data.joining.derived_sources import read_all_rows
from tmlc_dist.data.joining.joined_source import JoinedSource
from tmlc_dist.data.matrices import Matrix, convert_matrix
from tmlc_dist.data.names import format_list
from tmlc_dist.data.opening import open_source
from tmlc_dist.data.preprocessing import subtract_large_offsets
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.source import Source
from tmlc_dist.data.spec import ReadOptions
from tmlc_dist.data.summary import log_source_summary
from tmlc_dist.errors import ConfigError

MAX_DENSE_BYTES = 256 << 20  # a sparse view is returned as a dense array if that takes at most this much


@dataclass(frozen=True, eq=False)
class Views:
    views: dict[str, Matrix]  # (n, width), in float32 unless a column needs float64. A row of NaN is an absent view
    labels: np.ndarray | None
    ids: np.ndarray
    test_rows: np.ndarray | None  # a mask, if the data has a predefined split
    features: dict[str, tuple[str, ...] | None]
    ignored: tuple[str, ...]  # columns, variables and files that were excluded
    groups: np.ndarray | None = None
    schema: Schema = ()  # the views and their encoders


def load_views(src: Any, like: Any = None, **options: Any) -> Views:
    """Read anything that `--data` takes, or frames and matrices, into memory. The options are `ReadOptions`.

    Samples without a label are dropped, if others have one. For rows to predict, pass as `like` the `Views` of the
    training data or a fitted estimator: every row is then read, into the same views with the same categories.
    """
    option_names = [field.name for field in fields(ReadOptions)]
    if unknown := [name for name in options if name not in option_names]:
        raise ConfigError(
            f"load_views has no option {format_list(unknown)}. It has {format_list(option_names, len(option_names))}."
        )
    schema = None if like is None else getattr(getattr(like, "model_", like), "schema", None)
    if like is not None and not schema:
        raise ConfigError("`like` takes the result of load_views, or a fitted TMLCClassifier.")
    source = _open_files_or_arrays(src, ReadOptions(**options), schema)
    source = source if schema else subtract_large_offsets(source)
    log_source_summary(source)
    labels = source.get_key("label") if schema or not source.has_labels else source.get_labels()
    ids, views = source.get_ids(), {}
    for view, matrix in zip(source.schema, read_all_rows(source), strict=True):
        keep_sparse = view.sparse and (view.holds_counts or 4 * len(ids) * view.width > MAX_DENSE_BYTES)
        views[view.name] = view.raw.shift_matrix(convert_matrix(matrix, keep_sparse), view)
    features = {view.name: view.features for view in source.schema}
    return Views(
        views, labels, ids, source.get_test_mask(), features, source.ignored, source.get_groups(), source.schema
    )


def _open_files_or_arrays(src: Any, options: ReadOptions, schema: Schema | None) -> Source:
    if isinstance(src[0] if isinstance(src, list | tuple) and src else src, str | os.PathLike):
        return open_source(src, options, schema)
    if not hasattr(src, "columns"):
        if options != ReadOptions():
            raise ConfigError("The options of load_views apply to files and to one data frame, not to separate views.")
        return from_arrays(src, schema=schema)
    name = "The data frame"
    if hasattr(src, "iloc"):
        levels = [level or f"__index_level_{i}__" for i, level in enumerate(src.index.names)]
        has_default_index = type(src.index).__name__ == "RangeIndex" and not src.index.name
        table = convert_data_frame(name, src)
        if not has_default_index and levels[0] not in src.columns:
            index = convert_data_frame(
                name, src.index.to_frame(index=False, name=levels if len(levels) > 1 else levels[0])
            )
            table = MemoryTable(name, table.columns | index.columns)
            table.index_columns = tuple(index.columns)
    else:
        arrow_table = pa.table(src)
        table = MemoryTable(name, {column: arrow_table[column].combine_chunks() for column in arrow_table.column_names})
    table.has_final_labels = True
    tables = [AnnotatedTable("view0", table)]
    infer_spec(name, tables, options, schema)
    source = JoinedSource(name, tables, options)
    return source.prepare_for_model(schema) if schema else source.drop_unlabelled_rows()
