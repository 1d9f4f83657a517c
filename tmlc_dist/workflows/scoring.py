"""Batched prediction over a data set."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tmlc_dist.data import Batch, Source, create_parquet_writer
from tmlc_dist.data.formats.files import File, list_files
from tmlc_dist.data.spec import to_string_list
from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.predictions import build_prediction_table
from tmlc_dist.ensemble.rate_drift import RateDriftDetector
from tmlc_dist.ensemble.replaced_cells import REPLACED_FEATURES, count_by_feature, list_replaced_features
from tmlc_dist.errors import OutputError
from tmlc_dist.metrics.outcomes import get_outcome_column, to_list_array
from tmlc_dist.support import storage
from tmlc_dist.support.spreadsheet import escape_formulas
from tmlc_dist.support.torch_state import create_parallel_map
from tmlc_dist.uncertainty.drift import DRIFT_FIELDS, DriftDetector
from tmlc_dist.uncertainty.policy import Policy

# Applies a function to each batch of a source, locally or on a cluster, and yields the results in order.
type Mapper = Callable[[Source, Callable[[Batch], pa.Table]], Iterator[pa.Table]]
CHUNK_ROWS, MAX_SECTION_ROWS = 2**14, 2**16  # a section's results are buffered until they are yielded
TABLE_SUFFIXES, ANNDATA_SUFFIXES = (".parquet", ".csv"), (".h5ad", ".h5mu")
# Returned with each batch, but not written. A batch's first row holds its rate counts.
_SUMMARY_COLUMNS = [REPLACED_FEATURES, "rate_counts", "view_familiarity", "view_distance"]


@dataclass
class PredictionSummary:
    """Aggregate statistics of a predictions file."""

    reasons: Counter[str]  # row counts by abstention reason
    drift: DriftDetector
    rate_drift: RateDriftDetector
    rate_counts: np.ndarray
    filled_cells: Counter[str] = field(default_factory=Counter)  # by feature name


def map_locally(source: Source, map_batch: Callable[[Batch], pa.Table]) -> Iterator[pa.Table]:
    """Apply `map_batch` to chunks of `source`, one chunk per core, which scales better than intra-op threading.

    If the source has small sections, each thread also reads its section. Otherwise the calling thread reads them all.
    """

    def iter_chunks(start: int, stop: int) -> Iterator[Batch]:
        for batch in source.iter_batches(start, stop):
            for offset in range(0, batch.views[0].shape[0], CHUNK_ROWS):
                yield Batch(batch.start + offset, [view[offset : offset + CHUNK_ROWS] for view in batch.views])

    sections = source.split_into_sections(0, source.n_rows, min(CHUNK_ROWS, source.batch_rows) / 2)
    has_small_sections = len(sections) > 1 and max(stop - start for start, stop in sections) <= MAX_SECTION_ROWS
    with create_parallel_map() as parallel_map:
        # Text encoders are not thread-safe.
        if has_small_sections and not any(view.dedicated_encoder for view in source.schema):
            yield from chain.from_iterable(
                parallel_map(lambda section: list(map(map_batch, iter_chunks(*section))), sections)
            )
        else:
            yield from parallel_map(map_batch, iter_chunks(0, source.n_rows))


def check_destination(
    location: str,
    overwrite: bool,
    input_paths: list[str],
    suffixes: tuple[str, ...] = TABLE_SUFFIXES + ANNDATA_SUFFIXES,
) -> None:
    if PurePosixPath(location).suffix.lower() not in suffixes:
        choices = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise OutputError(f"Cannot infer the format of {location}. End its name in {choices}.")
    if not storage.has_entry(location):
        return
    if any(storage.is_contained_in(location, path) for path in input_paths):
        raise OutputError(f"{location} is part of the input. Choose an --out that lies outside --data.")
    if not overwrite:
        raise OutputError(f"{location} already exists. Choose another path, or pass --overwrite.")


@contextmanager
def open_table_writer(location: str) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends tables to a parquet or CSV file. The file is committed on exit."""
    storage.remove_partial_files(location)
    as_csv, writer = location.lower().endswith(".csv"), None
    with storage.open_atomic_writer(location) as stream, ExitStack() as stack:

        def append_table(table: pa.Table) -> None:
            nonlocal writer
            if writer is None:
                writer = stack.enter_context(
                    (pa.csv.CSVWriter if as_csv else create_parquet_writer)(stream, table.schema)
                )
            writer.write_table(pa.table(list(map(escape_formulas, table)), table.column_names) if as_csv else table)

        yield append_table


