"""Jobs on a real two-CPU head."""

import json
import subprocess

import numpy as np
import pandas as pd
import pytest
from pyarrow import fs

from tests.support import assert_same_model, make_views, run_tmlc, write_table
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main

pytestmark = pytest.mark.ray


def test_the_documented_ray_job_submit_command(head):
    directory, env = head
    command = ["ray", "job", "submit", "--", "python", "jobs/train.py"]
    result = subprocess.run(command, env=env, cwd=directory, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    (run,) = (directory / "runs").iterdir()
    assert all(phrase in result.stdout for phrase in ("Phase 1", "Balanced accuracy", "tail", str(run)))
    assert json.loads((run / "metrics.json").read_text())["balanced_accuracy"] > 0.9


def test_two_streaming_workers_on_s3_match_a_single_process(ray_env, aws, parquet, tmp_path):
    """101 rows sorted by class, on a private cluster, with the default recipe and credentials for one prefix."""
    aws.bucket.upload_file(parquet, "team/me/rows.parquet")
    (tmp_path / "stream.yaml").write_text("memory_gb: 0\n")
    flags = ["--epochs", "10,10", "--batch-size", "8"]
    assert main(["train", "--data", str(parquet), "--out", f"{tmp_path}/local", "--local", *flags]) == 0
    flags += ["--data", "s3://my-bucket/team/me/rows.parquet", "--out", "s3://my-bucket/team/me/run"]
    env = ray_env | aws.env | {"AWS_ACCESS_KEY_ID": "prefix"}
    run_tmlc("train", *flags, "--workers", 2, "--config", tmp_path / "stream.yaml", env=env)
    assert (aws.denied, aws.copy_count) == ([], 0)

    fs.copy_files("s3://my-bucket/team/me/run", f"{tmp_path}/shared")
    assert_same_model(tmp_path / "local", tmp_path / "shared")
    metrics = json.loads((tmp_path / "shared/metrics.json").read_text())
    assert (metrics["training"]["workers"], metrics["training"]["streamed"]) == (2, True)
    assert sum(metrics["training"]["rows"]) + metrics["rows"] == 101


@pytest.mark.slow
def test_audit_and_select_on_the_cluster_match_a_single_process(head, parquet, tmp_path):
    directory, env = head
    TMLCClassifier().fit(*make_views([30, 20, 10], seed=1)).save(tmp_path / "model")
    commands = {"audit": ["audit", "--folds", "2"], "select_samples": ["select", f"{tmp_path}/model", "--count", "5"]}
    for script, (command, *flags) in commands.items():
        flags += ["--data", str(parquet), "--overwrite", "--out"]
        assert main([command, *flags, f"{tmp_path}/local.csv", "--local"]) == 0
        job = ["python", f"jobs/{script}.py", *flags, f"{tmp_path}/ray.csv"]
        subprocess.run(job, env=env, cwd=directory, check=True, timeout=300)
        local, on_ray = (pd.read_csv(tmp_path / f"{name}.csv").sort_values("id") for name in ("local", "ray"))
        pd.testing.assert_frame_equal(local.set_index("id"), on_ray.set_index("id"), atol=1e-3)


def test_a_bad_row_on_one_worker_stops_all_with_one_message(head, tmp_path):
    views, labels = make_views([60, 30, 11])
    views["b"][97, 0] = np.inf
    data = write_table(tmp_path / "rows.parquet", views, labels)
    result = run_tmlc("train", "--data", data, "--out", tmp_path / "run", "--workers", 2, env=head[1], check=False)
    assert result.returncode == 1
    assert "row 97" in result.stderr and "Traceback" not in result.stderr and "Recovering" not in result.stderr
    assert not (tmp_path / "run").exists()
