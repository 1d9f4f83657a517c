"""The rows of a training phase, as batches of which each rank takes its part.

Rows are assigned at random to blocks that fit in memory. An epoch visits the blocks in random order and shuffles
within each, so a file sorted by class is mixed, and a streamed run gets the same batches as a cached one.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.config import Config
from tmlc_dist.data.splitting.splits import group_rows_by_class
from tmlc_dist.optimization.feature_store import FeatureBlock, FeatureLayout, FeatureStore
from tmlc_dist.oversampling.interpolation import CentreSample
from tmlc_dist.support.memory import get_memory_budget
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.seeds import create_rng

BLOCK_BYTES = 2**28
NOISE_TABLE_SIZE = 1021  # prime, so that a batch index maps to different entries in successive steps


class TrainingBatch(NamedTuple):
    block: FeatureBlock
    rows: Tensor  # the index of this rank's part of the batch in `block`
    labels: Tensor
    global_size: int  # over all ranks


class TrainingRows:
    """A store with the real rows under ids 0 to N − 1 and, after them, each mixture once per block that uses it."""

    def __init__(
        self,
        labels: np.ndarray,
        partition: np.ndarray,
        partition_count: int,
        centres: CentreSample,
        layout: FeatureLayout,
        config: Config,
        group: ProcessGroup,
    ) -> None:
        """`partition` gives each real row's partition. Rank r holds the partitions p with p mod `group.size` = r."""
        self.real_count, self.partition_count = len(labels), partition_count
        self.block_count = count = math.ceil(4 * layout.footprint * (len(labels) + len(centres.centres)) / BLOCK_BYTES)
        real_block = create_rng(config.seed, "blocks").permutation(len(labels)) % count
        mixture = np.repeat(np.arange(len(centres.centres)), centres.copies)
        pseudo_block = create_rng(config.seed, "pseudo blocks").permutation(len(mixture)) % count
        keys, copies = np.unique(mixture * count + pseudo_block, return_counts=True)
        self.mixture = keys // count  # of each stored pseudo-row
        self.block = np.concatenate([real_block, keys % count]).astype(np.int32)
        self.copies = np.concatenate([np.ones_like(labels), copies]).astype(np.int32)
        self.partition = np.concatenate([partition, self.mixture % partition_count]).astype(np.int16)
        self.local_partitions = range(group.rank, partition_count, group.size)
        is_local, budget = self.partition % group.size == group.rank, get_memory_budget(config.memory_gb, group)
        self.store = FeatureStore(self.block, is_local, layout, budget, config.scratch)
        all_labels = np.concatenate([labels, labels[centres.centres[self.mixture]]])
        self.labels = all_labels[self.store.dense.ids].astype(np.int64)  # by slot

    def write_mixtures(self, mixtures: slice, block: FeatureBlock) -> None:
        stored = np.arange(*np.searchsorted(self.mixture, [mixtures.start, mixtures.stop]))
        stored = stored[self.store.dense.slot_by_id[self.real_count + stored] >= 0]
        index = torch.from_numpy(self.mixture[stored] - mixtures.start)
        self.store.write_rows(self.real_count + stored, block.select_rows(index))


