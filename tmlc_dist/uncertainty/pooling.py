"""Non-negative factors of a few terms of evidence, for many small problems at once."""

import torch
from torch import Tensor

MAX_NEWTON_STEPS, TOLERANCE = 20, 1e-2
INITIAL_SPREAD = 0.5  # of the logits at the first step. Newton's method can diverge from confident logits


def fit_pooling_factors(terms: Tensor, truth: Tensor, weights: Tensor, mean: Tensor, precision: Tensor) -> Tensor:
    """Return the factors (N, J) that minimize the cross-entropy of softmax(Σ factor · term), by projected Newton steps.

    Each of the N problems has J `terms` (N, J, K, Q), and case `weights` (N, Q) that sum to 1 or to 0. The factors have
    a Gaussian prior with this `mean` and `precision`, both (N, J).
    """
    terms = terms - terms.gather(2, truth.expand(*terms.shape[:2], 1, -1))  # relative to the true class
    flat = terms.flatten(2)

    def compute_logits(factors: Tensor) -> Tensor:
        return (factors[:, None] @ flat).view(terms[:, 0].shape)

    spread = (compute_logits(mean).var(1) * weights).sum(1, keepdim=True).sqrt()
    factors = mean / (spread / INITIAL_SPREAD).clamp(min=1)
    previous, best_loss = factors, torch.full((len(terms), 1), torch.inf)
    for _ in range(MAX_NEWTON_STEPS):
        log_p, offset = compute_logits(factors).log_softmax(1), factors - mean
        loss = (precision * offset**2).sum(1) / 2 - (log_p[:, truth, torch.arange(len(truth))] * weights).sum(1)
        weighted = terms * log_p.exp()[:, None]
        expected = weighted.sum(2)  # (N, J, Q)
        gradient = (expected * weights[:, None]).sum(2) + precision * offset
        hessian = (
            weighted.mul_(weights[:, None, None]).flatten(2) @ flat.mT - (expected * weights[:, None]) @ expected.mT
        )
        is_free = (factors > 0) | (gradient < 0)
        hessian = (
            hessian * is_free[:, None] * is_free[..., None]
            + (precision + 1e-4 * hessian.diagonal(0, 1, 2)).diag_embed()
        )
        proposal = (factors - torch.linalg.solve(hessian, gradient * is_free)).clamp(min=0)
        is_lower = loss[:, None] <= best_loss  # otherwise the last step is halved
        previous, best_loss = factors.where(is_lower, previous), loss[:, None].where(is_lower, best_loss)
        factors = proposal.where(is_lower, (previous + factors) / 2)
        if ((factors - previous).abs().sum(1) <= TOLERANCE * previous.sum(1)).all():
            break
    return previous
