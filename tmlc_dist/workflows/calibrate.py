"""Calibration of a run on new labelled rows, into a new run directory."""

from tmlc_dist.data import Source
from tmlc_dist.data.splitting.fingerprints import hash_source
from tmlc_dist.data.splitting.grouping import find_copy_groups
from tmlc_dist.ensemble import serialization
from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.recalibration import recalibrate_model
from tmlc_dist.errors import DataError
from tmlc_dist.support import storage
from tmlc_dist.workflows.evaluation import select_rows_to_score
from tmlc_dist.workflows.training_rows import CALIBRATION_ROWS_FILE, NO_EXCLUDED_ROWS, TrainingRowIndex

_COPIED_FILES = ("config.yaml", "data.yaml")  # the metrics and the report describe the earlier calibration


def calibrate_run(
    model: Model, source: Source, training_rows: TrainingRowIndex | None, run_directory: str, output_directory: str
) -> tuple[Model, dict[str, int]]:
    """Write `output_directory`. Return the calibrated model, and the counts of the excluded rows by cause."""
    rows, codes = select_rows_to_score(source, model.classes)
    hashes, excluded_counts = hash_source(source), NO_EXCLUDED_ROWS
    if training_rows:
        overlap = training_rows.find_overlap(source, hashes)
        rows, excluded_counts = rows & ~overlap.copies & ~overlap.same_group, overlap.count_by_cause(rows)
        if not rows.any():
            raise DataError(
                f"The model was trained on every row of {source.name}, or on other rows of their groups. Calibrate on "
                "new labelled rows."
            )
    groups = find_copy_groups(source, hashes, bool(training_rows and training_rows.coarse))
    calibrated = recalibrate_model(model, source, rows, codes, groups)
    try:
        for name in _COPIED_FILES:
            if storage.has_entry(f"{run_directory}/{name}"):
                storage.write_bytes(f"{output_directory}/{name}", storage.read_bytes(f"{run_directory}/{name}"))
        if training_rows:
            training_rows.write(output_directory)
        TrainingRowIndex.from_source(source, hashes, rows).write(output_directory, CALIBRATION_ROWS_FILE)
        serialization.save_model(calibrated, f"{output_directory}/model")  # last: without it, no command opens the run
    except BaseException:
        storage.remove_path(output_directory)
        raise
    return calibrated, excluded_counts
