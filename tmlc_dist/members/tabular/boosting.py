"""Gradient-boosted trees, trained by LightGBM."""

import math
from functools import partial

import numpy as np
import torch

from tmlc_dist.config import Config
from tmlc_dist.data.splitting.splits import group_rows_by_class
from tmlc_dist.features.cleaning import has_many_values
from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.members.tabular.base import FoldModel, TabularMember, run_tasks
from tmlc_dist.members.tabular.sample import LabelledRows, TabularSample, compute_row_weights, sample_capped_classes
from tmlc_dist.members.tabular.trees import Tree, TreeEnsemble, create_tree
from tmlc_dist.members.weighting import compute_tempered_losses
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.uncertainty.held_out import HeldOutCases

FOLD_COUNT = 3
MAX_ROUND_COUNT, MAX_TREE_COUNT = 60, 480  # a round has a tree for each class, so many classes take fewer rounds
TOTAL_LEARNING_RATE, MAX_LEARNING_RATE = 9, 0.3  # the first is summed over the rounds
COLUMN_FRACTION, MAX_TREE_COLUMNS = 0.6, 48
MAX_WORK = 2**27  # rows times trees times the columns of a tree
MAX_COLUMN_COUNT = 2048
MAX_LOSS_RATIO = 1.25  # of the first fold to the view networks, beyond which training stops
BALANCING_POWER = 0.5
MAX_TRIAL_ROW_COUNT = 5000  # up to which the folds are trained again with pseudo-rows
OVERSAMPLED_CLASS_SIZE, MAX_PSEUDO_ROWS_PER_ROW, TRANSFER_STRENGTH = 500, 5, 0.3
PARAMETERS = {
    "min_data_in_leaf": 5,
    "max_bin": 63,
    "num_threads": 1,
    "force_col_wise": True,
    "deterministic": True,
    "use_missing": False,
    "verbose": -1,
}


class BoostingMember(TabularMember):
    name, scorer_type, max_class_count = "boosted_trees", TreeEnsemble, 32

    @classmethod
    def accepts_columns(cls, dense_column_count: int, class_count: int) -> bool:
        return 0 < dense_column_count <= MAX_COLUMN_COUNT

    def fit_scorers(self, sample: TabularSample, data: TrainingData, context: TrainingContext) -> list[FoldModel]:
        """The member is trained on all the rows, which predicts three times as fast as the mean of the folds."""
        rows, config, cases = sample.training, context.config, data.calibration
        assert cases is not None
        masks, held_out = zip(*sample.split_folds(FOLD_COUNT, create_rng(config.seed, "boosting folds")), strict=True)

        def fit_folds(oversamples: bool, start: int = 0, stop: int = FOLD_COUNT) -> list[FoldModel]:
            scorers = run_tasks(partial(fit_boosted_trees, rows, config, oversamples), masks[start:stop], context)
            return list(map(FoldModel, scorers, held_out[start:stop], strict=True))

        (first_fold,) = fit_folds(False, stop=1)
        self.scorer = first_fold.scorer
        if not context.group.run_on_rank_zero(lambda: self._is_competitive(first_fold, sample, cases)):
            return []
        folds, oversamples = [first_fold, *fit_folds(False, start=1)], False
        is_small = len(rows.labels) <= MAX_TRIAL_ROW_COUNT and count_pseudo_rows(np.bincount(rows.labels)).any()
        if config.oversampling == "lending" and is_small:
            compute_loss, trial = partial(self.compute_held_out_loss, sample=sample, cases=cases), fit_folds(True)
            if oversamples := context.group.run_on_rank_zero(lambda: compute_loss(trial) < compute_loss(folds)):
                context.recorder.log_message("Pseudo-rows lower the held-out loss of the boosted trees.")
                folds = trial
        fit_rows = partial(fit_boosted_trees, rows, config, oversamples, np.ones(len(rows.labels), bool))
        self.scorer = context.group.run_on_rank_zero(fit_rows)
        return folds

    def _is_competitive(self, fold: FoldModel, sample: TabularSample, cases: HeldOutCases) -> bool:
        """Whether the loss of one fold is near that of the view networks on the same cases."""
        cases = cases.select_cases(mask := torch.from_numpy(fold.is_held_out) & ~cases.one_shot)
        features = sample.cases.select_rows(mask.nonzero()[:, 0])
        evidence = self.head.convert_rows(fold.scorer.score_rows(features), features)
        loss, base_loss = (
            compute_tempered_losses(logits, cases.truth, cases.weights).min() for logits in (evidence, cases.consensus)
        )
        return bool(loss <= MAX_LOSS_RATIO * base_loss)


