"""Scaling each feature independently, as the paper does."""

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.cpu_kernels.rows import rescale_rows
from tmlc_dist.data.matrices import Matrix, as_dense
from tmlc_dist.features.base import ViewTransform
from tmlc_dist.features.moments import Moments
from tmlc_dist.features.records import ViewFeatures


class Scaler(ViewTransform):
    name = "scaler"

    fill: Tensor  # (d,) replaces a missing cell
    shift: Tensor  # (d,)
    scale: Tensor  # (d,)

    @staticmethod
    def fit(moments: Moments, scaling: str) -> Scaler:
        """To [0, 1] for "range", or else to mean 0 and variance 1. A feature that was never observed becomes 0."""
        is_observed = moments.count > 0
        shift, spread = moments.mean, moments.standard_deviation
        if scaling == "range":
            shift, spread = moments.low, moments.high - moments.low
        scale = is_observed / np.where(spread > 1e-30, spread, 1)
        state = {"fill": moments.mean, "shift": np.where(is_observed, shift, 0), "scale": scale}
        return Scaler(**{name: array.astype(np.float32) for name, array in state.items()})

    @property
    def width(self) -> int:
        return len(self.arrays.fill)

    def forward(self, view: Tensor) -> ViewFeatures:
        present = (view == view).float().amax(1)
        values = (torch.where(view == view, view, self.fill) - self.shift) * self.scale * present[:, None]
        return ViewFeatures(values, values, present, 0 * present)

    def transform_rows(self, view: Matrix) -> ViewFeatures:
        state = self.arrays
        values, present, distance = map(
            torch.from_numpy, rescale_rows(as_dense(view), state.fill, state.shift, state.scale)
        )
        return ViewFeatures(values, values, present, distance)

    def create_baseline(self, view: np.ndarray, is_text: bool) -> np.ndarray:
        return np.where(view == view, np.float32(0) if is_text else self.arrays.fill, view)
