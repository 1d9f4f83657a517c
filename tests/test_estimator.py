import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from tests.support import make_views
from tmlc_dist import TMLCClassifier
from tmlc_dist.errors import ConfigError, DataError, ModelError, OutputError

TRAIN, TEST = make_views([60, 20, 6]), make_views([20, 20, 20], seed=1)


@pytest.fixture(scope="module", params=["paper", "default"])
def model(request):
    return TMLCClassifier(request.param).fit(*TRAIN)


def list_expected_failures(estimator):
    reason = "Held-out rows and trees are drawn at random, so a weight equals repeated rows only on average."
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@parametrize_with_checks([TMLCClassifier(epochs=(3, 3))], expected_failed_checks=list_expected_failures)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "settings",
    [{"hidden": (16,)}, {"oversampling": "none"}, {"oversampling": "random"}, {"config": {"neighbor_scope": "same"}}],
)
@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_each_variant_learns(recipe, settings):
    assert TMLCClassifier(recipe, epochs=(200, 30), **settings).fit(*make_views([60, 40, 30])).score(*TEST) > 0.9


def test_outputs_form_an_opinion(model):
    opinion = model.predict_opinion(TEST[0])
    np.testing.assert_allclose(opinion.belief.sum(1) + opinion.uncertainty, 1, atol=1e-5)
    np.testing.assert_allclose(
        model.predict_proba(TEST[0]), opinion.belief + opinion.uncertainty[:, None] / 3, atol=1e-5
    )
    assert opinion.view_uncertainty.shape == (60, 2)
    assert model.score(*TEST) > 0.9


def test_a_row_is_predicted_the_same_alone_in_a_batch_and_with_views_reordered(model):
    together = model.predict_proba(TEST[0])
    alone = model.predict_proba({name: TEST[0][name][7:8] for name in ("b", "a")})
    np.testing.assert_allclose(alone[0], together[7], atol=1e-5)
    np.testing.assert_array_equal(model.predict_proba(list(TEST[0].values())), together)


def test_no_view_means_no_evidence(model):
    views = {name: view[:2].copy() for name, view in TEST[0].items()}
    views["a"][:] = views["b"][0] = np.nan
    opinion = model.predict_opinion(views)
    assert (opinion.uncertainty[0], opinion.belief[0].tolist()) == (1, [0, 0, 0])
    assert opinion.probability[0] == pytest.approx(1 / 3)
    assert opinion.abstain.tolist() == [True, False]
    assert opinion.view_uncertainty[1, 0] == 1 > opinion.view_uncertainty[1, 1]


