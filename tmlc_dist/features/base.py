"""The interface of a view's transform."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.data.matrices import Matrix, as_dense
from tmlc_dist.features.paths import FeaturePath, StraightPath
from tmlc_dist.features.records import MultiViewFeatures, ViewFeatures
from tmlc_dist.support.buffer_module import BufferModule


class ViewTransform(BufferModule, ABC):
    """A fixed map from one view to its features, fitted to training rows.

    `forward` defines it in tensor operations, which run on any device and can be exported. The default recipe's dense
    transforms count axes from the end there, so that an exported model can stack several views along a first axis.
    """

    name: ClassVar[str]  # in stored models
    has_bias: ClassVar[bool] = True  # whether a linear head on `values` has a bias
    is_sparse: ClassVar[bool] = False  # whether its features are `ViewFeatures.sparse`

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of columns of `ViewFeatures.values`."""

    @property
    def input_count(self) -> int:
        """The number of weights that a linear head has for each class, without the bias."""
        return self.width

    @property
    def footprint(self) -> int:
        """The floats that one row occupies while it is transformed, beside the row itself."""
        return 2 * self.width

    @property
    def is_constant(self) -> bool:
        """Whether the view was constant in training, so that its discount is always 0."""
        return False

    @abstractmethod
    def forward(self, view: Tensor) -> ViewFeatures:
        """From dense (B, d) rows, with NaN for missing cells."""

    def transform_rows(self, view: Matrix) -> ViewFeatures:
        """`forward` on the CPU. Overrides use `cpu_kernels`, whose gain `benchmarks.transforms` measures."""
        return self.forward(torch.tensor(as_dense(view)))

    def clean_rows(self, view: Matrix) -> ViewFeatures:
        """A cheaper `transform_rows` that is valid only in `cleaned`, `sparse`, and whether `discount` is 0."""
        return self.transform_rows(view)

    def fold_head(self, head: Tensor) -> tuple[Self, Tensor]:
        """An equivalent transform and (K, inputs) linear head that are cheaper to apply, if there are any."""
        return self, head

    def create_baseline(self, view: np.ndarray, is_text: bool) -> np.ndarray:
        """The rows that an explanation starts from: empty texts, or each observed cell at its training mean."""
        raise NotImplementedError

    def create_path(self, view: Matrix, is_text: bool) -> FeaturePath:
        """The path from the baseline to the rows of `view`, along which attributions are integrated."""
        baseline = self.transform_rows(self.create_baseline(as_dense(view), is_text))
        return StraightPath(self.transform_rows(view), baseline.cleaned, baseline.values)


def transform_views(transforms: Sequence[ViewTransform], views: Sequence[Matrix]) -> MultiViewFeatures:
    with np.errstate(over="ignore", invalid="ignore"):  # values near the float32 limit end as no evidence
        return MultiViewFeatures([transform.transform_rows(x) for transform, x in zip(transforms, views, strict=True)])


def clean_views(transforms: Sequence[ViewTransform], views: Sequence[Matrix]) -> MultiViewFeatures:
    with np.errstate(over="ignore", invalid="ignore"):
        return MultiViewFeatures([transform.clean_rows(x) for transform, x in zip(transforms, views, strict=True)])


def wrap_arrays(values: np.ndarray, cleaned: np.ndarray, discount: np.ndarray, distance: np.ndarray) -> ViewFeatures:
    return ViewFeatures(*map(torch.from_numpy, (values, cleaned, discount, distance)))  # type: ignore[arg-type]
