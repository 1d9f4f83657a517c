"""Batched explanation of a data set, and the feature importance in a run's report."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow.fs import FileType
from torch import Tensor

from tmlc_dist.data import Batch, MemorySource, Source, read_rows
from tmlc_dist.data.encoders.text import format_whole_text_name
from tmlc_dist.data.splitting.splits import compute_class_cap, group_rows_by_class, sample_per_class
from tmlc_dist.ensemble import serialization
from tmlc_dist.ensemble.explain import (
    Explanation,
    Importance,
    append_value_views,
    explain_batch,
    format_inexact_warning,
    sum_contributions,
)
from tmlc_dist.ensemble.explain.importance import add_stability, compute_ranks
from tmlc_dist.ensemble.model import Model
from tmlc_dist.errors import OutputError
from tmlc_dist.support import storage
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.workflows import scoring
from tmlc_dist.workflows.job import METRICS_FILE, Job

IMPORTANCE_FILE, ROWS_STEM, CONTRIBUTIONS_STEM, REPORT_FILE = "importance.csv", "rows", "contributions", "report.html"
SAMPLE_ROWS = 1000  # for a run's importance.csv, and for each fold's model
MAX_IMPORTANCE_ROWS, MIN_FEATURES_PER_CLASS = 100_000, 20  # in a run's importance.csv
MIN_TERM_ROW_COUNT = 3  # a rarer word could be a person's name, which a report must not disclose
_OUTPUT_FILES = [
    IMPORTANCE_FILE,
    *(f"{name}.{suffix}" for name in (ROWS_STEM, CONTRIBUTIONS_STEM) for suffix in ("parquet", "csv")),
]


@dataclass(frozen=True)
class ExplanationSummary:
    """Aggregate statistics of a directory of explanations."""

    importance: pa.Table
    view_means: dict[str, float]  # each view's mean contribution
    warnings: list[str]


def check_destination(directory: str, overwrite: bool, input_paths: list[str]) -> None:
    if storage.has_entry(f"{directory}/{METRICS_FILE}"):
        raise OutputError(
            f"{directory} is a run directory, which has a report. Choose a new directory, such as "
            f"{directory}/explained."
        )
    if storage.get_file_type(*storage.resolve_location(directory)) == FileType.File:
        raise OutputError(f"{directory} is a file. --out takes a directory.")
    for name in _OUTPUT_FILES:
        scoring.check_destination(f"{directory}/{name}", overwrite, input_paths)
    if storage.has_entry(f"{directory}/{REPORT_FILE}") and not (
        overwrite and storage.has_entry(f"{directory}/{IMPORTANCE_FILE}")
    ):
        raise OutputError(
            f"{directory} already holds a {REPORT_FILE} that explains no model. Choose another directory."
        )


def write_explanations(
    run_directory: str,
    model: Model,
    source: Source,
    prior: Tensor | None,
    mapper: scoring.Mapper,
    directory: str,
    suffix: str,
    top_count: int | None,
) -> ExplanationSummary:
    """Write each row's prediction, its `top_count` largest contributions, and the feature importance."""
    ids, importance, choices = pa.array(source.get_ids()), Importance(model), []
    row_count, inexact_count, view_sums = 0, 0, np.zeros(len(model.schema))
    with (
        scoring.open_table_writer(f"{directory}/{ROWS_STEM}.{suffix}") as write_rows,
        scoring.open_table_writer(f"{directory}/{CONTRIBUTIONS_STEM}.{suffix}") as write_contributions,
    ):
        for packed_chunks in mapper(append_value_views(source), partial(_explain_as_table, model, prior, top_count)):
            for chunk_index in range(len(packed_chunks)):
                rows, contributions, sums = (
                    pa.Table.from_struct_array(column[chunk_index].values) for column in packed_chunks.columns
                )
                choices.append(rows["choice"].to_numpy().astype(np.int32))
                importance.add_batch(choices[-1], sums)
                inexact_count += rows["inexact"].to_numpy().sum()
                view_sums += [rows[f"view_{view.name}"].to_numpy().sum(dtype=np.float64) for view in model.schema]
                chunk_ids, row_count = ids[row_count : row_count + len(rows)], row_count + len(rows)
                write_rows(rows.drop_columns(["choice", "inexact"]).add_column(0, "id", chunk_ids))
                write_contributions(contributions.set_column(0, "id", chunk_ids.take(contributions["row"])))
    table = importance.to_table()
    if fold_directories := _list_fold_directories(run_directory):
        sampled_rows = _sample_row_indices(np.concatenate(choices), model.config.seed, shuffle=True)
        table = _add_fold_stability(table, fold_directories, source, _read_rows_with_texts(source, sampled_rows))
    for name in set(_OUTPUT_FILES[1:]) - {f"{ROWS_STEM}.{suffix}", f"{CONTRIBUTIONS_STEM}.{suffix}"}:
        storage.remove_path(f"{directory}/{name}")  # left by an earlier explanation in the other format
    with scoring.open_table_writer(f"{directory}/{IMPORTANCE_FILE}") as write_importance:
        write_importance(table)
    view_means = {view.name: float(total / row_count) for view, total in zip(model.schema, view_sums, strict=True)}
    return ExplanationSummary(table, view_means, _collect_warnings(importance, table, inexact_count))


