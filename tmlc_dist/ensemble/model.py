"""A fitted model: the views' transforms, the weighted members, and the calibration of their consensus."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tmlc_dist import opinions
from tmlc_dist.config import Config
from tmlc_dist.data import Schema
from tmlc_dist.data.matrices import Matrix, as_dense, estimate_floats_per_row, find_present_rows
from tmlc_dist.ensemble.replaced_cells import count_replaced_cells
from tmlc_dist.features import MultiViewFeatures, ViewTransform, transform_views
from tmlc_dist.features.centroids import Centroids
from tmlc_dist.features.imputation import Imputer
from tmlc_dist.features.records import MASKED_DISCOUNT
from tmlc_dist.members.base import EnsembleMember
from tmlc_dist.support.memory import iter_row_chunks
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.drift import DriftDetector
from tmlc_dist.uncertainty.opinion import (
    EvidenceOutput,
    Opinion,
    build_opinion,
    compute_familiarity,
    compute_joint_evidence,
    compute_surprisals,
    split_by_pattern,
)
from tmlc_dist.uncertainty.patterns import PatternTable, round_fractions
from tmlc_dist.uncertainty.policy import Policy, make_policy

POLICY_CACHE_SIZE = 4


@dataclass
class Model:
    config: Config
    schema: Schema
    classes: np.ndarray
    class_counts: np.ndarray  # of real training rows
    transforms: list[ViewTransform]
    members: dict[str, EnsembleMember]  # by name; the first has evidence for each view
    weights: dict[str, float]  # of the members' evidence in the consensus; the first is 1
    calibration: Calibration | None
    has_custom_encoders: bool  # whether it was trained with the user's modules, whose code is not stored
    imputers: dict[int, Imputer] = field(default_factory=dict)  # by index, for the views that may lack features
    centroids: dict[int, Centroids] = field(default_factory=dict)  # likewise, for the dense ones among them
    patterns: PatternTable | None = None  # None if incomplete rows are treated like complete ones
    missing_counts: np.ndarray | None = None  # from `count_training_missing`; None in formats 1 and 2
    _policies: dict[bytes, Policy] = field(init=False, repr=False, default_factory=dict)

    def estimate_footprint(self, views: Sequence[Matrix]) -> int:
        """The floats that an average row of `views` occupies while it is scored."""
        modules: list[ViewTransform | EnsembleMember] = [*self.transforms, *self.members.values()]
        return (
            sum(module.footprint for module in modules)
            + sum(map(estimate_floats_per_row, views))
            + 2 * len(self.schema) * len(self.classes)
        )

    def impute_views(self, views: Sequence[Matrix]) -> tuple[list[Matrix], dict[int, Tensor]]:
        """Return `views` with estimates for the missing cells of wide ones, and their observed fractions, (B,)."""
        views, fractions = list(views), {}
        for v, imputer in self.imputers.items():
            views[v], fraction = imputer.impute_rows(views[v], self.transforms[v])
            if fraction is not None:
                fractions[v] = fraction
        return views, fractions

    def assign_patterns(self, discount: Tensor, fractions: Mapping[int, Tensor]) -> Tensor | None:
        """Return each row's missingness pattern, or None if all rows are complete."""
        if self.patterns is None:
            return None
        is_visible = discount > MASKED_DISCOUNT  # a broken view counts as absent
        if (
            not (torch.compiler.is_exporting() or fractions)
            and (self.patterns.ignored_views | is_visible.numpy()).all()
        ):
            return None
        observed = is_visible.float()
        if fractions:
            observed = torch.stack(
                [
                    row * round_fractions(fractions[v]) if v in fractions else row
                    for v, row in enumerate(observed.unbind())
                ]
            )
        return self.patterns.assign_patterns(observed)

    def list_weighted_members(self, pattern: Tensor | None) -> list[tuple[EnsembleMember, Tensor | float]]:
        """Return the members of the consensus, each with its weight, or with (B,) weights for a (B,) `pattern`."""
        weighted: list[tuple[EnsembleMember, Tensor | float]] = [
            (m, self.weights[name]) for name, m in self.members.items()
        ]
        if pattern is None or self.patterns is None:
            return weighted
        (first_member, _), *later_members = weighted
        first_factor, single_view_factor, later_factor = self.patterns.factors.index_select(1, pattern).unbind()
        weighted = [
            (first_member, first_factor),
            *((member, weight * later_factor) for member, weight in later_members),
        ]
        if single_view_member := first_member.get_single_view_member():
            weighted.append((single_view_member, single_view_factor))
        return weighted

    def combine_members(self, features: MultiViewFeatures, fractions: Mapping[int, Tensor] = {}) -> EvidenceOutput:
        """In tensor operations alone, so that it can be exported. `fractions` is from `impute_views`."""
        pattern = self.assign_patterns(features.discount, fractions)
        (first_member, first_weight), *other_members = self.list_weighted_members(pattern)
        consensus, view_evidence = first_member.compute_outputs(features)
        assert view_evidence is not None
        consensus = consensus if pattern is None else first_weight * consensus
        for member, weight in other_members:
            consensus = consensus + weight * member.compute_evidence(features)
        return EvidenceOutput(view_evidence, features.discount, consensus, features.distance, pattern)

    def sum_later_members(self, features: MultiViewFeatures) -> Tensor:
        """Return the weighted evidence (K, B) of all members except the first, as for complete rows."""
        terms = (weight * member.compute_evidence(features) for member, weight in self.list_weighted_members(None)[1:])
        return sum(terms, torch.zeros(len(self.classes), features.discount.shape[1]))

    @torch.no_grad()
    def compute_evidence(self, views: Sequence[Matrix]) -> EvidenceOutput:
        imputed_views, fractions = self.impute_views(views)
        output = self.combine_members(features := transform_views(self.transforms, imputed_views), fractions)
        if not self.centroids:
            return output
        wide_views = {v: torch.tensor(as_dense(views[v])) for v in self.centroids}
        return output._replace(centroid_distance=self.compute_centroid_distances(wide_views, features))

    def compute_centroid_distances(self, views: Mapping[int, Tensor], features: MultiViewFeatures) -> Tensor:
        """Return two distances to the nearest class for each of `centroids`, (2W, B). `views` are not imputed."""
        return torch.cat([module(views[v], features.views[v].cleaned).amin(2) for v, module in self.centroids.items()])

    def policy(self, *args: Any, **kwargs: Any) -> Policy:
        """The decision rule for the arguments of `make_policy`. The most recent ones are cached."""
        key = pickle.dumps((args, kwargs))
        if (policy := self._policies.get(key)) is None:
            kwargs["patterns"] = self.patterns
            policy = make_policy(self.classes, self.class_counts, self.calibration, *args, **kwargs)
            self._policies = dict([*self._policies.items(), (key, policy)][-POLICY_CACHE_SIZE:])
        return policy

    @torch.inference_mode()
    def predict_opinion(self, views: Sequence[Matrix], policy: Policy) -> Opinion:
        parts = []
        for chunk in self.iter_chunks(views):
            output, replaced_counts = (
                self.compute_evidence(chunk),
                count_replaced_cells(self.schema, self.transforms, chunk),
            )
            parts.append(
                build_opinion(output, _find_supplied_views(chunk, output), replaced_counts, self.calibration, policy)
            )
        return Opinion.concatenate_parts(parts)

    @torch.inference_mode()
    def predict_probability(
        self, views: Sequence[Matrix], policy: Policy, drift: DriftDetector | None = None
    ) -> np.ndarray:
        """`predict_opinion(...).probability`, without the cost of the other fields. The rows are added to `drift`."""
        parts = []
        for chunk in self.iter_chunks(views):
            output = self.compute_evidence(chunk)
            joint_evidence = compute_joint_evidence(output.consensus, self.calibration)
            parts.append(opinions.probability(joint_evidence, policy.prior).numpy().T)
            if drift:
                in_input = _find_supplied_views(chunk, output)
                for rows, part, part_policy in split_by_pattern(output, policy):
                    surprisals = compute_surprisals(part, (part.discount > 0).float(), part_policy)
                    drift.add_batch(*compute_familiarity(part, in_input[:, rows], surprisals, part_policy))
        return np.concatenate(parts)

    def iter_chunks(self, views: Sequence[Matrix]) -> Iterator[Sequence[Matrix]]:
        """Few enough rows at a time to stay in the processor's cache."""
        if (row_count := views[0].shape[0]) == 1:
            return iter([views])
        return ([x[rows] for x in views] for rows in iter_row_chunks(row_count, 2 * self.estimate_footprint(views)))


def _find_supplied_views(views: Sequence[Matrix], output: EvidenceOutput) -> np.ndarray:
    """A (V, B) mask of the views that the input has. They are inspected only if some discount is 0."""
    is_used = output.discount.numpy() > 0
    return is_used if is_used.all() else np.stack([find_present_rows(x) for x in views])
