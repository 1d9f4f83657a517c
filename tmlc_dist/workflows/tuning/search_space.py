"""What a sweep searches: the settings, their values, and the default spaces."""

import itertools
import json
import math
from dataclasses import dataclass
from typing import Any

from tmlc_dist.config import Config, resolve_config
from tmlc_dist.data import Source
from tmlc_dist.errors import ConfigError
from tmlc_dist.members.recipes import make_recipe
from tmlc_dist.opinions import fusion_rule

type Space = dict[str, list[Any]]
NEIGHBOR_COUNTS = (1, 2, 3, 5, 7, 9)
GRID_VALUES = {"sharpness": (0.7, 0.25, 2.0), "joint_weight_decay": (0.15, 0.5), "pull": (0.7, 0.07)}
# Few values, in ascending order, so that trials often share a member and the sampler can follow a trend.
BUDGET_VALUES: dict[str, tuple[Any, ...]] = {
    "sharpness": (0.15, 0.7, 4.0, 20.0),
    "pull": (0.07, 0.7),
    "joint_weight_decay": (0.03, 0.15, 0.5, 1.5),
    "forest_leaf_size": (3, 10),
    "boosting_depth": (2, 4, 7),
    "boosting_penalty": (0.3, 3.0, 30.0),
    "learning_rates": ([0.001, 0.0003], [0.003, 0.001], [0.008, 0.003], [0.02, 0.008], [0.05, 0.02]),
    "weight_decay": (0.0, 1e-5, 1e-4, 1e-3, 1e-2),
    "kl_weight": (0.0, 0.1, 1.0),
    "neighbor_scope": ("any", "same"),
}
MAX_TRIALS = 10_000
_UNSEARCHABLE_SETTINGS = {
    "seed": "Seeds repeat each candidate; set their number with --trials",
    "holdout": "It decides the rows on which all candidates are compared",
    "long_tail": "It decides the rows on which all candidates are compared",
}


@dataclass(frozen=True)
class Search:
    """The combinations of `space` applied to `settings`, each with up to `trials` seeds. Stored in sweep.json."""

    settings: dict[str, Any]
    space: Space
    trials: int = 10
    validation: float = 0.2
    metric: str = "balanced_accuracy"
    time_budget: float | None = None  # in seconds; None runs the whole grid

    def __post_init__(self) -> None:
        for name, values in self.space.items():
            if name in _UNSEARCHABLE_SETTINGS:
                raise ConfigError(f"{name!r} cannot be searched. {_UNSEARCHABLE_SETTINGS[name]}.")
            if not values:
                raise ConfigError(f"The search over {name!r} has no values. Write it as {name}=A,B.")
        if not 0 < self.validation < 1:
            raise ConfigError(f"--validation must be a fraction between 0 and 1, not {self.validation}.")
        if self.time_budget is not None and not math.isfinite(self.time_budget):
            raise ConfigError(f"--time-budget must be a finite number of seconds, not {self.time_budget}.")
        if not 0 < (count := self.trials * (1 if self.time_budget else self.grid_size)) <= MAX_TRIALS:
            raise ConfigError(f"That makes {count:,} trials; a sweep takes 1 to {MAX_TRIALS:,}. Search fewer values.")

    @property
    def grid_size(self) -> int:
        return math.prod(map(len, self.space.values()))

    def resolve_candidate(self, values: dict[str, Any]) -> Config:
        """Return `settings` with `values` of the searched ones. No values give the default candidate."""
        config = resolve_config(self.settings | values)
        fusion_rule(config.fusion)
        return config

    def list_candidates(self) -> list[Config]:
        """Return the grid. Of one with more than MAX_TRIALS points, return the first point with each single change."""
        if self.grid_size <= MAX_TRIALS:
            points = [dict(zip(self.space, values, strict=True)) for values in itertools.product(*self.space.values())]
        else:
            first = {name: values[0] for name, values in self.space.items()}
            points = [first | {name: value} for name, values in self.space.items() for value in values]
        return list(dict.fromkeys(map(self.resolve_candidate, points)))

    def format_searched_settings(self, config: Config) -> dict[str, Any]:
        """Return the searched settings of `config` as table cells."""
        values = config.model_dump(mode="json")
        cells = {name: values[name] for name in ("neighbors", *self.space)}
        return {
            name: json.dumps(value, separators=(",", ":")) if isinstance(value, list) else value
            for name, value in cells.items()
        }


def build_default_space(settings: dict[str, Any], source: Source, has_custom_space: bool, has_budget: bool) -> Space:
    """Return the settings that affect this recipe on `source`. `has_custom_space` is true if --search was given."""
    config = resolve_config(settings)
    recipe, space = make_recipe(config), {}
    if recipe.oversampler:
        space["neighbors"] = [settings["neighbors"]] if "neighbors" in settings else list(NEIGHBOR_COUNTS)
    if has_custom_space or (recipe.oversampler and not has_budget):
        return space
    uses_joint_network = bool(recipe.joint) and recipe.joint.is_applicable(  # type: ignore[union-attr]
        source.n_rows, len(set(source.get_labels().tolist())), source.width
    )
    has_dense_view = not all(view.sparse for view in source.schema)  # a sparse view has no RBF kernel
    if not has_budget:
        names = ["sharpness"] * has_dense_view
        names.append("joint_weight_decay" if uses_joint_network and has_dense_view else "pull")
        return {name: [settings[name]] if name in settings else list(GRID_VALUES[name]) for name in names}
    is_closed_form = recipe.initializer.fits_heads
    is_effective = {
        "sharpness": has_dense_view and config.scaling == "kernel",
        "pull": is_closed_form,
        "joint_weight_decay": uses_joint_network,
        "forest_leaf_size": "randomized_trees" in config.members,
        "boosting_depth": "boosted_trees" in config.members,
        "boosting_penalty": "boosted_trees" in config.members,
        "learning_rates": not is_closed_form,
        "weight_decay": not is_closed_form,
        "kl_weight": not recipe.is_calibrated,
        "neighbor_scope": bool(recipe.oversampler),
    }
    return space | {
        name: list(BUDGET_VALUES[name]) for name, flag in is_effective.items() if flag and name not in settings
    }
