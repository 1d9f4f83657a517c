"""Replacing a model's held-out cases with new labelled rows. The members and their weights do not change."""

import logging
from dataclasses import replace

import numpy as np
import torch

from tmlc_dist.data import Source
from tmlc_dist.data.joining.derived_sources import read_rows
from tmlc_dist.data.names import format_list
from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, compute_class_cap, sample_per_class
from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.pattern_fitting import fit_patterns, sample_case_indices
from tmlc_dist.errors import ConfigError, DataError
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.held_out import HeldOutCases, compute_balanced_weights, compute_view_support

log = logging.getLogger(__name__)
MIN_CALIBRATION_ROWS = 20
MAX_CALIBRATION_ROWS, MAX_CALIBRATION_FLOATS = 20_000, 2**22  # the cases are stored in the model


def recalibrate_model(model: Model, source: Source, rows: np.ndarray, codes: np.ndarray, groups: np.ndarray) -> Model:
    """Return a copy of `model`, calibrated on the mask `rows` of `source`. `codes` and `groups` cover all its rows."""
    if model.calibration is None:
        raise ConfigError(
            "This model has no calibration to refit, since its evidence is used as published. Train with the default "
            "recipe and method."
        )
    if unknown_count := int((rows & (codes == UNKNOWN_CLASS)).sum()):
        log.info(f"{unknown_count:,} row(s) are of classes that the model never saw, and are left out.")
    selected = rows & (codes != UNKNOWN_CLASS)
    max_rows = min(MAX_CALIBRATION_ROWS, MAX_CALIBRATION_FLOATS // len(model.classes))
    if selected.sum() > max_rows:
        counts = np.bincount(codes[selected])
        quota = np.minimum(counts, max(1, compute_class_cap(counts, max_rows)))
        selected[selected.copy()] = sample_per_class(codes[selected], quota, create_rng(model.config.seed, "calibrate"))
    _require_enough_rows(source.name, codes[selected])
    cases = _score_cases(model, source, selected, codes, groups)
    cases = cases.select_cases(cases.discount.any(0))
    _require_enough_rows(source.name, cases.truth.numpy())
    if missing := np.delete(model.classes, cases.truth.unique().numpy()).tolist():
        log.warning(
            f"{source.name} has no row of {len(missing):,} of the model's classes ({format_list(missing, 5)}), so the "
            "stated rates do not cover them."
        )
    calibration = Calibration.fit(replace(cases, weights=compute_balanced_weights(cases.truth, len(model.classes))))
    model = replace(model, calibration=replace(calibration, is_external=torch.tensor(True)))
    if model.patterns:
        indices = sample_case_indices(model)
        model.patterns = fit_patterns(model, indices, read_rows(source, cases.rows[indices].numpy()))
    return model


def _require_enough_rows(source_name: str, codes: np.ndarray) -> None:
    if (class_count := len(np.unique(codes))) < 2 or len(codes) < MIN_CALIBRATION_ROWS:
        raise DataError(
            f"{source_name} has {len(codes):,} new row(s) with a usable view, in {class_count:,} of the model's "
            f"classes. Calibration needs at least {MIN_CALIBRATION_ROWS} rows in two classes. Label more rows."
        )


def _score_cases(model: Model, source: Source, mask: np.ndarray, codes: np.ndarray, groups: np.ndarray) -> HeldOutCases:
    outputs = []
    for batch in source.iter_batches():
        if len(rows := np.flatnonzero(mask[batch.start : batch.stop])):
            for output in map(model.compute_evidence, model.iter_chunks([view[rows] for view in batch.views])):
                support = compute_view_support(output.evidence)
                outputs.append((output.consensus, output.discount, output.distance, support))
    consensus, discount, distance, support = (torch.cat(parts, 1) for parts in zip(*outputs, strict=True))
    truth, case_rows, case_groups = (torch.from_numpy(x[mask]).long() for x in (codes, np.arange(len(mask)), groups))
    return HeldOutCases(
        consensus, discount, distance, support, truth, torch.ones(len(truth)), case_rows, case_groups, truth < 0
    )
