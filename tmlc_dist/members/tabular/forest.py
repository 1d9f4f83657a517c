"""Extremely randomized trees (Geurts, Ernst and Wehenkel, 2006), trained by scikit-learn."""

import math

import numpy as np

from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.members.tabular.base import FoldModel, TabularMember, run_tasks
from tmlc_dist.members.tabular.sample import TabularSample, compute_row_weights, sample_capped_classes
from tmlc_dist.members.tabular.trees import Tree, TreeEnsemble, create_tree
from tmlc_dist.support.seeds import create_rng

FOLD_COUNT, REPEAT_COUNT = 5, 20  # every tree holds out one fold of one repeat
CANDIDATE_FRACTION, MAX_CANDIDATE_COUNT = 0.7, 96  # of the columns, which compete for each split
MAX_TREE_CELLS = 2**18  # a tree's rows times its candidate columns
# These bound the model's size and the time of a prediction. Trees beyond the last limit only give held-out evidence.
MAX_LEAF_COUNT, MAX_DEPTH, MAX_STORED_LEAVES = 512, 16, 20_000
BALANCING_POWER = 0.5
MIN_LEAF_VALUE = 1e-6


class ForestMember(TabularMember):
    name, scorer_type, are_logits, max_class_count = "randomized_trees", TreeEnsemble, False, 64

    @classmethod
    def accepts_columns(cls, dense_column_count: int, class_count: int) -> bool:
        return dense_column_count > 0

    def fit_scorers(self, sample: TabularSample, data: TrainingData, context: TrainingContext) -> list[FoldModel]:
        from sklearn.tree import ExtraTreeClassifier  # slow to import, and prediction does not need it

        rows, seed, class_count = sample.training, context.config.seed, len(sample.training.class_counts)
        x, column_major = rows.columns, np.asfortranarray(rows.columns)
        candidate_count = min(math.ceil(CANDIDATE_FRACTION * x.shape[1]), MAX_CANDIDATE_COUNT)
        rng = create_rng(seed, "forest folds")
        folds = [fold for _ in range(REPEAT_COUNT) for fold in sample.split_folds(FOLD_COUNT, rng)]

        def fit_tree(index: int) -> Tree:
            rng, used = create_rng(seed, "forest tree", index), np.flatnonzero(folds[index][0])
            used = used[sample_capped_classes(rows.labels[used], MAX_TREE_CELLS // candidate_count, rng)]
            weights = np.zeros(len(x))  # scikit-learn skips the rows of weight 0
            weights[used], log_prior = compute_row_weights(
                rows.labels[used], rows.weights[used], rows.class_counts, BALANCING_POWER
            )
            learner = ExtraTreeClassifier(
                max_features=candidate_count,
                min_samples_leaf=context.config.forest_leaf_size,
                max_leaf_nodes=MAX_LEAF_COUNT,
                max_depth=MAX_DEPTH,
                random_state=rng.integers(2**31),
            )
            tree = learner.fit(column_major, rows.labels, weights, check_input=False).tree_
            children = np.column_stack([tree.children_left, tree.children_right])
            values = (tree.value[:, 0] + MIN_LEAF_VALUE) * np.exp(-log_prior)
            return create_tree(children, tree.feature, tree.threshold, values, x, np.where(weights, rows.groups, -1))

        trees = run_tasks(fit_tree, range(len(folds)), context)
        stored_count = np.searchsorted(np.cumsum([len(tree.values) for tree in trees]), MAX_STORED_LEAVES, "right")
        self.scorer = TreeEnsemble.from_trees(trees[: stored_count // FOLD_COUNT * FOLD_COUNT], class_count)
        pairs = zip(trees, folds, strict=True)
        return [FoldModel(TreeEnsemble.from_trees([tree], class_count), held_out) for tree, (_, held_out) in pairs]
