"""DMVLS: Wan et al., "Decouple then Classify: A Dynamic Multi-view Labeling Strategy with Shared and Specific
Information", ICML 2024. Every training row has a label here, so there are no rounds of labelling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from tmlc_dist.baselines.base import Baseline, ScaledRows
from tmlc_dist.baselines.layers import GroupedLinear, ViewInputLayer, ViewOutputLayer, minimize_loss

VIEW_WEIGHT, CLASS_WEIGHT = 1, 32


def compute_view_loss(logits: Tensor) -> Tensor:
    """From discriminator `logits` (V + 1, V, B): a specific code must identify its view, and the shared one none."""
    log_p = logits.log_softmax(1)
    kl_to_uniform = (log_p[-1].exp() * log_p[-1]).sum(0) + math.log(logits.shape[1])
    return (kl_to_uniform - log_p[:-1].diagonal().sum(1)).mean()


def _make_three_layer_mlp(group_count: int, input_size: int, output_size: int) -> nn.Module:
    first, second, third = (
        GroupedLinear(group_count, input_size, width) for width in (input_size, input_size, output_size)
    )
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), third)


class Decoupler(nn.Module):
    """Codes are (V + 1, C, B): one specific to each view, then the shared one."""

    def __init__(self, widths: Sequence[int], hidden: int, code_size: int, class_count: int) -> None:
        super().__init__()
        # A convolution of width 1 is one linear layer shared by all the codes.
        self.encoder = nn.Sequential(
            ViewInputLayer([*widths, sum(widths)], hidden), nn.Tanh(), nn.Conv1d(hidden, code_size, 1), nn.Tanh()
        )
        self.decoder = nn.Sequential(nn.Conv1d(code_size, hidden, 1), nn.Tanh(), ViewOutputLayer(hidden, widths))
        self.discriminator = nn.Sequential(
            nn.Conv1d(code_size, code_size, 1),
            nn.Tanh(),
            nn.Conv1d(code_size, code_size, 1),
            nn.Tanh(),
            nn.Conv1d(code_size, len(widths), 1),
        )
        self.classifiers = _make_three_layer_mlp(2, code_size, class_count)

    def forward(self, rows: ScaledRows) -> tuple[Tensor, Tensor]:
        """Return the codes, and the logits (2, K, B) from the summed specific codes and from the shared one."""
        codes = self.encoder([*rows.views, rows.concatenated])
        return codes, self.classifiers(torch.stack([codes[:-1].sum(0), codes[-1]]))

    def compute_loss(self, rows: ScaledRows, labels: Tensor) -> Tensor:
        codes, logits = self(rows)
        reconstruction_loss = (self.decoder(codes[:-1] + codes[-1]) - rows.concatenated).square().sum(1).mean()
        classification_loss = 2 * cross_entropy(logits, labels.expand(2, -1))
        return (
            reconstruction_loss
            + VIEW_WEIGHT * compute_view_loss(self.discriminator(codes))
            + CLASS_WEIGHT * classification_loss
        )


@dataclass(kw_only=True, eq=False, repr=False)
class DMVLS(Baseline):
    """Views split into shared and specific codes, with a classifier on each; the more confident one decides."""

    hidden: PositiveInt = 128
    code_size: PositiveInt = 64
    epochs: PositiveInt = 150
    learning_rate: PositiveFloat = 1e-3
    batch_size: PositiveInt = 128

    def _fit_rows(self, rows: ScaledRows, labels: Tensor) -> None:
        self.network_ = network = Decoupler(rows.widths, self.hidden, self.code_size, len(self.classes_))
        optimizer = torch.optim.Adam(network.parameters(), self.learning_rate, fused=True)
        minimize_loss(
            lambda index, _: network.compute_loss(rows[index], labels[index]),
            optimizer,
            len(rows),
            self.epochs,
            self.batch_size,
        )

    def _predict_probabilities(self, rows: ScaledRows) -> Tensor:
        return normalize(self.network_(rows)[1].softmax(1).amax(0).T, p=1)
