import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, recall_score

from tests.support import make_views
from tmlc_dist import TMLCClassifier
from tmlc_dist.metrics import classification, curves
from tmlc_dist.metrics.outcomes import build_outcome_table

scores = st.lists(st.integers(0, 9), min_size=1, max_size=30).map(np.array)


@given(scores, scores)
def test_auroc_equals_fraction_of_concordant_pairs(low, high):
    assert classification.compute_auroc(low, high) == pytest.approx((np.sign(high[:, None] - low).mean() + 1) / 2)


def test_calibration_error_and_risk_match_worked_example():
    confidence, correct = np.array([0.9, 0.91, 0.5, 0.3]), np.array([True, False, True, False])
    assert classification.compute_calibration_error(confidence, correct, np.ones(4)) == pytest.approx(
        (0.81 + 0.5 + 0.3) / 4
    )
    assert [
        point["risk"] for point in curves.compute_risk_coverage_curve(confidence, correct, np.ones(4))
    ] == pytest.approx([1, 1 / 2, 1 / 3, 1 / 2])


def test_terciles_are_ordered_by_training_size():
    assert [part.tolist() for part in classification.split_class_terciles(np.array([1, 9, 5, 7])).values()] == [
        [1, 3],
        [2],
        [0],
    ]
    assert [part.tolist() for part in classification.split_class_terciles(np.array([1, 9])).values()] == [[1], [], [0]]


def evaluate_model(model, views, labels, **policy):
    policy = model.model_.policy(**policy)
    table = build_outcome_table(model.model_.predict_opinion(list(views.values()), policy), labels)
    return classification.compute_metrics(model.model_, table, np.arange(len(labels)), policy)


def test_recall_is_undefined_without_test_rows():
    model = TMLCClassifier(epochs=(20, 5)).fit(*make_views([40, 20, 5], spread=0.4))
    views, labels = make_views([30, 30, 0], seed=1, spread=0.4)
    metrics = evaluate_model(model, views, labels)
    expected = recall_score(labels, model.predict(views), labels=[0, 1], average=None)
    assert [item["recall"] for item in metrics["classes"]] == [*expected, None]
    assert metrics["balanced_accuracy"] == pytest.approx(expected.mean())
    assert metrics["tail_accuracy"] is None
    assert sum(item["rows"] for item in metrics["confusions"]) == round(60 * (1 - metrics["accuracy"]))


def test_calibration_error_weights_classes_by_prior():
    truth, confidence = np.repeat([0, 1], [90, 10]), np.full(100, 0.9)
    choice = np.zeros(100, int)  # correct only for the majority class
    assert classification.compute_basic_metrics(truth, choice, confidence, {})["ece"] == pytest.approx(0.4)
    assert classification.compute_basic_metrics(truth, choice, confidence, {}, np.array([0.9, 0.1]))[
        "ece"
    ] == pytest.approx(0)


def test_precision_recall_curves_match_probabilities():
    model = TMLCClassifier().fit(*make_views([40, 20, 10], spread=0.3))
    views, labels = make_views([60, 30, 20], seed=1, spread=0.3)
    for k, (item, p) in enumerate(
        zip(evaluate_model(model, views, labels)["classes"], model.predict_proba(views).T, strict=True)
    ):
        assert item["average_precision"] == pytest.approx(average_precision_score(labels == k, p), abs=0.02)
        assert item["curve"]["threshold"][0] == 0.01
        for threshold, rows, correct_count in zip(*item["curve"].values(), strict=True):
            assert (rows, correct_count) == ((p >= threshold).sum(), (p[labels == k] >= threshold).sum())


@pytest.mark.parametrize("test_counts", [[60, 30, 20], [30, 30, 0]])
def test_macro_f1_matches_scikit_learn(test_counts):
    model = TMLCClassifier().fit(*make_views([40, 20, 10], spread=0.3))
    views, labels = make_views(test_counts, seed=1, spread=0.3)
    metrics = evaluate_model(model, views, labels)
    low, high = metrics["macro_f1_interval"]
    assert metrics["macro_f1"] == pytest.approx(f1_score(labels, model.predict(views), average="macro"))
    assert 0 < low < metrics["macro_f1"] < high < 1
