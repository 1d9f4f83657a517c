"""Integrated gradients (Sundararajan, Taly and Yan, 2017) of the difference between two classes' scores.

With f(s) that difference at the shares s of `features.paths`, input j contributes ∫₀¹ ∂f/∂sⱼ (t · 1) dt, and the
contributions sum to f(1) − f(0). The integral is the gradient, at s = 1, of Σ wᵢ f(tᵢ s) / tᵢ over Gauss-Legendre
nodes tᵢ with weights wᵢ. So one backward pass gives it for every input.

Where the gradient is discontinuous, as that of hardswish is, the sum converges slowly. So a small residual is
distributed over the contributions, in proportion to their magnitudes.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.features import MultiViewFeatures
from tmlc_dist.features.paths import FeaturePath

MAX_RESIDUAL = 2e-4  # between a member's score difference and the sum of its base and contributions
MAX_CORRECTION = 0.01  # as a fraction of each contribution's magnitude
STEP_COUNTS = (6, 18, 54, 162, 486)  # a row that needs a larger correction is integrated again with the next count


class MemberAttribution(NamedTuple):
    base: Tensor  # (B,) the score difference at the start of the paths
    contributions: list[Tensor]  # for each view, in the shape of its path's shares


class Differentiable(Protocol):
    def compute_scores(self, features: MultiViewFeatures) -> Tensor: ...

    def compute_path_scores(self, paths: Sequence[FeaturePath], shares: Sequence[Tensor], steps: Tensor) -> Tensor: ...


def subtract_pairs(scores: Tensor, class_pairs: Tensor) -> Tensor:
    """From (K, B) scores and (2, B) class indices, the first class's score minus the second's."""
    first, second = scores.gather(0, class_pairs)
    return first - second


def integrate_gradients(member: Differentiable, paths: Sequence[FeaturePath], class_pairs: Tensor) -> MemberAttribution:
    """The caller passes few enough rows for `STEP_COUNTS[0]` copies of them to fit in a temporary."""
    with torch.no_grad():
        scores = subtract_pairs(
            member.compute_scores(MultiViewFeatures([path.features for path in paths])), class_pairs
        )
    base, contributions = _integrate_steps(member, paths, class_pairs, STEP_COUNTS[0])
    pending = _distribute_residuals(paths, contributions, scores - base).nonzero()[:, 0]
    for step_count in STEP_COUNTS[1:]:
        chunk_size, unresolved = max(1, len(base) * STEP_COUNTS[0] // step_count), [pending[:0]]
        for rows in pending.split(chunk_size) if len(pending) else ():
            parts = [path.select_rows(rows) for path in paths]
            _, gradients = _integrate_steps(member, parts, class_pairs[:, rows], step_count)
            unresolved.append(rows[_distribute_residuals(parts, gradients, (scores - base)[rows])])
            for path, values, gradient in zip(paths, contributions, gradients, strict=True):
                values[path.locate_shares(rows)] = gradient
        pending = torch.cat(unresolved)
    return MemberAttribution(base, contributions)


def _distribute_residuals(paths: Sequence[FeaturePath], contributions: list[Tensor], totals: Tensor) -> Tensor:
    """Correct, in place, the rows whose contributions nearly sum to `totals`. Returns a mask of those that miss."""
    pairs = list(zip(paths, contributions, strict=True))
    residual = totals - torch.stack([path.sum_by_row(values) for path, values in pairs]).sum(0)
    magnitude = torch.stack([path.sum_by_row(values.abs()) for path, values in pairs]).sum(0)
    is_close = residual.abs() < MAX_CORRECTION * magnitude
    for path, values in pairs:
        values += values.abs() * path.broadcast_rows(torch.where(is_close, residual / magnitude, 0).float())
    return ~is_close & (residual.abs() > MAX_RESIDUAL)


def _integrate_steps(
    member: Differentiable, paths: Sequence[FeaturePath], class_pairs: Tensor, step_count: int
) -> MemberAttribution:
    shares = [path.create_shares().requires_grad_() for path in paths]
    steps, weights = map(torch.from_numpy, _compute_quadrature(step_count))
    scores = member.compute_path_scores(paths, shares, steps[:, None, None])
    differences = subtract_pairs(scores, class_pairs.repeat(1, len(steps))).view(len(steps), -1)
    gradients = torch.autograd.grad((weights @ differences).sum(), shares, materialize_grads=True)
    # A view with values near the float32 limit overflows, and gives no evidence.
    return MemberAttribution(differences[0].detach(), [gradient.nan_to_num(0, 0, 0) for gradient in gradients])


@cache
def _compute_quadrature(step_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps tᵢ and the factors wᵢ / tᵢ. An extra first step at 0, with no weight, gives the base."""
    nodes, weights = np.polynomial.legendre.leggauss(step_count)
    return np.r_[0, (nodes + 1) / 2].astype(np.float32), np.r_[0, weights / (nodes + 1)].astype(np.float32)
