"""The finite-sample coverage of candidate sets after `calibrate`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.conformal import compute_conformal_thresholds
from tmlc_dist.uncertainty.held_out import HeldOutCases


@pytest.mark.parametrize("case_counts", [[40, 25, 12, 9, 6, 6], [30] * 3, [3] * 30])
def test_mean_coverage_is_at_least_the_target_in_each_tercile(case_counts):
    rng, class_count = np.random.default_rng(0), len(case_counts)
    margins, truth = rng.uniform(1, 6, class_count), np.repeat(np.arange(class_count), case_counts)
    empty = Calibration.fit(HeldOutCases.create_empty(class_count, 1))
    coverages = []
    for _ in range(400):
        consensus = torch.zeros(class_count, len(truth))
        consensus[truth, np.arange(len(truth))] = torch.tensor(margins[truth] * rng.random(len(truth))).float()
        calibration = replace(empty, consensus=consensus, truth=torch.tensor(truth), groups=torch.arange(len(truth)))
        thresholds = compute_conformal_thresholds(calibration, np.array(case_counts), 0.8).clip(min=1e-9)
        # The true logit is uniform on [0, margin] and the others are 0, so the coverage has a closed form.
        coverages.append(1 - (np.log((class_count - 1) * thresholds / (1 - thresholds)) / margins).clip(0, 1))
    by_tercile = np.mean(coverages, 0).reshape(3, -1).mean(1)
    assert (by_tercile > 0.79).all() and (by_tercile < 0.93).all()
