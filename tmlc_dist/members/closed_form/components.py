"""One view of the sample: its transform, and the principal components of its two kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.cpu_kernels.matmul import multiply_arrays
from tmlc_dist.cpu_kernels.rows import MAX_SQUARED_DISTANCE, compute_points_and_directions
from tmlc_dist.data.matrices import Matrix, as_dense, as_sparse, find_present_rows
from tmlc_dist.features import KernelFeatures, SparseFeatures, StandardizedFeatures, ViewTransform
from tmlc_dist.features.cleaning import compute_unit_scale, count_groups_by_class, fit_cleaner, has_many_values
from tmlc_dist.features.landmarks import Landmarks, build_distance_table
from tmlc_dist.features.moments import Moments
from tmlc_dist.features.sparse import BIAS
from tmlc_dist.members.closed_form.cases import HeldOutCases
from tmlc_dist.members.closed_form.centroids import assign_clusters, build_membership, compute_centroids
from tmlc_dist.members.closed_form.relevance import compute_feature_weights
from tmlc_dist.members.closed_form.spectrum import Spectrum

LANDMARK_RIDGE = 1e-4
SECOND_KERNEL_IDF_POWER = 2  # of the inverse document frequency, in a sparse view's second kernel
MAX_RADIUS = 10  # five times the squared distance between two typical rows


class KernelComponents(NamedTuple):
    transform: ViewTransform
    spectra: list[Spectrum]
    to_head_weights: Callable[[Tensor], Tensor]  # maps dual weights (kernels, n, K) to input weights (inputs, K)


@dataclass(frozen=True)
class LabeledSample:
    labels: np.ndarray  # (n,)
    groups: np.ndarray  # (n,) counting from 0
    class_count: int  # of the model


class DenseView:
    """`transform` cleans and scales the view, and discounts rows that are far from its landmarks."""

    def __init__(self, x: Matrix, moments: Moments, sample: LabeledSample, weigh: bool) -> None:
        self.sample, self.present = sample, find_present_rows(x)
        self.present[0] |= not self.present.any()  # a view that the sample lacks is treated as constant
        x, labels, groups = as_dense(x)[self.present], sample.labels[self.present], sample.groups[self.present]
        self.cleaner = fit_cleaner(x, labels, groups, moments)
        centred, self.observed = self.cleaner.clean_rows(x)
        feature_weights = compute_feature_weights(centred, labels, len(np.unique(groups))) if weigh else 1
        scale, deviation = compute_unit_scale(centred) * feature_weights, centred.std(0, dtype=np.float64)
        scale = (scale / max(np.linalg.norm(deviation * scale), 1e-12)).astype(np.float32)
        points, self.directions = compute_points_and_directions(centred, scale)
        self.squared_distances = multiply_arrays(points, build_distance_table(points[:, :-2]))  # between the rows

        self.cluster_ids = assign_clusters(self.squared_distances, labels, groups)
        self.membership = build_membership(self.cluster_ids, groups)
        table = build_distance_table(compute_centroids(points[:, :-2], self.squared_distances, self.membership, groups))
        self.landmark_distances = multiply_arrays(points, table)

        # The radius follows the distance to the nearest row of another class and group, with all classes weighted
        # equally. Within-class distances would make a new row of a one-row class unfamiliar.
        is_related = (labels[:, None] == labels) | (groups[:, None] == groups)
        margins = np.nan_to_num(np.where(is_related, np.inf, self.squared_distances).min(1), posinf=2)
        radius = 2 * max(np.quantile(margins, 0.9, weights=1 / np.bincount(labels)[labels], method="inverted_cdf"), 0.1)
        if has_many_values(centred).mean() < 0.5:
            # In a view of binary features, one rare level takes an in-distribution row beyond that radius.
            is_member = self.cluster_ids[:, None] == np.arange(table.shape[1])
            nonmember_distances = np.where(is_member, np.inf, self.landmark_distances).min(1)
            radius = max(radius, min(1.5 * np.quantile(nonmember_distances, 0.99, method="lower"), MAX_RADIUS))
        radius *= (moments.high > moments.low).any()
        mean_observed = np.array(max(self.observed.mean(), 1e-6), np.float32)
        self.landmarks = Landmarks(
            scale=scale, table=table, radius=np.array(radius, np.float32), observed=mean_observed
        )
        self.transform: ViewTransform = StandardizedFeatures(cleaner=self.cleaner, landmarks=self.landmarks)

    def compute_held_out_discounts(self, cases: HeldOutCases) -> tuple[np.ndarray, np.ndarray]:
        """Return each case's discount and distance under landmarks that exclude the rows removed for it."""
        labels, groups = self.sample.labels[self.present], self.sample.groups[self.present]
        present_index, has_view = self.present.cumsum() - 1, self.present[cases.rows]
        rows, retained_rows = present_index[cases.rows[has_view]], cases.retained_rows.numpy()[has_view]
        is_one_shot, clusters = retained_rows >= 0, self.cluster_ids[rows]
        is_removed = np.where(is_one_shot[:, None], labels[rows, None] == labels, groups[rows, None] == groups)
        removed_counts = (self.membership @ is_removed.T.astype(np.float32)).T.round()  # of groups, (Q, L)
        nearest = np.where(removed_counts > 0, np.inf, self.landmark_distances[rows]).min(1)
        # Without the row's group, the mean of the cluster's other m − 1 groups is m / (m − 1) times as distant.
        group_counts = self.membership.sum(1).round()[clusters]
        refitted = self.landmark_distances[rows, clusters] * (group_counts / np.maximum(group_counts - 1, 1e-3)) ** 2
        with_cluster = np.minimum(
            nearest, np.where(removed_counts[np.arange(len(rows)), clusters] == 1, refitted, np.inf)
        )
        # If the class has more groups than the cluster, the row influenced the clustering. Including its cluster then
        # underestimates the distance and excluding it overestimates it, so the geometric mean of both is used.
        is_biased = (count_groups_by_class(labels, groups)[labels[rows]] > group_counts) & np.isfinite(nearest)
        nearest[is_biased] = np.sqrt(nearest[is_biased].clip(min=0) * with_cluster[is_biased].clip(min=0))
        nearest[~is_biased] = with_cluster[~is_biased]
        nearest[is_one_shot] = np.minimum(nearest, self.squared_distances[rows, present_index[retained_rows]])[
            is_one_shot
        ]
        nearest = np.where(np.isfinite(nearest), nearest, self.landmark_distances[rows].max(1))  # no landmark remains
        discount, distance = np.zeros((2, len(has_view)), np.float32)
        discount[has_view], distance[has_view] = self.landmarks.compute_discounts(
            nearest.astype(np.float32), self.observed[rows]
        )
        return discount, distance

    def fit_components(self, radial_rank: int, sharpness: float) -> KernelComponents:
        """Fit the principal components of a cosine kernel and an RBF kernel."""

        def compute_rbf_kernel(squared_distances: np.ndarray) -> Tensor:
            return torch.from_numpy(np.exp(-sharpness * squared_distances.clip(0, MAX_SQUARED_DISTANCE)))

        directions = torch.from_numpy(self.directions)
        cosine, cosine_centre, cosine_spectrum = self._fit_projection(directions @ directions.T, None)
        radial, radial_centre, radial_spectrum = self._fit_projection(
            exact_kernel := compute_rbf_kernel(self.squared_distances), radial_rank
        )
        # The model stores landmarks, not rows, so the components are approximated by least squares as combinations
        # of a row's similarities to the landmarks.
        landmark_kernel = compute_rbf_kernel(self.landmark_distances)
        basis = (landmark_kernel - landmark_kernel.mean(0)).double()
        normal_matrix = basis.T @ basis + LANDMARK_RIDGE * torch.eye(basis.shape[1])
        radial = (
            torch.linalg.solve(normal_matrix, basis.T).float() @ (exact_kernel @ radial - radial_centre)
        ).contiguous()
        transform = KernelFeatures(
            cleaner=self.cleaner,
            landmarks=self.landmarks,
            cosine=directions.T @ cosine,
            radial=radial,
            centre=torch.cat([cosine_centre, landmark_kernel.mean(0) @ radial]),
            sharpness=np.array(sharpness, np.float32),
        )
        spectra = [cosine_spectrum, radial_spectrum]
        return KernelComponents(
            transform,
            spectra,
            lambda duals: torch.cat(list(map(Spectrum.to_primal_weights, spectra, duals, strict=True))),
        )

    def _fit_projection(self, kernel: Tensor, rank: int | None) -> tuple[Tensor, Tensor, Spectrum]:
        spectrum, mean_diagonal = Spectrum.from_kernel(kernel, self.present, rank)
        vectors = spectrum.vectors[self.present]
        projection = (
            (vectors - vectors.mean(0)) * spectrum.compute_gain() / spectrum.values.sqrt() / mean_diagonal
        ).contiguous()
        return projection, kernel.mean(0) @ projection, spectrum


