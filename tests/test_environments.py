"""Other environments: read-only installs, memory limits, macOS, and the oldest accepted versions."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import requires

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.oversampling.test_neighbor_search import search_neighbors
from tests.support import ROOT
from tmlc_dist.errors import TrainingError
from tmlc_dist.oversampling import neighbor_search
from tmlc_dist.support import memory
from tmlc_dist.support.faiss_index import FaissIndex
from tmlc_dist.support.process_group import SINGLE_PROCESS
from tmlc_dist.support.subprocess_proxy import create_subprocess_factory


def test_kernels_load_without_a_writable_cache_and_faiss_is_imported_lazily(tmp_path):
    """A regular file at each cache directory's path makes it unwritable, even for root."""
    shutil.copytree(ROOT / "tmlc_dist", tmp_path / "tmlc_dist", ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in ("tmlc_dist/cpu_kernels/__pycache__", "home"):
        (tmp_path / blocked).touch()
    env = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    code = "import sys, tmlc_dist.cpu_kernels.rows as rows, tmlc_dist.oversampling.neighbor_search\n"
    code += "print(rows.OPTIONS['cache'], 'faiss' in sys.modules)"
    env |= {"HOME": f"{tmp_path}/home", "PYTHONPATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == ["False", "False"], result.stderr


@pytest.mark.parametrize("exact_pairs", [10**8, 0], ids=["exact", "approximate"])
def test_faiss_in_a_process_without_torch_finds_the_same_neighbours(monkeypatch, exact_pairs):
    monkeypatch.setattr(neighbor_search, "MAX_EXACT_PAIRS", exact_pairs)
    rows = np.random.default_rng(0).normal(size=(1000, 4))
    results = []
    for use_subprocess in (False, True):
        monkeypatch.setattr("tmlc_dist.support.faiss_index.USE_SUBPROCESS", use_subprocess)
        results.append(search_neighbors(rows, 3))
    np.testing.assert_equal(*results)
    loaded = create_subprocess_factory(eval)("__import__('sys').modules")  # in the subprocess that has just searched
    assert (loaded.call_remote("__contains__", "faiss"), loaded.call_remote("__contains__", "torch")) == (True, False)


def test_a_killed_search_process_is_reported_and_replaced():
    index, rows = create_subprocess_factory(FaissIndex)(1), np.eye(3, dtype=np.float32)
    index.process.kill()
    with pytest.raises(TrainingError, match="exited unexpectedly"):
        index.search_exact(rows, np.arange(3), rows, 1)
    _, ids = create_subprocess_factory(FaissIndex)(1).search_exact(rows, np.arange(3), rows, 1)
    assert ids.ravel().tolist() == [0, 1, 2]


V1, V2, UNLIMITED = "memory.limit_in_bytes", "memory.max", 2**63 - 4096


@pytest.mark.parametrize(
    ("membership", "mounted", "files"),
    [
        ("0::/", "/ cgroup2", {V2: 4096}),
        ("0::/slurm/job/step", "/ cgroup2", {f"slurm/job/step/{V2}": "max", f"slurm/job/{V2}": 4096, f"b/{V2}": 1}),
        ("0::/user.slice", "/ cgroup2", {f"user.slice/{V2}": "max", "user.slice/memory.high": 4096}),
        ("4:memory:/docker/abc", "/docker/abc cgroup", {V1: 4096}),
        ("4:memory:/docker/abc/job", "/docker/abc cgroup", {V1: 8192, f"job/{V1}": 4096}),
        ("5:cpu:/b\n4:memory:/job/step\n0::/", "/ cgroup", {f"job/step/{V1}": UNLIMITED, f"job/{V1}": 4096}),
    ],
    ids=["container v2", "slurm v2", "systemd", "container v1", "nested container v1", "slurm v1"],
)
def test_the_memory_budget_follows_the_lowest_cgroup_limit(tmp_path, monkeypatch, membership, mounted, files):
    root, version = mounted.split()
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:9 {root} {tmp_path}/fs rw shared:9 - {version} cgroup rw\n"
    (tmp_path / "mountinfo").write_text(mounts)
    for name, limit in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{limit}\n")
    monkeypatch.setattr(memory.iter_cgroup_limits, "__defaults__", (tmp_path,))
    assert memory.get_memory_budget(None, SINGLE_PROCESS) == 1024


def test_lower_version_bounds_satisfy_the_requirements_of_ray():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    project_requirements = {requirement.name.lower(): requirement for requirement in map(Requirement, declared)}
    ray_requirements = [
        requirement
        for requirement in map(Requirement, requires("ray"))
        if requirement.name.lower() in project_requirements
        and (
            not requirement.marker
            or any(requirement.marker.evaluate({"extra": extra}) for extra in project_requirements["ray"].extras)
        )
    ]
    assert "pyarrow" in [requirement.name for requirement in ray_requirements]
    for requirement in ray_requirements:
        (oldest,) = (
            bound.version
            for bound in project_requirements[requirement.name.lower()].specifier
            if bound.operator == ">="
        )
        assert oldest in requirement.specifier, requirement
