"""The default recipe as a whole: its discount and its calibration."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from benchmarks.support import split_long_tailed
from tests.support import make_views
from tmlc_dist import TMLCClassifier
from tmlc_dist.errors import ConfigError
from tmlc_dist.metrics.classification import compute_calibration_error
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.held_out import HeldOutCases

SHAPE = {"widths": (12, 9, 6), "spread": 0.6}
TRAIN, TEST = make_views([200, 80, 30, 10], **SHAPE), make_views([300] * 4, seed=1, **SHAPE)


@pytest.fixture(scope="module", params=[{}, {"config": {"landmarks": 60}}], ids=["small", "beyond the sample"])
def model(request):
    return TMLCClassifier(**request.param).fit(*TRAIN)


def add_noise(view, sigma):
    return view + sigma * np.ptp(view, axis=0) * np.random.default_rng(0).normal(size=view.shape)


def test_noise_is_uncertain_and_abstains(model):
    clean = model.predict_opinion(TEST[0])
    noise = model.predict_opinion({name: add_noise(view, 1) for name, view in TEST[0].items()})
    assert roc_auc_score(np.repeat([0, 1], 1200), np.r_[clean.uncertainty, noise.uncertainty]) > 0.98
    assert clean.abstain.mean() < 0.1 and noise.abstain.mean() > 0.95


def test_a_broken_view_counts_as_an_absent_one(model):
    broken = model.predict_opinion(TEST[0] | {"b": add_noise(TEST[0]["b"], 10)})
    absent = model.predict_opinion(TEST[0] | {"b": TEST[0]["b"] * np.nan})
    np.testing.assert_allclose(broken.probability, absent.probability, atol=1e-2)
    assert broken.view_uncertainty[:, 1].min() > 0.99


def test_one_corrupt_training_row_spoils_nothing():
    views = {name: view.copy() for name, view in TRAIN[0].items()}
    for view in views.values():
        view[3] = -9999
    model = TMLCClassifier().fit(views, TRAIN[1])
    assert model.n_filled_cells_ == 12 + 9 + 6
    assert model.score(*TEST) > TMLCClassifier().fit(*TRAIN).score(*TEST) - 0.02
    assert model.predict_opinion({name: add_noise(view, 1) for name, view in TEST[0].items()}).abstain.mean() > 0.95


@pytest.mark.parametrize("change", [lambda x: x + 100, lambda x: 3 * x], ids=["far away", "spread out"])
def test_an_unusual_rare_class_is_still_familiar(change):
    train, test = ({name: np.where(y[:, None] == 3, change(x), x) for name, x in xs.items()} for xs, y in (TRAIN, TEST))
    opinion = TMLCClassifier().fit(train, TRAIN[1]).predict_opinion(test)
    assert opinion.abstain[TEST[1] == 3].mean() < 0.05
    assert (opinion.choice[TEST[1] == 3] == 3).mean() > 0.8


def test_rows_that_are_mostly_filled_in_abstain(model):
    views = {name: np.where(np.arange(view.shape[1]) == 0, view, np.nan) for name, view in TEST[0].items()}
    opinion = model.predict_opinion(views)
    assert opinion.abstain.all() and (opinion.filled_cells == 11 + 8 + 5).all()


def test_a_view_that_few_rows_have_is_not_lost():
    (views, labels), (test, truth) = make_views([1500] * 2, spread=2), make_views([50] * 2, seed=1, spread=2)
    views["a"], test["a"] = (np.random.default_rng(0).normal(size=(len(y), 8)) for y in (labels, truth))
    views["b"][np.arange(3000) % 150 > 0] = np.nan
    model = TMLCClassifier(epochs=(2, 0), config={"landmarks": 100}).fit(views, labels)
    assert model.score(test, truth) > 0.95


def test_views_that_disagree_raise_the_conflict(model):
    swapped = model.predict_opinion(TEST[0] | {"a": np.roll(TEST[0]["a"], 300, axis=0)})
    assert swapped.conflict.mean() > 1.1 * model.predict_opinion(TEST[0]).conflict.mean()


def test_probabilities_are_calibrated_for_equally_likely_classes(model):
    opinion = model.predict_opinion(TEST[0])
    assert compute_calibration_error(opinion.confidence, opinion.choice == TEST[1]) < 0.08


def test_a_target_error_trades_coverage_for_accuracy():
    wrong, answered = [], []
    for seed in range(2, 10):  # the threshold is an estimate, so the target holds on average over training sets
        model = TMLCClassifier(target_error=0.05).fit(*make_views([150, 100, 80, 60], seed=seed, **SHAPE))
        opinion = model.predict_opinion(TEST[0])
        wrong.append(opinion.choice != TEST[1])
        answered.append(~opinion.abstain)
    assert np.mean(wrong, where=answered) <= 0.05 < np.mean(wrong)
    assert np.mean(answered) > 0.5
    assert model.set_params(target_error=1e-9).predict_opinion(TEST[0]).abstain.all()
    with pytest.raises(ConfigError, match="default recipe"):
        TMLCClassifier("paper", epochs=(1, 1), target_error=0.1).fit(*TRAIN).predict(TEST[0])


def test_calibration_recovers_a_known_temperature():
    generator = torch.Generator().manual_seed(0)
    consensus = 5 * torch.rand(4, 20_000, generator=generator)
    truth = torch.multinomial((0.6 * consensus).softmax(0).T, 1, generator=generator)[:, 0]
    calibration = Calibration.fit(
        replace(HeldOutCases.create_empty(4, 1), consensus=consensus, truth=truth, weights=torch.ones(20_000))
    )
    assert calibration.beta == pytest.approx(0.6, abs=0.02)
    expected = [math.exp(2 * calibration.beta) - 1, 0]
    assert calibration.compute_evidence(torch.tensor([[2.0], [0]])).flatten().tolist() == pytest.approx(expected)


def test_calibration_does_not_magnify_rounding():
    consensus, truth = 9 * torch.rand(3, 100), torch.arange(100) % 3
    consensus[truth, torch.arange(100)] += 4
    cases = replace(HeldOutCases.create_empty(3, 1), truth=truth, weights=torch.ones(100))
    rounded = (consensus + 1e-6 * torch.randn(3, 100) for _ in range(20))
    assert np.ptp([Calibration.fit(replace(cases, consensus=values)).beta.item() for values in rounded]) < 2e-6


@pytest.mark.parametrize("counts", [[1, 1], [1, 1, 1, 1], [40, 1], [3] * 60])
def test_odd_shapes_with_constant_and_duplicate_input(counts):
    views, labels = make_views(counts, widths=(30, 1), spread=4)
    views["constant"] = np.full((len(labels), 3), 7.0)
    twice = {name: np.vstack([view, view]) for name, view in views.items()}
    model = TMLCClassifier().fit(twice, np.tile(labels, 2))
    opinion = model.predict_opinion(views)
    assert (opinion.choice == labels).all()
    assert (opinion.view_uncertainty[:, 2] == 1).all()


@pytest.mark.parametrize(("recipe", "floor"), [("paper", 0.93), ("default", 0.96)])
def test_long_tailed_handwritten(shared_data, recipe, floor):
    train, test = split_long_tailed(str(shared_data / "handwritten.mat"), seed=0)
    assert TMLCClassifier(recipe).fit(*train).score(*test) > floor


def add_sentinels(x, rng):
    return np.where(rng.random(x.shape) < 0.02, -9999, x)


def add_outliers_and_missing_cells(x, rng):
    x = np.where(rng.random(x.shape) < 0.05, np.nan, x)
    x[rng.integers(len(x), size=3)] = 1e9
    return x


def add_skew_and_tiny_negatives(x, rng):
    return np.where(rng.random(x.shape) < 0.002, -1e-6, np.exp(3 * x))


@pytest.mark.parametrize(
    "edit", [add_sentinels, add_outliers_and_missing_cells, add_skew_and_tiny_negatives, lambda x, _: np.sinh(3 * x)]
)
def test_bad_cells_and_heavy_tails_cost_little(edit):
    rng = np.random.default_rng(0)
    train, test = ({name: edit(x, rng) for name, x in views.items()} for views in (TRAIN[0], TEST[0]))
    assert TMLCClassifier().fit(train, TRAIN[1]).score(test, TEST[1]) > TMLCClassifier().fit(*TRAIN).score(*TEST) - 0.04


@pytest.mark.parametrize("settings", [{}, {"hidden": (4,), "epochs": (1, 1)}])
def test_a_saved_model_holds_no_training_row(tmp_path, settings):
    views, labels = make_views([40, 7, 2, 1], widths=(60,))
    TMLCClassifier(**settings).fit(views, labels).save(tmp_path)
    transform = TMLCClassifier.load(tmp_path).model_.transforms[0]
    rows = (views["a"] - transform.cleaner.arrays.shift) * transform.landmarks.arrays.scale
    distances = cdist(rows, transform.landmarks.arrays.table[:-2].T / -2).min(1) / np.linalg.norm(rows, axis=1)
    assert distances.min() > 0.2


def test_a_word_of_one_patient_gets_no_weight():
    labels, patients = np.arange(120) // 3 % 2, np.arange(120) // 3
    words = np.zeros((120, 1000), np.float32)
    words[np.arange(120), labels] = words[np.arange(120), 100 + patients] = 1
    model = TMLCClassifier().fit([sparse.csr_array(words)], labels, groups=patients)
    assert sorted(model.model_.transforms[0].columns.tolist()) == [0, 1]


@pytest.mark.parametrize(
    ("counts", "groups"),
    [([300, 300], np.r_[np.minimum(np.arange(300) // 3, 3), np.arange(4, 304)]), ([4] * 450, np.arange(1800))],
    ids=["one patient has most rows of a class", "more classes than landmarks"],
)
def test_a_small_sample_still_averages_three_groups_in_each_landmark(counts, groups):
    views, labels = make_views(counts, widths=(60,), spread=0.3)
    x = np.random.default_rng(1).normal(size=(len(labels), 60))[groups] + 0.1 * views["a"]
    model = TMLCClassifier(epochs=(0, 0), config={"landmarks": 20, "joint": "never"}).fit([x], labels, groups=groups)
    transform = model.model_.transforms[0]
    rows = (x - transform.cleaner.arrays.shift) * transform.landmarks.arrays.scale
    assert cdist(rows, transform.landmarks.arrays.table[:-2].T / -2, "cosine").min() > 0.1
