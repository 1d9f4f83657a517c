"""DUA-Nets: Geng, Han, Zhang and Hu, "Uncertainty-Aware Multi-View Representation Learning", AAAI 2021."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor, nn

from tmlc_dist.baselines.base import Baseline, ScaledRows
from tmlc_dist.baselines.layers import (
    GroupedLinear,
    ViewOutputLayer,
    Widths,
    compute_view_errors,
    make_hidden_layers,
    minimize_loss,
)


class Decoders(nn.Module):
    """From codes (B, code size) to each view and its log-variance."""

    def __init__(self, code_size: int, hidden: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        view_count, sizes = len(widths), (code_size, *hidden)
        self.mean = nn.Sequential(make_hidden_layers(view_count, sizes), ViewOutputLayer(hidden[-1], widths))
        self.noise = nn.Sequential(make_hidden_layers(view_count, sizes), GroupedLinear(view_count, hidden[-1], 1))

    def compute_log_variance(self, codes: Tensor) -> Tensor:
        """Return each view's log-variance, (B, V)."""
        return self.noise(codes.T)[:, 0].T

    def compute_errors(self, codes: Tensor, rows: ScaledRows) -> Tensor:
        """Return (B, V) mean squared errors, 0 for an absent view."""
        return compute_view_errors(self.mean(codes.T), rows.concatenated, rows.widths) * rows.present


@dataclass(kw_only=True, eq=False, repr=False)
class DUANets(Baseline):
    """A free code per row, learnt without labels by reconstructing its views; then nearest neighbours on the codes."""

    code_size: PositiveInt = 20
    hidden: Widths = (64,)
    epochs: tuple[NonNegativeInt, NonNegativeInt] = (200, 100)
    learning_rates: tuple[PositiveFloat, PositiveFloat] = (5e-3, 1e-3)
    batch_size: PositiveInt = 2000
    embedding_steps: PositiveInt = 50
    n_neighbors: PositiveInt = 3

    def _fit_rows(self, rows: ScaledRows, labels: Tensor) -> None:
        decoders = Decoders(self.code_size, self.hidden, rows.widths)
        codes = nn.Parameter(0.01 * torch.randn(len(rows), self.code_size))
        pretraining_optimizer, gaussian_optimizer = (
            torch.optim.Adam([codes, *decoders.parameters()], r, fused=True) for r in self.learning_rates
        )

        def compute_squared_loss(index: Tensor, _: int) -> Tensor:
            return decoders.compute_errors(codes[index], rows[index]).sum(1).mean()

        def compute_gaussian_loss(index: Tensor, _: int) -> Tensor:
            log_variance = decoders.compute_log_variance(codes[index]) * rows.present[index]
            return (decoders.compute_errors(codes[index], rows[index]) / log_variance.exp() + log_variance).sum(
                1
            ).mean() / 2

        minimize_loss(compute_squared_loss, pretraining_optimizer, len(rows), self.epochs[0], self.batch_size)
        minimize_loss(
            compute_gaussian_loss,
            gaussian_optimizer,
            len(rows),
            self.epochs[1],
            self.batch_size,
            lambda epoch: 0.9 ** (epoch // 20),
        )
        self.decoders_, self.codes_ = decoders.eval().requires_grad_(False), codes.detach()
        classifier = KNeighborsClassifier(min(self.n_neighbors, len(rows)), weights="distance")
        self.neighbors_ = classifier.fit(self.codes_.numpy(), labels.numpy())

    @torch.enable_grad()
    def _embed_rows(self, rows: ScaledRows) -> Tensor:
        """Fit codes to `rows` under the frozen decoders. Adam is elementwise, so the rows remain independent."""
        codes = self.codes_.mean(0).repeat(len(rows), 1).requires_grad_()
        learning_rate, step_count = float(self.codes_.std()) / 2, self.embedding_steps
        optimizer = torch.optim.Adam([codes], learning_rate, betas=(0.5, 0.999))
        for step in range(step_count):
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - step / step_count)
            optimizer.zero_grad()
            errors = self.decoders_.compute_errors(codes, rows)
            if self.epochs[1] and step >= step_count / 2:
                # The variances only weight the views. With a gradient, a code would minimize variance, not error.
                log_weights = -self.decoders_.compute_log_variance(codes.detach()).where(rows.present, torch.inf)
                errors = errors * log_weights.softmax(1) * rows.present.sum(1, keepdim=True)
            errors.sum().backward()
            optimizer.step()
        return codes.detach()

    def _predict_probabilities(self, rows: ScaledRows) -> Tensor:
        return self._predict_with_classifier(self.neighbors_, self._embed_rows(rows))
