"""The class prior, between uniform and the training frequencies, with the highest macro F1 on the held-out cases."""

import numpy as np

from tmlc_dist.errors import ConfigError
from tmlc_dist.uncertainty.calibration import Calibration

EXPONENTS = np.linspace(0, 1, 21)  # the prior is proportional to `class_counts` to one of these powers


def fit_macro_f1_prior(calibration: Calibration | None, class_counts: np.ndarray) -> np.ndarray:
    """Return (K,) unnormalized frequencies. F1 is computed with the cases weighted to the training frequencies."""
    if calibration is None or calibration.one_shot.all():
        raise ConfigError(
            "The class frequencies 'macro-f1' require held-out predictions, which this model lacks. Train with the "
            "default recipe, or give the frequencies."
        )
    cases, class_count, counts = (
        calibration.select_cases(~calibration.one_shot),
        len(class_counts),
        class_counts.clip(1),
    )
    alpha, truth = calibration.compute_evidence(cases.consensus).double().numpy() + 1, cases.truth.numpy()
    weights = cases.weights.double().numpy()
    weights = weights * counts[truth] / np.bincount(truth, weights)[truth]
    classes = np.unique(truth)

    def compute_macro_f1(exponent: float) -> float:
        choice = (alpha * counts[:, None] ** exponent).argmax(0)
        correct, predicted = (np.bincount(choice, w, class_count) for w in (weights * (choice == truth), weights))
        return float((2 * correct / (predicted + counts))[classes].mean())

    # One case of a large class can move the score, so each is averaged with its neighbours. Ties go to their middle.
    scores = np.convolve(np.pad(list(map(compute_macro_f1, EXPONENTS)), 1, "edge"), [0.25, 0.5, 0.25], "valid")
    best = np.flatnonzero(scores >= scores.max() - 1e-12)
    return np.asarray(counts ** EXPONENTS[best[len(best) // 2]])
