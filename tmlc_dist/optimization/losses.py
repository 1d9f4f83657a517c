"""The training objective. Shapes are those of `opinions`; labels are (B,)."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tmlc_dist import opinions
from tmlc_dist.cpu_kernels.gradient import compute_consensus_gradient
from tmlc_dist.optimization.evidence import SOFTPLUS_SHIFT, Activation, apply_shifted_softplus, compute_view_evidence


def compute_evidential_loss(evidence: Tensor, labels: Tensor, kl_weight: float) -> Tensor:
    """Eq. 16 for each row: the expected cross-entropy (Eq. 14) plus the penalty on wrong evidence (Eq. 15)."""
    classes = evidence.shape[-2]
    alpha = evidence + 1
    label_index = labels.expand(*alpha.shape[:-2], 1, -1)
    cross_entropy = alpha.sum(-2).digamma() - alpha.gather(-2, label_index).squeeze(-2).digamma()
    wrong_alpha = alpha.scatter(-2, label_index, 1.0)
    total = wrong_alpha.sum(-2)
    terms = ((wrong_alpha - 1) * wrong_alpha.digamma() - wrong_alpha.lgamma()).sum(-2)
    return cross_entropy + kl_weight * (
        total.lgamma() - math.lgamma(classes) - (total - classes) * total.digamma() + terms
    )


@dataclass(frozen=True)
class Objective(ABC):
    """What training minimises, from logits (V, K, B), discounts (V, B), labels, and the epoch counted from 1."""

    activation: Activation
    fusion: opinions.Fusion

    @abstractmethod
    def __call__(self, logits: Tensor, discount: Tensor, labels: Tensor, epoch: int) -> Tensor:
        """Each row's loss, (B,)."""

    def compute_consensus(self, logits: Tensor, discount: Tensor) -> Tensor:
        return self.fusion(compute_view_evidence(self.activation, logits, discount), discount)

    def with_class_sizes(self, class_sizes: Tensor, beta: float) -> Objective:
        """The objective for rows with these class sizes, (K,), and a calibration of this inverse temperature."""
        return self

    def compute_gradient(
        self, logits: Tensor, discount: Tensor, labels: Tensor, epoch: int, scale: float, out: Tensor
    ) -> None:
        """Write to `out` the gradient of `scale` times the summed loss with respect to the logits."""
        leaf = logits.detach().requires_grad_()
        out.copy_(torch.autograd.grad(self(leaf, discount, labels, epoch).sum() * scale, leaf)[0])


@dataclass(frozen=True)
class EvidentialObjective(Objective):
    """The paper's: the mean of Eq. 16 over the present views and their joint opinion, plus ECML's conflict term."""

    kl_weight: float
    anneal_epochs: int
    conflict_weight: float
    has_soft_discounts: (
        bool  # whether a discount may lie between 0 and 1, which the closed-form gradient does not cover
    )

    def compute_kl_weight(self, epoch: int) -> float:
        """λ of Eq. 16."""
        return self.kl_weight * min(1, epoch / self.anneal_epochs)

    def __call__(self, logits: Tensor, discount: Tensor, labels: Tensor, epoch: int) -> Tensor:
        evidence = compute_view_evidence(self.activation, logits, discount)
        joint, views = self.fusion(evidence, discount), discount.sum(0)
        losses = compute_evidential_loss(torch.cat([evidence, joint[None]]), labels, self.compute_kl_weight(epoch))
        loss = ((losses[:-1] * discount).sum(0) + losses[-1]) / (views + 1)
        if self.conflict_weight:
            loss = loss + self.conflict_weight * views * opinions.conflict(evidence, discount)
        return loss

    def compute_gradient(
        self, logits: Tensor, discount: Tensor, labels: Tensor, epoch: int, scale: float, out: Tensor
    ) -> None:
        if self.has_soft_discounts or not (
            self.activation is softplus and self.fusion is opinions.consensus and logits.is_cpu
        ):
            return super().compute_gradient(logits, discount, labels, epoch, scale, out)
        weights = self.compute_kl_weight(epoch), self.conflict_weight, scale
        torch.sigmoid(logits, out=out)
        compute_consensus_gradient(logits.numpy(), discount.numpy(), labels.numpy(), *weights, out.numpy())


@dataclass(frozen=True)
class CalibratedObjective(Objective):
    """The cross-entropy of the calibrated joint opinion, softmax(β · consensus).

    Logit adjustment: the log class sizes are added in training, so the evidence comes out as for equal classes.
    """

    beta: float = 1.0
    log_sizes: Tensor | float = 0.0  # (K, 1)

    def with_class_sizes(self, class_sizes: Tensor, beta: float) -> Objective:
        return replace(self, beta=beta, log_sizes=class_sizes.clamp(min=1).log()[:, None])

    def __call__(self, logits: Tensor, discount: Tensor, labels: Tensor, epoch: int) -> Tensor:
        return (
            -(self.beta * self.compute_consensus(logits, discount) + self.log_sizes)
            .log_softmax(0)
            .gather(0, labels[None])[0]
        )

    def compute_gradient(
        self, logits: Tensor, discount: Tensor, labels: Tensor, epoch: int, scale: float, out: Tensor
    ) -> None:
        if not (self.activation is apply_shifted_softplus and self.fusion is opinions.consensus_of_all):
            return super().compute_gradient(logits, discount, labels, epoch, scale, out)
        view_weights = discount * (self.beta / len(logits))
        errors = compute_view_evidence(self.activation, logits, view_weights).sum(0).add_(self.log_sizes).softmax(0)
        errors.scatter_(0, labels[None], -1, reduce="add")
        torch.add(logits, SOFTPLUS_SHIFT, out=out).sigmoid_().mul_(view_weights.unsqueeze(1)).mul_(errors.mul_(scale))


@dataclass(frozen=True)
class CrossEntropy(CalibratedObjective):
    """For the joint network, whose logits (1, K, B) are trained alone and become evidence afterwards."""

    def compute_consensus(self, logits: Tensor, discount: Tensor) -> Tensor:
        return logits[0]

    def compute_gradient(
        self, logits: Tensor, discount: Tensor, labels: Tensor, epoch: int, scale: float, out: Tensor
    ) -> None:
        # Probabilities are kept above e⁻⁴⁰ of the largest: denormal numbers would slow every product that follows.
        scores = logits[0] + self.log_sizes
        torch.softmax(scores.sub_(scores.amax(0)).clamp_(min=-40), 0, out=out[0])
        out[0].scatter_(0, labels[None], -1, reduce="add").mul_(scale)
