"""Collective operations for the ranks that train one model. With a single rank, there is no communication."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tmlc_dist.errors import TMLCError


@dataclass(frozen=True)
class ProcessGroup:
    """Every method is collective: all ranks must call it, in the same order."""

    rank: int = 0
    size: int = 1
    local_size: int = 1  # number of ranks on this node

    def sum_across_ranks(self, array: np.ndarray) -> np.ndarray:
        """Sum a contiguous array across ranks, in place."""
        if self.size > 1 and array.size:
            dist.all_reduce(torch.from_numpy(array))
        return array

    def gather_objects[T](self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def send_rows(self, target_ranks: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        """Send row i of each array to rank `target_ranks[i]`. Return the rows that this rank receives."""
        if self.size == 1:
            return list(arrays)
        order, send_counts = (
            np.argsort(target_ranks, kind="stable"),
            np.bincount(target_ranks, minlength=self.size).tolist(),
        )
        receive_counts = [peer_counts[self.rank] for peer_counts in self.gather_objects(send_counts)]
        received = [np.empty((sum(receive_counts), *array.shape[1:]), array.dtype) for array in arrays]
        for array, buffer in zip(arrays, received, strict=True):
            dist.all_to_all_single(
                torch.from_numpy(buffer), torch.from_numpy(array[order]), receive_counts, send_counts
            )
        return received

    def run_on_all_ranks[T](self, function: Callable[[], T]) -> T:
        """Call the non-collective `function`. A TMLCError on any rank is raised on all, which prevents a deadlock."""
        result: Any = None
        failure = None
        try:
            result = function()
        except TMLCError as error:
            failure = error
        for rank_failure in self.gather_objects(failure):
            if rank_failure:
                raise rank_failure
        return result

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and broadcast its result."""
        values: list[Any] = [self.run_on_all_ranks(lambda: function() if self.rank == 0 else None)]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]


SINGLE_PROCESS = ProcessGroup()
