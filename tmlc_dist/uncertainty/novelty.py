"""Novelty scores of rows, relative to the held-out cases as a sample of in-distribution rows.

A row of an unseen class has little evidence for any class, or is distant from the training rows in some view; which
signal detects it depends on the data. Each signal is converted to a surprisal, approximately minus the logarithm of its
p-value, and the surprisals are summed as in Fisher's method.

Shapes: V views, K classes, B rows, Q held-out cases.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from tmlc_dist.uncertainty.held_out import HeldOutCases
from tmlc_dist.uncertainty.survival import SurvivalFunction, compute_unit_weight

DISTANCE_WEIGHT = 0.5  # weight of the views' mean distance surprisal; the evidence surprisal has weight 1
CENTROID_WEIGHT = 2.0  # likewise, of the mean surprisal of the wide views' centroid distances
EVIDENCE_SIGNAL_COUNT = 2
SUPPORT_OFFSET_SHARE = 0.5  # of a class's mean excess support. All of it raises the false alarms of rare classes
SOFTPLUS_GAIN = 1.7  # scales the logistic distribution to approximate the standard normal
DISTANCE_OFFSET, MAX_DISTANCE = 0.01, 1e12  # keep the log distance finite
MIN_SIGNAL_STD = 0.1
CLASS_OFFSET_PRIOR_COUNT = 5  # the offset of a class with this many cases is shrunk by half
LOW_DISCOUNT = 0.25  # a view at or below this discount is distant or mostly imputed, regardless of its surprisal
MIN_HELD_OUT_COUNT = 3  # cases with a known distance that a view needs for its distances to be scored
STANDARD_ERROR_MARGIN = 0.75  # standard errors added to the held-out signals, for sampling error
ONE_SHOT_MARGIN = 0.25  # standard deviations by which signals of one-row classes exceed those of one-shot cases


class Surprisals(NamedTuple):
    rows: Tensor  # (B,)
    views: Tensor  # (V, B)


def compute_log_distance(distance: Tensor) -> Tensor:
    return (distance.nan_to_num(MAX_DISTANCE).clamp(0.0, MAX_DISTANCE) + DISTANCE_OFFSET).log()


@dataclass(frozen=True)
class NoveltyScorer:
    """Computes surprisals with tensor operations only, so that ONNX can trace it.

    There are S signals: the evidence deficit against all rows and against the predicted class, each view's log
    distance, and the log centroid distances of the wide views.
    """

    mean: Tensor  # (V,) of each view's support
    covariance: Tensor  # (V, V) of the views' supports
    support_offsets: Tensor  # (V, K) mean excess support of the rows that are predicted as each class
    class_offsets: Tensor  # (V, K) mean excess log distance of each class's rows
    median: Tensor  # (S, 1) of the signals
    gain: Tensor  # (S, 1) SOFTPLUS_GAIN / standard deviation of each signal
    view_weights: Tensor  # (V,)
    centroid_weight: float

    @property
    def view_signals(self) -> slice:
        return slice(EVIDENCE_SIGNAL_COUNT, EVIDENCE_SIGNAL_COUNT + len(self.mean))

    def compute_signals(
        self, support: Tensor, distance: Tensor, present: Tensor, choice: Tensor, centroid_distance: Tensor | None
    ) -> Tensor:
        """Return the signals, (S, B). The support is standardized over the views where `present` is 1."""
        std = (present * (self.covariance @ present)).sum(0).clamp(min=1e-12).sqrt()
        deficit = (self.mean @ present - support.sum(0)) / std
        class_deficit = deficit + (self.support_offsets.index_select(1, choice) * present).sum(0) / std
        signals = [
            deficit[None],
            class_deficit[None],
            compute_log_distance(distance) - self.class_offsets.index_select(1, choice),
        ]
        return torch.cat(signals if centroid_distance is None else [*signals, centroid_distance.clamp(min=1e-20).log()])

    def compute_surprisals(self, signals: Tensor, present: Tensor) -> Surprisals:
        per_signal = softplus((signals - self.median) * self.gain)
        views, centroids = per_signal[self.view_signals], per_signal[self.view_signals.stop :]
        distance_term = self.view_weights @ (views * present) / present.sum(0).clamp(min=1)
        rows = per_signal[:EVIDENCE_SIGNAL_COUNT].mean(0) + distance_term
        return Surprisals(rows + self.centroid_weight * centroids.mean(0) if centroids.shape[0] else rows, views)


@dataclass(frozen=True)
class ReferenceDistribution:
    """The distribution of surprisals and discounts over the held-out cases."""

    scorer: NoveltyScorer
    balanced: SurvivalFunction  # of the row surprisal, with equal class weights
    at_training_frequencies: SurvivalFunction  # of the row surprisal, with classes weighted by their training rows
    views: list[SurvivalFunction | None]  # of each view's surprisal; None below MIN_HELD_OUT_COUNT
    negative_discount: SurvivalFunction  # of minus the mean discount of a row's present views
    min_view_discounts: np.ndarray  # (V, 1) discount at or below which a view's familiarity is 0

    @staticmethod
    def from_held_out(
        cases: HeldOutCases,
        centroid_distance: Tensor | None,
        class_counts: np.ndarray,
        compares_class_support: bool,
        complete: ReferenceDistribution | None = None,
    ) -> ReferenceDistribution:
        """A NaN in `cases.distance` is an unknown distance.

        The cases of a missingness pattern take the signals of `complete` rows, and set their own scales and thresholds.
        """
        weights, groups, present = cases.weights.double().numpy(), cases.groups.numpy(), (cases.discount > 0).float()
        is_scored = (present * ~cases.distance.isnan()).sum(1) >= MIN_HELD_OUT_COUNT
        scorer = complete.scorer if complete else _fit_scorer(cases, present, is_scored, compares_class_support)
        choice = cases.consensus.argmax(0)
        signals = scorer.compute_signals(cases.support, cases.distance, present, choice, centroid_distance)
        masks = [torch.ones(EVIDENCE_SIGNAL_COUNT, len(choice)), present]
        has_signal = torch.cat(masks if centroid_distance is None else [*masks, centroid_distance > 0])
        median, gain = _fit_signal_scales(signals, cases.weights * has_signal)
        # A row may have a view that the cases of its pattern lack, such as a broken one.
        is_known = has_signal.sum(1, keepdim=True) >= (MIN_HELD_OUT_COUNT if complete else 0)
        scorer = replace(scorer, median=median.where(is_known, scorer.median), gain=gain.where(is_known, scorer.gain))

        one_shot_mass = float(cases.weights @ cases.one_shot.float())
        margin = STANDARD_ERROR_MARGIN * compute_unit_weight(weights, groups) ** 0.5 + ONE_SHOT_MARGIN * one_shot_mass
        signals = signals + margin * SOFTPLUS_GAIN / scorer.gain
        row_surprisals, view_surprisals = (values.numpy() for values in scorer.compute_surprisals(signals, present))
        class_sizes = np.where(cases.one_shot, class_counts.min(), class_counts[cases.truth.numpy()]).clip(min=1)
        mean_discount = (cases.discount.sum(0) / present.sum(0).clamp(min=1)).numpy()
        discount_quantiles = cases.discount.where(present > 0, 1).quantile(0.01, 1, keepdim=True).numpy()
        reference = ReferenceDistribution(
            scorer,
            balanced=SurvivalFunction.from_scores(row_surprisals, weights, groups, 1),
            at_training_frequencies=SurvivalFunction.from_scores(row_surprisals, weights * class_sizes, groups, 1),
            views=[
                SurvivalFunction.from_scores(surprisals[mask], weights[mask], groups[mask], 1) if scored else None
                for surprisals, mask, scored in zip(view_surprisals, present.bool().numpy(), is_scored, strict=True)
            ],
            negative_discount=SurvivalFunction.from_scores(-mean_discount, weights, groups, 0.05),
            min_view_discounts=(0.9 * discount_quantiles).clip(max=LOW_DISCOUNT),
        )
        if complete is None:
            return reference
        views = [own or other for own, other in zip(reference.views, complete.views, strict=True)]
        return replace(reference, views=views, min_view_discounts=complete.min_view_discounts)

    def compute_max_surprisal(self, rate: float) -> float:
        """Return the threshold that meets the false-alarm `rate` under both class weightings."""
        return max(self.balanced.compute_threshold(rate), self.at_training_frequencies.compute_threshold(rate))

    def compute_familiarity(self, surprisals: np.ndarray) -> np.ndarray:
        """Return the lowest false-alarm rate at which each row would abstain."""
        balanced = self.balanced.compute_probability(surprisals)
        return np.maximum(balanced, self.at_training_frequencies.compute_probability(surprisals))

    @property
    def log_distance_stds(self) -> np.ndarray:
        """(V,) standard deviation of each view's log distance; 0 if it is unknown or at MIN_SIGNAL_STD."""
        stds = SOFTPLUS_GAIN / self.scorer.gain[self.scorer.view_signals, 0].numpy()
        return np.where(stds > 1.01 * MIN_SIGNAL_STD, stds, 0)

    def compute_view_familiarity(
        self, surprisals: np.ndarray, discount: np.ndarray, in_input: np.ndarray
    ) -> np.ndarray:
        """Return (V, B). A view can be `in_input` and have a discount of 0, if all its cells are outliers."""
        familiarity = np.ones(discount.shape, np.float32)
        for view_index, survival in enumerate(self.views):
            if survival:
                familiarity[view_index] = survival.compute_probability(surprisals[view_index])
        familiarity[discount <= self.min_view_discounts] = 0
        is_scored = np.array([survival is not None for survival in self.views])[:, None]  # False for an ignored view
        return np.where((discount > 0) | (in_input & is_scored), familiarity, np.nan)


