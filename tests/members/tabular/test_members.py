import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from tests.support import make_views
from tests.support.fitting import assert_identical, fit, interrupt_at, make_xor_views
from tmlc_dist import TMLCClassifier
from tmlc_dist.errors import DataError
from tmlc_dist.features import MultiViewFeatures, ViewFeatures, transform_views
from tmlc_dist.members.tabular.base import TabularMember
from tmlc_dist.members.tabular.head import EvidenceHead
from tmlc_dist.optimization.checkpoints import CheckpointStore

FAST = {"joint": "never", "landmarks": 300}


def make_threshold_rule(row_count, seed):
    """The label depends on two of twelve columns, through sharp thresholds."""
    x = np.random.default_rng(seed).normal(size=(row_count, 12)).astype(np.float32)
    return x, ((x[:, 0] > 1.2) | (np.abs(x[:, 1]) < 0.15)).astype(int)


@pytest.fixture(scope="module")
def estimator():
    return TMLCClassifier(config=FAST).fit(*make_threshold_rule(600, 0))


def test_trees_learn_thresholds_that_the_view_networks_miss(estimator):
    x, labels = make_threshold_rule(2000, 1)
    alone = TMLCClassifier(config=FAST | {"members": ()}).fit(*make_threshold_rule(600, 0))
    assert list(alone.model_.members) == ["view_networks"]
    assert balanced_accuracy_score(labels, alone.predict(x)) < 0.85
    assert balanced_accuracy_score(labels, estimator.predict(x)) > 0.93


def test_explanations_of_the_ensemble_add_up_and_find_the_columns(estimator):
    explanation = estimator.explain(make_threshold_rule(200, 1)[0])
    (contributions,) = explanation.contributions.values()
    assert not explanation.inexact.any()
    assert set(np.abs(contributions).mean(0).argsort()[-2:]) == {0, 1}


def test_onnx_gives_the_probabilities_of_the_ensemble(estimator):
    onnxruntime = pytest.importorskip("onnxruntime")
    from tmlc_dist.serving.export import to_onnx

    x = make_threshold_rule(100, 1)[0]
    x[0], x[1, 0] = np.nan, np.nan
    session = onnxruntime.InferenceSession(to_onnx(estimator.model_))
    for rows in (x, x[2:3]):
        probability = session.run(["probability"], {estimator.view_names_[0]: rows})[0]
        np.testing.assert_allclose(probability, estimator.predict_proba(rows), atol=1e-4)


def test_disagreement_between_members_raises_the_uncertainty(estimator):
    x, model = make_threshold_rule(2000, 1)[0], estimator.model_
    features = transform_views(model.transforms, [x])
    choices = torch.stack([member.compute_evidence(features).argmax(0) for member in model.members.values()])
    agrees, uncertainty = (choices == choices[0]).all(0).numpy(), estimator.predict_opinion(x).uncertainty
    assert roc_auc_score(~agrees, uncertainty) > 0.8


def test_a_rare_linear_class_is_found_as_well_as_by_logistic_regression():
    def make_rows(counts, seed):
        labels = np.repeat([0, 1], counts)
        return np.random.default_rng(seed).normal(size=(len(labels), 6)) + np.outer(labels, np.eye(6)[0] * 2), labels

    train, test = make_rows([1980, 20], 0), make_rows([3000, 3000], 1)
    expected = LogisticRegression(class_weight="balanced").fit(*train).score(*test)
    assert TMLCClassifier(config=FAST).fit(*train).score(*test) > expected - 0.02


def test_trees_do_not_guess_without_a_view_that_they_need():
    views, labels = make_xor_views(500, 1)
    estimator = TMLCClassifier(config=FAST).fit(*make_xor_views(800, 0))
    assert estimator.score(views | {"c": views["c"] * 40 + 20}, labels) > 0.9
    assert estimator.predict_opinion(views | {"a": views["a"] * np.nan}).confidence.mean() < 0.6


def test_a_resumed_fit_keeps_the_trained_members_and_their_held_out_evidence(tmp_path, monkeypatch):
    data, checkpoints = make_threshold_rule(300, 0), CheckpointStore(f"{tmp_path}/state", 0)
    settings = {"joint": "always", "joint_epochs": 3, "epochs": (1, 1)}
    uninterrupted = fit(data, **settings)
    with pytest.raises(KeyboardInterrupt):
        fit(data, checkpoints, interrupt_at(3, 2), **settings)
    monkeypatch.setattr(TabularMember, "fit", lambda *_: pytest.fail("a member was trained again"))
    assert "boosted_trees" in uninterrupted.model.members
    assert_identical(fit(data, checkpoints, **settings), uninterrupted)


