"""95% confidence intervals that treat a group as one observation, and remain valid for classes with few groups.

The bootstrap gives zero width for a class whose three test rows are all correct. Here the variance comes from the
leave-one-group-out jackknife, and each bound is a quantile of a beta distribution with that variance, after adding one
pseudo-observation: 0 for the lower bound, 1 for the upper. For ungrouped rows of equal weight, this is the
Clopper–Pearson interval.
"""

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

TAIL_PROBABILITY = 0.025
RESAMPLE_COUNT, MAX_BUCKETS = 400, 500
type Interval = list[float]


def compute_row_weights(classes: np.ndarray, frequencies: np.ndarray | None = None) -> np.ndarray:
    """Return row weights that sum to 1 and give each class equal weight, or its entry in `frequencies`."""
    weights = (1 if frequencies is None else frequencies[classes]) / np.bincount(classes)[classes]
    return np.asarray(weights / (weights.sum() or 1))


def compute_mean_interval(values: np.ndarray, classes: np.ndarray | None, groups: np.ndarray) -> Interval | None:
    """Return the interval of the mean of `values` in [0, 1]. With `classes`, it is the macro average."""
    weights = np.ones(len(values)) if classes is None else compute_row_weights(classes)
    return compute_weighted_interval(values, weights, groups, classes)


def compute_difference_interval(
    first: np.ndarray, second: np.ndarray, classes: np.ndarray | None, groups: np.ndarray
) -> Interval | None:
    """Return the interval of the paired difference mean(`first`) − mean(`second`)."""
    rescaled = compute_mean_interval((1.0 + first - second) / 2, classes, groups)
    return rescaled and [2 * bound - 1 for bound in rescaled]


def compute_weighted_interval(
    values: np.ndarray, weights: np.ndarray, groups: np.ndarray, strata: np.ndarray | None = None
) -> Interval | None:
    """Return the interval of a weighted mean. `strata` label sets of rows, such as classes, of fixed total weight."""
    if not weights.sum():
        return None
    values, weights, groups = values.astype(float), weights / weights.sum(), _encode_consecutively(groups)
    mean, group_weights = float(np.clip(weights @ values, 0, 1)), np.bincount(groups, weights)
    if group_weights.max() > 1 - 1e-9:
        return [0.0, 1.0]  # the variance cannot be estimated from one group
    variance, iid_variance = _estimate_variances(values, weights, groups, strata)
    pseudo_weight = weights.max()
    if len(group_weights) < len(values):
        # Scale the pseudo-observation by the design effect, which approaches the group size when errors are rare.
        # Inflate the between-group variance by Student's t quantile, since it is estimated from few groups.
        largest_group_squares = np.square(weights[groups == group_weights.argmax()]).sum()
        design_effect = (variance + group_weights.max() ** 2 / 4) / (iid_variance + largest_group_squares / 4)
        pseudo_weight = min(pseudo_weight * max(design_effect, 1), group_weights.max())
        dof = max(1 / np.square(group_weights).sum() - 1, 1)
        t_inflation = (stdtrit(dof, TAIL_PROBABILITY) / ndtri(TAIL_PROBABILITY)) ** 2
        variance = max(variance + (t_inflation - 1) * max(variance - iid_variance, 0), iid_variance)
    lower_bound = _compute_lower_bound(mean, variance, pseudo_weight)
    return [lower_bound, 1 - _compute_lower_bound(1 - mean, variance, pseudo_weight)]


def _estimate_variances(
    values: np.ndarray, weights: np.ndarray, groups: np.ndarray, strata: np.ndarray | None
) -> tuple[float, float]:
    """Return the variance of the weighted mean by the group jackknife, and assuming independent rows."""
    strata = np.zeros(len(values), np.int64) if strata is None else strata.astype(np.int64)
    cells = _encode_consecutively(strata * len(values) + groups)
    totals = np.maximum(np.bincount(strata, weights), 1e-300)
    stratum_mean = (np.bincount(strata, weights * values) / totals)[strata]
    leverage = np.bincount(cells, weights)[cells] / totals[strata]
    # A stratum with one group has no variance estimate, so its residuals are taken from the overall mean.
    is_single_group = leverage > 1 - 1e-9
    stratum_mean[is_single_group] = weights @ values
    leverage[is_single_group] = np.bincount(groups, weights)[groups[is_single_group]]
    influence = weights * (values - stratum_mean) / np.sqrt(1 - leverage)
    return float(np.square(np.bincount(groups, influence)).sum()), float(np.square(influence).sum())


def _compute_lower_bound(mean: float, variance: float, pseudo_weight: float) -> float:
    """Return the lower bound after adding an observation of value 0 and weight `pseudo_weight`."""
    if mean < 1e-12:
        return 0.0
    beta_mean = mean / (1 + pseudo_weight)
    beta_variance = (variance + pseudo_weight**2 * beta_mean) / (1 + pseudo_weight) ** 2
    concentration = beta_mean * (1 - beta_mean) / beta_variance
    return min(float(betaincinv(beta_mean * concentration, (1 - beta_mean) * concentration, TAIL_PROBABILITY)), mean)


def compute_auroc_interval(score: np.ndarray, positive: np.ndarray, groups: np.ndarray) -> Interval | None:
    """DeLong's method: the AUROC is a mean over the positives and over the negatives, whose margins combine."""
    if positive.all() or not positive.any():
        return None
    margins = []
    for mask, sign in ((positive, 1), (~positive, -1)):
        scores, other_scores = sign * score[mask], np.sort(sign * score[~mask])
        ranks = (np.searchsorted(other_scores, scores, "left") + np.searchsorted(other_scores, scores, "right")) / 2
        area = (placements := ranks / len(other_scores)).mean()
        margins.append(np.subtract(compute_mean_interval(placements, None, groups[mask]) or [0, 1], area))
    lower_margin, upper_margin = np.hypot(*margins)
    return [max(float(area - lower_margin), 0.0), min(float(area + upper_margin), 1.0)]


def compute_ece_interval(gaps: np.ndarray, bins: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> Interval:
    """Return the interval of the calibration error, Σ over `bins` of |Σ `weights` · `gaps`|, by a group bootstrap.

    Noise biases this sum upwards, so percentile intervals are too high. By the triangle inequality, its error is at
    most the sum of the bins' absolute errors, which is bootstrapped instead.
    """
    buckets = _encode_consecutively(groups) % MAX_BUCKETS  # merging groups bounds the cost
    sums = np.zeros((buckets.max() + 1, bins.max() + 1))
    np.add.at(sums, (buckets, bins), weights * gaps)
    draws = np.random.default_rng(0).exponential(size=(RESAMPLE_COUNT, len(sums)))
    resampled = draws @ sums / (draws @ np.bincount(buckets, weights))[:, None]
    margin = np.quantile(np.abs(resampled - sums.sum(0)).sum(1), 1 - 2 * TAIL_PROBABILITY) + weights.max()
    error = np.abs(sums.sum(0)).sum()
    return [max(float(error - margin), 0.0), min(float(error + margin), 1.0)] if len(sums) > 1 else [0.0, 1.0]


def _encode_consecutively(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]
