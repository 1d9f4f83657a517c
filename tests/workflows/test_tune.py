import json
import re
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import assert_same_model, make_views, run_tmlc, write_table
from tmlc_dist.cli import main
from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.data.splitting.splits import make_task
from tmlc_dist.members.registry import MEMBERS
from tmlc_dist.workflows import train
from tmlc_dist.workflows.tune import Sweep
from tmlc_dist.workflows.tuning import validation_curve
from tmlc_dist.workflows.tuning.trial import TrialCheckpoints, TrialRunner, make_validation_task
from tmlc_dist.workflows.tuning.validation_curve import ValidationCurve

QUICK_FLAGS = ["--recipe", "paper", "--epochs", "6,3", "--trials", "2", "--neighbors", "1,4"]


@pytest.fixture
def rows():
    return make_views([80, 40, 20, 1], spread=0.6)


@pytest.fixture
def data(tmp_path, rows):
    return write_table(tmp_path / "rows.parquet", *rows)


def run_tune(data, output_directory, *flags):
    return main(["tune", "--local", "--data", str(data), "--out", str(output_directory), *map(str, flags)])


def read_trial_results(directory):
    return {file.stem: json.loads(file.read_text()) for file in (directory / "trials").glob("*.json")}


def test_best_mean_candidate_is_refitted_like_a_training_run(tmp_path):
    data = write_table(tmp_path / "rows.parquet", *make_views([200, 120, 80, 1]))
    sweep, run = tmp_path / "sweep", tmp_path / "run"
    (tmp_path / "poor.yaml").write_text("recipe: paper\nlearning_rates: [1e-6, 1e-6]")
    flags = "--config", tmp_path / "poor.yaml", "--search", "learning_rates=[1e-5,1e-5],[0.05,0.05]"
    assert run_tune(data, sweep, *QUICK_FLAGS, *flags) == 0
    table = pd.read_csv(sweep / "results.csv")
    assert len(table) == 10 and list(table.columns[:4]) == ["neighbors", "learning_rates", "seed", "balanced_accuracy"]
    neighbors, rates = table.groupby(["neighbors", "learning_rates"]).balanced_accuracy.mean().idxmax()
    (tmp_path / "best.yaml").write_text(
        f"recipe: paper\nneighbors: {neighbors}\nlearning_rates: {rates}\nepochs: [6, 3]"
    )
    main(["train", "--local", "--data", str(data), "--out", str(run), "--config", str(tmp_path / "best.yaml")])
    assert_same_model(sweep, run, tolerance=0)
    assert main(["predict", str(sweep), "--local", "--data", str(data), "--out", str(tmp_path / "p.csv")]) == 0

    report = (sweep / "report.html").read_text()
    assert f"The winner is neighbors={neighbors}" in report and "too small to give a validation row" in report
    assert "refresh" not in report and not (sweep / "working").exists()
    assert (sweep / "importance.csv").read_text() == (run / "importance.csv").read_text()
    events = EventAccumulator(str(next((sweep / "tensorboard").glob("neighbors=4*")))).Reload()
    assert [point.step for point in events.Scalars("view_networks/phase_1/loss")] == list(range(1, 7))
    assert [point.step for point in events.Scalars("view_networks/phase_2/loss")] == [1, 2, 3]
    assert len(events.Scalars("validation/balanced_accuracy")) == 1 and events.PluginTagToContent("hparams")


