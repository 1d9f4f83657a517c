"""Pinning a pretrained model: to a commit if it is on the Hugging Face Hub, or to a hash if it is a directory."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tmlc_dist.errors import ModelError

_HASH_PREFIX = "sha256:"


def normalize_model_name(model: str) -> str:
    """Return the absolute path of a directory, and a name on the Hub unchanged."""
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.isdir(path) else model


def resolve_revision(model: str, repositories: Sequence[str]) -> str:
    """Return the current revision of `model`. On the Hub, it is that of the first of `repositories` that exists."""
    if os.path.isdir(model):
        return _hash_directory(Path(model))
    import huggingface_hub

    for repository in repositories[:-1]:
        with suppress(OSError, huggingface_hub.errors.RevisionResolutionError):
            return huggingface_hub.resolve_revision(repository).resolved
    return huggingface_hub.resolve_revision(repositories[-1]).resolved


def locate_model(model: str, revision: str) -> tuple[str, str | None]:
    """Return the name and the Hub revision to load. A directory may have moved to the working directory."""
    if not revision.startswith(_HASH_PREFIX):
        return model, revision
    directories = [path for path in (Path(model), Path(Path(model).name).absolute()) if path.is_dir()]
    for directory in directories:
        if _hash_directory(directory) == revision:
            return str(directory), None
    problem = "has changed since training, so its embeddings would differ" if directories else "does not exist"
    raise ModelError(
        f"The pretrained model {model} {problem}. Restore the original there, or copy it to the working directory "
        f"as {Path(model).name}, or train again."
    )


def _hash_directory(directory: Path) -> str:
    """Hash the names and contents of the files, except for hidden ones and documentation."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()):
        if "/." not in f"/{name}" and not name.endswith(".md"):
            with open(directory / name, "rb") as file:
                digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return _HASH_PREFIX + digest.hexdigest()
