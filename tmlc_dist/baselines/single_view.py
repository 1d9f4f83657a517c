"""Methods that read one view, and the selection of that view from the training rows."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from tmlc_dist.baselines.base import Baseline, ScaledRows
from tmlc_dist.baselines.layers import Widths
from tmlc_dist.data.splitting.splits import sample_holdout
from tmlc_dist.errors import ConfigError, DataError
from tmlc_dist.support.seeds import create_rng

VALIDATION_FRACTION, TRIAL_EPOCH_FRACTION = 1 / 3, 1 / 4


@dataclass(kw_only=True, eq=False, repr=False)
class SingleView(Baseline):
    """`view` names the view to read. By default a short fit per view selects the best on validation rows: `view_`."""

    view: str | None = None
    hidden: Widths = (128, 128)
    epochs: PositiveInt = 200
    learning_rate: PositiveFloat = 0.1
    batch_size: PositiveInt = 128

    @abstractmethod
    def _train_network(self, x: Tensor, labels: Tensor, class_sizes: Tensor, epochs: int) -> nn.Module:
        """Return a trained network from (B, width) to logits (B, K). `class_sizes` are at least 1."""

    def _fit_rows(self, rows: ScaledRows, labels: Tensor) -> None:
        names = [view.name for view in self.schema_]
        if self.view is not None and self.view not in names:
            raise ConfigError(f"There is no view {self.view!r}. Choose one of: {', '.join(names)}.")
        self.index_ = self._select_view(rows, labels) if self.view is None else names.index(self.view)
        self.view_, has_view = names[self.index_], self._get_predictable_mask(rows)
        if has_view.sum() < 2:
            raise DataError(f"Only one training row has the view {self.view_!r}. Give more rows, or another `view`.")
        self.network_ = self._fit_network(rows.views[self.index_][has_view], labels[has_view], self.epochs)

    def _fit_network(self, x: Tensor, labels: Tensor, epochs: int) -> nn.Module:
        return self._train_network(x, labels, labels.bincount(minlength=len(self.classes_)).clamp(min=1), epochs).eval()

    def _select_view(self, rows: ScaledRows, labels: Tensor) -> int:
        if len(rows.views) == 1:
            return 0
        is_validation = torch.from_numpy(
            sample_holdout(labels.numpy(), VALIDATION_FRACTION, create_rng(self.seed_, "view"), self._groups)
        )
        is_scored = (
            is_validation if is_validation.any() else ~is_validation
        )  # with one row per class, the training rows are scored
        true_labels = labels[is_scored]
        weights = 1 / true_labels.bincount()[true_labels]
        scores: list[tuple[float, ...]] = []
        for x, has_view in zip(rows.views, rows.present.T, strict=True):
            if (is_training := has_view & ~is_validation).sum() < 2:
                scores.append((-1.0, -1.0))
                continue
            network = self._fit_network(
                x[is_training], labels[is_training], math.ceil(TRIAL_EPOCH_FRACTION * self.epochs)
            )
            with torch.no_grad():
                probability = network(x[is_scored]).softmax(1)
            # Balanced accuracy, with ties broken by the true class's probability. A row without the view is an error.
            is_correct, true_class_probability = (
                probability.argmax(1) == true_labels,
                probability.gather(1, true_labels[:, None])[:, 0],
            )
            scores.append(
                tuple(
                    round(float((weights * has_view[is_scored] * part).sum()), 5)
                    for part in (is_correct, true_class_probability)
                )
            )
        return scores.index(max(scores))

    def _get_predictable_mask(self, rows: ScaledRows) -> Tensor:
        return rows.present[:, self.index_]

    def _predict_probabilities(self, rows: ScaledRows) -> Tensor:
        return self.network_(rows.views[self.index_]).softmax(1)
