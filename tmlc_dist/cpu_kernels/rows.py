"""Passes over rows: the steps of the transforms in `features` between their matrix products, and mixing."""

import numpy as np
from numba import njit

from tmlc_dist.cpu_kernels import ONE, OPTIONS, SUMMING, ZERO, F

MIN_OBSERVED_FRACTION = 1e-6  # of a row that has only outliers, since 0 would mark the view as absent
MAX_SQUARED_DISTANCE = F(
    50
)  # squared distances are clipped here, which keeps the kernel clear of slow denormal numbers
MAX_SCALED_VALUE = F(1e12)  # scaled values are clipped here, so that their squares stay finite

_VECTOR, _MATRIX = (f"Array(f4, {ndim}, 'C', readonly=True)" for ndim in (1, 2))


@njit(f"({_MATRIX}, {_VECTOR}, {_VECTOR}, {_VECTOR}, {_VECTOR}, f4, {_VECTOR}, b1)", **OPTIONS)
def clean_rows(
    x: np.ndarray,
    fill: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    codes: np.ndarray,
    clip_fraction: float,
    shift: np.ndarray,
    root: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """`Cleaner.forward` before asinh: return the cleaned, centred rows, and each row's observed fraction."""
    rows, width = x.shape
    centred, observed = np.empty((rows, width), F), np.empty(rows, F)
    for b in range(rows):
        count = 0
        for j in range(width):
            value, imputed = x[b, j], fill[j]
            is_inlier = (value >= low[j]) & (value <= high[j])
            count += is_inlier
            value = value if is_inlier else imputed
            centred[b, j] = (np.copysign(np.sqrt(abs(value)), value) if root else value) - shift[j]
        for j in range(width if count < width else 0):  # a separate loop, so that the first one is vectorised
            if (x[b, j] < low[j] or x[b, j] > high[j]) and x[b, j] not in codes:
                value = fill[j] + clip_fraction * (min(max(x[b, j], low[j]), high[j]) - fill[j])
                centred[b, j] = (np.copysign(np.sqrt(abs(value)), value) if root else value) - shift[j]
        observed[b] = 1 if count == width else count / width
        if count == 0 and not np.isnan(x[b]).all():
            observed[b] = MIN_OBSERVED_FRACTION
    return centred, observed


@njit(f"({_MATRIX}, {_VECTOR}, {_VECTOR}, {_VECTOR})", **OPTIONS)
def rescale_rows(
    x: np.ndarray, fill: np.ndarray, shift: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`Scaler.forward`: return the imputed, shifted and scaled rows, their discounts, and their distances."""
    rows, width = x.shape
    values, present = np.empty((rows, width), F), np.ones(rows, F)
    for b in range(rows):
        count, target = 0, values[b]
        for j in range(width):
            value, imputed = x[b, j], fill[j]
            count += value == value
            target[j] = ((value if value == value else imputed) - shift[j]) * scale[j]
        if count == 0:
            target[:], present[b] = 0, 0
    return values, present, np.zeros(rows, F)


@njit(f"({_MATRIX}, {_VECTOR})", **SUMMING)
def compute_points_and_directions(centred: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scaled rows x as [x, ‖x‖², 1], and the unscaled rows at unit length. Features of scale 0 count in neither."""
    rows, width = centred.shape
    points, directions = np.ones((rows, width + 2), F), np.empty((rows, width), F)
    for b in range(rows):
        scaled_square, square = ZERO, ZERO
        for j in range(width):
            value = centred[b, j]
            value = value if scale[j] else ZERO
            scaled = min(max(value * scale[j], -MAX_SCALED_VALUE), MAX_SCALED_VALUE)
            points[b, j], directions[b, j] = scaled, value
            scaled_square += scaled * scaled
            square += value * value
        points[b, width] = scaled_square
        shrink = ONE / max(np.sqrt(square), F(1e-18))
        for j in range(width):
            directions[b, j] *= shrink
    return points, directions


@njit("(f4[:, ::1], f4)", **OPTIONS)
def to_exponents(squared: np.ndarray, sharpness: float) -> np.ndarray:
    """Turn squared distances into the exponents of the RBF kernel, in place. Returns each row's smallest distance."""
    nearest = np.empty(len(squared), np.int32)
    bits = squared.view(np.int32)  # positive floats sort as their bits do, and only an integer minimum is vectorised
    for b in range(len(squared)):
        minimum = bits[b, 0]
        for j in range(squared.shape[1]):
            minimum = min(minimum, bits[b, j])
        nearest[b] = max(minimum, 0)
        for j in range(squared.shape[1]):
            squared[b, j] = -sharpness * min(squared[b, j], MAX_SQUARED_DISTANCE)
    return nearest.view(F)


@njit("(f4[::1], f4[::1], f4)", **OPTIONS)
def compute_discounts(distance: np.ndarray, observed: np.ndarray, usual: float) -> np.ndarray:
    """`landmarks.compute_discount`, relative to the `usual` fraction of observed cells."""
    out = np.empty(len(distance), F)
    for b in range(len(distance)):
        ratio = min(distance[b], F(1e6))
        out[b] = min(observed[b] / usual, ONE) / (ONE + ratio * ratio * ratio)
    return out


@njit("void(f4[:, ::1], i8[:, ::1], f4[:, :, ::1], i8[::1], f4[:, ::1])", **OPTIONS)
def mix_rows(rows: np.ndarray, parents: np.ndarray, weights: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Eq. 10, added to `out`. View v is the columns edges[v]:edges[v + 1]; a negative parent is on another rank."""
    for i in range(len(parents)):
        for v in range(len(edges) - 1):
            target = out[i, edges[v] : edges[v + 1]]
            for r in range(parents.shape[1]):
                if parents[i, r] >= 0:
                    weight, parent = weights[i, v, r], rows[parents[i, r], edges[v] : edges[v + 1]]
                    for j in range(len(target)):
                        target[j] += weight * parent[j]
