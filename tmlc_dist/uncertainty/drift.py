"""Detection of distribution shift in a batch of rows, or in one of its views."""

import numpy as np
from scipy.special import bdtrc

from tmlc_dist.data import Schema
from tmlc_dist.uncertainty.novelty import DISTANCE_OFFSET, MAX_DISTANCE
from tmlc_dist.uncertainty.policy import Policy

DRIFT_FIELDS = ("familiarity", "view_familiarity", "view_distance")  # the arguments of `add_batch`
UNFAMILIAR_THRESHOLD = 0.02  # familiarity at or below which a row is counted, for any false-alarm rate
# The null hypothesis allows ten times the nominal rate, since a single hard class can exceed it several times.
MAX_UNFAMILIAR_RATE, SIGNIFICANCE_LEVEL = 0.2, 1e-3
COLLAPSED_STD_RATIO = 0.1  # of the reference standard deviation of a view's log distance
MIN_COLLAPSED_ROWS = 10
MIN_DRIFT_ROWS = 5  # a smaller batch cannot reach SIGNIFICANCE_LEVEL


class DriftDetector:
    """Accumulates sufficient statistics over batches."""

    def __init__(self, schema: Schema, policy: Policy) -> None:
        self.view_names, self.reference = [view.name for view in schema], policy.reference
        self.row_counts, self.unfamiliar_counts = np.zeros((2, len(schema) + 1), np.int64)  # rows, then views
        self.moments = np.zeros((3, len(schema)))  # count, sum and sum of squares of each view's log distance

    def add_batch(self, familiarity: np.ndarray, view_familiarity: np.ndarray, view_distance: np.ndarray) -> None:
        values = np.column_stack([familiarity, view_familiarity])
        self.row_counts += (~np.isnan(values)).sum(0)
        self.unfamiliar_counts += (values <= UNFAMILIAR_THRESHOLD).sum(0)
        log_distance = np.log(view_distance.astype(float).clip(0, MAX_DISTANCE) + DISTANCE_OFFSET)
        self.moments += [(~np.isnan(log_distance)).sum(0), np.nansum(log_distance, 0), np.nansum(log_distance**2, 0)]

    def _find_collapsed_views(self) -> np.ndarray:
        """Return a mask of the views whose distance from the training rows is nearly constant.

        Features on a much too small scale collapse to one point, which can itself have a typical distance.
        """
        if self.reference is None:
            return np.zeros(len(self.view_names), bool)
        count = self.moments[0]
        mean, mean_square = self.moments[1:] / count.clip(min=1)
        is_constant = mean_square - mean**2 < (COLLAPSED_STD_RATIO * self.reference.log_distance_stds) ** 2
        is_training_data = mean < np.log(1.1 * DISTANCE_OFFSET)
        return (count >= MIN_COLLAPSED_ROWS) & is_constant & ~is_training_data & (self.reference.log_distance_stds > 0)

    def format_warnings(self, include_counts: bool = True) -> list[str]:
        """Without `include_counts`, the messages are identical for every batch."""
        has_drifted = (self.unfamiliar_counts > 0) & (
            bdtrc(self.unfamiliar_counts - 1, self.row_counts, MAX_UNFAMILIAR_RATE) < SIGNIFICANCE_LEVEL
        )
        expected = f"where about {UNFAMILIAR_THRESHOLD:.0%} are expected"
        rate_texts = [
            f"{count:,} of {row_count:,} rows ({count / max(row_count, 1):.0%}), {expected}"
            if include_counts
            else f"over {MAX_UNFAMILIAR_RATE:.0%} of these rows, {expected}"
            for count, row_count in zip(self.unfamiliar_counts, self.row_counts, strict=True)
        ]
        messages, remedy = [], "Check its units, its scale and the order of its features."
        for index, (name, collapsed) in enumerate(zip(self.view_names, self._find_collapsed_views(), strict=True), 1):
            if has_drifted[index]:
                messages.append(f"View {name!r} is unfamiliar in {rate_texts[index]}. {remedy}")
            elif collapsed:
                messages.append(f"View {name!r} hardly varies over these rows, unlike over the training rows. {remedy}")
        if has_drifted[0]:
            messages.append(
                f"The novelty score is high in {rate_texts[0]}. They may be of new classes or from another "
                "source, and the stated rates do not hold for them."
            )
        return messages
