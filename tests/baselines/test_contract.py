"""The contract of every comparison method."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import balanced_accuracy_score

from tests.baselines.tiny import make_tiny_baseline
from tests.support import make_views
from tmlc_dist.baselines import NAMES
from tmlc_dist.baselines.scaling import make_scaler
from tmlc_dist.errors import DataError

CLASSES = np.array(["wren", "crow", "lark"])
TRAIN, CODES = make_views([24, 18, 12], spread=2.5)
TEST, TEST_CODES = make_views([10, 10, 10], seed=1, spread=2.5)


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return make_tiny_baseline(name).fit(TRAIN, CLASSES[CODES])


def add_missing_values(views):
    """Row 0 has no view, rows 1 to 4 lack one, and row 5 lacks a cell."""
    views = {name: view.copy() for name, view in views.items()}
    views["a"][[0, 1, 2]] = views["b"][[0, 3, 4]] = views["a"][5, 0] = np.nan
    return views


def test_learns_and_predicts_the_original_labels(model):
    probability, prediction = model.predict_proba(TEST), model.predict(TEST)
    assert model.classes_.tolist() == ["crow", "lark", "wren"]
    assert balanced_accuracy_score(CLASSES[TEST_CODES], prediction) > 0.8
    assert probability.min() >= 0
    np.testing.assert_allclose(probability.sum(1), 1, atol=1e-5)
    np.testing.assert_array_equal(prediction, model.classes_[probability.argmax(1)])


def test_a_row_is_scored_the_same_in_any_batch(model):
    views = add_missing_values(TEST)
    batch_probability = model.predict_proba(views)
    for rows in ([0], [3], [29], [20, 4, 1]):
        subset_probability = model.predict_proba({name: view[rows] for name, view in views.items()})
        np.testing.assert_allclose(subset_probability, batch_probability[rows], atol=1e-3)


def test_views_are_matched_by_name_position_or_width(model):
    expected, frames = model.predict_proba(TEST), {name: pd.DataFrame(TEST[name]) for name in "ba"}
    for views_input in (frames, list(TEST.values()), np.hstack(list(TEST.values()))):
        np.testing.assert_allclose(model.predict_proba(views_input), expected, atol=1e-3)
    with pytest.raises(DataError, match="'b'"):
        model.predict({"a": TEST["a"], "b": TEST["b"][:, :2]})


def test_a_clone_refits_identically_from_one_matrix_and_preserves_the_global_rng(model):
    copy = clone(model).set_params(view_sizes=[8, 5])
    with pytest.raises(NotFittedError):
        copy.predict(TEST)
    torch.rand(1)
    state = torch.get_rng_state()
    probability = copy.fit(np.hstack(list(TRAIN.values())), CLASSES[CODES]).predict_proba(np.hstack([*TEST.values()]))
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_allclose(probability, model.predict_proba(TEST), atol=1e-3)


def test_pickling_preserves_the_probabilities(model):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(TEST), model.predict_proba(TEST))


def test_trains_on_one_row_classes_constant_features_and_absent_views(name):
    views, codes = make_views([1, 20, 2, 1])  # class 0's only row has no view at all
    views["b"][:, 0] = 7
    model = make_tiny_baseline(name).fit(add_missing_values(views), 10 * codes - 5)
    probability = model.predict_proba(add_missing_values(views))
    assert model.predict(views).dtype == codes.dtype
    assert model.classes_.tolist() == [-5, 5, 15, 25]
    np.testing.assert_allclose(probability.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(probability[0], 1 / 4)


def test_rejects_a_single_class_and_an_always_absent_view(name):
    with pytest.raises(DataError, match="one class"):
        make_tiny_baseline(name).fit(TRAIN, np.zeros_like(CODES))
    with pytest.raises(DataError, match="'b'"):
        make_tiny_baseline(name).fit(TRAIN | {"b": np.full_like(TRAIN["b"], np.nan)}, CODES)


@pytest.mark.parametrize("name", ["logistic", "smote-logistic", "svm", "lightgbm", "h2t"])
def test_a_sparse_view_is_learnt(name):
    def make_word_counts(codes, seed):
        """Each class has 5 exclusive words among 3,000, and a row holds 4 of them."""
        columns = 200 * (5 * codes[:, None] + np.random.default_rng(seed).integers(5, size=(len(codes), 4)))
        rows = np.repeat(np.arange(len(codes)), 4)
        return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns.ravel())), (len(codes), 3000))

    model = make_tiny_baseline(name).fit({"words": make_word_counts(CODES, 0)}, CODES)
    assert model.score({"words": make_word_counts(TEST_CODES, 1)}, TEST_CODES) > 0.8


def test_scaling_keeps_a_view_sparse_and_imputes_its_missing_cells():
    view = sparse.csr_array(np.array([[0, 0], [np.nan, 0], [np.nan, 1], [2, 0]]))
    scaled = make_scaler(view, "standard")(view)
    assert sparse.issparse(scaled) and np.isfinite(scaled.data).all()
