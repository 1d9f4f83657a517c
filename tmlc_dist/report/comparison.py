"""Paired significance tests between methods, on their shared test rows."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

SIGNIFICANCE_LEVEL = 0.05
type Record = Mapping[str, Any]  # of one fit


def pack_integers(values: np.ndarray) -> str:
    """Encode integers as compressed text, to keep a fit's record small."""
    return base64.b64encode(zlib.compress(values.astype("<i8").tobytes())).decode()


def unpack_integers(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8")


def split_paper_class_groups(class_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Split the classes as in the paper's Table 3: the three largest, the next five, and the rest."""
    order = np.argsort(-class_counts, kind="stable")
    return {"head": order[:3], "medium": order[3:8], "tail": order[8:]}


def compute_metric_weights(truth: np.ndarray, class_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return, per accuracy metric, the row weights whose sum over the correct rows is that metric."""
    inverse_size = 1 / np.bincount(truth)[truth]
    weights = {"balanced_accuracy": inverse_size, "accuracy": np.ones(len(truth))}
    for name, classes in split_paper_class_groups(class_counts).items():
        weights[f"{name}_accuracy"] = inverse_size * np.isin(truth, classes)
    return {name: values / (values.sum() or 1) for name, values in weights.items()}


def compute_paired_p_value(differences: Sequence[np.ndarray], groups: Sequence[np.ndarray]) -> float:
    """Return the two-sided p-value for the null hypothesis that two methods are equally accurate.

    For each trial, `differences` holds each test row's contribution to the accuracy difference, and `groups` its group.

    Trials reuse the same rows, so a t-test over trials alone would make any difference significant given enough trials.
    The variance of the mean difference is therefore the sum of two components. One is between trials, from the split
    and the seed. The other is from sampling the groups, each counted once however often it was tested; as in McNemar's
    test, it is the sum of their squared contributions. The degrees of freedom follow Welch–Satterthwaite.
    """
    trial_count, trial_totals = len(differences), np.array([values.sum() for values in differences])
    _, group_index = np.unique(np.concatenate(groups), return_inverse=True)
    group_totals = np.bincount(group_index, np.concatenate(differences)) / trial_count
    discordant_count = np.count_nonzero(np.abs(group_totals) > 1e-12)
    if discordant_count < 2:
        return 1.0
    group_variance = np.square(group_totals).sum()
    trial_variance = trial_totals.var(ddof=1) / trial_count if trial_count > 1 else 0.0
    variance = group_variance + trial_variance
    dof = variance**2 / (group_variance**2 / (discordant_count - 1) + trial_variance**2 / max(trial_count - 1, 1))
    return float(2 * special.stdtr(dof, -abs(trial_totals.mean()) / np.sqrt(variance)))


def compare_methods(first: Sequence[Record], second: Sequence[Record], metric: str) -> tuple[float, float] | None:
    """Return the mean of `first` minus `second` and its p-value, over their common seeds. None if there are none."""
    column, metric = ("conflictive_correct", "accuracy") if metric == "conflictive_accuracy" else ("correct", metric)
    second_by_seed = {record["seed"]: record["tested"] for record in second if "tested" in record}
    differences, groups = [], []
    for record in first:
        if (outcomes := record.get("tested")) and (other := second_by_seed.get(record["seed"])):
            weights = compute_metric_weights(unpack_integers(outcomes["truth"]), np.array(record["training_rows"]))
            differences.append(weights[metric] * (unpack_integers(outcomes[column]) - unpack_integers(other[column])))
            groups.append(unpack_integers(outcomes["groups"]))
    if not differences:
        return None
    return float(np.mean([values.sum() for values in differences])), compute_paired_p_value(differences, groups)


def is_significant_gain(result: tuple[float, float] | None) -> bool:
    return result is not None and result[0] > 0 and result[1] < SIGNIFICANCE_LEVEL


def find_best_method(methods: Mapping[str, Sequence[Record]], metric: str) -> str:
    """Return the method with the highest mean `metric`."""
    return max(methods, key=lambda name: np.mean([record[metric] or 0 for record in methods[name]]))


def find_significant_winner(methods: Mapping[str, Sequence[Record]], metric: str) -> str | None:
    """Return the best method if it significantly beats all others. An intersection-union test needs no correction."""
    best = find_best_method(methods, metric)
    comparisons = (compare_methods(methods[best], records, metric) for name, records in methods.items() if name != best)
    return best if len(methods) > 1 and all(map(is_significant_gain, comparisons)) else None
