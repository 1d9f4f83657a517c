"""Reader for one parquet file. Page checksums are verified if the file has them."""

import json
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tmlc_dist.data.formats.cells import get_column_kind, to_scalar_array
from tmlc_dist.data.formats.files import File, open_input
from tmlc_dist.data.formats.table import ColumnBatch, Table
from tmlc_dist.data.schema import View, upgrade_view_description
from tmlc_dist.data.source import find_overlapping_parts
from tmlc_dist.data.validation import check_unique_names
from tmlc_dist.errors import DataError

TIME_COLUMN = "event_time"  # of a converted file
METADATA_KEY = b"tmlc_dist"


class ParquetTable(Table):
    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file
        self._footer: pq.FileMetaData | None = None
        self._column_cache: dict[str, np.ndarray] = {}
        with self._open_reader() as reader:
            footer, schema = reader.metadata, reader.schema_arrow
        check_unique_names(schema.names, f"{file.name} has several columns")
        self._row_group_offsets = [0, *accumulate(footer.row_group(i).num_rows for i in range(footer.num_row_groups))]
        self.n_rows = self._row_group_offsets[-1]
        self.kinds = {field.name: get_column_kind(field.type) for field in schema}
        self.untyped_columns = frozenset(field.name for field in schema if pa.types.is_null(field.type))
        metadata = self._read_metadata(METADATA_KEY)
        self.has_final_labels = bool(metadata)
        self.roles = {"group": "group"} if metadata.get("grouped") and "group" in self.kinds else {}
        self.roles |= {"time": TIME_COLUMN} if metadata and TIME_COLUMN in self.kinds else {}
        self.offset_views = {name: View.from_json(v) for name, v in metadata.get("views", {}).items() if "offsets" in v}
        views = map(upgrade_view_description, metadata.get("views", {}).values())
        if view_inputs := [
            (entry["column"], entry["kind"], entry.get("levels"), entry.get("model"))
            for view in views
            for entry in view["encoders"]
        ]:
            self.vocabulary_hash = zlib.crc32(json.dumps(view_inputs).encode())
        # pandas stores its index as columns, or, if it is a range, as metadata alone.
        pandas_metadata = self._read_metadata(b"pandas")
        levels = pandas_metadata.get("index_columns", [])
        self._range_indexes = {
            str(level["name"] or "__index_level_0__"): index_range
            for level in levels
            if isinstance(level, dict)
            and len(index_range := range(level["start"], level["stop"], level["step"])) == self.n_rows
            and level["name"] not in self.kinds
        }
        self.index_columns = (
            *(level for level in levels if isinstance(level, str) and level in self.kinds),
            *self._range_indexes,
        )
        self.kinds.update({level: "number" for level in self._range_indexes if not level.startswith("__")})
        features = self._read_metadata(b"huggingface").get("info", {}).get("features") or {}
        self._class_labels: dict[str, list[str]] = {
            field.name: list(map(str, feature["names"]))
            for field in schema
            if pa.types.is_integer(field.type)
            and (feature := features.get(field.name, {})).get("_type") == "ClassLabel"
            and feature.get("names")
        }
        self.class_names = self._class_labels
        # Parquet restores the dictionary type for strings only. Other pandas categories are known by their metadata.
        pandas_types = {
            column.get("field_name"): column["pandas_type"] for column in pandas_metadata.get("columns", [])
        }
        self.categorical_columns = frozenset(
            field.name
            for field in schema
            if pa.types.is_dictionary(field.type) or pandas_types.get(field.name) == "categorical"
        ).union(self._class_labels)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_footer": None, "_column_cache": {}}

    def _read_metadata(self, key: bytes) -> dict[str, Any]:
        """Return the JSON object stored under `key` in the footer, or {} if it is absent or malformed."""
        try:
            return dict(json.loads(((self._footer and self._footer.metadata) or {}).get(key, "{}")))
        except ValueError, TypeError, RecursionError:
            return {}

    @contextmanager
    def _open_reader(self, n_columns: int = 1) -> Iterator[pq.ParquetFile]:
        # With a buffer and no pre-buffering, Arrow holds a page per column, however large the row group.
        streaming = {"buffer_size": min(4 << 20, max(16 << 10, (32 << 20) // n_columns)), "pre_buffer": False}
        with open_input(self._file) as stream:
            reader = pq.ParquetFile(stream, metadata=self._footer, page_checksum_verification=True, **streaming)
            self._footer = reader.metadata
            yield reader

    def get_boundaries(self) -> list[int]:
        return sorted(set(self._row_group_offsets))

    def read_batches(
        self, columns: list[str], start: int, stop: int, size: int, text: Collection[str] = ()
    ) -> Iterator[ColumnBatch]:
        row_groups = [i for i, _, _ in find_overlapping_parts(self._row_group_offsets, start, stop)]
        if not row_groups:
            return
        row, stored_columns = (
            self._row_group_offsets[row_groups[0]],
            [column for column in columns if column not in self._range_indexes],
        )
        with self._open_reader(len(columns)) as reader:
            for record_batch in reader.iter_batches(
                min(size, stop - row), row_groups, stored_columns, use_threads=False
            ):
                first_row, row = max(start, row), row + record_batch.num_rows
                if row > start:
                    record_batch = record_batch.slice(record_batch.num_rows - (row - first_row), stop - first_row)
                    ranges = {
                        key: np.array(self._range_indexes[key][first_row : min(row, stop)])
                        for key in self._range_indexes
                    }
                    batch = dict(zip(record_batch.schema.names, record_batch.columns, strict=True)) | ranges
                    decoded = [name for name in self.class_names if name in text and name in batch]
                    yield batch | {name: self._decode_classes(name, batch[name], True) for name in decoded}
                if row >= stop:
                    break

    def read_column(self, name: str) -> np.ndarray:
        if name in self._range_indexes:
            return np.array(self._range_indexes[name])
        if name not in self._column_cache:
            with self._open_reader() as reader:
                column = reader.read([name], use_threads=False).column(0)
            if names := self._class_labels.get(name):
                use_names = name in self.class_names and names != list(map(str, range(len(names))))
                column = self._decode_classes(name, column, use_names)
            self._column_cache[name] = to_scalar_array(column)
        return self._column_cache[name]

    def _decode_classes(self, column: str, indices: pa.Array, use_names: bool) -> pa.Array:
        """Replace -1 in a Hugging Face ClassLabel column by null and, if `use_names`, each other index by its name."""
        names, indices = self._class_labels[column], pc.if_else(pc.less(indices, 0), None, indices)
        if use_names and (largest := pc.max(indices).as_py() or 0) >= len(names):
            raise DataError(
                f"{self.name}: column {column!r} has the class index {largest}, but its ClassLabel metadata names only "
                f"{len(names)} classes. Correct the file, or set `class_names: false` in a spec to read the indices."
            )
        return pa.array(names).take(indices) if use_names else indices

    def has_fractions(self, name: str) -> bool:
        return name not in self._range_indexes and super().has_fractions(name)

    def estimate_distinct_ratio(self, name: str) -> float:
        return 1 if name in self._range_indexes else super().estimate_distinct_ratio(name)

    def get_vector_view(self, column: str) -> View:
        inferred, stored = (
            super().get_vector_view(column),
            self._read_metadata(METADATA_KEY).get("views", {}).get(column),
        )
        # Other tools keep the metadata when they change a column.
        return (
            View.from_json(stored | {"name": column}) if stored and inferred.width in (0, stored["width"]) else inferred
        )
