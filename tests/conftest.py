import os
import random
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from tests.distributed.heads import find_free_ports, start_head
from tests.support import ROOT, make_views, write_table

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, run all Ray tests in one worker, and each file's tests in one worker to share its fixtures."""
    items.sort(key=lambda item: not item.get_closest_marker("ray"))  # they take longest, so they start first
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if item.get_closest_marker("ray") else item.path.stem))


@pytest.fixture(autouse=True)
def seed_global_generators():
    """Seed the global generators, so that results such as a new torch layer's weights are independent of test order."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def embedding_cache(tmp_path_factory, monkeypatch):
    """An empty cache for each test, so that none reads or writes the user's."""
    directory = tmp_path_factory.getbasetemp() / "embeddings" / uuid.uuid4().hex
    monkeypatch.setenv("TMLC_EMBEDDING_CACHE", str(directory))
    return directory


@pytest.fixture(scope="session")
def shared_data():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return directory


@pytest.fixture
def parquet(tmp_path):
    """101 rows sorted by class, the rare class last."""
    return write_table(tmp_path / "rows.parquet", *make_views([60, 30, 11]))


@pytest.fixture(scope="session")
def ray_env(tmp_path_factory):
    """The environment of any process that starts Ray: loopback only, and no request to a metadata address."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    excluded_variables = ("RAY_ADDRESS", "GLOO_SOCKET_IFNAME")  # the workers must find their interface
    env = {name: value for name, value in os.environ.items() if name not in excluded_variables} | {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # otherwise a busy machine starves the workers
        "AWS_EC2_METADATA_DISABLED": "true",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    subprocess.run(["ray", "get-auth-token", "--generate"], env=env, check=True, capture_output=True)
    return env


@pytest.fixture(scope="session")
def head(ray_env, tmp_path_factory):
    """A two-CPU Ray head. Yields its working directory, which has `jobs/`, and the environment that connects to it."""
    directory = tmp_path_factory.mktemp("head")
    (directory / "jobs").symlink_to(ROOT / "jobs")
    port, dashboard_port = find_free_ports()
    flags = "--num-cpus=2", f"--dashboard-port={dashboard_port}", f"--object-store-memory={2**29}"
    with start_head(directory, ray_env, port, *flags):
        addresses = {"RAY_ADDRESS": f"127.0.0.1:{port}", "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard_port}"}
        yield directory, ray_env | addresses
