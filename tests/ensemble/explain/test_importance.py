"""Which features matter to each class."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from benchmarks.explain import make_interaction_problem, make_planted_problem, rank_features
from tests.support import make_views
from tmlc_dist import TMLCClassifier
from tmlc_dist.data import source
from tmlc_dist.ensemble.explain import importance


@pytest.mark.parametrize("seed", range(2))
def test_planted_features_are_found_with_few_rows_and_unequal_classes(seed):
    views, labels, truth = make_planted_problem((120, 50, 20), 1.5, seed)
    top = rank_features(TMLCClassifier().fit(views, labels).feature_importance(views))[:15]
    assert len(truth & set(top)) >= 9


def test_both_features_of_an_interaction_across_views_are_found():
    views, labels, truth = make_interaction_problem(1200, 6, 0)
    assert set(rank_features(TMLCClassifier().fit(views, labels).feature_importance(views))[:2]) == truth


def test_each_class_has_its_own_features():
    labels = np.repeat([0, 1, 2, 3], [90, 40, 20, 10])
    x = np.random.default_rng(0).normal(size=(len(labels), 12)) + 4 * (np.arange(12) == labels[:, None])
    table = TMLCClassifier().fit(x, labels).feature_importance(x)
    assert list(table.columns) == ["view", "feature", "class", "importance", "direction"] and len(table) == 48
    assert table.groupby("class").feature.first().to_dict() == {k: str(k) for k in range(4)}


def test_direction_tells_high_values_from_low_ones():
    rng, labels = np.random.default_rng(0), np.repeat(["other", "subtype"], [90, 40])
    is_subtype = labels == "subtype"
    numbers = rng.normal(size=(len(labels), 2)) + np.outer(is_subtype, [3, -3])
    frame = pd.DataFrame(numbers, columns=["up", "down"]).assign(site=np.where(is_subtype, "north", "south"))
    table = TMLCClassifier().fit(frame, labels).feature_importance(frame)
    assert table.pivot(index="class", columns="feature", values="direction").to_dict("index") == {
        "other": {"up": -1, "down": 1, "site": 0},
        "subtype": {"up": 1, "down": -1, "site": 0},
    }


def test_importance_is_the_mean_support_in_batches_of_any_size(monkeypatch):
    views, labels = make_views([40, 20, 10])
    model = TMLCClassifier().fit(views, labels)
    found = model.explain(views)
    monkeypatch.setattr(source, "BATCH_BYTES", 500)
    monkeypatch.setattr(importance, "_MERGE_ROW_COUNT", 1)
    for line in model.feature_importance(views).to_dict("records"):
        own = found.contributions[line["view"]][found.prediction == line["class"], int(line["feature"])]
        assert line["importance"] == pytest.approx(own.clip(min=0).mean(), abs=1e-4)


def test_stability_counts_the_folds_that_have_the_class():
    def make_table(**orders):
        lines = [(f, label, 4.0 - i) for label, order in orders.items() for i, f in enumerate(order)]
        return pa.Table.from_pylist([{"view": "v", "feature": f, "class": c, "importance": x} for f, c, x in lines])

    folds = [make_table(x="abcd", y="dcba"), make_table(x="bacd"), make_table(x="acbd")]
    stability = importance.add_stability(make_table(x="abcd", y="dabc", z="a"), folds)["stability"].to_pylist()
    assert stability == [2 / 3, 1 / 3, 0, 0, 1, 0, 0, 0, None]
