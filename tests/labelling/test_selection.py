"""`select_samples` and `tmlc select`."""

import numpy as np
import pandas as pd
import pytest

from tests.support import make_views, write_table
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.data import source
from tmlc_dist.errors import ConfigError

COUNTS = [120, 60, 12]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("selection")
    data = write_table(directory / "rows.parquet", *make_views(COUNTS, spread=0.7))
    assert main(f"train --data {data} --out {directory}/run --holdout 0 --local".split()) == 0
    return directory / "run"


@pytest.fixture(scope="module")
def estimator(run_directory):
    return TMLCClassifier.load(run_directory)


def test_selected_rows_are_uncertain_or_rare_for_any_batch_size(estimator, monkeypatch):
    views, labels = make_views([1200, 600, 60], seed=1, spread=0.7)
    selected = estimator.select_samples(views, 30)
    confidence = estimator.predict_proba(views).max(1)
    assert len(set(selected)) == 30 and confidence[selected].mean() < np.quantile(confidence, 0.2)
    assert (labels[selected] == 2).mean() > 2 * (labels == 2).mean()
    monkeypatch.setattr(source, "BATCH_BYTES", 5000)
    assert estimator.select_samples(views, 30).tolist() == selected.tolist()


def test_copies_and_near_copies_of_the_most_useful_row_do_not_fill_the_selection(estimator):
    views, _ = make_views([300, 150, 30], seed=1, spread=0.7)
    rows = np.r_[np.arange(480), np.full(560, estimator.select_samples(views, 20)[0])]
    views = {name: view[rows] for name, view in views.items()}
    views["a"][-60:] += 1e-3 * np.random.default_rng(0).normal(size=(60, 8))
    assert len(set(rows[estimator.select_samples(views, 10)])) >= 9


@pytest.mark.parametrize(("count", "expected_count"), [(1, 1), (300, 300), (599, 599), (1000, 599)])
def test_the_count_is_met_unless_rows_have_no_view(estimator, count, expected_count):
    views, _ = make_views([200, 200, 200], seed=1, spread=0.7)
    views["a"][0] = views["b"][0] = np.nan
    selected = estimator.select_samples(views, count)
    assert len(set(selected)) == len(selected) == expected_count and 0 not in selected


@pytest.mark.parametrize("count", [0, -1, 2.5, None])
def test_an_invalid_count_is_an_error(estimator, count):
    with pytest.raises(ConfigError, match="count must be a positive integer"):
        estimator.select_samples(make_views(COUNTS)[0], count)


def test_the_command_gives_reasons_and_skips_labelled_and_training_rows(run_directory, tmp_path):
    training, (new, _) = make_views(COUNTS, spread=0.7)[0], make_views([200, 100, 40], seed=1, spread=0.7)
    views = {name: np.concatenate([training[name], new[name], new[name][:40] * 3 + 4]) for name in new}
    labels, ids = [None] * 192 + [0] * 100 + [None] * 280, [f"s{index}" for index in range(572)]
    data = write_table(tmp_path / "pool.parquet", views, labels, id=ids)
    assert main(f"select {run_directory} --data {data} --count 40 --out {tmp_path}/rows.csv --local".split()) == 0
    rows = pd.read_csv(tmp_path / "rows.csv")
    assert list(rows) == ["id", "prediction", "confidence", "utility", "reason", "row"] and len(rows) == 40
    assert rows["row"].min() >= 292 and rows["id"].tolist() == [ids[row] for row in rows["row"]]
    assert rows["utility"].is_monotonic_decreasing
    assert set(rows["reason"][rows["row"] >= 532]) == {"unfamiliar"}
    assert set(rows["prediction"][rows["reason"] == "likely_rare"]) == {2} and "near_boundary" in set(rows["reason"])
