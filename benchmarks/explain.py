"""Whether explanations find planted features, and how they compare with SHAP's permutation explainer."""

import argparse
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_selection import f_classif
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import train_test_split

from benchmarks.support import PAPER_SETS, load_dataset, select_size
from tmlc_dist import TMLCClassifier
from tmlc_dist.errors import UnfamiliarDataWarning

Feature = tuple[str, str]  # its view and its name
Problem = tuple[dict[str, np.ndarray], np.ndarray, set[Feature]]
SEEDS = range(select_size(5, 1))
PLANTED = [((200, 200, 200), 1.0), ((1000, 300, 100), 1.0), ((120, 50, 20), 1.5), ((60, 20), 1.5), ((100, 40, 10), 1.5)]
TRAINING_ROWS, EXPLAINED_ROWS, BACKGROUND_ROWS = 2000, select_size(100, 5), select_size(5, 1)


def make_planted_problem(class_sizes: Sequence[int], shift: float, seed: int) -> Problem:
    """2,000 Gaussian features in two views. Ten of them each shift one class by `shift` standard deviations."""
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(class_sizes)), class_sizes)
    x, columns = rng.standard_normal((len(labels), 2000), np.float32), rng.choice(2000, 10, replace=False)
    x[:, columns] += shift * rng.choice([-1, 1], 10) * (labels[:, None] == np.arange(10) % len(class_sizes))
    return {"a": x[:, :1000], "b": x[:, 1000:]}, labels, {("ab"[j // 1000], str(j % 1000)) for j in columns}


def make_interaction_problem(row_count: int, width: int, seed: int) -> Problem:
    """The class is whether a feature of one view and a feature of another have the same sign."""
    rng = np.random.default_rng(seed)
    (a, b), (i, j) = rng.standard_normal((2, row_count, width), np.float32), rng.integers(width, size=2)
    return {"a": a, "b": b}, (a[:, i] * b[:, j] > 0).astype(int), {("a", str(i)), ("b", str(j))}


def rank_features(importance: pd.DataFrame) -> list[Feature]:
    return list(importance.groupby(["view", "feature"]).importance.sum().sort_values(ascending=False).index)


def _list_features(views: dict[str, np.ndarray]) -> list[Feature]:
    return [(name, str(j)) for name, x in views.items() for j in range(x.shape[1])]


def benchmark_synthetic() -> None:
    for class_sizes, shift in select_size(PLANTED, PLANTED[-1:]):
        explanation_hits, f_test_hits = [], []
        for views, labels, planted_features in (make_planted_problem(class_sizes, shift, seed) for seed in SEEDS):
            explanation_hits.append(
                len(
                    planted_features
                    & set(rank_features(TMLCClassifier().fit(views, labels).feature_importance(views))[:15])
                )
            )
            f_test_order, names = (
                np.argsort(-f_classif(np.hstack(list(views.values())), labels)[0]),
                _list_features(views),
            )
            f_test_hits.append(sum(names[j] in planted_features for j in f_test_order[:15]))
        print(
            f"Classes of {class_sizes}, shift {shift}: planted in the top 15: {explanation_hits}; "
            f"by an F test {f_test_hits}",
            flush=True,
        )
    ranks = []
    for views, labels, planted_features in (
        make_interaction_problem(select_size(2000, 100), 20, seed) for seed in SEEDS
    ):
        order = rank_features(TMLCClassifier().fit(views, labels).feature_importance(views))
        ranks.append(sorted(order.index(feature) + 1 for feature in planted_features))
    print(f"The ranks of an interaction's two features among 40: {ranks}", flush=True)


def _time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def compare_with_shap(source: str, seed: int) -> list[float]:
    """Return the balanced accuracy with all features and without each ranking's top 5%, and both CPU times."""
    import shap

    views, labels = load_dataset(source)
    x, widths = np.hstack(views).astype(np.float32), [view.shape[1] for view in views]
    size = min(TRAINING_ROWS, len(x) // 2)
    train, test, y_train, y_test = train_test_split(x, labels, train_size=size, stratify=labels, random_state=seed)
    model, rows = TMLCClassifier(view_sizes=widths, random_state=seed).fit(train, y_train), train[:EXPLAINED_ROWS]
    # One permutation in both directions is the minimum that the explainer accepts.
    explainer = shap.PermutationExplainer(model.predict_proba, train[-BACKGROUND_ROWS:], seed=seed)
    options = {"max_evals": 2 * x.shape[1] + 1, "batch_size": 10**6, "silent": True}
    explainer(rows[:1], **options), model.feature_importance(rows[:1])  # warm-up, for compilation and imports
    shap_result, shap_seconds = _time_call(lambda: np.abs(explainer(rows, **options).values).mean((0, 2)))
    tmlc_result, tmlc_seconds = _time_call(lambda: rank_features(model.feature_importance(rows)))
    column = {name: j for j, name in enumerate(_list_features(dict(zip(model.view_names_, views, strict=True))))}

    def score_without(columns: Any) -> float:
        ablated, top = test.copy(), columns[: max(1, round(0.05 * x.shape[1]))]
        ablated[:, top] = train[:, top].mean(0)
        return float(balanced_accuracy_score(y_test, model.predict(ablated)))

    orders = [], [column[name] for name in tmlc_result], np.argsort(-shap_result)  # type: ignore[var-annotated]
    return [*map(score_without, orders), tmlc_seconds, shap_seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", help="compare with SHAP on these sets, and do nothing else")
    parser.add_argument("--seeds", type=int, default=select_size(3, 1), help="the number of seeds in the comparison")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UnfamiliarDataWarning)  # ablated rows are expected to be unfamiliar
    if not arguments.data:
        benchmark_synthetic()
    try:
        import shap  # noqa: F401
    except ImportError:
        return print("The comparison needs SHAP: pip install shap")
    for source in arguments.data or PAPER_SETS:
        results = np.array([compare_with_shap(source, seed) for seed in range(arguments.seeds)])
        full_accuracy, tmlc_result, shap_result, tmlc_seconds, shap_seconds = results.mean(0)
        print(
            f"{source}: balanced accuracy {full_accuracy:.1%}; without our top 5% {tmlc_result:.1%}, "
            f"without SHAP's {shap_result:.1%} "
            f"(difference by seed {(100 * (results[:, 1] - results[:, 2])).round(1)}). "
            f"{tmlc_seconds:.3f} s against {shap_seconds:.1f} s ({shap_seconds / tmlc_seconds:.0f}x)",
            flush=True,
        )


if __name__ == "__main__":
    main()
