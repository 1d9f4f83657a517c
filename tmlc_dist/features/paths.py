"""Paths from a baseline to the features of B rows, along which attributions are integrated.

Each input j of a view has a share sⱼ, which moves it from its baseline at 0 to its value at 1. A path gives the
features at the shares t · s, for T steps t. A straight line through the raw values would cross regions where a
transform has no useful gradient, so:

- An input moves after the square root, asinh and clipping, each of which acts on one input alone.
- A row that is scaled to unit length keeps its final divisor. Otherwise it would jump to its full length at once.
- The discount keeps its final value. It measures how far a view is trusted, and favours no class.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tmlc_dist.data.matrices import Matrix
from tmlc_dist.features.records import ViewFeatures


@dataclass(frozen=True)
class FeaturePath(ABC):
    """Shares and contributions have one shape: (B, d) for a dense view, and (entries,) for a sparse one."""

    features: ViewFeatures  # at the end of the path
    baseline: Tensor  # `features.cleaned` at its start

    @abstractmethod
    def interpolate_values(self, shares: Tensor, steps: Tensor) -> Tensor:
        """`ViewFeatures.values` at the (T, 1, 1) `steps`, as (T · B, width)."""

    def interpolate_features(self, shares: Tensor, steps: Tensor) -> ViewFeatures:
        """The features at every step, as T · B rows."""
        end = self.features
        cleaned = interpolate_linearly(self.baseline, end.cleaned, shares, steps)
        discount, distance = end.discount.repeat(len(steps)), end.distance.repeat(len(steps))
        return ViewFeatures(self.interpolate_values(shares, steps), cleaned, discount, distance)

    def create_shares(self) -> Tensor:
        return torch.ones_like(self.baseline)

    def compute_signs(self) -> Tensor:
        """For each share, the sign of its input's value minus its baseline."""
        return (self.features.cleaned - self.baseline).sign()

    def locate_shares(self, rows: Tensor) -> Tensor:
        """The index that selects the shares of `rows`."""
        return rows

    def sum_by_row(self, contributions: Tensor) -> Tensor:
        return contributions.sum(1, dtype=torch.float64)

    def broadcast_rows(self, row_values: Tensor) -> Tensor:
        """One value for each row, in a shape that multiplies the shares."""
        return row_values[:, None]

    def to_matrix(self, contributions: Tensor) -> Matrix:
        """The contributions as a matrix over the view's columns."""
        return contributions.numpy()

    def select_rows(self, rows: Tensor) -> Self:
        return replace(self, features=self.features.select_rows(rows), baseline=self.baseline[rows])


@dataclass(frozen=True)
class StraightPath(FeaturePath):
    """For `values` whose column j depends on input j alone."""

    baseline_values: Tensor

    def interpolate_values(self, shares: Tensor, steps: Tensor) -> Tensor:
        return interpolate_linearly(self.baseline_values, self.features.values, shares, steps)

    def select_rows(self, rows: Tensor) -> Self:
        return replace(super().select_rows(rows), baseline_values=self.baseline_values[rows])


def interpolate_linearly(start: Tensor, end: Tensor, shares: Tensor, steps: Tensor) -> Tensor:
    """From (B, n) tensors and (T, 1, 1) steps, the (T · B, n) rows start + step · share · (end − start)."""
    return torch.addcmul(start, steps, (end - start) * shares).flatten(0, 1)
