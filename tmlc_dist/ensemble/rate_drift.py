"""Drift in rates: of absent views, of missing or unseen values in each column, and of the predicted classes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, bdtrc

from tmlc_dist import opinions
from tmlc_dist.data import Schema, View
from tmlc_dist.data.encoders.category import INFREQUENT_LEVEL, CategoryEncoder
from tmlc_dist.data.matrices import Matrix, as_dense, find_present_rows, is_sparse
from tmlc_dist.ensemble.model import Model
from tmlc_dist.features.statistics import DatasetStatistics
from tmlc_dist.uncertainty.drift import SIGNIFICANCE_LEVEL
from tmlc_dist.uncertainty.policy import Policy

# A rate has drifted if it lies significantly outside a tolerance, which is widened by the reference's sampling error.
MISSING_RATE_TOLERANCE, CLASS_RATE_TOLERANCE, CLASS_ODDS_TOLERANCE, STANDARD_ERROR_COUNT = 0.1, 0.02, 2, 2.5
MIN_MISSING_RATE_ROWS, MIN_CLASS_RATE_ROWS = 20, 100  # fewer rows often come from one group, or one client
MAX_LISTED_RATES = 5
_NO_CHOICES = np.zeros(0, int)


class _MonitoredColumns(NamedTuple):
    """The input columns of one view."""

    names: list[str]
    first_features: np.ndarray  # each column's first feature, which is NaN for a missing value
    infrequent_features: dict[int, int]  # by column index, the feature that is 1 for an unseen category

    @staticmethod
    def from_view(view: View) -> _MonitoredColumns:
        if not view.encoders:
            width = 0 if view.sparse else view.width
            return _MonitoredColumns(list(view.columns or map(str, range(width)))[:width], np.arange(width), {})
        starts = np.cumsum([0, *(encoder.width for encoder in view.encoders)])[:-1]
        infrequent_features = {
            index: starts[index] + encoder.levels.index(INFREQUENT_LEVEL)
            for index, encoder in enumerate(view.encoders)
            if isinstance(encoder, CategoryEncoder) and INFREQUENT_LEVEL in encoder.levels
        }
        return _MonitoredColumns([encoder.column for encoder in view.encoders], starts, infrequent_features)

    def count_missing(self, x: Matrix) -> np.ndarray:
        """Return the rows that lack the view, then for each column the other rows with a missing or unseen value."""
        counts = np.zeros(1 + len(self.names), np.int64)
        if np.isnan(x.data if is_sparse(x) else x).any():
            x = x[is_present := find_present_rows(x)]
            counts[0] = (~is_present).sum()
            counts[1:] = np.isnan(as_dense(x[:, self.first_features])).sum(0)
        if features := self.infrequent_features:
            counts[1:][list(features)] += (as_dense(x[:, list(features.values())]) == 1).sum(0)
        return counts


def count_training_missing(schema: Schema, statistics: DatasetStatistics) -> np.ndarray:
    """Return `Model.missing_counts`: the row count, followed by `count_missing` of each view."""
    parts = [np.array([len(statistics.has_view)])]
    for view, moments, has_view in zip(schema, statistics.moments, statistics.has_view.T, strict=True):
        columns = _MonitoredColumns.from_view(view)
        counts = has_view.sum() - moments.count[columns.first_features]
        for index, feature in columns.infrequent_features.items():
            counts[index] += moments.nonzero[feature]
        parts.append(np.r_[(~has_view).sum(), counts])
    return np.concatenate(parts).astype(np.int64)


class RateDriftDetector:
    """Compares counts, which add up over batches, with the model's reference.

    Models of formats 1 and 2 have none for missing values, and models without held-out cases have none for classes.
    """

    def __init__(self, model: Model, policy: Policy) -> None:
        self._model, self._policy = model, policy
        self._columns = [_MonitoredColumns.from_view(view) for view in model.schema]

    def create_counts(self) -> np.ndarray:
        """Return the counts of no rows."""
        return np.zeros(1 + sum(1 + len(c.names) for c in self._columns) + len(self._model.classes), np.int64)

    def count_batch(self, views: Sequence[Matrix], choice: np.ndarray = _NO_CHOICES) -> np.ndarray:
        """Return the counts in the layout of `Model.missing_counts`, followed by the rows predicted as each class."""
        missing_counts = (columns.count_missing(x) for columns, x in zip(self._columns, views, strict=True))
        class_counts = np.bincount(choice, minlength=len(self._model.classes))
        return np.concatenate([[views[0].shape[0]], *missing_counts, class_counts])

    def format_warnings(self, counts: np.ndarray, absent_views: Collection[str] = ()) -> list[str]:
        """`absent_views` are known to be absent, and are not reported."""
        class_counts = counts[-len(self._model.classes) :]
        return [*self.format_missing_warnings(counts, absent_views), *self._format_class_warnings(class_counts)]

    def format_missing_warnings(
        self, counts: np.ndarray, absent_views: Collection[str] = (), include_rates: bool = True
    ) -> list[str]:
        """Without `include_rates`, the message is identical for every batch with the same changed columns."""
        if (reference := self._model.missing_counts) is None:
            return []
        widths = np.array([1 + len(columns.names) for columns in self._columns])
        view_starts, view_indices = widths.cumsum() - widths, np.arange(len(widths)).repeat(widths)

        def split_counts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the numerator and the denominator of each rate."""
            missing = values[1 : len(reference)]
            totals = values[0] - missing[view_starts][view_indices]
            totals[view_starts] = values[0]
            return missing, totals

        (missing, totals), (training_missing, training_totals) = split_counts(counts), split_counts(reference)
        expected = training_missing / training_totals.clip(min=1)
        standard_error = np.sqrt(expected * (1 - expected) / training_totals.clip(min=1))
        tolerance = MISSING_RATE_TOLERANCE + STANDARD_ERROR_COUNT * standard_error
        low = expected - tolerance
        low[view_starts] = 0  # fewer absent views do no harm
        has_drifted = _is_outside(missing, totals, low, expected + tolerance) & (totals >= MIN_MISSING_RATE_ROWS)
        rates, phrases = missing / totals.clip(min=1), {}
        for index in sorted(np.flatnonzero(has_drifted), key=lambda i: -abs(rates[i] - expected[i])):
            v = view_indices[index]
            view, names, offset = self._model.schema[v], self._columns[v].names, index - view_starts[v]
            if offset or view.name not in absent_views:
                subject = (
                    f"column {names[max(offset - 1, 0)]!r}" if offset or len(view.columns) == 1 else "every column"
                )
                subject += f" of view {view.name!r}" if len(widths) > 1 else ""
                phrases[subject] = f"{subject} in {rates[index]:.0%} of rows ({expected[index]:.0%} in training)"
        if not phrases:
            return []
        details = _join_phrases(list(phrases.values()) if include_rates else sorted(phrases))
        return [
            f"The share of missing or unseen values has changed: {details}. "
            "Check how these columns are filled, or train again on rows like these."
        ]

    def _format_class_warnings(self, counts: np.ndarray) -> list[str]:
        """Two class distributions are ordinary: that of the training rows, and the one that the policy assumes."""
        model, prior, row_count = self._model, self._policy.prior, counts.sum()
        if model.calibration is None or not len(model.calibration.truth) or row_count < MIN_CLASS_RATE_ROWS:
            return []
        assumed = np.ones(len(counts)) if prior is None else prior.double().numpy()
        phrases: list[str] = []
        for frequencies in (assumed, model.class_counts):
            expected, standard_error = self._estimate_class_rates(frequencies / frequencies.sum())
            margin = STANDARD_ERROR_COUNT * standard_error
            low, high = (
                factor * expected / (1 + (factor - 1) * expected)
                for factor in (1 / CLASS_ODDS_TOLERANCE, CLASS_ODDS_TOLERANCE)
            )
            low = np.minimum(low, expected - margin) - CLASS_RATE_TOLERANCE
            high = np.maximum(high, expected + margin) + CLASS_RATE_TOLERANCE
            if not (has_drifted := _is_outside(counts, row_count, low, high)).any():
                return []
            rates, labels = counts / row_count, model.classes.tolist()
            phrases = [
                f"{labels[k]!r} in {rates[k]:.0%} of rows ({expected[k]:.0%} expected)"
                for k in sorted(np.flatnonzero(has_drifted), key=lambda k: -abs(rates[k] - expected[k]))
            ]
        return [
            f"The mix of predicted classes has changed since training: {_join_phrases(phrases)}. Check the input or, "
            "if the classes' frequencies have changed, give the new ones with --class-frequencies."
        ]

    def _estimate_class_rates(self, frequencies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how often each class is predicted at the true `frequencies`, and the standard error of that rate."""
        cases = self._model.calibration
        assert cases is not None
        choice = opinions.probability(cases.compute_evidence(cases.consensus), self._policy.prior).argmax(0).numpy()
        truth, class_count = cases.truth.numpy(), len(frequencies)
        case_counts = np.bincount(truth, minlength=class_count)
        weights = frequencies[truth] / case_counts[truth]
        unmeasured = frequencies * (case_counts == 0)  # a class without cases is assumed to be predicted correctly
        # The variance of a sum of weighted indicators is Σ w² c (1 − c), where c is the case's cell of the
        # row-normalized confusion matrix.
        _, cell_indices, cell_counts = np.unique(truth * class_count + choice, return_inverse=True, return_counts=True)
        variances = weights**2 * (1 - cell_counts[cell_indices] / (case_counts[truth] + 1))
        standard_error = np.sqrt(np.bincount(choice, variances, class_count) + unmeasured**2)
        return (np.bincount(choice, weights, class_count) + unmeasured).clip(0, 1), standard_error


def _is_outside(counts: np.ndarray, totals: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Binomial tests of `counts` / `totals` against [`low`, `high`], with a Bonferroni correction."""
    is_below = bdtr(counts, totals, low.clip(0, 1)) < SIGNIFICANCE_LEVEL / len(counts)
    return np.asarray(is_below | (bdtrc(counts - 1, totals, high.clip(0, 1)) < SIGNIFICANCE_LEVEL / len(counts)))


def _join_phrases(phrases: list[str]) -> str:
    omitted_count = len(phrases) - MAX_LISTED_RATES
    return ", ".join(phrases[:MAX_LISTED_RATES]) + (f", and {omitted_count:,} more" if omitted_count > 0 else "")
