"""Class codes, stratified sampling, and the train/test split. No split divides a group."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tmlc_dist.config import Config
from tmlc_dist.data import Schema, Source
from tmlc_dist.data.infer.labels import reject_continuous_labels
from tmlc_dist.data.names import normalize_name
from tmlc_dist.data.splitting.grouping import compute_signatures, find_groups
from tmlc_dist.data.splitting.time_order import select_latest_rows
from tmlc_dist.errors import DataError
from tmlc_dist.support.seeds import create_rng

UNKNOWN_CLASS = -1  # the code of a label that is not among the classes


@dataclass(frozen=True)
class Task:
    """The labels, split and groups of all rows. Every rank has the same copy."""

    schema: Schema
    classes: np.ndarray  # (K,) sorted labels
    codes: np.ndarray  # (N,) each row's index in `classes`
    train: np.ndarray  # (N,) masks; a row that `long_tail` drops is in neither
    test: np.ndarray
    groups: np.ndarray  # (N,) integers below N; rows that share one stay on one side of every split
    weights: np.ndarray | None = None  # (N,) the importance of each row relative to the others of its class
    times: np.ndarray | None = None  # (N,) from `find_group_times`; if set, every split holds out the latest rows

    @property
    def is_refitted(self) -> bool:
        """Whether the test rows are scored by a model of the other rows, and the saved model then trains on all."""
        return bool((self.train & self.test).any())

    def select_split(self, train: np.ndarray, test: np.ndarray) -> Task:
        """Return the task with these masks. A class without a row in `train` becomes unknown."""
        trained_classes = np.unique(self.codes[train])
        codes = np.full(len(self.classes) + 1, UNKNOWN_CLASS, self.codes.dtype)  # the last maps UNKNOWN_CLASS to itself
        codes[trained_classes] = np.arange(len(trained_classes))
        return replace(self, classes=self.classes[trained_classes], codes=codes[self.codes], train=train, test=test)

    def apply_weights(self, weights: np.ndarray) -> Task:
        """Without the training rows of weight 0, and without the classes that have no others."""
        train = self.train & (weights > 0)
        is_kept = np.bincount(self.codes[train], minlength=len(self.classes)) > 0
        if is_kept.sum() < 2:
            raise DataError("sample_weight is positive for one class only. Training needs at least two classes.")
        codes = (is_kept.cumsum() - 1).clip(min=0)[self.codes]
        return replace(self, classes=self.classes[is_kept], codes=codes, train=train, weights=weights)


def make_task(
    source: Source, config: Config, groups: np.ndarray | None = None, times: np.ndarray | None = None
) -> Task:
    """Use the predefined split of `source`, or else `config.holdout`; then apply `config.long_tail`.

    Pass the result of `find_groups` as `groups` to avoid a pass over the data. Predefined test rows that share a group
    with a training row are neither trained on nor scored. With `times`, the holdout is the latest rows, and the task
    `is_refitted`.
    """
    labels, predefined_test = source.get_labels(), source.get_test_mask()
    classes = np.array(
        sorted(set((labels if predefined_test is None else labels[~predefined_test]).tolist())), dtype=labels.dtype
    )
    if len(classes) < 2:
        description = f"one class only ({classes.tolist()[0]!r})" if len(classes) else "no training rows"
        raise DataError(f"{source.name} has {description}. Training needs rows of at least two classes.")
    reject_continuous_labels(source.name, labels)
    codes = encode_labels(labels, classes)
    groups = find_groups(source, compute_signatures(source)) if groups is None else groups
    if predefined_test is None and times is not None:
        train, test = np.ones(len(codes), bool), select_latest_rows(times, config.holdout)
        if len(np.unique(codes[~test])) < 2:
            raise DataError(
                f"The earliest rows of {source.name} have one class only. Lower --holdout, or pass --time none."
            )
    elif predefined_test is None:
        test = sample_holdout(codes, config.holdout, create_rng(config.seed, "holdout"), groups)
        train = ~test
    else:
        train, test = ~predefined_test, predefined_test & ~np.isin(groups, groups[~predefined_test])
        if predefined_test.any() and not test.any():
            raise DataError(
                f"Every test row of {source.name} is a copy of a training row or shares a group with one, so none "
                "can be scored. Correct the split. If a group may lie on both sides of it, pass --group none."
            )
    if test.any():
        require_known_labels(source, labels[test], codes[test], classes)
    return Task(source.schema, classes, codes, apply_long_tail(codes, train, config), test, groups, times=times)


def apply_long_tail(codes: np.ndarray, rows: np.ndarray, config: Config) -> np.ndarray:
    """Return the subset of the mask `rows` that `config.long_tail` keeps."""
    selected = rows.copy()
    if config.long_tail:
        selected[rows] = sample_long_tail(codes[rows], config.long_tail, create_rng(config.seed, "long tail"))
    return selected


def encode_labels(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return indices into `classes`. Labels also match as strings, since a CSV cannot distinguish "7" from 7."""
    exact = {key: code for code, label in enumerate(classes.tolist()) for key in _list_label_variants(label)}
    normalized = {normalize_name(str(key)): code for key, code in exact.items()}  # True and TRUE are one class
    values = labels.tolist()
    code_by_value = {
        label: exact.get(label, exact.get(str(label), normalized.get(normalize_name(str(label)), UNKNOWN_CLASS)))
        for label in set(values)
    }
    return np.fromiter(map(code_by_value.__getitem__, values), np.int32, len(values))


