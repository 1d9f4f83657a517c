import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import balanced_accuracy_score, f1_score, log_loss
from sklearn.utils.class_weight import compute_sample_weight

from tmlc_dist.metrics.selection import SELECTION_METRICS, compare_trials, compute_validation_metrics

TRUTH = np.repeat([0, 1, 2], [300, 80, 20])


def sample_probabilities(rng, signal):
    odds = np.exp(signal * np.eye(3)[TRUTH] + rng.normal(size=(len(TRUTH), 3)))
    return odds / odds.sum(1, keepdims=True)


def score_trial(probabilities, metric, rows=slice(None), groups=None):
    columns = {
        "true_class": TRUTH,
        "class": probabilities.argmax(1),
        "confidence": probabilities.max(1),
        "uncertainty": 1 - probabilities.max(1),
        "abstain": TRUTH < 0,
        "truth_probability": probabilities[np.arange(len(TRUTH)), TRUTH],
    }
    table = pa.table({name: values[rows] for name, values in columns.items()})
    groups = np.arange(len(TRUTH)) if groups is None else groups
    metrics = compute_validation_metrics(table, groups[rows], np.bincount(TRUTH))
    return metrics | {"residuals": metrics["residuals"][metric]}


def test_selection_metrics_match_scikit_learn():
    probabilities = sample_probabilities(np.random.default_rng(0), 1)
    metrics, choice = score_trial(probabilities, "log_loss"), probabilities.argmax(1)
    weights = compute_sample_weight("balanced", TRUTH)
    assert metrics["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(TRUTH, choice))
    assert metrics["macro_f1"] == pytest.approx(f1_score(TRUTH, choice, average="macro"))
    assert metrics["log_loss"] == pytest.approx(log_loss(TRUTH, probabilities, sample_weight=weights))


@pytest.mark.parametrize("metric", SELECTION_METRICS)
def test_the_paired_test_rarely_supports_an_equal_model_and_finds_a_better_one(metric):
    """The seeds validate on overlapping rows, so their differences are correlated."""
    rng = np.random.default_rng(0)

    def is_supported(signal):
        models = sample_probabilities(rng, signal), sample_probabilities(rng, 1)
        splits = rng.random((4, len(TRUTH))) < 0.7
        trials = [dict(enumerate(score_trial(model, metric, rows) for rows in splits)) for model in models]
        return compare_trials(*trials, metric).is_significant

    assert sum(is_supported(1) for _ in range(40)) <= 3
    assert all(is_supported(2.5) for _ in range(5))


def test_one_group_or_no_common_seed_supports_nothing():
    rng = np.random.default_rng(0)
    better, worse = (score_trial(sample_probabilities(rng, s), "log_loss", groups=0 * TRUTH) for s in (3, 0))
    assert not compare_trials({0: better}, {0: worse}, "log_loss").is_significant
    assert compare_trials({0: better}, {1: worse}, "log_loss") is None
