"""Accuracy and trust on long-tailed splits, for both recipes or for ablations of the default. See docs/recipes.md."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.metrics import balanced_accuracy_score, recall_score

from benchmarks.support import PAPER_SETS, select_size, split_long_tailed
from tmlc_dist import TMLCClassifier
from tmlc_dist.metrics.classification import compute_auroc, compute_calibration_error, split_class_terciles

RECIPES: dict[str, dict[str, Any]] = {"default": {}, "paper": {"recipe": "paper"}}
# Settings, and under "patches" pairs of a patch target and its replacement.
ABLATIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-trees-or-logistic": {"config": {"members": ()}},
    "no-joint-network": {"config": {"joint": "never"}},
    "no-oversampling": {"oversampling": "none"},
    "no-ramps": {"patches": [("members.joint_network.encoding.MAX_RAMPS", 0)]},
    "no-relevance": {"patches": [("members.closed_form.relevance.MAX_SIGNAL_FRACTION", 0)]},
    "no-training-of-heads": {"epochs": (0, 0)},
    "no-discount": {"patches": [("cpu_kernels.rows.compute_discounts", lambda _, observed, __: np.sign(observed))]},
    "equal-ridge-weights": {
        "patches": [
            (
                "members.closed_form.stacking.fit_stacking_weights",
                lambda scores, *_: scores.new_ones(scores.shape[:2]) / 8 / len(scores),
            ),
            ("members.closed_form.stacking.estimate_held_out_weights", lambda weights, *_: weights[..., None]),
        ]
    },
    "no-one-shot-cases": {"patches": [("members.closed_form.cases.ONE_SHOT_CLASSES", 0)]},
    "no-closed-form-start": {"config": {"scaling": "standard"}},
}


def run_trial(source: str, seed: int, decay: float, settings: dict[str, Any]) -> dict[str, float]:
    (train_views, labels), (views, test_labels) = split_long_tailed(source, seed, decay)
    rng, model = np.random.default_rng(seed), TMLCClassifier(random_state=seed, **settings).fit(train_views, labels)
    clean, corrupted_view = model.predict_opinion(views), rng.integers(len(views), size=len(test_labels))[:, None]
    correct = clean.choice == test_labels

    def add_noise(sigma: float) -> list[np.ndarray]:
        return [
            x + sigma * np.ptp(train_x, axis=0) * rng.normal(size=x.shape)
            for x, train_x in zip(views, train_views, strict=True)
        ]

    def score_with_replaced_view(replacements: list[np.ndarray]) -> float:
        mixed = [np.where(corrupted_view == v, replacements[v], x) for v, x in enumerate(views)]
        return 100 * balanced_accuracy_score(test_labels, model.predict(mixed))

    other_class_rows = [rng.choice(np.flatnonzero(test_labels != label)) for label in test_labels]
    row = {
        "accuracy": 100 * balanced_accuracy_score(test_labels, clean.choice),
        "tail": 100
        * recall_score(
            test_labels, clean.choice, labels=split_class_terciles(np.bincount(labels))["tail"], average="macro"
        ),
        "oversampled": model.plan_ is not None,
        "ece": compute_calibration_error(clean.confidence, correct),
        "errors": compute_auroc(clean.confidence[~correct], clean.confidence[correct]),
        **{
            f"noise {s}": compute_auroc(clean.uncertainty, model.predict_opinion(add_noise(s)).uncertainty)
            for s in (0.1, 1)
        },
        "conflict": score_with_replaced_view([x[other_class_rows] for x in views]),
        "broken": score_with_replaced_view(add_noise(10)),
    }
    return {name: np.nan if value is None else value for name, value in row.items()}


def print_means(name: str, rows: list[dict[str, float]]) -> None:
    means = {column: np.nanmean([row[column] for row in rows]) for column in rows[0]}
    print(
        f"{name:34}",
        *(f"{column} {value:.{1 if value > 1 else 2}f}" for column, value in means.items()),
        sep="  ",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=PAPER_SETS, help="files, or sets by name")
    parser.add_argument("--natural", nargs="*", default=[], help="more data sets, which are not subsampled")
    parser.add_argument("--trials", type=int, default=select_size(10, 1))
    parser.add_argument("--ablations", nargs="*", choices=ABLATIONS, help="all of them, or those named")
    arguments = parser.parse_args()
    decays = dict.fromkeys(arguments.data, 0.3) | dict.fromkeys(arguments.natural, 0.0)
    ablations = {name: ABLATIONS[name] for name in arguments.ablations or ABLATIONS}
    for name, settings in (RECIPES if arguments.ablations is None else ablations).items():
        all_rows, replaced = [], settings.pop("patches", [])
        with ExitStack() as patches:
            for target, replacement in replaced:
                patches.enter_context(patch(f"tmlc_dist.{target}", replacement))
            for source, decay in decays.items():
                rows = [run_trial(source, seed, decay, settings) for seed in range(arguments.trials)]
                all_rows += rows
                print_means(f"{name}, {Path(source).stem}", rows)
        print_means(f"{name}, mean", all_rows)


if __name__ == "__main__":
    main()
