"""The survival function of a score over the held-out cases, and its inverse."""

from dataclasses import dataclass

import numpy as np

EXTRAPOLATION_SCALES = 50  # multiples of `scale` above the largest score at which extrapolation ends


@dataclass(frozen=True)
class SurvivalFunction:
    """As in conformal prediction, a new row exceeds the i-th largest of n scores with probability i / (n + 1).

    Weights replace counts, and the probability is interpolated log-linearly between scores. Above the largest score
    it is extrapolated as an exponential tail.
    """

    scores: np.ndarray  # ascending
    log_probabilities: np.ndarray  # descending

    @staticmethod
    def from_scores(scores: np.ndarray, weights: np.ndarray, groups: np.ndarray, scale: float) -> SurvivalFunction:
        """Above the largest score, the probability falls by a factor of e per `scale`."""
        values, inverse = np.unique(scores, return_inverse=True)
        tail_mass = np.bincount(inverse, weights / weights.sum())[::-1].cumsum()[::-1]
        log_survival = np.log(tail_mass.clip(min=1e-300) / (1 + compute_unit_weight(weights, groups)))
        return SurvivalFunction(
            np.r_[values, values[-1] + EXTRAPOLATION_SCALES * scale],
            np.r_[log_survival, log_survival[-1] - EXTRAPOLATION_SCALES],
        )

    def compute_probability(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(np.interp(scores, self.scores, self.log_probabilities, left=0))

    def compute_threshold(self, rate: float) -> float:
        return float(np.interp(-np.log(rate), -self.log_probabilities, self.scores))


def compute_unit_weight(weights: np.ndarray, groups: np.ndarray) -> float:
    """Return 1 / effective sample size, which is 1 / n for n independent cases of equal weight.

    Cases in a group are partly dependent, so this is the geometric mean of the per-case and per-group values.
    """
    group_weights = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
    return float(np.linalg.norm(weights) * np.linalg.norm(group_weights) / weights.sum() ** 2)
