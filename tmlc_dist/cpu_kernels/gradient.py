"""The closed-form gradient of the paper's loss."""

import numpy as np
from numba import njit

from tmlc_dist.cpu_kernels import ONE, OPTIONS, ZERO, F


@njit(inline="always", **OPTIONS)
def _compute_trigamma(x: np.float32) -> np.float32:
    """ψ′(x) for x ≥ 1, to 1e-6: two steps of the recurrence, then the asymptotic series."""
    a, b, r = ONE / x, ONE / (x + ONE), ONE / (x + F(2))
    q = r * r
    return a * a + b * b + r + q * (F(1 / 2) + r * (F(1 / 6) + q * (F(-1 / 30) + q * (F(1 / 42) + q * F(-1 / 30)))))


@njit(inline="always", **OPTIONS)
def _compute_softplus(z: np.float32, sigmoid: np.float32) -> np.float32:
    """max(z, 0) − log σ(|z|), to 1e-7. The logarithm is its series in u ≤ ⅓, since a call would not be vectorised."""
    larger = max(sigmoid, ONE - sigmoid)
    u = (ONE - larger) / (ONE + larger)
    q = u * u
    series = F(1 / 3) + q * (F(1 / 5) + q * (F(1 / 7) + q * (F(1 / 9) + q * (F(1 / 11) + q * F(1 / 13)))))
    return max(z, ZERO) + F(2) * u * (ONE + q * series)


@njit("void(f4[:, ::1], i8[::1], f4, f4[::1], f4[:, ::1])", **OPTIONS)
def _compute_evidential_gradient(e: np.ndarray, y: np.ndarray, kl: float, weight: np.ndarray, out: np.ndarray) -> None:
    """Gradient of Eq. 16 for one opinion, (K, B), times each row's weight."""
    class_count, row_count = e.shape
    target_evidence, off_target, target_gradient = (
        np.empty(row_count, F),
        np.zeros(row_count, F),
        np.empty(row_count, F),
    )
    for b in range(row_count):
        target_evidence[b] = e[y[b], b]
    for k in range(class_count):
        for b in range(row_count):
            off_target[b] += ZERO if y[b] == k else e[k, b]
    for b in range(row_count):
        total = _compute_trigamma(off_target[b] + target_evidence[b] + F(class_count))
        target_gradient[b] = total - _compute_trigamma(target_evidence[b] + ONE)
        off_target[b] = total - kl * off_target[b] * _compute_trigamma(off_target[b] + F(class_count))
    for k in range(class_count):
        for b in range(row_count):
            out[k, b] = weight[b] * (off_target[b] + kl * e[k, b] * _compute_trigamma(e[k, b] + ONE))
    for b in range(row_count):
        out[y[b], b] = weight[b] * target_gradient[b]


@njit("void(f4[:, :, ::1], f4[::1], f4[:, :, ::1])", **OPTIONS)
def _add_conflict_gradient(e: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    """Gradient of Σ_{v<w} ‖p^v − p^w‖₁ c^v c^w with c = 1 − u, times each row's weight."""
    view_count, class_count, row_count = e.shape
    inverse_strength, p = np.zeros((view_count, row_count), F), np.empty_like(e)
    certainty = np.empty((view_count, row_count), F)
    for v in range(view_count):
        for k in range(class_count):
            for b in range(row_count):
                inverse_strength[v, b] += e[v, k, b]
        for b in range(row_count):
            mass = inverse_strength[v, b]
            inverse_strength[v, b] = ONE / (mass + F(class_count))
            certainty[v, b] = mass * inverse_strength[v, b]
        for k in range(class_count):
            for b in range(row_count):
                p[v, k, b] = (e[v, k, b] + ONE) * inverse_strength[v, b]
    grad_p, grad_certainty, mean = np.empty((class_count, row_count), F), np.empty(row_count, F), np.empty(row_count, F)
    for v in range(view_count):
        grad_p[:], grad_certainty[:], mean[:] = 0, 0, 0
        for w in range(view_count):
            for k in range(class_count if w != v else 0):
                for b in range(row_count):
                    difference, other_certainty = p[v, k, b] - p[w, k, b], certainty[w, b]
                    signed = (other_certainty if difference > ZERO else ZERO) - (
                        other_certainty if difference < ZERO else ZERO
                    )
                    grad_p[k, b] += signed
                    grad_certainty[b] += signed * difference
        for k in range(class_count):
            for b in range(row_count):
                mean[b] += grad_p[k, b] * p[v, k, b]
        for k in range(class_count):
            for b in range(row_count):
                gradient = (
                    certainty[v, b] * (grad_p[k, b] - mean[b])
                    + grad_certainty[b] * F(class_count) * inverse_strength[v, b]
                )
                out[v, k, b] += weight[b] * inverse_strength[v, b] * gradient


@njit("void(f4[:, :, ::1], f4[:, ::1], i8[::1], f4, f4, f4, f4[:, :, ::1])", **OPTIONS)
def compute_consensus_gradient(
    z: np.ndarray, present: np.ndarray, y: np.ndarray, kl: float, conflict: float, scale: float, out: np.ndarray
) -> None:
    """∂ / ∂z of `scale` times the summed `losses.Objective`, for the evidence softplus(z) under consensus fusion.

    On entry, `out` holds the sigmoid of the logits z.
    """
    view_count, class_count, row_count = z.shape
    e, grad_e = np.empty_like(z), np.empty_like(z)
    present_count, joint = np.zeros(row_count, F), np.zeros((class_count, row_count), F)
    for v in range(view_count):
        for b in range(row_count):
            present_count[b] += present[v, b]
    view_weight, weight, joint_weight = np.empty(row_count, F), np.empty(row_count, F), np.empty(row_count, F)
    for b in range(row_count):
        view_weight[b] = ONE / max(present_count[b], ONE)
        weight[b] = scale / (present_count[b] + ONE)
        joint_weight[b] = weight[b] * view_weight[b]
    for v in range(view_count):
        for k in range(class_count):
            for b in range(row_count):
                e[v, k, b] = present[v, b] * _compute_softplus(z[v, k, b], out[v, k, b])
                joint[k, b] += e[v, k, b] * view_weight[b]
        _compute_evidential_gradient(e[v], y, kl, weight, grad_e[v])
    if conflict > 0 and view_count > 1:
        for b in range(row_count):
            weight[b] = scale * conflict / max(present_count[b] - ONE, ONE)
        _add_conflict_gradient(e, weight, grad_e)
    grad_joint = np.empty_like(joint)
    _compute_evidential_gradient(joint, y, kl, joint_weight, grad_joint)
    for v in range(view_count):
        for k in range(class_count):
            for b in range(row_count):
                out[v, k, b] *= present[v, b] * (grad_e[v, k, b] + grad_joint[k, b])
