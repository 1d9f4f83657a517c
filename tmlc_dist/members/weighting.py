"""The members' weights in the consensus, fitted on cases that no member trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.held_out import HeldOutCases, compute_balanced_weights

MIN_HELD_OUT_COUNT = 10
MIN_BASE_FACTOR = 0.05  # of the earlier members' consensus, for rows where the new ones have no evidence
MIN_GAIN = 0.005  # in held-out log loss, below which members are not worth their time in a prediction
MIN_SHARE = 0.05  # of the sum of the factors, likewise
SHRINKAGE = 2  # the pull of the factors towards their mean, in held-out cases
RELIABLE_CASE_COUNT = 50  # the effective number of cases at which a gain must be two standard errors
INVERSE_TEMPERATURES = torch.logspace(-2, 0.7, 28, dtype=torch.float32)


class Blend(NamedTuple):
    weights: list[float]  # of each new member's evidence, beside 1 for the consensus; all 0 unless they help
    cases: HeldOutCases  # with the blended consensus
    losses: Tensor  # (Q,)
    loss_before: float  # the mean loss of the consensus alone
    loss_after: float


def fit_member_weights(cases: Calibration, members: Mapping[str, HeldOutCases]) -> list[tuple[list[str], Blend]]:
    """Add `members` to the consensus of `cases`, in stages. Returns each stage's member names and blend.

    The members that were cross-validated on all the cases come first, together. Each of the others has only validation
    rows, of which a rare class has few, so it is added afterwards and only if its gain is significant.
    """
    names = [name for name, held_out in members.items() if torch.equal(held_out.rows, cases.rows)]
    stages, current = [], cases.select_cases(torch.ones_like(cases.one_shot))
    if names:
        stages.append((names, fit_pool(cases, [members[name].consensus for name in names])))
    for name, held_out in members.items():
        if stages and any(stages[-1][1].weights):
            current = stages[-1][1].cases
        if name not in names:
            shared = current.select_cases(~current.one_shot & torch.isin(current.rows, held_out.rows))
            order = held_out.rows.argsort()
            indices = order[torch.searchsorted(held_out.rows[order], shared.rows)]
            stages.append(([name], fit_blend(shared, held_out.consensus[:, indices])))
    return stages


def fit_pool(cases: Calibration, evidence: Sequence[Tensor]) -> Blend:
    """Weight the calibrated consensus and each member's (K, Q) `evidence`, with a prior of equal factors that sum to 1.

    The prior is as strong as a few cases, so it prevails where the rare classes have few rows.
    """
    terms, weights = torch.stack([cases.beta * cases.consensus, *evidence]).double(), cases.weights.double()

    def fit_factors(is_used: np.ndarray) -> tuple[np.ndarray, Tensor]:
        count, factors = is_used.sum(), np.zeros(len(terms))
        factors[is_used], losses = _fit_factors(
            terms[is_used], cases.truth, weights, np.full(count, 1 / count), _create_pool_precision(count)
        )
        return factors, losses

    is_base = np.arange(len(terms)) == 0
    (_, before), (factors, after) = fit_factors(is_base), fit_factors(np.ones_like(is_base))
    if not (is_used := is_base | (factors >= MIN_SHARE * factors.sum())).all():
        factors, after = fit_factors(is_used)
    is_helpful = float((before - after) @ weights) > MIN_GAIN
    blend = _create_blend(cases, evidence, is_helpful * factors[1:] / (factors[0] * float(cases.beta)), before, after)
    if not is_helpful:
        return blend
    change = _estimate_held_out_change(terms[is_used], factors[is_used], cases) / (factors[0] * float(cases.beta))
    return blend._replace(cases=replace(blend.cases, consensus=blend.cases.consensus + change.float()))


def _create_pool_precision(member_count: int) -> np.ndarray:
    return SHRINKAGE * (np.eye(member_count) - 1 / member_count) + 1


def _estimate_held_out_change(terms: Tensor, factors: np.ndarray, cases: HeldOutCases) -> Tensor:
    """The change of each case's logits, (K, Q), if `factors` were fitted without its group, by one Newton step.

    Without it, the cases that chose the factors would overstate the accuracy, and so would every threshold.
    """
    fitted, weights = torch.from_numpy(factors), cases.weights.double()
    probabilities = torch.tensordot(fitted, terms, 1).softmax(0)
    centred = terms - (terms * probabilities).sum(1, keepdim=True)
    gradients = -centred[:, cases.truth, torch.arange(len(weights))] * weights
    groups = cases.groups.unique(return_inverse=True)[1]
    group_gradients = torch.zeros_like(gradients).index_add_(1, groups, gradients)
    hessian = (centred * probabilities * weights).flatten(1) @ centred.flatten(1).T
    hessian += 2 * weights.square().sum() * torch.from_numpy(_create_pool_precision(len(terms)))
    steps = torch.linalg.solve(hessian, group_gradients)[:, groups].maximum(-fitted[:, None])
    return (steps[:, None] * terms).sum(0)


def fit_blend(cases: HeldOutCases, evidence: Tensor) -> Blend:
    """Weight one member's `evidence`, with a prior of small factors and with all classes weighted equally."""
    if len(cases.truth) < MIN_HELD_OUT_COUNT:
        return Blend([0], cases, cases.weights, 0, 0)
    cases = replace(cases, weights=compute_balanced_weights(cases.truth, len(cases.truth.unique())))
    terms, weights = torch.stack([cases.consensus, evidence]).double(), cases.weights.double()
    (_, before), (factors, after) = (
        _fit_factors(terms[:count], cases.truth, weights, np.zeros(count), np.eye(count)) for count in (1, 2)
    )
    # A standard error from a few rows of a rare class is itself unreliable, so a moderate gain needs more of them.
    is_halved = 2 * after @ weights < before @ weights
    margin = 1 if is_halved else 1 + RELIABLE_CASE_COUNT * weights.square().sum().item()
    is_helpful = _is_significantly_lower(after, before, weights, margin)
    return _create_blend(cases, [evidence], is_helpful * factors[1:] / factors[0], before, after)


