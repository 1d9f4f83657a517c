"""Batched small networks, and the epoch loop that trains them.

Activations are (G, features, B) for G networks and B rows, so that one batched product computes a layer of all G.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from tmlc_dist.errors import TrainingError

Widths = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]


class GroupedLinear(nn.Module):
    """G independent linear layers, initialised as `nn.Linear` is. An input with G = 1 is broadcast."""

    def __init__(self, group_count: int, input_size: int, output_size: int) -> None:
        super().__init__()
        bound = input_size**-0.5
        self.weight = nn.Parameter(torch.empty(group_count, output_size, input_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(group_count, output_size, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x.expand(len(self.weight), -1, -1))


class GroupedBatchNorm(nn.BatchNorm1d):
    """Batch normalisation of each feature of each network."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(1, -1, x.shape[-1])).view_as(x)


class ViewInputLayer(nn.Module):
    """A linear layer per view, from (B, width) each to (V, outputs, B)."""

    def __init__(self, widths: Sequence[int], output_size: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GroupedLinear(1, width, output_size) for width in widths)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        return torch.cat([layer(view.T) for layer, view in zip(self.layers, views, strict=True)])


class ViewOutputLayer(nn.Module):
    """A linear layer per view, from (V, inputs, B) to the concatenated views (B, Σ widths)."""

    def __init__(self, input_size: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(input_size, width) for width in widths)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(part.T) for layer, part in zip(self.layers, x, strict=True)], dim=1)


def make_activation(group_count: int, width: int) -> nn.Sequential:
    return nn.Sequential(GroupedBatchNorm(group_count * width), nn.ReLU())


def make_hidden_layers(group_count: int, sizes: Sequence[int]) -> nn.Sequential:
    """Linear, batch norm and ReLU from each size to the next."""
    return nn.Sequential(
        *(nn.Sequential(GroupedLinear(group_count, a, b), make_activation(group_count, b)) for a, b in pairwise(sizes))
    )


def compute_view_errors(reconstructed: Tensor, rows: Tensor, widths: Sequence[int]) -> Tensor:
    """Return each view's mean squared error, (B, V), between the concatenated views `reconstructed` and `rows`."""
    return torch.stack([part.mean(1) for part in (reconstructed - rows).square().split(list(widths), dim=1)], dim=1)


def minimize_loss(
    compute_loss: Callable[[Tensor, int], Tensor],
    optimizer: torch.optim.Optimizer,
    row_count: int,
    epochs: int,
    batch_size: int,
    schedule: Callable[[int], float] = lambda epoch: 1,
) -> None:
    """Minimize `compute_loss(row indices, epoch)` over shuffled batches. `schedule(epoch)` scales the learning rate."""
    # Batches of equal size, because batch normalisation rejects a last batch of one row.
    batch_count = max(1, min(math.ceil(row_count / batch_size), row_count // 2))
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * schedule(epoch)
        for index in torch.randperm(row_count).tensor_split(batch_count):
            optimizer.zero_grad()
            loss = compute_loss(index, epoch)
            if not loss.isfinite():
                raise TrainingError(f"The loss became non-finite in epoch {epoch + 1}. Lower the learning rate.")
            loss.backward()
            optimizer.step()
    optimizer.zero_grad()
