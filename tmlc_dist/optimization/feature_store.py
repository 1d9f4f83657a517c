"""One rank's training features, in memory or in scratch files."""

import io
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.features.records import MultiViewFeatures, SparseRows, ViewFeatures, expand_ranges
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.row_store import RowStore

_ENTRY = np.dtype([("index", np.int32), ("value", np.float32)])


class FeatureBlock(NamedTuple):
    """Rows in the layout from which a training step gathers its batch in one call."""

    dense: Tensor  # (n, sum of the spans): for each view in turn, its values and then its discount
    sparse: dict[int, SparseRows]  # by view index

    @staticmethod
    def from_features(features: MultiViewFeatures) -> FeatureBlock:
        columns = [part for view in features.views for part in (view.values, view.discount[:, None])]
        return FeatureBlock(torch.cat(columns, 1), collect_sparse_rows(features.views))

    def to_features(self, spans: Sequence[int]) -> MultiViewFeatures:
        """The inverse of `from_features` in `values`, `discount` and `sparse`. `spans` are the views' widths plus 1."""
        parts = enumerate(self.dense.split_with_sizes(list(spans), dim=1))
        return MultiViewFeatures(
            [ViewFeatures(part[:, :-1], part[:, :0], part[:, -1], part[:, -1], self.sparse.get(v)) for v, part in parts]
        )

    def select_rows(self, index: Tensor) -> FeatureBlock:
        sparse = {v: rows.select_rows(index) for v, rows in self.sparse.items()}
        return FeatureBlock(self.dense.index_select(0, index), sparse)

    def to_device(self, device: torch.device) -> FeatureBlock:
        return FeatureBlock(self.dense.to(device), {v: rows.to_device(device) for v, rows in self.sparse.items()})


def collect_sparse_rows(views: Sequence[ViewFeatures]) -> dict[int, SparseRows]:
    return {v: view.sparse for v, view in enumerate(views) if view.sparse}


class FeatureLayout(NamedTuple):
    spans: list[int]  # of each view in `FeatureBlock.dense`
    mean_nonzeros: dict[int, int]  # in a row of each sparse view, by view index

    @property
    def footprint(self) -> int:
        """The floats that an average row occupies."""
        return sum(self.spans) + 2 * sum(self.mean_nonzeros.values())


class FeatureStore:
    """A `RowStore` of the dense columns, and for each sparse view an append-only buffer of its entries."""

    def __init__(
        self, block: np.ndarray, is_local: np.ndarray, layout: FeatureLayout, budget: float, scratch: str | None
    ) -> None:
        self.layout, width = layout, sum(layout.spans)
        self.dense = RowStore(block, is_local, width, budget * width / layout.footprint, scratch)
        self.is_streamed = self.dense.file is not None
        self._entries: dict[int, IO[bytes]] = {
            v: tempfile.TemporaryFile(dir=scratch) if self.is_streamed else io.BytesIO()  # noqa: SIM115
            for v in layout.mean_nonzeros
        }
        # The first entry and the entry count of each slot.
        self._ranges = {v: torch.zeros(2, len(self.dense.ids), dtype=torch.long) for v in self._entries}

    def write_rows(self, ids: np.ndarray, block: FeatureBlock) -> None:
        self.dense.write(ids, block.dense.numpy())
        for v, rows in block.sparse.items():
            entries, stream = np.empty(len(rows.values), _ENTRY), self._entries[v]
            entries["index"], entries["value"] = rows.indices.numpy(), rows.values.numpy()
            starts = rows.offsets[:-1] + stream.tell() // _ENTRY.itemsize
            self._ranges[v][:, self.dense.slot_by_id[ids]] = torch.stack([starts, rows.lengths])
            try:
                stream.write(entries.tobytes())
                stream.flush()
            except OSError as error:
                raise self.dense.make_scratch_error(error) from error

    def read_slots(self, start: int, stop: int) -> FeatureBlock:
        return FeatureBlock(torch.from_numpy(self.dense.read(start, stop)), self._read_sparse(np.arange(start, stop)))

    def iter_rows(self, below: int, footprint: int) -> Iterator[tuple[np.ndarray, FeatureBlock]]:
        """The local rows with ids under `below`, in chunks that stay small at `footprint` floats a row."""
        for block in range(len(self.dense.block_offsets) - 1):
            for ids, rows in self.dense.scan_block(block, below, max(footprint, self.layout.footprint)):
                yield ids, FeatureBlock(torch.from_numpy(rows), self._read_sparse(self.dense.slot_by_id[ids]))

    def gather_rows(self, ids: np.ndarray, group: ProcessGroup) -> FeatureBlock:
        """The rows of `ids` on every rank, whichever rank holds them."""
        return FeatureBlock(torch.from_numpy(self.dense.gather_rows(ids, group)), self.gather_sparse(ids, group))

    def gather_sparse(self, ids: np.ndarray, group: ProcessGroup) -> dict[int, SparseRows]:
        if not self._entries:
            return {}
        slots = self.dense.slot_by_id[ids]
        positions, parts = zip(
            *group.gather_objects((np.flatnonzero(slots >= 0), self._read_sparse(slots[slots >= 0]))), strict=True
        )
        order = torch.from_numpy(np.argsort(np.concatenate(positions)))
        return {v: _concatenate_rows([part[v] for part in parts]).select_rows(order) for v in self._entries}

    def _read_sparse(self, slots: np.ndarray) -> dict[int, SparseRows]:
        sparse = {}
        for v, stream in self._entries.items():
            starts, lengths = self._ranges[v][:, slots]
            entries = _map_entries(stream)[expand_ranges(starts, lengths).numpy()]
            sparse[v] = SparseRows.from_lengths(
                lengths, *(torch.from_numpy(entries[key].copy()) for key in ("index", "value"))
            )
        return sparse

    def close(self) -> None:
        self.dense.close()
        for stream in self._entries.values():
            stream.close()


def _map_entries(stream: IO[bytes]) -> np.ndarray:
    if isinstance(stream, io.BytesIO):
        return np.frombuffer(stream.getbuffer(), _ENTRY)
    return np.memmap(stream, _ENTRY, "r") if stream.tell() else np.empty(0, _ENTRY)  # type: ignore[call-overload]


def _concatenate_rows(parts: Sequence[SparseRows]) -> SparseRows:
    fields = zip(*((part.lengths, part.indices, part.values) for part in parts), strict=True)
    return SparseRows.from_lengths(*map(torch.cat, fields))


def send_block(
    group: ProcessGroup, ranks: np.ndarray, ids: np.ndarray, block: FeatureBlock
) -> tuple[np.ndarray, FeatureBlock]:
    """Send row i to rank `ranks[i]`. Returns the ids and the rows that this rank receives."""
    ids, dense = group.send_rows(ranks, ids, block.dense.numpy())
    sparse = {}
    for v, rows in block.sparse.items():
        lengths = rows.lengths.numpy()
        received = group.send_rows(ranks, lengths) + group.send_rows(np.repeat(ranks, lengths), *rows.to_arrays()[1:])
        sparse[v] = SparseRows.from_lengths(*map(torch.from_numpy, received))
    return ids, FeatureBlock(torch.from_numpy(dense), sparse)
