"""The default recipe's first step for a dense view, which keeps a few outliers from setting a feature's scale.

In order: missing cells and missing-value codes are imputed, other outliers are clipped, a non-negative view is
square-rooted, and heavy-tailed features are compressed by asinh, which is linear near its pivot and logarithmic far
from it.
"""

import numpy as np
import torch
from scipy.special import bdtrc, ndtri
from torch import Tensor

from tmlc_dist.cpu_kernels import rows as compiled
from tmlc_dist.features.moments import Moments
from tmlc_dist.support.buffer_module import BufferModule
from tmlc_dist.support.memory import iter_row_chunks

OUTLIER_GAP_RATIO = 30  # an outlier deviates from the median this many times as much as every inlier
EXTREME_RATIO_MARGIN = 3  # safety factor on the estimate of `_estimate_extreme_ratio`
MARKER_SIGNIFICANCE = 0.05  # p-value below which distinct extreme values in one class are a class marker
REPEATED_MARKER_SIGNIFICANCE = 1e-3  # for one repeated value; stricter, as codes occur in many features at once
MIN_MARKER_PURITY = 0.8  # fraction of a repeated value's occurrences that must lie in the classes that it marks
MAX_CODE_COUNT = 8  # missing-value codes per view
HEAVY_TAIL_RATIO = 3.5  # root mean square over upper quartile, of the deviations; a Gaussian has 0.9
MIN_OFF_MEDIAN_COUNT = 20  # cells that must differ from the median for a feature's tails to be estimated
RANGE_FLOOR = 0.1  # fraction of a feature's range added to its standard deviation, to bound rare non-zero values
QUANTILES = np.linspace(0.05, 0.95, 19)