@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_phase_1_runs_once_per_seed_and_sharing_it_changes_nothing(data, tmp_path, recipe):
    (tmp_path / "c.yaml").write_text("oversampling: uncertainty\nmembers: []")
    flags = *QUICK_FLAGS, "--config", tmp_path / "c.yaml", "--recipe", recipe
    run_tune(data, tmp_path / "both", *flags)
    run_tune(data, tmp_path / "alone", *flags, "--neighbors", "4")
    both, single = (pd.read_csv(tmp_path / name / "results.csv") for name in ("both", "alone"))
    pd.testing.assert_frame_equal(
        both[both.neighbors > 1].reset_index(drop=True), single, check_exact=True, check_dtype=False
    )
    assert both.uncertainty.nunique() == 6
    shared = {name: record["shared_phase_1"] for name, record in read_trial_results(tmp_path / "both").items()}
    assert shared == {f"neighbors={r},seed={seed}": r > 1 for r in (1, 4, 5) for seed in (0, 1)}


@pytest.mark.parametrize("metric", ["balanced_accuracy", "macro_f1", "log_loss"])
def test_the_default_is_added_and_stays_unless_another_is_significantly_better(data, tmp_path, capsys, metric):
    flags = "--recipe", "paper", "--epochs", "20,5", "--trials", 2, "--neighbors", 4, "--metric", metric
    assert run_tune(data, tmp_path / "sweep", *flags) == 0
    table = pd.read_csv(tmp_path / "sweep/results.csv")
    assert table.neighbors.tolist() == [4, 4, 5, 5] and table[metric].notna().all()
    assert "Best: neighbors=5. The default stays" in capsys.readouterr().out
    assert "neighbors: 5" in (tmp_path / "sweep/config.yaml").read_text()


def test_members_are_trained_once_per_value_of_their_settings_and_reuse_changes_nothing(tmp_path, monkeypatch):
    data, fit_counts = write_table(tmp_path / "rows.parquet", *make_views([150, 80, 40], spread=0.3)), Counter()
    for member in MEMBERS.values():

        def count_fit(self, *arguments, fit=member.fit):
            fit_counts[self.name] += 1
            return fit(self, *arguments)

        monkeypatch.setattr(member, "fit", count_fit)
    (tmp_path / "c.yaml").write_text("joint: always\njoint_epochs: 10")
    flags = (
        "--config",
        tmp_path / "c.yaml",
        "--trials",
        1,
        "--search",
        "sharpness=0.7,3",
        "--search",
        "boosting_depth=4,2",
    )
    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "_refit_winner", lambda sweep, launch: sys.exit())
        with pytest.raises(SystemExit):
            run_tune(data, tmp_path / "reused", *flags)
        expected = {"view_networks": 2, "joint_network": 2, "logistic_regression": 1, "randomized_trees": 1}
        assert fit_counts == expected | {"boosted_trees": 2}
        patch.setattr(TrialCheckpoints, "get_member_store", lambda *arguments: None)
        patch.setattr(TrialCheckpoints, "restore", lambda store: None)
        with pytest.raises(SystemExit):
            run_tune(data, tmp_path / "separate", *flags)
    reused, separate = (
        {
            name: result["residuals"] + [result["log_loss"]]
            for name, result in read_trial_results(tmp_path / directory).items()
        }
        for directory in ("reused", "separate")
    )
    assert reused == separate and len(reused) == 4


def test_a_time_budget_recovers_from_a_poor_setting_and_resumes_after_an_interrupt(data, tmp_path, monkeypatch, capsys):
    (tmp_path / "poor.yaml").write_text("recipe: paper\nlearning_rates: [1e-6, 1e-6]\nepochs: [6, 3]")
    flags = "--config", tmp_path / "poor.yaml", "--time-budget", 3600, "--trials", 4, "--neighbors", "2,5"
    flags += "--search", "learning_rates=[1e-6,1e-6],[1e-5,1e-5],[0.05,0.05],[1e38,1e38]"
    run_trial, names = TrialRunner.__call__, []

    def interrupt_sixth_trial(runner, trial):
        names.append(trial.name)
        if len(names) == 6:
            raise KeyboardInterrupt
        return run_trial(runner, trial)

    monkeypatch.setattr(TrialRunner, "__call__", interrupt_sixth_trial)
    sweep = tmp_path / "sweep"
    assert run_tune(data, sweep, *flags) == 130
    before = read_trial_results(sweep)
    assert run_tune(data, sweep, "--resume") == 0
    after = read_trial_results(sweep)
    assert before and before.items() < after.items() and len(after) < 6 * 4
    assert len({name for name in names if names.count(name) > 1 and "1e+38" not in name}) <= 1
    assert "learning_rates=[0.05,0.05]. Its gain over the default is +" in capsys.readouterr().out
    assert all(phrase in (sweep / "report.html").read_text() for phrase in ("Failed trials", "pruned"))
    assert run_tune(data, sweep, "--resume") == 0 and read_trial_results(sweep) == after


