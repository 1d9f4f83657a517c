"""Normalization of raw counts by their row's total, which removes differences in sequencing depth or exposure."""

import numpy as np

from tmlc_dist.data.matrices import Matrix, as_dense, create_csr, is_sparse

_MIN_TOTAL_RATIO = 1.5  # of the 90th to the 10th percentile of the row totals
_MAX_COMPARED_FEATURES = 2000
_FOLD_COUNT = 5
_RIDGE = 0.1
_MIN_RELATIVE_GAIN, _MIN_STANDARD_ERRORS = 0.01, 2


def scale_counts(matrix: Matrix, expected_counts: np.ndarray) -> Matrix:
    """Scale each row so that its observed cells have the sum of their `expected_counts`. This is idempotent."""
    if not is_sparse(matrix):
        sums = np.nansum(np.abs(matrix), axis=1, dtype=np.float64)
        totals = expected_counts.sum() - np.where(np.isnan(matrix), expected_counts, 0).sum(1)
        return (matrix * (totals / np.where(sums > 0, sums, 1))[:, None]).astype(np.float32)
    rows, is_missing = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr)), np.isnan(matrix.data)
    sums = np.bincount(rows, np.where(is_missing, 0, np.abs(matrix.data)), matrix.shape[0])
    totals = expected_counts.sum() - np.bincount(rows, is_missing * expected_counts[matrix.indices], len(sums))
    values = matrix.data * (totals / np.where(sums > 0, sums, 1))[rows]
    return create_csr((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def has_count_values(matrix: Matrix) -> bool:
    """Return whether `matrix` holds non-negative integers, and not only 0 and 1."""
    values = matrix.data if is_sparse(matrix) else matrix
    return bool((values > 1).any() and not (values < 0).any() and not (values % 1 > 0).any())


def fit_expected_counts(counts: Matrix, labels: np.ndarray, groups: np.ndarray, accept_tie: bool) -> tuple[float, ...]:
    """Return each feature's mean at the median row total, or () unless scaling to it clearly lowers a held-out loss.

    With `accept_tie`, it suffices that no more held-out rows are misclassified, within one standard error.
    """
    counts = create_csr(counts).copy()
    counts.data = np.nan_to_num(counts.data)
    rows = np.flatnonzero(counts.sum(1))
    counts, folds = counts[rows], np.unique(groups[rows], return_inverse=True)[1] % _FOLD_COUNT
    if not folds.any():
        return ()
    low, median, high = np.quantile(counts.sum(1), [0.1, 0.5, 0.9])
    if high < _MIN_TOTAL_RATIO * low:
        return ()
    scaled = scale_counts(counts, np.full(counts.shape[1], median / counts.shape[1]))
    frequencies = np.bincount(counts.indices, minlength=counts.shape[1])
    columns = np.argsort(-frequencies, kind="stable")[:_MAX_COMPARED_FEATURES]
    codes = np.unique(labels[rows], return_inverse=True)[1]
    scores = np.stack([_predict_held_out(as_dense(matrix[:, columns]), codes, folds) for matrix in (counts, scaled)])
    weights = 1 / np.bincount(codes)[codes]  # each class counts equally
    losses = weights * np.square(scores - np.eye(scores.shape[2])[codes]).sum(2)
    gains = np.stack([losses[0] - losses[1], weights * np.subtract(*(scores.argmax(2) != codes).astype(int))])
    (loss_gain, accuracy_gain), (loss_error, accuracy_error) = gains.mean(1), gains.std(1) / len(codes) ** 0.5
    is_better = loss_gain > max(_MIN_RELATIVE_GAIN * losses[0].mean(), _MIN_STANDARD_ERRORS * loss_error)
    if is_better or (accept_tie and accuracy_gain >= -accuracy_error):
        return tuple(float(f"{mean:.4g}") for mean in scaled.mean(0))
    return ()


def _predict_held_out(counts: np.ndarray, codes: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return the (rows, classes) scores of cross-validated RBF kernel ridge regression on the square roots."""
    points = np.sqrt(counts)
    points = (points - points.mean(0)) / np.maximum(points.std(0) + 0.1 * np.ptp(points, axis=0), 1e-9)
    products = (points @ points.T).astype(np.float64)
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    kernel = np.exp(-distances / max(distances.mean(), 1e-9))
    targets = np.eye(codes.max() + 1)[codes]
    scores = np.zeros_like(targets)
    for fold in np.unique(folds):
        test, train = folds == fold, folds != fold
        dual = np.linalg.solve(kernel[np.ix_(train, train)] + _RIDGE * np.eye(train.sum()), targets[train])
        scores[test] = kernel[np.ix_(test, train)] @ dual
    return scores
