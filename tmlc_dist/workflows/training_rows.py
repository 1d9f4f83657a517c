"""An index of a run's training rows, used to exclude them from evaluation.

It is stored in the run directory and not in `model/`, because the hashes reveal whether a given row was trained on.
"""

import json
import posixpath
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmlc_dist.data import Source, read_table, write_table
from tmlc_dist.data.source import SINGLETON_GROUP_FORMAT
from tmlc_dist.data.splitting.fingerprints import ABSENT_HASH, combine_view_hashes, has_chance_duplicates
from tmlc_dist.data.splitting.grouping import add_event_times, read_event_times
from tmlc_dist.data.splitting.near_duplicates import RowSketcher
from tmlc_dist.data.splitting.time_order import read_timestamps
from tmlc_dist.errors import DataError, ModelError, StorageError
from tmlc_dist.support import storage

TRAINING_ROWS_FILE, CALIBRATION_ROWS_FILE = "training_rows.parquet", "calibration_rows.parquet"
NO_EXCLUDED_ROWS = {"copies": 0, "same_group": 0}
MIN_ID_AGREEMENT = 0.9  # fraction of the rows with a training id that must also have that row's features
MIN_RECURRING_FRACTION = 0.02  # of the training rows, for equal features to count as recurring events
_END_QUANTILES, _MIN_LATER_FRACTION = (0.9, 1.0), 0.75


@dataclass(frozen=True)
class TrainingOverlap:
    """Masks of the rows that must be excluded from evaluation, by cause."""

    copies: np.ndarray  # training rows, or copies of them
    same_group: np.ndarray  # other rows of a group that was trained on

    def select_unseen_rows(self, rows: np.ndarray, source_name: str) -> np.ndarray:
        """Return the mask `rows` without the overlapping rows. Raises `DataError` if none remains."""
        if (unseen := rows & ~self.copies & ~self.same_group).any():
            return unseen
        if (rows & self.same_group).any():
            raise DataError(
                f"Every row of {source_name} belongs to a group that the model was trained on, so none can test it. "
                "Use rows of other groups. If the files reuse ids for different groups, renumber them, or pass "
                "--group none."
            )
        raise DataError(
            f"The model was trained on every row of {source_name}, so none can test it. Use other rows, or train with "
            "--folds 5, which scores every row by a model that was not trained on it."
        )

    def count_by_cause(self, rows: np.ndarray) -> dict[str, int]:
        return {cause: int((mask & rows).sum()) for cause, mask in vars(self).items()}


