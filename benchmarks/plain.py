"""The plain baseline: a direct PyTorch implementation of the paper's recipe, with no optimization.

It shares no code with the product, so the tests also use it as an oracle.
"""

from typing import Self

import numpy as np
import torch
from sklearn.preprocessing import MinMaxScaler
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


def compute_evidential_loss(evidence: Tensor, y: Tensor, annealing: float) -> Tensor:
    alpha = evidence + 1
    fit_term = (y * (torch.digamma(alpha.sum(1, keepdim=True)) - torch.digamma(alpha))).sum(1)
    alpha_tilde = y + (1 - y) * alpha
    total = alpha_tilde.sum(1, keepdim=True)
    kl = torch.lgamma(total[:, 0]) - torch.lgamma(y.new_tensor(y.shape[1])) - torch.lgamma(alpha_tilde).sum(1)
    kl = kl + ((alpha_tilde - 1) * (torch.digamma(alpha_tilde) - torch.digamma(total))).sum(1)
    return (fit_term + annealing * kl).mean()


def compute_conflict_loss(evidences: list[Tensor]) -> Tensor:
    alpha = torch.stack(evidences) + 1
    strength = alpha.sum(2, keepdim=True)
    p, certainty = alpha / strength, 1 - alpha.shape[2] / strength[..., 0]
    total = sum(((p - p[v]).abs().sum(2) / 2 * certainty * certainty[v]).sum(0) for v in range(len(p)))
    return torch.mean(torch.as_tensor(total)) / max(len(p) - 1, 1)


def compute_total_loss(evidences: list[Tensor], labels: Tensor, annealing: float) -> Tensor:
    y = functional.one_hot(labels, evidences[0].shape[1]).to(evidences[0].dtype)
    opinions = [*evidences, torch.stack(evidences).mean(0)]
    return torch.stack([compute_evidential_loss(e, y, annealing) for e in opinions]).mean() + compute_conflict_loss(
        evidences
    )


def make_pseudo_rows(
    views: list[Tensor], evidences: list[Tensor], labels: Tensor, centres: Tensor, neighbor_count: int
) -> list[Tensor]:
    joint = torch.stack(evidences).mean(0)
    distance = torch.cdist(joint[centres], joint)
    distance[torch.arange(len(centres)), centres] = -1
    parents = distance.topk(min(neighbor_count + 1, len(joint)), largest=False).indices
    pseudo_rows = []
    for x, evidence in zip(views, evidences, strict=True):
        alpha = (evidence[centres, None] + evidence[parents]) / 2 + 1
        strength = alpha.sum(2)
        p = alpha[torch.arange(len(centres)), :, labels[centres]] / strength
        weight = 1 / (-torch.exp(alpha.shape[2] / strength) * p.log())
        pseudo_rows.append(torch.einsum("nr,nrd->nd", weight / weight.sum(1, keepdim=True), x[parents]))
    return pseudo_rows


class PlainTMLC:
    def __init__(self, epochs: tuple[int, int] = (500, 200), neighbors: int = 5, seed: int = 0) -> None:
        self.epochs, self.neighbors, self.seed = epochs, neighbors, seed

    def fit(self, views: list[np.ndarray], y: np.ndarray) -> Self:
        """`y` holds class indices."""
        torch.manual_seed(self.seed)
        self.scalers = [MinMaxScaler().fit(x) for x in views]
        inputs, labels = self._scale_views(views), torch.as_tensor(y, dtype=torch.long)
        class_sizes = labels.bincount()
        self.layers = nn.ModuleList(nn.Linear(x.shape[1], len(class_sizes)) for x in inputs)
        self._train_phase(inputs, labels, self.epochs[0], 0.008)
        rows = [torch.where(labels == k)[0] for k in range(len(class_sizes))]
        centres = torch.cat(
            [
                class_rows[torch.randint(len(class_rows), (int(class_sizes.max()) - len(class_rows),))]
                for class_rows in rows
            ]
        )
        with torch.no_grad():
            pseudo_rows = make_pseudo_rows(inputs, self._compute_evidence(inputs), labels, centres, self.neighbors)
        inputs = [torch.cat(pair) for pair in zip(inputs, pseudo_rows, strict=True)]
        self._train_phase(inputs, torch.cat([labels, labels[centres]]), self.epochs[1], 0.003)
        return self

    def predict(self, views: list[np.ndarray]) -> np.ndarray:
        with torch.no_grad():
            return torch.stack(self._compute_evidence(self._scale_views(views))).mean(0).argmax(1).numpy()

    def _scale_views(self, views: list[np.ndarray]) -> list[Tensor]:
        return [torch.tensor(s.transform(x), dtype=torch.float32) for s, x in zip(self.scalers, views, strict=True)]

    def _compute_evidence(self, inputs: list[Tensor]) -> list[Tensor]:
        return [functional.softplus(layer(x)) for layer, x in zip(self.layers, inputs, strict=True)]

    def _train_phase(self, inputs: list[Tensor], labels: Tensor, epochs: int, learning_rate: float) -> None:
        loader = DataLoader(TensorDataset(*inputs, labels), batch_size=100, shuffle=True)
        optimizer = torch.optim.Adam(self.layers.parameters(), lr=learning_rate, weight_decay=1e-5)
        for epoch in range(1, epochs + 1):
            for *batch, y in loader:
                loss = compute_total_loss(self._compute_evidence(batch), y, min(1, epoch / 50))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
