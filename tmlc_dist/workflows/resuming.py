"""Creation and resumption of the output directories of `train`, `tune` and `reproduce`.

A directory's manifest lists, under the key `facts`, the invariants that its results depend on. A command may reuse the
directory only with `--resume`, and only if all shared invariants are equal. Results of different data or settings are
therefore never mixed.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tmlc_dist.errors import ConfigError, OutputError
from tmlc_dist.support import storage
from tmlc_dist.support.directory_lock import lock_directory

MANIFEST_FILES = {"train": "data.json", "tune": "sweep.json", "reproduce": "reproduction.json"}


def find_owning_command(directory: str) -> str | None:
    """Return the command that created `directory`, or None."""
    return next((command for command, name in MANIFEST_FILES.items() if storage.has_entry(f"{directory}/{name}")), None)


def require_new_directory(directory: str) -> None:
    if command := find_owning_command(directory):
        raise OutputError(
            f"{directory} already exists and is never overwritten. Choose another path, or resume it with "
            f"`tmlc {command} --resume`."
        )
    storage.require_new(directory)


def read_manifest(directory: str, command: str) -> dict[str, Any]:
    """Return the manifest of a `directory` that `command` created: its invariants and metadata."""
    owner = find_owning_command(directory)
    if owner is None:
        raise OutputError(f"There is nothing to resume in {directory}. Give the earlier command's directory as --out.")
    if owner != command:
        raise ConfigError(f"{directory} was created by `tmlc {owner}`. Resume it with `tmlc {owner} --resume`.")
    manifest = storage.read_json(f"{directory}/{MANIFEST_FILES[command]}")
    if "facts" not in manifest:
        raise OutputError(
            f"{directory} was created by tmlc-dist 0.1, which cannot be resumed here. Choose another --out."
        )
    return dict(manifest)


@contextmanager
def open_output_directory(
    directory: str,
    command: str,
    invariants: Mapping[str, Any],
    resume: bool,
    has_saved_progress: Callable[[], bool] = lambda: True,
    metadata: Mapping[str, Any] | None = None,
    shrinkable: Collection[str] = (),
) -> Iterator[None]:
    """Create `directory` or validate its resumption, and lock it until the context exits.

    An invariant whose name starts with "the" is a digest, and errors omit its value. Those named in `shrinkable` are
    lists that may lose values. A new directory is removed on failure unless `has_saved_progress()`, since it would
    block the corrected command.
    """
    invariants = json.loads(json.dumps(invariants))  # normalize to JSON types
    if resume:
        stored = read_manifest(directory, command)["facts"]
        changes = [
            f"{name} has changed" if name.startswith("the ") else f"{name} was {json.dumps(stored[name])}"
            for name, value in invariants.items()
            if name in stored and value != stored[name]
            if not (name in shrinkable and all(item in stored[name] for item in value))
        ]
        if changes:
            raise ConfigError(
                f"Cannot resume {directory}: {', '.join(changes)}. Restore that, or choose another --out."
            )
        invariants = stored | invariants
    else:
        require_new_directory(directory)
    is_locked = False
    try:
        with lock_directory(directory):
            is_locked = True
            storage.write_json(f"{directory}/{MANIFEST_FILES[command]}", {**(metadata or {}), "facts": invariants})
            yield
    except Exception:
        if is_locked and not resume and not has_saved_progress():
            storage.remove_path(directory)
        raise