def test_held_out_evidence_keeps_groups_whole(monkeypatch):
    """Labels are random by group, and a group's rows are close, so only a leak could predict them."""
    rng, accuracies, fit_member = np.random.default_rng(0), [], TabularMember.fit
    groups = np.arange(300) // 3
    x, labels = rng.normal(size=(100, 20))[groups] + 0.01 * rng.normal(size=(300, 20)), groups % 2

    def record_accuracy(member, data, context):
        cases = fit_member(member, data, context)
        accuracies.append((cases.consensus.argmax(0) == cases.truth).float().mean())
        return cases

    monkeypatch.setattr(TabularMember, "fit", record_accuracy)
    TMLCClassifier(config=FAST).fit(x, labels, groups)
    assert len(accuracies) == 3 and max(accuracies) < 0.65


@pytest.mark.parametrize(("counts", "spread"), [([40, 30] + [2] * 10, 0.5), ([60, 40, 30], 4)])
def test_members_are_not_trained_on_tiny_classes_or_on_a_solved_problem(counts, spread, monkeypatch):
    monkeypatch.setattr(TabularMember, "fit", lambda *_: pytest.fail("a member was trained"))
    assert len(TMLCClassifier(config=FAST).fit(*make_views(counts, spread=spread)).model_.members) == 1


def test_a_class_of_one_row_neither_stops_the_trees_nor_is_lost():
    x, labels = make_threshold_rule(600, 0)
    x[0], labels[0] = 2.5, 2
    estimator = TMLCClassifier(config=FAST).fit(x, labels)
    assert "boosted_trees" in estimator.model_.members
    assert estimator.predict(x[:1] + 0.1) == 2


@pytest.mark.parametrize("are_logits", [True, False])
def test_the_kernel_of_the_head_matches_its_torch_reference(are_logits):
    generator = torch.Generator().manual_seed(0)
    scores, discounts = torch.rand(50, 3, generator=generator), torch.rand(2, 50, generator=generator) ** 2
    features = MultiViewFeatures([ViewFeatures(scores, scores, discount, discount) for discount in discounts])
    head = EvidenceHead.create(are_logits, np.array([True, False, True, True]), 2)
    head = head.replace_buffers(absence_factors=torch.tensor([0.3, 1]))
    torch.testing.assert_close(head.convert_rows(scores.numpy(), features), head(scores, features))


@pytest.mark.parametrize("settings", [{"config": {"landmarks": 300, "joint_epochs": 10}}, {"recipe": "paper"}])
def test_sample_weight_decides_between_rows_that_contradict_each_other(settings):
    x = np.random.default_rng(0).normal(size=(400, 3))
    is_flipped = np.arange(400) >= 150
    labels, weights = (x[:, 0] > 0) ^ is_flipped, np.where(is_flipped, 0.02, 1)
    assert TMLCClassifier(**settings).fit(x, labels, sample_weight=weights).score(x, x[:, 0] > 0) > 0.85


def test_rows_of_weight_zero_have_no_influence():
    (views, labels), weights = make_views([40, 30, 20, 5], spread=0.5), np.r_[np.ones(90), np.zeros(5)]
    weighted = TMLCClassifier().fit(views, labels, sample_weight=weights)
    removed = TMLCClassifier().fit({name: view[:90] for name, view in views.items()}, labels[:90])
    np.testing.assert_allclose(weighted.predict_proba(views), removed.predict_proba(views), atol=1e-5)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 2], "shape"), ([1] * 19 + [-1], r"\[19\] is -1"), ([0] * 20, "zero"), ([1] * 10 + [0] * 10, "one class")],
)
def test_invalid_sample_weights_are_named(weights, message):
    with pytest.raises(DataError, match=message):
        TMLCClassifier().fit(*make_views([10, 10]), sample_weight=weights)


def test_a_category_column_counts_as_one_named_feature():
    frame = pd.DataFrame({"size": np.arange(30.0) % 7, "colour": ["red", "green", "blue"] * 10})
    estimator = TMLCClassifier().fit(frame, np.arange(30) % 2)
    assert estimator.n_features_in_ == 2 and estimator.feature_names_in_.tolist() == ["size", "colour"]
    assert not hasattr(estimator.fit(np.random.default_rng(0).random((30, 3)), np.arange(30) % 2), "feature_names_in_")


def test_three_large_groups_are_enough_for_the_tabular_members():
    model = TMLCClassifier(config=FAST).fit(*make_threshold_rule(600, 0), groups=np.arange(600) % 3).model_
    assert len(model.members) > 1
