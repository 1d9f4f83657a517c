"""New events with recurring features are evaluated, and true training rows are excluded."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.data.opening import open_source
from tmlc_dist.data.spec import ReadOptions
from tmlc_dist.data.splitting.fingerprints import hash_source
from tmlc_dist.workflows.job import make_job
from tmlc_dist.workflows.training_rows import TrainingRowIndex


def make_events(first_id, row_count, start_date):
    rng = np.random.default_rng(first_id)
    shops = rng.zipf(1.3, row_count) % 2000
    return pd.DataFrame(
        {
            "id": first_id + np.arange(row_count),
            "date": pd.Timestamp(start_date) + pd.to_timedelta(rng.integers(28, size=row_count), "D"),
            "text": [f"shop number {shop} limited" for shop in shops],
            "label": shops % 3,
        }
    )


PAST, FUTURE = make_events(1000, 600, "2024-01-01"), make_events(1600, 300, "2024-02-01")


def open_frame(frame, path, schema=None, **csv_options):
    frame.to_csv(path, index=False, **csv_options) if path.suffix == ".csv" else frame.to_parquet(path, index=False)
    return open_source(path, ReadOptions(), schema)


def index_training_rows(frame, directory):
    job = make_job(str(directory), resolve_config({"holdout": 0}), open_frame(frame, directory / "train.parquet"))
    job.training_rows.write(str(directory))
    return TrainingRowIndex.read(str(directory)), job.source.schema


def find_copies(index, source):
    return index.find_overlap(source, hash_source(source)).copies


@pytest.mark.parametrize("omitted", [[], ["id"], ["date"], ["id", "date"]])
def test_new_events_are_evaluated_and_training_rows_are_not(tmp_path, omitted):
    past, future = PAST.drop(columns=omitted), FUTURE.drop(columns=omitted)
    index, schema = index_training_rows(past, tmp_path)
    assert future.text.isin(past.text).mean() > 0.5
    assert not find_copies(index, open_frame(future, tmp_path / "new.csv", schema)).any()
    renumbered = past.sample(frac=1, random_state=0).assign(**({} if "id" in omitted else {"id": range(5000, 5600)}))
    assert find_copies(index, open_frame(renumbered, tmp_path / "old.csv", schema, date_format="%d.%m.%Y")).all()


@pytest.mark.parametrize("has_times", [True, False])  # runs of version 0.2 have none
def test_training_rows_among_new_events_are_excluded(tmp_path, has_times):
    index, schema = index_training_rows(PAST, tmp_path)
    source = open_frame(pd.concat([PAST[:200], FUTURE]), tmp_path / "mixed.csv", schema)
    copies = find_copies(index if has_times else replace(index, times=None), source)
    assert copies.tolist() == [True] * 200 + [False] * 300


def test_test_data_and_the_holdout_keep_recurring_events(tmp_path):
    past, future = open_frame(PAST, tmp_path / "past.csv"), open_frame(FUTURE, tmp_path / "future.csv")
    assert make_job(str(tmp_path), resolve_config({}), past, future).evaluation_set.rows.all()
    task = make_job(str(tmp_path), resolve_config({}), past).task
    assert PAST.text[task.test].isin(PAST.text[task.train]).mean() > 0.5


def test_copies_of_continuous_rows_are_excluded_despite_new_ids(tmp_path):
    rng = np.random.default_rng(0)
    samples = pd.DataFrame(rng.normal(size=(100, 6)), columns=list("abcdef")).assign(label=np.arange(100) % 2)
    index, schema = index_training_rows(pd.concat([samples] * 3).assign(id=range(1000, 1300)), tmp_path)
    assert find_copies(index, open_frame(samples.assign(id=range(2000, 2100)), tmp_path / "new.parquet", schema)).all()


def test_rounded_training_rows_are_excluded_from_test_data(tmp_path):
    features, labels = np.random.default_rng(0).normal(size=(300, 10)), np.arange(300) % 2
    training, test = from_arrays([features[:200]], labels[:200]), from_arrays([features[140:].round(2)], labels[140:])
    job = make_job(str(tmp_path), resolve_config({}), training, test)
    assert job.evaluation_set.rows.tolist() == [False] * 60 + [True] * 100 and job.excluded_counts["copies"] == 60
