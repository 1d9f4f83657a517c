"""Class-balanced gradient-boosted trees on the concatenated views, by LightGBM."""

from dataclasses import dataclass

import lightgbm
import torch
from pydantic import PositiveFloat, PositiveInt
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor

from tmlc_dist.baselines.base import Baseline, ScaledRows


@dataclass(kw_only=True, eq=False, repr=False)
class LightGBM(Baseline):
    """The parameters are LightGBM's. Its default `min_child_samples` of 20 could not isolate a rare class."""

    n_estimators: PositiveInt = 100
    learning_rate: PositiveFloat = 0.1
    num_leaves: PositiveInt = 31
    min_child_samples: PositiveInt = 5
    colsample_bynode: PositiveFloat = 0.3
    reg_lambda: PositiveFloat = 1.0

    def _fit_rows(self, rows: ScaledRows, labels: Tensor) -> None:
        settings = self.get_params() | {"objective": "multiclass", "num_class": len(self.classes_)}
        settings |= {"random_state": self.seed_, "deterministic": True, "force_col_wise": True, "verbose": -1}
        settings["num_threads"] = torch.get_num_threads()  # LightGBM's default would oversubscribe parallel trials
        del settings["view_sizes"]
        round_count, weights = settings.pop("n_estimators"), compute_sample_weight("balanced", labels.numpy())
        self.booster_ = lightgbm.train(
            settings, lightgbm.Dataset(rows.matrix, labels.numpy(), weight=weights), round_count
        )

    def _predict_probabilities(self, rows: ScaledRows) -> Tensor:
        return torch.as_tensor(self.booster_.predict(rows.matrix, num_threads=torch.get_num_threads()))