def _list_label_variants(label: object) -> tuple[object, ...]:
    return (
        (label, str(label), f"{label:.0f}") if isinstance(label, float) and label.is_integer() else (label, str(label))
    )


def require_known_labels(source: Source, labels: np.ndarray, codes: np.ndarray, classes: np.ndarray) -> None:
    if (codes == UNKNOWN_CLASS).all():
        raise DataError(
            f"No test label of {source.name} (such as {labels[:3].tolist()}) is a class of the model "
            f"(such as {classes[:3].tolist()}). Use the same labels as in the training data."
        )


def group_rows_by_class(codes: np.ndarray, class_count: int = 0) -> list[np.ndarray]:
    """Return the ascending row indices of each class in `codes`."""
    return np.split(np.argsort(codes, kind="stable"), np.bincount(codes, minlength=class_count).cumsum()[:-1])


def sample_per_class(
    codes: np.ndarray, quota: np.ndarray, rng: np.random.Generator, times: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of `quota[k]` rows of each class k, or of all if it has fewer: random ones, or the latest."""
    selected = np.zeros(len(codes), bool)
    for rows, count in zip(group_rows_by_class(codes), quota, strict=False):
        selected[_shuffle_latest_first(rows, rng, times)[:count]] = True
    return selected


def _shuffle_latest_first(indices: np.ndarray, rng: np.random.Generator, times: np.ndarray | None) -> np.ndarray:
    shuffled = rng.permutation(indices)
    return shuffled if times is None else shuffled[np.argsort(-times[shuffled], kind="stable")]


def sample_groups_per_class(
    codes: np.ndarray, quota: np.ndarray, rng: np.random.Generator, groups: np.ndarray, times: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of whole groups with approximately `quota[k]` rows of each class k: random ones, or the latest.

    A class with more rows than its quota keeps at least one unselected row. If all groups are singletons, this equals
    `sample_per_class`.
    """
    if not quota.any():
        return np.zeros(len(codes), bool)
    if np.bincount(groups).max() == 1:
        return sample_per_class(codes, quota, rng, times)
    selected = np.zeros(groups.max() + 1, bool)
    for class_code, rows, unassigned, sizes in _iterate_classes_by_rarity(codes, groups, rng, times):
        deficit = quota[class_code] - selected[groups[rows]].sum()
        while (reduces_error := sizes < 2 * deficit).any():  # selecting it moves the class towards its quota
            unassigned, sizes = unassigned[reduces_error], sizes[reduces_error]
            count = max(1, int(np.searchsorted(sizes.cumsum(), deficit, "right")))
            selected[unassigned[:count]] = True
            deficit, unassigned, sizes = deficit - sizes[:count].sum(), unassigned[count:], sizes[count:]
    for rows, class_quota in zip(group_rows_by_class(codes), quota, strict=False):
        if class_quota < len(rows) and selected[groups[rows]].all():
            selected[groups[rng.choice(rows)]] = False
    return selected[groups]


def assign_folds(codes: np.ndarray, fold_count: int, rng: np.random.Generator, groups: np.ndarray) -> np.ndarray:
    """Return each row's zero-based fold. Each class's largest group goes to the fold with the fewest of its rows."""
    fold_by_group, fold_sizes = np.full(groups.max() + 1, -1), np.zeros(fold_count)
    group_sizes = np.bincount(groups)
    for _, rows, unassigned, sizes in _iterate_classes_by_rarity(codes, groups, rng):
        assigned_folds = fold_by_group[groups[rows]]
        fold_order = np.lexsort((fold_sizes, np.bincount(assigned_folds[assigned_folds >= 0], minlength=fold_count)))
        # Serpentine order, so that the first fold does not get the largest group of every round.
        fold_by_group[unassigned[np.argsort(-sizes, kind="stable")]] = np.resize(
            np.r_[fold_order, fold_order[::-1]], len(unassigned)
        )
        fold_sizes += np.bincount(fold_by_group[unassigned], group_sizes[unassigned], fold_count)
    return fold_by_group[groups]


def _iterate_classes_by_rarity(
    codes: np.ndarray, groups: np.ndarray, rng: np.random.Generator, times: np.ndarray | None = None
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each class code, its rows, its shuffled groups that no rarer class has, and its row count in each.

    A group can contain several classes. The rarest is the most constrained, so it determines the assignment.
    """
    rows_by_class, is_assigned = group_rows_by_class(codes), np.zeros(groups.max() + 1, bool)
    for class_code in np.argsort([len(rows) for rows in rows_by_class], kind="stable").tolist():
        rows = rows_by_class[class_code]
        class_groups, first_rows, sizes = np.unique(groups[rows], return_index=True, return_counts=True)
        group_times = None if times is None else times[rows[first_rows]]
        order = _shuffle_latest_first(np.flatnonzero(~is_assigned[class_groups]), rng, group_times)
        is_assigned[class_groups] = True
        yield class_code, rows, class_groups[order], sizes[order]


def sample_holdout(
    codes: np.ndarray, fraction: float, rng: np.random.Generator, groups: np.ndarray | None = None
) -> np.ndarray:
    """Return a stratified `fraction` of the rows, in whole groups. Every class keeps at least one training row."""
    counts = np.bincount(codes)
    quota = np.minimum(np.round(fraction * counts).astype(int), counts - 1)
    return sample_groups_per_class(codes, quota, rng, np.arange(len(codes)) if groups is None else groups)


def sample_long_tail(codes: np.ndarray, decay: float, rng: np.random.Generator) -> np.ndarray:
    """The paper's long-tail subsampling: class k keeps max(1, ⌊n₀ exp(−decay · k)⌋) rows."""
    counts = np.bincount(codes)
    return sample_per_class(
        codes,
        np.array([max(1, int(counts[0] * math.exp(-decay * class_code))) for class_code in range(len(counts))]),
        rng,
    )


def compute_class_cap(counts: np.ndarray, total: int) -> int:
    """Return the largest per-class row limit for which the classes sum to at most `total` rows."""
    ascending = np.sort(counts)
    smaller_class_totals = ascending.cumsum() - ascending
    return int(((total - smaller_class_totals) // np.arange(len(counts), 0, -1)).max())
