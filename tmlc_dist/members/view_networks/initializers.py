"""What training starts from: each view's transform and, in the default recipe, linear heads in closed form."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.data.matrices import Matrix, find_present_rows
from tmlc_dist.features import Scaler, ViewTransform, transform_views
from tmlc_dist.features.moments import Moments
from tmlc_dist.features.sparse import is_mostly_zero
from tmlc_dist.members.closed_form.cases import select_held_out_cases
from tmlc_dist.members.closed_form.centroids import select_first_groups
from tmlc_dist.members.closed_form.components import DenseView, LabeledSample, SampledView, SparseView
from tmlc_dist.members.closed_form.discriminant import fit_centroid_head
from tmlc_dist.members.closed_form.stacking import fit_duals, fit_stacking_weights
from tmlc_dist.members.view_networks.network import apply_head
from tmlc_dist.support.torch_state import ParallelMap, create_parallel_map

MAX_FEATURE_FLOATS, MIN_RADIAL_RANK = 2**26, 64  # RBF components are truncated so that all rows' features fit
MAX_KERNEL_CLASSES, ROWS_PER_CENTROID, MAX_SAMPLE_FLOATS = 400, 10, 2**26


@dataclass(frozen=True)
class TrainingSample:
    """A bounded sample of the training rows, with statistics of them all."""

    moments: list[Moments]  # of each view, over all training rows
    class_count: int
    gradient_row_count: int  # that the view networks will train on
    views: list[Matrix]
    labels: np.ndarray
    groups: np.ndarray
    is_validation: np.ndarray  # the rows whose held-out scores are required

    def select_rows(self, rows: np.ndarray) -> TrainingSample:
        row_fields = {name: getattr(self, name)[rows] for name in ("labels", "groups", "is_validation")}
        return replace(self, views=[x[rows] for x in self.views], **row_fields)

    def find_usable_rows(self) -> np.ndarray:
        return np.flatnonzero(np.any([find_present_rows(x) for x in self.views], axis=0))


class HeldOutLogits(NamedTuple):
    """The outputs for Q cases of heads that are fitted without them."""

    logits: Tensor  # (H, V, K, Q) of the heads and, if H is 2, of the single-view heads
    discount: Tensor  # (V, Q)
    distance: Tensor  # (V, Q)
    rows: Tensor  # (Q,) indices in the sample
    weights: Tensor  # (Q,)
    is_one_shot: Tensor  # (Q,)


class Initialization(NamedTuple):
    transforms: list[ViewTransform]
    heads: list[Tensor] | None = None  # (K, inputs) for each view; None leaves them random
    held_out: HeldOutLogits | None = None
    single_view_heads: list[Tensor] | None = None  # each fitted for rows that have only its view


@dataclass(frozen=True)
class Initializer(ABC):
    fits_heads: bool = field(default=False, kw_only=True)  # and returns their held-out scores on the sample

    @abstractmethod
    def compute_sample_size(self, class_count: int, feature_count: int) -> int: ...

    def select_transform_sample(self, sample: TrainingSample) -> TrainingSample:
        """The part of `sample` that the transforms are fitted to."""
        return sample

    @abstractmethod
    def fit(self, sample: TrainingSample) -> Initialization: ...


@dataclass(frozen=True)
class ScalingInitializer(Initializer):
    """The paper's: each feature is scaled independently."""

    scaling: str

    def compute_sample_size(self, class_count: int, feature_count: int) -> int:
        return 0

    def fit(self, sample: TrainingSample) -> Initialization:
        return Initialization([Scaler.fit(moments, self.scaling) for moments in sample.moments])


@dataclass(frozen=True)
class StandardizingInitializer(Initializer):
    """For networks that learn their own features: cleaned rows, and a discount."""

    row_count: int

    def compute_sample_size(self, class_count: int, feature_count: int) -> int:
        return self.row_count

    def fit(self, sample: TrainingSample) -> Initialization:
        with create_parallel_map() as parallel_map:
            views = _fit_views(sample, parallel_map, keep_sparse=False, weigh=False)
        return Initialization([view.transform for view in views])


