"""Linear heads in closed form: several kernel ridge experts, weighted by their exact held-out scores.

Shapes: n sample rows, K classes, V views, J experts per view, Q held-out cases.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tmlc_dist.members.closed_form.cases import HeldOutCases
from tmlc_dist.members.closed_form.ridge import RIDGE_PENALTIES, fit_ridge
from tmlc_dist.members.closed_form.spectrum import Spectrum
from tmlc_dist.support.torch_state import ParallelMap
from tmlc_dist.uncertainty.pooling import fit_pooling_factors

VIEW_LOSS_WEIGHT, UNIFORM_PRIOR_WEIGHT, MAGNITUDE_PRIOR_WEIGHT = 0.1, 0.03, 0.01
MIN_RELATIVE_WEIGHT = 0.01  # of an expert, relative to the uniform weight


def fit_stacking_weights(held_out_scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Fit positive weights (V, J) to the scores (V, J, Q, K), by the cross-entropy of their sum and of each view.

    This convex fit determines each view's weight, its kernel, its ridge and the temperature.
    """
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    view_count, expert_count, _, class_count = held_out_scores.shape
    initial = np.full(view_count * expert_count, 1 / (view_count * expert_count))
    if not len(labels):
        return torch.tensor(initial).float().view(view_count, expert_count)
    flat, target = held_out_scores.flatten(2), one_hot(labels, class_count)
    loss_weights = torch.tensor([VIEW_LOSS_WEIGHT / view_count] * view_count + [1])[:, None, None] * weights[:, None]
    prior = len(initial) * weights.square().sum().item()  # inverse to the effective number of cases

    def compute_loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (torch.tensor(x).float().view(view_count, 1, -1) @ flat).view(view_count, *target.shape)
        log_p = torch.cat([logits, logits.sum(0, keepdim=True)]).log_softmax(2)
        logit_gradient = loss_weights * (log_p.exp() - target)
        gradient = (
            (flat @ (logit_gradient[:-1] + logit_gradient[-1]).view(view_count, -1, 1)).flatten().double().numpy()
        )
        penalty = prior * (UNIFORM_PRIOR_WEIGHT * (x - x.mean()) + MAGNITUDE_PRIOR_WEIGHT * (x - initial).mean())
        return -(loss_weights * log_p * target).sum().item() + penalty @ (x - initial), gradient + 2 * penalty

    result = minimize(
        compute_loss_and_gradient,
        initial,
        jac=True,
        bounds=[(MIN_RELATIVE_WEIGHT * x, None) for x in initial],
        options={"maxiter": 40},
    )
    return torch.tensor(result.x).float().view(view_count, expert_count)


def estimate_held_out_weights(weights: Tensor, held_out_scores: Tensor, labels: Tensor, cases: HeldOutCases) -> Tensor:
    """Estimate for each case the `weights` that a fit without its group would give, (V, J, Q).

    `weights` is fitted to these cases, so their scores under it are optimistic, especially for a weak signal in few
    groups. One Newton step on the loss of the sum removes a group's influence.
    """
    min_weight, case_count = MIN_RELATIVE_WEIGHT / weights.numel(), len(labels)
    case_weights, is_free = (
        weights[..., None].repeat(1, 1, case_count),
        weights > 1.01 * min_weight,
    )  # a weight at its bound stays there
    if not case_count or not is_free.any():
        return case_weights
    probabilities, scores = torch.tensordot(weights, held_out_scores).softmax(1), held_out_scores[is_free]
    scores -= (scores * probabilities).sum(2, keepdim=True)
    # A row influences the weights as a case, and about equally as a training row of the other cases.
    gradients = (
        -scores[:, torch.arange(case_count), labels] * cases.weights * torch.where(cases.retained_rows < 0, 2, 1)
    )
    group_gradients = gradients.new_zeros(len(gradients), int(cases.groups.max()) + 1).index_add_(
        1, cases.groups, gradients
    )
    hessian_factor = scores.mul_((probabilities * cases.weights[:, None]).sqrt()).flatten(1)
    prior = (
        weights.numel() * UNIFORM_PRIOR_WEIGHT * torch.eye(len(hessian_factor))
        + MAGNITUDE_PRIOR_WEIGHT
        - UNIFORM_PRIOR_WEIGHT
    )
    hessian = hessian_factor @ hessian_factor.T + 2 * cases.weights.square().sum() * prior
    case_weights[is_free] += torch.linalg.solve(hessian, group_gradients)[:, cases.groups]
    return case_weights.clamp(min=min_weight)


