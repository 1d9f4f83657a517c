"""Fitting and evaluation of one method on one split. All methods get the same rows for the same seed."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from tmlc_dist import baselines
from tmlc_dist.config import RESOURCE_SETTINGS, resolve_config
from tmlc_dist.data import MemorySource, Schema, Source, read_all_rows
from tmlc_dist.data.matrices import Matrix, convert_matrix, stack_rows
from tmlc_dist.data.splitting.grouping import compute_signatures, find_groups
from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, make_task
from tmlc_dist.data.validation import check_memory_available
from tmlc_dist.errors import UnfamiliarDataWarning
from tmlc_dist.estimator import TMLCClassifier, ViewsClassifierMixin
from tmlc_dist.metrics import classification
from tmlc_dist.report.comparison import pack_integers, split_paper_class_groups
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.workflows.trial_results import TrialResult

# The TMLC variants in the tables. The two ablations have the paper's names.
VARIANTS: dict[str, dict[str, Any]] = {
    "tmlc-v1": {"recipe": "paper", "oversampling": "none"},
    "tmlc-v2": {"recipe": "paper", "oversampling": "random"},
    "tmlc-paper": {"recipe": "paper"},
    "tmlc": {"recipe": "default"},
}
DISPLAY_NAMES = baselines.DISPLAY_NAMES | {name: name.replace("tmlc", "TMLC") for name in VARIANTS}
NOISE_SIGMAS, DENSITY_BINS, MAX_TSNE_ROWS = (0.1, 1, 10), 50, 1000
type Views = dict[str, Matrix]


@dataclass(frozen=True)
class FitSpec:
    dataset: str
    method: str
    seed: int
    long_tail: float
    neighbors: int | None = None  # None selects the method's default

    @property
    def name(self) -> str:
        neighbors = f",neighbors={self.neighbors}" if self.neighbors else ""
        return f"{self.dataset},{self.method},long_tail={self.long_tail:g}{neighbors},seed={self.seed}"


def make_method(fit: FitSpec, settings: dict[str, Any]) -> Any:
    """`settings` apply to TMLC's variants only."""
    if fit.method not in VARIANTS:
        return baselines.make(fit.method, fit.seed)
    return TMLCClassifier(**VARIANTS[fit.method], n_neighbors=fit.neighbors, config=settings, random_state=fit.seed)


@dataclass
class FitEvaluator:
    """A picklable callable that runs and evaluates a fit by name."""

    sources: dict[str, Source]
    fits: dict[str, FitSpec]
    tsne_fits: set[str]  # the fits whose evidence Figure 5 draws
    settings: dict[str, Any]
    holdout: float
    cache: dict[str, tuple[Source, np.ndarray]] = field(default_factory=dict)

    def __call__(self, name: str) -> TrialResult:
        with warnings.catch_warnings(
            action="ignore", category=UnfamiliarDataWarning
        ):  # rows are corrupted deliberately
            return self._evaluate_fit(name)

    def _evaluate_fit(self, name: str) -> TrialResult:
        fit = self.fits[name]
        source = self.sources[fit.dataset]
        if fit.dataset not in self.cache:  # cache one data set at a time
            memory_source: Source = MemorySource(source.name, source.schema, read_all_rows(source))
            self.cache = {fit.dataset: (memory_source, find_groups(source, compute_signatures(memory_source)))}
        memory_source, groups = self.cache[fit.dataset]
        task = make_task(
            source, resolve_config({"seed": fit.seed, "holdout": self.holdout, "long_tail": fit.long_tail}), groups
        )
        test_mask = task.test & (task.codes != UNKNOWN_CLASS)
        memory_source = memory_source.fit_encoders(
            task.train
        )  # a category that only test rows have must not become a feature
        views = {
            view.name: matrix for view, matrix in zip(memory_source.schema, read_all_rows(memory_source), strict=True)
        }
        model = make_method(fit, self.settings)
        to_input = partial(_to_estimator_input, model, memory_source.schema)
        train, test = ({view: matrix[rows] for view, matrix in views.items()} for rows in (task.train, test_mask))
        true_codes, counts = task.codes[test_mask], np.bincount(task.codes[task.train])
        accepts_groups = source.get_groups() is not None and has_fit_parameter(model, "groups")

        start = time.process_time()  # CPU time, which excludes concurrent trials
        model.fit(
            to_input(train), task.codes[task.train], **({"groups": task.groups[task.train]} if accepts_groups else {})
        )
        result: TrialResult = {"fit_seconds": time.process_time() - start}
        predicted = np.asarray(model.predict(to_input(test)))
        result |= score_predictions(true_codes, predicted, model.predict_proba(to_input(test)), counts)
        result |= {
            "training_rows": counts.tolist(),
            "test_rows": np.bincount(true_codes, minlength=len(counts)).tolist(),
        }
        outcomes = {"truth": true_codes, "groups": task.groups[test_mask], "correct": predicted == true_codes}

        # Sparse views get no noise, which would make them dense.
        ranges = {view.name: _compute_feature_ranges(train[view.name]) for view in source.schema if not view.sparse}
        if not fit.long_tail:
            first_rows = [int(np.argmax(task.codes == k)) for k in range(len(counts))]
            donors = {view: matrix[first_rows] for view, matrix in views.items()}
            corrupted = make_conflictive_views(test, true_codes, donors, ranges, create_rng(fit.seed, "conflict"))
            outcomes["conflictive_correct"] = model.predict(to_input(corrupted)) == true_codes
            result["conflictive_accuracy"] = classification.compute_mean(outcomes["conflictive_correct"])
        result["tested"] = {
            column: pack_integers(values) for column, values in outcomes.items()
        }  # for the paired tests
        if fit.method in VARIANTS:
            result["changed"] = [
                f"{key} {value}" for key, value in self.settings.items() if key not in RESOURCE_SETTINGS
            ]
            result["neighbors"] = model.model_.config.neighbors
            result["noise"] = _measure_uncertainty_under_noise(
                lambda views: model.predict_opinion(to_input(views)).uncertainty,
                test,
                ranges,
                create_rng(fit.seed, "noise"),
            )
        if name in self.tsne_fits:
            result["map"] = _embed_evidence(
                model.predict_opinion(to_input(test)).evidence, true_codes, create_rng(fit.seed, "map")
            )
        return result