def test_values_near_the_float_limit_give_finite_output(model):
    opinion = model.predict_opinion({name: np.sign(view) * 3e38 for name, view in TEST[0].items()})
    np.testing.assert_allclose(opinion.probability.sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_training_with_absent_views_and_a_missing_cell(recipe):
    views, labels = make_views([60, 20, 6])
    views["a"][::3] = views["b"][1::3] = views["b"][0] = views["a"][4, 2] = np.nan
    model = TMLCClassifier(recipe).fit(views, labels)
    assert model.n_filled_cells_ == 1
    assert model.model_.class_counts.tolist() == [59, 20, 6]
    assert model.score(*TEST) > 0.9


@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_tiny_classes_keep_their_columns_and_labels(recipe):
    views, codes = make_views([50, 3, 1])
    model = TMLCClassifier(recipe, oversampling="uncertainty").fit(views, np.array(["007", "7", "NA"])[codes])
    assert model.classes_.tolist() == ["007", "7", "NA"]
    assert model.predict(views)[[0, 50, 53]].tolist() == ["007", "7", "NA"]
    assert np.bincount(codes[model.plan_.parents[:, 0]], model.plan_.copies).tolist() == [0, 47, 49]


def test_class_frequencies_follow_bayes_rule(model):
    expected = model.predict_proba(TEST[0]) * [90, 9, 1]
    shifted = pickle.loads(pickle.dumps(model)).set_params(class_frequencies={2: 1, 0: 90, 1: 9})
    np.testing.assert_allclose(shifted.predict_proba(TEST[0]), expected / expected.sum(1, keepdims=True), atol=1e-6)
    counted = pd.Series({2: 1, 1: 9, 0: 90})
    np.testing.assert_array_equal(
        shifted.predict_proba(TEST[0]), shifted.set_params(class_frequencies=counted).predict_proba(TEST[0])
    )
    with pytest.raises(ConfigError, match=r"Unknown: \[5\]. Missing: \[2\]"):
        shifted.set_params(class_frequencies={0: 1, 1: 1, 5: 1}).predict(TEST[0])


def test_model_selection_needs_no_wrapper():
    matrix, labels = np.hstack(list(TRAIN[0].values())), TRAIN[1]
    estimator = TMLCClassifier(view_sizes=[8, 5], epochs=(3, 3))
    assert cross_validate(make_pipeline(StandardScaler(), estimator), matrix, labels, cv=3)["test_score"].min() > 0.8
    assert (
        GridSearchCV(estimator, {"n_neighbors": [1, 3]}, cv=2, error_score="raise").fit(matrix, labels).best_score_
        > 0.8
    )


def test_a_saved_model_opens_whole(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = TMLCClassifier.load(tmp_path / "model")
    for name, value in vars(model.predict_opinion(TEST[0])).items():
        np.testing.assert_array_equal(getattr(loaded.predict_opinion(TEST[0]), name), value)
    np.testing.assert_array_equal(clone(loaded).fit(*TRAIN).predict_proba(TEST[0]), model.predict_proba(TEST[0]))
    with pytest.raises(OutputError, match="never overwritten"):
        model.save(tmp_path / "model")


def test_feature_names_are_saved_and_matched(tmp_path):
    frames = {name: pd.DataFrame(view).add_prefix(name) for name, view in TRAIN[0].items()}
    model = TMLCClassifier().fit(frames, TRAIN[1])
    model.save(tmp_path)
    backwards = {name: frame.iloc[:, ::-1] for name, frame in frames.items()}
    np.testing.assert_array_equal(TMLCClassifier.load(tmp_path).predict_proba(backwards), model.predict_proba(frames))


def test_a_damaged_or_newer_model_is_refused(model, tmp_path):
    model.save(tmp_path)
    (tmp_path / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(ModelError, match="damaged"):
        TMLCClassifier.load(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ModelError, match="version 99"):
        TMLCClassifier.load(tmp_path)


@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_own_encoders_are_copied_trained_and_reloaded(tmp_path, recipe):
    encoders = {name: nn.Sequential(nn.Linear(n, 9), nn.BatchNorm1d(9), nn.ReLU()) for name, n in (("b", 5), ("a", 8))}
    before, random_state = encoders["a"][0].weight.clone(), torch.get_rng_state()
    model = TMLCClassifier(recipe, encoders=encoders, epochs=(40, 40), batch_size=85).fit(*TRAIN)  # a last batch of 1
    assert torch.equal(encoders["a"][0].weight, before) and torch.equal(torch.get_rng_state(), random_state)
    assert model.score(*TEST) > 0.8
    model.save(tmp_path)
    np.testing.assert_array_equal(
        TMLCClassifier.load(tmp_path, encoders).predict_proba(TEST[0]), model.predict_proba(TEST[0])
    )
    with pytest.raises(ConfigError, match="trained with them"):
        TMLCClassifier.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": "papers"}, "Unknown recipe 'papers'"),
        ({"n_neighbors": 0}, "'neighbors' cannot be 0"),
        ({"epochs": 5}, "one for each phase"),
        ({"config": {"batchsize": 5}}, "Did you mean 'batch_size'"),
        ({"encoders": [nn.Linear(8, 2)]}, "each view: a, b"),
        ({"encoders": [nn.Linear(8, 2), nn.Linear(4, 2)]}, "width 5"),
        ({"device": "cuda:99"}, "no such GPU"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        TMLCClassifier(**settings).fit(*TRAIN)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_torch_state_does_not_reach_a_fit(model, context):
    torch.set_default_dtype(torch.float64)
    try:
        with context():
            other = clone(model).fit(*TRAIN)
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(other.predict_proba(TEST[0]), model.predict_proba(TEST[0]))


def test_a_frozen_encoder_stays_as_it_was():
    encoders = [nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(n)).requires_grad_(False) for n in (8, 5)]
    model = TMLCClassifier(encoders=encoders, epochs=(3, 3)).fit(*TRAIN)
    torch.testing.assert_close(
        model.model_.members["view_networks"].network.encoders[0].state_dict(), encoders[0].state_dict()
    )


def test_wrong_widths_are_refused(model):
    with pytest.raises(DataError, match="'b'"):
        model.predict({"a": TEST[0]["a"], "b": TEST[0]["a"]})


def test_score_lines_up_frames_and_labels_as_fit_does():
    ids = [f"s{i}" for i in range(len(TRAIN[1]))]
    frames, y = {name: pd.DataFrame(view, ids) for name, view in TRAIN[0].items()}, pd.Series(TRAIN[1], ids)
    model = TMLCClassifier().fit(frames, y)
    assert model.score(frames | {"a": frames["a"][::-1]}, y.sample(frac=1, random_state=0)) == model.score(*TRAIN) > 0.9


def test_the_labels_own_column_is_left_out_and_named(caplog):
    frame = pd.DataFrame(TRAIN[0]["a"]).add_prefix("a").assign(outcome=TRAIN[1])
    assert TMLCClassifier().fit(frame, frame.outcome).n_features_in_ == frame.shape[1] - 1
    assert "'outcome'" in caplog.text