def count_pseudo_rows(class_counts: np.ndarray) -> np.ndarray:
    shortfall = min(class_counts.max(), OVERSAMPLED_CLASS_SIZE) - class_counts
    return shortfall.clip(0, MAX_PSEUDO_ROWS_PER_ROW * class_counts)


def create_pseudo_rows(x: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows of small classes plus a fraction of the difference between two rows of any one class, and their indices.

    Columns with two values, such as categories, are copied.
    """
    counts, order = np.bincount(labels), np.argsort(labels, kind="stable")
    pairs = zip(group_rows_by_class(labels), count_pseudo_rows(counts), strict=True)
    centres = np.concatenate([np.resize(rng.permutation(rows), count) for rows, count in pairs])
    donors = rng.integers(len(x), size=len(centres))
    partners = order[(counts.cumsum() - counts)[labels[donors]] + rng.integers(counts[labels[donors]])]
    return x[centres] + np.float32(TRANSFER_STRENGTH) * has_many_values(x) * (x[donors] - x[partners]), centres


def fit_boosted_trees(rows: LabelledRows, config: Config, oversamples: bool, mask: np.ndarray) -> TreeEnsemble:
    """Trees on the rows in `mask`, whose outputs are the logits of equally frequent classes."""
    import lightgbm  # slow to import, and prediction does not need it

    class_count, column_count = len(rows.class_counts), rows.columns.shape[1]
    output_count = class_count if class_count > 2 else 1
    round_count = min(MAX_ROUND_COUNT, MAX_TREE_COUNT // output_count)
    tree_columns = min(math.ceil(COLUMN_FRACTION * column_count), MAX_TREE_COLUMNS)
    rng, used = create_rng(config.seed, "boosting"), np.flatnonzero(mask)
    used = used[sample_capped_classes(rows.labels[used], MAX_WORK // (round_count * output_count * tree_columns), rng)]
    x = rows.columns[used]
    sample_size = compute_row_weights(rows.labels[used], rows.weights[used], rows.class_counts, BALANCING_POWER)[
        0
    ].sum()
    if oversamples:
        pseudo_rows, centres = create_pseudo_rows(x, rows.labels[used], rng)
        x, used = np.vstack([x, pseudo_rows]), np.r_[used, used[centres]]
    labels, groups = rows.labels[used], rows.groups[used]
    weights, log_prior = compute_row_weights(labels, rows.weights[used], rows.class_counts, BALANCING_POWER)
    weights *= sample_size / weights.sum()  # pseudo-rows must not weaken the penalty
    # Boosting starts from the log prior, which the trees therefore do not contain.
    initial_scores = np.tile(log_prior, (len(x), 1)) if output_count > 1 else np.full(len(x), np.diff(log_prior)[0])
    parameters = PARAMETERS | {
        "objective": "multiclass" if output_count > 1 else "binary",
        "max_depth": config.boosting_depth,
        "num_leaves": 2**config.boosting_depth,
        "lambda_l2": config.boosting_penalty,
        "num_class": output_count,
        "learning_rate": min(TOTAL_LEARNING_RATE / round_count, MAX_LEARNING_RATE),
        "feature_fraction": tree_columns / column_count,
        "seed": int(rng.integers(2**31)),
    }
    dataset = lightgbm.Dataset(x, labels, weight=weights, init_score=initial_scores)
    sections = lightgbm.train(parameters, dataset, round_count).model_to_string().split("end of trees")[0]
    value_factors = np.array([1.0] if output_count > 1 else [0.0, 1.0])
    trees = [_parse_tree(section, value_factors, x, groups) for section in sections.split("\nTree=")[1:]]
    return TreeEnsemble.from_trees(trees, class_count)


def _parse_tree(section: str, value_factors: np.ndarray, x: np.ndarray, groups: np.ndarray) -> Tree:
    """From a tree in LightGBM's model format, where child −1 − i is leaf i. Here the leaves follow the splits."""
    fields = dict(line.split("=") for line in section.splitlines() if "=" in line)

    def parse_numbers(name: str) -> np.ndarray:
        return np.array(fields[name].split(), float)

    children = np.column_stack([parse_numbers("left_child"), parse_numbers("right_child")]).astype(np.int64)
    split_count = len(children)
    children = np.vstack(
        [np.where(children < 0, split_count - 1 - children, children), -np.ones((split_count + 1, 2), int)]
    )
    features, thresholds = (
        np.r_[parse_numbers(name), np.zeros(split_count + 1)] for name in ("split_feature", "threshold")
    )
    values = np.r_[parse_numbers("internal_value"), parse_numbers("leaf_value")][:, None] * value_factors
    return create_tree(children, features, thresholds, values, x, groups)
