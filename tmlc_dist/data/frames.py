"""Reading the data frames that are passed to the estimator as annotated tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.formats.table import MemoryTable, convert_data_frame
from tmlc_dist.data.infer.groups import check_group_leakage, infer_group_from_ids
from tmlc_dist.data.infer.leakage import exclude_leaking_columns
from tmlc_dist.data.infer.roles import infer_frame_roles
from tmlc_dist.data.infer.time_column import infer_time_column
from tmlc_dist.data.infer.views import infer_views
from tmlc_dist.data.joining.joined_source import JoinedSource
from tmlc_dist.data.matrices import compute_block_slices
from tmlc_dist.data.memory_source import MemorySource, as_matrix, as_vector, check_view_sizes
from tmlc_dist.data.names import ID, OTHER_ID, filter_by_role, format_list, generate_view_names
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.source import Source
from tmlc_dist.data.spec import ReadOptions
from tmlc_dist.errors import DataError

_ID_COLUMN = "\0id"  # cannot collide with a column name
_INDEX_COLUMN = "\0index"


def from_frames(
    views: dict[str, Any], keys: dict[str, Any], view_sizes: Sequence[int] | None, schema: Schema | None
) -> Source:
    """`keys` maps "label", "group" and "id" to the values that were passed separately from `views`."""
    if schema and not keys and (source := _try_numeric_fast_path(views, schema)):
        return source
    tables, indexes = [], {}
    for name, view in views.items():
        if hasattr(view, "columns"):
            frame = view if isinstance(view, pd.DataFrame) else view.to_pandas()
            tables.append(_annotate_frame(name, frame, keys, schema, view_sizes))
            indexes[tables[-1]] = frame.index
        else:
            tables.append(AnnotatedTable(name, MemoryTable(f"View {name!r}", {name: as_matrix(view, name)})))
    _attach_keys(tables, indexes, keys)
    label_table = None if schema else next((annotated for annotated in tables if annotated.label), None)
    infer_time_column("X", tables, ReadOptions(), schema)
    is_only_table = len(views) == 1 and (not schema or any(view.columns for view in schema))
    for annotated in tables[: len(views)]:
        if annotated.id != _ID_COLUMN and annotated.id:
            annotated.ignored.append(annotated.id)
            annotated.id = None
        if label_table and annotated.table.has_names and view_sizes is None:
            exclude_leaking_columns(annotated, label_table)
        patterns, columns = None, annotated.get_unassigned_columns()
        if view_sizes is not None and len(views) == 1:
            check_view_sizes(view_sizes, len(columns))
            blocks = zip(generate_view_names(len(view_sizes)), compute_block_slices(view_sizes), strict=True)
            patterns = {name: columns[block] for name, block in blocks}
        elif not schema and annotated in indexes:
            vectors = {column: [column] for column in columns if annotated.table.kinds[column] == "vector"}
            patterns = {annotated.stem: [c for c in columns if c not in vectors] if vectors else ["*"]} | vectors
        infer_views(annotated, patterns, ReadOptions(), schema, is_only_table)
    if label_table and "group" not in keys:
        infer_group_from_ids(tables, label_table)
        check_group_leakage(tables, label_table, has_flags=False)
    for annotated in tables:
        annotated.table.has_final_labels = True
    source = JoinedSource("X", tables, ReadOptions(), report_join_method=False)
    group_columns = [t.group for t in tables if t.group and t.group.isprintable()]
    columns_by_role = {"group": group_columns, "time": [t.time for t in tables if t.time]}
    source.roles = {role: repr(columns[-1]) for role, columns in columns_by_role.items() if columns}
    return source


def _attach_keys(tables: list[AnnotatedTable], indexes: dict[AnnotatedTable, pd.Index], keys: dict[str, Any]) -> None:
    """Add `keys` and the sample ids to `tables` as columns. `indexes` has the index of each data frame."""
    ids = {t: pd.Index(t.get_values(t.id), name=t.id) if t.id else index for t, index in indexes.items()}
    id_columns = [ids[annotated] for annotated in indexes if annotated.id]
    if _has_equal_indexes(id_columns) and _has_equal_indexes(list(indexes.values())):  # all frames share the ids
        ids = dict.fromkeys(ids, id_columns[0] if id_columns else next(iter(ids.values())))
    needs_join = not _has_equal_indexes(list(ids.values()))
    if needs_join and (len(ids) < len(tables) or not all(map(_is_id_index, ids.values()))):
        raise _create_index_mismatch_error()
    for role, values in keys.items():
        _add_key_values(role, values, tables, indexes, ids, needs_join)
    for annotated, index in ids.items() if needs_join else list(ids.items())[:1]:
        if needs_join or ("id" not in keys and _is_id_index(index)):
            _attach_key_column(annotated, "id", index.to_numpy())


def _try_numeric_fast_path(views: dict[str, Any], schema: Schema) -> Source | None:
    """Skip inference, which takes longer than predicting a row, for numeric frames with exactly the model's columns."""
    frames = list(views.values())
    if not all(isinstance(frame, pd.DataFrame) for frame in frames) or any(
        v.encoders or v.raw is not v for v in schema
    ):
        return None
    expected = {view.name: list(view.features or ()) for view in schema}
    if list(views) == generate_view_names(1):
        expected = {next(iter(views)): [feature for features in expected.values() for feature in features]}
    index, actual = frames[0].index, [(name, frame.columns.tolist()) for name, frame in views.items()]
    if actual != list(expected.items()) or not len(index) or not _has_equal_indexes([frame.index for frame in frames]):
        return None
    matrices = [frame.to_numpy() for frame in frames]
    if any(matrix.dtype.kind not in "fiub" for matrix in matrices) or not all(view.features for view in schema):
        return None
    if len(matrices) < len(schema):
        matrices = [matrices[0][:, block] for block in compute_block_slices(view.width for view in schema)]
    return MemorySource("X", schema, matrices, ids=index.to_numpy() if _is_id_index(index) else None)


