"""The content of `metrics.json`. A metric that has no rows is None, not 0.

The "balanced", macro, head, medium and tail metrics weight classes equally. `ece`, `answered_error` and the curves
weight them by the policy's prior. All other metrics weight rows equally.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from tmlc_dist.data import Schema
from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, group_rows_by_class
from tmlc_dist.metrics import curves, intervals
from tmlc_dist.metrics.intervals import compute_row_weights
from tmlc_dist.metrics.outcomes import NOT_ABLATED, get_outcome_column
from tmlc_dist.uncertainty.drift import UNFAMILIAR_THRESHOLD
from tmlc_dist.uncertainty.opinion import REASONS
from tmlc_dist.uncertainty.policy import Policy
from tmlc_dist.uncertainty.thresholds import split_class_terciles

MAX_CONFUSION_PAIRS = 2500
type Metrics = dict[str, Any]
EMPTY_METRICS: Metrics = {"balanced_accuracy": None, "balanced_accuracy_interval": None, "rows": 0}


class Model(Protocol):
    """The attributes of a fitted model that the metrics use."""

    schema: Schema
    classes: np.ndarray
    class_counts: np.ndarray


def compute_mean(values: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    if not len(values) or (weights is not None and not weights.any()):
        return None
    return float(np.average(values.astype(float), weights=weights))


def compute_macro_mean(values: np.ndarray, truth: np.ndarray) -> float | None:
    """Return the mean of the per-class means, over the classes in `truth`."""
    return compute_mean(values, compute_row_weights(truth))


def compute_auroc(negatives: np.ndarray, positives: np.ndarray) -> float | None:
    """Return the probability that a value of `positives` exceeds one of `negatives`. A tie counts half."""
    if not len(negatives) or not len(positives):
        return None
    negatives = np.sort(negatives)
    ranks = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(ranks.mean() / (2 * len(negatives)))


def compute_calibration_error(
    confidence: np.ndarray, correct: np.ndarray, weights: np.ndarray | None = None
) -> float | None:
    bins = curves.compute_reliability_curve(confidence, correct, np.ones(len(correct)) if weights is None else weights)
    return float(sum(item["weight"] * abs(item["accuracy"] - item["confidence"]) for item in bins)) if bins else None


def compute_basic_metrics(
    truth: np.ndarray,
    choice: np.ndarray,
    confidence: np.ndarray,
    terciles: Mapping[str, np.ndarray],
    frequencies: np.ndarray | None = None,
) -> Metrics:
    """Return the metrics that apply to any classifier. `terciles` maps head, medium and tail to class indices."""
    correct = choice == truth
    masks = {name: np.isin(truth, classes) for name, classes in terciles.items()}
    return {
        "balanced_accuracy": compute_macro_mean(correct, truth),
        "accuracy": compute_mean(correct),
        **{f"{name}_accuracy": compute_macro_mean(correct[mask], truth[mask]) for name, mask in masks.items()},
        "ece": compute_calibration_error(confidence, correct, compute_row_weights(truth, frequencies)),
        "error_auroc": compute_auroc(confidence[~correct], confidence[correct]),
    }


def compute_metrics(model: Model, table: pa.Table, groups: np.ndarray, policy: Policy) -> Metrics:
    """Return all metrics for the outcome `table` of rows predicted under `policy`.

    Rows of classes that are not in `model.classes` should abstain, and count only in the `unknown_label` metrics.
    """
    is_known = get_outcome_column(table, "true_class") != UNKNOWN_CLASS
    abstained = get_outcome_column(table, "abstain")[~is_known]
    unknown = {
        "unknown_label_rows": len(abstained),
        "unknown_label_abstained": int(abstained.sum()),
        "unknown_label_abstention": compute_mean(abstained),
        "unknown_label_abstention_interval": intervals.compute_mean_interval(abstained, None, groups[~is_known]),
    }
    if not is_known.any():
        return EMPTY_METRICS | unknown
    frequencies = None if policy.prior is None else policy.prior.double().numpy()
    calculator = _MetricCalculator(model, table.filter(is_known), groups[is_known], frequencies)
    metrics = calculator.compute_rates() | calculator.compute_counts() | unknown
    curve_inputs = calculator["confidence"], calculator.correct, calculator.prior_weights
    return metrics | {
        "class_frequencies": "equal" if frequencies is None else "given",
        "candidates": calculator.summarize_candidate_sets(policy.coverage) if policy.coverage else None,
        "groups": {name: calculator.summarize_tercile(classes) for name, classes in calculator.terciles.items()},
        "classes": calculator.summarize_classes(),
        "confusions": calculator.count_confusions(),
        "reliability": curves.compute_reliability_curve(*curve_inputs),
        "risk_coverage": curves.compute_risk_coverage_curve(*curve_inputs),
        "views": calculator.summarize_views(),
    }


@dataclass
class _MetricCalculator:
    """Computes metrics from the outcomes of rows whose class the model was trained on."""

    model: Model
    table: pa.Table
    groups: np.ndarray
    frequencies: np.ndarray | None

    def __post_init__(self) -> None:
        self.truth, self.answered = self["true_class"], ~self["abstain"]
        self.terciles = split_class_terciles(self.model.class_counts)
        self.correct = self["class"] == self.truth
        self.balanced_weights = compute_row_weights(self.truth)
        self.prior_weights = compute_row_weights(self.truth, self.frequencies)

    def __getitem__(self, name: str) -> np.ndarray:
        return get_outcome_column(self.table, name)

    @cached_property
    def indices_by_class(self) -> list[np.ndarray]:
        return group_rows_by_class(self.truth, len(self.model.classes))

    def compute_rates(self) -> Metrics:
        """Return the aggregate rates, each followed by its interval."""
        truth, correct, answered, groups = self.truth, self.correct, self.answered, self.groups
        confidence, uniform = self["confidence"], np.ones(len(truth))
        # (values, weights, strata of fixed weight). Abstention is random, so rates of answered rows have no strata.
        means = {
            "balanced_accuracy": (correct, self.balanced_weights, truth),
            "accuracy": (correct, uniform, None),
            **{
                f"{name}_accuracy": (correct, self.balanced_weights * np.isin(truth, tercile), truth)
                for name, tercile in self.terciles.items()
            },
            "coverage": (answered, uniform, None),
            "answered_accuracy": (correct, uniform * answered, None),
            "balanced_coverage": (answered, self.balanced_weights, truth),
            "balanced_answered_accuracy": (correct, self.balanced_weights * answered, None),
            "answered_error": (~correct, self.prior_weights * answered, None),
        }
        values = compute_basic_metrics(truth, self["class"], confidence, self.terciles, self.frequencies)
        values |= {name: compute_mean(*means[name][:2]) for name in means if name not in values}
        bounds = {name: intervals.compute_weighted_interval(x, w, groups, s) for name, (x, w, s) in means.items()}
        bins = curves.bin_confidence(confidence)
        bounds["ece"] = intervals.compute_ece_interval(correct - confidence, bins, self.prior_weights, groups)
        bounds["error_auroc"] = intervals.compute_auroc_interval(confidence, correct, groups)
        # F1 = 2 TP / (true rows + predicted rows) is the mean of `correct` over a class's true and predicted rows.
        doubled, classes = np.tile(correct, 2), np.r_[truth, self["class"]]
        values["macro_f1"] = compute_macro_mean(doubled, classes)
        bounds["macro_f1"] = intervals.compute_mean_interval(doubled, classes, np.tile(groups, 2))
        return {k: v for name in values for k, v in ((name, values[name]), (f"{name}_interval", bounds[name]))}

    def compute_counts(self) -> Metrics:
        reason = self["reason"]
        return {
            "uncertainty": compute_mean(self["uncertainty"]),
            "conflict": compute_mean(self["conflict"]),
            **self._count_outcomes(slice(None)),
            "independent_groups": len(np.unique(self.groups)),
            "abstentions": {
                name: {"rows": int((reason == name).sum()), "errors": int((~self.correct[reason == name]).sum())}
                for name in REASONS[1:]
            },
            "filled_cells": int(self["filled_cells"].sum()),
        }

    def _count_outcomes(self, rows: np.ndarray | slice) -> dict[str, int]:
        is_error, answered = ~self.correct[rows], self.answered[rows]
        return {
            "rows": len(is_error),
            "errors": int(is_error.sum()),
            "answered_rows": int(answered.sum()),
            "answered_errors": int((is_error & answered).sum()),
        }

    def summarize_tercile(self, classes: np.ndarray) -> Metrics:
        weights = self.balanced_weights * (rows := np.isin(self.truth, classes))
        return {
            "classes": len(classes),
            **self._count_outcomes(rows),
            "accuracy": compute_mean(self.correct, weights),
            "coverage": compute_mean(self.answered, weights),
            "answered_accuracy": compute_mean(self.correct, weights * self.answered),
        }

    def summarize_candidate_sets(self, target: float) -> Metrics:
        covered, tail = self["covered"], np.isin(self.truth, self.terciles["tail"])
        return {
            "target": target,
            "covered": compute_mean(covered, self.balanced_weights),
            "covered_interval": intervals.compute_mean_interval(covered, self.truth, self.groups),
            "tail_covered": compute_mean(covered, self.balanced_weights * tail),
            "worst_covered": min(float(covered[rows].mean()) for rows in self.indices_by_class if len(rows)),
            "size": compute_mean(self["set_size"], self.balanced_weights),
        }

    def summarize_classes(self) -> list[Metrics]:
        labels = self.model.classes.tolist()
        tercile_names = {k: name for name, tercile in self.terciles.items() for k in tercile.tolist()}
        predicted_counts = np.bincount(self["class"], minlength=len(labels)).tolist()
        covered = self["covered"] if "covered" in self.table.column_names else None
        precision_recall = curves.compute_precision_recall_curves(
            self.truth, self["top_classes"], self["top_probabilities"], len(labels)
        )
        return [
            {
                "label": labels[k],
                "group": tercile_names[k],
                "training_rows": int(self.model.class_counts[k]),
                **self._count_outcomes(rows),
                "recall": compute_mean(self.correct[rows]),
                "recall_interval": intervals.compute_mean_interval(self.correct[rows], None, self.groups[rows]),
                "predicted_rows": predicted_counts[k],
                "precision": int(self.correct[rows].sum()) / predicted_counts[k] if predicted_counts[k] else None,
                "covered_rows": None if covered is None else int(covered[rows].sum()),
                **precision_recall[k],
            }
            for k, rows in enumerate(self.indices_by_class)
        ]

    def count_confusions(self) -> list[Metrics]:
        labels = self.model.classes.tolist()
        pair_codes = (self.truth.astype(np.int64) * len(labels) + self["class"])[~self.correct]
        pairs, counts = np.unique(pair_codes, return_counts=True)
        return [
            {
                "true": labels[pairs[i] // len(labels)],
                "predicted": labels[pairs[i] % len(labels)],
                "rows": int(counts[i]),
            }
            for i in np.argsort(-counts, kind="stable")[:MAX_CONFUSION_PAIRS]
        ]

    def summarize_views(self) -> list[Metrics]:
        joint_choice, summaries = self["class"], []
        names = ("view_classes", "view_uncertainty", "view_familiarity", "classes_without")
        for view, choice, uncertainty, familiarity, ablated_choice in zip(
            self.model.schema, *(self[name].T for name in names), strict=True
        ):
            present = choice >= 0
            summaries.append(
                {
                    "name": view.name,
                    "present": compute_mean(present),
                    "balanced_accuracy": compute_macro_mean((choice == self.truth)[present], self.truth[present]),
                    "agreement": compute_mean((choice == joint_choice)[present]),
                    "uncertainty": compute_mean(uncertainty[present]),
                    "unfamiliar_rows": int((familiarity <= UNFAMILIAR_THRESHOLD).sum()),
                    "without": self._compute_ablation_loss(ablated_choice),
                }
            )
        return summaries

    def _compute_ablation_loss(self, choice: np.ndarray) -> Metrics | None:
        """Return the loss in balanced accuracy when ablating a view changes the predictions to `choice`."""
        if not (mask := choice != NOT_ABLATED).any():
            return None
        truth, before, after = self.truth[mask], self.correct[mask], (choice == self.truth)[mask]
        return {
            "loss": compute_macro_mean(before.astype(int) - after, truth),
            "loss_interval": intervals.compute_difference_interval(before, after, truth, self.groups[mask]),
            "rows": len(truth),
            "newly_wrong": int((before & ~after).sum()),
            "newly_right": int((after & ~before).sum()),
        }
