"""The training step of the view networks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tmlc_dist.cpu_kernels.matmul import prepare_matmul
from tmlc_dist.cpu_kernels.sparse import multiply_sparse_head
from tmlc_dist.members.view_networks.network import ViewNetworks
from tmlc_dist.optimization.batches import TrainingBatch
from tmlc_dist.optimization.steps import AutogradStep, LossGradient, Step, synchronize_step
from tmlc_dist.support.process_group import ProcessGroup


def create_view_step(network: ViewNetworks, gradient: Tensor, group: ProcessGroup) -> Step:
    if network.is_dense_linear or (gradient.is_cpu and not network.encoders):
        return synchronize_step(LinearStep(network), gradient, group)
    return create_autograd_step(network, gradient, group)


def create_autograd_step(network: ViewNetworks, gradient: Tensor, group: ProcessGroup) -> Step:
    def forward(module: nn.Module, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        count = len(batch.rows)
        rows = batch.rows.repeat(2) if count == 1 else batch.rows  # batch normalization refuses a single row
        features = batch.block.select_rows(rows).to_features(network.spans)
        return module(features)[..., :count], features.discount[:, :count]

    return AutogradStep(network, forward, gradient, group)


class _StepBuffers(NamedTuple):
    rows: Tensor
    discount: Tensor
    logits: Tensor
    logit_gradient: Tensor
    forward_calls: list[Callable[[], object]]  # of the dense views
    backward_calls: list[Callable[[], object]]


class LinearStep:
    """The gradient of linear heads: two products for each view on reused buffers, and no autograd graph."""

    def __init__(self, network: ViewNetworks) -> None:
        self.network = network
        self.buffers: dict[int, _StepBuffers] = {}  # by batch size

    def _allocate_buffers(self, block: Tensor, count: int) -> _StepBuffers:
        if len(self.buffers) > 3:  # a rank's part of a batch has a new size in most steps
            self.buffers.clear()
        heads, spans = list(self.network.heads), self.network.spans
        rows, discount = block.new_empty(count, block.shape[1]), block.new_empty(len(heads), count)
        logits, logit_gradient = block.new_empty(2, len(heads), len(heads[0]), count)
        discount_columns = torch.tensor(spans, device=block.device).cumsum(0) - 1
        copy_discounts = partial(torch.index_select, rows.T, 0, discount_columns, out=discount)
        buffers = self.buffers[count] = _StepBuffers(rows, discount, logits, logit_gradient, [copy_discounts], [])
        for v, (head, view) in enumerate(zip(heads, rows.split_with_sizes(spans, dim=1), strict=True)):
            if not self.network.transforms[v].is_sparse:
                buffers.forward_calls.append(prepare_matmul(head.detach(), view[:, : head.shape[1]].T, logits[v]))
                buffers.backward_calls.append(prepare_matmul(logit_gradient[v], view[:, : head.shape[1]], head.grad))
        return buffers

    def __call__(self, batch: TrainingBatch, compute_loss_gradient: LossGradient) -> tuple[Tensor, Tensor]:
        (dense, sparse), index, labels, _ = batch
        buffers = self.buffers.get(index.shape[0]) or self._allocate_buffers(dense, index.shape[0])
        rows, discount, logits, logit_gradient, forward_calls, backward_calls = buffers
        torch.index_select(dense, 0, index, out=rows)
        for call in forward_calls:
            call()
        for v, view in sparse.items():
            head = self.network.heads[v].detach().numpy()
            multiply_sparse_head(*view.to_arrays(), index.numpy(), head, logits[v].numpy(), False)
        compute_loss_gradient(logits, discount, labels, logit_gradient)
        for call in backward_calls:
            call()
        for v, view in sparse.items():
            head_gradient = self.network.heads[v].grad.numpy()
            multiply_sparse_head(*view.to_arrays(), index.numpy(), head_gradient, logit_gradient[v].numpy(), True)
        return logits, discount
