"""Thresholds for candidate sets and the error target, estimated from the held-out cases.

A small class has few held-out cases, and a one-row class has none, so other classes serve as its proxies. The mean
margin of a class with n rows has a standard error of about σ / √n, where σ is the standard deviation of the margins.
Each threshold is therefore computed after subtracting a multiple of σ / √n from the true class's logit.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, logsumexp

from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.survival import SurvivalFunction, compute_unit_weight

SET_MARGIN_PENALTY = 0.2  # multiple of σ / √n subtracted from the true logit, for candidate sets
ERROR_MARGIN_PENALTY = 0.7  # the same for the error target, which is estimated from few errors
ONE_SHOT_MARGIN_LOSS = 0.5  # margin lost, in units of σ, when a small class is reduced to one row
PROXY_CLASS_COUNT = 8  # number of smallest classes used as proxies for one-row classes
TEMPERATURE_STANDARD_ERRORS = 3.5  # subtracted from β, because the cases are each other's training rows
TRAINING_GAIN = 0.4  # log-odds that gradient training can add to a row without evidence at initialization
MIN_FISHER_INFORMATION = 0.05  # lower bound on the information about β, reached if all cases are confident
MAX_RESERVE_FRACTION = 0.5  # upper bound on the fraction of the error target reserved for estimation error
PRIOR_SAMPLE_COUNT = 5  # weight, in cases, of the model's probabilities in the smoothed error curve


def split_class_terciles(class_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Split the classes into head, medium and tail by training size. With two classes, medium is empty."""
    order = np.argsort(-class_counts, kind="stable")
    terciles = np.split(order, [1, 1]) if len(order) == 2 else np.array_split(order, 3)
    return dict(zip(("head", "medium", "tail"), terciles, strict=True))


def _estimate_class_sizes(calibration: Calibration, class_counts: np.ndarray) -> np.ndarray:
    """Return, per case, the number of independent training groups of its class, excluding the case's group."""
    if calibration.is_external:  # the cases were scored by the final members, so their margins need no penalty
        return np.full(len(calibration.truth), np.inf)
    real_groups = calibration.groups[~calibration.one_shot]
    rows_per_group = max(len(real_groups), 1) / max(len(real_groups.unique()), 1)
    return np.where(calibration.one_shot, 1, np.maximum(class_counts[calibration.truth] / rows_per_group - 1, 1))


@dataclass(frozen=True)
class HeldOutLogits:
    """The held-out cases, reduced to the logits that determine their prediction and coverage."""

    true_logit: np.ndarray
    rival_logit: np.ndarray  # of the highest-scoring other class
    other_logsumexp: np.ndarray  # over all classes except the true one
    prior_odds: np.ndarray  # (2, Q) the prior's log-odds against the true class and against the rival
    truth: np.ndarray
    is_proxy: np.ndarray  # (Q,) mask of the cases that represent the classes in `needs_proxy`
    weights: np.ndarray
    groups: np.ndarray
    class_sizes: np.ndarray
    needs_proxy: np.ndarray  # (K,) mask of the small classes without held-out cases
    margin_std: float

    @staticmethod
    def from_calibration(
        calibration: Calibration, class_counts: np.ndarray, prior: np.ndarray | None = None
    ) -> HeldOutLogits:
        logits, truth = (calibration.beta * calibration.consensus).double().numpy(), calibration.truth.numpy()
        is_proxy, weights = calibration.one_shot.numpy(), calibration.weights.double().numpy()
        indices, held_out_classes = np.arange(len(truth)), np.unique(truth[~is_proxy])
        class_sizes = _estimate_class_sizes(calibration, class_counts)
        true_logit = logits[truth, indices]
        logits[truth, indices] = -np.inf
        margin_std = math.sqrt(np.cov(true_logit - logits.max(0), aweights=weights, bias=True))
        needs_proxy = ~np.isin(np.arange(len(class_counts)), held_out_classes) & (is_proxy.any() | (class_counts == 1))
        if needs_proxy.any() and not is_proxy.any():
            # Without one-shot cases, use the smallest classes as proxies, with reduced margins.
            by_size = held_out_classes[np.argsort(class_counts[held_out_classes], kind="stable")]
            proxies = indices[np.isin(truth, by_size[:PROXY_CLASS_COUNT])]
            indices, is_proxy = np.r_[indices, proxies], np.r_[is_proxy, np.ones(len(proxies), bool)]
            true_logit = np.r_[true_logit, true_logit[proxies] - ONE_SHOT_MARGIN_LOSS * margin_std]
            class_sizes = np.where(is_proxy, 1, class_sizes[indices])
            weights = np.r_[weights, np.full(len(proxies), needs_proxy.sum() / len(held_out_classes) / len(proxies))]
        logits, truth, prior_odds = logits[:, indices], truth[indices], np.zeros((2, len(indices)))
        if prior is not None:
            prior = np.maximum(prior, 1e-30)
            frequency = np.where(is_proxy, prior[needs_proxy].mean() if needs_proxy.any() else 1, prior[truth])
            logits, true_logit = logits + np.log(prior)[:, None], true_logit + np.log(frequency)
            weights = weights * frequency
            pair_priors = np.stack([frequency, prior[logits.argmax(0)]])
            prior_odds = np.log((1 - pair_priors).clip(min=1e-30) / (len(prior) - 1) / pair_priors)
        logit_fields = true_logit, logits.max(0), logsumexp(logits, 0), prior_odds
        weights, groups = weights / weights.sum(), calibration.groups.numpy()[indices]
        return HeldOutLogits(*logit_fields, truth, is_proxy, weights, groups, class_sizes, needs_proxy, margin_std)

    def compute_penalized_logits(self, penalty: float) -> np.ndarray:
        return self.true_logit - penalty * self.margin_std / np.sqrt(self.class_sizes)