@dataclass(frozen=True)
class ClosedFormInitializer(Initializer):
    """Kernel features and, for linear networks, kernel ridge heads. With very many classes, centroid heads."""

    row_count: int
    sharpness: float

    def _uses_centroids(self, class_count: int) -> bool:
        return self.fits_heads and class_count > MAX_KERNEL_CLASSES

    def compute_sample_size(self, class_count: int, feature_count: int) -> int:
        if self._uses_centroids(class_count):
            return max(2 * class_count, min(ROWS_PER_CENTROID * class_count, MAX_SAMPLE_FLOATS // feature_count))
        return min(max(self.row_count, 2 * class_count), 2 * self.row_count)

    def select_transform_sample(self, sample: TrainingSample) -> TrainingSample:
        if not self._uses_centroids(sample.class_count):
            return sample
        # Whole classes, with enough groups of each for a landmark. Validation rows are the last choice.
        rows = sample.find_usable_rows()
        rows = rows[np.argsort(sample.is_validation[rows], kind="stable")]
        rows = rows[select_first_groups(sample.labels[rows], sample.groups[rows])]
        classes = np.unique(sample.labels[rows])
        count = max(2, min(len(classes), self.row_count * len(classes) // len(rows)))
        is_selected = np.isin(sample.labels[rows], classes[np.linspace(0, len(classes) - 1, count).astype(int)])
        return sample.select_rows(np.sort(rows[is_selected]))

    def fit(self, sample: TrainingSample) -> Initialization:
        usable = sample.find_usable_rows()
        fit_heads = self._fit_centroid_heads if self._uses_centroids(sample.class_count) else self._fit_kernel_heads
        # Eigenvectors depend on the order of additions. One thread for each view makes them the same in every run.
        with create_parallel_map() as parallel_map:
            result = fit_heads(sample.select_rows(usable), parallel_map)
        held_out = result.held_out
        return result._replace(held_out=held_out and held_out._replace(rows=torch.from_numpy(usable)[held_out.rows]))

    def _fit_kernel_heads(self, sample: TrainingSample, parallel_map: ParallelMap) -> Initialization:
        views = _fit_views(sample, parallel_map, keep_sparse=self.fits_heads, weigh=True)
        rank = max(MIN_RADIAL_RANK, MAX_FEATURE_FLOATS // (sample.gradient_row_count * len(views)))
        components = parallel_map(lambda view: view.fit_components(rank, self.sharpness), views)
        transforms, spectra, head_builders = zip(*components, strict=True)
        if not self.fits_heads:
            return Initialization(list(transforms))
        sampled_classes, labels = np.unique(sample.labels, return_inverse=True)  # the sample may lack some classes
        cases = select_held_out_cases(labels, views[0].sample.groups, len(views), sample.is_validation)
        duals, logits = fit_duals(spectra, torch.from_numpy(labels), cases, parallel_map)

        def expand_classes(scores: Tensor) -> Tensor:
            expanded = scores.new_zeros(*scores.shape[:-1], sample.class_count)
            return expanded.index_copy(-1, torch.from_numpy(sampled_classes).long(), scores).mT.contiguous()

        discounts = list(parallel_map(lambda view: view.compute_held_out_discounts(cases), views))
        discount, distance = torch.from_numpy(np.stack(discounts, 1))
        is_one_shot = cases.retained_rows >= 0
        held_out = HeldOutLogits(expand_classes(logits), discount, distance, cases.rows, cases.weights, is_one_shot)
        heads, *single_view_heads = (
            [expand_classes(build_head(dual)) for build_head, dual in zip(head_builders, by_view, strict=True)]
            for by_view in duals
        )
        return Initialization(list(transforms), heads, held_out, *single_view_heads)

    def _fit_centroid_heads(self, sample: TrainingSample, parallel_map: ParallelMap) -> Initialization:
        """The validation rows are scored by centroids that exclude them, which gives each view its weight."""
        views = _fit_views(self.select_transform_sample(sample), parallel_map, keep_sparse=True, weigh=True)
        transforms, labels = [view.transform for view in views], torch.from_numpy(sample.labels).long()
        features = transform_views(transforms, sample.views)
        train, validation = (torch.from_numpy(np.flatnonzero(sample.is_validation == flag)) for flag in (False, True))

        def fit_heads(rows: Tensor) -> list[Tensor]:
            def fit_head(v: int) -> Tensor:
                view = features.views[v].select_rows(rows)
                return fit_centroid_head(transforms[v], view, labels[rows].numpy(), sample.class_count)

            return list(parallel_map(fit_head, range(len(views))))

        validation_views = (view.select_rows(validation) for view in features.views)
        logits = torch.stack(list(map(apply_head, transforms, fit_heads(train), validation_views, strict=True)))
        spread = logits.square().mean((1, 2)).sqrt().nan_to_num(1).clamp(min=1e-6)
        weights = torch.full((len(validation),), 1 / max(len(validation), 1))
        scores = (logits / spread[:, None, None]).mT[:, None].contiguous()
        factors = len(views) * fit_stacking_weights(scores, labels[validation], weights)[:, 0] / spread
        outputs = (
            factors[:, None, None] * logits[None],
            features.discount[:, validation],
            features.distance[:, validation],
        )
        heads = [factor * head for factor, head in zip(factors, fit_heads(torch.arange(len(labels))), strict=True)]
        return Initialization(transforms, heads, HeldOutLogits(*outputs, validation, weights, validation < 0))


def _fit_views(sample: TrainingSample, parallel_map: ParallelMap, keep_sparse: bool, weigh: bool) -> list[SampledView]:
    """`weigh` gives the informative features of a view more weight in its distances."""
    labeled = LabeledSample(sample.labels, np.unique(sample.groups, return_inverse=True)[1], sample.class_count)

    def fit_view(v: int) -> SampledView:
        arguments = sample.views[v], sample.moments[v], labeled
        is_sparse = keep_sparse and is_mostly_zero(sample.moments[v])
        return SparseView(*arguments) if is_sparse else DenseView(*arguments, weigh)

    return list(parallel_map(fit_view, range(len(sample.views))))
