"""Embeddings in storage, addressed by the hash of their content.

A directory holds the embeddings of one model revision in immutable shards, so any number of processes can add to it,
on a disk or in an object store. A shard holds its keys, followed by one checksummed record for each key.
"""

import os
import re
import tempfile
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from tmlc_dist.errors import StorageError
from tmlc_dist.support import storage

CACHE_VARIABLE = "TMLC_EMBEDDING_CACHE"
KEY_DTYPE = np.dtype("S16")
_SHARD_NAME = re.compile(r"[0-9a-f]{32}-(\d+)x(\d+)\.bin")


def get_cache_root() -> str:
    """Return $TMLC_EMBEDDING_CACHE, or else the user's cache directory, or a temporary one if that is read-only."""
    if location := os.environ.get(CACHE_VARIABLE):
        return storage.to_absolute(location)
    root = str(storage.get_cache_directory() / "embeddings")
    with suppress(OSError):
        os.makedirs(root, exist_ok=True)
    return root if os.access(root, os.W_OK) else _create_temporary_root().name


@cache
def _create_temporary_root() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="tmlc-embeddings-")


class _Shard(NamedTuple):
    location: str
    row_count: int
    width: int

    def read_keys(self) -> np.ndarray:
        return self._read_ranges(KEY_DTYPE, 0, [(0, self.row_count)])

    def read_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Read `rows` with one request for each run of consecutive rows."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
        ranges = [(int(run[0]), len(run)) for run in runs]
        records = self._read_ranges(_create_record_dtype(self.width), self.row_count * KEY_DTYPE.itemsize, ranges)
        if records["checksum"].tolist() != list(map(zlib.crc32, records["vector"])):
            raise self._create_damage_error()
        return np.asarray(records["vector"][inverse])

    def _read_ranges(self, dtype: np.dtype, offset: int, ranges: list[tuple[int, int]]) -> np.ndarray:
        """Read the (start, count) `ranges` of the array that begins at byte `offset`."""
        filesystem, path = storage.resolve_location(self.location)
        with storage.translate_errors(self.location), filesystem.open_input_file(path) as file:
            if file.size() != self.row_count * (KEY_DTYPE.itemsize + _create_record_dtype(self.width).itemsize):
                raise self._create_damage_error()
            chunks = [file.read_at(count * dtype.itemsize, offset + start * dtype.itemsize) for start, count in ranges]
        return np.frombuffer(b"".join(chunks), dtype)

    def _create_damage_error(self) -> StorageError:
        return StorageError(f"The cached embeddings {self.location} are damaged. Delete that file, and run again.")


def _create_record_dtype(width: int) -> np.dtype:
    return np.dtype([("checksum", "<u4"), ("vector", "<f4", (width,))])


@dataclass(frozen=True)
class CachedRows:
    """The embeddings of a column, as 8 bytes per row that say where each is stored."""

    shards: Sequence[_Shard]
    addresses: np.ndarray  # (rows, 2): the index of the shard, or -1 for an absent view, and the row in that shard
    width: int

    @property
    def is_readable(self) -> bool:
        """False on a node that cannot see the cache, and after the cache was deleted."""
        return not self.shards or storage.has_entry(self.shards[0].location)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        shard_indices, shard_rows = self.addresses[start:stop].T
        matrix = np.full((len(shard_indices), self.width), np.nan, np.float32)
        order = np.argsort(shard_indices, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(shard_indices[order])) + 1):
            if (index := shard_indices[rows[0]]) >= 0:
                matrix[rows] = self.shards[index].read_vectors(shard_rows[rows])
        return matrix


class EmbeddingCache:
    """The shards that `directory` has when it is first read."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    @cached_property
    def _shards(self) -> list[_Shard]:
        matches = filter(None, map(_SHARD_NAME.fullmatch, storage.list_names(self._directory)))
        return [_Shard(f"{self._directory}/{match[0]}", int(match[1]), int(match[2])) for match in matches]

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys, and the position of each in the concatenated shards."""
        keys = np.concatenate([np.empty(0, KEY_DTYPE), *(shard.read_keys() for shard in self._shards)])
        return np.unique(keys, return_index=True)

    @property
    def width(self) -> int | None:
        return self._shards[0].width if self._shards else None

    def find_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the position of each key in the concatenated shards, or -1."""
        sorted_keys, positions = self._index
        if not len(sorted_keys):
            return np.full(len(keys), -1)
        indices = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
        return np.where(sorted_keys[indices] == keys, positions[indices], -1)

    def locate_rows(self, keys: np.ndarray, width: int) -> CachedRows:
        """Return the embeddings of `keys`. A key that is not in the cache is an absent view."""
        positions, offsets = self.find_keys(keys), np.cumsum([0, *(shard.row_count for shard in self._shards)])
        indices = np.searchsorted(offsets, positions, "right") - 1
        return CachedRows(self._shards, np.c_[indices, positions - offsets[indices]].astype(np.int32), width)

    def write_shard(self, keys: Sequence[bytes], vectors: np.ndarray) -> None:
        records = np.empty(len(keys), _create_record_dtype(vectors.shape[1]))
        records["vector"] = vectors
        records["checksum"] = list(map(zlib.crc32, records["vector"]))
        location = f"{self._directory}/{uuid.uuid4().hex}-{len(keys)}x{vectors.shape[1]}.bin"
        storage.write_bytes(location, np.array(keys, KEY_DTYPE).tobytes() + records.tobytes())
