"""The settings. A recipe or a method is a named preset of their values."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from tmlc_dist.errors import ConfigError, StorageError
from tmlc_dist.support import storage
from tmlc_dist.support.yaml_loading import load_yaml

Proportion = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0)]
RESOURCE_SETTINGS = {"memory_gb", "scratch", "threads"}  # these do not affect results


class Config(BaseModel):
    """All settings. An omitted one takes the recipe's or method's preset, or else the paper's value below."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    recipe: str = "default"
    method: str = "tmlc"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    holdout: Proportion = 0.2
    long_tail: Weight = 0.0

    scaling: Literal["range", "standard", "kernel"] = "range"
    landmarks: Annotated[int, Field(ge=0, le=5000)] = 0
    sharpness: PositiveFloat = 0.7
    hidden: tuple[PositiveInt, ...] = ()
    hidden_activation: Literal["relu", "sigmoid"] = "relu"
    evidence: Literal["softplus", "softplus-squared", "softplus-raised"] = "softplus"
    fusion: str = "consensus"

    loss: Literal["evidential", "calibrated"] = "evidential"
    epochs: tuple[NonNegativeInt, NonNegativeInt] = (500, 200)
    learning_rates: tuple[PositiveFloat, PositiveFloat] = (0.008, 0.003)
    falling_rate: bool = False
    weight_decay: Weight = 1e-5
    pull: Weight = 0.0
    batch_size: PositiveInt | None = 100
    anneal_epochs: PositiveInt = 50
    kl_weight: Weight = 1.0
    conflict_weight: Weight = 1.0

    members: tuple[Literal["logistic_regression", "randomized_trees", "boosted_trees"], ...] = ()
    forest_leaf_size: Annotated[int, Field(ge=3)] = 3
    boosting_depth: Annotated[int, Field(ge=1, le=12)] = 4
    boosting_penalty: Weight = 3.0
    joint: Literal["auto", "always", "never"] = "never"
    joint_width: Annotated[int, Field(ge=1, le=4096)] | None = None
    joint_epochs: PositiveInt | None = None
    joint_weight_decay: Weight = 0.15

    oversampling: Literal["lending", "uncertainty", "random", "none"] = "uncertainty"
    neighbors: Annotated[int, Field(ge=1, le=100)] = 5
    neighbor_scope: Literal["any", "same"] = "any"
    centres: Literal["random", "cycle"] = "random"
    max_pseudo_rows: NonNegativeInt | None = None
    max_pseudo_ratio: Weight | None = None

    memory_gb: Weight | None = None
    scratch: Annotated[str, AfterValidator(storage.to_absolute)] | None = None
    threads: PositiveInt | None = None

    # Names of the explicit settings. The others come from the recipe, and change when the recipe does.
    chosen: tuple[str, ...] = Field(default=(), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_recipe(cls, explicit: dict[str, Any]) -> dict[str, Any]:
        recipe, method = explicit.get("recipe", "default"), explicit.get("method", "tmlc")
        for kind, name, presets in (("recipe", recipe, RECIPES), ("method", method, METHODS)):
            if not isinstance(name, str) or name not in presets:
                raise ConfigError(f"Unknown {kind} {name!r}. Choose one of: {', '.join(presets)}.")
        recipe = recipe if method == "tmlc" else "paper"
        preset = RECIPES[recipe] | METHODS[method]
        if recipe == "default" and (explicit.get("hidden") or explicit.get("scaling", "kernel") != "kernel"):
            preset |= _FROM_SCRATCH
        return preset | {"chosen": sorted(explicit)} | explicit | {"recipe": recipe}

    @model_validator(mode="after")
    def _check_landmarks(self) -> Config:
        if self.scaling == "kernel" and not self.landmarks:
            raise ConfigError("Setting 'scaling' is 'kernel', which needs 'landmarks' above 0.")
        if self.scaling == "range" and self.landmarks:
            raise ConfigError("Setting 'scaling' is 'range', which needs 'landmarks' to be 0. Or use 'standard'.")
        return self

    def get_explicit_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.chosen}

    def to_dict(self) -> dict[str, Any]:
        """Return all settings as JSON-compatible values, with the names of the explicit ones under "chosen"."""
        return self.model_dump(mode="json") | {"chosen": list(self.chosen)}

    def find_differences(self, other: Config) -> list[str]:
        """Return the names of the result-affecting settings that differ from `other`."""
        names = sorted(set(Config.model_fields) - RESOURCE_SETTINGS - {"chosen"})
        return [name for name in names if getattr(self, name) != getattr(other, name)]


