"""`expected_precision`: the probability that a prediction is correct at given class frequencies.

Bayes' rule gives a first estimate. For predicted class c, Dirichlet parameters α and class frequencies π,

    z = log(α_c π_c / Σ_{k≠c} α_k π_k).

A small bias towards a rare class hardly affects the class-balanced calibration, but multiplies that class's false
positives. So z is recalibrated by logistic regression on the held-out cases, weighted by π:

    logit P(correct) = z + slope · (z − prior_log_odds_c) + intercept_c.

Gaussian priors shrink `slope` and the intercepts to 0, so that Bayes' rule remains where there are few cases.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.survival import compute_unit_weight

SLOPE_PENALTY, INTERCEPT_PENALTY = 4.0, 1.0  # inverse variances of the Gaussian priors
MAX_LOG_ODDS = 16.0  # about the resolution of a float32 probability
MAX_NEWTON_STEPS, NEWTON_TOLERANCE = 100, 1e-6


@dataclass(frozen=True)
class PrecisionEstimator:
    frequencies: np.ndarray  # (K,) summing to 1
    intercepts: np.ndarray  # (K,) by predicted class
    slope: float = 0.0

    @staticmethod
    def fit(calibration: Calibration | None, frequencies: np.ndarray, prior: np.ndarray | None) -> PrecisionEstimator:
        """`prior` is the one that the predictions use, or None for a uniform prior."""
        estimator = PrecisionEstimator(frequencies, np.zeros(len(frequencies)))
        if calibration is None:
            return estimator
        is_real = ~calibration.one_shot
        alpha = calibration.compute_evidence(calibration.consensus[:, is_real]).numpy() + 1
        truth, groups = calibration.truth[is_real].numpy(), calibration.groups[is_real].numpy()
        weights = calibration.weights[is_real].numpy() * frequencies[truth]
        choice = (alpha if prior is None else alpha * prior[:, None]).argmax(0)
        # A class without held-out cases cannot be predicted correctly in them, so it is excluded from the fit.
        has_cases = np.isin(np.arange(len(frequencies)), truth)
        weights = weights * has_cases[choice]
        if not weights.any():
            return estimator
        offset, evidence_term = estimator._compute_log_odds(alpha * has_cases[:, None], choice)
        weights = weights / weights.sum() / compute_unit_weight(weights, groups)  # sums to the effective sample size
        slope, intercepts = _fit_logistic(offset, evidence_term, choice, choice == truth, weights, len(frequencies))
        return replace(estimator, slope=slope, intercepts=intercepts)

    def predict(self, evidence: np.ndarray, choice: np.ndarray) -> np.ndarray:
        """Return the expected precision (B,) for calibrated `evidence` (K, B) and predicted classes `choice` (B,)."""
        offset, evidence_term = self._compute_log_odds(evidence + 1, choice)
        return np.asarray(expit(offset + self.slope * evidence_term + self.intercepts[choice]), np.float32)

    def _compute_log_odds(self, alpha: np.ndarray, choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return z and z − prior_log_odds, both (B,). Overwrites `alpha`."""
        index, frequency = (choice, np.arange(len(choice))), self.frequencies[choice]
        chosen_mass = alpha[index] * frequency
        alpha[index] = 0
        log_odds = _compute_log_ratio(chosen_mass, np.einsum("k,kb->b", self.frequencies, alpha))
        return log_odds, log_odds - _compute_log_ratio(frequency * (len(alpha) - 1), 1 - frequency)


def _compute_log_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    log_ratio = np.log(numerator.clip(min=1e-300)) - np.log(denominator.clip(min=1e-300))
    return np.asarray(log_ratio.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))


def _fit_logistic(
    offset: np.ndarray, x: np.ndarray, choice: np.ndarray, correct: np.ndarray, weights: np.ndarray, class_count: int
) -> tuple[float, np.ndarray]:
    """Return the slope and intercepts of logit P(`correct`) = `offset` + slope · `x` + intercepts[`choice`].

    Uses Newton's method, since every prediction command runs this and `scipy.optimize` is slow to import. The
    Hessian is diagonal in the intercepts, which are eliminated by the Schur complement. Damping a step by
    log(1 + d) / d, for the largest change d of a logit, guarantees descent on the logistic loss.
    """
    slope, intercepts = 0.0, np.zeros(class_count)
    for _ in range(MAX_NEWTON_STEPS):
        probability = expit(offset + slope * x + intercepts[choice])
        residual, curvature = weights * (probability - correct), weights * probability * (1 - probability)
        gradient = np.bincount(choice, residual, class_count) + INTERCEPT_PENALTY * intercepts
        diagonal = np.bincount(choice, curvature, class_count) + INTERCEPT_PENALTY
        cross_term = np.bincount(choice, curvature * x, class_count)
        schur_complement = curvature @ x**2 + SLOPE_PENALTY - cross_term @ (cross_term / diagonal)
        slope_step = (residual @ x + SLOPE_PENALTY * slope - cross_term @ (gradient / diagonal)) / schur_complement
        intercept_step = (gradient - cross_term * slope_step) / diagonal
        if (max_change := np.abs(slope_step * x + intercept_step[choice]).max()) < NEWTON_TOLERANCE:
            break
        damping = np.log1p(max_change) / max_change
        slope, intercepts = slope - damping * slope_step, intercepts - damping * intercept_step
    return float(slope), intercepts
