"""The one module in which the settings select the initializer, the objective and the oversamplers."""

import math
from dataclasses import dataclass

from tmlc_dist.config import Config
from tmlc_dist.members.joint_network.schedule import JointRecipe
from tmlc_dist.members.view_networks.initializers import (
    ClosedFormInitializer,
    Initializer,
    ScalingInitializer,
    StandardizingInitializer,
)
from tmlc_dist.opinions import fusion_rule
from tmlc_dist.optimization.evidence import ACTIVATIONS
from tmlc_dist.optimization.losses import CalibratedObjective, EvidentialObjective, Objective
from tmlc_dist.oversampling.feature_transfer import FeatureTransferOversampler
from tmlc_dist.oversampling.interpolation import InterpolationOversampler

MAX_GRADIENT_ROWS = 2**17  # linear heads stop improving long before, and the joint network reads every row
WEIGHTS_PER_BATCH_ROW = 16_000
MAX_LOGITS_PER_PHASE = 2e8  # unless the user sets `epochs`


@dataclass(frozen=True)
class Recipe:
    config: Config
    initializer: Initializer  # fits the transforms, and perhaps the initial heads
    objective: Objective  # of the view networks
    oversampler: InterpolationOversampler | None  # of the view networks
    joint: JointRecipe | None
    is_calibrated: bool  # whether rows are held out to calibrate the probabilities
    max_gradient_rows: int | None  # of the view networks

    def plan_phase(self, phase: int, row_count: int, logits_per_row: int, weight_count: int = 0) -> tuple[int, int]:
        """The epochs and the batch size of the view networks' phase 1 or 2."""
        epochs = self.config.epochs[phase - 1]
        if self.initializer.fits_heads and "epochs" not in self.config.chosen:
            # Heads fitted in closed form need little training, and none in phase 2 without pseudo-rows.
            max_epochs = math.ceil(MAX_LOGITS_PER_PHASE / (row_count * logits_per_row))
            epochs = min(epochs, max_epochs) if phase == 1 or self.oversampler else 0
        # Every step updates all the weights, so the large heads of sparse views take fewer, larger steps.
        batch_size = min(max(100, row_count // 200, weight_count // WEIGHTS_PER_BATCH_ROW), 4096)
        return epochs, self.config.batch_size or batch_size


def make_recipe(config: Config, has_encoders: bool = False) -> Recipe:
    """`has_encoders` is whether the user passes a module for each view, in place of `config.hidden`."""
    initializer = _create_initializer(config, is_linear=not (has_encoders or config.hidden))
    is_calibrated, transfers_features = config.loss == "calibrated", config.oversampling == "lending"
    has_joint = is_calibrated and config.landmarks and config.joint != "never"
    interpolates = not (transfers_features or (has_joint and config.oversampling == "none"))
    joint = JointRecipe(config, FeatureTransferOversampler(config) if transfers_features else None)
    return Recipe(
        config,
        initializer,
        _create_objective(config),
        InterpolationOversampler(config) if interpolates else None,
        joint if has_joint else None,
        is_calibrated,
        MAX_GRADIENT_ROWS if has_joint and initializer.fits_heads else None,
    )


def _create_initializer(config: Config, is_linear: bool) -> Initializer:
    if not config.landmarks:
        return ScalingInitializer(config.scaling)
    if config.scaling == "kernel":
        return ClosedFormInitializer(config.landmarks, config.sharpness, fits_heads=is_linear)
    return StandardizingInitializer(config.landmarks)


def _create_objective(config: Config) -> Objective:
    activation, fusion = ACTIVATIONS[config.evidence], fusion_rule(config.fusion)
    if config.loss == "calibrated":
        return CalibratedObjective(activation, fusion)
    weights = config.kl_weight, config.anneal_epochs, config.conflict_weight
    return EvidentialObjective(activation, fusion, *weights, has_soft_discounts=config.landmarks > 0)
