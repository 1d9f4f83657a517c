"""Prediction-time options (class frequencies, abstention rates, coverage) and the thresholds that they imply."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, encode_labels
from tmlc_dist.errors import ConfigError
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.conformal import compute_conformal_thresholds
from tmlc_dist.uncertainty.macro_f1 import fit_macro_f1_prior
from tmlc_dist.uncertainty.novelty import LOW_DISCOUNT, ReferenceDistribution
from tmlc_dist.uncertainty.patterns import PatternTable
from tmlc_dist.uncertainty.precision import PrecisionEstimator
from tmlc_dist.uncertainty.thresholds import compute_candidate_thresholds, compute_confidence_threshold

type Frequencies = Mapping[Any, float] | Sequence[float] | np.ndarray | Literal["training", "macro-f1"]
FALSE_ALARM_RATE = 0.02


@dataclass(frozen=True)
class Policy:
    """The precomputed parameters that convert evidence into predictions and abstentions."""

    precision_estimator: PrecisionEstimator
    prior: Tensor | None = None  # (K,); None is uniform
    reference: ReferenceDistribution | None = None  # None for a model without held-out cases
    max_surprisal: float = math.inf
    min_discount: float = 0.0
    min_confidence: float = 0.0
    coverage: float | None = None
    min_probability: Tensor | None = None  # (K, 1) threshold for membership in the candidate set
    fit_pattern: Callable[[int], Policy] | None = None  # computes the policy of a missingness pattern
    _pattern_policies: dict[int, Policy] = field(init=False, repr=False, default_factory=dict)

    def get_pattern_policy(self, pattern: int) -> Policy:
        """Return the policy for rows of a missingness pattern. It is computed when first needed."""
        if not pattern or self.fit_pattern is None:
            return self
        if pattern not in self._pattern_policies:
            self._pattern_policies[pattern] = self.fit_pattern(pattern)
        return self._pattern_policies[pattern]


class _PolicyOptions(NamedTuple):
    class_counts: np.ndarray
    frequencies: np.ndarray  # at which `expected_precision` holds
    prior: Tensor | None
    target_error: float | None
    false_alarm_rate: float
    coverage: float | None


def make_policy(
    classes: np.ndarray,
    class_counts: np.ndarray,
    calibration: Calibration | None,
    class_frequencies: Frequencies | None = None,
    target_error: float | None = None,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    coverage: float | None = None,
    patterns: PatternTable | None = None,
) -> Policy:
    """Validate the options and compute their thresholds. `class_counts` are the training rows per class."""
    maximizes_f1 = isinstance(class_frequencies, str) and class_frequencies == "macro-f1"
    if maximizes_f1:
        class_frequencies = fit_macro_f1_prior(calibration, class_counts)
    prior = None if class_frequencies is None else _parse_prior(class_frequencies, classes, class_counts)
    rates: dict[str, tuple[Any, float]] = {"target error": (target_error, 0.05), "coverage": (coverage, 0.9)}
    if false_alarm_rate not in (0, FALSE_ALARM_RATE):
        rates["false-alarm rate"] = false_alarm_rate, FALSE_ALARM_RATE
    for name, (rate, example) in rates.items():
        if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < 1):
            raise ConfigError(f"The {name} must be a rate between 0 and 1, such as {example}, not {rate!r}.")
        if rate is not None and calibration is None:
            raise ConfigError(
                f"A {name} requires held-out predictions, which this model lacks. Train with the default recipe."
            )
    prior_array = None if prior is None else prior.double().numpy()
    frequencies = class_counts / class_counts.sum() if prior_array is None or maximizes_f1 else prior_array
    options = _PolicyOptions(class_counts, frequencies, prior, target_error, false_alarm_rate, coverage)
    policy = _fit_policy(calibration, patterns, options, None, 0)
    if not patterns:
        return policy
    return replace(policy, fit_pattern=partial(_fit_policy, calibration, patterns, options, policy.reference))


def gather_policies(policies: Sequence[Policy], pattern: Tensor) -> Policy:
    """Return a policy whose thresholds have a column for each row, from the `policies` of their (B,) `pattern`."""

    def gather_columns(values: list[Any]) -> Any:
        if values[0] is None or (isinstance(values[0], Real) and len(set(values)) == 1):
            return values[0]
        table = torch.cat(values, -1) if isinstance(values[0], Tensor) else torch.tensor(values, dtype=torch.float32)
        return table.index_select(-1, pattern)

    names, reference = ("max_surprisal", "min_discount", "min_confidence", "min_probability"), policies[0].reference
    thresholds = {name: gather_columns([getattr(policy, name) for policy in policies]) for name in names}
    if reference:
        scorers = [policy.reference.scorer for policy in policies if policy.reference]
        scales = {name: gather_columns([getattr(scorer, name) for scorer in scorers]) for name in ("median", "gain")}
        reference = replace(reference, scorer=replace(reference.scorer, **scales))
    return replace(policies[0], reference=reference, **thresholds)


def _fit_policy(
    calibration: Calibration | None,
    patterns: PatternTable | None,
    options: _PolicyOptions,
    complete: ReferenceDistribution | None,
    pattern: int,
) -> Policy:
    """`complete` is the reference distribution of pattern 0, which the other patterns need."""
    cases = patterns.select_cases(calibration, pattern) if calibration and patterns else calibration
    class_counts, frequencies, prior, target_error, false_alarm_rate, coverage = options
    prior_array = None if prior is None else prior.double().numpy()
    policy = Policy(PrecisionEstimator.fit(cases, frequencies, prior_array), prior)
    if cases is None or calibration is None:
        return policy
    if len(cases.truth):
        novelty_cases = patterns.select_novelty_cases(calibration, pattern) if patterns else (cases, None)
        reference = ReferenceDistribution.from_held_out(
            *novelty_cases, class_counts, bool(cases.compares_class_support), complete
        )
        policy = replace(policy, reference=reference)
    if false_alarm_rate:
        policy = _set_novelty_thresholds(policy, false_alarm_rate)
    if target_error:
        threshold = compute_confidence_threshold(cases, class_counts, prior_array, target_error)
        policy = replace(policy, min_confidence=threshold)
    if coverage:
        compute_thresholds = compute_conformal_thresholds if cases.is_external else compute_candidate_thresholds
        thresholds = torch.from_numpy(compute_thresholds(cases, class_counts, coverage)).float()
        policy = replace(policy, coverage=float(coverage), min_probability=thresholds[:, None])
    return policy


def _set_novelty_thresholds(policy: Policy, false_alarm_rate: float) -> Policy:
    if (reference := policy.reference) is None:
        return replace(policy, min_discount=LOW_DISCOUNT)
    # Go below LOW_DISCOUNT if in-distribution rows fall under it too often for `false_alarm_rate`.
    discount_quantile = -reference.negative_discount.compute_threshold(false_alarm_rate / 4)
    min_discount = min(LOW_DISCOUNT, max(0.9 * discount_quantile, 0))
    return replace(policy, min_discount=min_discount, max_surprisal=reference.compute_max_surprisal(false_alarm_rate))


def _parse_prior(frequencies: Frequencies, classes: np.ndarray, class_counts: np.ndarray) -> Tensor:
    if isinstance(frequencies, str):
        if frequencies != "training":
            raise ConfigError(
                f"Class frequencies must be 'training', 'macro-f1' or a number for each class, not {frequencies!r}."
            )
        frequencies = class_counts
    if hasattr(frequencies, "items"):  # a dict, or a Series such as the result of `value_counts`
        frequencies = dict(frequencies.items())
        codes = encode_labels(np.array(list(frequencies), object), classes)
        unknown = [label for label, code in zip(frequencies, codes, strict=True) if code == UNKNOWN_CLASS]
        missing = np.delete(classes, codes[codes != UNKNOWN_CLASS]).tolist()
        if unknown or missing:
            raise ConfigError(
                f"Class frequencies must name each class of the model. Unknown: {unknown}. Missing: {missing}."
            )
        frequencies = np.array(list(frequencies.values()))[np.argsort(codes)]
    prior = np.asarray(frequencies)
    is_numeric = prior.dtype.kind in "iuf" and prior.shape == classes.shape
    if not (is_numeric and np.isfinite(prior).all() and prior.min() >= 0 and prior.max() > 0):
        raise ConfigError(f"Class frequencies must be {len(classes)} counts or fractions, none negative and not all 0.")
    return torch.tensor(prior / prior.sum()).float()