def write_predictions(model: Model, source: Source, policy: Policy, mapper: Mapper, location: str) -> PredictionSummary:
    """Write one row per input row, in input order."""
    storage.remove_partial_files(location)
    as_csv, as_anndata = location.lower().endswith(".csv"), location.lower().endswith(ANNDATA_SUFFIXES)
    ids, rate_drift = pa.array(source.get_ids()), RateDriftDetector(model, policy)
    summary = PredictionSummary(Counter(), DriftDetector(model.schema, policy), rate_drift, rate_drift.create_counts())

    def iter_tables() -> Iterator[pa.Table]:
        row_offset = 0
        for table in mapper(source, partial(_predict_batch, model, policy, rate_drift, as_csv or as_anndata)):
            summary.reasons.update(
                {item["values"]: item["counts"] for item in pc.value_counts(table["reason"]).to_pylist()}
            )
            summary.filled_cells.update(count_by_feature(model.schema, table))
            summary.drift.add_batch(*(get_outcome_column(table, name) for name in DRIFT_FIELDS))
            rate_counts = pc.list_flatten(table["rate_counts"]).to_numpy()
            summary.rate_counts += rate_counts.reshape(-1, len(summary.rate_counts)).sum(0)
            table = table.drop_columns(_SUMMARY_COLUMNS).add_column(0, "id", ids[row_offset : row_offset + len(table)])
            row_offset += len(table)
            yield pa.table([escape_formulas(values) for values in table], table.column_names) if as_csv else table

    if as_anndata:
        from tmlc_dist.data.formats.anndata_output import write_annotated_copy  # imports pandas and h5py

        file, is_only_table = _find_file_to_copy(source, location)
        write_annotated_copy(file, pa.concat_tables(iter_tables()).to_pandas().set_index("id"), is_only_table, location)
        return summary
    remaining_tables = iter_tables()
    first_table = next(remaining_tables)
    # Dictionary encoding and compression of probabilities gain nothing, and cost more than the prediction.
    parquet_options = {
        "use_dictionary": ["prediction", "reason"],
        "compression": {"id": "snappy"},
        "write_statistics": False,
    }
    with (
        storage.open_atomic_writer(location) as stream,
        pa.csv.CSVWriter(stream, first_table.schema)
        if as_csv
        else create_parquet_writer(stream, first_table.schema, **parquet_options) as writer,
    ):
        for table in chain([first_table], remaining_tables):
            writer.write_table(table)
    return summary


def _find_file_to_copy(source: Source, location: str) -> tuple[File, bool]:
    """Return the input file with the suffix of `location`, and whether its `obs` has exactly the rows of `source`."""
    suffix, entries = PurePosixPath(location).suffix.lower(), source.resolved_spec.files if source.resolved_spec else []
    files = {
        file.location: file for entry in entries for path in to_string_list(entry.path) for file in list_files(path)
    }
    matching = [file for file in files.values() if suffix in PurePosixPath(file.base_name.lower()).suffixes]
    if len(matching) != 1:
        raise OutputError(
            f"An --out that ends in {suffix} is a copy of the one {suffix} file in --data, but {source.name} has "
            f"{len(matching)}. Use the input's suffix, or .parquet or .csv."
        )
    return matching[0], len(files) == 1 and suffix == ".h5ad"


def _predict_batch(
    model: Model, policy: Policy, rate_drift: RateDriftDetector, as_text: bool, batch: Batch
) -> pa.Table:
    opinion = model.predict_opinion(batch.views, policy)
    table = build_prediction_table(model, opinion, as_text)
    for name in _SUMMARY_COLUMNS[2:]:
        table = table.append_column(name, to_list_array(getattr(opinion, name)))
    counts = rate_drift.count_batch(batch.views, opinion.choice)
    offsets = np.minimum(np.arange(len(table) + 1, dtype=np.int32), 1) * len(counts)
    table = table.append_column("rate_counts", pa.ListArray.from_arrays(offsets, counts))
    replaced = list_replaced_features(model.schema, model.transforms, batch.views, opinion.filled_cells)
    return table.append_column(REPLACED_FEATURES, replaced)
