"""The first pass over the training rows: their statistics, and a bounded sample."""

from dataclasses import dataclass

import numpy as np

from tmlc_dist.data import Schema
from tmlc_dist.data.matrices import Matrix, create_absent_view, find_present_rows, stack_rows
from tmlc_dist.data.shards import Shard
from tmlc_dist.features.moments import Moments
from tmlc_dist.features.sparse import MIN_WIDTH, is_mostly_zero
from tmlc_dist.support.process_group import ProcessGroup


@dataclass
class DatasetStatistics:
    moments: list[Moments]  # of each view
    has_view: np.ndarray  # (rows, V)
    sample: list[Matrix]  # the views of the sampled rows, in row order


def compute_statistics(
    shard: Shard,
    schema: Schema,
    is_included: np.ndarray,
    is_sampled: np.ndarray,
    group: ProcessGroup,
    row_groups: np.ndarray | None = None,
) -> DatasetStatistics:
    """Summarize the rows in the mask `is_included`, and fetch those that are also in `is_sampled`, on every rank.

    In a wide view, a column whose non-zeros all lie in one of `row_groups` counts as having a single non-zero, so that
    it gets no weights that would disclose the group.
    """
    scans = group.gather_objects(
        group.run_on_all_ranks(lambda: _scan_shard(shard, schema, is_included, is_sampled, row_groups))
    )
    parts, group_ranges = zip(*scans, strict=True)
    moments = [sum(view[1:], view[0]) for view in zip(*(part.moments for part in parts), strict=True)]
    for v in group_ranges[0]:
        first_group, negated_last_group = np.min([ranges[v] for ranges in group_ranges], 0)
        moments[v].nonzero[first_group == -negated_last_group] = 1
    samples = [stack_rows(view) for view in zip(*(part.sample for part in parts), strict=True)]
    return DatasetStatistics(moments, np.concatenate([part.has_view for part in parts]), samples)


def _scan_shard(
    shard: Shard, schema: Schema, is_included: np.ndarray, is_sampled: np.ndarray, row_groups: np.ndarray | None
) -> tuple[DatasetStatistics, dict[int, np.ndarray]]:
    """Also returns, by wide view, the minima of the group and of the negated group over each column's non-zeros."""
    wide_views = [v for v, view in enumerate(schema) if view.width >= MIN_WIDTH and row_groups is not None]
    group_ranges = {v: np.full((2, schema[v].width), np.inf) for v in wide_views}
    samples = [[create_absent_view(0, view.width, view.sparse)] for view in schema]
    moments, has_view = [Moments.from_matrix(parts[0]) for parts in samples], [np.empty((0, len(schema)), bool)]
    for row_indices, views in shard.iter_rows(is_included):
        moments = [total + Moments.from_matrix(view) for total, view in zip(moments, views, strict=True)]
        has_view.append(np.column_stack([find_present_rows(view) for view in views]))
        for parts, view in zip(samples, views, strict=True):
            parts.append(view[is_sampled[row_indices]])
        for v, ranges in group_ranges.items():
            if row_groups is not None and is_mostly_zero(moments[v]):
                rows, columns = (abs(views[v]) > 0).nonzero()
                for minima, sign in zip(ranges, (1.0, -1.0), strict=True):
                    np.minimum.at(minima, columns, sign * row_groups[row_indices[rows]])
            else:  # a dense view gets no sparse head, and no column of it is excluded
                ranges[:] = -1
    return DatasetStatistics(moments, np.concatenate(has_view), [stack_rows(parts) for parts in samples]), group_ranges
