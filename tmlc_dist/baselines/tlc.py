"""TLC: Li, Han, Li, Fu and Zhang, "Trustworthy Long-Tailed Classification", CVPR 2022.

Logits are (M, K, B) for M experts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.distributions import Dirichlet, kl_divergence
from torch.nn.functional import normalize, one_hot

from tmlc_dist import opinions
from tmlc_dist.baselines.layers import make_hidden_layers, minimize_loss
from tmlc_dist.baselines.single_view import SingleView

LOGIT_SCALE, MAX_MARGIN, TEMPERATURE, ENGAGEMENT_THRESHOLD, DIVERSITY_WEIGHT, BETA = 30, 0.5, 0.2, 0.54, 0.01, 0.9999
FINAL_KL_WEIGHT = 200 / 13200


def compute_prefix_weights(logits: Tensor) -> Tensor:
    """(M, B): w¹ = 1 and wᵐ⁺¹ = wᵐ uᵐ / (1 − Cᵐ), so an expert's weight grows with its predecessors' uncertainty."""
    evidence = logits.detach()[:-1].exp()
    b, u = opinions.belief(evidence), opinions.uncertainty(evidence)
    # 1 − C as a sum of its positive parts: a subtraction would round to 0 between two confident experts.
    agreement = (b[1:] * b[:-1]).sum(1) + u[1:] + u[:-1] * (1 - u[1:])
    return torch.cat([torch.ones_like(logits[:1, 0]), u[:1], u[1:] / agreement]).cumprod(0)


def combine_experts(logits: Tensor, weights: Tensor) -> Tensor:
    return ((weights / TEMPERATURE).softmax(0).unsqueeze(1) * logits).sum(0)


def compute_expert_loss(
    logits: Tensor, labels: Tensor, class_sizes: Tensor, kl_weight: float, rebalance: bool
) -> Tensor:
    """The sum over experts of the mean loss on the rows that engage each."""
    target, weights = one_hot(labels, len(class_sizes)).T, compute_prefix_weights(logits)
    margins = MAX_MARGIN * (class_sizes.min() / class_sizes) ** 0.25
    losses = -((logits - LOGIT_SCALE * margins[labels] * target).log_softmax(1) * target).sum(1)
    class_temperature = torch.ones(len(class_sizes), 1)
    if rebalance:
        class_weights = 1 / (1 - BETA**class_sizes)
        losses = losses * (class_weights / class_weights.mean())[labels]
        class_temperature = 0.95 + 0.05 * len(class_sizes) * (class_sizes / class_sizes.sum())[:, None]
        class_temperature = class_temperature / class_temperature.max()

    off_target_alpha = (
        logits.double().exp() * (1 - target) + 1
    ).mT  # evidence reaches e³⁰, where float32's lgamma is noise
    uniform = Dirichlet(off_target_alpha.new_ones(len(class_sizes)), validate_args=False)
    losses = losses + kl_weight * kl_divergence(Dirichlet(off_target_alpha, validate_args=False), uniform).float()

    joint = (combine_experts(logits.detach(), weights) / class_temperature).log_softmax(0)
    losses = losses - DIVERSITY_WEIGHT * class_temperature.mean() ** 2 * (
        joint.exp() * (joint - (logits / class_temperature).log_softmax(1))
    ).sum(1)
    is_engaged = weights >= ENGAGEMENT_THRESHOLD * weights.amax(1, keepdim=True)
    return ((losses * is_engaged).sum(1) / is_engaged.sum(1)).sum()


class Experts(nn.Module):
    """A shared first layer, then a branch and a cosine classifier per expert."""

    def __init__(self, width: int, hidden: Sequence[int], expert_count: int, class_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(make_hidden_layers(1, (width, hidden[0])), make_hidden_layers(expert_count, hidden))
        self.directions = nn.Parameter(normalize(torch.randn(expert_count, class_count, hidden[-1]), dim=2))

    def compute_logits(self, x: Tensor) -> Tensor:
        return LOGIT_SCALE * normalize(self.directions, dim=2) @ normalize(self.layers(x.T), dim=1)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.compute_logits(x)
        return combine_experts(logits, compute_prefix_weights(logits)).T


@dataclass(kw_only=True, eq=False, repr=False)
class TLC(SingleView):
    """Evidential experts on one view; a later expert trains on the rows where earlier ones are uncertain."""

    experts: PositiveInt = 3
    epochs: PositiveInt = 120
    learning_rate: PositiveFloat = 0.005

    def _train_network(self, x: Tensor, labels: Tensor, class_sizes: Tensor, epochs: int) -> nn.Module:
        network = Experts(x.shape[1], self.hidden, self.experts, len(class_sizes))

        def compute_batch_loss(index: Tensor, epoch: int) -> Tensor:
            kl_weight = FINAL_KL_WEIGHT * (epoch + 1) / epochs
            return compute_expert_loss(
                network.compute_logits(x[index]), labels[index], class_sizes, kl_weight, epoch >= 0.8 * epochs
            )

        def compute_rate_factor(epoch: int) -> float:
            return min(1, (epoch + 1) / 5) * 0.1 ** ((epoch >= 0.8 * epochs) + (epoch >= 0.9 * epochs))

        optimizer = torch.optim.SGD(
            network.parameters(), self.learning_rate, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True
        )
        minimize_loss(compute_batch_loss, optimizer, len(x), epochs, self.batch_size, compute_rate_factor)
        return network
