"""Transforming several views with each operator of an exported model.

For one row, ONNX Runtime's time is the overhead of its operators, and a view's transform has about fifty. So views of
similar width are padded to one width and stacked, (V, B, d), and so are the buffers of their transforms. The
transform's own `forward` then runs once for them all. Padded cells are missing, and padded weights are 0.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tmlc_dist.features import KernelFeatures, MultiViewFeatures, ViewFeatures, ViewTransform
from tmlc_dist.features.cleaning import Cleaner
from tmlc_dist.features.landmarks import Landmarks
from tmlc_dist.support.buffer_module import BufferModule

MAX_PADDING = 2**17  # weights added to a view. Reading more takes longer than running its own operators
COLUMN_COST = 100  # of cleaning and scaling a padded cell, in weights


def group_similar_views(transforms: Sequence[ViewTransform]) -> list[list[int]]:
    """The indices of the views, in groups that are worth stacking."""
    kernels = {v: t for v, t in enumerate(transforms) if isinstance(t, KernelFeatures) and t.landmarks.arrays.radius}
    groups: list[list[int]] = []
    for v in sorted(kernels, key=lambda v: -len(kernels[v].cosine)):
        if groups and _estimate_cost(kernels[groups[-1][0]]) - _estimate_cost(kernels[v]) <= MAX_PADDING:
            groups[-1].append(v)
        else:
            groups.append([v])
    return groups + [[v] for v in range(len(transforms)) if v not in kernels]


def _estimate_cost(transform: KernelFeatures) -> int:
    matrices = transform.landmarks.table, transform.cosine, transform.radial
    return sum(map(torch.numel, matrices)) + COLUMN_COST * len(transform.cosine)


class StackedTransforms:
    """The `forward` of every transform, a group of views at a time."""

    def __init__(self, transforms: Sequence[ViewTransform]) -> None:
        self.groups = group_similar_views(transforms)
        self.members: list[list] = [[transforms[v] for v in group] for group in self.groups]
        self.stacked = [_stack_transforms(members) if len(members) > 1 else members[0] for members in self.members]

    def __call__(self, views: Sequence[Tensor]) -> MultiViewFeatures:
        by_view: dict[int, ViewFeatures] = {}
        discounts, distances = [], []
        for group, members, transform in zip(self.groups, self.members, self.stacked, strict=True):
            if len(group) == 1:
                by_view[group[0]] = output = transform(views[group[0]])
                output = output._replace(discount=output.discount[None], distance=output.distance[None])
            else:
                output = transform(_stack_views([views[v] for v in group]))
                by_view |= zip(group, _unstack_features(output, members), strict=True)
            discounts.append(output.discount)
            distances.append(output.distance)
        features, order = (
            MultiViewFeatures([by_view[v] for v in range(len(views))]),
            np.argsort(np.concatenate(self.groups)),
        )
        features.discount = _select_indices(torch.cat(discounts), 0, order).nan_to_num(0)
        features.distance = _select_indices(torch.cat(distances), 0, order)
        return features


def _stack_views(views: list[Tensor]) -> Tensor:
    width = max(view.shape[1] for view in views)
    padded = [
        pad(view, (0, width - view.shape[1]), value=torch.nan) if view.shape[1] < width else view for view in views
    ]
    return torch.cat(padded, 1).unflatten(1, (len(views), width)).transpose(0, 1)


def _unstack_features(stacked: ViewFeatures, transforms: list[KernelFeatures]) -> list[ViewFeatures]:
    """Each view's features without their padding. The cosine and the radial components are padded separately."""

    def split_views(tensor: Tensor, columns: list[np.ndarray]) -> tuple[Tensor, ...]:
        flat_columns = np.concatenate([v * tensor.shape[2] + indices for v, indices in enumerate(columns)])
        return _select_indices(tensor.transpose(0, 1).flatten(1), 1, flat_columns).split(list(map(len, columns)), 1)

    offset = max(t.cosine.shape[1] for t in transforms)
    values = split_views(
        stacked.values, [np.r_[: t.cosine.shape[1], offset : offset + t.radial.shape[1]] for t in transforms]
    )
    cleaned = split_views(stacked.cleaned, [np.arange(len(t.cosine)) for t in transforms])
    return [
        ViewFeatures(values[v], cleaned[v], stacked.discount[v], stacked.distance[v]) for v in range(len(transforms))
    ]


def _select_indices(values: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    is_identity = np.array_equal(indices, np.arange(values.shape[axis]))
    return values if is_identity else values.index_select(axis, torch.from_numpy(indices))


def _stack_arrays(arrays: Sequence[np.ndarray], padding: float = 0) -> np.ndarray:
    """(V, m, n) from matrices, and with axes of length 1 from vectors and scalars, so that they broadcast over rows."""
    matrices = [np.atleast_2d(array) for array in arrays]
    stacked = np.full((len(matrices), *np.max([matrix.shape for matrix in matrices], 0)), padding, matrices[0].dtype)
    for target, matrix in zip(stacked, matrices, strict=True):
        target[: len(matrix), : matrix.shape[1]] = matrix
    return stacked


def _stack_buffers(modules: Sequence[BufferModule], *names: str, padding: float = 0) -> dict[str, np.ndarray]:
    return {name: _stack_arrays([getattr(module.arrays, name) for module in modules], padding) for name in names}


def _stack_cleaners(cleaners: list[Cleaner]) -> Cleaner:
    width = max(len(cleaner.fill) for cleaner in cleaners)
    return Cleaner(
        **_stack_buffers(cleaners, "fill", "root", "shift", "clip_fraction"),
        **_stack_buffers(cleaners, "low", "high", "codes", "min_familiar", "max_familiar", padding=np.nan),
        **{name: torch.cat([cleaner.get_buffer(name) for cleaner in cleaners]) for name in ("knee", "offset")},
        heavy=torch.cat([v * width + cleaner.heavy for v, cleaner in enumerate(cleaners)]),
    )


def _stack_landmarks(landmarks: list[Landmarks]) -> Landmarks:
    """A padded landmark is infinitely far away."""
    tables = [module.arrays.table for module in landmarks]
    table = np.concatenate(
        [_stack_arrays([t[:-2] for t in tables]), _stack_arrays([t[-2:] for t in tables], np.inf)], 1
    )
    scalars = {name: array[:, 0] for name, array in _stack_buffers(landmarks, "radius", "observed").items()}
    return Landmarks(table=table, **scalars, **_stack_buffers(landmarks, "scale"))


def _stack_transforms(transforms: list[KernelFeatures]) -> KernelFeatures:
    centres = zip(*(np.split(t.arrays.centre, [t.cosine.shape[1]]) for t in transforms), strict=True)
    return KernelFeatures(
        cleaner=_stack_cleaners([transform.cleaner for transform in transforms]),
        landmarks=_stack_landmarks([transform.landmarks for transform in transforms]),
        centre=np.concatenate([_stack_arrays(parts) for parts in centres], -1),
        **_stack_buffers(transforms, "cosine", "radial", "sharpness"),
    )
