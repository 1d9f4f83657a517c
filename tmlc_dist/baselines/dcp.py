"""DCP: Lin et al., "Dual Contrastive Prediction for Incomplete Multi-View Representation Learning", TPAMI 2022.

Codes are (V, C, B), and each is a distribution over C.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from tmlc_dist.baselines.base import Baseline, ScaledRows
from tmlc_dist.baselines.layers import (
    GroupedLinear,
    ViewInputLayer,
    ViewOutputLayer,
    Widths,
    compute_view_errors,
    make_activation,
    make_hidden_layers,
    minimize_loss,
)
from tmlc_dist.errors import DataError

ENTROPY_WEIGHT, OTHER_PAIRS_WEIGHT, RECONSTRUCTION_WEIGHT, PREDICTION_WEIGHT, EPSILON = 10, 0.1, 0.1, 0.1, 1e-16


def compute_instance_loss(codes: Tensor) -> Tensor:
    """Minus the mutual information of each pair of views, with extra weight on the entropy of the marginals."""
    first, second = torch.triu_indices(len(codes), len(codes), 1)
    joint = codes.index_select(0, first) @ codes.index_select(0, second).mT
    joint = ((joint + joint.mT) / (2 * codes.shape[2])).clamp(min=EPSILON)
    marginal = joint.sum(2)
    pair_losses = 2 * ENTROPY_WEIGHT * (marginal * marginal.log()).sum(1) - (joint * joint.log()).sum((1, 2))
    return (pair_losses[0] + OTHER_PAIRS_WEIGHT * pair_losses[1:].sum()) / len(codes)


def compute_class_loss(codes: Tensor, labels: Tensor) -> Tensor:
    """Sum over rows of the highest mean dot product with a class's other rows, minus that with the true class's."""
    h, membership = codes.flatten(0, 1), one_hot(labels).float()
    similarity = (h.T @ (h @ membership) - membership * h.square().sum(0)[:, None]) / (
        membership.sum(0) - membership
    ).clamp(min=1)
    return (similarity.amax(1) - (similarity * membership).sum(1)).sum()


class Autoencoders(nn.Module):
    """An encoder and a decoder per view, and a predictor from each view's code to every other's."""

    def __init__(self, widths: Sequence[int], hidden: Sequence[int], code_size: int, predictor: Sequence[int]) -> None:
        super().__init__()
        view_count = len(widths)
        self.source, self.target = (1 - torch.eye(view_count)).nonzero().T
        pair_count = len(self.source)
        self.encode = nn.Sequential(
            ViewInputLayer(widths, hidden[0]),
            make_activation(view_count, hidden[0]),
            make_hidden_layers(view_count, hidden),
            GroupedLinear(view_count, hidden[-1], code_size),
            nn.Softmax(1),
        )
        self.decode = nn.Sequential(
            make_hidden_layers(view_count, (code_size, *reversed(hidden))),
            ViewOutputLayer(hidden[0], widths),
            nn.BatchNorm1d(sum(widths)),
            nn.ReLU(),
        )
        self.predict = nn.Sequential(
            make_hidden_layers(pair_count, (code_size, *predictor)),
            GroupedLinear(pair_count, predictor[-1], code_size),
            nn.Softmax(1),
        )

    def compute_loss(self, rows: ScaledRows, labels: Tensor) -> Tensor:
        codes = self.encode(rows.views)
        reconstruction_loss = compute_view_errors(self.decode(codes), rows.concatenated, rows.widths).mean(
            0
        ).sum() / max(len(codes) - 2, 1)
        predicted_codes = self.predict(codes.index_select(0, self.source))
        prediction_loss = nn.functional.mse_loss(predicted_codes, codes.index_select(0, self.target)) * (len(codes) - 1)
        return (
            compute_instance_loss(codes)
            + compute_class_loss(codes, labels)
            + RECONSTRUCTION_WEIGHT * reconstruction_loss
            + PREDICTION_WEIGHT * prediction_loss
        )

    def forward(self, rows: ScaledRows) -> Tensor:
        """Return the codes (B, V · C). An absent view's code is the mean of its predictions from the present ones."""
        codes, present = self.encode(rows.views), rows.present.T.unsqueeze(1)
        if not present.all():
            predicted_codes = self.predict(codes[self.source]) * present[self.source]
            codes = codes.where(
                present, torch.zeros_like(codes).index_add(0, self.target, predicted_codes) / present.sum(0)
            )
        return codes.flatten(0, 1).T


@dataclass(kw_only=True, eq=False, repr=False)
class DCP(Baseline):
    """Learns codes that agree across views and within classes, and predicts the class with the nearest mean code."""

    hidden: Widths = (128,)
    code_size: PositiveInt = 128
    predictor: Widths = (32,)
    epochs: PositiveInt = 50
    learning_rate: PositiveFloat = 1e-3
    batch_size: PositiveInt = 256
    scaling = "range"

    def _fit_rows(self, rows: ScaledRows, labels: Tensor) -> None:
        complete_rows = rows.present.all(1).nonzero()[:, 0]
        if len(rows.views) < 2 or len(complete_rows) < 2:
            raise DataError(
                f"DCP needs two or more views, and two training rows that have them all. The data has "
                f"{len(rows.views)} view(s) and {len(complete_rows)} such row(s). Choose another method."
            )
        network = Autoencoders(rows.widths, self.hidden, self.code_size, self.predictor)

        def compute_batch_loss(index: Tensor, _: int) -> Tensor:
            return network.compute_loss(rows[complete_rows[index]], labels[complete_rows[index]])

        optimizer = torch.optim.Adam(network.parameters(), self.learning_rate, fused=True)
        minimize_loss(compute_batch_loss, optimizer, len(complete_rows), self.epochs, self.batch_size)
        self.network_ = network.eval().requires_grad_(False)
        self.centres_ = normalize(one_hot(labels, len(self.classes_)).T.float(), p=1) @ network(rows)

    def _predict_probabilities(self, rows: ScaledRows) -> Tensor:
        return normalize(self.network_(rows) @ self.centres_.T + EPSILON, p=1, eps=0)
