"""Missingness patterns: which views a row has, and what fraction of each wide view's features.

Each of P patterns has its own factors for the terms of the consensus, and its own held-out cases, on which its
thresholds are set. Pattern 0 is the complete row. A row takes the nearest pattern.

Shapes: V views, K classes, B rows, Q cases.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.held_out import HeldOutCases, rebalance_weights

COMPLETE_FACTORS = (1.0, 0.0, 1.0)  # of the first member, its single-view heads, and the later members
FEATURE_LEVELS = (0.1, 0.2, 0.4, 0.7, 1.0)  # a view's observed fraction is rounded down to one of these
LEVEL_TOLERANCE = 0.95
MAX_ENUMERATED_VIEWS = 5  # up to this many views, every subset is a pattern
MAX_PATTERNS_PER_SIZE, MAX_INTERMEDIATE_SIZES = 8, 4
MAX_SEPARATE_WIDE_VIEWS = 3  # among more wide views, patterns mask the features of them all together
SHARE_WEIGHT = 3.0  # in the distance between patterns, of the total information relative to the views that supply it
OPTIMISM_WEIGHT = 4.0  # added to the distance of a pattern with more information than the row, whose thresholds are lax


@dataclass(frozen=True)
class PatternTable:
    """The field names are keys of stored models."""

    observed: Tensor  # (V, P) 0 for an absent view, or else one of FEATURE_LEVELS
    importance: Tensor  # (V,) each view's share of the information; 0 for a view that the model ignores
    factors: Tensor  # (3, P) in the order of COMPLETE_FACTORS
    case_indices: Tensor  # (Q,) into the model's held-out cases
    has_case: Tensor  # (P − 1, Q) a mask of the cases that each incomplete pattern uses
    consensus: Tensor  # (P − 1, K, Q) of the cases with the pattern applied
    support: Tensor  # (P − 1, V, Q) likewise
    distance: Tensor  # (P − 1, V, Q) likewise
    centroid_distance: Tensor  # (P, 2W, Q) as in `EvidenceOutput`

    @cached_property
    def ignored_views(self) -> np.ndarray:
        return self.importance.numpy()[:, None] == 0

    def assign_patterns(self, observed: Tensor) -> Tensor:
        """Return the index (B,) of the pattern that is nearest to each column of `observed`, (V, B).

        A row without any view gets pattern 0.
        """
        differences = self._embed(observed)[:, None] - self._embed(self.observed)[..., None]
        return (differences.abs().sum(0) + OPTIMISM_WEIGHT * (-differences[-1]).relu()).argmin(0) * (
            observed.sum(0) > 0
        ).long()

    def _embed(self, observed: Tensor) -> Tensor:
        information = self.importance[:, None] * observed.sqrt()
        return torch.cat([information, SHARE_WEIGHT * (information.sum(0, keepdim=True) + 1e-3).log()])

    def select_novelty_cases(self, calibration: Calibration, pattern: int) -> tuple[HeldOutCases, Tensor | None]:
        """Return the cases of `pattern` whose centroid distances are known, and those distances if there are any."""
        if not self.centroid_distance.shape[1]:
            return self.select_cases(calibration, pattern), None
        if pattern and (mask := self.has_case[pattern - 1]).any():
            return self.select_cases(calibration, pattern), self.centroid_distance[pattern][:, mask]
        weights = rebalance_weights(calibration, self.case_indices)
        return replace(calibration.select_cases(self.case_indices), weights=weights), self.centroid_distance[0]

    def select_cases(self, calibration: Calibration, pattern: int) -> Calibration:
        """Return the cases of `pattern`. Its factors include its temperature, so β is that of `calibration`."""
        if not pattern or not (mask := self.has_case[pattern - 1]).any():
            return calibration
        indices = self.case_indices[mask]
        cases = calibration.select_cases(indices)
        changes = {
            "consensus": self.consensus[pattern - 1][:, mask],
            "support": self.support[pattern - 1][:, mask],
            "distance": self.distance[pattern - 1][:, mask],
            "discount": cases.discount * (self.observed[:, pattern, None] > 0),
            "weights": rebalance_weights(calibration, indices),
        }
        return replace(calibration, **vars(cases) | changes)


def round_fractions(fractions: Tensor) -> Tensor:
    """Round the observed `fractions` of a view down to FEATURE_LEVELS, or up to the lowest."""
    levels = torch.tensor(FEATURE_LEVELS)
    return levels[(fractions[:, None] >= LEVEL_TOLERANCE * levels[1:]).long().sum(1)]


def list_patterns(importance: np.ndarray, wide_views: list[int]) -> Tensor:
    """Return `PatternTable.observed`. With many views, it has a sample of their subsets that spans all sizes."""
    views = [v for v in np.argsort(importance, kind="stable").tolist() if importance[v]]
    if len(views) <= MAX_ENUMERATED_VIEWS:
        subsets = [list(subset) for size in range(1, len(views)) for subset in combinations(views, size)]
    else:
        probed = np.array(views)[np.unique(np.linspace(0, len(views) - 1, MAX_PATTERNS_PER_SIZE).round().astype(int))]
        subsets = [[v] for v in probed] + [[other for other in views if other != v] for v in probed]
        for size in np.unique(np.geomspace(2, len(views) - 2, MAX_INTERMEDIATE_SIZES).round().astype(int)):
            subsets += [views[:size], views[-size:]]  # the weakest and the strongest
    indices = np.arange(len(importance))
    patterns = [np.ones(len(indices)), *(np.isin(indices, subset) for subset in subsets)]
    masked_views = [wide_views] * bool(wide_views) + [[v] for v in wide_views] * (
        1 < len(wide_views) <= MAX_SEPARATE_WIDE_VIEWS
    )
    patterns += [
        np.where(np.isin(indices, masked), level, 1) for masked in masked_views for level in FEATURE_LEVELS[:-1]
    ]
    return torch.tensor(np.stack(patterns, 1), dtype=torch.float32)
