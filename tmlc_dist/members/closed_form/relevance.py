"""Feature weights that keep many noise features from dominating a few informative ones."""

import numpy as np
from scipy import sparse
from scipy.special import fdtrc

MIN_CLASS_SIZE = 4  # smaller classes are excluded from the test
FAMILYWISE_ERROR_RATE = 0.01  # probability that any feature of pure noise is significant
MAX_SIGNAL_FRACTION = 0.25  # weights apply only if the signal is concentrated in this fraction of the features
UNIFORM_WEIGHT_FRACTION = 0.1  # spread over all features, for those that are informative only jointly


def compute_feature_weights(x: np.ndarray, labels: np.ndarray, group_count: int) -> np.ndarray:
    """Return a weight per centred feature: all 1, unless an analysis of variance finds the signal in a few features.

    The test is strict, because a false discovery would inflate the held-out scores. Rows of one group may be
    dependent, so the effective sample size is `group_count`.
    """
    # The F test is sensitive to single extreme cells, especially in small classes, so both are excluded.
    is_tested = np.bincount(labels)[labels] >= MIN_CLASS_SIZE
    if (group_count := group_count * is_tested.sum() // len(labels)) < 20:
        return np.ones(x.shape[1])
    x, labels = x[is_tested], np.unique(labels[is_tested], return_inverse=True)[1]
    ascending = np.sort(x, axis=0)
    x = x.clip(ascending[2], ascending[-3])
    x -= x.mean(0)
    class_sizes, total_squares = np.bincount(labels), np.square(x, dtype=np.float64).sum(0)
    between_dof, within_dof, is_varying = (
        len(class_sizes) - 1,
        group_count - len(class_sizes),
        ascending[2] < ascending[-3],
    )
    if between_dof < 1 or within_dof < 10 or not is_varying.any():
        return np.ones(x.shape[1])
    class_sums = sparse.csr_array((np.ones(len(x)), (labels, np.arange(len(x))))) @ x
    explained = ((np.square(class_sums) / class_sizes[:, None]).sum(0) / np.where(is_varying, total_squares, 1)).clip(
        max=1 - 1e-9
    )
    null_mean = between_dof / (group_count - 1)
    is_significant = (
        fdtrc(between_dof, within_dof, explained / (1 - explained) * within_dof / between_dof)
        < FAMILYWISE_ERROR_RATE / is_varying.sum()
    )
    signal, is_weak = np.where(is_significant, explained - null_mean, 0), is_varying & ~is_significant
    if is_weak.any():  # weak features are not significant individually, but their mean signal can be estimated
        standard_error = null_mean * (2 / between_dof / is_weak.sum()) ** 0.5
        signal[is_weak] = max(explained[is_weak].mean() - null_mean - standard_error, 0)
    if not is_significant.any() or signal.sum() ** 2 > MAX_SIGNAL_FRACTION * is_varying.sum() * np.square(signal).sum():
        return np.ones(x.shape[1])
    return np.sqrt((1 - UNIFORM_WEIGHT_FRACTION) * signal / signal.sum() + UNIFORM_WEIGHT_FRACTION / is_varying.sum())
