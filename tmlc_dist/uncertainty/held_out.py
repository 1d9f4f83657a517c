"""A model's outputs for training rows that it was not fitted to. Calibration and every threshold use these cases."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

MAX_CASE_RATIO = 5  # of the earlier cases of a class to the new ones that may replace them


@dataclass(frozen=True)
class HeldOutCases:
    """Q cases, along the last axis of every field. The field names are keys of stored models."""

    consensus: Tensor  # (K, Q)
    discount: Tensor  # (V, Q) as in `ViewFeatures`
    distance: Tensor  # (V, Q) likewise; NaN if unknown
    support: Tensor  # (V, Q) from `compute_view_support`
    truth: Tensor  # (Q,)
    weights: Tensor  # (Q,) summing to 1, with all classes weighted equally
    rows: Tensor  # (Q,) each case's row index in the input
    groups: Tensor  # (Q,) equal for cases that share a row or a group
    one_shot: Tensor  # (Q,) a mask of the cases whose class was reduced to one group, as a proxy for such classes

    @staticmethod
    def create_empty(class_count: int, view_count: int) -> HeldOutCases:
        indices = torch.zeros(0, dtype=torch.long)
        scores = (
            torch.zeros(class_count, 0),
            torch.zeros(view_count, 0),
            torch.zeros(view_count, 0),
            torch.zeros(view_count, 0),
        )
        return HeldOutCases(*scores, indices, torch.zeros(0), indices, indices, indices.bool())

    def select_cases(self, mask: Tensor) -> HeldOutCases:
        return HeldOutCases(*(getattr(self, item.name)[..., mask] for item in fields(HeldOutCases)))

    def replace_classes(self, other: HeldOutCases) -> HeldOutCases:
        """The cases of `other`, followed by the one-shot cases and the classes of which `other` has far fewer cases."""
        class_count, is_regular = len(self.consensus), ~self.one_shot
        counts, new_counts = (truth.bincount(minlength=class_count) for truth in (self.truth[is_regular], other.truth))
        kept = self.select_cases(self.one_shot | (MAX_CASE_RATIO * new_counts < counts)[self.truth])
        joined = HeldOutCases(
            *(torch.cat([getattr(other, item.name), getattr(kept, item.name)], -1) for item in fields(kept))
        )
        joined.weights[~joined.one_shot] = compute_balanced_weights(joined.truth[~joined.one_shot], class_count)
        return joined


def compute_view_support(evidence: Tensor) -> Tensor:
    """From the views' evidence (V, K, B): each view's evidence for the class with the largest total, (V, B)."""
    top_class = evidence.sum(0).max(0).indices
    return evidence.gather(1, top_class.expand(len(evidence), 1, -1))[:, 0]


def compute_balanced_weights(truth: Tensor, class_count: int) -> Tensor:
    return 1 / truth.bincount()[truth] / class_count


def rebalance_weights(cases: HeldOutCases, selection: Tensor) -> Tensor:
    """Return weights for a mask or indices of `cases`, which sum to 1 and keep the ratios between the classes."""
    strata = 2 * cases.truth + cases.one_shot
    totals, selected_totals = strata.bincount(cases.weights), strata[selection].bincount(cases.weights[selection])
    weights = cases.weights[selection] * totals[strata[selection]] / selected_totals[strata[selection]]
    return (weights / weights.sum()).float()
