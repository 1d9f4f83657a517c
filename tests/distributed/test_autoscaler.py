"""Ray's real autoscaler, whose fake provider starts each node on this machine. The head has no CPU, as on AWS."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

from tests.distributed.heads import find_free_ports, start_head
from tests.support import make_views, run_tmlc, write_table
from tmlc_dist import TMLCClassifier

pytestmark = [pytest.mark.ray, pytest.mark.nodes]


class AutoscalingCluster:
    def __init__(self, directory, port):
        self.file, self.port = directory / "cluster.yaml", port
        self.set_idle_timeout(5)

    def set_idle_timeout(self, minutes):
        """The autoscaler rereads its file on every update."""

        def make_node_type(max_workers, **resources):
            return {
                "max_workers": max_workers,
                "resources": resources | {"object_store_memory": 2**27},
                "node_config": {},
            }

        provider = {
            "type": "external",
            "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{self.port}",
            "head_node_id": FAKE_HEAD_NODE_ID,
        }
        provider_flags = (
            "use_node_id_as_ip",
            "disable_node_updaters",
            "disable_launch_config_check",
            "launch_multiple",
        )
        node_types = {
            "ray.head.default": make_node_type(0, CPU=0),
            "cpu": make_node_type(2, CPU=2),
            "gpu": make_node_type(1, CPU=1, GPU=1),
        }
        config = {"cluster_name": "test", "max_workers": 3, "upscaling_speed": 9, "idle_timeout_minutes": minutes}
        config |= {"provider": provider | dict.fromkeys(provider_flags, True), "auth": {}}
        config |= {"available_node_types": node_types, "head_node_type": "ray.head.default"}
        commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
        config |= {f"{name}_commands": [] for name in commands} | {"file_mounts": {}, "cluster_synced_files": []}
        self.file.with_suffix(".new").write_text(json.dumps(config))
        self.file.with_suffix(".new").replace(self.file)

    def count_workers(self):
        raylet_count = 0
        for process in self.head.children(recursive=True):
            with suppress(psutil.Error):
                raylet_count += process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
        return raylet_count - 1

    def scale_to_zero(self):
        self.set_idle_timeout(0.001)
        deadline = time.monotonic() + 120
        while self.count_workers():
            assert self.head.poll() is None and time.monotonic() < deadline, "the last command still holds a node"
            time.sleep(0.1)
        self.set_idle_timeout(5)


@pytest.fixture(scope="module")
def running_cluster(ray_env, tmp_path_factory):
    directory, (port, _) = tmp_path_factory.mktemp("autoscaler"), find_free_ports()
    cluster = AutoscalingCluster(directory, port)
    env = ray_env | {"OMP_NUM_THREADS": "1"}  # as `ray up` exports it
    cluster.env = env | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
    env |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    env |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
    flags = "--num-cpus=0", f"--autoscaling-config={cluster.file}", f"--object-store-memory={2**27}"
    with start_head(directory, env, port, *flags, "--include-dashboard=false") as cluster.head:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """The cluster, with no workers."""
    running_cluster.scale_to_zero()
    return running_cluster


def test_two_workers_get_a_new_node_each(cluster, parquet, tmp_path):
    run_tmlc("train", "--data", parquet, "--out", tmp_path / "run", "--workers", 2, env=cluster.env)
    assert (
        json.loads((tmp_path / "run/metrics.json").read_text())["training"]["workers"] == cluster.count_workers() == 2
    )


LARGE_SWEEP = """
import sys, pyarrow, threadpoolctl, torch
from tmlc_dist.cli import main
from tmlc_dist.workflows import job, tune

class ThreadRecordingRunner(tune.TrialRunner):
    def __call__(self, name):
        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        with open(f"{self.job.directory}/threads", "w") as file:
            print(*pools | {torch.get_num_threads(), pyarrow.cpu_count()}, file=file)
        return super().__call__(name)

# The final refit would start Ray Train, which is tested separately.
create_launcher = tune.create_launcher
tune.create_launcher = lambda *args, **kwargs: create_launcher(local=True)
job.MAX_SMALL_DATA_BYTES, tune.TrialRunner = 0, ThreadRecordingRunner
sys.exit(main(sys.argv[1:]))
"""


def test_a_sweep_gets_a_new_node_and_a_large_trial_uses_all_its_cores(cluster, parquet, tmp_path):
    flags = ["--data", parquet, "--out", tmp_path / "sweep", "--trials", "1", "--neighbors", "3"]
    result = subprocess.run([sys.executable, "-c", LARGE_SWEEP, "tune", *flags], env=cluster.env, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert cluster.count_workers() >= 1 and (tmp_path / "sweep/threads").read_text() == "2\n"


def test_prediction_gets_a_new_node_and_keeps_every_row_in_order(cluster, tmp_path):
    views, labels = make_views([60, 30, 11])
    model = TMLCClassifier().fit(views, labels)
    model.save(tmp_path / "model")
    data = write_table(tmp_path / "rows.parquet", views, id=np.arange(101)[::-1])
    run_tmlc("predict", tmp_path / "model", "--data", data, "--out", tmp_path / "p.parquet", env=cluster.env)
    table = pq.read_table(tmp_path / "p.parquet")
    assert cluster.count_workers() >= 1 and table["id"].to_pylist() == list(range(100, -1, -1))
    np.testing.assert_allclose(table["p_2"], model.predict_proba(views)[:, 2], atol=1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use the node's GPU")
def test_a_gpu_node_without_cuda_is_an_error_and_not_a_lost_worker(running_cluster, parquet, tmp_path):
    result = run_tmlc(
        "train", "--data", parquet, "--out", tmp_path / "run", "--gpu", env=running_cluster.env, check=False
    )
    assert result.returncode == 1 and "Install a CUDA build of torch" in result.stderr, result.stderr
    assert "Recovering" not in result.stderr and "Traceback" not in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs between processes")
def test_an_output_directory_that_is_not_shared_is_rejected(cluster, parquet, tmp_path):
    result = run_tmlc(
        "train", "--data", parquet, "--out", "/proc/self/cwd/run", env=cluster.env, cwd=tmp_path, check=False
    )
    assert result.returncode == 1 and "Not every node" in result.stderr, result.stderr
    assert not (tmp_path / "run").exists()
