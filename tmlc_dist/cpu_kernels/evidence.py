"""The kernels of `EvidenceHead` and `LinearScorer` in `members.tabular`."""

import numpy as np
from numba import njit

from tmlc_dist.cpu_kernels import ONE, OPTIONS, SUMMING, ZERO, F


@njit("f4[:, ::1](f4[:, ::1], b1, f4, i8[::1], f4[:, :], f4[:, :], f4[::1])", **OPTIONS)
def convert_scores(
    scores: np.ndarray,
    are_logits: bool,
    gain: float,
    class_columns: np.ndarray,
    discount: np.ndarray,
    gates: np.ndarray,
    absence_factors: np.ndarray,
) -> np.ndarray:
    """From (B, C) scores, the discounts (V, B) and the gates (B, V), the (K, B) evidence."""
    column_count = scores.shape[1]
    evidence, columns = np.empty((len(class_columns), len(scores)), F), np.empty(column_count + 1, F)
    for row in range(len(scores)):
        largest, total, expected, factor = scores[row].max(), ZERO, ZERO, ZERO
        for j in range(column_count):
            columns[j] = np.exp(scores[row, j] - largest) if are_logits else scores[row, j]
            total += columns[j]
        for j in range(column_count):
            probability = columns[j] / total
            columns[j] = np.log(ONE + gain * probability)
            expected += probability * columns[j]
        columns[column_count] = expected
        for v in range(len(discount)):
            factor += discount[v, row] / F(len(discount))
        for v, absence_factor in enumerate(absence_factors):
            factor *= absence_factor + (ONE - absence_factor) * gates[row, v]
        for k, j in enumerate(class_columns):
            evidence[k, row] = factor * columns[j]
    return evidence


@njit("f4[:, ::1](f4[:, ::1], f4[::1], f4, f4[:, ::1], f4[::1])", **SUMMING)
def compute_clipped_product(
    x: np.ndarray, scale: np.ndarray, limit: float, weights: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """clip(`x` · `scale`, ±`limit`) @ `weights`.T + `bias`, for (C, d) weights."""
    scores, clipped = np.empty((len(x), len(bias)), F), np.empty(len(scale), F)
    for row in range(len(x)):
        for j in range(len(scale)):
            clipped[j] = min(max(x[row, j] * scale[j], -limit), limit)
        for k in range(len(bias)):
            total = ZERO
            for j in range(len(scale)):
                total += clipped[j] * weights[k, j]
            scores[row, k] = total + bias[k]
    return scores