def _annotate_frame(
    name: str, frame: pd.DataFrame, keys: dict[str, Any], schema: Schema | None, view_sizes: Sequence[int] | None
) -> AnnotatedTable:
    table, index = convert_data_frame(f"View {name!r}", frame), frame.index
    annotated = AnnotatedTable(name, table, fixed_roles=set(keys))
    label = getattr(keys.get("label"), "name", None)
    annotated.ignored = [label] if isinstance(label, str) and label in table.kinds else []
    for view in schema or ():  # pandas types a column of absent vectors as float
        if view.name in frame and view.name not in view.columns and frame[view.name].isna().all(axis=None):
            table.kinds[view.name], table.columns[view.name] = "vector", pa.nulls(len(frame), pa.list_(pa.float32()))
    if view_sizes is not None:  # the sizes count these columns
        annotated.requested_features.update(
            set(filter_by_role(OTHER_ID, table.kinds)) - set(filter_by_role(ID, table.kinds))
        )
    infer_frame_roles(annotated, schema, has_default_index=index.name is None and index.dtype.kind in "iu")
    if view_sizes is not None:  # and a numeric time column
        annotated.requested_features.update(annotated.get_unassigned_columns())
    if not index.is_unique and (index.inferred_type == "string" or (index.name and index.dtype.kind in "iu")):
        table.columns[_INDEX_COLUMN] = index.to_numpy()
        annotated.excluded_ids.append(_INDEX_COLUMN)
    return annotated


def _attach_key_column(annotated: AnnotatedTable, role: str, values: np.ndarray) -> None:
    table = annotated.table
    assert isinstance(table, MemoryTable)
    if len(values) != table.n_rows:
        raise DataError(f"X has inconsistent numbers of samples: {table.n_rows:,} rows and {len(values):,} {role}s.")
    annotated.ignored += [column] if (column := getattr(annotated, role)) else []
    table.columns[f"\0{role}"] = values
    setattr(annotated, role, f"\0{role}")


def _add_key_values(
    role: str,
    values: Any,
    tables: list[AnnotatedTable],
    indexes: dict[AnnotatedTable, pd.Index],
    ids: dict[AnnotatedTable, pd.Index],
    needs_join: bool,
) -> None:
    """Attach `values` to the frame with the same row order, or append them to `tables` to be joined by id."""
    if isinstance(values, pd.DataFrame):
        id_columns = filter_by_role(ID, [column for column in values.columns if isinstance(column, str)])[:1]
        if values.shape[1] == 1 + len(id_columns):
            values = values.set_index(id_columns).iloc[:, 0] if id_columns else values.iloc[:, 0]
    vector, first_table = as_vector(values), next(iter(ids))
    if isinstance(values, pd.Series):
        value_index, index = values.index, ids[first_table]
        for annotated in indexes:
            # If the frames differ in row order, a positional index does not identify the matching frame.
            is_column = values.name in annotated.table.kinds and np.array_equal(
                annotated.get_values(str(values.name)), vector
            )
            if (value_index.equals(ids[annotated]) and not needs_join) or (
                value_index.equals(indexes[annotated]) and (not needs_join or is_column)
            ):
                return _attach_key_column(annotated, role, vector)
        has_ids = _is_id_index(value_index) and _is_id_index(index)
        if (
            has_ids
            and index.isin(value_index).any()
            and not any(t.id and value_index.equals(indexes[t]) for t in indexes)
        ):
            if not needs_join:
                return _attach_key_column(first_table, role, as_vector(values.reindex(index)))
            tables.append(
                AnnotatedTable(role, MemoryTable(f"The {role}s", {_ID_COLUMN: value_index.to_numpy()}), id=_ID_COLUMN)
            )
            return _attach_key_column(tables[-1], role, vector)
        if value_index.is_unique and index.is_unique and not needs_join:
            if value_index.inferred_type == index.inferred_type == "string":
                raise DataError(
                    f"The {role}s are indexed by {format_list(value_index, 3)}, and the views by "
                    f"{format_list(index, 3)}. "
                    "Use the same ids in both, or pass y.to_numpy() to pair them by position."
                )
            if len(value_index) == len(index) and index.isin(value_index).all():
                raise DataError(
                    f"The {role}s have the views' index in another order. Pass y.loc[X.index] to pair them by index, "
                    "or y.to_numpy() to pair them by position."
                )
    if needs_join:
        raise _create_index_mismatch_error()
    _attach_key_column(first_table, role, vector)


def _has_equal_indexes(indexes: list[pd.Index]) -> bool:
    return all(indexes[0].equals(other) for other in indexes[1:])


def _is_id_index(index: pd.Index) -> bool:
    """Whether `index` identifies the samples: it is unique, and is not the default range."""
    return bool(index.is_unique) and not (index.name is None and index.equals(pd.RangeIndex(len(index))))


def _create_index_mismatch_error() -> DataError:
    return DataError(
        "The data frames have different indexes, so their rows may be different samples. To join them, index every "
        "view and the labels (a Series) by a unique sample id. To pair rows by position, pass arrays."
    )
