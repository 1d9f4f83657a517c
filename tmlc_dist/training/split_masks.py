"""Assigning the training rows to the initializer's sample, to validation, and to gradient steps."""

import numpy as np

from tmlc_dist.config import Config
from tmlc_dist.data.shards import Shard
from tmlc_dist.data.splitting.splits import Task, compute_class_cap, sample_groups_per_class, sample_per_class
from tmlc_dist.errors import DataError
from tmlc_dist.features.cleaning import count_groups_by_class
from tmlc_dist.features.statistics import DatasetStatistics, compute_statistics
from tmlc_dist.members.closed_form.centroids import MIN_CLUSTER_GROUPS, select_first_groups
from tmlc_dist.members.context import SplitMasks
from tmlc_dist.members.recipes import Recipe
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.seeds import create_rng

MAX_HELD_OUT_FLOATS = 2**20


def assign_rows(task: Task, shard: Shard, recipe: Recipe, group: ProcessGroup) -> tuple[SplitMasks, DatasetStatistics]:
    """Also makes the first pass over the training rows, which fetches the sample."""
    sampled, validation, usable, gradient = np.zeros((4, len(task.train)), bool)
    config, labels, class_count = recipe.config, task.codes[task.train], len(task.classes)
    is_eligible = _thin_by_weight(task, config)
    counts, is_closed_form = np.bincount(labels, minlength=class_count), recipe.initializer.fits_heads
    sample_size = recipe.initializer.compute_sample_size(class_count, sum(view.width for view in task.schema))
    if recipe.is_calibrated:
        rng = create_rng(config.seed, "calibration")
        quota = np.maximum(counts // 10, np.minimum((counts + 2) // 4, 5) * is_closed_form)
        quota = _allocate_quotas(quota, min(20_000, max(500, MAX_HELD_OUT_FLOATS // class_count)), rng)
        times = None if task.times is None else task.times[task.train]
        validation[task.train] = sample_groups_per_class(labels, quota, rng, task.groups[task.train], times)
    validation &= is_eligible
    is_small_class = (0.8 * counts <= compute_class_cap(counts, sample_size)) & is_closed_form
    candidates = is_eligible & ~np.isin(task.groups, task.groups[validation & ~is_small_class[task.codes]])
    sampled[candidates] = sample_class_balanced(
        task.codes[candidates], sample_size, create_rng(config.seed, "design sample")
    )

    if sample_size:
        sampled[_complete_sampled_groups(task, sampled, candidates)] = True

    row_groups = task.groups if np.bincount(task.groups[task.train]).max() > 1 else None
    statistics = compute_statistics(shard, task.schema, task.train, sampled, group, row_groups)
    for view, row_count in zip(task.schema, statistics.has_view.sum(0), strict=True):
        if not row_count:
            raise DataError(f"View {view.name!r} is absent from every training row. Leave it out of the data.")
    extra = _sample_rare_views(labels, statistics.has_view & candidates[task.train, None], sampled[task.train], config)
    if extra.any():
        sampled[task.train] |= extra
        statistics.sample = compute_statistics(shard, task.schema, sampled, sampled, group).sample

    usable[task.train] = statistics.has_view.any(1)
    validation &= usable
    unseen = validation & ~np.isin(task.groups, task.groups[sampled])
    trainable = usable & is_eligible & ~unseen
    gradient[trainable] = True
    if (limit := recipe.max_gradient_rows) and trainable.sum() > limit:
        gradient[trainable] = sample_class_balanced(
            task.codes[trainable], limit, create_rng(config.seed, "gradient rows")
        )
    return SplitMasks(usable, sampled, validation, unseen, gradient), statistics


def _thin_by_weight(task: Task, config: Config) -> np.ndarray:
    """A mask of training rows that can stand for the weighted rows where weights cannot be used, as in closed form.

    A row is kept in proportion to its weight, and always from its class's weighted mean weight upwards.
    """
    if task.weights is None:
        return task.train
    weights = task.weights * task.train
    typical = np.bincount(task.codes, weights**2) / np.bincount(task.codes, weights)
    return create_rng(config.seed, "sample weights").random(len(weights)) * typical[task.codes] < weights


def _complete_sampled_groups(task: Task, sampled: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Rows that give each sampled class enough groups for a landmark that discloses none of them."""
    counts = count_groups_by_class(task.codes[sampled], task.groups[sampled])
    rows = np.flatnonzero(
        task.train & np.isin(task.codes, np.flatnonzero((counts > 0) & (counts < MIN_CLUSTER_GROUPS)))
    )
    rows = rows[np.lexsort((~candidates[rows], ~sampled[rows]))]
    return rows[select_first_groups(task.codes[rows], task.groups[rows])] if len(rows) else rows


def _sample_rare_views(labels: np.ndarray, has_view: np.ndarray, sampled: np.ndarray, config: Config) -> np.ndarray:
    """A mask of extra rows for the sample, for each view that few sampled rows have. `has_view` is (N, V)."""
    min_count, extra = config.landmarks // 5, np.zeros_like(sampled)
    rare_views = np.flatnonzero(has_view[sampled].sum(0) < np.minimum(has_view.sum(0), min_count))
    for v in rare_views.tolist():
        size, rng = min(min_count, config.landmarks // len(rare_views)), create_rng(config.seed, "rare view", v)
        extra[has_view[:, v]] |= sample_class_balanced(labels[has_view[:, v]], size, rng)
    return extra & ~sampled


def sample_class_balanced(labels: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of `size` rows, divided among the classes as equally as their counts allow."""
    return sample_per_class(labels, _allocate_quotas(np.bincount(labels), size, rng), rng)


def _allocate_quotas(counts: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    quota = np.minimum(counts, compute_class_cap(counts, size))
    quota[rng.permutation(np.flatnonzero(quota < counts))[: size - quota.sum()]] += 1
    return quota
