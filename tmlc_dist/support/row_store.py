"""Storage for one rank's rows: in memory if they fit the budget, otherwise in a scratch file."""

import shutil
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from typing import IO

import numpy as np

from tmlc_dist.errors import OutputError
from tmlc_dist.support.memory import iter_row_chunks
from tmlc_dist.support.process_group import ProcessGroup


class RowStore:
    """Float32 rows addressed by global id. The rows of a block are contiguous and sorted by id."""

    def __init__(self, block: np.ndarray, is_local: np.ndarray, width: int, budget: float, scratch: str | None) -> None:
        ids = np.flatnonzero(is_local)
        self.ids = ids[np.argsort(block[ids], kind="stable")]
        self.slot_by_id = np.full(len(block), -1)  # -1 for rows on another rank
        self.slot_by_id[self.ids] = np.arange(len(ids))
        self.block_offsets = np.searchsorted(block[self.ids], np.arange(block.max() + 2))
        self.width = width
        self.scratch = scratch or tempfile.gettempdir()
        self.file: IO[bytes] | None = None
        size = 4 * width * len(ids)
        self.memory = np.empty((len(ids) if size <= budget else 0, width), np.float32)
        if size > budget:
            try:
                if size > (free := shutil.disk_usage(self.scratch).free):
                    raise OSError(f"{size / 2**30:.1f} GiB is required and {free / 2**30:.1f} GiB is free")
                # Unnamed, so the operating system frees it even if the process is killed.
                self.file = tempfile.TemporaryFile(dir=self.scratch, buffering=0)  # noqa: SIM115
            except OSError as error:
                raise self.make_scratch_error(error) from error

    def make_scratch_error(self, error: OSError) -> OutputError:
        return OutputError(
            f"Cannot stream the rows through {self.scratch}: {error}. "
            "Set `scratch` to an existing directory with enough free space."
        )

    def write(self, ids: np.ndarray, rows: np.ndarray) -> None:
        slots = self.slot_by_id[ids]
        if self.file is None:
            self.memory[slots] = rows
            return
        order = np.argsort(slots)
        try:
            for slot, run in _iter_consecutive_runs(slots[order]):
                self.file.seek(4 * self.width * slot)
                content = rows[order[run]].data.cast("B")
                while content:
                    content = content[self.file.write(content) :]
        except OSError as error:
            raise self.make_scratch_error(error) from error

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the rows in slots `start` to `stop`."""
        if self.file is None:
            return self.memory[start:stop]
        self.file.seek(4 * self.width * start)
        return np.fromfile(self.file, np.float32, (stop - start) * self.width).reshape(-1, self.width)

    def scan_block(
        self, block: int, below: int | None = None, width: int = 0
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the ids and rows of `block` with id < `below`, in chunks sized for rows of at least `width` values."""
        start, stop = self.block_offsets[block : block + 2]
        count = stop - start if below is None else np.searchsorted(self.ids[start:stop], below)
        for chunk in iter_row_chunks(int(count), max(self.width, width)):
            yield self.ids[start:stop][chunk], self.read(start + chunk.start, start + chunk.stop)

    def fetch_rows(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a table of rows, and each id's index into it, which is -1 for rows on another rank."""
        slots = self.slot_by_id[ids]
        if self.file is None:
            return self.memory, slots
        local_slots = np.unique(slots[slots >= 0])
        table = np.empty((len(local_slots), self.width), np.float32)
        for slot, run in _iter_consecutive_runs(local_slots):
            self.file.seek(4 * self.width * slot)
            self.file.readinto(table[run].data)  # type: ignore[attr-defined]
        return table, np.where(slots < 0, -1, np.searchsorted(local_slots, slots))

    def gather_rows(self, ids: np.ndarray, group: ProcessGroup) -> np.ndarray:
        """Return the rows of `ids` on every rank, from whichever rank stores them. Collective."""
        table, index = self.fetch_rows(ids)
        rows = np.zeros((len(ids), self.width), np.float32)
        rows[index >= 0] = table[index[index >= 0]]
        return group.sum_across_ranks(rows)

    def close(self) -> None:
        if self.file:
            self.file.close()


def _iter_consecutive_runs(slots: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Yield the first slot and the slice of each run of consecutive slots in a sorted array."""
    run_starts = np.flatnonzero(np.diff(slots, prepend=-2) != 1)
    for slot, (start, stop) in zip(
        slots[run_starts].tolist(), pairwise([*run_starts.tolist(), len(slots)]), strict=True
    ):
        yield slot, slice(start, stop)
