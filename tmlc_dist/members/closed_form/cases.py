"""Selection of the sample rows that are scored out of sample."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.data.splitting.splits import group_rows_by_class
from tmlc_dist.features.cleaning import count_groups_by_class

MAX_SCORE_COUNT, MIN_HELD_OUT_COUNT = 2**21, 500  # with many classes and views, only some groups are held out
ONE_SHOT_CLASSES, ONE_SHOT_REPEATS = 8, 6


class RemovalBatch(NamedTuple):
    """G refits that each exclude s rows."""

    rows: Tensor  # (G, s)
    is_scored: Tensor  # (G, s) a mask of the rows that are cases


class HeldOutCases(NamedTuple):
    """Leave-one-group-out cases, followed by one-shot cases, in which a class is reduced to one group."""

    removals: list[RemovalBatch]
    rows: Tensor  # (Q,) the row of each case
    groups: Tensor  # (Q,) that row's group
    weights: Tensor  # (Q,) summing to 1, with all classes weighted equally
    retained_rows: Tensor  # (Q,) a row of the one group that a one-shot case retains; -1 for other cases


def select_held_out_cases(
    labels: np.ndarray, groups: np.ndarray, view_count: int, is_required: np.ndarray
) -> HeldOutCases:
    """`groups` are numbered from 0. The groups of the rows in `is_required` are held out regardless of the limits.

    A single-group class cannot be held out, so one-shot cases of the smallest other classes serve as its proxy.
    """
    rows_by_group, class_sizes = group_rows_by_class(groups), np.bincount(labels)
    group_counts = count_groups_by_class(labels, groups)
    is_scorable = group_counts[labels] > 1
    candidates = np.unique(groups[is_scorable])
    stride = math.ceil(is_scorable.sum() / max(MIN_HELD_OUT_COUNT, MAX_SCORE_COUNT // (view_count * len(class_sizes))))
    in_class_order = candidates[np.argsort([labels[rows_by_group[g][0]] for g in candidates], kind="stable")]
    held_out_groups = [
        rows_by_group[g] for g in np.union1d(in_class_order[:: max(stride, 1)], groups[is_required & is_scorable])
    ]
    blocks = [
        np.array([rows for rows in held_out_groups if len(rows) == size])
        for size in sorted(set(map(len, held_out_groups)))
    ]
    removals = [(rows, is_scorable[rows]) for rows in blocks]
    retained = [np.full(is_scored.sum(), -1) for _, is_scored in removals]

    single_group_class_count = (group_counts == 1).sum()
    for k in [k for k in np.argsort(class_sizes, kind="stable") if group_counts[k] > 1][
        : ONE_SHOT_CLASSES if single_group_class_count else 0
    ]:
        class_groups = np.unique(groups[labels == k])
        for group in class_groups[:ONE_SHOT_REPEATS]:
            rows = np.flatnonzero(np.isin(groups, class_groups[class_groups != group]))
            if len(rows) < len(labels) - 1:
                removals.append((rows[None], labels[rows][None] == k))
                retained.append(
                    np.full((labels[rows] == k).sum(), np.flatnonzero((groups == group) & (labels == k))[0])
                )

    rows = np.concatenate([np.zeros(0, int), *(rows[is_scored] for rows, is_scored in removals)])
    retained_rows = np.concatenate([np.zeros(0, int), *retained])
    is_one_shot, case_labels, weights = retained_rows >= 0, labels[rows], np.zeros(len(rows))
    weights[~is_one_shot] = 1 / np.bincount(case_labels[~is_one_shot])[case_labels[~is_one_shot]]
    raw_weights = np.bincount(case_labels[is_one_shot])[case_labels[is_one_shot]] ** -0.5
    weights[is_one_shot] = raw_weights / raw_weights.sum() * single_group_class_count
    return HeldOutCases(
        [RemovalBatch(torch.from_numpy(rows), torch.from_numpy(is_scored)) for rows, is_scored in removals],
        torch.from_numpy(rows),
        torch.from_numpy(groups[rows]),
        torch.from_numpy(weights / weights.sum()).float(),
        torch.from_numpy(retained_rows),
    )
