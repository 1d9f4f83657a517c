"""Each job's time at default settings: by estimator, command and Ray, on dense, sparse, category and text data."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import io, sparse

from benchmarks.support import make_gaussian_views, make_long_tailed_labels, measure_seconds, run_tmlc, select_size
from tmlc_dist import TMLCClassifier

CLASS_COUNT, VOCABULARY_SIZE = 12, 30_000
ROW_COUNTS = select_size([1000, 40_000], [150])
COMMANDS = ["convert", "train", "predict", "evaluate", "explain", "tune"]


def make_dense_view(labels: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame(make_gaussian_views(labels, [200], int(rng.integers(2**31)))[0]).add_prefix("x")


def make_tokens(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return 40 Zipf-distributed tokens per row. A fifth of them are shifted by the row's class."""
    shape = len(labels), 40
    return (rng.zipf(1.2, shape) + (rng.random(shape) < 0.2) * 37 * labels[:, None]) % VOCABULARY_SIZE


def make_count_view(labels: np.ndarray, rng: np.random.Generator) -> Any:
    words = make_tokens(labels, rng)
    rows = np.repeat(np.arange(len(labels)), words.shape[1])
    return sparse.csr_array((np.ones(words.size), (rows, words.ravel())), (len(labels), VOCABULARY_SIZE))


def make_category_view(labels: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    levels = (2 * make_gaussian_views(labels, [30], int(rng.integers(2**31)))[0] + 6).clip(0, 11).astype(int)
    return pd.DataFrame(np.array(list("abcdefghijkl"))[levels]).add_prefix("c")


def make_text_view(labels: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    words = np.array(["".join(word) for word in product("bdfgklmnprst", "aeiou", "dgklmnprst", "aeiou", "dgklmnprst")])
    return pd.DataFrame({"message": [" ".join(row) for row in words[make_tokens(labels, rng)]]})


VIEW_GENERATORS: dict[str, Callable[..., Any]] = {
    "dense": make_dense_view,
    "sparse": make_count_view,
    "category": make_category_view,
    "text": make_text_view,
}


def save_dataset(x: Any, labels: np.ndarray, stem: Path) -> Path:
    if sparse.issparse(x):
        io.savemat(path := stem.with_suffix(".mat"), {"X": x, "Y": labels})
    else:
        x.assign(label=labels).to_csv(path := stem.with_suffix(".csv"), index=False, float_format="%.5g")
    return path


def measure_case(kind: str, row_count: int, interfaces: list[str], commands: list[str], directory: Path) -> None:
    def print_times(interface: str, times: dict[str, float]) -> None:
        summary = "  ".join(f"{name} {elapsed:.2f}" for name, elapsed in times.items())
        print(f"{kind:9}{row_count:7,} rows, {interface:10}{summary}", flush=True)

    rng = np.random.default_rng(row_count)
    labels = rng.permutation(make_long_tailed_labels(row_count, CLASS_COUNT, 20))
    x, test_x = (VIEW_GENERATORS[kind](labels, rng) for _ in range(2))
    train_path, test_path = save_dataset(x, labels, directory / "rows"), save_dataset(test_x, labels, directory / "new")
    if "estimator" in interfaces:
        model = TMLCClassifier()
        calls: dict[str, Callable] = {
            "train": partial(model.fit, x, labels),
            "predict": partial(model.predict_opinion, test_x),
            "evaluate": partial(model.score, test_x, labels),
            "explain": partial(model.feature_importance, test_x),
        }
        print_times("estimator", {name: measure_seconds(call) for name, call in calls.items()})
    for interface in [name for name in interfaces if name != "estimator"]:
        run, flags = directory / interface, ["--local"] * (interface == "command")
        arguments: dict[str, list[object]] = {
            "convert": [train_path, "--out", f"{run}.parquet"],
            "train": ["--data", train_path, "--out", run, *flags],
            "predict": [run, "--data", test_path, "--out", run / "p.parquet", *flags],
            "evaluate": [run, "--data", test_path, *flags],
            "explain": [run, "--data", test_path, "--out", run / "why", *flags],
            "tune": ["--data", train_path, "--out", run / "sweep", "--search", "pull=0.7,0.07", "--trials", 1, *flags],
        }
        timed_commands = [name for name in commands if flags or name != "convert"]  # it never starts Ray
        print_times(interface, {name: run_tmlc(name, *arguments[name]).seconds for name in timed_commands})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kinds", nargs="+", default=select_size(list(VIEW_GENERATORS), ["text"]), choices=VIEW_GENERATORS
    )
    parser.add_argument("--rows", nargs="+", default=ROW_COUNTS, type=int)
    parser.add_argument("--commands", nargs="+", default=COMMANDS, choices=COMMANDS)
    interface_names = ["estimator", "command", "ray"]
    parser.add_argument(
        "--interfaces", nargs="+", default=select_size(interface_names, interface_names[:2]), choices=interface_names
    )
    arguments = parser.parse_args()
    os.environ.setdefault("RAY_ADDRESS", "local")  # a command without --local then starts a private cluster
    print("Seconds. Commands include Python's start and imports.")
    for row_count, kind in product(arguments.rows, arguments.kinds):
        with tempfile.TemporaryDirectory() as directory:
            measure_case(kind, row_count, arguments.interfaces, arguments.commands, Path(directory))


if __name__ == "__main__":
    main()
