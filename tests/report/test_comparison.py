import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from tmlc_dist.report.comparison import compute_metric_weights, compute_paired_p_value, pack_integers, unpack_integers


def test_single_trial_matches_mcnemar_statistic():
    differences = np.repeat([1, -1, 0], [30, 12, 158]) / 200
    assert compute_paired_p_value([differences], [np.arange(200)]) == pytest.approx(2 * stats.t.sf(18 / 42**0.5, 41))


def test_duplicate_trials_or_rows_do_not_change_p_value():
    differences, rows = np.repeat([1, -1, 0], [9, 6, 85]) / 100, np.arange(100)
    expected = compute_paired_p_value([differences], [rows])
    assert compute_paired_p_value([differences] * 50, [rows] * 50) == pytest.approx(expected)
    assert compute_paired_p_value([np.tile(differences, 5) / 5], [np.tile(rows, 5)]) == pytest.approx(expected)
    assert compute_paired_p_value([0 * differences], [rows]) == 1


def test_paired_test_has_nominal_size_and_high_power():
    def is_significant(seed, advantage):
        """Two nearest-mean classifiers on one feature each, over ten random splits of the same 150 rows."""
        rng, labels = np.random.default_rng(seed), np.arange(150) % 2
        x = rng.normal(size=(150, 2)) + labels[:, None] * [1 + advantage, 1]
        differences, tested = [], []
        for _ in range(10):
            test, train = np.split(rng.permutation(150), [30])
            midpoint = (x[train][labels[train] == 0].mean(0) + x[train][labels[train] == 1].mean(0)) / 2
            differences.append(((x[test] > midpoint) == labels[test, None]) @ [1, -1] / 30)
            tested.append(test)
        return compute_paired_p_value(differences, tested) < 0.05

    assert np.mean([is_significant(seed, 0) for seed in range(200)]) <= 0.05
    assert np.mean([is_significant(seed, 2) for seed in range(50)]) >= 0.8


def test_metric_weights_give_balanced_accuracy_after_packing():
    truth, predicted = np.random.default_rng(0).choice(3, (2, 50), p=[0.7, 0.2, 0.1])
    weights = compute_metric_weights(unpack_integers(pack_integers(truth)), np.array([70, 20, 10]))
    assert weights["balanced_accuracy"] @ (truth == predicted) == pytest.approx(
        balanced_accuracy_score(truth, predicted)
    )
    assert not weights["tail_accuracy"].any()
