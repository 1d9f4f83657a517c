"""Data generators and measurement functions that the benchmarks share."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits

from benchmarks import TINY as TINY
from benchmarks import select_size as select_size
from tmlc_dist import load_views
from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.data.datasets.digits import compute_image_views
from tmlc_dist.data.splitting.splits import make_task

ANIMAL_VIEW_WIDTHS = select_size((2689, 2000, 2001, 2000), (27, 20, 21, 20))
PAPER_SETS = select_size(["handwritten", "pie", "scene15"], ["digits"])
LabeledViews = tuple[list[np.ndarray], np.ndarray]


def make_long_tailed_labels(row_count: int, class_count: int, ratio: float) -> np.ndarray:
    """Return sorted labels whose class sizes fall exponentially, by `ratio` from the first to the last."""
    frequencies = ratio ** -np.linspace(0, 1, class_count)
    class_sizes = np.maximum(1, row_count * frequencies / frequencies.sum()).astype(int)
    class_sizes[0] += row_count - class_sizes.sum()
    return np.repeat(np.arange(class_count), class_sizes)


def make_gaussian_views(labels: np.ndarray, widths: Sequence[int], seed: int = 0) -> list[np.ndarray]:
    """Return views of overlapping Gaussian classes. Their centres do not depend on `seed`."""
    rng, views = np.random.default_rng(seed), []
    for v, width in enumerate(widths):
        centres = np.random.default_rng([v, width]).standard_normal((labels.max() + 1, width), np.float32)
        view = rng.standard_normal((len(labels), width), np.float32)
        for start in range(0, len(labels), 1000):
            view[start : start + 1000] += 2.5 / width**0.5 * centres[labels[start : start + 1000]]
        views.append(view)
    return views


def write_gaussian(path: Path, labels: np.ndarray, widths: Sequence[int], seed: int = 0) -> Path:
    """Write a parquet file of any size, one row group at a time."""
    row_group_size = 2**23 // sum(widths)
    schema = pa.schema({"label": pa.int64()} | {f"v{v}": pa.list_(pa.float32(), n) for v, n in enumerate(widths)})
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression="none") as writer:
        for start in range(0, len(labels), row_group_size):
            part = labels[start : start + row_group_size]
            views = [
                pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
                for x in make_gaussian_views(part, widths, seed * len(labels) + start)
            ]
            writer.write_table(pa.table([part, *views], schema=schema))
    return path


@cache
def load_dataset(source: str) -> LabeledViews:
    if source == "digits":  # it needs no download
        digits = load_digits()
        return list(compute_image_views(digits.images[:400], cell_size=4).values()), digits.target[:400]
    data = load_views(source)
    return list(data.views.values()), np.asarray(data.labels)


def split_long_tailed(source: str, seed: int, decay: float = 0.3) -> tuple[LabeledViews, LabeledViews]:
    """Return the training and test rows of `source`, split and subsampled as `tmlc train --long-tail` does."""
    views, labels = load_dataset(source)
    task = make_task(from_arrays(views, labels), resolve_config({"seed": seed, "long_tail": decay}))
    train, test = (([x[rows] for x in views], task.codes[rows]) for rows in (task.train, task.test))
    return train, test


def measure_seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    """Return the median wall time of `function` over `repeats` calls."""
    durations = []
    for _ in range(select_size(repeats, 1)):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return float(np.median(durations))


class ResourceUsage(NamedTuple):
    seconds: float
    gib: float
    output: str


def run_python(*arguments: object, memory: bool = False) -> ResourceUsage:
    """Run Python in a new process. `memory` samples the summed proportional set size of its process tree."""
    peak, start = 0, time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=subprocess.STDOUT)
        while memory and process.poll() is None:
            total = 0
            with suppress(psutil.Error):
                for child in (process, *process.children(recursive=True)):
                    with suppress(psutil.Error):
                        total += child.memory_full_info().pss
            peak = max(peak, total)
            time.sleep(min(2.0, 0.05 + (time.perf_counter() - start) / 50))
        return_code, elapsed = process.wait(), time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if return_code:
        sys.exit(output)
    return ResourceUsage(elapsed, peak / 2**30, output)


def run_tmlc(*arguments: object, memory: bool = False) -> ResourceUsage:
    return run_python("-m", "tmlc_dist", *arguments, memory=memory)
