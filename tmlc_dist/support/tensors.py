"""Flat dictionaries of named tensors, which is how model files and checkpoints hold state."""

from torch import Tensor


def add_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": value for name, value in tensors.items()}


def select_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The inverse of `add_prefix`: the entries under `prefix`, without it."""
    return {name.removeprefix(f"{prefix}."): value for name, value in tensors.items() if name.startswith(f"{prefix}.")}


def group_by_prefix(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The entries under each distinct first component of the names."""
    return {prefix: select_prefix(tensors, prefix) for prefix in dict.fromkeys(name.split(".")[0] for name in tensors)}
