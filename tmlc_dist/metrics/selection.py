"""The metrics that a sweep can select by, and the paired test between two candidates.

Each metric is a class-balanced mean Σ w·v. Its residuals w·(v − mean) are summed into buckets by group. Every trial
assigns a group to the same bucket, so the residuals of two candidates can be subtracted, and those of several seeds
averaged. The sum of their squares is then a variance that counts a group once, however many seeds validated on it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import stdtrit

from tmlc_dist.metrics.classification import Metrics, compute_basic_metrics, compute_mean
from tmlc_dist.metrics.intervals import TAIL_PROBABILITY, compute_row_weights
from tmlc_dist.metrics.outcomes import get_outcome_column
from tmlc_dist.uncertainty.thresholds import split_class_terciles

BUCKET_BITS = 8
MIN_PROBABILITY = 1e-7  # bounds the log loss of one row


class SelectionMetric(NamedTuple):
    title: str
    sign: int  # 1 if higher is better, −1 if lower is
    scale: int  # for display
    digits: int

    def format_value(self, value: float) -> str:
        return f"{self.scale * value:.{self.digits}f}{'%' * (self.scale == 100)}"


SELECTION_METRICS = {
    "balanced_accuracy": SelectionMetric("Balanced accuracy", 1, 100, 2),
    "macro_f1": SelectionMetric("Macro F1", 1, 100, 2),
    "log_loss": SelectionMetric("Log loss", -1, 1, 3),
}


class Comparison(NamedTuple):
    gain: float  # positive if the candidate is better than the reference
    margin: float  # half-width of the gain's 95% interval

    @property
    def is_significant(self) -> bool:
        return self.gain > self.margin


def compute_validation_metrics(table: pa.Table, groups: np.ndarray, class_counts: np.ndarray) -> Metrics:
    """Return the metrics of an outcome `table` without intervals or curves, and the selection metrics' residuals."""
    names = "true_class", "class", "confidence", "abstain", "uncertainty", "truth_probability"
    truth, choice, confidence, abstain, uncertainty, probability = (get_outcome_column(table, name) for name in names)
    metrics = compute_basic_metrics(truth, choice, confidence, split_class_terciles(class_counts))
    metrics |= {"coverage": compute_mean(~abstain), "uncertainty": compute_mean(uncertainty), "residuals": {}}
    # Fibonacci hashing spreads any arithmetic sequence of group numbers over the buckets.
    buckets = (groups.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - BUCKET_BITS)).astype(int)
    terms = {
        "balanced_accuracy": (choice == truth, truth, buckets),
        "macro_f1": (np.tile(choice == truth, 2), np.r_[truth, choice], np.tile(buckets, 2)),
        "log_loss": (-np.log(probability.astype(float).clip(MIN_PROBABILITY)), truth, buckets),
    }
    for name, (values, classes, term_buckets) in terms.items():
        weights = compute_row_weights(classes)
        metrics[name] = mean = compute_mean(values, weights)
        residuals = np.bincount(term_buckets, weights * (values - mean), 2**BUCKET_BITS)
        metrics["residuals"][name] = residuals.round(9).tolist()
    return metrics


def compare_trials(trials: Mapping[int, Metrics], reference: Mapping[int, Metrics], metric: str) -> Comparison | None:
    """Compare two candidates on the seeds that both have, or return None if there is none.

    A trial's "residuals" are those of `metric`. The standard error is the larger of two estimates: from the groups, and
    from the seeds, which also reflects the randomness of training.
    """
    pairs = [(trial, reference[seed]) for seed, trial in trials.items() if seed in reference]
    if not pairs:
        return None
    gains = SELECTION_METRICS[metric].sign * np.array([first[metric] - second[metric] for first, second in pairs])
    variance, unit_count = gains.var(ddof=1) / len(gains) if len(gains) > 1 else 0.0, len(gains)
    if all("residuals" in trial for pair in pairs for trial in pair):  # version 0.2 stored none
        residuals = np.array([[trial["residuals"] for trial in pair] for pair in pairs])  # (seeds, 2, buckets)
        unit_count = int(residuals.any((0, 1)).sum())
        squares = np.square((residuals[:, 0] - residuals[:, 1]).mean(0)).sum()
        variance = max(variance, squares * unit_count / max(unit_count - 1, 1))
    margin = -stdtrit(unit_count - 1, TAIL_PROBABILITY) * np.sqrt(variance) if unit_count > 1 else np.inf
    return Comparison(float(gains.mean()), float(margin))
