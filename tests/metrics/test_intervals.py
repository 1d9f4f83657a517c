import numpy as np
import pytest
from scipy.stats import binomtest

from tmlc_dist.metrics import curves, intervals


@pytest.mark.parametrize(("correct_count", "row_count"), [(3, 3), (0, 5), (90, 100), (1, 30)])
def test_ungrouped_interval_equals_clopper_pearson(correct_count, row_count):
    actual = intervals.compute_mean_interval(np.arange(row_count) < correct_count, None, np.arange(row_count))
    assert actual == pytest.approx(tuple(binomtest(correct_count, row_count).proportion_ci()), abs=0.003)


def test_repeating_each_row_within_its_group_does_not_narrow_the_interval():
    correct, classes, groups = np.arange(60) % 4 > 0, np.arange(60) % 3, np.arange(60)
    single, repeated = (
        intervals.compute_mean_interval(correct, classes, groups),
        intervals.compute_mean_interval(*np.repeat([correct, classes, groups], 10, 1)),
    )
    assert repeated == pytest.approx(single, abs=0.01)


def test_small_class_without_errors_keeps_interval_wide():
    classes = np.repeat([0, 1], [2000, 3])
    low, _ = intervals.compute_mean_interval(np.ones(2003), classes, np.arange(2003))
    assert low < (1 + 0.3) / 2 + 0.01  # the recall of three of three may be 0.29


@pytest.mark.parametrize("rows_per_group", [1, 6])
def test_mean_and_difference_intervals_have_nominal_coverage(rows_per_group):
    rng, recalls, checks = np.random.default_rng(0), np.array([0.9, 0.7, 0.6]), []
    classes = np.repeat([0, 1, 2], [25, 8, 3])
    groups = np.arange(36).repeat(rows_per_group)
    for _ in range(200):
        success_probability = rng.beta(recalls[classes], 1 - recalls[classes])[groups]  # groups differ widely
        correct, other = rng.random((2, len(groups))) < success_probability
        low, high = intervals.compute_mean_interval(correct, classes[groups], groups)
        difference_low, difference_high = intervals.compute_difference_interval(correct, other, classes[groups], groups)
        checks.append([low <= recalls.mean() <= high, difference_low <= 0 <= difference_high, high - low < 0.7])
    assert (np.mean(checks, 0) >= 0.93).all()


def test_ece_and_auroc_intervals_have_nominal_coverage():
    rng, checks = np.random.default_rng(0), []
    for _ in range(100):
        confidence = rng.random(150)
        correct, rows = rng.random(150) < confidence, np.arange(150)  # calibrated, with an AUROC of 5/6
        ece = intervals.compute_ece_interval(
            correct - confidence, curves.bin_confidence(confidence), np.full(150, 1 / 150), rows
        )
        low, high = intervals.compute_auroc_interval(confidence, correct, rows)
        checks.append([ece[0] == 0, low <= 5 / 6 <= high, high - low < 0.2])
    assert (np.mean(checks, 0) >= 0.92).all()
