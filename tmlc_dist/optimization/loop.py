"""The one epoch loop: for every member that trains by gradient, in one process or many, on a CPU or a GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tmlc_dist.errors import TrainingError
from tmlc_dist.optimization.adam import Adam
from tmlc_dist.optimization.batches import Batches
from tmlc_dist.optimization.losses import Objective
from tmlc_dist.optimization.steps import Step
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.support.torch_state import limit_threads

CURVE_POINTS, CURVE_ROWS = 20, 300  # the loss costs more than its gradient, so a curve samples epochs and rows


class CurvePoint(NamedTuple):
    """A point of the learning curve, from the first rows of a shuffled epoch. Its fields are keys of metrics.json."""

    phase: int
    epoch: int
    loss: float
    accuracy: float


class Stage(NamedTuple):
    name: str  # in checkpoints, timings and progress messages
    number: int  # `CurvePoint.phase`, and a seed of the batch order


@dataclass(frozen=True)
class Phase:
    """Consecutive epochs that start with a fresh optimizer state."""

    stage: Stage
    epochs: int
    learning_rate: float
    decays: bool  # whether the learning rate falls linearly to 0
    objective: Objective
    warmup_fraction: float = 0.0  # of the steps, over which the learning rate rises from 0


@dataclass(frozen=True)
class Trainer:
    network: nn.Module
    optimizer: Adam
    step: Step
    group: ProcessGroup
    seed: int

    def run_phase(
        self, phase: Phase, batches: Batches, completed_epochs: int
    ) -> Iterator[tuple[int, CurvePoint | None]]:
        """Train the epochs after `completed_epochs`, and yield after each."""
        if not completed_epochs:
            self.optimizer.reset_moments()
        epochs, objective, step_index = phase.epochs, phase.objective, completed_epochs * batches.steps_per_epoch
        decay = phase.learning_rate / max(epochs * batches.steps_per_epoch, 1) if phase.decays else 0
        warmup_steps = phase.warmup_fraction * epochs * batches.steps_per_epoch
        for module in self.network.train().modules():
            if (parameters := list(module.parameters())) and not any(p.requires_grad for p in parameters):
                module.eval()  # a frozen encoder keeps its batch statistics too

        def compute_loss_gradient(logits: Tensor, discount: Tensor, labels: Tensor, out: Tensor) -> None:
            objective.compute_gradient(logits, discount, labels, epoch, 1 / batch.global_size, out)

        is_small = len(self.optimizer.weights) * batches.batch_size < batches.min_threaded_work
        with limit_threads(1 if is_small else None):
            for epoch in range(completed_epochs + 1, epochs + 1):
                is_sampled = epoch in (1, epochs) or epoch % math.ceil(epochs / CURVE_POINTS) == 0
                remaining_rows = CURVE_ROWS if is_sampled else 0
                sample: list[tuple[Tensor, ...]] = []
                for batch in batches.iter_epoch(create_rng(self.seed, "epoch", phase.stage.number, epoch)):
                    logits, discount = self.step(batch, compute_loss_gradient)
                    warmup = 1 if step_index >= warmup_steps else (step_index + 1) / (warmup_steps + 1)
                    self.optimizer.step((phase.learning_rate - decay * step_index) * warmup)
                    step_index += 1
                    if remaining_rows > 0:
                        sample.append((logits.clone(), discount.clone(), batch.labels))
                        remaining_rows -= batch.global_size
                # The weights are the same on every rank, so all ranks raise together.
                if not math.isfinite(self.optimizer.weights.sum()):
                    raise TrainingError(
                        f"The weights became non-finite in {phase.stage.name}, epoch {epoch}. Lower `learning_rates`."
                    )
                yield epoch, self._measure_curve_point(sample, phase, epoch) if sample else None
        self.network.eval()

    def _measure_curve_point(self, sample: list[tuple[Tensor, ...]], phase: Phase, epoch: int) -> CurvePoint:
        logits, discount, labels = (torch.cat(parts, dim=-1) for parts in zip(*sample, strict=True))
        loss = phase.objective(logits, discount, labels, epoch).sum()
        correct = (phase.objective.compute_consensus(logits, discount).max(0).indices == labels).sum()
        loss, correct, count = self.group.sum_across_ranks(np.array([loss.item(), correct.item(), len(labels)]))
        return CurvePoint(phase.stage.number, epoch, float(loss / count), float(correct / count))
