"""Fitting a model's missingness patterns, by removing views and features from the rows of its held-out cases.

The final members have trained on those rows, so their evidence for a masked row is too favourable. For the view
networks with a view removed, the initializer's held-out evidence of each view is exact. Otherwise the bias is estimated
by `remove_training_gain`.

Shapes: V views, K classes, Q cases, P patterns, and H sets of heads: the joint ones, and perhaps the single-view ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tmlc_dist import opinions
from tmlc_dist.data.matrices import MISSING_COLUMN, Matrix, as_dense, is_sparse, select_columns, stack_rows
from tmlc_dist.data.splitting.splits import compute_class_cap, sample_per_class
from tmlc_dist.ensemble.model import Model
from tmlc_dist.features import MultiViewFeatures, ViewFeatures, transform_views
from tmlc_dist.members.closed_form.centroids import MIN_CLUSTER_GROUPS
from tmlc_dist.members.weighting import MIN_HELD_OUT_COUNT
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.held_out import compute_view_support, rebalance_weights
from tmlc_dist.uncertainty.novelty import DISTANCE_OFFSET, compute_log_distance
from tmlc_dist.uncertainty.patterns import COMPLETE_FACTORS, PatternTable, list_patterns, round_fractions
from tmlc_dist.uncertainty.pooling import fit_pooling_factors

MIN_CASE_COUNT, MAX_CASE_COUNT = 300, 2000
MAX_CASE_SCORES, MAX_CASE_CELLS = 2**17, 2**23  # cases times classes, and cases times dense columns
MIN_MATCHING_CASE_COUNT = 50  # with all the views of a pattern; if there are fewer, cases with any of them are used
FEATURE_MASK_COUNT = 8  # random subsets of a wide view's features at each level
ENTROPY_SHARE_RANGE = 0.01, 0.98  # bounds on the held-out loss of a view, relative to that of guessing
MIN_LATER_MEMBER_SHARE = 0.45  # of the views or of the information, below which members over all views are not used
PRIOR_CASE_COUNT = 2  # the strength of the factors' prior
MAX_GAIN_SLOPE = 2.0


def has_incomplete_patterns(model: Model) -> bool:
    """Whether rows can lack views or features, and there are enough held-out cases to allow for that."""
    is_applicable = len(model.schema) > 1 or model.schema[0].allows_missing_columns
    return is_applicable and model.calibration is not None and len(model.calibration.truth) >= MIN_HELD_OUT_COUNT


def sample_case_indices(model: Model) -> Tensor:
    """Return the indices of the held-out cases on which patterns are fitted."""
    cases = model.calibration
    assert cases is not None
    width = sum(view.width for view, t in zip(model.schema, model.transforms, strict=True) if not t.is_sparse)
    size = np.clip(
        min(MAX_CASE_SCORES // len(model.classes), MAX_CASE_CELLS // max(width, 1)), MIN_CASE_COUNT, MAX_CASE_COUNT
    )
    strata = np.unique(2 * cases.truth.numpy() + cases.one_shot.numpy(), return_inverse=True)[1]
    counts, rng = np.bincount(strata), create_rng(model.config.seed, "pattern cases")
    indices = np.flatnonzero(sample_per_class(strata, np.minimum(counts, max(compute_class_cap(counts, size), 1)), rng))
    return torch.from_numpy(np.sort(rng.permutation(indices)[:size]))


def remove_training_gain(masked: Tensor, fitted: Tensor, held_out: Tensor, weights: Tensor) -> Tensor:
    """Estimate the held-out evidence (K, Q) for masked rows, from `masked`, that of a model trained on them.

    For the complete rows both are known, and `fitted` − `held_out` is the gain from training on a row. A masked row has
    no information about its label beyond `held_out`. So the part of `masked` that the gain predicts, in a regression on
    both, comes from training too, and is subtracted.
    """
    gain = fitted - held_out
    columns = torch.stack([held_out, gain, masked]).double()
    columns = ((columns - columns.mean(1, keepdim=True)) * weights.sqrt()).flatten(1)
    gram = columns @ columns.T
    slope = torch.linalg.solve(gram[:2, :2] + (1e-4 * gram[0, 0] + 1e-12) * torch.eye(2), gram[:2, 2])[1]
    return (masked - float(slope.clamp(0, MAX_GAIN_SLOPE)) * gain).clamp(min=0)


def mask_features(view: Matrix, level: float, rng: np.random.Generator) -> Matrix:
    """Replace random features by NaN, so that about `level` of the observed cells remain."""
    row_count, width = view.shape
    parts = np.array_split(order := rng.permutation(row_count), min(FEATURE_MASK_COUNT, row_count))
    columns = (
        np.where(rng.permutation(width) < math.ceil(level * width), np.arange(width), MISSING_COLUMN) for _ in parts
    )
    masked = [select_columns(view[rows], is_sparse(view), kept) for rows, kept in zip(parts, columns, strict=True)]
    return stack_rows(masked)[order.argsort()]


class MaskedCases:
    """The held-out evidence of the cases under any pattern."""

    def __init__(
        self, model: Model, cases: Calibration, views: Sequence[Matrix], held_out: tuple[Tensor, Tensor] | None
    ) -> None:
        """`held_out` has the indices of the cases that the view networks trained on, and the evidence (H, V, K, ·)."""
        self.model, self.cases, self.views = model, cases, views
        self.fuse_views = opinions.fusion_rule(model.config.fusion)
        imputed, self.fractions = model.impute_views(views)
        self.features = transform_views(model.transforms, imputed)
        self.fitted = self._compute_view_evidence(self.features)
        self.held_out = self.fitted.clone()
        if held_out:
            self.held_out[..., held_out[0]] = held_out[1]
        self.fitted_later = model.sum_later_members(self.features.replace_discount(cases.discount))
        self.held_out_later = self.fitted_later
        if not cases.is_external:
            self.held_out_later = cases.consensus - self.fuse_views(self.held_out[0], cases.discount)
        self._mask_view = cache(self._transform_masked_view)

    def _compute_view_evidence(self, features: MultiViewFeatures) -> Tensor:
        """(H, V, K, Q), with the held-out discounts."""
        first_member = next(iter(self.model.members.values()))
        members = filter(None, (first_member, first_member.get_single_view_member()))
        features = features.replace_discount(self.cases.discount)
        return torch.stack([member.compute_outputs(features)[1] for member in members])  # type: ignore[misc]

    def _transform_masked_view(self, v: int, level: float) -> tuple[Matrix, ViewFeatures]:
        """Rows that already lack features lose only as many more as `level` requires."""
        rng, view = create_rng(self.model.config.seed, "feature masks", v, round(100 * level)), self.views[v]
        current = round_fractions(self.fractions[v]).numpy() if v in self.fractions else np.ones(view.shape[0])
        blocks = [np.flatnonzero(current == value) for value in np.unique(current)]
        masked = [mask_features(view[rows], min(level / current[rows[0]], 1), rng) for rows in blocks]
        view = stack_rows(masked)[np.concatenate(blocks).argsort()]
        transform = self.model.transforms[v]
        originals = None if self.cases.is_external else self.features.views[v].cleaned
        imputed, _ = self.model.imputers[v].impute_rows(view, transform, originals)
        return view, transform_views([transform], [imputed]).views[0]

    def compute_centroid_distances(self, observed: Tensor) -> Tensor:
        """Return (2W, Q) for one pattern. Without one of its n groups, a centroid is n / (n − 1) times as distant."""
        cases, parts = self.cases, [torch.zeros(0, len(self.cases.truth))]
        groups = cases.groups[~cases.one_shot]
        groups_per_landmark = MIN_CLUSTER_GROUPS * len(groups.unique()) / max(len(groups), 1)
        for v, centroids in self.model.centroids.items():
            level = float(observed[v])
            view = self._mask_view(v, level)[0] if 0 < level < 1 else self.views[v]
            distances, nearest = centroids(torch.tensor(as_dense(view)), self.features.views[v].cleaned).min(2)
            if not cases.is_external:
                counts = groups_per_landmark * centroids.landmark_counts[nearest]
                counts = counts.masked_fill(cases.one_shot, MIN_CLUSTER_GROUPS).clamp(min=2)
                distances = distances * (counts / (counts - 1)).square()
            parts.append(distances * (level > 0))
        return torch.cat(parts)

    def estimate_importance(self) -> Tensor:
        """(V,) proportional to minus the logarithm of the share of the entropy that each view leaves when it is alone.

        Independent views multiply those shares, roughly, so the importances add up.
        """
        cases, terms = self.cases, self.held_out[-1][:, None] / len(self.views)
        weights = _normalize_rows(cases.weights * (cases.discount > 0))
        prior = torch.ones(len(terms), 1)
        factors = fit_pooling_factors(terms, cases.truth, weights, prior, prior / len(cases.truth))
        log_p = (factors[..., None] * terms[:, 0]).log_softmax(1)[:, cases.truth, torch.arange(len(cases.truth))]
        information = -(-(log_p * weights).sum(1) / math.log(terms.shape[2])).clamp(*ENTROPY_SHARE_RANGE).log()
        information = information.where(weights.any(1), information.min())
        is_ignored = torch.tensor([transform.is_constant for transform in self.model.transforms])
        return _normalize_rows(information.masked_fill(is_ignored, 0))

    def compute_terms(self, observed: Tensor, uses_later_members: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the three terms of the consensus, (3, K, Q), and the views' support and distance, for one pattern."""
        cases, is_present = self.cases, observed > 0
        levels = {v: level for v, level in enumerate(observed.tolist()) if 0 < level < 1}
        views = [
            self._mask_view(v, levels[v])[1] if v in levels else view for v, view in enumerate(self.features.views)
        ]
        features = MultiViewFeatures(views).replace_discount(cases.discount * is_present[:, None])
        evidence = self.held_out * is_present[:, None, None]
        for head, masked in enumerate(self._compute_view_evidence(features) if levels else ()):
            for v in levels:
                evidence[head, v] = remove_training_gain(
                    masked[v], self.fitted[head, v], self.held_out[head, v], cases.weights
                )
        terms = torch.zeros(len(COMPLETE_FACTORS), *cases.consensus.shape)
        terms[: len(evidence)] = torch.stack([self.fuse_views(head, features.discount) for head in evidence])
        if uses_later_members and len(self.model.members) > 1:
            masked = self.model.sum_later_members(features)
            terms[2] = remove_training_gain(masked, self.fitted_later, self.held_out_later, cases.weights)
        ratio = (compute_log_distance(features.distance) - compute_log_distance(self.features.distance)).exp()
        distance = ((cases.distance + DISTANCE_OFFSET) * ratio - DISTANCE_OFFSET).relu()
        return terms, compute_view_support(evidence[0]), distance


