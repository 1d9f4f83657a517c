"""With a time column, models are scored on later rows than they were trained on."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.workflows.test_evaluation import disable_report, run_command, run_evaluate, run_train  # noqa: F401
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.config import resolve_config
from tmlc_dist.data import ReadOptions, open_source
from tmlc_dist.data.shards import Shard
from tmlc_dist.errors import DataError
from tmlc_dist.members.recipes import make_recipe
from tmlc_dist.members.view_networks.member import REFIT
from tmlc_dist.support.process_group import SINGLE_PROCESS
from tmlc_dist.training.split_masks import assign_rows
from tmlc_dist.workflows import worker
from tmlc_dist.workflows.job import make_job
from tmlc_dist.workflows.tuning.trial import make_validation_task


def make_events(row_count=100, first_day=0, seed=0):
    """Two events a day, in random order. The class is the sign of `x`."""
    rng = np.random.default_rng(seed)
    days = first_day + rng.permutation(row_count) // 2
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("xyz"))
    frame.insert(0, "id", 2 * first_day + np.arange(row_count))
    return frame.assign(
        date=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"), label=np.where(frame.x > 0, "a", "b")
    )


def write_csv(directory, frame, name="events"):
    frame.to_csv(path := directory / f"{name}.csv", index=False)
    return path


def create_job(directory, frame, fold_count=None, **options):
    source = open_source(write_csv(directory, frame), ReadOptions(**options))
    return make_job(str(directory / "run"), resolve_config({}), source, fold_count=fold_count)


def test_the_holdout_is_the_latest_rows_and_the_saved_model_has_all(tmp_path, capsys):
    events = make_events()
    is_latest = events.date >= "2024-02-10"
    events.loc[is_latest, "label"] = events.label.map({"a": "b", "b": "a"})
    events.loc[events.date.idxmax(), "label"] = "new"
    metrics = run_train(write_csv(tmp_path, events), run := tmp_path / "run")
    assert "latest by 'date'" in capsys.readouterr().out
    assert pd.read_parquet(run / "holdout.parquet").id.tolist() == events.id[is_latest].tolist()
    assert metrics["balanced_accuracy"] < 0.3 and metrics["unknown_label_rows"] == 1 and metrics["folds"] is None
    assert sum(metrics["training"]["rows"]) == 100 and metrics["training"]["classes"] == ["a", "b", "new"]
    assert json.loads((run / "baseline.json").read_text())["balanced_accuracy"] < 0.3
    assert "stability" not in pd.read_csv(run / "importance.csv")
    assert run_command("evaluate", run, "--data", tmp_path / "events.csv") == 1
    assert open_source(run / "data.yaml").roles["time"] == "'date'"


def test_folds_tuning_and_calibration_use_later_rows(tmp_path):
    dates = (events := make_events(120)).date
    splits = create_job(tmp_path, events, 3).compute_split_masks()
    assert [(train.sum(), test.sum()) for train, test in splits] == [(30, 30), (60, 30), (90, 30)]
    job = create_job(tmp_path, events)
    trial = make_validation_task(job.task, 0.25, 0)
    for earlier, later in (*splits, (trial.train, trial.test), (trial.train | trial.test, job.task.test)):
        assert dates[earlier].max() < dates[later].min()
    validation = assign_rows(job.task, Shard.from_source(job.source), make_recipe(job.config), SINGLE_PROCESS)[
        0
    ].validation
    for label in "ab":
        assert dates[(events.label == label) & ~validation].max() <= dates[(events.label == label) & validation].min()


def test_time_folds_score_every_period_but_the_first(tmp_path):
    metrics = run_train(write_csv(tmp_path, make_events(90)), tmp_path / "run", "--folds", 2)
    assert (metrics["rows"], metrics["folds"]) == (60, 2) and metrics["balanced_accuracy"] > 0.7
    assert pd.read_parquet(tmp_path / "run/holdout.parquet").fold.value_counts().to_dict() == {1: 30, 2: 30}


def test_a_sweep_scores_the_latest_rows_and_refits_on_all(tmp_path):
    flags = "--neighbors", 3, "--trials", 1, "--out", tmp_path / "sweep"
    assert run_command("tune", "--data", write_csv(tmp_path, make_events()), *flags) == 0
    metrics = json.loads((tmp_path / "sweep/metrics.json").read_text())
    assert (metrics["time"], metrics["rows"], sum(metrics["training"]["rows"])) == ("'date'", 20, 100)


def test_resuming_during_the_refit_keeps_the_holdout_model(tmp_path, monkeypatch):
    def launch_or_interrupt(job):
        roles.append(job.role)
        if roles == ["fold", "run"]:
            raise KeyboardInterrupt
        launch(job)

    roles, launch, data = [], worker.launch_locally, write_csv(tmp_path, make_events())
    monkeypatch.setattr(worker, "launch_locally", launch_or_interrupt)
    assert run_command("train", "--data", data, "--out", tmp_path / "run") == 130
    assert run_train(data, tmp_path / "run", "--resume")["rows"] == 20 and roles == ["fold", "run", "run"]


def test_the_view_networks_are_refitted_on_the_latest_rows_of_a_data_frame():
    events = make_events(600).drop(columns="id")
    model = TMLCClassifier(config={"landmarks": 100, "members": [], "joint": "never"})
    model.fit(events.drop(columns="label"), events.label)
    assert REFIT.number in {point.phase for point in model.history_}
    assert model.score(events.drop(columns="label"), events.label) > 0.9


@pytest.mark.parametrize(
    ("make_columns", "options", "expected"),
    [
        (lambda dates: {"date_of_birth": dates}, {}, None),
        (lambda dates: {"d": dates.min() - 400 * (dates - dates.min())}, {}, None),  # decades, as birth dates span
        (lambda dates: {"dob": dates, "visit": dates.dt.strftime("%d.%m.%Y")}, {}, "visit"),
        (lambda dates: {"timestamp": dates.dt.as_unit("s").astype(int)}, {}, "timestamp"),
        (lambda dates: {"time": dates.dt.day_of_year}, {}, None),  # may be a duration
        (lambda dates: {"day": dates.dt.day_of_year}, {"time": "day"}, "day"),
        (lambda dates: {"week": dates.dt.strftime("%G-W%V")}, {"time": "week"}, "week"),
        (lambda dates: {"date": dates}, {"time": "none"}, None),
        (lambda dates: {"date": dates}, {"ignore": "date"}, None),
    ],
)
def test_the_time_column(tmp_path, make_columns, options, expected):
    dates = (events := make_events()).pop("date")
    job = create_job(tmp_path, events.assign(**make_columns(dates)), **options)
    assert job.holdout_time_column == (expected and repr(expected))
    assert (dates[~job.task.test].max() < dates[job.task.test].min()) == bool(expected)


def test_a_wrong_time_column_is_an_error(tmp_path):
    with pytest.raises(DataError, match="no column 'when' for --time"):
        create_job(tmp_path, make_events(), time="when")
    with pytest.raises(DataError, match=r"'label' holds '[ab]', which is not a date or a number"):
        create_job(tmp_path, make_events(), time="label")


def test_classes_from_separate_periods_are_split_at_random(tmp_path):
    events = make_events()
    job = create_job(tmp_path, events.assign(label=events.date > events.date.median()))
    assert job.task.times is None and "not ordered by 'date'" in " ".join(job.source.notes)


def test_converted_data_keeps_its_times(tmp_path):
    job = create_job(tmp_path, make_events())
    assert main(["convert", str(tmp_path / "events.csv"), "--out", str(tmp_path / "converted.parquet")]) == 0
    converted = make_job("", job.config, open_source(tmp_path / "converted.parquet"))
    assert np.array_equal(converted.task.test, job.task.test) and converted.task.is_refitted


def test_known_entities_are_tested_unless_they_determine_the_class(tmp_path):
    events = make_events(200).assign(customer_id=np.random.default_rng(1).integers(60, size=200))
    is_latest = (events.date >= "2024-03-21").to_numpy()
    assert np.array_equal(create_job(tmp_path, events).task.test, is_latest)
    constant = events.assign(label=events.customer_id % 2)
    for job in (create_job(tmp_path, constant), create_job(tmp_path, events, group="customer_id")):
        assert job.task.is_refitted and not set(events.customer_id[job.task.test]) & set(
            events.customer_id[~job.task.test]
        )


def test_every_later_row_of_a_known_group_is_scored(tmp_path, capsys):
    def make_payments(first_day):
        events = make_events(60, first_day, seed=first_day).assign(merchant_id=np.arange(60) % 20)
        return events.assign(label=events.merchant_id % 2)

    past, future = make_payments(0), make_payments(29)
    past_path, future_path = write_csv(tmp_path, past, "past"), write_csv(tmp_path, future, "future")
    assert run_train(past_path, tmp_path / "run", "--test-data", future_path)["rows"] == 60
    assert run_evaluate(capsys, tmp_path / "run", future_path)["rows"] == 60
    both = pd.concat([past.assign(split="train"), future.assign(split="test")]).assign(id=range(120))
    assert create_job(tmp_path, both).task.test.sum() == 60
    with pytest.raises(DataError, match="shares a group"):  # a split within one period leaks the groups
        create_job(tmp_path, both.assign(date=past.date.tolist() * 2))


def test_a_predefined_split_keeps_recurring_rows_with_new_ids(tmp_path):
    rng = np.random.default_rng(0)
    merchants = rng.zipf(1.3, 600) % 500
    events = pd.DataFrame(
        {"id": range(600), "merchant": [f"shop{code}" for code in merchants], "amount": merchants % 7}
    )
    events = events.assign(label=merchants % 3, split=["train"] * 450 + ["test"] * 150)
    job = create_job(tmp_path, events, group="none", text="merchant")
    assert not job.training_rows.coarse and job.task.test.sum() == 150