def _explain_as_table(model: Model, prior: Tensor | None, top_count: int | None, batch: Batch) -> pa.Table:
    """Pack the three tables of each chunk of `batch` into one row, because a mapper returns a single table."""
    packed_chunks = [
        (_build_row_table(explanation), explanation.to_arrow(top_count), sum_contributions(explanation))
        for explanation in explain_batch(model, batch, prior)
    ]
    return pa.table([_pack_tables(tables) for tables in zip(*packed_chunks, strict=True)], ["rows", "largest", "sums"])


def _pack_tables(tables: tuple[pa.Table, ...]) -> pa.Array:
    combined = pa.concat_tables(tables)
    structs = pa.StructArray.from_arrays(
        [column.combine_chunks() for column in combined.columns], combined.column_names
    )
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, tables)]), structs)


def _build_row_table(explanation: Explanation) -> pa.Table:
    names = ("prediction", "runner_up", "score", "base", "choice", "inexact")
    views = zip(explanation.features, explanation.view_contributions.T, strict=True)
    return pa.table(
        {name: getattr(explanation, name) for name in names} | {f"view_{name}": values for name, values in views}
    )


def _collect_warnings(importance: Importance, table: pa.Table, inexact_count: int) -> list[str]:
    model, messages = importance.model, []
    if unpredicted_classes := model.classes[importance.row_counts == 0].tolist():
        examples = ", ".join(map(repr, unpredicted_classes[:5])) + ", ..." * (len(unpredicted_classes) > 5)
        messages.append(
            f"No row was predicted as {len(unpredicted_classes):,} of the classes ({examples}), so "
            f"they have no importance."
        )
    whole_text_names = pa.array(
        [format_whole_text_name(view.columns[0]) for view in model.schema if view.holds_counts], pa.string()
    )
    if pc.any(pc.is_in(table["feature"], whole_text_names)).as_py():
        messages.append(
            "Converted data holds no text, so its words cannot be named. Explain the original file for them."
        )
    if inexact_count:
        messages.append(format_inexact_warning(inexact_count))
    return messages


def write_run_importance(job: Job) -> None:
    """Write a finished run's importance.csv, from a sample of its training rows."""
    training = np.flatnonzero(job.task.train)
    if any(view.holds_counts for view in job.source.schema):
        # One row per group, of its rarest class, so that `MIN_TERM_ROW_COUNT` counts groups.
        codes = job.task.codes[training]
        by_rarity = training[np.argsort(np.bincount(codes)[codes], kind="stable")]
        training = np.sort(by_rarity[np.unique(job.task.groups[by_rarity], return_index=True)[1]])
    # For large data, taking the first rows of each class avoids a full pass.
    batch = _read_rows_with_texts(
        job.source, training[_sample_row_indices(job.task.codes[training], job.config.seed, shuffle=job.is_small)]
    )
    model = serialization.load_model(job.directory)
    table = Importance.from_explanations(model, explain_batch(model, batch)).to_table(MIN_TERM_ROW_COUNT)
    table = table.filter(
        compute_ranks(table)[0] < max(MIN_FEATURES_PER_CLASS, MAX_IMPORTANCE_ROWS // len(model.classes))
    )
    if fold_directories := _list_fold_directories(job.directory):
        table = _add_fold_stability(table, fold_directories, job.source, batch, MIN_TERM_ROW_COUNT)
    with scoring.open_table_writer(f"{job.directory}/{IMPORTANCE_FILE}") as write_importance:
        write_importance(table)


def _list_fold_directories(run_directory: str) -> list[str]:
    names = storage.list_names(f"{run_directory}/folds") if storage.has_entry(f"{run_directory}/folds") else []
    directories = [f"{run_directory}/folds/{name}" for name in names if name.isdigit()]
    return directories if len(directories) > 1 else []  # a single one is the holdout of the latest rows


def _add_fold_stability(
    table: pa.Table, fold_directories: list[str], source: Source, batch: Batch, min_term_rows: int = 0
) -> pa.Table:
    """Add `stability` to `table` by explaining `batch` with each fold's model and that model's categories."""
    view_count, tables = len(source.schema), []
    rows = MemorySource(source.name, source.schema, batch.views[:view_count])
    for model in map(serialization.load_model, fold_directories):
        batches = (
            Batch(
                0, fold_batch.views + [texts[fold_batch.start : fold_batch.stop] for texts in batch.views[view_count:]]
            )
            for fold_batch in rows.align_to(model.schema).iter_batches()
        )
        explanations = (explanation for fold_batch in batches for explanation in explain_batch(model, fold_batch))
        tables.append(Importance.from_explanations(model, explanations).to_table(min_term_rows))
    return add_stability(table, tables)


def _sample_row_indices(codes: np.ndarray, seed: int, shuffle: bool) -> np.ndarray:
    """Return at most `SAMPLE_ROWS` ascending row indices, capping the largest classes first."""
    counts = np.bincount(codes)
    quota = np.minimum(counts, max(1, compute_class_cap(counts, SAMPLE_ROWS)))
    quota[np.argsort(-counts, kind="stable")[SAMPLE_ROWS:]] = 0
    if shuffle:
        return np.flatnonzero(sample_per_class(codes, quota, create_rng(seed, "importance")))
    return np.sort(
        np.concatenate([rows[:count] for rows, count in zip(group_rows_by_class(codes), quota, strict=False)])
    )


def _read_rows_with_texts(source: Source, rows: np.ndarray) -> Batch:
    """Read the views of `rows`, followed by their raw texts."""
    return Batch(0, read_rows(append_value_views(source), rows))