@torch.no_grad()
def fit_patterns(
    model: Model, indices: Tensor, views: Sequence[Matrix], held_out: tuple[Tensor, Tensor] | None = None
) -> PatternTable | None:
    """`views` are the rows of the cases at `indices`. If `model` has patterns, their factors are the prior."""
    calibration, previous = model.calibration, model.patterns
    assert calibration is not None
    cases = replace(calibration, **vars(calibration.select_cases(indices)))
    cases = replace(cases, weights=rebalance_weights(calibration, indices))
    masked_cases = MaskedCases(model, cases, views, held_out)
    importance = previous.importance if previous else masked_cases.estimate_importance()
    wide_views = [v for v in model.imputers if importance[v]]
    observed = previous.observed if previous else list_patterns(importance.numpy(), wide_views)
    if observed.shape[1] == 1:
        return None
    is_present, has_view = ((observed[:, 1:] > 0) & (importance[:, None] > 0)).T.float(), (cases.discount > 0).float()
    share = is_present @ importance
    uses_later_members = share.maximum(is_present.sum(1) / (importance > 0).sum()) >= MIN_LATER_MEMBER_SHARE
    outputs = map(masked_cases.compute_terms, observed.T[1:], uses_later_members.tolist(), strict=True)
    terms, support, distance = map(torch.stack, zip(*outputs, strict=True))

    has_all = is_present @ has_view == is_present.sum(1, keepdim=True)
    has_case = has_all.where(has_all.sum(1, keepdim=True) >= MIN_MATCHING_CASE_COUNT, is_present @ has_view > 0)
    has_case &= has_case.sum(1, keepdim=True) >= MIN_HELD_OUT_COUNT
    weights = torch.zeros(has_case.shape)
    for row, mask in zip(weights, has_case, strict=True):
        row[mask] = rebalance_weights(cases, mask)
    # A priori, the members keep the share of the information that the pattern has, and single-view heads the rest.
    single_view_share = (1 - share) * terms[:, 1].flatten(1).any(1)
    mean = torch.stack([1 - single_view_share, single_view_share, share * uses_later_members], 1)
    mean = previous.factors.T[1:] if previous else mean
    precision = PRIOR_CASE_COUNT * weights.square().sum(1, keepdim=True).where(has_case.any(1, keepdim=True), 1)
    factors = fit_pooling_factors(cases.beta * terms, cases.truth, weights, mean, precision.expand_as(mean))
    consensus = (factors[..., None, None] * terms).sum(1)
    factors = torch.cat([torch.tensor([COMPLETE_FACTORS]), factors]).T.contiguous()
    centroid_distance = torch.stack(list(map(masked_cases.compute_centroid_distances, observed.T)))
    return PatternTable(
        observed, importance, factors, indices, has_case, consensus, support, distance, centroid_distance
    )


def _normalize_rows(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True).clamp(min=1e-30)
