"""The stored form of a model: `model.json` and `weights.safetensors`. Opening one runs no code from it."""

import hashlib
import json
from dataclasses import fields
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from tmlc_dist.config import RESOURCE_SETTINGS, Config, resolve_config
from tmlc_dist.data import Schema, View
from tmlc_dist.ensemble.migrations import migrate_tensors
from tmlc_dist.ensemble.model import Model
from tmlc_dist.errors import ConfigError, ModelError, OutputError, TMLCError
from tmlc_dist.features import TRANSFORMS
from tmlc_dist.features.centroids import Centroids
from tmlc_dist.features.imputation import Imputer
from tmlc_dist.members.base import Encoders, ModelSpec
from tmlc_dist.members.registry import MEMBERS
from tmlc_dist.support import storage
from tmlc_dist.support.tensors import add_prefix, group_by_prefix, select_prefix
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.patterns import PatternTable

FORMAT_VERSION = 3
DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"


def export_tensors(model: Model) -> dict[str, Tensor]:
    """A copy of all fitted state, by name."""
    tensors = add_prefix(vars(model.calibration), "calibration") if model.calibration else {}
    if model.missing_counts is not None:
        tensors["missing_counts"] = torch.from_numpy(model.missing_counts)
    for v, transform in enumerate(model.transforms):
        tensors |= add_prefix(transform.state_dict(), f"view{v}.{transform.name}")
    for prefix, modules in (("imputer", model.imputers), ("centroids", model.centroids)):
        for v, module in modules.items():
            tensors |= add_prefix(module.state_dict(), f"{prefix}.{v}")
    if model.patterns:
        tensors |= {f"patterns.{item.name}": getattr(model.patterns, item.name) for item in fields(model.patterns)}
    for name, member in model.members.items():
        tensors |= add_prefix(member.state_dict(), f"member.{name}")
        tensors[f"weight.{name}"] = torch.tensor(model.weights[name], dtype=torch.float32)
    return {name: value.cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}


def assemble_model(
    tensors: dict[str, Tensor],
    config: Config,
    schema: Schema,
    classes: np.ndarray,
    class_counts: np.ndarray,
    encoders: Encoders | None,
) -> Model:
    """The inverse of `export_tensors`."""
    tensors = {name: value.clone() for name, value in tensors.items()}  # a product's rounding depends on alignment
    transforms = [
        TRANSFORMS[name].from_state_dict(state)
        for v in range(len(schema))
        for name, state in group_by_prefix(select_prefix(tensors, f"view{v}")).items()
    ]
    spec = ModelSpec(config, [view.name for view in schema], len(classes), transforms, encoders)
    if unknown := sorted((stored_weights := select_prefix(tensors, "weight")).keys() - MEMBERS):
        raise ModelError(
            f"The model has the member {unknown[0]!r}, which is not registered. Upgrade tmlc-dist or, for a member of "
            "your own, import the module that registers it, or name that module with --plugin."
        )
    weights = {name: float(stored_weights[name]) for name in MEMBERS if name in stored_weights}
    members = {name: MEMBERS[name].from_state_dict(spec, select_prefix(tensors, f"member.{name}")) for name in weights}
    calibration = Calibration(**state) if (state := select_prefix(tensors, "calibration")) else None
    model = Model(
        config, schema, classes, class_counts, transforms, members, weights, calibration, encoders is not None
    )
    for v in range(len(schema)):
        if state := select_prefix(tensors, f"imputer.{v}"):
            model.imputers[v] = Imputer.from_state_dict(state)
        if state := select_prefix(tensors, f"centroids.{v}"):
            model.centroids[v] = Centroids.from_state_dict(state)
    model.patterns = PatternTable(**state) if (state := select_prefix(tensors, "patterns")) else None
    model.missing_counts = tensors["missing_counts"].numpy() if "missing_counts" in tensors else None
    return model


def _compute_checksum(description: dict[str, Any], weights: bytes) -> str:
    """SHA-256 of the description's content, independent of its formatting, and of the weights."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    digest.update(weights)
    return digest.hexdigest()


def serialize_model(model: Model) -> tuple[dict[str, Any], bytes]:
    """The contents of the two files. The description's `checksum` identifies the model."""
    description: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "classes": model.classes.tolist(),
        "class_type": model.classes.dtype.str if model.classes.dtype.kind in "biufU" else "object",
        "training_rows": model.class_counts.tolist(),
        "views": [view.to_json() for view in model.schema],
        "custom_encoders": model.has_custom_encoders,
        "config": {name: value for name, value in model.config.to_dict().items() if name not in RESOURCE_SETTINGS},
    }
    weights = safetensors.torch.save(export_tensors(model))
    return description | {"checksum": _compute_checksum(description, weights)}, weights


def save_model(model: Model, directory: storage.Location) -> None:
    if storage.has_entry(directory) and not storage.is_empty_directory(directory):
        raise OutputError(f"{directory} already exists and is never overwritten. Choose another path, or remove it.")
    if unsupported := [label for label in model.classes.tolist() if not isinstance(label, str | int | float)]:
        raise OutputError(f"A label such as {unsupported[0]!r} cannot be stored. Train with integer or text labels.")
    description, weights = serialize_model(model)
    storage.write_bytes(f"{directory}/{WEIGHTS}", weights)
    storage.write_json(f"{directory}/{DESCRIPTION}", description)  # last: it marks the model as complete


def load_model(location: storage.Location, encoders: Encoders | None = None) -> Model:
    """Open a model directory, or the run that holds one."""
    try:
        for directory in (f"{location}", f"{location}/model"):
            if storage.has_entry(f"{directory}/{DESCRIPTION}"):
                return _read_model(directory, encoders)
    except TMLCError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"The model in {location} is damaged ({error}). Restore it from a copy, or train again."
        ) from error
    raise ModelError(
        f"There is no model in {location}. Give the directory that `tmlc train` or `save` wrote; "
        "if that run was interrupted, finish it with `tmlc train --resume`."
    )


def _read_model(directory: str, encoders: Encoders | None) -> Model:
    description = storage.read_json(f"{directory}/{DESCRIPTION}")
    if (version := description["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise ModelError(
            f"{directory} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade tmlc-dist."
        )
    weights, checksum = storage.read_bytes(f"{directory}/{WEIGHTS}"), description.pop("checksum", None)
    if (checksum or version > 1) and checksum != _compute_checksum(description, weights):
        raise ValueError(f"{DESCRIPTION} or {WEIGHTS} has changed since it was saved")
    if description["custom_encoders"] != (encoders is not None):
        raise ConfigError(
            f"Pass `encoders=` to `load` if, and only if, the model was trained with them: their code is not stored. "
            f"The model in {directory} was trained {'without' if encoders else 'with'} them."
        )
    config = resolve_config(description["config"])
    if version == FORMAT_VERSION:  # resolving marks more settings as explicit, which would change the checksum
        config = config.model_copy(update={"chosen": tuple(description["config"]["chosen"])})
    schema = tuple(map(View.from_json, description["views"]))
    classes = np.array(description["classes"], description["class_type"])
    tensors = migrate_tensors(safetensors.torch.load(weights), version, len(schema))
    return assemble_model(tensors, config, schema, classes, np.array(description["training_rows"]), encoders)
