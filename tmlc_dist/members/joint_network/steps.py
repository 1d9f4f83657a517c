"""The training step of the joint network, on `SampledBatches`.

A row's noise index selects its dropout from fixed tables. So the dropout depends only on the seed and on the row's
position in the epoch, and not on the rank that holds it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tmlc_dist.cpu_kernels.layers import apply_activation, backpropagate_activation, gather_gated_rows
from tmlc_dist.cpu_kernels.matmul import multiply_tensors
from tmlc_dist.cpu_kernels.sparse import multiply_sparse_layer
from tmlc_dist.members.joint_network.network import DEPTH, JointNetwork
from tmlc_dist.optimization.adam import unflatten_parameters
from tmlc_dist.optimization.batches import NOISE_TABLE_SIZE, TrainingBatch
from tmlc_dist.optimization.steps import AutogradStep, LossGradient, Step, synchronize_step
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.support.torch_state import ParallelCaller, create_thread_pool

NOISE_DEVIATION = 0.2  # of the Gaussian dropout on the hidden units


class Dropout(NamedTuple):
    gates: np.ndarray  # (V, NOISE_TABLE_SIZE) 0 for a dropped view
    noise: np.ndarray  # (depth, NOISE_TABLE_SIZE, width)

    @staticmethod
    def sample_tables(network: JointNetwork, view_dropout: float, seed: int) -> Dropout:
        """`view_dropout` is the fraction of rows that lose one of their views."""
        rng, view_count = create_rng(seed, "dropout"), len(network.spans)
        noise = rng.standard_normal((DEPTH, NOISE_TABLE_SIZE, network.width), np.float32)
        dropped = np.flatnonzero(rng.random(NOISE_TABLE_SIZE) < view_dropout)
        gates = np.ones((view_count, NOISE_TABLE_SIZE), np.float32)
        gates[np.arange(len(dropped)) % view_count, dropped] = view_count == 1
        return Dropout(gates, 1 + np.float32(NOISE_DEVIATION) * noise)


@contextmanager
def open_joint_step(
    network: JointNetwork, gradient: Tensor, dropout: Dropout, microbatch_count: int, group: ProcessGroup
) -> Iterator[Step]:
    """`microbatch_count` is over all ranks, and is a multiple of `group.size`."""
    local_count = microbatch_count // group.size
    if not gradient.is_cpu:
        yield create_autograd_step(network, gradient, dropout, group)
    elif local_count == 1:
        yield synchronize_step(CompiledStep(network, gradient, dropout), gradient, group)
    else:
        gradients = [gradient, *torch.zeros(local_count - 1, len(gradient))]
        steps = [CompiledStep(network, part, dropout) for part in gradients]
        with create_thread_pool(local_count) as call_in_parallel:
            yield synchronize_step(MicrobatchStep(steps, gradients, call_in_parallel), gradient, group)


def create_autograd_step(network: JointNetwork, gradient: Tensor, dropout: Dropout, group: ProcessGroup) -> Step:
    gates, noise = (torch.from_numpy(table).to(gradient.device) for table in dropout)

    def forward(module: nn.Module, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        rows, noise_index = batch.rows
        logits = module(batch.block.select_rows(rows), gates.T[noise_index], noise[:, noise_index])
        return logits, torch.ones_like(logits[:, 0])

    return AutogradStep(network, forward, gradient, group)


@dataclass(frozen=True)
class MicrobatchStep:
    """Each microbatch's gradient is computed separately, and they are summed in a fixed order.

    So the rounding does not depend on the number of threads. Thousands of steps of a deep network would
    amplify any difference into another model.
    """

    steps: list[CompiledStep]  # of this rank's microbatches
    gradients: list[Tensor]  # which those steps fill; the first receives the sum
    call_in_parallel: ParallelCaller

    def __call__(self, batch: TrainingBatch, compute_loss_gradient: LossGradient) -> tuple[Tensor, Tensor]:
        block, rows, labels, global_size = batch
        size, calls = len(labels) // len(self.steps), []
        for i, step in enumerate(self.steps):
            part = slice(i * size, (i + 1) * size)
            calls.append(
                partial(step, TrainingBatch(block, rows[:, part], labels[part], global_size), compute_loss_gradient)
            )
        results = self.call_in_parallel(calls)
        for gradient in self.gradients[1:]:
            self.gradients[0].add_(gradient)
        return torch.cat([logits for logits, _ in results], 2), torch.ones(1, len(labels))


class CompiledStep:
    """The gradient of `create_autograd_step` in one process, from matrix products and CPU kernels between them."""

    def __init__(self, network: JointNetwork, gradient: Tensor, dropout: Dropout) -> None:
        self.width, self.dropout, self.edges = network.width, dropout, np.cumsum([0, *network.spans])
        parameters = list(network.parameters())
        gradients = dict(zip(parameters, unflatten_parameters(gradient, parameters), strict=True))
        # Each entry is a parameter and its gradient.
        pairs: list[Any] = [(parameter.detach(), gradients[parameter]) for parameter in network.layers.parameters()]
        self.weights, self.biases = pairs[::2], [(bias.numpy(), gradient.numpy()) for bias, gradient in pairs[1::2]]
        tables = zip(network.sparse_views, network.tables, strict=True)
        self.tables = {v: (table.detach().numpy(), gradients[table].numpy()) for v, table in tables}

    def __call__(self, batch: TrainingBatch, compute_loss_gradient: LossGradient) -> tuple[Tensor, Tensor]:
        (dense, sparse), (rows, noise_index) = batch.block, batch.rows.numpy()
        gates, gated = self.dropout.gates.take(noise_index, 1), np.empty((len(rows), self.edges[-1]), np.float32)
        gather_gated_rows(dense.numpy(), rows, gates, self.edges, gated)
        inputs, derivatives = [torch.from_numpy(gated)], np.empty((DEPTH, len(rows), self.width), np.float32)
        for i in range(DEPTH):
            inputs.append(multiply_tensors(inputs[i], self.weights[i][0].T))
            hidden = inputs[-1].numpy()
            for v, (table, _) in self.tables.items() if i == 0 else ():
                multiply_sparse_layer(*sparse[v].to_arrays(), rows, gates[v], table, hidden, False)
            apply_activation(hidden, self.biases[i][0], self.dropout.noise[i], noise_index, derivatives[i])
        logits = multiply_tensors(self.weights[-1][0], inputs[-1].T)[None]
        logits.numpy()[0] += self.biases[-1][0][:, None]
        discount, logit_gradient = torch.ones(1, len(rows)), torch.empty_like(logits)
        compute_loss_gradient(logits, discount, batch.labels, logit_gradient)

        gradient = logit_gradient[0].T
        logit_gradient.numpy()[0].sum(1, out=self.biases[-1][1])
        for i in range(DEPTH, -1, -1):
            self.weights[i][1].copy_(multiply_tensors(gradient.T, inputs[i]))
            if i:
                gradient = multiply_tensors(gradient, self.weights[i][0])
                backpropagate_activation(gradient.numpy(), derivatives[i - 1], self.biases[i - 1][1])
        for v, (_, table_gradient) in self.tables.items():
            table_gradient.fill(0)
            multiply_sparse_layer(*sparse[v].to_arrays(), rows, gates[v], table_gradient, gradient.numpy(), True)
        return logits, discount
