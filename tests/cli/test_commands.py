"""The commands, run in process without Ray."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests.support import assert_same_model, make_views, write_table
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.config import read_settings, resolve_config
from tmlc_dist.optimization.checkpoints import CheckpointStore

FAST_FLAGS = "--local", "--epochs", "8,8"
LABELS = np.array(["=1+1", "007", "-"])


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    run_directory, (views, codes) = tmp_path_factory.mktemp("cli"), make_views([60, 30, 11])
    data = write_table(run_directory / "rows.parquet", views, LABELS[codes], id=[f"s{i}" for i in range(101)])
    assert run_cli("train", "--data", data, "--out", run_directory / "run", *FAST_FLAGS) == 0
    return run_directory / "run", data, views


def test_train_defaults_to_embedded_digits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_cli("train", "--local") == 0
    (run_directory,), output = (tmp_path / "runs").iterdir(), capsys.readouterr()
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert 0.9 < metrics["balanced_accuracy"] <= 1
    assert min(metrics["training"]["rows"]) < max(metrics["training"]["rows"]) / 10
    assert all(word in output.out for word in ("Balanced accuracy", "head", "medium", "tail", str(run_directory)))
    assert "Phase 1" in output.err and "oversampling to help, so both are skipped" in output.err
    assert list(run_directory.glob("tensorboard/events.*")) and (run_directory / "config.yaml").exists()


def test_predictions_have_the_documented_columns_in_input_order(trained_run, tmp_path):
    run_directory, data, views = trained_run
    assert run_cli("predict", run_directory, "--data", data, "--out", tmp_path / "p.parquet", "--local") == 0
    table, model = pq.read_table(tmp_path / "p.parquet"), TMLCClassifier.load(run_directory)
    leading_columns = ["id", "prediction", "confidence", "uncertainty", "conflict", "abstain"]
    assert table.column_names == [
        *leading_columns,
        "p_-",
        "p_007",
        "p_=1+1",
        "u_a",
        "u_b",
        "reason",
        "expected_precision",
        "familiarity",
    ]
    assert table["id"].to_pylist() == [f"s{i}" for i in range(101)]
    assert table["prediction"].to_pylist() == model.predict(views).tolist()
    np.testing.assert_allclose(table["p_007"], model.predict_proba(views)[:, 1], atol=1e-6)


def test_csv_output_escapes_formulas_and_requires_overwrite(trained_run, tmp_path, capsys):
    command = "predict", trained_run[0], "--data", trained_run[1], "--out", tmp_path / "p.csv", "--local"
    assert run_cli(*command) == 0
    with (tmp_path / "p.csv").open() as file:
        assert {row["prediction"] for row in csv.DictReader(file)} == {"'=1+1", "007", "-"}
    assert run_cli(*command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run_cli(*command, "--overwrite") == 0


def test_pseudo_rows_record_parent_ids(trained_run, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("oversampling: uncertainty")
    assert (
        run_cli(
            "train", "--data", trained_run[1], "--config", tmp_path / "c.yaml", "--out", tmp_path / "run", *FAST_FLAGS
        )
        == 0
    )
    output = capsys.readouterr().err
    assert output.index("pseudo-rows") < output.index("Phase 1")
    plan = pq.read_table(tmp_path / "run/pseudo_rows.parquet").to_pylist()
    assert sum(row["copies"] for row in plan) == (48 - 24) + (48 - 9)
    for row in plan:
        assert row["label"] == ("007" if int(row["parents"][0][1:]) < 90 else "-")
        assert sum(row["w_a"]) == pytest.approx(1)


def test_evaluate_agrees_with_training_on_the_same_test_rows(parquet, tmp_path, capsys):
    views, labels = make_views([20, 20, 0, 3], seed=1, spread=0.5)
    test = write_table(tmp_path / "test.parquet", views, labels)
    assert run_cli("train", "--data", parquet, "--test-data", test, "--out", tmp_path / "run", *FAST_FLAGS) == 0
    assert "undefined" in capsys.readouterr().out
    assert run_cli("evaluate", tmp_path / "run", "--data", test, "--json", "--local") == 0
    stored = json.loads((tmp_path / "run/metrics.json").read_text())
    assert stored.pop("training")["rows"] == [60, 30, 11]
    assert stored.pop("time") is None  # the column by which training split the rows
    assert json.loads(capsys.readouterr().out) == stored
    assert (stored["rows"], stored["unknown_label_rows"]) == (40, 3)


def test_presplit_test_data_scores_only_its_test_rows(tmp_path):
    data = write_table(
        tmp_path / "split.parquet", *make_views([20, 20]), split=["train", "train", "train", "test"] * 10
    )
    assert run_cli("train", "--data", data, "--test-data", data, "--out", tmp_path / "run", *FAST_FLAGS) == 0
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (metrics["rows"], metrics["training"]["rows"]) == (10, [15, 15])


@pytest.mark.parametrize(("seed", "status"), [(0, 1), (1, 0)])
def test_test_data_rejects_training_rows_but_allows_reused_ids(tmp_path, capsys, seed, status):
    ids = [f"s{i}" for i in range(40)]
    data = write_table(tmp_path / "all.parquet", *make_views([20, 20], seed=0), id=ids)
    views, labels = make_views([20, 20], seed=seed)
    test = write_table(tmp_path / "some.parquet", {k: x[3::4] for k, x in views.items()}, labels[3::4], id=ids[3::4])
    assert run_cli("train", "--data", data, "--test-data", test, "--out", tmp_path / "run", *FAST_FLAGS) == status
    assert ("such as id s3, are training rows" in capsys.readouterr().err) == bool(status)
    assert (tmp_path / "run").exists() != bool(status)


def write_invalid_table(path, fault):
    views, labels = make_views([30, 20])
    if fault == "infinite":
        views["b"][41, 1] = np.inf
    if fault == "ragged":
        views["b"] = [*views["b"][:41], [1.0], *views["b"][42:]]
    columns = {"c": [["x"]] * 50} if fault == "text" else {}
    labels = {"unlabelled": None, "single": labels * 0}.get(fault, labels)
    return path if fault == "missing" else write_table(path, views, labels, **columns)


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        ("missing", ""),
        ("unlabelled", "label"),
        ("ragged", "41"),
        ("text", "'c'"),
        ("infinite", "41"),
        ("single", "one class"),
    ],
)
def test_invalid_data_is_rejected_before_training(tmp_path, capsys, fault, expected_text):
    assert (
        run_cli(
            "train",
            "--data",
            write_invalid_table(tmp_path / "bad.parquet", fault),
            "--out",
            tmp_path / "run",
            *FAST_FLAGS,
        )
        == 1
    )
    output = capsys.readouterr().err
    message = output.partition("tmlc: error:")[2]
    assert "bad.parquet" in message and expected_text in message
    assert "Phase 1" not in output and not (tmp_path / "run").exists()


def test_invalid_test_data_is_rejected_before_training(tmp_path, parquet, capsys):
    test = write_invalid_table(tmp_path / "bad.parquet", "infinite")
    assert run_cli("train", "--data", parquet, "--test-data", test, "--out", tmp_path / "run", *FAST_FLAGS) == 1
    assert "Phase 1" not in capsys.readouterr().err


def test_width_mismatch_writes_no_output(trained_run, tmp_path, capsys):
    data = write_table(tmp_path / "narrow.parquet", *make_views([5, 5], widths=(8, 4)))
    assert run_cli("predict", trained_run[0], "--data", data, "--out", tmp_path / "p.csv", "--local") == 1
    assert "'b'" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [data]


def test_existing_output_directory_is_not_modified(tmp_path, parquet, capsys):
    assert run_cli("train", "--data", parquet, "--out", tmp_path, *FAST_FLAGS) == 1
    assert "already exists" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [parquet]


def test_resume_after_keyboard_interrupt(tmp_path, parquet, monkeypatch, capsys):
    def save_and_interrupt(self, state, save=CheckpointStore.save):
        save(self, state)
        if state.stage == "phase 2":
            raise KeyboardInterrupt

    command = "train", "--data", parquet, "--local", "--out", tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "save", save_and_interrupt)
        assert run_cli(*command, "--epochs", "8,8", "--checkpoint-every", 0) == 130
    assert run_cli(*command, "--resume", "--neighbors", 2) == 1
    assert "neighbors was 5" in capsys.readouterr().err
    assert (
        run_cli(*command, "--resume", "--data", write_table(tmp_path / "other.parquet", *make_views([60, 30, 12]))) == 1
    )
    assert "data has changed" in capsys.readouterr().err
    assert run_cli(*command, "--resume") == 0
    assert "Resuming after phase 2, epoch 1" in capsys.readouterr().err
    assert run_cli("train", "--data", parquet, "--out", tmp_path / "whole", *FAST_FLAGS) == 0
    assert_same_model(tmp_path / "run", tmp_path / "whole", tolerance=0)


def test_resume_prints_stored_metrics_without_macro_f1(parquet, tmp_path, capsys):
    command, path = ("train", "--data", parquet, "--out", tmp_path / "run", *FAST_FLAGS), tmp_path / "run/metrics.json"
    assert run_cli(*command) == 0 and "Macro F1" in capsys.readouterr().out
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if "macro_f1" not in k}))
    assert run_cli(*command, "--resume") == 0 and "Balanced accuracy" in capsys.readouterr().out


def test_evaluate_reuses_a_group_that_is_part_of_the_id(tmp_path, capsys):
    def write_samples(name, patients, replicates):
        patient = np.repeat(patients, len(replicates))
        table = pd.DataFrame(np.random.default_rng(len(patient)).normal(size=(len(patient), 3)), columns=list("uvw"))
        ids = [f"P{number:02}-{replicate}" for number in patients for replicate in replicates]
        table.assign(sample_id=ids, label=patient % 2).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    flags = "--group", "sample_id[:-1]", "--holdout", 0, "--out", tmp_path / "run", *FAST_FLAGS
    assert run_cli("train", "--data", write_samples("train.csv", range(20), "abc"), *flags) == 0
    capsys.readouterr()
    new_samples = write_samples("new.csv", range(12, 30), "d")
    assert run_cli("evaluate", tmp_path / "run", "--data", new_samples, "--json", "--local") == 0
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["rows"], metrics["left_out"]["same_group"]) == (10, 8)


def test_flags_override_the_config_file(tmp_path, parquet):
    (tmp_path / "c.yaml").write_text("recipe: paper\nepochs: [1, 1]\nweight_decay: 1e-3\nholdout: 0\n")
    assert (
        run_cli("train", "--data", parquet, "--out", tmp_path / "run", "--config", tmp_path / "c.yaml", *FAST_FLAGS)
        == 0
    )
    config = TMLCClassifier.load(tmp_path / "run").model_.config
    assert (config.recipe, config.epochs, config.weight_decay) == ("paper", (8, 8), 1e-3)


def test_recipe_flag_overrides_saved_config(trained_run, tmp_path):
    flags = "--config", trained_run[0] / "config.yaml", "--recipe", "paper", "--local"
    assert run_cli("train", "--data", trained_run[1], "--out", tmp_path / "run", *flags) == 0
    config = TMLCClassifier.load(tmp_path / "run").model_.config
    assert config.find_differences(resolve_config({"recipe": "paper", "epochs": (8, 8)})) == []


def test_recipe_flag_preserves_explicit_settings(tmp_path, parquet, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text("recipe: default\nepochs: [10, 3]\nmemory_gb: 0\nscratch: .")
    assert (
        run_cli("train", "--data", parquet, "--out", "run", "--config", "c.yaml", "--recipe", "paper", "--local") == 0
    )
    config = resolve_config(read_settings("run/config.yaml"))
    assert (config.recipe, config.epochs, config.memory_gb, config.scratch) == ("paper", (10, 3), 0, str(tmp_path))


def test_null_setting_disables_limit():
    assert resolve_config({"max_pseudo_ratio": None, "epochs": None}).get_explicit_settings() == {
        "max_pseudo_ratio": None
    }


def test_absent_flag_predicts_without_view(trained_run, tmp_path):
    run_directory, _, views = trained_run
    data, out = write_table(tmp_path / "b.parquet", {"b": views["b"]}, None), tmp_path / "p.parquet"
    assert run_cli("predict", run_directory, "--data", data, "--out", out, "--local") == 1
    assert run_cli("predict", run_directory, "--data", data, "--out", out, "--local", "--absent", "a") == 0
    expected = TMLCClassifier.load(run_directory).predict_proba(views | {"a": views["a"] * np.nan})
    np.testing.assert_allclose(pq.read_table(out)["p_007"], expected[:, 1], atol=1e-6)


def test_predictions_never_overwrite_input(trained_run, tmp_path):
    data = write_table(tmp_path / "new.parquet", trained_run[2], None)
    before = data.read_bytes()
    for source in (data, tmp_path):
        assert run_cli("predict", trained_run[0], "--data", source, "--out", data, "--overwrite", "--local") == 1
    assert data.read_bytes() == before


def test_outputs_avoid_ray_working_directory(tmp_path, parquet, monkeypatch):
    (uploaded := tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg").mkdir(parents=True)
    monkeypatch.chdir(uploaded)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run_cli("train", "--data", parquet, "--out", "run", *FAST_FLAGS) == 0
    assert run_cli("predict", "run", "--data", parquet, "--out", "p.csv", "--local") == 0
    assert sorted(path.name for path in (tmp_path / "tmlc").iterdir()) == ["p.csv", "run"]
    assert not list(Path.cwd().iterdir())


@pytest.mark.parametrize(
    ("arguments", "forbidden"),
    [("--help", "torch ray numpy"), ("train --workers 0", "torch ray numpy"), ("train --local --epochs 1,1", "ray")],
)
def test_commands_import_dependencies_lazily(tmp_path, arguments, forbidden):
    command = [sys.executable, "-X", "importtime", "-m", "tmlc_dist", *arguments.split()]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "tmlc_dist.cli" in imported
    assert not imported & set(forbidden.split())
