"""Landmarks, the points that represent the training rows, and the discount of a view that is far from all of them."""

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.cpu_kernels import rows as compiled
from tmlc_dist.cpu_kernels.matmul import multiply_arrays
from tmlc_dist.data.matrices import Matrix, as_dense
from tmlc_dist.features.base import ViewTransform, wrap_arrays
from tmlc_dist.features.cleaning import Cleaner
from tmlc_dist.features.records import ViewFeatures
from tmlc_dist.support.buffer_module import BufferModule

# The distance reported for a row with a cell far outside the training range, however many features the view has. It
# makes the row unfamiliar. The discount does not use it, so the prediction still follows the clipped row.
OUT_OF_RANGE_DISTANCE = 1e12


class Landmarks(BufferModule):
    scale: Tensor  # (d,) from cleaned rows to the space in which distances are measured
    table: Tensor  # (d + 2, L), from `build_distance_table`
    radius: Tensor  # () the squared distance at which the discount is 1/2; 0 ignores the view
    observed: Tensor  # () the mean fraction of cells that are observed in training

    def forward(self, centred: Tensor, observed: Tensor) -> tuple[ViewFeatures, Tensor]:
        """The scaled rows with their discounts, and their squared distances to every landmark."""
        points = (centred * self.scale).clamp(-float(compiled.MAX_SCALED_VALUE), float(compiled.MAX_SCALED_VALUE))
        squared = points @ self.table[..., :-2, :] + points.square().sum(-1, keepdim=True) + self.table[..., -1:, :]
        distance, fraction = squared.amin(-1).relu(), (observed / self.observed).clamp(max=1)
        if self.arrays.radius.all():
            distance = distance / self.radius
        else:
            distance, fraction = 0 * fraction, 0 * fraction
        return ViewFeatures(points, centred, compute_discount(distance, fraction), distance), squared

    def compute_discounts(self, nearest: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Discounts and distances, from each row's squared distance to its nearest landmark and observed fraction."""
        if not (radius := self.arrays.radius.item()):
            return 0 * observed, 0 * observed
        distance = nearest / radius
        return compiled.compute_discounts(distance, observed, self.arrays.observed.item()), distance


def compute_discount(distance: Tensor, observed_fraction: Tensor) -> Tensor:
    """1 on a landmark, and tending to 0 with `distance`. Exactly 0 marks a view that is absent or ignored.

    Imputed cells make a row look typical and are no evidence, so the discount is proportional to `observed_fraction`.
    """
    return observed_fraction / (1 + distance.clamp(max=1e6) ** 3)


def build_distance_table(points: np.ndarray) -> np.ndarray:
    """The matrix that maps a row [x, ‖x‖², 1] to its squared distances from the (L, d) `points`."""
    return np.ascontiguousarray(np.vstack([-2 * points.T, np.ones(len(points)), np.square(points).sum(1)]), np.float32)


class LandmarkTransform(ViewTransform):
    """The default recipe's transforms of a dense view, which clean it and discount it by its distance."""

    cleaner: Cleaner
    landmarks: Landmarks

    @property
    def is_constant(self) -> bool:
        return not self.landmarks.arrays.radius

    def clean_rows(self, view: Matrix) -> ViewFeatures:
        centred, observed = self.cleaner.clean_rows(as_dense(view))
        return wrap_arrays(centred, centred, observed, 0 * observed)

    def create_baseline(self, view: np.ndarray, is_text: bool) -> np.ndarray:
        baseline = np.float32(0) if is_text else self.cleaner.compute_centre()
        return np.where(self.cleaner.find_imputed_cells(view), view, baseline)

    def _finish_tensors(self, view: Tensor, features: ViewFeatures, observed: Tensor) -> ViewFeatures:
        """Zero the values of absent rows, and set the distance of out-of-range rows."""
        distance = features.distance.masked_fill(self.cleaner.find_out_of_range_rows(view), OUT_OF_RANGE_DISTANCE)
        return features._replace(values=features.values * (observed > 0).float()[..., None], distance=distance)

    def _finish_arrays(
        self, view: np.ndarray, values: np.ndarray, centred: np.ndarray, nearest: np.ndarray, observed: np.ndarray
    ) -> ViewFeatures:
        """The discounts, and then `_finish_tensors`, which changes only rows whose `observed` fraction is below 1."""
        discount, distance = self.landmarks.compute_discounts(nearest, observed)
        if len(rows := (observed < 1).nonzero()[0]):
            values[observed == 0] = 0
            is_out_of_range = self.cleaner.find_out_of_range_rows(torch.from_numpy(view[rows])).numpy()
            distance[rows[is_out_of_range]] = OUT_OF_RANGE_DISTANCE
        return wrap_arrays(values, centred, discount, distance)


class StandardizedFeatures(LandmarkTransform):
    """The cleaned features at unit variance."""

    name = "standardised"

    @property
    def width(self) -> int:
        return len(self.landmarks.arrays.scale)

    @property
    def footprint(self) -> int:
        return 2 * self.width + self.landmarks.arrays.table.shape[1]

    def forward(self, view: Tensor) -> ViewFeatures:
        centred, observed = self.cleaner(view)
        features, _ = self.landmarks(centred, observed)
        return self._finish_tensors(view, features._replace(values=features.values * self.width**0.5), observed)

    def transform_rows(self, view: Matrix) -> ViewFeatures:
        centred, observed = self.cleaner.clean_rows(view := as_dense(view))
        points, _ = compiled.compute_points_and_directions(centred, self.landmarks.arrays.scale)
        nearest = compiled.to_exponents(multiply_arrays(points, self.landmarks.arrays.table), 0)
        return self._finish_arrays(view, points[:, :-2] * self.width**0.5, centred, nearest, observed)
