"""Oversampling against imbalanced-learn's SMOTE, each in a separate process, on one thread.

Interpolation is timed from precomputed evidence until every pseudo-row is produced. Memory is the process's peak.
"""

import math
import os
import resource
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks.support import (
    ANIMAL_VIEW_WIDTHS,
    make_gaussian_views,
    make_long_tailed_labels,
    measure_seconds,
    run_python,
    select_size,
)

SHAPES: dict[str, tuple[int, tuple[int, ...]]] = select_size(
    {"9,000 x 8,690": (9000, ANIMAL_VIEW_WIDTHS), "200,000 x 576": (200_000, (384, 128, 64))}, {"tiny": (9000, (4, 3))}
)


def make_rows(shape: str) -> tuple[list[np.ndarray], np.ndarray]:
    row_count, widths = SHAPES[shape]
    labels = make_long_tailed_labels(row_count, 20, math.exp(0.3 * 19))
    return make_gaussian_views(labels, widths), labels


def measure_smote(shape: str) -> str:
    from imblearn.over_sampling import SMOTE

    views, labels = make_rows(shape)
    concatenated = np.hstack(views)
    del views
    return f"{measure_seconds(lambda: SMOTE(random_state=0).fit_resample(concatenated, labels))} -"


def train_phase_one(shape: str, directory: str) -> str:
    from tmlc_dist import TMLCClassifier

    TMLCClassifier("paper", epochs=(5, 0)).fit(*make_rows(shape)).save(directory)
    return "0 -"


def measure_interpolation(shape: str, directory: str, scope: str) -> str:
    from tmlc_dist.config import resolve_config
    from tmlc_dist.ensemble import serialization
    from tmlc_dist.features import transform_views
    from tmlc_dist.optimization.feature_store import FeatureBlock
    from tmlc_dist.oversampling.interpolation import draw_centres, iter_mixtures, make_plan
    from tmlc_dist.support.memory import iter_row_chunks
    from tmlc_dist.support.process_group import SINGLE_PROCESS
    from tmlc_dist.support.row_store import RowStore

    model, (views, labels) = serialization.load_model(directory), make_rows(shape)
    config, ids = resolve_config({"recipe": "paper", "neighbor_scope": scope}), np.arange(len(labels))
    spans = [transform.width + 1 for transform in model.transforms]
    real_rows, evidence_batches = RowStore(0 * ids, ids >= 0, sum(spans), math.inf, None), []
    for part in iter_row_chunks(len(ids), real_rows.width):
        real_rows.write(
            ids[part],
            FeatureBlock.from_features(transform_views(model.transforms, [x[part] for x in views])).dense.numpy(),
        )
        output = model.compute_evidence([x[part] for x in views])
        evidence_batches.append((ids[part], output.evidence.numpy(), output.discount.numpy(), output.consensus.numpy()))
    size, recalls = (len(views), 20), []
    del views

    def iter_pseudo_rows() -> Iterator[np.ndarray]:
        plan = make_plan(
            draw_centres(labels, config), labels, ids >= 0, size, lambda: iter(evidence_batches), config, SINGLE_PROCESS
        )
        recalls.append(plan.recall)
        for part, rows in iter_mixtures(plan, real_rows, spans, SINGLE_PROCESS):
            copies = np.repeat(np.arange(len(rows)), plan.copies[part])
            yield from (rows[copies[chunk]] for chunk in iter_row_chunks(len(copies), real_rows.width))

    return f"{measure_seconds(lambda: sum(map(len, iter_pseudo_rows())))} {recalls[0]:.3f}"


def main() -> None:
    if sys.argv[1:]:
        print(globals()[sys.argv[1]](*sys.argv[2:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
        return
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            run_python("-m", "benchmarks.oversampling", "train_phase_one", shape, directory)
            for step, *step_arguments in (
                ["measure_smote"],
                ["measure_interpolation", directory, "any"],
                ["measure_interpolation", directory, "same"],
            ):
                elapsed, recall, gib = run_python(
                    "-m", "benchmarks.oversampling", step, shape, *step_arguments
                ).output.split()[-3:]
                name = f"tmlc, {step_arguments[1]} class" if step_arguments else "SMOTE"
                print(
                    f"{shape:14} {name:17} {float(elapsed):6.2f} s  {float(gib):.2f} GiB  recall {recall}", flush=True
                )


if __name__ == "__main__":
    main()
