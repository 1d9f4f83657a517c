"""A training step: one forward and backward pass, which fills the gradient of a network's parameters."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tmlc_dist.optimization.batches import TrainingBatch
from tmlc_dist.support.process_group import ProcessGroup

# From logits, discounts and labels, it writes the gradient of the loss with respect to the logits to its last argument.
type LossGradient = Callable[[Tensor, Tensor, Tensor, Tensor], None]
# Returns the logits (V, K, B) and the discounts (V, B) of the batch.
type Step = Callable[[TrainingBatch, LossGradient], tuple[Tensor, Tensor]]


def synchronize_step(step: Step, gradient: Tensor, group: ProcessGroup) -> Step:
    """Data parallelism for a step without an autograd graph: one all-reduce of the flat `gradient` follows it."""

    def run_step(batch: TrainingBatch, compute_loss_gradient: LossGradient) -> tuple[Tensor, Tensor]:
        result = step(batch, compute_loss_gradient)
        dist.all_reduce(gradient)
        return result

    return run_step if group.size > 1 else step


class AutogradStep:
    """The step of any network, on any device, and the reference for the faster steps."""

    def __init__(
        self,
        network: nn.Module,
        forward: Callable[[nn.Module, TrainingBatch], tuple[Tensor, Tensor]],
        gradient: Tensor,
        group: ProcessGroup,
    ) -> None:
        """`forward` calls the module that it is given on a batch, and returns the logits and the discounts."""
        self.forward, self.gradient, self.rank_count = forward, gradient, group.size
        # On CPUs, small buckets send one layer's gradient while the next is computed.
        bucket_size = 1 if gradient.is_cpu else None
        self.module = DistributedDataParallel(network, bucket_cap_mb=bucket_size) if group.size > 1 else network

    def __call__(self, batch: TrainingBatch, compute_loss_gradient: LossGradient) -> tuple[Tensor, Tensor]:
        output, discount = self.forward(self.module, batch)
        logits, discount = output.detach().contiguous(), discount.contiguous()
        logit_gradient = torch.empty_like(logits)
        compute_loss_gradient(logits, discount, batch.labels, logit_gradient)
        self.gradient.zero_()
        output.backward(logit_gradient.mul_(self.rank_count))  # DDP averages over the ranks
        return logits, discount
