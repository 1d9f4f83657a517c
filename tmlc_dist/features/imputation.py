"""Estimates for the missing cells of a wide view, from the cells that the row has.

With most cells at their training mean, a row lies near the centre of the data, where it resembles whichever class is
there. So a row x with the observed features o is modelled as μ + Uᵀz + noise, in the space of the landmarks:

- μ is the mean of the landmarks, weighted by the softmax of their negative distances from x over o.
- U, (r, d), holds the landmarks' principal axes, and z solves the ridge regression of (x − μ) on U over o. The matrix
  U_o U_oᵀ + Λ differs from row to row and is nearly diagonal, so a few conjugate gradient steps solve it.
"""

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.data.matrices import Matrix, as_dense, count_missing
from tmlc_dist.features.base import ViewTransform
from tmlc_dist.features.landmarks import LandmarkTransform
from tmlc_dist.support.buffer_module import BufferModule

MAX_RANK, STEP_COUNT = 64, 8
SHARPNESS = 8.0  # of the softmax, for rows whose mean squared norm is 1
MIN_NOISE_VARIANCE = 0.02  # summed over the features
MIN_IMPUTED_FRACTION = 0.08  # a row with fewer observed cells keeps its gaps, and so has a low discount
TRAINING_QUANTILE = 0.01  # rows that are as complete as all but this share of the training rows keep their gaps too


class Imputer(BufferModule):
    """For a view without landmarks, such as a sparse one, it only measures the observed fraction."""

    axes: Tensor  # (r, d) U, with orthonormal rows
    penalty: Tensor  # (r,) Λ, the noise variance of a feature over the variance along each axis
    mean_observed: Tensor  # () the mean fraction of observed cells in a training row
    min_observed: Tensor  # () its TRAINING_QUANTILE

    @staticmethod
    def fit(transform: ViewTransform, sample: Matrix) -> Imputer:
        missing_counts, is_absent = count_missing(sample)
        observed = 1 - missing_counts[~is_absent] / sample.shape[1] if not is_absent.all() else np.ones(1)
        axes, penalty = torch.zeros(0, sample.shape[1]), torch.zeros(0)
        if isinstance(transform, LandmarkTransform):
            points = -transform.landmarks.table[:-2].T / 2
            variances, vectors = torch.linalg.eigh(points @ points.T / len(points))
            kept = (variances > 1e-6).nonzero()[-MAX_RANK:, 0]
            axes = (vectors[:, kept] / (len(points) * variances[kept]).sqrt()).T @ points
            penalty = (1 - variances[kept].sum()).clamp(min=MIN_NOISE_VARIANCE) / sample.shape[1] / variances[kept]
        # Half a cell below the quantile, so that rounding cannot affect the comparison.
        threshold = np.quantile(observed, TRAINING_QUANTILE, method="lower") - 0.5 / sample.shape[1]
        return Imputer(
            axes=axes, penalty=penalty, mean_observed=np.float32(observed.mean()), min_observed=np.float32(threshold)
        )

    def forward(self, view: Tensor, transform: ViewTransform) -> tuple[Tensor, Tensor]:
        """Return the imputed rows (B, d), and their observed fractions (B,) relative to the training rows."""
        fraction = self._normalize_fraction((view == view).float().mean(1))
        if not len(self.arrays.axes):
            return view, fraction
        is_imputed = (fraction < 1) & (fraction >= MIN_IMPUTED_FRACTION)

        assert isinstance(transform, LandmarkTransform)

        def impute(view: Tensor, centred: Tensor, is_imputed: Tensor) -> Tensor:
            return torch.where(is_imputed[:, None], self._estimate_cells(view, centred, transform), view)

        # An exported model skips the estimate for a batch of complete rows.
        operands = view, transform.cleaner(view)[0], is_imputed
        return torch.cond(is_imputed.any(), impute, lambda view, *_: view.clone(), operands), fraction

    def impute_rows(
        self, view: Matrix, transform: ViewTransform, originals: Tensor | None = None
    ) -> tuple[Matrix, Tensor | None]:
        """`forward` for a dense or sparse matrix. The fractions are None if they are all 1.

        If `view` has masked training rows, `originals` has them cleaned and unmasked. The landmark that is nearest to
        each would reveal its missing cells, and is excluded.
        """
        missing_counts, _ = count_missing(view)
        if not missing_counts.any():
            return view, None
        fraction = self._normalize_fraction(torch.from_numpy(1 - missing_counts / view.shape[1]).float())
        rows = ((fraction < 1) & (fraction >= MIN_IMPUTED_FRACTION)).numpy()
        if len(self.arrays.axes) and rows.any():
            assert isinstance(transform, LandmarkTransform)
            view = as_dense(view).copy()
            centred = torch.from_numpy(transform.cleaner.clean_rows(incomplete := view[rows])[0])
            excluded = (
                None if originals is None else transform.landmarks(originals[rows], fraction[rows])[1].argmin(1, True)
            )
            view[rows] = self._estimate_cells(torch.from_numpy(incomplete), centred, transform, excluded).numpy()
        return view, fraction

    def _normalize_fraction(self, observed: Tensor) -> Tensor:
        return torch.where(observed < self.min_observed, observed / self.mean_observed, 1.0)

    def _estimate_cells(
        self, view: Tensor, centred: Tensor, transform: LandmarkTransform, excluded: Tensor | None = None
    ) -> Tensor:
        is_observed, scale = view == view, transform.landmarks.scale
        mask, landmarks = is_observed.float(), transform.landmarks.table[:-2]  # (d, L), multiplied by −2
        points = (centred * scale * mask).clamp(-1e6, 1e6)
        squares = landmarks.square() / 4
        variance = squares.mean(1)
        observed_variance = (mask @ variance / variance.sum()).clamp(min=1e-3)[:, None]
        distances = (points @ landmarks + mask @ squares) / observed_variance  # up to a constant of each row
        distances = distances if excluded is None else distances.scatter(1, excluded, 1e30)
        mean = (-SHARPNESS * distances).softmax(1) @ landmarks.T / -2
        estimate = mean + self._solve_coordinates(((points - mean) * mask) @ self.axes.T, mask) @ self.axes
        centred = torch.where(scale > 0, estimate / scale.clamp(min=1e-30), 0.0)
        return torch.where(is_observed, view, transform.cleaner.restore_rows(centred))

    def _solve_coordinates(self, residual: Tensor, mask: Tensor) -> Tensor:
        """Solve (U_o U_oᵀ + Λ) z = `residual` for each row, by conjugate gradients with a Jacobi preconditioner."""
        diagonal = mask @ self.axes.square().T + self.penalty
        solution, direction = 0 * residual, residual / diagonal
        norm = (residual * direction).sum(1, keepdim=True)
        for _ in range(STEP_COUNT):
            product = ((direction @ self.axes) * mask) @ self.axes.T + self.penalty * direction
            step = norm / (direction * product).sum(1, keepdim=True).clamp(min=1e-30)
            solution, residual = solution + step * direction, residual - step * product
            previous_norm, norm = norm, (residual.square() / diagonal).sum(1, keepdim=True)
            direction = residual / diagonal + norm / previous_norm.clamp(min=1e-30) * direction
        return solution
