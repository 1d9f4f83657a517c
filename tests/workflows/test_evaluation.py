"""Metrics exclude training rows, their copies, and other rows of their groups."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score

from tests.support import make_views, run_tmlc, write_table
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.workflows import worker


@pytest.fixture(autouse=True)
def disable_report(monkeypatch):
    """Rendering the report takes longer than these fits."""
    monkeypatch.setattr("tmlc_dist.workflows.reporting.write_report", lambda *_, **__: None)


def run_command(*arguments):
    return main([*map(str, arguments), "--local"])


def run_train(data, output_directory, *flags):
    assert run_command("train", "--data", data, "--out", output_directory, *flags) == 0
    return json.loads((output_directory / "metrics.json").read_text())


def run_evaluate(capsys, model, data, *flags):
    capsys.readouterr()
    assert run_command("evaluate", model, "--data", data, "--json", *flags) == 0
    return json.loads(capsys.readouterr().out)


def make_random_groups(groups, repeats=1, spread=0.0, seed=0):
    """Three random classes. The rows of a group lie within `spread` of each other."""
    rng, group = np.random.default_rng(seed), np.arange(groups).repeat(repeats)
    views = {name: rng.normal(size=(groups, 20))[group] + spread * rng.normal(size=(len(group), 20)) for name in "ab"}
    return views, rng.integers(3, size=groups)[group], group


def select_rows(views, labels, rows):
    return {name: view[rows] for name, view in views.items()}, labels[rows]


def is_chance(metrics):
    low, high = metrics["balanced_accuracy_interval"]
    # Cross-validation on noise tends to fall a little below chance.
    return low < 1 / 3 and high > 0.3 and metrics["balanced_accuracy"] < 0.55


def test_several_samples_per_patient_with_random_labels_score_chance(tmp_path, capsys):
    views, labels, patient = make_random_groups(100, 4, 0.2)
    data = write_table(tmp_path / "rows.parquet", views, labels, patient_id=[f"p{number}" for number in patient])
    metrics = run_train(data, tmp_path / "run", "--group", "patient_id")
    assert is_chance(metrics) and metrics["independent_groups"] == metrics["rows"] / 4
    assert f"in {metrics['independent_groups']} groups" in capsys.readouterr().out

    # Later samples of the same patients cannot test the model either.
    later = {name: view + 0.01 for name, view in views.items()}
    data = write_table(tmp_path / "later.parquet", later, labels, patient_id=[f"p{number}" for number in patient])
    evaluation = run_evaluate(capsys, tmp_path / "run", data, "--group", "patient_id")
    assert is_chance(evaluation) and evaluation["left_out"] == {"copies": 0, "same_group": 400 - metrics["rows"]}


@pytest.mark.parametrize("flags", [(), ("--folds", 3)])
def test_every_row_three_times_with_random_labels_scores_chance(tmp_path, flags):
    assert is_chance(
        run_train(write_table(tmp_path / "rows.parquet", *make_random_groups(150, 3)[:2]), tmp_path / "run", *flags)
    )


def test_chance_duplicates_are_not_copies(tmp_path, capsys):
    def write_binary_table(seed):
        bits = np.random.default_rng(seed).integers(2, size=(200, 3))
        return write_table(tmp_path / f"{seed}.parquet", {"a": bits.astype(float)}, bits.prod(1))

    metrics = run_train(write_binary_table(0), tmp_path / "run")
    assert metrics["rows"] == metrics["independent_groups"] == 40 and "not grouped" in capsys.readouterr().err
    assert run_evaluate(capsys, tmp_path / "run", write_binary_table(0))["rows"] == metrics["rows"]
    assert run_evaluate(capsys, tmp_path / "run", write_binary_table(1))["rows"] == 200


def test_evaluate_on_the_training_file_scores_only_the_held_out_rows(tmp_path, capsys):
    views, labels, _ = make_random_groups(300)
    data = write_table(tmp_path / "rows.parquet", views, labels)
    metrics = run_train(data, tmp_path / "run")
    shuffled = write_table(
        tmp_path / "shuffled.parquet", *select_rows(views, labels, np.random.default_rng(1).permutation(300))
    )
    for model in ("run", "run/model"):
        evaluation = run_evaluate(capsys, tmp_path / model, shuffled)
        assert is_chance(evaluation) and evaluation["balanced_accuracy"] == pytest.approx(metrics["balanced_accuracy"])
        assert evaluation["left_out"]["copies"] == 300 - metrics["rows"]
    one_view = write_table(tmp_path / "b.parquet", {"b": views["b"]}, labels)
    assert run_evaluate(capsys, tmp_path / "run", one_view, "--absent", "a")["rows"] == metrics["rows"]
    assert {path.name for path in (tmp_path / "run/model").iterdir()} == {"model.json", "weights.safetensors"}

    holdout = pd.read_parquet(tmp_path / "run/holdout.parquet")
    assert (holdout.label == labels[holdout.id]).all()
    assert (holdout.prediction == TMLCClassifier.load(tmp_path / "run").predict(views)[holdout.id]).all()
    assert balanced_accuracy_score(holdout.label, holdout.prediction) == pytest.approx(metrics["balanced_accuracy"])

    training_file = write_table(
        tmp_path / "seen.parquet", *select_rows(views, labels, np.delete(np.arange(300), holdout.id))
    )
    assert run_command("evaluate", tmp_path / "run", "--data", training_file) == 1
    assert "trained on every row" in capsys.readouterr().err


def test_test_data_rejects_many_copies_and_excludes_a_single_copy(tmp_path, capsys):
    views, labels, _ = make_random_groups(300)
    data = write_table(tmp_path / "rows.parquet", *select_rows(views, labels, np.arange(200)))
    test = write_table(
        tmp_path / "test.parquet", *select_rows(views, labels, np.random.default_rng(0).permutation(300)[:50])
    )
    assert run_command("train", "--data", data, "--test-data", test, "--out", tmp_path / "run") == 1
    assert "are training rows" in capsys.readouterr().err and not (tmp_path / "run").exists()
    test = write_table(tmp_path / "test.parquet", *select_rows(views, labels, np.arange(199, 300)))
    metrics = run_train(data, tmp_path / "run", "--test-data", test)
    assert (metrics["rows"], metrics["left_out"]["copies"]) == (100, 1)


def test_copies_across_a_split_column_are_counted_and_left_out(tmp_path, capsys):
    views, labels = select_rows(*make_random_groups(200)[:2], np.r_[:200, :90])
    data = write_table(tmp_path / "rows.parquet", views, labels, split=["train"] * 140 + ["test"] * 150)
    metrics = run_train(data, tmp_path / "run")
    assert is_chance(metrics) and (metrics["rows"], metrics["left_out"]["copies"]) == (60, 90)
    assert "Left out: 90 row(s)" in capsys.readouterr().out
    assert run_evaluate(capsys, tmp_path / "run", data)["left_out"] == metrics["left_out"]


def test_ablation_distinguishes_a_signal_view_from_a_noise_view(tmp_path):
    views, labels = make_views([200, 100, 50])
    views["b"] = np.random.default_rng(1).normal(size=views["b"].shape)
    metrics = run_train(write_table(tmp_path / "rows.parquet", views, labels), tmp_path / "run")
    signal, noise_view = (view["without"] for view in metrics["views"])
    assert signal["loss_interval"][0] > 0.2 and signal["newly_wrong"] > 20
    assert noise_view["loss_interval"][0] <= 0 <= noise_view["loss_interval"][1]


def test_folds_score_every_row_by_a_model_that_never_saw_it(tmp_path, capsys):
    views, labels = make_views([1, 40, 20, 7], spread=0.5)  # the first class is new to the model of its fold
    data = write_table(tmp_path / "rows.parquet", views, labels)
    metrics = run_train(data, tmp_path / "run", "--folds", 3)
    holdout = pd.read_parquet(tmp_path / "run/holdout.parquet")
    assert holdout.id.tolist() == list(range(68)) and metrics["training"]["rows"] == [1, 40, 20, 7]
    assert (metrics["folds"], metrics["rows"], metrics["unknown_label_rows"]) == (3, 67, 1)
    assert metrics["accuracy"] == pytest.approx((holdout.label == holdout.prediction)[1:].mean())
    for fold, rows in holdout.groupby("fold"):
        reference_model = TMLCClassifier().fit(*select_rows(views, labels, (holdout.fold != fold).to_numpy()))
        fold_model = TMLCClassifier.load(tmp_path / f"run/folds/{fold}")
        assert (
            rows.prediction.tolist()
            == fold_model.predict(views)[rows.id].tolist()
            == reference_model.predict(views)[rows.id].tolist()
        )
    assert "--folds 5" not in capsys.readouterr().out
    run_train(data, tmp_path / "plain")
    assert "--folds 5" in capsys.readouterr().out


def test_folds_resume_where_they_stopped(parquet, tmp_path, monkeypatch, capsys):
    def interrupt_third_fold(job, launch=worker.launch_locally):
        if job.directory.endswith("folds/3"):
            raise KeyboardInterrupt
        launch(job)

    command = "train", "--data", parquet, "--out", tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(worker, "launch_locally", interrupt_third_fold)
        assert run_command(*command, "--folds", 3) == 130
    assert run_command(*command, "--resume", "--folds", 4) == 1 and "--folds was 3" in capsys.readouterr().err
    assert run_train(parquet, tmp_path / "run", "--resume")["rows"] == 101
    assert "3 folds, 1 to run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--folds 200", "Lower --folds"),
        ("--folds 2 --holdout 0.3", "--holdout"),
        ("--folds 2 --test-data {}", "--test-data"),
    ],
)
def test_invalid_fold_flags_are_an_error(parquet, tmp_path, capsys, flags, expected_message):
    assert run_command("train", "--data", parquet, "--out", tmp_path / "run", *flags.format(parquet).split()) == 1
    assert expected_message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_resume_rejects_one_changed_cell(tmp_path, capsys):
    views, labels = make_views([20, 20])
    run_train(write_table(tmp_path / "rows.parquet", views, labels), tmp_path / "run")
    views["b"][7, 1] += 1
    assert (
        run_command(
            "train",
            "--data",
            write_table(tmp_path / "rows.parquet", views, labels),
            "--out",
            tmp_path / "run",
            "--resume",
        )
        == 1
    )
    assert "the data has changed" in capsys.readouterr().err


@pytest.mark.ray
@pytest.mark.slow
def test_folds_and_evaluation_on_ray_equal_those_of_one_process(head, parquet, tmp_path, capsys):
    run_tmlc("train", "--data", parquet, "--out", tmp_path / "ray", "--folds", 2, env=head[1])
    run_train(parquet, tmp_path / "here", "--folds", 2)
    tables = (pd.read_parquet(tmp_path / f"{name}/holdout.parquet") for name in ("ray", "here"))
    pd.testing.assert_frame_equal(*tables, atol=1e-3, rtol=1e-2)
    both = select_rows(*make_views([60, 30, 11]), np.arange(50)), make_views([20, 20, 20], seed=1)
    views = {name: np.vstack([part[0][name] for part in both]) for name in "ab"}
    data = write_table(tmp_path / "mixed.parquet", views, np.concatenate([part[1] for part in both]))
    on_ray = json.loads(
        run_tmlc("evaluate", tmp_path / "here", "--data", data, "--json", "--coverage", 0.9, env=head[1]).stdout
    )
    local_metrics = run_evaluate(capsys, tmp_path / "here", data, "--coverage", 0.9)
    assert all(on_ray[key] == local_metrics[key] for key in ("rows", "errors", "left_out", "candidates", "abstentions"))
    assert local_metrics["left_out"]["copies"] == 50
