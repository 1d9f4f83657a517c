"""Subjective opinions and the rules that fuse them.

Shapes: V views, K classes, B rows. Evidence is class-major, (..., K, B), and comes multiplied by `discount`,
(V, B). That is 0 where a row lacks the view. Otherwise it is 1 or, in the default recipe, less for an unfamiliar view.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tmlc_dist.errors import ConfigError

type Fusion = Callable[[Tensor, Tensor], Tensor]


def uncertainty(evidence: Tensor) -> Tensor:
    """Eq. 1: u = K / S, of shape (..., B)."""
    classes = evidence.shape[-2]
    return classes / (evidence.sum(-2) + classes)


def belief(evidence: Tensor) -> Tensor:
    """Eq. 1: b = e / S."""
    return evidence / (evidence.sum(-2, keepdim=True) + evidence.shape[-2])


def probability(evidence: Tensor, prior: Tensor | None = None) -> Tensor:
    """Eq. 2 with base rate 1 / K: p = α / S. Class frequencies `prior`, (K,), move it by Bayes' rule."""
    alpha = evidence + 1 if prior is None else (evidence + 1) * prior[:, None]
    return alpha / alpha.sum(-2, keepdim=True)


def conflict(evidence: Tensor, discount: Tensor) -> Tensor:
    """ECML's conflict ½‖p^v − p^w‖₁ (1 − u^v)(1 − u^w), averaged over the pairs of present views: (B,) in [0, 1]."""
    p, certainty = probability(evidence), 1 - uncertainty(evidence)
    total = torch.zeros_like(certainty[0])
    for gap in range(1, len(evidence)):
        total = total + ((p[gap:] - p[:-gap]).abs().sum(1) * certainty[gap:] * certainty[:-gap]).sum(0)
    views = (discount > 0).sum(0)
    return total / (views * (views - 1)).clamp(min=1)


def consensus(evidence: Tensor, discount: Tensor) -> Tensor:
    """Eqs. 3 to 8. Folding in view v with weight 1 / v leaves the mean of the present views' evidence."""
    return evidence.sum(0) / discount.sum(0).clamp(min=1)


def consensus_of_all(evidence: Tensor, discount: Tensor) -> Tensor:
    """The mean over all the views, so that an absent or unfamiliar one leaves the group less sure."""
    return evidence.mean(0)


def dempster(evidence: Tensor, discount: Tensor) -> Tensor:
    """TMC's reduced Dempster rule, in the form 1 + e / K = Π (1 + e^v / K)."""
    classes = evidence.shape[1]
    return classes * torch.expm1(torch.log1p(evidence / classes).sum(0).clamp(max=60))


def pairwise(evidence: Tensor, discount: Tensor) -> Tensor:
    """ECML's rule as released: each further view is averaged with the result so far, so order matters."""
    earlier = discount.cumsum(0) - discount
    later = discount.sum(0) - earlier - discount
    return (evidence * (0.5 ** (later + earlier.clamp(max=1))).unsqueeze(1)).sum(0)


FUSIONS: dict[str, Fusion] = {
    "consensus": consensus,
    "consensus-of-all": consensus_of_all,
    "dempster": dempster,
    "pairwise": pairwise,
}


def fusion_rule(name: str) -> Fusion:
    if name not in FUSIONS:
        raise ConfigError(
            f"Unknown fusion {name!r}. Choose one of {', '.join(FUSIONS)}. For a rule of your own, import the module "
            "that registers it, or name that module with --plugin."
        )
    return FUSIONS[name]
