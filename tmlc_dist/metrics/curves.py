"""Reliability, risk-coverage and precision-recall curves, with the row counts of each point."""

from typing import Any

import numpy as np

from tmlc_dist.data.splitting.splits import group_rows_by_class

BIN_COUNT, CURVE_POINT_COUNT = 15, 50
THRESHOLDS = np.array([0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999])
MIN_PROBABILITY = 1e-3  # a class below this probability is not counted as predicted


def bin_confidence(confidence: np.ndarray) -> np.ndarray:
    return np.minimum((confidence * BIN_COUNT).astype(int), BIN_COUNT - 1)


def compute_reliability_curve(confidence: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> list[dict[str, Any]]:
    """Return the weighted mean confidence and accuracy of each confidence bin."""
    bins = bin_confidence(confidence)
    weight, confidence_sum, correct_sum, rows, errors = (
        np.bincount(bins, values, BIN_COUNT)
        for values in (weights, weights * confidence, weights * correct, None, ~correct)
    )
    return [
        {
            "confidence": confidence_sum[i] / weight[i],
            "accuracy": correct_sum[i] / weight[i],
            "rows": int(rows[i]),
            "errors": int(errors[i]),
            "weight": weight[i] / weight.sum(),
        }
        for i in np.flatnonzero(weight)
    ]


def compute_risk_coverage_curve(
    confidence: np.ndarray, correct: np.ndarray, weights: np.ndarray
) -> list[dict[str, Any]]:
    """Return the weighted error rate among the most confident rows, at increasing coverage."""
    order = np.argsort(-confidence, kind="stable")
    order = order[weights[order] > 0]
    if not len(order):
        return []
    covered_mass, error_mass, errors = (np.cumsum(values[order]) for values in (weights, weights * ~correct, ~correct))
    targets = np.linspace(0, covered_mass[-1], CURVE_POINT_COUNT + 1)[1:]
    cutoffs = np.searchsorted(covered_mass, targets * (1 - 1e-9))
    # A threshold cannot separate rows of equal confidence.
    cutoffs = np.searchsorted(-confidence[order], -confidence[order[cutoffs]], "right") - 1
    return [
        {
            "coverage": float(covered_mass[index] / covered_mass[-1]),
            "risk": float(error_mass[index] / covered_mass[index]),
            "confidence": float(confidence[order[index]]),
            "rows": index + 1,
            "errors": int(errors[index]),
        }
        for index in np.unique(cutoffs).tolist()
    ]


def compute_precision_recall_curves(
    truth: np.ndarray, top_classes: np.ndarray, probability: np.ndarray, class_count: int
) -> list[dict[str, Any]]:
    """Return, per class, the average precision and the predicted and correct rows at each probability threshold.

    Only each row's `top_classes` are known. That is exact for thresholds of at least 1 / their number, so the curves
    stop there. The average precision counts a true class outside `top_classes` as a false negative.
    """
    from sklearn.metrics import average_precision_score  # slow to import

    thresholds = THRESHOLDS[(top_classes.shape[1] == class_count) | (THRESHOLDS * top_classes.shape[1] >= 1)]
    mask = probability >= MIN_PROBABILITY
    pair_scores, is_true_class = probability[mask], (top_classes == truth[:, None])[mask]
    pairs_by_class = group_rows_by_class(top_classes[mask], class_count)
    results = []
    for pairs, support in zip(pairs_by_class, np.bincount(truth, minlength=class_count), strict=True):
        scores, is_positive = pair_scores[pairs], is_true_class[pairs]
        predicted_counts, correct_counts = (
            len(values) - np.searchsorted(np.sort(values), thresholds) for values in (scores, scores[is_positive])
        )
        area = average_precision_score(is_positive, scores) * is_positive.sum() / support if is_positive.any() else 0
        curve = {"threshold": thresholds, "predicted_rows": predicted_counts, "correct_rows": correct_counts}
        curve_points = {name: values[predicted_counts > 0].tolist() for name, values in curve.items()}
        results.append({"average_precision": float(area) if support else None, "curve": curve_points})
    return results