def _fit_factors(
    terms: Tensor, truth: Tensor, weights: Tensor, mean: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, Tensor]:
    """Fit softmax(Σ factor · term) by cross-entropy, for (M, K, Q) `terms`. Returns the factors and the cases' losses.

    The Gaussian prior has this `mean`, and its `precision` is measured in cases.
    """
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    target, precision = one_hot(truth, terms.shape[1]).T, precision * weights.square().sum().item()

    def compute_losses(factors: np.ndarray) -> tuple[Tensor, Tensor]:
        log_p = torch.tensordot(torch.from_numpy(factors), terms, 1).log_softmax(0)
        return -(log_p * target).sum(0), log_p

    def compute_objective(factors: np.ndarray) -> tuple[float, np.ndarray]:
        (losses, log_p), pull = compute_losses(factors), precision @ (factors - mean)
        gradient = (terms * (log_p.exp() - target)).sum(1) @ weights
        return float(losses @ weights) + pull @ (factors - mean), gradient.numpy() + 2 * pull

    bounds = [(MIN_BASE_FACTOR, 50), *[(0, 50)] * (len(terms) - 1)]
    factors = minimize(compute_objective, np.full(len(terms), 0.5), jac=True, bounds=bounds).x
    return factors, compute_losses(factors)[0]


def _create_blend(
    cases: HeldOutCases, evidence: Sequence[Tensor], member_weights: np.ndarray, before: Tensor, after: Tensor
) -> Blend:
    rounded = member_weights.astype(np.float32).tolist()  # as a model file stores them
    consensus = cases.consensus + sum(weight * term for weight, term in zip(rounded, evidence, strict=True))
    weights = cases.weights.double()
    return Blend(rounded, replace(cases, consensus=consensus), after, float(before @ weights), float(after @ weights))


def compute_tempered_losses(logits: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """The weighted cross-entropy of (K, Q) `logits` at each of `INVERSE_TEMPERATURES`."""
    losses = (-(factor * logits).log_softmax(0).gather(0, truth[None])[0] for factor in INVERSE_TEMPERATURES.tolist())
    return torch.stack([loss @ weights for loss in losses])


def compute_absence_factors(logits: Sequence[Tensor], truth: Tensor, weights: Tensor) -> Tensor:
    """From held-out `logits` with all V views and then without each: the ratios of their best inverse temperatures.

    The mean discount already takes 1 / V of the evidence, so the factors hold only the rest.
    """
    losses = torch.stack([compute_tempered_losses(variant, truth, weights) for variant in logits]).cpu()
    # The lowest that is nearly the best, since a few cases can favour guesses by chance.
    best = INVERSE_TEMPERATURES[(losses <= losses.amin(1, keepdim=True) + 2 * MIN_GAIN).int().argmax(1)]
    view_count = len(logits) - 1
    return (best[1:] / best[0] * view_count / max(view_count - 1, 1)).clamp(max=1)


def is_improvement(baseline: Blend, candidate: Blend, classes: Tensor) -> bool:
    """Whether `candidate` is significantly better on `classes`, and no worse over all classes."""
    weights = baseline.cases.weights.double() * torch.isin(baseline.cases.truth, classes)
    is_better = _is_significantly_lower(candidate.losses, baseline.losses, weights / weights.sum())
    return is_better and candidate.loss_after <= baseline.loss_after


def _is_significantly_lower(losses: Tensor, baseline: Tensor, weights: Tensor, margin: float = 1) -> bool:
    """By more than `margin` standard errors of the paired difference."""
    gain = (baseline - losses) @ weights
    return bool(gain > 1e-3 + margin * ((baseline - losses - gain) * weights).norm())
