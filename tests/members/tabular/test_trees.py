import numpy as np
import pytest
import torch
from sklearn.tree import ExtraTreeRegressor

from tmlc_dist.config import Config
from tmlc_dist.cpu_kernels.trees import sum_by_descent, sum_by_sweep
from tmlc_dist.features import MultiViewFeatures, ViewFeatures
from tmlc_dist.members.tabular.boosting import create_pseudo_rows, fit_boosted_trees
from tmlc_dist.members.tabular.sample import LabelledRows
from tmlc_dist.members.tabular.trees import TreeEnsemble, create_tree

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 4)).astype(np.float32)
TARGETS = np.c_[X[:, 0] * X[:, 1], X[:, 2]]


def wrap_columns(x):
    x, ones = torch.from_numpy(x), torch.ones(len(x))
    return MultiViewFeatures([ViewFeatures(x, x, ones, ones)])


def convert_learner(learner, groups):
    tree = learner.tree_
    children = np.c_[tree.children_left, tree.children_right]
    return create_tree(children, tree.feature, tree.threshold, tree.value[..., 0], X, groups)


@pytest.fixture(scope="module")
def learners():
    return [ExtraTreeRegressor(min_samples_leaf=3, random_state=seed).fit(X, TARGETS) for seed in range(3)]


@pytest.fixture(scope="module")
def ensemble(learners):
    return TreeEnsemble.from_trees([convert_learner(learner, np.arange(len(X))) for learner in learners], 2)


def test_the_kernel_and_the_torch_reference_predict_as_the_library_does(learners, ensemble):
    expected = sum(learner.predict(X) for learner in learners)
    np.testing.assert_allclose(ensemble.score_rows(wrap_columns(X)), expected, atol=1e-5)
    np.testing.assert_allclose(ensemble(wrap_columns(X)), expected, atol=1e-5)


@pytest.mark.parametrize("row_count", [0, 1, 13, 1200])
def test_both_kernels_give_identical_sums(ensemble, row_count):
    arguments = np.tile(X, (2, 1))[:row_count], *ensemble._get_nodes(), 2
    np.testing.assert_array_equal(sum_by_descent(*arguments), sum_by_sweep(*arguments))


def test_every_leaf_covers_three_groups_and_no_threshold_is_a_training_value():
    groups = np.argsort(np.argsort(X[:, 2])) // 10  # neighbouring rows share a group
    tree = convert_learner(ExtraTreeRegressor(random_state=0).fit(X, TARGETS), groups)
    numbered = tree._replace(values=np.arange(len(tree.values))[:, None])
    leaves = TreeEnsemble.from_trees([numbered], 1).score_rows(wrap_columns(X))[:, 0]
    assert len(tree.values) > 10
    assert all(len(set(groups[leaves == leaf])) >= 3 for leaf in range(len(tree.values)))
    assert not np.isin(tree.thresholds, X).any()


def test_attributions_credit_each_jump_to_the_column_that_caused_it(ensemble):
    end, slopes = X[:20] * np.float32([1, 1, 1, 0]), torch.ones(20, 2)
    start = np.zeros_like(end)
    (contributions,) = ensemble.attribute_scores(wrap_columns(start), wrap_columns(end), slopes)
    change = ensemble.score_rows(wrap_columns(end)) - ensemble.score_rows(wrap_columns(start))
    np.testing.assert_allclose(contributions.sum(1), change.sum(1), atol=1e-4)
    assert not contributions[:, 3].any()
    assert np.corrcoef(contributions[:, 2], end[:, 2])[0, 1] > 0.9


@pytest.mark.parametrize("edges", [[1.3], [0, 1.3]])
def test_boosted_trees_learn_a_threshold_and_ignore_the_class_sizes(edges):
    labels = np.digitize(X[:, 0], edges)
    rows = LabelledRows(wrap_columns(X), labels, np.arange(len(X)), np.ones(len(X)), np.bincount(labels))
    trees = fit_boosted_trees(rows, Config(), False, np.ones(len(X), bool))
    assert (trees.score_rows(wrap_columns(X)).argmax(1) == labels).mean() > 0.97
    np.testing.assert_allclose(trees(wrap_columns(X)), trees.score_rows(wrap_columns(X)), atol=1e-4)
    constant = LabelledRows(wrap_columns(0 * X), labels, rows.groups, rows.weights, rows.class_counts)
    logits = fit_boosted_trees(constant, Config(), False, np.ones(len(X), bool)).score_rows(wrap_columns(X[:1]))
    assert np.ptp(logits) < 0.3


def test_pseudo_rows_fill_small_classes_and_copy_binary_columns():
    x, labels = np.c_[X, X[:, 0] > 0].astype(np.float32), (np.arange(len(X)) < 20).astype(int)
    pseudo_rows, centres = create_pseudo_rows(x, labels, np.random.default_rng(0))
    assert len(centres) == 100 and labels[centres].all()
    assert np.array_equal(pseudo_rows[:, 4], x[centres, 4])
    assert 0.2 < (pseudo_rows - x[centres])[:, :4].std() < 0.6
