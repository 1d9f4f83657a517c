"""Evaluation of a model on labelled rows that it was not trained on."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tmlc_dist.data import Batch, Source
from tmlc_dist.data.splitting.fingerprints import hash_views
from tmlc_dist.data.splitting.grouping import find_copy_groups
from tmlc_dist.data.splitting.splits import encode_labels, require_known_labels
from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.replaced_cells import REPLACED_FEATURES, count_by_feature, list_replaced_features
from tmlc_dist.metrics.classification import Metrics, compute_metrics
from tmlc_dist.metrics.outcomes import (
    build_outcome_table,
    get_outcome_column,
    predict_with_ablation,
    select_ablation_rows,
    to_list_array,
)
from tmlc_dist.uncertainty.drift import DRIFT_FIELDS, DriftDetector
from tmlc_dist.uncertainty.policy import Policy
from tmlc_dist.workflows.scoring import Mapper
from tmlc_dist.workflows.training_rows import NO_EXCLUDED_ROWS, TrainingRowIndex


def select_rows_to_score(
    source: Source, classes: np.ndarray, allow_one_unknown_class: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the predefined test rows, or else of all rows; and the class codes of all rows.

    Raises `DataError` if no label is in `classes`, unless `allow_one_unknown_class` is set and all labels are equal.
    """
    labels, test = source.get_labels(), source.get_test_mask()
    codes, rows = encode_labels(labels, classes), np.ones(len(labels), bool) if test is None else test
    if not (allow_one_unknown_class and len(set(labels[rows].tolist())) == 1):
        require_known_labels(source, labels[rows], codes[rows], classes)
    return rows, codes


def evaluate_model(
    model: Model,
    source: Source,
    policy: Policy,
    mapper: Mapper,
    training_rows: TrainingRowIndex | None = None,
    calibration_rows: TrainingRowIndex | None = None,
) -> Metrics:
    """Return the metrics of the rows of `source` that do not overlap with `training_rows`.

    `calibration_rows` are left out too, unless no other row remains.
    """
    rows, codes = select_rows_to_score(source, model.classes, allow_one_unknown_class=True)
    ablated = select_ablation_rows(codes, rows, len(model.schema))
    table = pa.concat_tables(mapper(source, partial(_score_batch, model, policy, codes, ablated)))
    hashes, excluded_counts = get_outcome_column(table, "hashes"), NO_EXCLUDED_ROWS
    if training_rows:
        overlap = training_rows.find_overlap(source, hashes)
        rows, excluded_counts = overlap.select_unseen_rows(rows, source.name), overlap.count_by_cause(rows)
    warnings = []
    if calibration_rows:
        is_calibration_row = rows & calibration_rows.find_overlap(source, hashes).copies
        if source.has_ids:  # an equal row with another id is another event
            is_calibration_row &= calibration_rows.match_ids(source) >= 0
        if (rows & ~is_calibration_row).any():
            rows, excluded_counts = (
                rows & ~is_calibration_row,
                excluded_counts | {"calibration": int(is_calibration_row.sum())},
            )
        else:
            warnings.append("The model was calibrated on these rows, so they cannot confirm its stated rates.")
    groups = find_copy_groups(source, hashes, bool(training_rows and training_rows.coarse))
    metrics = summarize_with_drift(model, table.filter(rows), groups[rows], policy)
    return metrics | {"folds": None, "left_out": excluded_counts, "warnings": metrics["warnings"] + warnings}


def _score_batch(model: Model, policy: Policy, codes: np.ndarray, ablated: np.ndarray, batch: Batch) -> pa.Table:
    rows = slice(batch.start, batch.stop)
    table = score_rows(model, policy, batch.views, codes[rows], ablated[rows])
    return table.append_column("hashes", to_list_array(hash_views(batch.views)))


def score_rows(
    model: Model, policy: Policy, views: Sequence[Any], true_codes: np.ndarray, ablated: np.ndarray
) -> pa.Table:
    """Return the outcome table of `views`. Rows in the mask `ablated` are also predicted without each view."""
    ablated_predictions = predict_with_ablation(partial(model.predict_probability, policy=policy), views, ablated)
    opinion = model.predict_opinion(views, policy)
    replaced = list_replaced_features(model.schema, model.transforms, views, opinion.filled_cells)
    return build_outcome_table(opinion, true_codes, ablated_predictions).append_column(REPLACED_FEATURES, replaced)


def summarize_with_drift(model: Model, table: pa.Table, groups: np.ndarray, policy: Policy) -> Metrics:
    """Return the metrics of the outcome `table`, with drift warnings."""
    drift = DriftDetector(model.schema, policy)
    drift.add_batch(*(get_outcome_column(table, name) for name in DRIFT_FIELDS))
    return compute_metrics(model, table, groups, policy) | {
        "filled_cells_by_feature": count_by_feature(model.schema, table),
        "warnings": drift.format_warnings(),
    }