_OPTIONAL_SETTINGS = {name for name, field in Config.model_fields.items() if field.default is None}
RECIPES: dict[str, dict[str, Any]] = {
    "default": {
        "scaling": "kernel",
        "landmarks": 1000,
        "evidence": "softplus-raised",
        "fusion": "consensus-of-all",
        "loss": "calibrated",
        "epochs": (10, 3),
        "learning_rates": (0.05, 0.003),
        "falling_rate": True,
        "weight_decay": 0,
        "pull": 0.7,
        "batch_size": None,
        "members": ("logistic_regression", "randomized_trees", "boosted_trees"),
        "joint": "auto",
        "oversampling": "lending",
        "neighbor_scope": "same",
        "centres": "cycle",
        "max_pseudo_ratio": 10,
    },
    "paper": {},
}
# The default recipe with hidden layers or custom encoders: scaled features, and no closed-form initialization.
_FROM_SCRATCH = {
    "scaling": "standard",
    "epochs": (100, 20),
    "learning_rates": (5e-3, 5e-4),
    "weight_decay": 1e-3,
    "pull": 0,
    "members": (),
    "joint": "never",
    "oversampling": "uncertainty",
}
_ONE_PHASE = {"oversampling": "none", "epochs": (500, 0), "batch_size": 200}
# A comparison method starts from the paper's recipe, so that it shares none of the default's additions.
METHODS: dict[str, dict[str, Any]] = {
    "tmlc": {},
    "tmc": _ONE_PHASE | {"fusion": "dempster", "conflict_weight": 0, "learning_rates": (0.01, 0.01)},
    "ecml": _ONE_PHASE | {"fusion": "pairwise", "learning_rates": (0.01, 0.01)},
    "uimc": _ONE_PHASE
    | {
        "fusion": "dempster",
        "conflict_weight": 0,
        "scaling": "standard",
        "hidden": (64,),
        "hidden_activation": "sigmoid",
        "evidence": "softplus-squared",
        "epochs": (200, 0),
        "learning_rates": (0.01, 0.01),
        "batch_size": 100,
    },
}
_PRESET_SETTINGS = set(_FROM_SCRATCH).union(*RECIPES.values(), *METHODS.values())
_SINCE_FORMAT_2 = {"joint", "members"}


def resolve_config(*layers: Mapping[str, Any]) -> Config:
    """Merge the recipe, the method and `layers`, in that order. None is ignored, except that it clears a limit."""
    explicit = {
        name: value
        for layer in layers
        for name, value in _extract_explicit_settings(layer).items()
        if value is not None or name in _OPTIONAL_SETTINGS
    }
    return _validate_settings(explicit)


def _validate_settings(explicit: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(explicit)
    except ValidationError as error:
        problems = dict.fromkeys(
            _format_setting_error(str(issue["loc"][0]), issue["msg"], explicit)
            if issue["loc"]
            else str(issue["ctx"]["error"])
            for issue in error.errors()
        )
        raise ConfigError(" ".join(problems)) from None


def _extract_explicit_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config.yaml lists every setting. Keep only the explicit ones and those edited afterwards."""
    values = {name: value for name, value in settings.items() if name != "chosen"}
    if "chosen" not in settings and not values.keys() >= _PRESET_SETTINGS - _SINCE_FORMAT_2:
        return values
    # Format 1 did not record the explicit settings. Only these affect the preset.
    chosen = settings.get("chosen", ["recipe", "method", *(["scaling"] if values.get("scaling") == "standard" else [])])
    stored_config = _validate_settings(values | {"chosen": chosen})
    preset_config = _validate_settings({name: values[name] for name in stored_config.chosen if name in values})
    inherited = _PRESET_SETTINGS - {*chosen, *stored_config.find_differences(preset_config)}
    return {name: value for name, value in values.items() if name not in inherited}


def _format_setting_error(name: str, problem: str, explicit: Mapping[str, Any]) -> str:
    if name not in Config.model_fields:
        matches = difflib.get_close_matches(name, Config.model_fields, n=1)
        hint = f"Did you mean {matches[0]!r}?" if matches else f"The settings are: {', '.join(Config.model_fields)}."
        return f"Unknown setting {name!r}. {hint}"
    hint = " Give two values, one for each phase." if name in ("epochs", "learning_rates") else ""
    return f"Setting {name!r} cannot be {reprlib.repr(explicit.get(name))}: {problem[0].lower()}{problem[1:]}.{hint}"


def read_settings(location: storage.Location) -> dict[str, Any]:
    try:
        settings = load_yaml(storage.read_bytes(location)) or {}
    except StorageError:
        raise
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the settings in {location}: {error}") from None
    if not isinstance(settings, dict) or not all(isinstance(name, str) for name in settings):
        raise ConfigError(f"{location} must hold one `name: value` line per setting.")
    return settings


def read_explicit_settings(location: storage.Location) -> dict[str, Any]:
    return _extract_explicit_settings(read_settings(location))


def write_settings(location: storage.Location, config: Config) -> None:
    storage.write_bytes(location, yaml.safe_dump(config.to_dict(), sort_keys=False).encode())
