"""Realized against nominal rates on new rows: abstention, candidate sets (also of crepes), and the error target.

    python -m benchmarks.promises [--trials 5] [--long-tail 0.3] [DATA ...]
    python -m benchmarks.promises --intervals

Every rate weights the classes equally. crepes, if installed, calibrates the same model on a quarter of the training
rows. With --intervals, it counts how often the 95% interval contains the true balanced accuracy of simulated data.
"""

import argparse
import importlib.util
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.support import PAPER_SETS, load_dataset, select_size
from tmlc_dist import TMLCClassifier
from tmlc_dist.config import resolve_config
from tmlc_dist.data import MemorySource, Source, from_arrays, open_source, read_all_rows
from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, assign_folds, make_task, sample_holdout
from tmlc_dist.metrics.intervals import compute_mean_interval, compute_row_weights

FALSE_ALARM_RATE, COVERAGE, TARGET_ERROR = 0.05, 0.9, 0.05


def measure_rates(source: Source, seed: int, decay: float) -> dict[str, float]:
    task, views = make_task(source, resolve_config({"seed": seed, "long_tail": decay})), read_all_rows(source)
    codes, rng = task.codes, np.random.default_rng(seed)
    test = task.test & (codes != UNKNOWN_CLASS)
    test_labels, weights = codes[test], compute_row_weights(codes[test])

    def select_rows(mask: np.ndarray) -> Source:
        return MemorySource(source.name, source.schema, [view[np.flatnonzero(mask)] for view in views])

    def fit_rows(mask: np.ndarray) -> TMLCClassifier:
        return TMLCClassifier(random_state=seed, false_alarm_rate=FALSE_ALARM_RATE).fit(select_rows(mask), codes[mask])

    def summarize_sets(name: str, sets: np.ndarray) -> dict[str, float]:
        by_class = pd.Series(sets[np.arange(len(test_labels)), test_labels]).groupby(test_labels).mean()
        rates = {"covered": by_class.mean(), "worst": by_class.min(), "size": weights @ sets.sum(1)}
        return {f"{name}{key}": value for key, value in rates.items()}

    withheld_classes = rng.permutation(len(task.classes))[: max(1, len(task.classes) // 5)]
    abstain, is_withheld = (
        fit_rows(task.train & ~np.isin(codes, withheld_classes)).predict_opinion(select_rows(test)).abstain,
        np.isin(test_labels, withheld_classes),
    )
    rates = {
        "false alarms": np.average(abstain, weights=weights * ~is_withheld),
        "new": np.average(abstain, weights=weights * is_withheld),
    }
    model = fit_rows(task.train)
    if (has_unseen_label := task.test & ~test).any():
        rates["unseen labels"] = model.predict_opinion(select_rows(has_unseen_label)).abstain.mean()
    rates |= summarize_sets("", model.predict_set(select_rows(test), COVERAGE))
    opinion = model.set_params(target_error=TARGET_ERROR, false_alarm_rate=0.02).predict_opinion(select_rows(test))
    rates |= {
        "wrong": weights @ (~opinion.abstain & (opinion.choice != test_labels)),
        "answered": weights @ ~opinion.abstain,
    }

    if importlib.util.find_spec("crepes"):
        from crepes import ConformalClassifier

        is_calibration = task.train.copy()
        is_calibration[task.train] = sample_holdout(codes[task.train], 0.25, rng)
        model = fit_rows(task.train & ~is_calibration)
        scores = 1 - model.predict_proba(select_rows(is_calibration))[
            np.arange(is_calibration.sum()), codes[is_calibration]
        ].astype(float)
        test_scores = 1 - model.predict_proba(select_rows(test)).astype(float)
        marginal_sets = (
            ConformalClassifier().fit(scores, seed=seed).predict_set(test_scores, confidence=COVERAGE, smoothing=False)
        )
        class_sets = [
            _predict_classwise_sets(scores[codes[is_calibration] == k], test_scores[:, [k]], seed)
            for k in range(len(task.classes))
        ]
        rates |= summarize_sets("plain ", marginal_sets > 0) | summarize_sets("class-wise ", np.hstack(class_sets) > 0)
    return rates


def _predict_classwise_sets(scores: np.ndarray, test_scores: np.ndarray, seed: int) -> np.ndarray:
    from crepes import ConformalClassifier

    if not len(scores):  # the class has no calibration row
        return np.ones(test_scores.shape)
    return np.asarray(
        ConformalClassifier().fit(scores, seed=seed).predict_set(test_scores, confidence=COVERAGE, smoothing=False)
    )


def measure_interval_coverage(seed: int, grouped: bool) -> dict[str, float]:
    """Check the intervals of a random small long-tailed data set against the score on 1,000 new groups."""
    rng = np.random.default_rng(seed)
    class_count, repeats = rng.integers(2, 6), rng.integers(2, 7) if grouped else 1
    centres = rng.uniform(0, 0.7) * rng.normal(size=(class_count, 12))

    def sample_rows(group_counts: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        labels = np.repeat(np.arange(class_count), group_counts)
        groups = np.arange(len(labels)).repeat(repeats)
        x = (centres[labels] + rng.normal(size=(len(labels), 12)))[groups]
        return x + 0.3 * rng.normal(size=x.shape), labels[groups], groups

    x, y, groups = sample_rows(np.geomspace(rng.integers(15, 40), 5, class_count).astype(int))
    test_x, test_labels, _ = sample_rows(1000 // class_count)

    def fit_rows(rows: np.ndarray) -> TMLCClassifier:
        return TMLCClassifier(view_sizes=[6, 6]).fit(x[rows], y[rows], groups[rows])

    def check_interval(name: str, model: TMLCClassifier, correct: np.ndarray, rows: np.ndarray) -> dict[str, float]:
        low, high = compute_mean_interval(correct, y[rows], groups[rows]) or (0, 1)
        return {f"{name} holds": low <= model.score(test_x, test_labels) <= high, f"{name} width": high - low}

    test = sample_holdout(y, 0.2, rng, groups)
    model, folds, correct = fit_rows(~test), assign_folds(y, 5, rng, groups), np.zeros(len(y), bool)
    for fold in (folds == number for number in range(5)):
        correct[fold] = fit_rows(~fold).predict(x[fold]) == y[fold]
    all_rows = np.ones(len(y), bool)
    return check_interval("holdout", model, model.predict(x[test]) == y[test], test) | check_interval(
        "folds", fit_rows(all_rows), correct, all_rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="*", default=PAPER_SETS)
    parser.add_argument("--trials", type=int, default=select_size(5, 1))
    parser.add_argument("--long-tail", type=float, default=0.3)
    parser.add_argument("--intervals", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # withheld classes are expected to be unfamiliar

    def print_means(name: str, means: pd.Series) -> None:
        print(f"{name:14}", *(f"{key} {value:.3f}" for key, value in means.items()), sep="  ", flush=True)

    if arguments.intervals:
        for name, grouped in (("rows", False), ("groups", True)):
            print_means(
                name,
                pd.DataFrame([measure_interval_coverage(seed, grouped) for seed in range(select_size(200, 2))]).mean(),
            )
        return
    for name in arguments.data:
        source = from_arrays(*load_dataset(name)) if name == "digits" else open_source(name)
        means = pd.DataFrame(
            [measure_rates(source, seed, arguments.long_tail) for seed in range(arguments.trials)]
        ).mean()
        means["wrong"] /= max(means["answered"], 1e-9)
        print_means(Path(name).stem, means)


if __name__ == "__main__":
    main()
