"""How far a row of a wide view lies from every class, over the features that it has.

Among hundreds of noisy features the distance to the nearest landmark is mostly noise, and a linear head gives a row
that resembles no class to the class that it contradicts least, often the rarest. A centroid averages that noise out.
"""

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.data.matrices import Matrix, as_dense
from tmlc_dist.features.cleaning import compute_unit_scale
from tmlc_dist.features.landmarks import LandmarkTransform
from tmlc_dist.support.buffer_module import BufferModule

MIN_CENTROID_DISTANCE = 1e-6  # 0 marks an absent view


def restore_landmarks(transform: LandmarkTransform) -> Tensor:
    """Return the landmarks as cleaned rows, (L, d)."""
    scale = transform.landmarks.scale
    return -transform.landmarks.table[:-2].T / 2 / scale.where(scale > 0, torch.inf)


class Centroids(BufferModule):
    """The origin is a row of zeros, so that a cosine compares profiles.

    All features have about unit variance. The landmarks' feature weights favour what separates the known classes, and
    would make the distances depend on which features a row lacks.
    """

    scale: Tensor  # (d,)
    origin: Tensor  # (d,) a cleaned row of zeros
    points: Tensor  # (d, C) the mean landmark of each class that has any
    landmark_counts: Tensor  # (C,)

    @staticmethod
    def fit(transform: LandmarkTransform, landmark_classes: Tensor, sample: Matrix) -> Centroids:
        """`sample` has training rows, which set the scale."""
        cleaned = transform.cleaner.clean_rows(as_dense(sample))[0]
        scale = torch.from_numpy(compute_unit_scale(cleaned) / cleaned.shape[1] ** 0.5).float()
        origin = torch.from_numpy(transform.cleaner.clean_rows(np.zeros((1, len(scale)), np.float32))[0][0])
        membership = (landmark_classes[:, None] == landmark_classes.unique()).float()
        points = (restore_landmarks(transform) - origin).T @ membership / membership.sum(0) * scale[:, None]
        return Centroids(scale=scale, origin=origin, points=points, landmark_counts=membership.sum(0))

    def forward(self, view: Tensor, cleaned: Tensor) -> Tensor:
        """Return (2, B, C): the squared distance, scaled up to all features, and the cosine distance."""
        mask = (view == view).float()
        rows = ((cleaned - self.origin) * self.scale).nan_to_num(0).clamp(-1e6, 1e6) * mask
        products, fraction = rows @ self.points, mask.mean(1, keepdim=True)
        row_norms, centroid_norms = rows.square().sum(1, keepdim=True), mask @ self.points.square()
        squared = (row_norms - 2 * products + centroid_norms) / fraction.clamp(min=1e-6)
        cosine = products / (row_norms * centroid_norms).clamp(min=1e-30).sqrt()
        return torch.stack([squared, 1 - cosine]).clamp(min=MIN_CENTROID_DISTANCE) * (fraction > 0).float()
