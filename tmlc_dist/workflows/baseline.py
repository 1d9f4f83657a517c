"""The class-balanced logistic regression that a run's report compares the model with.

It uses the run's training and test rows. It runs after every fit, so its time and memory are bounded, and
`baseline.json` records any subsampling.
"""

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from tmlc_dist.baselines.logistic import Logistic
from tmlc_dist.data import Source, read_rows
from tmlc_dist.data.matrices import Matrix, find_absent_rows
from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, compute_class_cap, sample_per_class
from tmlc_dist.metrics import classification, intervals
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.workflows.job import Job

MAX_CELLS, MAX_TEST_ROWS = 2**24, 50_000  # in memory, for the training and the test rows each
# Costs are in multiplications. Per class, a row also costs a softmax, and a weight an optimizer update.
MAX_TOTAL_COST, MAX_STEP_COST, COST_PER_ROW, COST_PER_WEIGHT = 1e10, 4e8, 200, 400
MIN_STEPS, MAX_STEPS = 50, 1000
MIN_ROWS_PER_CLASS, MIN_COLUMNS = 20, 1000  # with fewer, the baseline would be unfairly weak


def evaluate_logistic_baseline(job: Job, rows: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    """Return the content of `baseline.json`. `predicted` has the model's class codes for the test `rows`."""
    evaluation_set, splits, class_count = job.evaluation_set, job.compute_split_masks(), len(job.task.classes)
    cells_per_row, rng = _estimate_cells_per_row(job.source), create_rng(job.config.seed, "baseline")
    is_known_class = evaluation_set.codes[rows] != UNKNOWN_CLASS
    rows, predicted = rows[is_known_class], predicted[is_known_class]
    trainable = np.flatnonzero(np.any([train for train, _ in splits], axis=0))
    dense_width = sum(view.width for view in job.source.schema if not view.sparse)
    max_columns = int(MAX_STEP_COST / (COST_PER_WEIGHT * class_count))
    max_rows = int(min(MAX_CELLS / cells_per_row, MAX_STEP_COST / (class_count * (cells_per_row + COST_PER_ROW))))
    min_rows = np.minimum(np.bincount(job.task.codes[trainable]), MIN_ROWS_PER_CLASS).sum()
    if max_rows < min_rows or max_columns < max(dense_width, min(job.source.width, MIN_COLUMNS)):
        return {"skipped": "it would be slow on so many classes and features. tmlc reproduce can compare the two."}

    training_rows = trainable[_sample_capped_classes(job.task.codes[trainable], max_rows, rng)]
    sampled = _sample_capped_classes(
        evaluation_set.codes[rows], min(MAX_TEST_ROWS, int(MAX_CELLS / cells_per_row)), rng
    )
    test_rows = rows[sampled]
    if evaluation_set.source is job.source:
        all_rows = np.union1d(training_rows, test_rows)
        views = read_rows(job.source, all_rows)
        training, test = (
            _select_rows(views, np.searchsorted(all_rows, subset)) for subset in (training_rows, test_rows)
        )
        del views
    else:
        training, test = read_rows(job.source, training_rows), read_rows(evaluation_set.source, test_rows)

    predictions, converged, dropped_count = np.zeros(len(test_rows), int), True, 0
    max_steps = int(
        np.clip(MAX_TOTAL_COST / (class_count * _estimate_step_cost(training, max_columns)), MIN_STEPS, MAX_STEPS)
    )
    for train, test_mask in splits:
        in_training, in_test = (
            train[training_rows],
            test_mask[test_rows] if job.folds is not None else np.ones(len(test_rows), bool),
        )
        if in_test.any():
            result = _fit_and_predict(
                _select_rows(training, in_training),
                job.task.codes[training_rows[in_training]],
                _select_rows(test, in_test),
                max_columns,
                max_steps,
            )
            predictions[in_test], converged, dropped_count = (
                result[0],
                converged and result[1],
                max(dropped_count, result[2]),
            )
    limits = {"all_rows": len(rows), "training_rows": len(training_rows), "all_training_rows": len(trainable)}
    comparison = _compare_predictions(
        evaluation_set.codes[test_rows], predictions, predicted[sampled], evaluation_set.groups[test_rows], class_count
    )
    return comparison | limits | {"dropped_columns": dropped_count, "converged": converged}


def _compare_predictions(
    true_codes: np.ndarray, predictions: np.ndarray, model_predictions: np.ndarray, groups: np.ndarray, class_count: int
) -> dict:
    is_correct, is_model_correct = predictions == true_codes, model_predictions == true_codes
    hits, support = (
        np.bincount(true_codes, is_correct, class_count).tolist(),
        np.bincount(true_codes, minlength=class_count).tolist(),
    )
    return {
        "balanced_accuracy": classification.compute_macro_mean(is_correct, true_codes),
        "balanced_accuracy_interval": intervals.compute_mean_interval(is_correct, true_codes, groups),
        "model": classification.compute_macro_mean(is_model_correct, true_codes),
        "gain": classification.compute_macro_mean(is_model_correct.astype(int) - is_correct, true_codes),
        "gain_interval": intervals.compute_difference_interval(is_model_correct, is_correct, true_codes, groups),
        "recalls": [hit / rows if rows else None for hit, rows in zip(hits, support, strict=True)],
        "rows": len(true_codes),
    }


def _fit_and_predict(
    training: list[Matrix], codes: np.ndarray, test: list[Matrix], max_columns: int, max_steps: int
) -> tuple[np.ndarray, bool, int]:
    """Return the predicted class codes, whether the fit converged, and the number of dropped sparse columns."""
    pairs = [
        (view, test_view) for view, test_view in zip(training, test, strict=True) if not find_absent_rows(view).all()
    ]
    sparse_column_budget = max_columns - sum(view.shape[1] for view, _ in pairs if not sparse.issparse(view))
    columns_per_view, dropped_count = (
        max(1, sparse_column_budget // max(1, sum(sparse.issparse(view) for view, _ in pairs))),
        0,
    )
    for view_index, (view, test_view) in enumerate(pairs):
        if sparse.issparse(view):
            columns, nonzero_counts = np.unique(view.indices, return_counts=True)
            if len(columns) > columns_per_view:
                kept = np.sort(columns[np.argsort(-nonzero_counts, kind="stable")[:columns_per_view]])
                pairs[view_index], dropped_count = (
                    (view[:, kept], test_view[:, kept]),
                    dropped_count + len(columns) - columns_per_view,
                )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # reported as `converged`
        model = Logistic(max_iter=max_steps).fit([view for view, _ in pairs], codes)
    return (
        model.predict([test_view for _, test_view in pairs]),
        bool(model.regression_.n_iter_.max() < max_steps),
        dropped_count,
    )


def _estimate_step_cost(views: list[Matrix], max_columns: int) -> float:
    """Return the cost of one optimizer step per class. The `size` of a sparse view is its non-zero count."""
    columns = min(max_columns, sum(min(view.shape[1], view.size) for view in views))
    return sum(view.size for view in views) + COST_PER_ROW * views[0].shape[0] + COST_PER_WEIGHT * columns


def _estimate_cells_per_row(source: Source) -> float:
    if not any(view.sparse for view in source.schema):
        return source.width
    views = next(source.iter_batches(0, 1000)).views
    return max(1, sum(view.size for view in views) / views[0].shape[0])


def _sample_capped_classes(codes: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of at most `size` rows, subsampling only the largest classes."""
    if len(codes) <= size:
        return np.ones(len(codes), bool)
    counts = np.bincount(codes)
    return sample_per_class(codes, np.minimum(counts, max(1, compute_class_cap(counts, size))), rng)


def _select_rows(views: list[Matrix], rows: np.ndarray) -> list[Matrix]:
    return [view[rows] for view in views]
