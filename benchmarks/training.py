"""Complete fits against the plain baseline, after imports, on one thread."""

import argparse
import math
from functools import partial

import numpy as np
import torch

from benchmarks.plain import PlainTMLC
from benchmarks.support import (
    ANIMAL_VIEW_WIDTHS,
    PAPER_SETS,
    LabeledViews,
    make_gaussian_views,
    make_long_tailed_labels,
    measure_seconds,
    select_size,
    split_long_tailed,
)
from tmlc_dist import TMLCClassifier

PAPER_EPOCHS = select_size((500, 200), (2, 1))


def measure_matmuls(rows: LabeledViews, epochs: tuple[int, int]) -> float:
    """Return the seconds that the two matrix products per view and step alone take."""
    views, labels = rows
    class_sizes = np.bincount(labels)
    pairs = [(torch.rand(len(class_sizes), x.shape[1]), torch.rand(100, x.shape[1])) for x in views]
    step_seconds = measure_seconds(lambda: [(weights @ batch.T) @ batch for weights, batch in pairs], 200)
    return step_seconds * (epochs[0] * len(labels) + epochs[1] * class_sizes.max() * len(class_sizes)) / 100


def compare_fit_times(name: str, rows: LabeledViews, epochs: tuple[int, int]) -> float:
    plain_seconds = measure_seconds(partial(PlainTMLC(epochs).fit, *rows))
    paper_seconds = measure_seconds(partial(TMLCClassifier("paper", epochs=epochs).fit, *rows), 3)
    line = (
        f"{name:28} plain {plain_seconds:6.2f} s  paper {paper_seconds:5.2f} s ({plain_seconds / paper_seconds:4.1f}x)"
    )
    line += f"  bare products {measure_matmuls(rows, epochs):5.2f} s"
    if epochs == PAPER_EPOCHS:
        default_seconds = measure_seconds(partial(TMLCClassifier().fit, *rows), 3)
        line += f"  default {default_seconds:5.2f} s ({plain_seconds / default_seconds:4.1f}x)"
    print(line, flush=True)
    return plain_seconds / paper_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=PAPER_SETS, help="files, or sets by name")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    PlainTMLC((1, 1)).fit(
        make_gaussian_views(make_long_tailed_labels(50, 2, 2), [3]), make_long_tailed_labels(50, 2, 2)
    )  # torch's optimisers import on first use
    ratios = [compare_fit_times(name[-28:], split_long_tailed(name, 0)[0], PAPER_EPOCHS) for name in arguments.data]
    print(f"Geometric mean of the paper's recipe: {math.prod(ratios) ** (1 / len(ratios)):.1f}x")
    labels = make_long_tailed_labels(1808, 20, math.exp(0.3 * 19))
    compare_fit_times(
        "Animal's widths, 25+10 epochs",
        (make_gaussian_views(labels, ANIMAL_VIEW_WIDTHS), labels),
        select_size((25, 10), (1, 1)),
    )


if __name__ == "__main__":
    main()