def test_the_deadline_cancels_a_running_trial_and_the_default_is_refitted(data, tmp_path, monkeypatch, capsys):
    run_trial = TrialRunner.__call__
    monkeypatch.setattr(TrialRunner, "__call__", lambda runner, trial: run_trial(replace(runner, deadline=1), trial))
    assert run_tune(data, tmp_path / "sweep", "--time-budget", 3600, "--recipe", "paper", "--epochs", "3,2") == 0
    assert not read_trial_results(tmp_path / "sweep") and (tmp_path / "sweep/model").is_dir()
    assert "No other candidate has been compared" in capsys.readouterr().out


def test_the_dashboard_shows_a_running_trial_although_its_port_is_in_use(data, tmp_path, monkeypatch, capsys):
    pages, urls, add_point = [], [], ValidationCurve.add_point

    def fetch_page(curve, state):
        add_point(curve, state)
        urls.extend(re.findall(r"Dashboard: (\S+)", capsys.readouterr().err))
        pages.append(urlopen(urls[0]).read().decode())
        if len(pages) == 1:
            (events,) = (tmp_path / "sweep/tensorboard").iterdir()
            assert len(EventAccumulator(str(events)).Reload().Scalars("view_networks/phase_1/loss")) == 1
            for request, code in [(Request(urls[0], b""), 501), (Request(urls[0], headers={"Host": "a.test"}), 403)]:
                with pytest.raises(HTTPError, match=str(code)):
                    urlopen(request)

    monkeypatch.setattr(validation_curve, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(ValidationCurve, "add_point", fetch_page)
    data = data.rename(tmp_path / "<script>.parquet")
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        flags = "--recipe", "paper", "--epochs", "2,1", "--dashboard-port", occupant.getsockname()[1]
        assert run_tune(data, tmp_path / "sweep", *QUICK_FLAGS, *flags) == 0
    assert ">0 of 6<" in pages[0] and 'data-state="running"' in pages[0] and "view networks" in pages[0]
    assert ">5 of 6<" in pages[-1] and "R (neighbors)" in pages[-1] and "&lt;script&gt;.parquet" in pages[-1]


def test_default_search_space_changes_the_result(data, tmp_path):
    assert run_tune(data, tmp_path / "sweep", "--trials", 1) == 0
    assert pd.read_csv(tmp_path / "sweep/results.csv").uncertainty.nunique() == 6


def test_trials_never_see_the_test_rows(rows, data, tmp_path):
    views, labels = rows
    task = make_task(from_arrays(views, labels), resolve_config({}))
    for seed in range(3):
        validation_task = make_validation_task(task, 0.2, seed)
        assert ((validation_task.train ^ validation_task.test) == task.train).all() and validation_task.train[-1]
    for view in views.values():
        view[task.test] *= -50
    run_tune(data, tmp_path / "clean", *QUICK_FLAGS)
    run_tune(write_table(tmp_path / "corrupted.parquet", views, labels), tmp_path / "corrupted", *QUICK_FLAGS)
    assert (tmp_path / "clean/results.csv").read_text() == (tmp_path / "corrupted/results.csv").read_text()


def test_a_sweep_with_a_time_column_validates_on_known_classes(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.r_[rng.integers(2, size=140), rng.integers(3, size=60)]  # class 2 starts in the validation period
    columns = {"day": pd.date_range("2024-01-01", periods=200), "x": labels + rng.normal(size=200), "label": labels}
    pd.DataFrame(columns).to_csv(tmp_path / "rows.csv", index=False)
    assert run_tune(tmp_path / "rows.csv", tmp_path / "sweep", *QUICK_FLAGS, "--time", "day") == 0
    assert "day" in json.loads((tmp_path / "sweep/metrics.json").read_text())["time"]


def test_validation_only_category_is_not_a_feature(tmp_path, monkeypatch):
    wards = [f"ward {name}" for name in "abcdefghij"] * 3 + ["east", "west"] * 35  # a level needs three training rows
    ages = np.random.default_rng(0).uniform(20, 80, 100)
    pd.DataFrame({"ward": wards, "age": ages, "label": [0, 0, 1, 1] * 25}).to_csv(tmp_path / "w.csv", index=False)
    complete_job, observed = train.complete_job, []

    def record_width(job, launch):
        counts = np.unique(np.array(wards)[job.task.train], return_counts=True)[1]
        observed.append((job.source.width, 1 + (counts >= 3).sum() + (counts < 3).any()))  # age, levels, infrequent
        return complete_job(job, launch)

    monkeypatch.setattr(train, "complete_job", record_width)
    assert run_tune(tmp_path / "w.csv", tmp_path / "out", "--trials", 2, "--search", "pull=0.7") == 0
    assert all(width == expected for width, expected in observed)
    assert min(observed) < observed[-1]  # the last is the refit


def test_a_failed_trial_is_named_and_nothing_is_chosen(data, tmp_path, capsys):
    flags = [*QUICK_FLAGS, "--neighbors", "1", "--search", "learning_rates=[0.01,0.01],[1e38,1e38]"]
    assert run_tune(data, tmp_path / "sweep", *flags) == 1
    message = capsys.readouterr().err.partition("tmlc: error:")[2]
    assert "2 of 6 trials failed" in message and "learning_rates=[1e+38,1e+38],seed=1: The weights" in message
    assert len(pd.read_csv(tmp_path / "sweep/results.csv")) == 4 and not (tmp_path / "sweep/model").exists()
    assert "Failed trials" in (tmp_path / "sweep/report.html").read_text()
    assert run_tune(data, tmp_path / "sweep", "--resume") == 1 and "6 trials, 2 to run" in capsys.readouterr().err


def test_resuming_needs_the_same_data_and_search(rows, data, tmp_path, capsys):
    sweep = tmp_path / "sweep"
    run_tune(data, sweep, *QUICK_FLAGS)
    rows[0]["a"][3, 2] += 1
    changed = write_table(tmp_path / "changed.parquet", *rows)
    for source, flags, cause in [
        (data, [], "already exists"),
        (changed, ["--resume"], "the data has changed."),
        (data, ["--resume", "--neighbors", "2"], "neighbors was ["),
        (data, ["--resume", "--trials", "3"], "--trials was 2."),
        (data, ["--resume", "--metric", "log_loss"], '--metric was "balanced_accuracy".'),
        (data, ["--resume", "--time-budget", "9"], "the use of --time-budget has changed."),
    ]:
        assert run_tune(source, sweep, *flags) == 1 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--search nieghbors=1", "Did you mean 'neighbors'"),
        ("--search seed=1,2", "--trials"),
        ("--search hidden", "has no values"),
        ("--search hidden=[64", "Cannot read --search"),
        ("--search fusion=nonsense", "nonsense"),
        ("--neighbors 0,1", "'neighbors' cannot be 0"),
        ("--trials 100000", "a sweep takes"),
        ("--validation 0.001", "Raise --validation"),
        ("--recipe paper --trials 1 --config diverging.yaml", "6 of 6 trials failed"),
        ("--recipe paper --time-budget 3600 --config diverging.yaml", "seed=0: The weights became non-finite"),
        ("--time-budget inf", "finite number"),
        ("--resume", "nothing to resume"),
    ],
)
def test_invalid_flags_leave_no_directory(data, tmp_path, capsys, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "diverging.yaml").write_text("learning_rates: [1e38, 1e38]")
    assert run_tune(data, tmp_path / "sweep", *flags.split()) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "sweep").exists()


