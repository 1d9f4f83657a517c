"""Caches a slow stream on the local disk, so that later passes read the cache."""

import mmap
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import IO, NamedTuple

MAX_DISK_FRACTION = 0.2  # of free disk space; the remainder is reserved for the RowStore


class _Record(NamedTuple):
    """One item. Its arrays lie in the file as raw bytes, outside the pickle."""

    header: bytes
    offset: int
    sizes: list[int]


def spool_stream[T](read: Callable[[], Iterable[T]], size: float, scratch: str | None) -> Callable[[], Iterator[T]]:
    """Wrap `read`, which yields about `size` bytes. Without enough disk space, every pass calls `read` again.

    Later passes map the arrays from the cache, so a pass that selects few rows reads only those.
    """
    cache_file: IO[bytes] | None = None
    records: list[_Record] = []

    def iter_items() -> Iterator[T]:
        nonlocal cache_file, records
        if cache_file:
            yield from (_map_item(cache_file, record) for record in records)  # type: ignore[misc]
            return
        new_file, new_records = None, []
        with suppress(OSError):
            if size < MAX_DISK_FRACTION * shutil.disk_usage(scratch or tempfile.gettempdir()).free:
                new_file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115  Unnamed, so it is freed on exit.
        for item in read():
            if new_file:
                try:
                    new_records.append(_write_item(new_file, item))
                except OSError:
                    new_file = None
            yield item
        cache_file, records = new_file, new_records

    return iter_items


def _write_item(file: IO[bytes], item: object) -> _Record:
    buffers: list[pickle.PickleBuffer] = []
    header = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
    record = _Record(header, file.seek(0, os.SEEK_END), [buffer.raw().nbytes for buffer in buffers])
    for buffer, size in zip(buffers, record.sizes, strict=True):
        file.writelines([buffer.raw(), bytes(_pad_size(size) - size)])
    file.flush()
    return record


def _map_item(file: IO[bytes], record: _Record) -> object:
    """The mapping is copy-on-write, and is released with the item."""
    *starts, length = accumulate(map(_pad_size, record.sizes), initial=0)
    content = memoryview(
        mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=record.offset) if length else b""
    )
    return pickle.loads(
        record.header, buffers=[content[start:][:size] for start, size in zip(starts, record.sizes, strict=True)]
    )


def _pad_size(size: int) -> int:
    return size + -size % mmap.ALLOCATIONGRANULARITY