def compute_candidate_thresholds(calibration: Calibration, class_counts: np.ndarray, coverage: float) -> np.ndarray:
    """Return (K,) the probability, under a uniform prior, from which each class is a candidate.

    A single threshold undercovers rare classes, and per-class thresholds have too few cases, so each tercile has one.
    """
    thresholds = np.zeros(len(class_counts))
    if not len(calibration.truth):
        return thresholds
    cases = HeldOutLogits.from_calibration(calibration, class_counts)
    # The cases are scored before gradient training, which raises the confidence of uncertain errors too.
    odds_against = cases.other_logsumexp - cases.compute_penalized_logits(SET_MARGIN_PENALTY)
    odds_against += TRAINING_GAIN * math.exp(-cases.margin_std)
    for tercile in split_class_terciles(class_counts).values():
        proxy_fraction = cases.needs_proxy[tercile].sum() / max(cases.needs_proxy.sum(), 1)
        weights = cases.weights * np.where(cases.is_proxy, proxy_fraction, np.isin(cases.truth, tercile))
        if (mask := weights > 0).any():  # classes without cases keep threshold 0, and are always candidates
            tail_scale = max(cases.margin_std / 2, 0.5)
            survival = SurvivalFunction.from_scores(odds_against[mask], weights[mask], cases.groups[mask], tail_scale)
            thresholds[tercile] = expit(-survival.compute_threshold(1 - coverage))
    return thresholds


def compute_confidence_threshold(
    calibration: Calibration, class_counts: np.ndarray, prior: np.ndarray | None, target: float
) -> float:
    """Return the lowest confidence above which the error rate is at most `target`, or infinity if there is none.

    Both the empirical rate plus a reserve and the rate implied by the model's probabilities must meet `target`.
    """
    if not len(calibration.truth):
        return math.inf
    cases = HeldOutLogits.from_calibration(calibration, class_counts, prior)
    true_logit = cases.compute_penalized_logits(ERROR_MARGIN_PENALTY)
    risk = -np.expm1(np.maximum(true_logit, cases.rival_logit) - np.logaddexp(true_logit, cases.other_logsumexp))
    order = np.argsort(risk, kind="stable")  # `risk` is 1 − confidence
    risk, is_error, weights = (risk[order], (true_logit <= cases.rival_logit)[order], cases.weights[order])
    unit_weight = compute_unit_weight(weights, cases.groups[order])
    if target < unit_weight / 10:  # too few cases to establish `target`
        return math.inf

    coverage = weights.cumsum().clip(min=1e-300)
    prior_term = np.where(true_logit > cases.rival_logit, *cases.prior_odds)[order]  # only the evidence is tempered
    temperature = 1 + TEMPERATURE_STANDARD_ERRORS * _estimate_temperature_error(calibration)
    tempered = prior_term + (_compute_log_odds(risk) - prior_term) / temperature
    expected = np.maximum(risk, expit(tempered))
    empirical, smoothed, expected = (
        (weights * values).cumsum() / coverage
        for values in (is_error, _fit_error_curve(risk, is_error, weights, unit_weight), expected)
    )
    squared_weights = np.square(weights).cumsum()
    standard_error = np.sqrt(target * (1 - target) * squared_weights * unit_weight / squared_weights[-1]) / coverage
    reserve = np.minimum(standard_error, MAX_RESERVE_FRACTION * target)
    # A single confident error could rule out every threshold, so use `smoothed` within sampling error of `empirical`.
    estimate = np.clip(smoothed, empirical - standard_error - reserve, empirical)
    meets_target = (np.maximum(estimate + reserve, expected) <= target) & (np.diff(risk, append=2) > 0)
    return math.inf if not meets_target.any() else 0.0 if meets_target[-1] else float(1 - risk[meets_target][-1])


def _estimate_temperature_error(calibration: Calibration) -> float:
    """Return the relative standard error of β from the Fisher information. It is large for a weak signal."""
    logits, weights = (calibration.beta * calibration.consensus).double(), calibration.weights.double()
    probability = logits.softmax(0)
    information = (probability * (logits - (probability * logits).sum(0)).square()).sum(0) @ weights
    group_weights = calibration.groups.unique(return_inverse=True)[1].bincount(weights)
    return math.sqrt(group_weights @ group_weights / max(float(information), MIN_FISHER_INFORMATION))


def _compute_log_odds(risk: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(risk.clip(min=1e-7) / (1 - risk)))


def _fit_error_curve(risk: np.ndarray, is_error: np.ndarray, weights: np.ndarray, unit_weight: float) -> np.ndarray:
    """Return each case's error probability, by logistic regression on the model's log-odds of an error."""
    from scipy.optimize import minimize  # slow to import, and most predictions do not need it

    inputs = np.stack([np.ones(len(risk)), _compute_log_odds(risk)])
    target = (is_error + PRIOR_SAMPLE_COUNT * unit_weight * risk) / (1 + PRIOR_SAMPLE_COUNT * unit_weight)

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = coefficients @ inputs
        gradient = inputs @ (weights * (expit(log_odds) - target))
        return weights @ ((1 - target) * log_odds - log_expit(log_odds)), gradient

    return np.asarray(expit(minimize(compute_loss, [0, 1], jac=True).x @ inputs))
