"""What a member is given to train."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tmlc_dist.config import Config
from tmlc_dist.data.matrices import Matrix
from tmlc_dist.data.shards import Shard
from tmlc_dist.data.splitting.splits import Task
from tmlc_dist.features import ViewTransform
from tmlc_dist.features.statistics import DatasetStatistics
from tmlc_dist.optimization.feature_store import FeatureLayout
from tmlc_dist.optimization.recorder import TrainingRecorder
from tmlc_dist.oversampling.interpolation import MixturePlan
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.uncertainty.calibration import Calibration


@dataclass(frozen=True)
class SplitMasks:
    """Masks over all the rows of the input.

    Small classes cannot spare rows. So where the initializer gives held-out scores in closed form, their validation
    rows are in its sample too, unless their group also has a row of a large class.
    """

    usable: np.ndarray  # the training rows that have a view
    sampled: np.ndarray  # the rows of `DatasetStatistics.sample`
    validation: np.ndarray  # the rows that later members hold out
    unseen: np.ndarray  # the validation rows whose groups the view networks never see
    gradient: np.ndarray  # the rows on which the view networks take gradient steps


@dataclass(frozen=True)
class TrainingData:
    task: Task
    shard: Shard  # this rank's rows
    masks: SplitMasks
    statistics: DatasetStatistics
    class_counts: np.ndarray  # of the usable rows
    transforms: list[ViewTransform]  # the model's own list
    transform_sample: list[Matrix]  # the views of the rows that the transforms were fitted to
    calibration: Calibration | None  # the held-out cases of the model so far; None in the paper's recipe

    def create_layout(self, spans: list[int]) -> FeatureLayout:
        sparse = {v: self.statistics.moments[v] for v, transform in enumerate(self.transforms) if transform.is_sparse}
        return FeatureLayout(spans, {v: int(m.nonzero.sum() / max(m.count.max(), 1)) + 1 for v, m in sparse.items()})


@dataclass
class TrainingContext:
    config: Config
    group: ProcessGroup
    device: torch.device
    recorder: TrainingRecorder
    resources: ExitStack  # closed when the fit ends
    plans: dict[str, MixturePlan] = field(default_factory=dict)  # by member; parents are row indices of the input
    cache: dict[type, Any] = field(default_factory=dict)  # by type, what several members compute from the data alike
    is_streamed: bool = False  # whether a member's features exceeded the memory budget
