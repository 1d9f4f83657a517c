"""Prediction against its lower bounds: a million rows of parquet, and one row."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.support import (
    make_gaussian_views,
    make_long_tailed_labels,
    measure_seconds,
    run_python,
    run_tmlc,
    select_size,
    write_gaussian,
)
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main as run_command
from tmlc_dist.cpu_kernels.matmul import multiply_tensors
from tmlc_dist.ensemble.model import Model
from tmlc_dist.features import KernelFeatures

ROW_COUNT, CLASS_COUNT, WIDTHS, BATCH_SIZE = select_size(1_000_000, 2000), 20, (384, 128, 64), 2000
LIBRARIES: dict[str, Callable] = {"torch.mm": torch.mm, "oneDNN": multiply_tensors}


def measure_matmuls(model: Model, multiply: Callable) -> float:
    """Return the seconds that the model's matrix products alone take for `ROW_COUNT` rows."""
    right = [
        weights.detach().T for member in model.members.values() for weights in member.parameters() if weights.ndim == 2
    ]
    kernels = [transform for transform in model.transforms if isinstance(transform, KernelFeatures)]
    right += [matrix for k in kernels for matrix in (k.landmarks.table, k.cosine, k.radial)]
    pairs = [(torch.rand(BATCH_SIZE, len(matrix)), matrix) for matrix in right]
    return measure_seconds(lambda: [multiply(rows, matrix) for rows, matrix in pairs], 20) * ROW_COUNT / BATCH_SIZE


def benchmark_million_rows(directory: Path) -> None:
    data = write_gaussian(directory / "rows.parquet", make_long_tailed_labels(ROW_COUNT, CLASS_COUNT, 20), WIDTHS)
    read_seconds = measure_seconds(
        lambda: sum(len(batch) for batch in pq.ParquetFile(data, pre_buffer=False).iter_batches(16_384)), 3
    )
    import_seconds = run_python("-c", "import torch, pyarrow.parquet").seconds
    labels = make_long_tailed_labels(select_size(5000, 200), CLASS_COUNT, 20)
    for recipe in ("paper", "default"):
        model = TMLCClassifier(recipe, epochs=(2, 1)).fit(
            {f"v{v}": x for v, x in enumerate(make_gaussian_views(labels, WIDTHS))}, labels
        )
        model.save(directory / recipe)
        flags = [
            "predict",
            f"{directory / recipe}",
            "--data",
            f"{data}",
            "--out",
            f"{directory}/p.parquet",
            "--overwrite",
            "--local",
        ]
        in_process_seconds, subprocess_seconds = (
            measure_seconds(partial(run_command, flags), 3),
            run_tmlc(*flags).seconds,
        )
        print(
            f"A million rows, {recipe}: {in_process_seconds:.2f} s, "
            f"or {subprocess_seconds:.2f} s as a new process. Reading: {read_seconds:.2f} s"
        )
        selection_seconds = measure_seconds(partial(run_command, ["select", *flags[1:], "--count", "100"]), 3)
        print(f"  selecting 100 of them: {selection_seconds:.2f} s ({selection_seconds / in_process_seconds:.2f}x)")
        for library, multiply in LIBRARIES.items():
            lower_bound = read_seconds + measure_matmuls(model.model_, multiply)
            print(
                f"  with the products by {library}: {lower_bound:.2f} s ({in_process_seconds / lower_bound:.2f}x), and "
                f"with importing torch and pyarrow: "
                f"{lower_bound + import_seconds:.2f} s ({subprocess_seconds / (lower_bound + import_seconds):.2f}x)"
            )


def benchmark_single_row(directory: Path) -> None:
    for widths in (WIDTHS, (240, 76, 216, 47, 64, 6)):
        labels = make_long_tailed_labels(600, 10, 15)
        views = make_gaussian_views(labels, widths)
        baseline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(np.hstack(views), labels)
        row = [x[:1] for x in views]
        calls = {"scikit-learn": partial(baseline.predict_proba, np.hstack(row))}
        for recipe in ("paper", "default"):
            TMLCClassifier(recipe, epochs=(2, 1)).fit(views, labels).save(saved := directory / f"{recipe}{len(widths)}")
            calls[recipe] = partial(TMLCClassifier.load(saved).predict_proba, row)
        # Interleaved, so that timing noise affects all calls equally.
        medians = np.median([[measure_seconds(call, 200) for call in calls.values()] for _ in range(15)], axis=0)
        summary = ", ".join(f"{name} {1e6 * elapsed:.0f} µs" for name, elapsed in zip(calls, medians, strict=True))
        print(f"One row of {len(widths)} views: {summary}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        benchmark_single_row(Path(directory))
        benchmark_million_rows(Path(directory))


if __name__ == "__main__":
    main()
