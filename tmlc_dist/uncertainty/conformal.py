"""Candidate-set thresholds with a finite-sample guarantee, from cases that had no influence on the members."""

import numpy as np

from tmlc_dist import opinions
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.thresholds import split_class_terciles


def compute_conformal_thresholds(calibration: Calibration, class_counts: np.ndarray, coverage: float) -> np.ndarray:
    """Return (K,) the probability, under a uniform prior, from which each class is a candidate.

    Take the m classes of a tercile that have cases, give each of the n_k cases of class k the weight 1 / (m n_k), and
    let q(a) be the largest score that has a weight of at most a below it. Class k gets the threshold
    q(1 − `coverage` − 1 / (m n_k)). Swapping a new row of class k for one of its cases moves a weight of 1 / (m n_k),
    so that threshold is at most q(1 − `coverage`) of the swapped cases. By exchangeability the new row is then covered
    at least as often as the cases of its class are, and their mean over the m classes is at least `coverage`.

    A group of dependent cases is swapped whole. A class without cases is treated like a class with one.
    """
    truth, groups = calibration.truth.numpy(), calibration.groups.numpy()
    probability = opinions.probability(calibration.compute_evidence(calibration.consensus)).numpy()
    scores, case_counts = probability[truth, np.arange(len(truth))], np.bincount(truth, minlength=len(class_counts))
    (group_classes, _), group_sizes = np.unique([truth, groups], axis=1, return_counts=True)
    max_group_sizes, thresholds = np.ones(len(class_counts)), np.zeros(len(class_counts))
    np.maximum.at(max_group_sizes, group_classes, group_sizes)
    for tercile in split_class_terciles(class_counts).values():
        if not len(cases := np.flatnonzero(np.isin(truth, tercile))):
            continue  # threshold 0: these classes are always candidates
        cases = cases[np.argsort(scores[cases], kind="stable")]
        case_weights = 1 / (np.count_nonzero(case_counts[tercile]) * case_counts.clip(min=1))
        weight_below = np.r_[0, case_weights[truth[cases]].cumsum()[:-1]]
        levels = 1 - coverage - (max_group_sizes * case_weights)[tercile]
        thresholds[tercile] = np.r_[0, scores[cases]][np.searchsorted(weight_below, levels + 1e-12, "right")]
    return thresholds