@pytest.mark.ray
@pytest.mark.slow
def test_a_sweep_killed_half_way_and_resumed_gives_the_same_table(data, tmp_path, head):
    killed, uninterrupted = tmp_path / "killed", tmp_path / "whole"
    flags = ["--recipe", "paper", "--epochs", "60,60", "--trials", "3"]
    command = [sys.executable, "-m", "tmlc_dist", "tune", "--data", data, "--out", killed, *flags]
    with subprocess.Popen(command, env=head[1], stderr=subprocess.PIPE, text=True) as process:
        observed = next((line for line in process.stderr if line.startswith("[8/18]")), None)
        process.kill()
    before = read_trial_results(killed)
    assert observed and 8 <= len(before) < 18 and "trials finished" in (killed / "report.html").read_text()

    completed = run_tmlc("tune", "--data", data, "--out", killed, "--resume", env=head[1])
    assert f"{18 - len(before)} to run" in completed.stderr and head[1]["RAY_API_SERVER_ADDRESS"] in completed.stderr
    after = read_trial_results(killed)
    assert before.items() <= after.items() and sum(not record["shared_phase_1"] for record in after.values()) <= 3
    run_tune(data, uninterrupted, *flags)
    assert (killed / "results.csv").read_text() == (uninterrupted / "results.csv").read_text()
    assert_same_model(killed, uninterrupted, tolerance=0)


