"""Which input cells a model imputes or clips, and their counts by feature name.

A feature index numbers the input columns of all views in schema order. A category or a text is one feature.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmlc_dist.data import Schema, View
from tmlc_dist.data.matrices import Matrix, as_dense, find_present_rows, is_sparse
from tmlc_dist.data.shards import Shard
from tmlc_dist.features import ViewTransform
from tmlc_dist.features.cleaning import Cleaner
from tmlc_dist.features.statistics import DatasetStatistics
from tmlc_dist.support.process_group import ProcessGroup

REPLACED_FEATURES = "replaced_features"  # the table column that holds the result of `list_replaced_features`
MAX_LISTED_FEATURES = 8


def _get_cleaner(transform: ViewTransform) -> Cleaner | None:
    return getattr(transform, "cleaner", None)


def find_replaced_cells(
    schema: Schema, transforms: Sequence[ViewTransform], views: Sequence[Matrix]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the feature index of each replaced cell, sorted by row. An absent view has none."""
    offsets, cells = _compute_offsets(schema), [np.zeros(0, int)]
    for view, transform, x, offset in zip(schema, transforms, views, offsets, strict=False):
        if cleaner := _get_cleaner(transform):
            mask = cleaner.find_replaced_cells(as_dense(x))
        else:
            mask = np.isnan(x.data if is_sparse(x) else x)
        if mask.any():
            rows, columns = mask.nonzero() if mask.ndim == 2 else (index[mask] for index in x.tocoo().coords)
            keys = rows.astype(np.int64) * offsets[-1] + offset + _map_columns_to_features(view)[columns]
            cells.append(keys[find_present_rows(x)[rows]])
    return np.divmod(np.unique(np.concatenate(cells)) if len(cells) > 1 else cells[0], offsets[-1])


def count_replaced_cells(schema: Schema, transforms: Sequence[ViewTransform], views: Sequence[Matrix]) -> np.ndarray:
    """Return the number of replaced cells in each row."""
    return np.bincount(find_replaced_cells(schema, transforms, views)[0], minlength=views[0].shape[0])


def list_replaced_features(
    schema: Schema, transforms: Sequence[ViewTransform], views: Sequence[Matrix], counts: np.ndarray
) -> pa.ListArray:
    """Return for each row the feature indices of its replaced cells. `counts` is from `count_replaced_cells`."""
    rows = np.flatnonzero(counts)
    features = find_replaced_cells(schema, transforms, [x[rows] for x in views])[1] if len(rows) else rows
    return pa.ListArray.from_arrays(np.r_[0, counts.cumsum()].astype(np.int32), features.astype(np.int32))


def count_by_feature(schema: Schema, table: pa.Table) -> dict[str, int]:
    """Return the number of replaced cells by feature name, from the `REPLACED_FEATURES` column of `table`."""
    return _label_counts(schema, np.bincount(pc.list_flatten(table[REPLACED_FEATURES]).to_numpy()))


def count_training_cells(
    schema: Schema,
    transforms: Sequence[ViewTransform],
    statistics: DatasetStatistics,
    shard: Shard,
    rows: np.ndarray,
    group: ProcessGroup,
) -> dict[str, int]:
    """Count by feature name the replaced cells of the `rows` in `statistics`. Only outliers need another pass."""
    counts, has_outliers = [], False
    for view, transform, moments, row_count in zip(
        schema, transforms, statistics.moments, statistics.has_view.sum(0), strict=True
    ):
        first_columns = np.unique(_map_columns_to_features(view), return_index=True)[1]
        counts.append((row_count - moments.count)[first_columns])
        if cleaner := _get_cleaner(transform):
            has_outliers |= ((moments.low < cleaner.arrays.low) | (moments.high > cleaner.arrays.high)).any()
    missing_counts = np.concatenate(counts)

    def count_shard_cells() -> np.ndarray:
        features = (find_replaced_cells(schema, transforms, views)[1] for _, views in shard.iter_rows(rows))
        return sum((np.bincount(indices, minlength=len(missing_counts)) for indices in features), 0 * missing_counts)

    if has_outliers:
        return _label_counts(schema, np.sum(group.gather_objects(group.run_on_all_ranks(count_shard_cells)), 0))
    return _label_counts(schema, missing_counts)


def _label_counts(schema: Schema, counts: np.ndarray) -> dict[str, int]:
    """Key the non-zero `counts`, given by feature index, by feature name, in descending order.

    The name is `view/feature`, or the feature's own if it has one and there is a single view.
    """
    offsets, view_columns, result = _compute_offsets(schema), [view.columns for view in schema], {}
    for index in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
        v = int(np.searchsorted(offsets, index, "right")) - 1
        name = view_columns[v][index - offsets[v]] if view_columns[v] else str(index - offsets[v])
        result[name if len(schema) == 1 and view_columns[v] else f"{schema[v].name}/{name}"] = int(counts[index])
    return result


def format_replaced_counts(counts: dict[str, int]) -> str:
    """Describe `counts`, as `_label_counts` returns them, in one line."""
    parts = [f"{name}: {count:,}" for name, count in sorted(counts.items(), key=lambda item: -item[1])]
    if len(parts) > MAX_LISTED_FEATURES:
        parts[MAX_LISTED_FEATURES:] = [f"and {len(parts) - MAX_LISTED_FEATURES:,} more feature(s)"]
    return f"Missing or outlying cells, imputed or clipped: {sum(counts.values()):,} ({', '.join(parts)})."


def _compute_offsets(schema: Schema) -> list[int]:
    """Return each view's first feature index, followed by the total."""
    return list(accumulate((len(view.encoders) or view.width for view in schema), initial=0))


def _map_columns_to_features(view: View) -> np.ndarray:
    """Return for each column of the view's matrix the index of its feature within the view."""
    widths = [encoder.width for encoder in view.encoders]
    return np.repeat(np.arange(len(widths)), widths) if widths else np.arange(view.width)
