"""The joint network's elementwise work between its matrix products."""

import numpy as np
from numba import njit

from tmlc_dist.cpu_kernels import ONE, OPTIONS, ZERO, F


@njit("(f4[:, ::1], i8[::1], f4[::1], f4[::1], f4[::1], f4[::1])", **OPTIONS)
def encode_piecewise(
    rows: np.ndarray, source: np.ndarray, shift: np.ndarray, scale: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """`PiecewiseEncoder.forward` in one pass."""
    encoded = np.empty((len(rows), len(source)), F)
    for b in range(len(rows)):
        row, target = rows[b], encoded[b]
        for j in range(len(source)):
            target[j] = row[np.uint64(source[j])]
        for j in range(len(source)):
            target[j] = min(max((target[j] - shift[j]) * scale[j], lower[j]), upper[j])
    return encoded


@njit("void(f4[:, ::1], i8[::1], f4[:, ::1], i8[::1], f4[:, ::1])", **OPTIONS)
def gather_gated_rows(
    rows: np.ndarray, index: np.ndarray, gates: np.ndarray, edges: np.ndarray, out: np.ndarray
) -> None:
    """`rows[index]` with view v, columns edges[v]:edges[v + 1], gated as in `JointNetwork`. `gates` is (V, B)."""
    for b in range(len(index)):
        for v in range(len(edges) - 1):
            gate, source, target = gates[v, b], rows[index[b], edges[v] :], out[b, edges[v] : edges[v + 1]]
            for j in range(len(target)):
                target[j] = gate * source[j]
            target[-1] -= ONE


@njit("void(f4[:, ::1], f4[::1], f4[:, ::1], i8[::1], f4[:, ::1])", **OPTIONS)
def apply_activation(
    hidden: np.ndarray, bias: np.ndarray, noise: np.ndarray, noise_index: np.ndarray, derivative: np.ndarray
) -> None:
    """In place, z · hardsigmoid(2z) of z = hidden + bias, times the row's noise. Also writes the `derivative`."""
    for b in range(len(hidden)):
        units, factors, slopes = hidden[b], noise[noise_index[b]], derivative[b]
        for j in range(len(units)):
            z, factor = units[j] + bias[j], factors[j]
            gate = min(max(z * F(1 / 3) + F(0.5), ZERO), ONE)
            units[j] = z * gate * factor
            slopes[j] = (gate + (z * F(1 / 3) if abs(z) < F(1.5) else ZERO)) * factor


@njit("void(f4[:, ::1], f4[:, ::1], f4[::1])", **OPTIONS)
def backpropagate_activation(gradient: np.ndarray, derivative: np.ndarray, bias_gradient: np.ndarray) -> None:
    """In place, the gradient of an activation's output becomes that of its input, whose row sum is `bias_gradient`."""
    bias_gradient[:] = 0
    for b in range(len(gradient)):
        row, slopes = gradient[b], derivative[b]
        for j in range(len(row)):
            row[j] *= slopes[j]
            bias_gradient[j] += row[j]