@dataclass(frozen=True)
class TrainingRowIndex:
    hashes: np.ndarray  # (rows, views)
    ids: pa.Array  # strings, like `groups`, because files store them with different types
    groups: pa.Array | None
    coarse: bool  # the result of `has_chance_duplicates`
    times: np.ndarray | None  # from `read_event_times`. Runs of version 0.2 have none
    end_times: tuple[float, ...] = ()  # of the time column, if any: its `_END_QUANTILES`

    @staticmethod
    def from_source(source: Source, hashes: np.ndarray, rows: np.ndarray) -> TrainingRowIndex:
        """Index the rows in the mask `rows`. `hashes` is `hash_source(source)`."""
        groups, times, timestamps = source.get_groups(), read_event_times(source), read_timestamps(source)
        return TrainingRowIndex(
            hashes[rows],
            _to_string_array(source.get_ids()[rows]),
            None if groups is None else _to_string_array(groups[rows]),
            has_chance_duplicates(source, combine_view_hashes(hashes)),
            None if times is None else times[rows],
            () if timestamps is None else tuple(np.quantile(timestamps[rows], _END_QUANTILES, method="lower").tolist()),
        )

    def find_overlap(self, source: Source, hashes: np.ndarray) -> TrainingOverlap:
        """Find the indexed rows and groups in `source`, which must have the model's views."""
        copies = self._find_copies(source, hashes)
        groups, same_group = source.get_groups(), np.zeros(len(hashes), bool)
        if groups is not None and self.groups is not None:
            # Rows without a group are named by row number, which does not relate rows of different files.
            stated = self.groups.filter(pc.invert(pc.match_like(self.groups, SINGLETON_GROUP_FORMAT.format("%"))))
            same_group = pc.is_in(_to_string_array(groups), stated).to_numpy(zero_copy_only=False)
        return TrainingOverlap(copies, same_group & ~copies & ~self.find_later_rows(source, ~copies))

    def find_later_rows(self, source: Source, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the `rows` that follow the training period: the events that a model is used on.

        Periods overlap a little where events are recorded late, so all `rows` count if most of them follow it.
        """
        if not (self.end_times and rows.any()) or (timestamps := read_timestamps(source)) is None:
            return np.zeros_like(rows)
        recent_time, last_time = self.end_times
        return (
            rows if (timestamps[rows] > recent_time).mean() > _MIN_LATER_FRACTION else rows & (timestamps > last_time)
        )

    def _find_copies(self, source: Source, hashes: np.ndarray) -> np.ndarray:
        """A copy has a training row's features and time. Where those do not identify a row, it has its id too."""
        shared_views = (hashes != ABSENT_HASH).any(0)  # excludes a view that no row has, as with --absent
        training, queries = combine_view_hashes(self.hashes[:, shared_views]), combine_view_hashes(hashes)
        is_ambiguous = self.coarse or (
            not shared_views.all()
            and _count_distinct(training) < 0.99 * _count_distinct(combine_view_hashes(self.hashes))
        )
        matches = self.match_ids(source)
        by_id = (matches >= 0) & (training[matches] == queries)
        ids_agree = by_id.sum() >= MIN_ID_AGREEMENT * (matches >= 0).sum()
        times = None if self.times is None else read_event_times(source)
        if times is not None:
            training, queries = add_event_times(training, self.times), add_event_times(queries, times)
        if not ids_agree:  # the ids match by chance, as row numbers do
            by_id &= source.has_ids and training[matches] == queries
        by_hash = np.isin(queries, training) & (queries != ABSENT_HASH)
        if is_ambiguous or not (by_hash & ~by_id).any():
            return np.asarray(by_id)
        may_recur = source.has_ids or times is None  # without ids, features and time are all that identifies an event
        if may_recur and _has_recurring_events(training, queries[~by_id], source.has_ids):
            by_hash &= _has_identifying_features(source)
        return np.asarray(by_id | by_hash)

    def match_ids(self, source: Source) -> np.ndarray:
        """Return, for each row of `source`, the index of the training row with its id, or −1."""
        return np.asarray(pc.index_in(_to_string_array(source.get_ids()), self.ids).fill_null(-1))

    @property
    def duplicate_fraction(self) -> float:
        """The fraction of the training rows that repeat an earlier row's features and time."""
        return 1 - _count_distinct(add_event_times(combine_view_hashes(self.hashes), self.times)) / len(self.hashes)

    def write(self, directory: str, file_name: str = TRAINING_ROWS_FILE) -> None:
        hashes = pa.FixedSizeListArray.from_arrays(self.hashes.ravel(), self.hashes.shape[1])
        columns = {"id": self.ids, "hashes": hashes, "group": self.groups, "time": self.times}
        columns = {name: values for name, values in columns.items() if values is not None}
        metadata = {"coarse": str(self.coarse), "end_times": json.dumps(self.end_times)}
        with storage.open_atomic_writer(f"{directory}/{file_name}") as stream:
            write_table(pa.table(columns, metadata=metadata), stream, use_dictionary=["group"])

    @staticmethod
    def read(location: str, file_name: str = TRAINING_ROWS_FILE) -> TrainingRowIndex | None:
        """Read from a run directory or its `model` subdirectory. None for a model that was saved without a run."""
        directory = storage.to_absolute(location)
        if posixpath.basename(directory) == "model" and not storage.has_entry(f"{directory}/{file_name}"):
            directory = posixpath.dirname(directory)
        if not storage.has_entry(path := f"{directory}/{file_name}"):
            return None
        try:
            with storage.translate_errors(path):
                table = read_table(path)
        except StorageError:
            raise
        except (OSError, pa.ArrowException) as error:
            raise ModelError(f"{path} is damaged ({error}). Restore it from a backup, or remove it.") from error
        ids, hashes = table["id"].combine_chunks(), table["hashes"].combine_chunks().flatten().to_numpy()
        groups = table["group"].combine_chunks() if "group" in table.column_names else None
        times = table["time"].to_numpy() if "time" in table.column_names else None
        coarse = table.schema.metadata[b"coarse"] == b"True"
        end_times = tuple(json.loads(table.schema.metadata.get(b"end_times", b"[]")))
        return TrainingRowIndex(hashes.reshape(len(ids), -1), ids, groups, coarse, times, end_times)


def _has_recurring_events(training: np.ndarray, queries: np.ndarray, has_new_ids: bool) -> bool:
    """Whether the `queries` that equal a `training` hash are explained as new events with recurring features.

    Let N₁ and N₂ count the hashes that occur once and twice in N training rows. Among the queries with a training hash,
    the fraction that has one of the former is 2·N₂/(N − N₁) for new events (Good-Turing), and N₁/N for renumbered or
    shuffled training rows. If the observed count is consistent with both, `has_new_ids` decides.
    """
    values, counts = np.unique(training, return_counts=True)
    if 1 - len(values) / len(training) < MIN_RECURRING_FRACTION:
        return False
    match_count, unique_count = np.isin(queries, values).sum(), (counts == 1).sum()
    if_new = match_count * 2 * (counts == 2).sum() / (len(training) - unique_count)
    if_copies = match_count * unique_count / len(training)
    observed = np.isin(queries, values[counts == 1]).sum()
    if observed < min(if_copies - 3 * np.sqrt(if_copies), (if_new + if_copies) / 2):
        return True
    return has_new_ids and bool(observed <= if_new + 4 * np.sqrt(if_new + 1))


def _has_identifying_features(source: Source) -> bool:
    """Whether `source` has continuous features, in which different events are not equal. Embeddings recur with text."""
    sketcher = RowSketcher.fit(source)
    return sketcher is not None and any(not source.schema[index].dedicated_encoder for index in sketcher.dense)


def _to_string_array(values: np.ndarray) -> pa.Array:
    return pa.array(values).cast(pa.large_string())


def _count_distinct(hashes: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes)))) + 1