def fit_duals(
    spectra: Sequence[Sequence[Spectrum]], labels: Tensor, cases: HeldOutCases, parallel_map: ParallelMap
) -> tuple[Tensor, Tensor]:
    """Return the dual weights (H, V, kernels, n, K) and the held-out logits (H, V, Q, K), from the views' `spectra`.

    For every kernel and ridge a view has two experts: one fitted alone, and its part of a fit to all the views.
    The first of the H heads is weighted for the consensus. Among several views, a second is weighted for each alone.
    """

    def fit_expert(ridge: float, kernel: tuple[Spectrum, list[Tensor]]) -> tuple[Tensor, Tensor]:
        return fit_ridge(kernel[0], ridge, kernel[1], labels, cases)

    view_count, duals, held_out_scores = len(spectra), [], []
    for kernel in zip(*spectra, strict=True):
        grams = list(parallel_map(Spectrum.to_gram, kernel))
        fits = [(spectrum, [gram]) for spectrum, gram in zip(kernel, grams, strict=True)]
        if view_count > 1:
            fits.append((Spectrum.from_gram(torch.stack(grams).mean(0)), grams))
        for ridge in RIDGE_PENALTIES:
            fitted = list(parallel_map(partial(fit_expert, ridge), fits))
            duals.append(torch.stack([dual for dual, _ in fitted[:view_count]]))
            held_out_scores.append(torch.cat([scores for _, scores in fitted[:view_count]]))
            for dual, scores in fitted[view_count:]:
                duals.append((dual / view_count).expand(view_count, -1, -1))
                held_out_scores.append(scores / view_count)
    scores = torch.stack(held_out_scores, 1)
    score_scale = ((scores - scores.mean(3, keepdim=True)).square().mean(3) @ cases.weights).sqrt()
    score_scale = torch.where(score_scale > 1e-6, score_scale, 0.3 / scores.shape[3] ** 0.5)[..., None, None]
    scores /= score_scale
    truth, weights = labels[cases.rows], [fit_stacking_weights(scores, labels[cases.rows], cases.weights)]
    case_weights = [estimate_held_out_weights(weights[0], scores, truth, cases)]
    if view_count > 1:
        single_view_weights, single_view_case_weights = _fit_single_view_weights(scores, truth, cases)
        weights.append(single_view_weights)
        case_weights.append(single_view_case_weights)
    # Multiplied by V, because the consensus divides by it.
    factors = view_count * torch.stack(weights)[..., None, None] / score_scale
    logits = torch.stack([view_count * (values[..., None] * scores).sum(1) for values in case_weights])
    by_kernel = torch.zeros(len(spectra[0]), len(weights), *duals[0].shape)
    for j, dual in enumerate(duals):
        by_kernel[j * len(by_kernel) // len(duals)].addcmul_(dual, factors[:, :, j])
    return by_kernel.movedim(0, 2), logits


def _fit_single_view_weights(scores: Tensor, labels: Tensor, cases: HeldOutCases) -> tuple[Tensor, Tensor]:
    """Weight for each view the experts that are fitted to it alone. Returns (V, J), and (V, J, Q) for the cases."""
    own_scores, weights, case_weights = scores[:, ::2], torch.zeros(scores.shape[:2]), torch.zeros(scores.shape[:3])
    weights[:, ::2] = mean = torch.full(own_scores.shape[:2], 1 / own_scores.shape[1])
    if len(labels):
        precision = torch.full_like(mean, 2 * mean.shape[1] * UNIFORM_PRIOR_WEIGHT) * cases.weights.square().sum()
        fitted = fit_pooling_factors(own_scores.mT, labels, cases.weights.expand(len(mean), -1), mean, precision)
        weights[:, ::2] = fitted.maximum(MIN_RELATIVE_WEIGHT * mean)
    for v in range(len(scores)):
        case_weights[v, ::2] = estimate_held_out_weights(weights[None, v, ::2], own_scores[None, v], labels, cases)[0]
    return weights, case_weights
