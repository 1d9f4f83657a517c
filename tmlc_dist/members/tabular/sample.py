"""The rows that the tabular members train on and score, which every rank holds."""

from dataclasses import dataclass

import numpy as np
import torch

from tmlc_dist.data.matrices import stack_rows
from tmlc_dist.data.splitting.splits import assign_folds, compute_class_cap, sample_per_class
from tmlc_dist.features import MultiViewFeatures, ViewFeatures, clean_views
from tmlc_dist.features.cleaning import count_groups_by_class
from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.support.seeds import create_rng

MIN_CLASS_GROUP_COUNT = 5  # smaller classes are not learnt: a leaf needs three groups, and a fold holds some out
MIN_LARGE_GROUP_COUNT, MIN_LARGE_GROUP_ROW_COUNT = 3, 10  # unless the groups are large, such as studies or sites
MIN_ROW_COUNT, MAX_ROW_COUNT, MAX_FLOATS = 2000, 2**14, 2**22
# Probabilities are multiplied by the class size to the minus this power. Even with balanced weights, a model of
# few rows covers too little of their class.
RARITY_POWER = 0.1


def find_learnt_classes(data: TrainingData) -> np.ndarray:
    """A mask of the classes with enough groups."""
    usable, class_count = data.masks.usable, len(data.class_counts)
    counts = count_groups_by_class(data.task.codes[usable], data.task.groups[usable])
    has_large_groups = np.bincount(data.task.codes[usable], minlength=class_count) >= MIN_LARGE_GROUP_ROW_COUNT
    min_counts = np.where(has_large_groups, MIN_LARGE_GROUP_COUNT, MIN_CLASS_GROUP_COUNT)
    return np.pad(counts, (0, class_count - len(counts))) >= min_counts


def count_dense_columns(data: TrainingData) -> int:
    pairs = zip(data.task.schema, data.transforms, strict=True)
    return sum(view.width for view, transform in pairs if not transform.is_sparse)


@dataclass(frozen=True)
class LabelledRows:
    """Training rows of the C learnt classes."""

    features: MultiViewFeatures
    labels: np.ndarray  # from 0 to C − 1
    groups: np.ndarray
    weights: np.ndarray  # the user's
    class_counts: np.ndarray  # (C,) in the whole training set

    @property
    def columns(self) -> np.ndarray:
        return self.features.visible_columns.numpy()


def sample_capped_classes(labels: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of at most `size` rows, which takes small classes whole and equally many rows of the others."""
    counts = np.bincount(labels)
    return sample_per_class(labels, np.minimum(counts, compute_class_cap(counts, size)), rng)


def compute_row_weights(
    labels: np.ndarray, weights: np.ndarray, class_counts: np.ndarray, power: float
) -> tuple[np.ndarray, np.ndarray]:
    """Row weights that divide each class's share by its size to the `power`, and the log prior that remains.

    The weights sum to their effective sample size. Logits minus the log prior are those of equally frequent classes.
    """
    sizes, totals = (np.bincount(labels, values, len(class_counts)) for values in (None, weights))
    mass = sizes.clip(min=1) ** (1.0 - power)
    weights = weights * mass[labels] / totals[labels]
    log_prior = np.log(mass) + RARITY_POWER * np.log(class_counts)
    return weights * (weights.sum() / np.square(weights).sum()), log_prior - log_prior.mean()


@dataclass(frozen=True)
class TabularSample:
    training: LabelledRows
    cases: MultiViewFeatures  # of the model's held-out cases, with the discounts that those have
    case_groups: np.ndarray

    @staticmethod
    def read(data: TrainingData, context: TrainingContext) -> TabularSample:
        """Makes one pass over the shards."""
        task, cases, is_learnt = data.task, data.calibration, find_learnt_classes(data)
        assert cases is not None
        rows, rng = np.flatnonzero(data.masks.usable & is_learnt[task.codes]), create_rng(context.config.seed, "sample")
        size = np.clip(MAX_FLOATS // max(count_dense_columns(data), 1), MIN_ROW_COUNT, MAX_ROW_COUNT)
        rows = rows[sample_capped_classes(task.codes[rows], size, rng)]
        is_read = np.zeros(len(task.codes), bool)
        is_read[rows] = is_read[cases.rows.numpy()] = True
        local = context.group.run_on_all_ranks(lambda: [views for _, views in data.shard.iter_rows(is_read)])
        chunks = [chunk for rank in context.group.gather_objects(local) for chunk in rank]
        cleaned = clean_views(data.transforms, [stack_rows(parts) for parts in zip(*chunks, strict=True)])
        features = MultiViewFeatures([_keep_inputs(view) for view in cleaned.views])
        indices = torch.from_numpy(is_read.cumsum() - 1)
        labels, groups = (is_learnt.cumsum() - 1)[task.codes[rows]], task.groups[rows].astype(np.int64)
        weights = np.ones(len(rows)) if task.weights is None else task.weights[rows]
        training = LabelledRows(
            features.select_rows(indices[rows]), labels, groups, weights, data.class_counts[is_learnt]
        )
        case_features = features.select_rows(indices[cases.rows]).replace_discount(cases.discount)
        return TabularSample(training, case_features, task.groups[cases.rows.numpy()])

    def split_folds(self, fold_count: int, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each fold, a mask of its training rows and a mask of the cases whose groups those do not include."""
        known_groups, groups = np.unique(self.training.groups, return_inverse=True)
        folds = assign_folds(self.training.labels, fold_count, rng, groups)
        fold_by_group = np.empty(len(known_groups), int)
        fold_by_group[groups] = folds
        indices = np.searchsorted(known_groups, self.case_groups).clip(max=len(known_groups) - 1)
        random_folds = rng.integers(fold_count, size=len(indices))
        case_folds = np.where(known_groups[indices] == self.case_groups, fold_by_group[indices], random_folds)
        return [(folds != fold, case_folds == fold) for fold in range(fold_count)]


def _keep_inputs(view: ViewFeatures) -> ViewFeatures:
    """Without the values of the view's own network, and with a discount of 1 wherever the view is present."""
    presence = (view.discount > 0).float()
    return ViewFeatures(view.cleaned[:, :0], view.cleaned, presence, presence, view.sparse)
