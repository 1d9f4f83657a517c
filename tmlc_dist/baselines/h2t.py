"""H2T: Li, Hu, Lu, Lan, Cheung and Huang, "Feature Fusion from Head to Tail for Long-Tailed Visual Recognition",
AAAI 2024."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tmlc_dist.baselines.layers import minimize_loss
from tmlc_dist.baselines.single_view import SingleView
from tmlc_dist.config import Proportion


def replace_channels(balanced: Tensor, natural: Tensor, fraction: float) -> Tensor:
    """Return `balanced` (B, D) with ⌊fraction · D⌋ random channels, the same in every row, from `natural`."""
    channel_count = balanced.shape[1]
    return torch.where(torch.randperm(channel_count) < int(fraction * channel_count), natural, balanced)


def _make_cosine_schedule(epochs: int) -> Callable[[int], float]:
    return lambda epoch: (1 + math.cos(math.pi * epoch / epochs)) / 2


@dataclass(kw_only=True, eq=False, repr=False)
class H2T(SingleView):
    """Mixup on one view, then a classifier retrained on balanced rows that carry a `share` of head features."""

    share: Proportion = 0.25
    fusion_epochs: NonNegativeInt = 10
    fusion_learning_rate: PositiveFloat = 0.02

    def _train_network(self, x: Tensor, labels: Tensor, class_sizes: Tensor, epochs: int) -> nn.Module:
        sizes = pairwise((x.shape[1], *self.hidden))
        encoder = nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()) for a, b in sizes))
        classifier = nn.Linear(self.hidden[-1], len(class_sizes))
        network = nn.Sequential(encoder, classifier)

        def compute_mixup_loss(index: Tensor, _: int) -> Tensor:
            weight, partner = float(torch.rand(())), index.roll(1)  # the batch is shuffled, so these are random pairs
            logits = network(x[partner].lerp(x[index], weight))
            return cross_entropy(logits, labels[partner]).lerp(cross_entropy(logits, labels[index]), weight)

        def compute_fusion_loss(natural: Tensor, _: int) -> Tensor:
            balanced = torch.multinomial(1 / class_sizes[labels], len(natural), replacement=True)
            with torch.no_grad():
                features = replace_channels(encoder(x[balanced]), encoder(x[natural]), self.share)
            return cross_entropy(classifier(features), labels[balanced])

        for loss, module, learning_rate, weight_decay, epoch_count in (
            (compute_mixup_loss, network, self.learning_rate, 2e-4, epochs),
            (compute_fusion_loss, classifier, self.fusion_learning_rate, 5e-4, self.fusion_epochs),
        ):
            optimizer = torch.optim.SGD(
                module.parameters(), learning_rate, momentum=0.9, weight_decay=weight_decay, fused=True
            )
            minimize_loss(loss, optimizer, len(x), epoch_count, self.batch_size, _make_cosine_schedule(epoch_count))
        return network
