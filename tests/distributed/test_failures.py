"""A run on three nodes loses workers, a node and its driver, and must still produce the uninterrupted run's model."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import assert_same_model
from tmlc_dist.cli import main
from tmlc_dist.optimization.checkpoints import CheckpointStore

pytestmark = [pytest.mark.ray, pytest.mark.nodes]


@pytest.fixture(scope="module")
def cluster(ray_env):
    command = [sys.executable, str(Path(__file__).with_name("three_nodes.py"))]
    with subprocess.Popen(command, env=ray_env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        address, *raylets = process.stdout.readline().split()
        yield process, ray_env | {"RAY_ADDRESS": address}, [psutil.Process(int(pid)) for pid in raylets]


def find_workers(raylet):
    workers = []
    for child in raylet.children(recursive=True):
        with suppress(psutil.Error):
            workers += [child] if "RayTrainWorker" in " ".join(child.cmdline()) else []
    return workers


def test_a_run_survives_lost_workers_a_killed_driver_and_a_lost_node(cluster, parquet, tmp_path):
    nodes, env, raylets = cluster
    flags = ["train", "--data", str(parquet), "--recipe", "paper", "--epochs", "150,300", "--batch-size", "32"]
    assert main([*flags, "--local", "--out", f"{tmp_path}/reference"]) == 0
    checkpoints, log = CheckpointStore(f"{tmp_path}/run/checkpoint.safetensors", 0), tmp_path / "log"

    def start_driver(*extra_flags):
        command = [sys.executable, "-m", "tmlc_dist", *flags, "--out", f"{tmp_path}/run", "--checkpoint-every", "0"]
        with log.open("a") as output:
            return subprocess.Popen([*command, *extra_flags], env=env, stdout=output, stderr=output)

    def suspend_workers(raylet, phase, epoch):
        """Suspend the node's workers once the run reaches `phase` and `epoch`, so that it cannot finish first."""
        deadline = time.monotonic() + 200
        while not (state := checkpoints.restore()) or (state.stage, state.epoch) < (f"phase {phase}", epoch):
            assert driver.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        for worker in (workers := find_workers(raylet)):
            worker.suspend()
        assert workers and checkpoints.restore().stage == f"phase {phase}"
        return workers

    def kill_workers(workers):
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    driver = start_driver("--workers", "2")
    try:
        kill_workers(suspend_workers(raylets[1], 1, 5))
        kill_workers(suspend_workers(raylets[2], 2, 5))

        lost = suspend_workers(raylets[2], 2, checkpoints.restore().epoch + 5)
        print(2, file=nodes.stdin, flush=True)
        assert nodes.stdout.readline() == "removed\n"
        kill_workers(lost)

        orphans = suspend_workers(raylets[1], 2, checkpoints.restore().epoch + 5)
        driver.kill()
        driver.wait()
        kill_workers(orphans)
        driver = start_driver("--workers", "1", "--resume")
        assert driver.wait(200) == 0, log.read_text()
    finally:
        driver.kill()

    assert log.read_text().count("Resuming after") == 4, log.read_text()
    assert json.loads((tmp_path / "run/metrics.json").read_text())["training"]["workers"] == 1
    assert_same_model(tmp_path / "run", tmp_path / "reference")
