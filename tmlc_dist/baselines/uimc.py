"""UIMC: Xie, Han, Zhang, Bai and Hu, "Exploring and Exploiting Uncertainty for Incomplete Multi-View
Classification", CVPR 2023."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from tmlc_dist.baselines.base import Baseline, ScaledRows
from tmlc_dist.estimator import TMLCClassifier

RIDGE = 1e-3


def sample_gaussian(donors: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Sample `count` rows from the Gaussian with the donors' mean and covariance + `RIDGE` · I, in low-rank form."""
    mean = donors.mean(0)
    factor = (donors - mean) / max(len(donors) - 1, 1) ** 0.5
    coefficients, jitter = (torch.randn(count, size, generator=rng) for size in donors.shape)
    return mean + coefficients @ factor + RIDGE**0.5 * jitter


@dataclass(kw_only=True, eq=False, repr=False)
class UIMC(Baseline):
    """The core loop's method "uimc" on `completions` samples of each absent view. `config` changes its settings."""

    completions: PositiveInt = 30
    n_neighbors: PositiveInt = 10
    config: Mapping[str, Any] | None = None

    def _fit_rows(self, rows: ScaledRows, labels: Tensor) -> None:
        self.rows_, is_complete = rows, rows.present.all(1)
        parts, codes = [rows[is_complete].concatenated], [labels[is_complete]]
        for row in (~is_complete).nonzero():
            select_class_donors = partial(self._select_donors, labels == labels[row])
            parts.append(self._impute_views(rows[row], select_class_donors, torch.default_generator))
            codes.append(labels[row].repeat(self.completions))
        network = TMLCClassifier(method="uimc", config=self.config, view_sizes=rows.widths, random_state=self.seed_)
        self.network_ = network.fit(torch.cat(parts).numpy(), torch.cat(codes).numpy())

    def _predict_probabilities(self, rows: ScaledRows) -> Tensor:
        probability = self._predict_with_classifier(self.network_, rows.concatenated)
        for row in (~rows.present.all(1)).nonzero():
            rng = torch.Generator().manual_seed(self.seed_)  # per row, so that samples are independent of the batch
            completed = self._impute_views(rows[row], partial(self._find_neighbors, rows[row]), rng)
            votes = self._predict_with_classifier(self.network_, completed).argmax(1)
            probability[row] = votes.bincount(minlength=len(self.classes_)).double() / self.completions
        return probability

    def _impute_views(self, row: ScaledRows, select_donors: Callable[[int], Tensor], rng: torch.Generator) -> Tensor:
        """Return copies of `row`, with each absent view v sampled around the training rows in `select_donors(v)`."""
        views = [
            view.expand(self.completions, -1)
            if has_view
            else sample_gaussian(self.rows_.views[v][select_donors(v)], self.completions, rng)
            for v, (view, has_view) in enumerate(zip(row.views, row.present[0], strict=True))
        ]
        return torch.cat(views, dim=1)

    def _select_donors(self, is_preferred: Tensor, view: int) -> Tensor:
        """Return a mask of the `is_preferred` training rows that have `view` or, if none does, of all that have it."""
        has_view = self.rows_.present[:, view]
        return has_view & is_preferred if (has_view & is_preferred).any() else has_view

    def _find_neighbors(self, row: ScaledRows, absent_view: int) -> Tensor:
        """Return the union, over the views of `row`, of its nearest training rows that also have `absent_view`."""
        is_neighbor = torch.zeros(len(self.rows_), dtype=torch.bool)
        for v in row.present[0].nonzero()[:, 0].tolist():
            candidates = self.rows_.present[:, [v, absent_view]].all(1).nonzero()[:, 0]
            distance = (self.rows_.views[v][candidates] - row.views[v]).square().sum(1)
            is_neighbor[candidates[distance.argsort(stable=True)[: self.n_neighbors]]] = True
        return self._select_donors(is_neighbor, absent_view)