@pytest.mark.ray
@pytest.mark.slow
def test_a_trial_trains_on_two_workers_of_a_two_cpu_cluster(data, tmp_path, head):
    flags = ["--recipe", "paper", "--epochs", "3,2", "--trials", "1", "--neighbors", "5"]
    run_tmlc("tune", "--data", data, "--out", tmp_path / "two", "--workers", 2, *flags, env=head[1])
    run_tune(data, tmp_path / "one", *flags)
    assert read_trial_results(tmp_path / "two")["neighbors=5,seed=0"]["workers"] == 2
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / "results.csv") for name in ("two", "one")), atol=1e-4)
    assert_same_model(tmp_path / "two", tmp_path / "one")


def test_saved_config_does_not_override_searched_recipes(data, tmp_path):
    assert main(["train", "--local", "--data", str(data), "--out", str(tmp_path / "run")]) == 0
    flags = "--epochs", "6,3", "--trials", 1, "--neighbors", 5, "--search", "recipe=default,paper"
    assert run_tune(data, tmp_path / "with", *flags, "--config", tmp_path / "run/config.yaml") == 0
    assert run_tune(data, tmp_path / "without", *flags) == 0
    assert (tmp_path / "with/results.csv").read_text() == (tmp_path / "without/results.csv").read_text()


def test_a_candidate_that_always_fails_can_be_dropped(data, tmp_path, capsys):
    output_directory = tmp_path / "sweep"
    assert run_tune(data, output_directory, *QUICK_FLAGS, "--search", "learning_rates=[0.01,0.01],[1e38,1e38]") == 1
    assert run_tune(data, output_directory, "--resume", "--search", "learning_rates=[0.01,0.01]") == 0
    assert "6 trials, 0 to run" in capsys.readouterr().err
    assert run_tune(data, output_directory, "--resume", "--neighbors", "1") == 1  # candidates are fixed after the refit
    assert main(["train", "--local", "--data", str(data), "--out", str(output_directory), "--resume"]) == 1
    assert "tmlc tune --resume" in capsys.readouterr().err
