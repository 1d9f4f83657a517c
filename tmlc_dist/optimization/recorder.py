"""The record of a running fit: its messages, timings, learning curve and checkpoints."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from tmlc_dist.optimization.batches import Batches
from tmlc_dist.optimization.checkpoints import CheckpointStore, TrainingState
from tmlc_dist.optimization.loop import CurvePoint, Phase, Trainer
from tmlc_dist.support.process_group import ProcessGroup

log = logging.getLogger(__name__)
type EpochCallback = Callable[[Phase, int, CurvePoint | None], None]


class TrainingRecorder:
    def __init__(
        self, group: ProcessGroup, checkpoints: CheckpointStore | None, on_epoch: EpochCallback | None
    ) -> None:
        self.group, self.checkpoints, self.on_epoch = group, checkpoints, on_epoch
        self.restored = group.run_on_all_ranks(checkpoints.restore) if checkpoints else None
        self.history = list(self.restored.history) if self.restored else []
        self.completed_stages = list(self.restored.completed_stages) if self.restored else []
        self.seconds: dict[str, float] = {}
        self.export_tensors: Callable[[], dict[str, Tensor]] = dict  # the state that a checkpoint saves

    def log_message(self, message: str, level: int = logging.INFO) -> None:
        if self.group.rank == 0:
            log.log(level, message)

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start, 3)

    def run_once(self, stage: str, work: Callable[[], object]) -> None:
        """Run `work` on every rank, unless the restored checkpoint was made after it. A checkpoint may follow."""
        if stage not in self.completed_stages:
            work()
            self.completed_stages.append(stage)
            self._save_checkpoint(self.group, stage, 0, {})

    def train_phase(self, trainer: Trainer, phase: Phase, batches: Batches, checkpointed: bool = True) -> None:
        """Run the epochs of `phase` that the restored checkpoint has not completed."""
        stage, completed_epochs = phase.stage.name, 0
        if stage in self.completed_stages:
            return
        if self.restored and self.restored.stage == stage:
            completed_epochs = self.restored.epoch
            for name, value in self.restored.optimizer.items():
                trainer.optimizer.state[name].copy_(value)
        with self.time_stage(stage):
            for epoch, point in trainer.run_phase(phase, batches, completed_epochs):
                self.history += [point] if point else []
                if self.on_epoch:
                    self.on_epoch(phase, epoch, point)
                if checkpointed:
                    self._save_checkpoint(trainer.group, stage, epoch, trainer.optimizer.state)
        self.completed_stages.append(stage)

    def _save_checkpoint(self, group: ProcessGroup, stage: str, epoch: int, optimizer: dict[str, Tensor]) -> None:
        if (checkpoints := self.checkpoints) is None:
            return

        def save_state() -> None:
            progress = stage, epoch, list(self.completed_stages), list(self.history)
            moments = {name: tensor.cpu().clone() for name, tensor in optimizer.items()}
            checkpoints.save(TrainingState(*progress, self.export_tensors(), moments))

        # The clock of rank 0 decides for all ranks.
        if group.sum_across_ranks(np.array([float(group.rank == 0 and checkpoints.is_due(stage, epoch))]))[0]:
            group.run_on_rank_zero(save_state)
