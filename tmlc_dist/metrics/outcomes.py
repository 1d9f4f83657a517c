"""The per-row table from which all metrics are computed. Shards and folds exchange it instead of full opinions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import sparse

from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, compute_class_cap, sample_per_class
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.uncertainty.opinion import Opinion

TOP_CLASS_COUNT = 10  # classes kept per row, for the precision-recall curves
MAX_ABLATED_ROWS = 20_000  # each row is predicted once more per view
NOT_ABLATED = -1
_OPINION_COLUMNS = (
    "confidence",
    "uncertainty",
    "conflict",
    "abstain",
    "expected_precision",
    "familiarity",
    "filled_cells",
)


def build_outcome_table(opinion: Opinion, truth: np.ndarray, ablated_choices: np.ndarray | None = None) -> pa.Table:
    """Return one row per row of `opinion`. `ablated_choices` is the result of `predict_with_ablation`.

    The name of every column of class codes contains "class", which `map_class_codes` relies on.
    """
    top = torch.from_numpy(opinion.probability).topk(min(TOP_CLASS_COUNT, opinion.probability.shape[1]))
    columns: dict[str, Any] = {"true_class": truth.astype(np.int32), "class": opinion.choice.astype(np.int32)}
    columns |= {name: pa.array(getattr(opinion, name), from_pandas=True) for name in _OPINION_COLUMNS}
    columns["truth_probability"] = opinion.probability[np.arange(len(truth)), truth] * (truth != UNKNOWN_CLASS)
    columns["reason"] = build_reason_column(opinion)
    if opinion.candidates is not None:
        covered = opinion.candidates[np.arange(len(truth)), truth] & (truth != UNKNOWN_CLASS)
        columns |= {"covered": covered, "set_size": opinion.candidates.sum(1, dtype=np.int32)}
    if ablated_choices is None:
        ablated_choices = np.full(opinion.view_choice.shape, NOT_ABLATED, np.int32)
    matrices = {
        "top_classes": top.indices.int().numpy(),
        "top_probabilities": top.values.numpy(),
        "view_classes": opinion.view_choice.astype(np.int32),
        "view_uncertainty": opinion.view_uncertainty,
        "view_familiarity": opinion.view_familiarity,
        "view_distance": opinion.view_distance,
        "classes_without": ablated_choices,
    }
    return pa.table(columns | {name: to_list_array(matrix) for name, matrix in matrices.items()})


def build_reason_column(opinion: Opinion) -> pa.Array:
    """Convert only the strings of abstaining rows, which is faster than converting all."""
    return pc.replace_with_mask(
        pa.repeat("", len(opinion.abstain)), opinion.abstain, pa.array(opinion.reason[opinion.abstain], pa.string())
    )


def get_outcome_column(table: pa.Table, name: str) -> np.ndarray:
    """Return a column with shape (rows,), or (rows, width) for a list column."""
    values = table[name].combine_chunks()
    if pa.types.is_list(values.type):
        return np.asarray(values.flatten().to_numpy().reshape(len(table), -1))
    return np.asarray(values.to_numpy(zero_copy_only=False))


def map_class_codes(table: pa.Table, classes: np.ndarray, class_count: int) -> pa.Table:
    """Map the class codes of a model that was trained on `classes` to codes among all `class_count` classes."""
    lookup = np.r_[classes, -1].astype(np.int32)  # −1 stays −1
    for name in table.column_names:
        values = get_outcome_column(table, name) if "class" in name or name == "top_probabilities" else None
        if values is None:
            continue
        if name.startswith("top_"):  # pad to the width of the other folds' tables
            values = np.pad(values, ((0, 0), (0, min(TOP_CLASS_COUNT, class_count) - values.shape[1])))
        values = lookup[values] if "class" in name else values
        table = table.set_column(
            table.column_names.index(name), name, to_list_array(values) if values.ndim > 1 else [values]
        )
    return table


def select_ablation_rows(codes: np.ndarray, rows: np.ndarray, view_count: int) -> np.ndarray:
    """Return a class-balanced subset of the mask `rows`, of about MAX_ABLATED_ROWS rows at most."""
    selected = rows & (codes != UNKNOWN_CLASS) & (view_count > 1)
    if selected.sum() > MAX_ABLATED_ROWS:
        counts = np.bincount(codes[selected])
        quota = np.minimum(counts, max(1, compute_class_cap(counts, MAX_ABLATED_ROWS)))
        selected[selected.copy()] = sample_per_class(codes[selected], quota, create_rng(0, "ablation"))
    return selected


def predict_with_ablation(
    predict_proba: Callable[[list[Any]], np.ndarray], views: Sequence[Any], mask: np.ndarray
) -> np.ndarray:
    """Return (rows, views): the predicted class of each row in `mask` when that view is absent."""
    choices = np.full((len(mask), len(views)), NOT_ABLATED, np.int32)
    if mask.any():
        views = [view[np.flatnonzero(mask)] for view in views]
        for index, view in enumerate(views):
            choices[mask, index] = predict_proba([*views[:index], _make_absent_view(view), *views[index + 1 :]]).argmax(
                1
            )
    return choices


def _make_absent_view(view: Any) -> Any:
    if isinstance(view, np.ndarray):
        return np.full_like(view, np.nan)
    row_count = view.shape[0]
    csr_arrays = (
        np.full(row_count, np.nan, np.float32),
        np.zeros(row_count, np.int32),
        np.arange(row_count + 1, dtype=np.int32),
    )
    return sparse.csr_array(csr_arrays, shape=view.shape)


def to_list_array(matrix: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.int32), matrix.ravel())
