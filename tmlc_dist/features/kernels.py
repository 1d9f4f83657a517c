"""The default recipe's features for a dense view: principal components of a cosine kernel and of an RBF kernel."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.cpu_kernels.matmul import multiply_arrays
from tmlc_dist.cpu_kernels.rows import MAX_SQUARED_DISTANCE, compute_points_and_directions, to_exponents
from tmlc_dist.data.matrices import Matrix, as_dense
from tmlc_dist.features.landmarks import LandmarkTransform
from tmlc_dist.features.paths import FeaturePath
from tmlc_dist.features.records import ViewFeatures


class KernelFeatures(LandmarkTransform):
    name = "kernels"
    has_bias = False  # the features are centred, and under Adam a bias would oscillate with the class sizes

    cosine: Tensor  # (d, r₁) projects the row at unit length
    radial: Tensor  # (L, r₂) projects its RBF similarities to the landmarks
    centre: Tensor  # (r₁ + r₂,)
    sharpness: Tensor  # () γ of the RBF kernel exp(−γ d²), between rows whose mean squared norm is 1

    @property
    def width(self) -> int:
        return len(self.arrays.centre)

    @property
    def footprint(self) -> int:
        return len(self.arrays.cosine) + self.width + len(self.arrays.radial)

    def forward(self, view: Tensor) -> ViewFeatures:
        centred, observed = self.cleaner(view)
        features, squared_distances = self.landmarks(centred, observed)
        used = centred * (self.landmarks.scale != 0).float()
        directions = used / (used.square().sum(-1, keepdim=True) + 1e-36).sqrt()
        values = self.combine_kernels(directions @ self.cosine, squared_distances)
        return self._finish_tensors(view, features._replace(values=values), observed)

    def combine_kernels(self, cosine_components: Tensor, squared_distances: Tensor) -> Tensor:
        similarity = (-self.sharpness * squared_distances.clamp(max=float(MAX_SQUARED_DISTANCE))).exp()
        return torch.cat([cosine_components, similarity @ self.radial], -1) - self.centre

    def transform_rows(self, view: Matrix) -> ViewFeatures:
        state, landmarks = self.arrays, self.landmarks.arrays
        centred, observed = self.cleaner.clean_rows(view := as_dense(view))
        points, directions = compute_points_and_directions(centred, landmarks.scale)
        exponents = multiply_arrays(points, landmarks.table)  # the squared distances, until the next line
        nearest = to_exponents(exponents, state.sharpness.item())
        radial = multiply_arrays(np.exp(exponents, out=exponents), state.radial)
        values = np.concatenate([multiply_arrays(directions, state.cosine), radial], 1)
        values -= state.centre
        return self._finish_arrays(view, values, centred, nearest, observed)

    def fold_head(self, head: Tensor) -> tuple[Self, Tensor]:
        """The head multiplied into the projections, which leaves two features for each class."""
        if self.width <= 2 * len(head):
            return self, head
        state, rank = self.arrays, self.arrays.cosine.shape[1]
        cosine_head, radial_head = head.numpy()[:, :rank].T, head.numpy()[:, rank:].T
        folded = self.replace_buffers(
            cosine=multiply_arrays(state.cosine, cosine_head),
            radial=multiply_arrays(state.radial, radial_head),
            centre=np.concatenate([state.centre[:rank] @ cosine_head, state.centre[rank:] @ radial_head]),
        )
        return folded, torch.eye(len(head)).repeat(1, 2)

    def create_path(self, view: Matrix, is_text: bool) -> FeaturePath:
        baseline = self.clean_rows(self.create_baseline(as_dense(view), is_text))
        return KernelPath(self.transform_rows(view), baseline.cleaned, self)


@dataclass(frozen=True)
class KernelPath(FeaturePath):
    """For a baseline a and a displacement m, ‖a + t m − l‖² = ‖a − l‖² + 2t m · (a − l) + t² ‖m‖² for a landmark l.

    So the large products, of the rows with the landmarks, serve all the steps.
    """

    transform: KernelFeatures

    @cached_property
    def _endpoints(self) -> list[Tensor]:
        """a, m, the squared distances of a to the landmarks, and a and m for the cosine kernel."""
        landmarks = self.transform.landmarks.arrays
        first, last = (rows.numpy() * (landmarks.scale != 0) for rows in (self.baseline, self.features.cleaned))
        length = np.sqrt(np.square(last, dtype=np.float64).sum(1, keepdims=True)).clip(min=1e-18)
        start, end = (compute_points_and_directions(rows, landmarks.scale)[0] for rows in (first, last))
        radial = start[:, :-2], (end - start)[:, :-2], multiply_arrays(start, landmarks.table)
        return [torch.from_numpy(array).float() for array in (*radial, first / length, (last - first) / length)]

    def interpolate_values(self, shares: Tensor, steps: Tensor) -> Tensor:
        transform, (origin, change, origin_distances, direction, direction_change) = self.transform, self._endpoints
        displacement = change * shares
        linear = displacement @ transform.landmarks.table[:-2] + 2 * (displacement * origin).sum(1, keepdim=True)
        squared_distances = origin_distances + steps * (linear + steps * displacement.square().sum(1, keepdim=True))
        cosine = direction @ transform.cosine + steps * ((direction_change * shares) @ transform.cosine)
        values = transform.combine_kernels(cosine, squared_distances)
        return (values * (self.features.discount[:, None] > 0)).flatten(0, 1)