class Batches:
    """The real rows, or those and the pseudo-rows, each visited once per epoch."""

    min_threaded_work = 10**7  # multiplications in a step, below which a second thread only adds latency

    def __init__(self, rows: TrainingRows, with_pseudo_rows: bool, batch_size: int, device: torch.device) -> None:
        self.rows, self.batch_size, self.device = rows, batch_size, device
        row_count, store = len(rows.block) if with_pseudo_rows else rows.real_count, rows.store.dense
        # For each block, the index of each of its rows in this rank's part of it; negative for another rank's.
        self.block_indices = [
            np.repeat(store.slot_by_id[ids] - start, rows.copies[ids])
            for ids, start in zip(group_rows_by_class(rows.block[:row_count]), store.block_offsets, strict=False)
        ]
        self.steps_per_epoch = sum(math.ceil(len(indices) / batch_size) for indices in self.block_indices)
        self._is_sharded = bool((store.slot_by_id < 0).any())
        self._cache: dict[int, tuple[FeatureBlock, Tensor]] = {}
        self._uses_cache = not rows.store.is_streamed
        if device.type == "cuda":
            self._uses_cache = 4 * rows.store.layout.footprint * len(store.ids) < torch.cuda.mem_get_info(device)[0] / 2

    def iter_epoch(self, rng: np.random.Generator) -> Iterator[TrainingBatch]:
        for block_id in rng.permutation(len(self.block_indices)) if len(self.block_indices) > 1 else (0,):
            block, labels = self._load_block(block_id)
            order = rng.permutation(self.block_indices[block_id])
            edges = local_edges = self._compute_batch_edges(len(order))
            if self._is_sharded:
                local = np.flatnonzero(order >= 0)
                order, local_edges = order[local], np.searchsorted(local, edges).tolist()
            index = torch.from_numpy(order).to(self.device)
            sizes = [stop - start for start, stop in pairwise(local_edges)]
            steps = zip(index.split_with_sizes(sizes), labels[index].split_with_sizes(sizes), strict=True)
            for (rows, batch_labels), (start, stop) in zip(steps, pairwise(edges), strict=True):
                yield TrainingBatch(block, rows, batch_labels, stop - start)

    def _compute_batch_edges(self, row_count: int) -> list[int]:
        if len(self.block_indices) == 1:
            return [*range(0, row_count, self.batch_size), row_count]
        # Equal sizes: otherwise every block would end with a short, noisy batch.
        return np.linspace(0, row_count, math.ceil(row_count / self.batch_size) + 1).round().astype(int).tolist()

    def _load_block(self, block_id: int) -> tuple[FeatureBlock, Tensor]:
        if block_id in self._cache:
            return self._cache[block_id]
        start = self.rows.store.dense.block_offsets[block_id]
        stop = start + self.block_indices[block_id].max(initial=-1) + 1
        block, labels = self.rows.store.read_slots(start, stop), torch.from_numpy(self.rows.labels[start:stop])
        loaded = block.to_device(self.device), labels.to(self.device)
        if self._uses_cache:
            self._cache[block_id] = loaded
        return loaded


class SampledBatches(Batches):
    """About `sample_count` rows per epoch, drawn in proportion to `weights`, which has one entry per stored row.

    A batch takes equally many rows from each partition in turn. Its `rows` are (2, B): the indices in the block, and
    those in the noise table.
    """

    min_threaded_work = 10**8  # the kernels between the products of a deep network run on one thread

    def __init__(
        self, rows: TrainingRows, weights: np.ndarray, sample_count: float, batch_size: int, device: torch.device
    ) -> None:
        super().__init__(rows, True, batch_size, device)
        # By block and local partition: the row indices, and their cumulative distribution.
        self._distributions: list[list[tuple[np.ndarray, np.ndarray]]] = []
        self._step_counts = []
        for ids, indices in zip(group_rows_by_class(rows.block), self.block_indices, strict=True):
            mass, partition = (np.repeat(values[ids], rows.copies[ids]) for values in (weights, rows.partition))
            masks = (partition == i for i in rows.local_partitions)
            self._distributions.append([(indices[m], mass[m].cumsum() / max(mass[m].sum(), 1e-30)) for m in masks])
            self._step_counts.append(math.ceil(sample_count * mass.sum() / weights.sum() / batch_size))
        self.steps_per_epoch = sum(self._step_counts)

    def iter_epoch(self, rng: np.random.Generator) -> Iterator[TrainingBatch]:
        for block_id in rng.permutation(np.flatnonzero(self._step_counts)):
            block, labels = self._load_block(block_id)
            step_count, orders, partitions = self._step_counts[block_id], [], self.rows.local_partitions
            size, streams = self.batch_size // self.rows.partition_count, [rng]
            if self.rows.partition_count > 1:
                streams = rng.spawn(self.rows.partition_count)[partitions.start :: partitions.step]
            for stream, (indices, cumulative) in zip(streams, self._distributions[block_id], strict=True):
                # Systematic sampling: each row is drawn its expected number of times, to within one.
                points = (np.arange(step_count * size) + stream.uniform(0.01, 0.99)) / (step_count * size)
                orders.append(indices[stream.permutation(np.searchsorted(cumulative, points))].reshape(step_count, -1))
            columns = (size * np.array(partitions)[:, None] + np.arange(size)).ravel()
            positions = self.batch_size * np.arange(step_count)[:, None] + columns
            index = torch.from_numpy(np.stack([np.hstack(orders), positions % NOISE_TABLE_SIZE], 1)).to(self.device)
            for rows, batch_labels in zip(index, labels[index[:, 0]], strict=True):
                yield TrainingBatch(block, rows, batch_labels, self.batch_size)
