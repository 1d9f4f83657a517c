"""Time by stage and the peak memory of all processes, on synthetic files sorted by class."""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support import ANIMAL_VIEW_WIDTHS, TINY, make_long_tailed_labels, run_tmlc, write_gaussian

IMBALANCE_RATIO, EMBEDDING_WIDTHS = math.exp(0.3 * 19), (384, 128, 64)
LARGE_DATA_SETTINGS = {"batch_size": 4096, "epochs": [2, 2], "holdout": 0.02}
SHARED_SETTING_NAMES = ("holdout", "memory_gb")
# name: rows, classes, ratio of the largest class to the smallest, widths, settings, placement flag
CASES: dict[str, tuple[int, int, float, tuple[int, ...], dict[str, Any], str]] = {
    "9k": (9000, 20, IMBALANCE_RATIO, ANIMAL_VIEW_WIDTHS, {"epochs": [1, 1], "holdout": 0}, "--local"),
    "animal": (11_673, 20, IMBALANCE_RATIO, ANIMAL_VIEW_WIDTHS, {"epochs": [2, 2]}, "--local"),
    "animal-x10": (116_730, 20, IMBALANCE_RATIO, ANIMAL_VIEW_WIDTHS, {"epochs": [2, 2]}, "--local"),
    "400k": (
        400_000,
        100,
        1000,
        EMBEDDING_WIDTHS,
        LARGE_DATA_SETTINGS | {"max_pseudo_rows": 400_000, "memory_gb": 0},
        "--workers=2",
    ),
    "4m": (4_000_000, 100, 1000, EMBEDDING_WIDTHS, LARGE_DATA_SETTINGS | {"max_pseudo_rows": 4_000_000}, "--workers=2"),
    "4m-local": (
        4_000_000,
        100,
        1000,
        EMBEDDING_WIDTHS,
        LARGE_DATA_SETTINGS | {"max_pseudo_rows": 4_000_000},
        "--local",
    ),
}
if TINY:
    CASES = {"tiny": (300, 5, 10, (8, 4), {"epochs": [1, 1], "memory_gb": 0}, "--local")}


def measure_case(name: str, recipes: list[str], directory: Path) -> None:
    row_count, class_count, ratio, widths, settings, placement_flag = CASES[name]
    data = write_gaussian(directory / "rows.parquet", make_long_tailed_labels(row_count, class_count, ratio), widths)
    for recipe in recipes:
        # The default recipe derives its schedule from the data.
        recipe_settings = {
            name: value for name, value in settings.items() if recipe != "default" or name in SHARED_SETTING_NAMES
        }
        (directory / "config.yaml").write_text(json.dumps(recipe_settings))
        run, flags = directory / recipe, ("--recipe", recipe, "--config", directory / "config.yaml", placement_flag)
        train = run_tmlc("train", "--data", data, "--out", run, *flags, memory=True)
        metrics = json.loads((run / "metrics.json").read_text())
        training_metrics = metrics["training"]
        recall = training_metrics["neighbor_recall"]  # None if no neighbours were needed
        print(
            f"{name} {recipe}: train {train.seconds:.0f} s, {train.gib:.2f} GiB; stages {training_metrics['seconds']}"
        )
        print(
            f"  {sum(training_metrics['pseudo_rows']):,} pseudo-rows, recall {recall and round(recall, 3)}, "
            f"streamed {training_metrics['streamed']}, balanced accuracy {metrics['balanced_accuracy']}",
            flush=True,
        )
        local = [placement_flag] if placement_flag == "--local" else []
        predict = run_tmlc(
            "predict", run, "--data", data, "--out", directory / "p.parquet", "--overwrite", *local, memory=True
        )
        print(f"  predict {predict.seconds:.0f} s, {predict.gib:.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--recipes", default="paper,default")
    arguments = parser.parse_args()
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as directory:
            measure_case(name, arguments.recipes.split(","), Path(directory))


if __name__ == "__main__":
    main()