class SparseView:
    """A sparse view's head has a weight per column, so training can learn the columns that the sample lacks."""

    def __init__(self, x: Matrix, moments: Moments, sample: LabeledSample) -> None:
        x, self.sample = as_sparse(x), sample
        self.transform = SparseFeatures.fit(moments, int(np.diff(x.indptr).max()), sample.class_count)
        features = self.transform.transform_rows(x)
        self.discount, self.distance = features.discount.numpy(), features.distance.numpy()
        self.present = self.discount > 0
        self.present[0] |= not self.present.any()
        assert features.sparse is not None
        self.rows = features.sparse.to_csr(self.transform.input_count)[self.present]
        # With one of them held out, a column that two training rows have would be out of vocabulary.
        is_in_two_rows = np.r_[False, moments.nonzero[self.transform.arrays.columns] == 2]
        self.distance[self.present] += self.rows.power(2) @ is_in_two_rows / 2

    def compute_held_out_discounts(self, cases: HeldOutCases) -> tuple[np.ndarray, np.ndarray]:
        return self.discount[cases.rows], self.distance[cases.rows.numpy()]

    def fit_components(self, radial_rank: int, sharpness: float) -> KernelComponents:
        """Fit the principal components of two linear kernels. The second weights rare columns more."""
        weights = [np.ones_like(self.transform.arrays.idf), self.transform.arrays.idf**SECOND_KERNEL_IDF_POWER]
        scaled = [(self.rows * weight).tocsr() for weight in weights]
        kernels = (torch.from_numpy((self.rows @ rows.T).toarray()) for rows in scaled)
        spectra, mean_diagonals = zip(
            *(Spectrum.from_kernel(kernel, self.present, None) for kernel in kernels), strict=True
        )

        def to_head_weights(duals: Tensor) -> Tensor:
            scaled_duals = duals.numpy()[:, self.present] / np.array(mean_diagonals)[:, None, None]
            table = np.sum(
                [rows.T @ (dual - dual.mean(0)) for rows, dual in zip(scaled, scaled_duals, strict=True)], axis=0
            )
            table[0] = -(self.rows @ table).mean(0) / BIAS  # the bias centres the scores
            return torch.from_numpy(table)

        return KernelComponents(self.transform, list(spectra), to_head_weights)


SampledView = DenseView | SparseView
