"""The cluster files, checked offline."""

import re

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support import ROOT
from tmlc_dist.config import resolve_config
from tmlc_dist.distributed.sizing import compute_worker_count


@pytest.mark.parametrize("name", ["config.yaml", "machines.yaml"])
def test_a_cluster_file_is_valid_pinned_and_binds_the_dashboard_to_loopback(name):
    config = prepare_config(yaml.safe_load((ROOT / "cluster" / name).read_text()))
    validate_config(config)
    text = yaml.safe_dump(config, width=10_000)  # with Ray's defaults merged in
    assert "--dashboard-host=127.0.0.1" in text and "0.0.0.0" not in text
    assert "RAY_AUTH_MODE=token" in text and "TMLC_OUTPUT_DIR" in text
    assert "constraints.txt" in text and "latest" not in text.replace(
        "/latest/ami-id", ""
    )  # only the GPU driver image is unpinned
    pinned = re.search(r"^ray==(.*)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert set(re.findall(r"rayproject/ray:([\d.]+)", text)) <= {pinned}


def test_machines_yaml_sets_the_ssh_key_and_node_addresses():
    """`make launch` tests these settings end to end."""
    config = yaml.safe_load((ROOT / "cluster/machines.yaml").read_text())
    assert config["auth"]["ssh_private_key"]
    assert "RAY_enable_autoscaler_v2=0" in config["head_start_ray_commands"][-1]
    assert all("--node-ip-address=" in config[f"{role}_start_ray_commands"][-1] for role in ("head", "worker"))


def test_the_worker_count_grows_with_the_work_per_step():
    small_config, large_config = (
        resolve_config({"recipe": "paper"}),
        resolve_config({"hidden": [256], "batch_size": 4096}),
    )
    assert compute_worker_count(small_config, 900, [2000] * 4, 20, "CPU", 8) == 1
    assert [compute_worker_count(large_config, 900, [2000] * 4, 20, "CPU", nodes) for nodes in (1, 3, 8)] == [1, 3, 4]
    for resource, expected in {"CPU": [1, 1, 5, 8], "GPU": [1, 1, 1, 3]}.items():
        arguments = [384, 128, 64], 100, resource, 8
        row_counts = 5000, 20_000, 600_000, 4_000_000
        assert [compute_worker_count(resolve_config({}), count, *arguments) for count in row_counts] == expected


@pytest.mark.parametrize("name, pattern", [("config.yaml", r"-py(3)(\d+)-"), ("machines.yaml", r"python(3)\.?(\d*)")])
def test_a_cluster_file_names_only_the_python_version_of_the_project(name, pattern):
    versions = {".".join(match) for match in re.findall(pattern, (ROOT / "cluster" / name).read_text())}
    assert versions == {(ROOT / ".python-version").read_text().strip()}
