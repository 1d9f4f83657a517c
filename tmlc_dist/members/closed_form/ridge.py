"""Kernel ridge regression onto the class means, and its exact held-out scores.

Take n rows with kernel matrix G, and a ridge λ. Column k of the target T, (n, K), is 1 / n_k on the rows of class k.
With an intercept, the fitted values are H T, and the weights on the rows are A:

    H = G (G + λ)⁻¹ + 1 / n        P = (I − H) / λ        A = P T

Class k is scored by xᵀS⁻¹m_k / √(m_kᵀS⁻¹m_k), for its mean m_k and S = scatter + λ. The numerator is the ridge score
g(x)ᵀA_k. The root normalizes each class's weights, which removes the bias against rare classes. Its square is
ℓ_k − 1 / n, where ℓ_k = T_kᵀ H T_k.

Removing a set R of rows needs no new fit. The new target is T' = ρ (T − T_R), where T_R is T on R and 0 elsewhere, and
ρ_k = n_k / n'_k compensates for the rows removed from class k. Fitting without R equals fitting with R's targets set
to their own predictions, which the Woodbury identity solves. With F = (H T − H T_R) on the rows of R:

    weights   ρ (A − P_{:,R} (P_RR)⁻¹ A_R)
    norm²     ρ² (ℓ − T_Rᵀ (H T + F) + Fᵀ (λ P_RR)⁻¹ F)        for each class's column

Each refit costs a system of the size of R, and refits of one size are solved together.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tmlc_dist.members.closed_form.cases import HeldOutCases
from tmlc_dist.members.closed_form.spectrum import Spectrum

RIDGE_PENALTIES = (0.05, 1.0)
CLASS_SIZE_POWER = 0.15  # corrects the slight bias of normalized weights towards rare classes


def fit_ridge(
    spectrum: Spectrum, ridge: float, kernels: Sequence[Tensor], labels: Tensor, cases: HeldOutCases
) -> tuple[Tensor, Tensor]:
    """Return the dual weights (n, K) and held-out scores (kernels, Q, K). `spectrum` is of the sum of `kernels`."""
    row_count, class_sizes = len(labels), labels.bincount().float()
    target = one_hot(labels) / class_sizes
    hat = Spectrum(spectrum.values / (spectrum.values + ridge), spectrum.vectors).to_gram() + 1 / row_count  # H
    precision = (torch.eye(row_count) - hat) / ridge  # P
    fitted = (hat.new_zeros(len(class_sizes), row_count).index_add_(0, labels, hat) / class_sizes[:, None]).T  # H T
    weights, squared_norm = (target - fitted) / ridge, (target * fitted).sum(0)  # A and ℓ

    held_out_scores = [torch.zeros(len(kernels), 0, len(class_sizes))]
    in_sample = torch.stack([kernel @ weights for kernel in kernels])
    for rows, is_scored in cases.removals:  # (G, s)
        block = rows[:, :, None], rows[:, None]
        removed, precision_rows = target[rows], precision[rows]  # T_R, (G, s, K), and P_{R,:}
        remaining_sizes = class_sizes - one_hot(labels[rows], len(class_sizes)).sum(1, keepdim=True)
        rescaling = class_sizes / remaining_sizes.clamp(min=1) * (remaining_sizes > 0)  # ρ
        remaining_fit = fitted[rows] - _multiply_batched(hat[block], removed)  # F
        correction, residual = _solve_batched(
            precision[block], torch.cat([remaining_fit / ridge, weights[rows]], 2)
        ).chunk(2, 2)
        new_squared_norm = squared_norm + (remaining_fit * correction - removed * (fitted[rows] + remaining_fit)).sum(
            1, keepdim=True
        )
        overlap = torch.stack([_multiply_batched(kernel[rows], precision_rows.mT) for kernel in kernels])
        scores = rescaling * (in_sample[:, rows] - _multiply_batched(overlap, residual))
        held_out_scores.append(
            (
                _recenter_scores(scores, row_count)
                * _compute_class_scale(rescaling**2 * new_squared_norm, remaining_sizes)
            )[:, is_scored]
        )
    return weights * _compute_class_scale(squared_norm, class_sizes), torch.cat(held_out_scores, 1)


def _multiply_batched(left: Tensor, right: Tensor) -> Tensor:
    """Batched matrix product. It is computed elementwise where a dimension is 1, which is much faster."""
    if left.shape[-1] == 1:
        return left * right
    return (left * right.mT).sum(-1, keepdim=True) if left.shape[-2] == right.shape[-1] == 1 else left @ right


def _solve_batched(matrices: Tensor, right: Tensor) -> Tensor:
    return right / matrices if matrices.shape[-1] == 1 else torch.linalg.solve(matrices, right)


def _compute_class_scale(squared_norm: Tensor, class_sizes: Tensor) -> Tensor:
    """Return the factor that normalizes each class's weights."""
    return (
        class_sizes**CLASS_SIZE_POWER * (squared_norm - 1 / class_sizes.sum(-1, keepdim=True)).clamp(min=1e-6).rsqrt()
    )


def _recenter_scores(scores: Tensor, row_count: int) -> Tensor:
    """Centre the removed rows' `scores`, (..., rows, K), on the remaining rows. The full mean would leak them."""
    return scores + scores.sum(-2, keepdim=True) / (row_count - scores.shape[-2])