class Cleaner(BufferModule):
    fill: Tensor  # (d,) the imputed value
    low: Tensor  # (d,) a cell outside these fences is an outlier, and counts as unobserved
    high: Tensor  # (d,)
    root: Tensor  # () whether to take signed square roots
    shift: Tensor  # (d,) the mean, or the pivot of a heavy-tailed feature
    heavy: Tensor  # (h,) the indices of the heavy-tailed features
    knee: Tensor  # (h,) the distance from the pivot at which asinh turns logarithmic
    offset: Tensor  # (h,) their means after asinh
    codes: Tensor  # (c,) outliers that recur in training, such as −9999. They are imputed, not clipped
    clip_fraction: Tensor  # () an outlier is clipped to `fill` plus this fraction of the distance to its fence
    min_familiar: Tensor  # (d,) an outlier that also lies outside these bounds makes its row unfamiliar
    max_familiar: Tensor  # (d,) the bounds contain all training values

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cleaned, centred rows (B, d), and each row's observed fraction (B,)."""
        state, fill, low, high = self.arrays, self.fill, self.low, self.high
        is_inlier, is_number = (x >= low) & (x <= high), x == x
        clipped = fill + self.clip_fraction * (x.maximum(low).minimum(high) - fill)
        values = torch.where(is_inlier, x, torch.where(self._exclude_codes(x, is_number), clipped, fill))
        if state.root.any():
            rooted = values / values.abs().clamp(min=1e-30).sqrt()
            values = rooted if state.root.all() else torch.where(self.root, rooted, values)
        values = values - self.shift
        if len(state.heavy):
            tables = np.ones_like(state.fill), np.zeros_like(state.fill), np.zeros_like(state.fill, bool)
            for table, entries in zip(tables, (state.knee, state.offset, True), strict=True):
                table.flat[state.heavy] = entries
            knee, offset, is_heavy = (torch.as_tensor(table, device=x.device) for table in tables)
            values = torch.where(is_heavy, (values / knee).asinh() * knee - offset, values)
        width = np.array((state.low <= state.high).sum(-1), np.float32)  # padding has NaN fences
        observed = is_inlier.float().sum(-1) / torch.as_tensor(width, device=x.device)
        return values, torch.maximum(observed, is_number.float().amax(-1) * compiled.MIN_OBSERVED_FRACTION)

    def clean_rows(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`forward` through a CPU kernel."""
        state = self.arrays
        centred, observed = compiled.clean_rows(
            x, state.fill, state.low, state.high, state.codes, state.clip_fraction.item(), state.shift, bool(state.root)
        )
        if len(state.heavy):
            centred[:, state.heavy] = np.arcsinh(centred[:, state.heavy] / state.knee) * state.knee - state.offset
        return centred, observed

    def restore_rows(self, centred: Tensor) -> Tensor:
        """The inverse of `forward`, with values inside the fences."""
        if len(self.heavy):
            expanded = ((centred.index_select(1, self.heavy) + self.offset) / self.knee).clamp(
                -40, 40
            ).sinh() * self.knee
            centred = centred.scatter(1, self.heavy.expand(centred.shape[0], -1), expanded)
        values = centred + self.shift
        return torch.where(self.root, values * values.abs(), values).maximum(self.low).minimum(self.high)

    def compute_centre(self) -> np.ndarray:
        """Return the raw row that is cleaned to all zeros."""
        state = self.arrays
        centre = state.shift.copy()
        centre[state.heavy] += state.knee * np.sinh(state.offset / state.knee)
        return centre * np.abs(centre) if state.root else centre

    def find_replaced_cells(self, x: np.ndarray) -> np.ndarray:
        """Return a (B, d) mask of the cells that are imputed or clipped."""
        return ~((x >= self.arrays.low) & (x <= self.arrays.high))

    def find_imputed_cells(self, x: np.ndarray) -> np.ndarray:
        """Return a (B, d) mask of the replaced cells that take the value `fill`."""
        state = self.arrays
        return self.find_replaced_cells(x) & (np.isnan(x) | np.isin(x, state.codes) | (state.clip_fraction == 0))

    def find_out_of_range_rows(self, x: Tensor) -> Tensor:
        """Return a (B,) mask of the rows with an outlier that is no code and lies outside the familiar bounds."""
        is_outside = (x < self.low.minimum(self.min_familiar)) | (x > self.high.maximum(self.max_familiar))
        return self._exclude_codes(x, is_outside).any(-1)

    def _exclude_codes(self, x: Tensor, mask: Tensor) -> Tensor:
        for code in self.codes.split(1, -1) if self.codes.numel() else ():
            mask = mask & (x != code)
        return mask


def fit_cleaner(x: np.ndarray, labels: np.ndarray, groups: np.ndarray, moments: Moments) -> Cleaner:
    """Fit to `x`, a sample of the rows that have the view. `moments` describes all training rows."""
    raw = np.where(np.isnan(x).all(0), moments.mean.astype(np.float32), x)
    column_chunks = list(iter_row_chunks(x.shape[1], 4 * len(x)))
    ranges = [_fit_inlier_range(raw[:, columns], labels, groups) for columns in column_chunks]
    median, max_deviation = (np.concatenate(parts) for parts in zip(*ranges, strict=True))
    low, high = _compute_bounds(median, OUTLIER_GAP_RATIO * max_deviation)
    extreme_ratio = _estimate_extreme_ratio(np.where(np.isfinite(max_deviation), raw, median), median)
    wide_low, wide_high = _compute_bounds(median, extreme_ratio * max_deviation)
    is_inlier = (raw >= low) & (raw <= high)
    x = np.where(is_inlier, raw, median)
    # The square root stabilizes the variance of counts and histograms. Negligible negative values are allowed.
    root = bool((np.minimum(x, 0).sum(0, dtype=np.float64) >= -1e-3 * np.abs(x).sum(0, dtype=np.float64)).all())
    rooted = np.copysign(np.sqrt(np.abs(x)), x) if root else x

    heavy = np.flatnonzero(np.concatenate([_is_heavy_tailed(rooted[:, columns]) for columns in column_chunks]))
    fill = (np.where(is_inlier, x, 0).sum(0, dtype=np.float64) / np.maximum(is_inlier.sum(0), 1)).astype(np.float32)
    fill[heavy], low[heavy], high[heavy] = median[heavy], wide_low[heavy], wide_high[heavy]
    shift = np.zeros_like(fill)
    shift[heavy], knee = _fit_asinh(rooted[:, heavy])
    cleaner = Cleaner(
        fill=fill,
        low=low,
        high=high,
        root=root,
        shift=shift,
        heavy=heavy,
        knee=knee,
        offset=np.zeros_like(knee),
        codes=_find_codes(raw, low, high, moments),
        clip_fraction=np.array(1 / OUTLIER_GAP_RATIO, np.float32),  # the largest deviation of an inlier
        min_familiar=np.minimum(wide_low, moments.low, dtype=np.float32),
        max_familiar=np.maximum(wide_high, moments.high, dtype=np.float32),
    )
    mean = cleaner.clean_rows(np.ascontiguousarray(np.where(is_inlier, x, fill)))[0].mean(0, dtype=np.float64)
    offset, mean[heavy] = mean[heavy].astype(np.float32), shift[heavy]
    return cleaner.replace_buffers(shift=mean.astype(np.float32), offset=offset)


def _compute_bounds(median: np.ndarray, half_width: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(over="ignore"):
        return (median - half_width).astype(np.float32), (median + half_width).astype(np.float32)


def _estimate_extreme_ratio(x: np.ndarray, median: np.ndarray) -> float:
    """Return the multiple of a feature's largest deviation that an in-distribution row rarely exceeds in any feature.

    It is a leave-one-out estimate, and exceeds `OUTLIER_GAP_RATIO` if there are few rows and many heavy tails.
    """
    if len(x) < 2:
        return OUTLIER_GAP_RATIO
    deviations, row_ratios = np.nan_to_num(np.abs(x - median.astype(np.float64))), np.ones(len(x))
    second, largest = np.partition(deviations, -2, axis=0)[-2:]
    np.maximum.at(row_ratios, deviations.argmax(0), largest / np.where(second > 0, second, np.inf))
    return max(OUTLIER_GAP_RATIO, EXTREME_RATIO_MARGIN * np.quantile(row_ratios, 0.98, method="lower"))


def _find_codes(x: np.ndarray, low: np.ndarray, high: np.ndarray, moments: Moments) -> np.ndarray:
    """Return the most frequent outliers that recur, in the sample `x` or among the extremes of all training rows."""
    extremes = np.stack([moments.low, moments.high])
    is_unsampled = np.stack([moments.low < np.fmin.reduce(x), moments.high > np.fmax.reduce(x)])
    cells = np.vstack([x, np.where(is_unsampled, extremes, np.nan)])
    values, counts = np.unique(cells[(cells < low) | (cells > high)], return_counts=True)
    order = np.argsort(-counts, kind="stable")[: min(MAX_CODE_COUNT, (counts > 1).sum())]
    return values[order].astype(np.float32)


def _compute_sorted_deviations(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's median, and the sorted absolute deviations from it, (d, n). A missing cell's is 0."""
    ascending = np.sort(x.T, axis=1)  # NaN sorts last
    median = ascending[np.arange(len(ascending)), ((ascending == ascending).sum(1) - 1) // 2]
    with np.errstate(over="ignore"):
        return median, np.sort(np.nan_to_num(np.abs(ascending - median[:, None])), axis=1)


def _fit_inlier_range(x: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's median, and the largest deviation of an inlier from it, or inf if that is unknown."""
    median, deviations = _compute_sorted_deviations(x)
    row_count, max_deviation = len(x), deviations[:, -1].astype(np.float64)
    top_quartile = deviations[:, max(2, row_count - max(1, row_count // 4) - 1) :]  # outliers are a minority
    gaps = (top_quartile[:, 1:] / OUTLIER_GAP_RATIO > top_quartile[:, :-1]) & (top_quartile[:, :-1] > 0)
    class_sizes, class_group_counts = np.bincount(labels), count_groups_by_class(labels, groups)
    for feature in np.flatnonzero(gaps.any(1)):
        inlier_deviation = top_quartile[feature, gaps[feature].argmax()]
        is_extreme = np.abs(x[:, feature] - median[feature]) > inlier_deviation
        extreme_counts = np.bincount(labels[is_extreme], minlength=len(class_sizes))
        values, top_class = np.unique(x[is_extreme, feature]), extreme_counts.argmax()
        # Extreme values are a second mode if many are distinct, or if they make up most of a class.
        is_mode = len(values) > max(3, row_count // 100) or (2 * extreme_counts > np.maximum(class_sizes, 2)).any()
        # Errors are independent of the class, so distinct values that all lie in one small class are a marker.
        p_value = (class_sizes[top_class] / row_count) ** (len(values) - 1)
        is_marker = extreme_counts[top_class] == is_extreme.sum() and p_value < MARKER_SIGNIFICANCE
        masks = (x[:, feature] == value for value in values)
        if not (is_mode or is_marker or any(_is_marker(labels[m], groups[m], class_group_counts) for m in masks)):
            max_deviation[feature] = inlier_deviation
    # Without outliers, a feature with few cells off its median has no fences: its tails cannot be estimated.
    has_fences = ((deviations > 0).sum(1) >= MIN_OFF_MEDIAN_COUNT) | (max_deviation < deviations[:, -1])
    return median, np.where(has_fences, max_deviation, np.inf)


def count_groups_by_class(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the number of distinct `groups` in each class."""
    class_count = int(labels.max()) + 1
    return np.bincount(np.unique(groups.astype(np.int64) * class_count + labels) % class_count)


def _is_marker(labels: np.ndarray, groups: np.ndarray, class_group_counts: np.ndarray) -> bool:
    """Whether the occurrences of one value, with these `labels` and `groups`, are concentrated in a few classes.

    A binomial test per class, Bonferroni-corrected. A group counts once, since its rows may share one fault.
    """
    counts = count_groups_by_class(labels, groups)
    frequencies = class_group_counts[: len(counts)] / class_group_counts.sum()
    p_values = bdtrc(counts - 1, counts.sum(), frequencies) * len(class_group_counts)
    return counts[p_values < REPEATED_MARKER_SIGNIFICANCE].sum() >= MIN_MARKER_PURITY * counts.sum()


def _is_heavy_tailed(x: np.ndarray) -> np.ndarray:
    """Whether a few cells hold most of each feature's variance. Cells at the median are ignored, as in rare flags."""
    deviations = _compute_sorted_deviations(x)[1]
    nonzero_count = (deviations > 0).sum(1)
    quartile = deviations[np.arange(len(deviations)), len(x) - 1 - nonzero_count // 4].astype(np.float64)
    return (nonzero_count >= MIN_OFF_MEDIAN_COUNT) & (
        np.square(deviations, dtype=np.float64).sum(1) > nonzero_count * (HEAVY_TAIL_RATIO * quartile) ** 2
    )


def _fit_asinh(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's pivot (0 or its median) and knee that bring its quantiles closest to a Gaussian's."""
    if not x.shape[1]:
        return np.zeros((2, 0), np.float32)  # type: ignore[return-value]
    quantiles, candidates, correlations = np.quantile(x.astype(np.float64), QUANTILES, axis=0), [], []
    for pivot in (quantiles[len(QUANTILES) // 2], 0 * quantiles[0]):
        distance = np.abs(x - pivot)
        ascending, nonzero_count = np.sort(distance, axis=0), (distance > 0).sum(0)
        for level in (0.9, 0.7, 0.4, 0.15, 0.03):
            knee = ascending[len(x) - 1 - ((1 - level) * nonzero_count).astype(int), np.arange(x.shape[1])].clip(
                min=1e-20
            )
            transformed = np.arcsinh((quantiles - pivot) / knee)
            candidates.append((pivot, knee))
            correlations.append((ndtri(QUANTILES) @ transformed / np.maximum(transformed.std(0), 1e-12)).round(3))
    best = np.array(candidates)[np.argmax(correlations, axis=0), :, np.arange(x.shape[1])].astype(np.float32)
    return best[:, 0].copy(), best[:, 1].copy()


def has_many_values(centred: np.ndarray) -> np.ndarray:
    """Return a mask of the features with more than two distinct values."""
    return ((centred > centred.min(0)) & (centred < centred.max(0))).any(0)


def compute_unit_scale(centred: np.ndarray) -> np.ndarray:
    """Return the factor that gives each feature about unit variance, or 0 if it is constant."""
    value_range, deviation = np.ptp(centred, axis=0), centred.std(0, dtype=np.float64)
    return (value_range > 1e-30) / np.maximum(deviation + RANGE_FLOOR * value_range, 1e-30)
