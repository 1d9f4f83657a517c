"""A whole fit, stage by stage. Every rank runs the same stages."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch

from tmlc_dist.config import Config
from tmlc_dist.data.shards import Shard
from tmlc_dist.data.splitting.splits import Task
from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.rate_drift import count_training_missing
from tmlc_dist.ensemble.replaced_cells import count_training_cells, format_replaced_counts
from tmlc_dist.ensemble.serialization import assemble_model
from tmlc_dist.errors import ConfigError
from tmlc_dist.features.statistics import DatasetStatistics
from tmlc_dist.members.base import Encoders, ModelSpec
from tmlc_dist.members.context import SplitMasks, TrainingContext, TrainingData
from tmlc_dist.members.recipes import Recipe, make_recipe
from tmlc_dist.members.view_networks.initializers import TrainingSample
from tmlc_dist.members.view_networks.member import ViewNetworksMember
from tmlc_dist.optimization.checkpoints import CheckpointStore
from tmlc_dist.optimization.loop import CurvePoint
from tmlc_dist.optimization.recorder import EpochCallback, TrainingRecorder
from tmlc_dist.oversampling.interpolation import MixturePlan
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.torch_state import isolate_torch_state
from tmlc_dist.training.ensemble_trainer import EnsembleTrainer
from tmlc_dist.training.incomplete_rows import fit_incomplete_rows
from tmlc_dist.training.split_masks import assign_rows
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.held_out import HeldOutCases

CPU = torch.device("cpu")


@dataclass(frozen=True)
class FitResult:
    model: Model
    history: list[CurvePoint]
    plan: MixturePlan | None  # of the last member that has pseudo-rows; its parents are row indices of the input
    pseudo_counts: np.ndarray  # (K,)
    filled_cells: dict[str, int]  # imputed or clipped cells, by feature name
    streamed: bool
    seconds: dict[str, float]  # by stage


def fit_model(
    task: Task,
    shard: Shard,
    config: Config,
    group: ProcessGroup,
    device: torch.device = CPU,
    encoders: Encoders | None = None,
    checkpoints: CheckpointStore | None = None,
    on_epoch: EpochCallback | None = None,
) -> FitResult:
    with (
        isolate_torch_state(device, config.threads, None if encoders is None else config.seed),
        ExitStack() as resources,
    ):
        recorder, recipe = TrainingRecorder(group, checkpoints, on_epoch), make_recipe(config, encoders is not None)
        context = TrainingContext(config, group, device, recorder, resources)
        with recorder.time_stage("survey"):  # stage names are keys of metrics.json
            masks, statistics = assign_rows(task, shard, recipe, group)
        counts = np.bincount(task.codes[masks.usable], minlength=len(task.classes))
        _log_data_summary(recorder, task, masks, statistics, counts)
        sampled = masks.sampled
        row_fields = statistics.sample, task.codes[sampled], task.groups[sampled], masks.validation[sampled]
        sample = TrainingSample(statistics.moments, len(counts), int(masks.gradient.sum()), *row_fields)
        spec = ModelSpec(config, [view.name for view in task.schema], len(counts), [], encoders)
        with recorder.time_stage("design"):
            if restored := recorder.restored:
                recorder.log_message(
                    f"Resuming after {restored.stage}{f', epoch {restored.epoch}' if restored.epoch else ''}."
                )
                model = assemble_model(restored.tensors, config, task.schema, task.classes, counts, encoders)
            else:
                model = _initialize_model(task, masks, counts, sample, spec, recipe, group)
        model.missing_counts = count_training_missing(task.schema, statistics)
        if filled_cells := count_training_cells(task.schema, model.transforms, statistics, shard, masks.usable, group):
            recorder.log_message(format_replaced_counts(filled_cells))
        transform_sample = recipe.initializer.select_transform_sample(sample).views
        data = TrainingData(task, shard, masks, statistics, counts, model.transforms, transform_sample, None)
        EnsembleTrainer(model, spec._replace(transforms=model.transforms), data, context).train_members()
        with recorder.time_stage("calibrate"):
            fit_incomplete_rows(model, data, group)
    plan = next((context.plans[name] for name in reversed(model.members) if name in context.plans), None)
    pseudo_counts = np.bincount(task.codes[plan.parents[:, 0]], plan.copies, len(counts)) if plan else 0 * counts
    return FitResult(
        model, recorder.history, plan, pseudo_counts.astype(int), filled_cells, context.is_streamed, recorder.seconds
    )


def _log_data_summary(
    recorder: TrainingRecorder, task: Task, masks: SplitMasks, statistics: DatasetStatistics, counts: np.ndarray
) -> None:
    log = recorder.log_message
    if empty_count := (~statistics.has_view.any(1)).sum():
        log(f"{empty_count:,} training rows have no view at all and are left out.")
    for view, moments in zip(task.schema, statistics.moments, strict=True):
        if not (moments.high > moments.low).any():
            remedy = "If its values differ only past their 7th digit, subtract their offset."
            log(f"View {view.name!r} is constant as float32, and carries no information. {remedy}", logging.WARNING)
    log(f"Training on {counts.sum():,} rows; class sizes run from {counts.max():,} to {counts.min():,}.")
    if task.times is not None and masks.validation.any():
        log(f"The latest rows of each class, {masks.validation.sum():,} in all, serve for validation and calibration.")
    elif masks.unseen.any():
        log(f"{masks.unseen.sum():,} of them are held out at first, for validation and calibration.")


def _initialize_model(
    task: Task,
    masks: SplitMasks,
    counts: np.ndarray,
    sample: TrainingSample,
    spec: ModelSpec,
    recipe: Recipe,
    group: ProcessGroup,
) -> Model:
    """The transforms and the first member, which the recipe's initializer fits together."""
    transforms, heads, held_out, single_view_heads = group.run_on_rank_zero(lambda: recipe.initializer.fit(sample))
    member = ViewNetworksMember(spec._replace(transforms=transforms), heads, single_view_heads)
    cases = HeldOutCases.create_empty(len(counts), len(transforms))
    if held_out:
        cases = member.convert_held_out_logits(held_out, task, np.flatnonzero(masks.sampled))
    return Model(
        spec.config,
        task.schema,
        task.classes,
        counts,
        transforms,
        members={member.name: member},
        weights={member.name: 1.0},
        calibration=Calibration.fit(cases) if recipe.is_calibrated else None,
        has_custom_encoders=spec.encoders is not None,
    )


def find_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError, TypeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ConfigError(f"Unknown device {name!r}. Use 'cpu', 'cuda' or 'cuda:N'.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError("PyTorch sees no such GPU here. Train on the CPU, or install a CUDA build of torch.")
    return device
