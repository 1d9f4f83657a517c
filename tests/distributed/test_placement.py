"""The choice between local and Ray execution, and worker sizing. No cluster is started."""

import os
import subprocess
import sys

import psutil
import pytest
import ray
import yaml

from tests.distributed.heads import find_free_ports
from tests.support import ROOT
from tmlc_dist.cli import main
from tmlc_dist.distributed import sizing, training
from tmlc_dist.distributed.nodes import list_worker_resources
from tmlc_dist.support.directory_lock import lock_directory
from tmlc_dist.workflows.execution import uses_ray


def test_with_no_flags_and_no_cluster_ray_is_never_imported(parquet, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    code = f"""
import sys
from tmlc_dist.cli import main
for command in ("train --out run", "predict run --out p.csv", "evaluate run"):
    assert main([*command.split(), "--data", {str(parquet)!r}]) == 0
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_ray_is_used_if_requested_or_beneficial_unless_local(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert not uses_ray(False) and uses_ray(False, workers=1) and uses_ray(False, is_beneficial=True)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert uses_ray(False) and not uses_ray(True, is_beneficial=True)


@pytest.mark.parametrize(
    ("scheme", "remedy"), [("", "Start it"), ("http://", "ray job submit"), ("ray://", "ray job submit")]
)
def test_an_unusable_address_is_rejected_before_ray_init(parquet, tmp_path, monkeypatch, capsys, scheme, remedy):
    monkeypatch.setenv("RAY_ADDRESS", f"{scheme}127.0.0.1:{find_free_ports()[0]}")
    monkeypatch.delattr(ray, "init")
    assert main(["train", "--data", str(parquet), "--out", f"{tmp_path}/run"]) == 1
    assert remedy in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_gloo_takes_the_interface_of_rays_address_unless_the_user_chose_one(monkeypatch):
    (loopback,) = (
        name for name, addresses in psutil.net_if_addrs().items() if "127.0.0.1" in [a.address for a in addresses]
    )
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    training._set_gloo_interface()
    assert os.environ.pop("GLOO_SOCKET_IFNAME") == "ib0"
    training._set_gloo_interface()
    assert os.environ["GLOO_SOCKET_IFNAME"] == loopback


def test_worker_resources_follow_the_cluster_file():
    aws = yaml.safe_load((ROOT / "cluster/config.yaml").read_text())
    assert list_worker_resources(aws, "CPU") == [16] * 8 and list_worker_resources(aws, "GPU") == [1] * 4
    assert list_worker_resources(aws | {"max_workers": 3}, "CPU") == [16] * 3
    del aws["available_node_types"]["cpu"]
    assert list_worker_resources(aws, "CPU") == [8] * 4
    assert list_worker_resources({}, "CPU") == []


@pytest.mark.parametrize(
    ("nodes", "workers", "cpus"), [([16] * 8, 2, 16), ([16], 2, 8), ([16, 4], 3, 5), ([2], 4, 0.5), ([1], 3, 0.3333)]
)
def test_workers_get_whole_nodes_and_share_cpus_only_if_oversubscribed(nodes, workers, cpus):
    assert sizing.compute_cpus_per_worker(nodes, workers) == cpus


def test_a_locked_run_is_not_resumed_and_its_input_is_never_overwritten(parquet, tmp_path, capsys):
    run, link = tmp_path / "run", tmp_path / "link.parquet"
    train = ["train", "--data", str(parquet), "--out", str(run), "--local"]
    assert main(train) == 0
    (run / "metrics.json").unlink()  # as if it had been killed
    assert main(train) == 1 and "--resume" in capsys.readouterr().err
    with lock_directory(str(run)):
        assert main([*train, "--resume"]) == 1 and "still going" in capsys.readouterr().err
    for partial_file in (run / ".metrics.json.0123abcd.partial", tmp_path / ".p.csv.0123abcd.partial"):
        partial_file.touch()
    assert main([*train, "--resume"]) == 0

    link.symlink_to(parquet)
    original_bytes, predict = parquet.read_bytes(), ["predict", str(run), "--data", str(link), "--overwrite", "--out"]
    assert main([*predict, str(parquet)]) == 1 and "part of the input" in capsys.readouterr().err
    assert main([*predict, f"{tmp_path}/p.csv"]) == 0
    assert parquet.read_bytes() == original_bytes and not list(tmp_path.rglob(".*"))