def _fit_scorer(cases: HeldOutCases, present: Tensor, is_scored: Tensor, compares_class_support: bool) -> NoveltyScorer:
    weights = cases.weights * present  # (V, Q)
    totals = weights.sum(1, keepdim=True).clamp(min=1e-12)
    mean = (weights * cases.support).sum(1, keepdim=True) / totals
    scaled = (cases.support - mean) * (weights / totals).sqrt()

    # Offsets are non-negative: a dispersed class gets a looser threshold, but a compact class no stricter one.
    log_distance, is_real = compute_log_distance(cases.distance), present * ~cases.one_shot
    excess = is_real * (log_distance - (weights * log_distance).sum(1, keepdim=True) / totals)
    shape = len(present), len(cases.consensus)
    sums, counts = (torch.zeros(shape).index_add_(1, cases.truth, values) for values in (excess, is_real))
    class_offsets = (sums / (counts + CLASS_OFFSET_PRIOR_COUNT)).relu()

    # One-shot cases carry little information about the distances of one-row classes.
    view_weights = is_scored * DISTANCE_WEIGHT * (1 - cases.weights[cases.one_shot].sum())
    choice, is_real = cases.consensus.argmax(0), is_real * compares_class_support
    sums, counts = (torch.zeros(shape).index_add_(1, choice, x) for x in (is_real * (cases.support - mean), is_real))
    offsets, one = (SUPPORT_OFFSET_SHARE * sums / (counts + CLASS_OFFSET_PRIOR_COUNT), class_offsets), torch.ones(1, 1)
    centroid_weight = CENTROID_WEIGHT * (1 - float(cases.weights[cases.one_shot].sum()))
    return NoveltyScorer(mean[:, 0], scaled @ scaled.T, *offsets, 0 * one, one, view_weights, centroid_weight)


def _fit_signal_scales(signals: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted median and the gain of each signal, both (S, 1)."""
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-12)
    sorted_signals, order = signals.sort(1)
    median = sorted_signals.gather(1, (weights.gather(1, order).cumsum(1) >= 0.5).int().argmax(1, keepdim=True))
    upper_std = (2 * weights * (signals - median).relu().square()).sum(1, keepdim=True).sqrt()
    return median, SOFTPLUS_GAIN / upper_std.clamp(min=MIN_SIGNAL_STD)