def _to_estimator_input(model: Any, schema: Schema, views: Views) -> Source | Views:
    """Package estimators get a `Source` with the schema. Other methods get dense views unless tagged as sparse."""
    if isinstance(model, ViewsClassifierMixin):
        return MemorySource("X", schema, list(views.values()))
    if hasattr(model, "__sklearn_tags__") and get_tags(model).input_tags.sparse:
        return views
    size = sum(4 * matrix.shape[0] * matrix.shape[1] for matrix in views.values() if sparse.issparse(matrix))
    check_memory_available(2 * size, f"For {type(model).__name__}, which takes no sparse input, the data")
    return {name: convert_matrix(matrix, sparse=False) for name, matrix in views.items()}


def _compute_feature_ranges(view: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.fmax.reduce(view) - np.fmin.reduce(view))


def score_predictions(
    true_codes: np.ndarray, predicted: np.ndarray, probability: np.ndarray, counts: np.ndarray
) -> TrialResult:
    return classification.compute_basic_metrics(
        true_codes, predicted, probability.max(1), split_paper_class_groups(counts)
    )


def make_conflictive_views(
    views: Views, labels: np.ndarray, donors: Views, ranges: Views, rng: np.random.Generator
) -> Views:
    """ECML's conflictive test set. `donors` has one row of each class, and `ranges` each feature's training range.

    10% of the rows get noise on 0 to V − 1 views. Then 40% of the rows get one view from the next class.
    """
    corrupted, names, row_count = {name: matrix.copy() for name, matrix in views.items()}, list(views), len(labels)
    for row in rng.choice(row_count, int(0.1 * row_count), replace=False):
        for name in (names[view_index] for view_index in rng.permutation(len(names))[: rng.integers(len(names))]):
            if name in ranges:
                corrupted[name][row] += 0.5 * ranges[name] * rng.normal(size=len(ranges[name]))
    source_rows = {name: np.arange(row_count) for name in names}  # indices into the view stacked with its donors
    for row in rng.choice(row_count, int(0.4 * row_count), replace=False):
        name = names[rng.integers(len(names))]
        source_rows[name][row] = row_count + (labels[row] + 1) % donors[name].shape[0]
    return {name: stack_rows([matrix, donors[name]])[source_rows[name]] for name, matrix in corrupted.items()}


def _measure_uncertainty_under_noise(
    predict_uncertainty: Callable[[Views], np.ndarray], views: Views, ranges: Views, rng: np.random.Generator
) -> list[TrialResult]:
    """The uncertainty of the test rows, clean and with noise of σ training ranges on every dense feature."""

    def sample_noise(name: str) -> np.ndarray:
        return ranges[name] * rng.standard_normal(views[name].shape, np.float32)

    uncertainties = [
        predict_uncertainty(views | {name: views[name] + sigma * sample_noise(name) for name in ranges})
        for sigma in (0, *NOISE_SIGMAS)
    ]
    return [
        {
            "sigma": sigma,
            "histogram": np.histogram(values.clip(0, 1), DENSITY_BINS, (0, 1))[0].tolist(),
            "auroc": classification.compute_auroc(uncertainties[0], values),
        }
        for sigma, values in zip((0, *NOISE_SIGMAS), uncertainties, strict=True)
    ]


def _embed_evidence(evidence: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> TrialResult:
    from sklearn.manifold import TSNE

    rows = np.sort(rng.permutation(len(labels))[:MAX_TSNE_ROWS])
    points = TSNE(perplexity=min(30, len(rows) / 4), random_state=0).fit_transform(evidence[rows])
    return {"points": points.astype(float).round(2).tolist(), "classes": labels[rows].tolist()}
