"""The joint network's input: the cleaned features at unit variance, and ramps between their quantiles.

A ramp rises from −½ to ½ between two quantiles of a feature. This piecewise linear encoding lets a small network
learn sharp thresholds (Gorishniy, Rubachev and Babenko, 2022).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.cpu_kernels.layers import encode_piecewise
from tmlc_dist.data.matrices import Matrix, find_present_rows
from tmlc_dist.features import ViewFeatures, ViewTransform
from tmlc_dist.features.cleaning import compute_unit_scale, has_many_values
from tmlc_dist.features.moments import Moments
from tmlc_dist.support.buffer_module import BufferModule

MAX_MAGNITUDE = 6  # standardized values are clipped here, so that no cell can dominate a row
MAX_RAMPS, RAMPS_PER_FEATURE = 192, 8


class ViewEncoding(NamedTuple):
    scale: np.ndarray  # (d,)
    ramp_feature: np.ndarray  # (m,)
    ramp_middle: np.ndarray  # (m,)
    ramp_slope: np.ndarray  # (m,)


SPARSE_ENCODING = ViewEncoding(*np.zeros((4, 0)))


class PiecewiseEncoder(BufferModule):
    """Output j is (x[source[j]] − shift[j]) · scale[j], clipped to its bounds, where x is all views' cleaned columns.

    The outputs of each view are its features, its ramps, and a presence flag whose bounds are both 1.
    """

    source: Tensor
    shift: Tensor
    scale: Tensor
    lower: Tensor
    upper: Tensor
    spans: Tensor  # (V,) the output count of each view

    @staticmethod
    def from_views(views: Sequence[ViewEncoding]) -> PiecewiseEncoder:
        columns, first_source = [], 0
        for scale, ramp_feature, ramp_middle, ramp_slope in views:
            bound = np.r_[np.full(len(scale), MAX_MAGNITUDE), np.full(len(ramp_slope), 0.5)]
            source = np.r_[first_source + np.r_[np.arange(len(scale)), ramp_feature], 0]
            columns.append(
                [
                    source,
                    np.r_[0 * scale, ramp_middle, 0],
                    np.r_[scale, ramp_slope, 0],
                    np.r_[-bound, 1],
                    np.r_[bound, 1],
                ]
            )
            first_source += len(scale)
        source, *arrays = np.hstack(columns)
        state = dict(zip(("shift", "scale", "lower", "upper"), np.array(arrays, np.float32), strict=True))
        return PiecewiseEncoder(source=source.astype(np.int64), spans=[len(view[0]) for view in columns], **state)

    @staticmethod
    def fit(
        transforms: Sequence[ViewTransform], sample: Sequence[Matrix], moments: Sequence[Moments]
    ) -> PiecewiseEncoder:
        centred = {
            v: _clean_present_rows(transforms[v], x) for v, x in enumerate(sample) if not transforms[v].is_sparse
        }
        continuous_count = sum(has_many_values(rows).sum() for rows in centred.values())
        ramp_count = min(RAMPS_PER_FEATURE, MAX_RAMPS // max(continuous_count, 1))
        return PiecewiseEncoder.from_views(
            [
                _fit_view(transforms[v], centred[v], moments[v], ramp_count) if v in centred else SPARSE_ENCODING
                for v in range(len(sample))
            ]
        )

    def forward(self, cleaned: Tensor) -> Tensor:
        return ((cleaned.index_select(1, self.source) - self.shift) * self.scale).clamp(self.lower, self.upper)

    def encode_views(self, views: Sequence[ViewFeatures]) -> Tensor:
        """`forward` on the views, through a CPU kernel where it can be used. A sparse view's flag is its discount."""
        cleaned, state = join_columns([view.cleaned for view in views]), self.arrays
        if torch.compiler.is_exporting() or cleaned.requires_grad or not cleaned.is_cpu:
            encoded = self(cleaned)
        else:
            arrays = state.source, state.shift, state.scale, state.lower, state.upper
            encoded = torch.from_numpy(encode_piecewise(cleaned.numpy(), *arrays))
        for v, view in enumerate(views):
            if view.sparse:
                encoded[:, int(state.spans[: v + 1].sum()) - 1] = view.discount
        return encoded


def join_columns(views: Sequence[Tensor]) -> Tensor:
    """The (B, d) tensors side by side. If none has a column, one of zeros is the source of the presence flags."""
    dense = [view for view in views if view.shape[1]]
    return torch.cat(dense, 1) if dense else views[0].new_zeros(views[0].shape[0], 1)


def _clean_present_rows(transform: ViewTransform, x: Matrix) -> np.ndarray:
    is_present = find_present_rows(x)
    is_present[0] |= not is_present.any()  # a view that the sample lacks is treated as constant
    return transform.clean_rows(x[is_present]).cleaned.numpy()


def _fit_view(transform: ViewTransform, centred: np.ndarray, moments: Moments, ramp_count: int) -> ViewEncoding:
    """A feature that is constant in the sample `centred` is scaled by its range over all training rows."""
    extremes = np.nan_to_num(np.stack([moments.low, moments.high]), posinf=0, neginf=0)
    low, high = transform.clean_rows(extremes).cleaned.numpy()
    value_range, scale = high.astype(np.float64) - low, compute_unit_scale(centred)
    scale = np.where(scale > 0, scale, MAX_MAGNITUDE / 2 * (value_range > 1e-30) / np.maximum(value_range, 1e-30))
    ramps = [np.zeros((3, 0))]  # the feature, start and end of each
    for j in np.flatnonzero(has_many_values(centred)) if ramp_count > 2 else ():
        knots = np.unique(centred[:, j])
        if len(knots) > ramp_count + 1:
            knots = np.unique(np.quantile(centred[:, j], np.linspace(0.01, 0.99, ramp_count + 1), method="nearest"))
        ramps.append(np.stack([np.full(len(knots) - 1, j), knots[:-1], knots[1:]]))
    features, starts, ends = np.hstack(ramps).astype(np.float32)
    return ViewEncoding(scale, features, (starts + ends) / 2, 1 / np.maximum(ends - starts, 1e-30))
