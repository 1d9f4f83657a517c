"""The probability that a label is wrong, given class-balanced logits of a model that was not trained on the row.

With p = softmax(logits), p_k is proportional to the likelihood of the row under class k. A wrong label k belongs to a
row of another class j, in proportion to that class's size n_j, so the likelihood ratio of "wrong" to "correct" is

    LR = (Σ_{j≠k} n_j p_j / Σ_{j≠k} n_j) / p_k.

The size of class k does not enter: a row without evidence has LR = 1 in every class.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, log_softmax, logit, logsumexp

MIN_NOISE_RATE, MAX_NOISE_RATE = 0.02, 0.4  # the lower bound lets a single wrong label in clean data be flagged
# By Markov's inequality, a calibrated LR of a correct row exceeds this with probability below 5%, in every class.
MIN_LIKELIHOOD_RATIO = 20
MAX_FIT_ROWS, MIN_FIT_ROWS, MAX_FIT_LOGITS = 5000, 500, 2**18


class LabelScores(NamedTuple):
    score: np.ndarray  # (N,) probability that the label is wrong
    suggested: np.ndarray  # (N,) the most probable other class where LR > 1, else the label
    is_issue: np.ndarray  # (N,)


def sample_fit_rows(row_count: int, class_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return ascending indices of enough rows for `NoiseModel.fit`."""
    size = np.clip(MAX_FIT_LOGITS // class_count, MIN_FIT_ROWS, MAX_FIT_ROWS)
    return np.sort(rng.choice(row_count, min(row_count, size), replace=False))


@dataclass(frozen=True)
class NoiseModel:
    class_counts: np.ndarray  # (K,)
    scale: float = 1.0  # of the logits. Calibration on wrong labels makes them too small
    noise_rate: float = MIN_NOISE_RATE

    @classmethod
    def fit(
        cls, logits: np.ndarray, labels: np.ndarray, class_counts: np.ndarray, noise_rate: float | None = None
    ) -> Self:
        """Maximize the likelihood of `labels` (N,), if each was changed to a random class at `noise_rate`.

        The rate is fitted too unless it is given.
        """
        from scipy.optimize import minimize  # slow to import

        class_count, indices = len(class_counts), np.arange(len(labels))
        log_prior = np.log(np.bincount(labels, minlength=class_count) + 0.5)

        def compute_loss(parameters: np.ndarray) -> float:
            log_scale, log_prior_power, rate = parameters
            scores = np.exp(log_scale) * logits + np.exp(log_prior_power) * log_prior
            p = np.exp(log_softmax(scores, 1)[indices, labels])
            likelihood = (1 - rate) * p + rate * (1 - p) / (class_count - 1)
            return float(log_scale**2 + log_prior_power**2 - np.log(likelihood).sum()) / max(len(labels), 1)

        bounds = [(-3, 3), (-3, 3), (noise_rate or 1e-4, noise_rate or MAX_NOISE_RATE)]
        log_scale, _, rate = minimize(compute_loss, np.array([0, 0, MIN_NOISE_RATE]), bounds=bounds, tol=1e-6).x
        return cls(class_counts, float(np.exp(log_scale)), noise_rate or max(float(rate), MIN_NOISE_RATE))

    def score_labels(self, logits: np.ndarray, labels: np.ndarray, group_counts: np.ndarray) -> LabelScores:
        """`logits` is (N, K). `group_counts` (N,) are the independent training rows of each label's class."""
        logits, indices = self.scale * logits.astype(float), np.arange(len(labels))
        others = logits + np.log(self.class_counts.clip(min=1e-9))
        others[indices, labels] = -np.inf
        other_count = (self.class_counts.sum() - self.class_counts[labels]).clip(min=1)
        log_ratio = logsumexp(others, 1) - np.log(other_count) - logits[indices, labels]
        # Few training rows may miss a mode of their class, and a correct row from that mode resembles any other row.
        # Mixing in that case bounds LR by (1 + `group_counts`)³. For a class without training rows, LR = 1.
        unseen_mode_rate = (1.0 + group_counts) ** -3
        ratio = 1 / (unseen_mode_rate + (1 - unseen_mode_rate) * np.exp(-log_ratio.clip(-100, 100)))
        score = expit(logit(self.noise_rate) + np.log(ratio))
        suggested = np.where(ratio > 1 + 1e-6, others.argmax(1), labels)
        return LabelScores(score, suggested, (score > 0.5) & (ratio >= MIN_LIKELIHOOD_RATIO))
