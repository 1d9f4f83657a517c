"""The rows of a data set that one rank reads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tmlc_dist.data import Batch, Source
from tmlc_dist.data.matrices import Matrix, estimate_floats_per_row
from tmlc_dist.support.memory import iter_row_chunks
from tmlc_dist.support.process_group import SINGLE_PROCESS, ProcessGroup
from tmlc_dist.support.progress import ProgressMeter


@dataclass(frozen=True)
class Shard:
    start: int
    stop: int
    read: Callable[[], Iterable[Batch]]  # called once per pass

    @staticmethod
    def compute_bounds(row_count: int, group: ProcessGroup) -> tuple[int, int]:
        """The rank's first row and the row after its last. The shards differ in size by at most one row."""
        return row_count * group.rank // group.size, row_count * (group.rank + 1) // group.size

    @staticmethod
    def from_source(source: Source, group: ProcessGroup = SINGLE_PROCESS) -> Shard:
        """The rank's shard, read directly from `source`."""
        start, stop = Shard.compute_bounds(source.n_rows, group)
        return Shard(start, stop, lambda: source.iter_batches(start, stop))

    def contains_rows(self, row_indices: np.ndarray) -> np.ndarray:
        return (row_indices >= self.start) & (row_indices < self.stop)

    def iter_rows(self, mask: np.ndarray, width: int = 0) -> Iterator[tuple[np.ndarray, list[Matrix]]]:
        """The indices and views of the rows in a global `mask`, in chunks that stay small at `width` floats a row."""
        progress = ProgressMeter("Reading", self.stop - self.start, "row", is_enabled=self.start == 0)
        for batch in self.read():
            count = batch.views[0].shape[0]
            selected = np.flatnonzero(mask[batch.start : batch.start + count])
            for part in iter_row_chunks(len(selected), max(width, sum(map(estimate_floats_per_row, batch.views)))):
                index = part if len(selected) == count else selected[part]
                yield batch.start + selected[part], [view[index] for view in batch.views]
            progress.report_count(batch.stop - self.start)
