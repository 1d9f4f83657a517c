"""Synthetic data and helpers for the tests."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

ROOT = Path(__file__).resolve().parents[2]


def make_views(counts, widths=(8, 5), seed=0, spread=1.5):
    """Gaussian classes, sorted by class. The centers do not depend on `seed`, so another seed gives test rows."""
    labels = np.repeat(np.arange(len(counts)), counts)
    centers, noise = np.random.default_rng(99), np.random.default_rng(seed)
    views = {
        chr(ord("a") + index): spread * centers.normal(size=(len(counts), width))[labels]
        + noise.normal(size=(len(labels), width))
        for index, width in enumerate(widths)
    }
    return {name: view.astype(np.float32) for name, view in views.items()}, labels


def write_table(path, views, labels=None, **columns):
    columns |= {name: pa.array(list(view), pa.list_(pa.float32())) for name, view in views.items()}
    pq.write_table(pa.table(columns | ({} if labels is None else {"label": labels})), path, row_group_size=40)
    return path


def run_tmlc(*arguments, env=None, cwd=None, check=True):
    """Run `tmlc` in a subprocess."""
    command = [sys.executable, "-m", "tmlc_dist", *map(str, arguments)]
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def assert_same_model(first_run, second_run, tolerance=2e-4):
    first, second = (safetensors.numpy.load_file(f"{run}/model/weights.safetensors") for run in (first_run, second_run))
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=tolerance, rtol=tolerance, err_msg=name)
