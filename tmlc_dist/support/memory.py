"""The memory budget of a process, and row chunks that bound the size of temporary arrays."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from tmlc_dist.support.process_group import ProcessGroup

CHUNK_BYTES = 2**24
_LIMIT_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}


def iter_row_chunks(row_count: int, width: int) -> Iterator[slice]:
    """Split `row_count` rows of `width` float32 values into slices of at most CHUNK_BYTES, or of one row."""
    step = max(1, CHUNK_BYTES // (4 * width))
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def get_memory_budget(memory_gb: float | None, group: ProcessGroup) -> float:
    """Return one rank's budget in bytes. By default, local ranks share a quarter of the host's or cgroup's memory."""
    if memory_gb is not None:
        return memory_gb * 2**30
    return float(min([psutil.virtual_memory().total, *iter_cgroup_limits()]) / 4 / group.local_size)


def iter_cgroup_limits(proc_directory: Path = Path("/proc/self")) -> Iterator[int]:
    """Yield the memory limits of the process's cgroup and of its ancestors, in cgroup v1 and v2.

    A container sets its limit on its root cgroup. Slurm and systemd set theirs on an ancestor.
    """
    try:
        memberships, mounts = ((proc_directory / name).read_text().splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    cgroup_paths = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for fields in map(str.split, mounts):
        root, mount_point, version = fields[3], fields[4], fields[fields.index("-") + 1]
        if version in cgroup_paths:
            group = cgroup_paths[version].relative_to(root) if cgroup_paths[version].is_relative_to(root) else Path()
            for directory in (group, *group.parents):
                for name in _LIMIT_FILES[version]:
                    with suppress(OSError, ValueError):  # the file is absent, or contains "max"
                        yield int(Path(mount_point, directory, name).read_text())
