"""Calibrating on, evaluating on and annotating rows that differ from the training rows."""

import json

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import f1_score

from tests.support import make_views, write_table
from tests.workflows.test_evaluation import disable_report, run_command, run_evaluate, run_train  # noqa: F401
from tmlc_dist import TMLCClassifier
from tmlc_dist.errors import DataError


def write_shifted_rows(path, counts, seed):
    """The classes lie closer together than in training, so that the model is overconfident."""
    return write_table(path, *make_views(counts, seed=seed, spread=0.7))


@pytest.fixture
def run_directory(tmp_path, parquet):
    run_train(parquet, tmp_path / "run", "--holdout", 0)
    return tmp_path / "run"


def test_calibrate_restores_the_rates_and_keeps_the_members(tmp_path, run_directory, capsys):
    new_rows, calibrated = write_shifted_rows(tmp_path / "new.parquet", [300] * 3, 1), tmp_path / "calibrated"
    assert run_command("calibrate", run_directory, "--data", new_rows, "--out", calibrated) == 0
    test_rows = write_shifted_rows(tmp_path / "test.parquet", [1000] * 3, 2)
    flags = "--coverage", 0.95, "--target-error", 0.05, "--false-alarm-rate", 0
    before, after = (run_evaluate(capsys, run, test_rows, *flags) for run in (run_directory, calibrated))
    assert before["candidates"]["covered"] < 0.92 < after["candidates"]["covered"] < 0.98
    assert after["answered_error"] < 0.06 < before["answered_error"] and after["coverage"] > 0.1
    assert after["balanced_accuracy"] == before["balanced_accuracy"]
    first, second = (load_file(run / "model/weights.safetensors") for run in (run_directory, calibrated))
    changed = {name.split(".")[0] for name in first if not np.array_equal(first[name], second[name])}
    assert changed == {"calibration", "patterns"}

    both = tmp_path / "both.parquet"
    pd.concat(map(pd.read_parquet, (new_rows, test_rows)), ignore_index=True).to_parquet(both)
    assert run_evaluate(capsys, calibrated, both)["left_out"]["calibration"] == 900
    assert "calibrated on these rows" in run_evaluate(capsys, calibrated, new_rows)["warnings"][-1]


def test_calibrate_refuses_training_rows_and_too_few_rows(tmp_path, run_directory, parquet, capsys):
    few_rows = write_shifted_rows(tmp_path / "few.parquet", [5, 5], 1)
    for data, message in ((parquet, "trained on every row"), (few_rows, "at least 20 rows")):
        assert run_command("calibrate", run_directory, "--data", data, "--out", tmp_path / "calibrated") == 1
        assert message in capsys.readouterr().err and not (tmp_path / "calibrated").exists()


def test_the_estimator_calibrates_on_new_rows_only(tmp_path):
    model = TMLCClassifier().fit(*(training := make_views([60, 30, 11])))
    with pytest.raises(DataError, match="101 of the 101 rows of X are training rows"):
        model.calibrate(*training)
    views, labels = make_views([1000] * 3, seed=2, spread=0.7)
    coverage_before = model.predict_set(views, 0.95)[np.arange(len(labels)), labels].mean()
    assert model.calibrate(*make_views([300] * 3, seed=1, spread=0.7)) is model
    model.save(tmp_path / "model")
    candidates = TMLCClassifier.load(tmp_path / "model").predict_set(views, 0.95)
    assert np.array_equal(candidates, model.predict_set(views, 0.95))
    assert coverage_before < 0.92 < candidates[np.arange(len(labels)), labels].mean() < 0.98


def test_evaluate_writes_a_report_and_test_data_may_lack_a_view(tmp_path, parquet, capsys):
    views, labels = make_views([20, 10, 10], seed=1)
    cohort = write_table(tmp_path / "cohort.parquet", {"a": views["a"]}, labels)
    trained = run_train(parquet, tmp_path / "run", "--test-data", cohort, "--absent", "b")
    printed = run_evaluate(capsys, tmp_path / "run", cohort, "--absent", "b", "--out", tmp_path / "report")
    assert printed == json.loads((tmp_path / "report/metrics.json").read_text())
    assert printed["rows"] == 40 and printed["balanced_accuracy"] == trained["balanced_accuracy"] > 0.9
    assert "On which classes?" in (tmp_path / "report/report.html").read_text()
    assert run_command("evaluate", tmp_path / "run", "--data", cohort, "--out", tmp_path / "run") == 1


def make_cells(seed):
    views, labels = make_views([20, 15], seed=seed, spread=3)
    obs = pd.DataFrame({"label": np.array(["B", "CD4/CD8"])[labels]}, [f"cell{seed}x{i}" for i in range(len(labels))])
    return {
        name: anndata.AnnData(x, obs, pd.DataFrame(index=[f"{name}{i}" for i in range(x.shape[1])]), uns={"kept": 1})
        for name, x in views.items()
    }


def test_predict_writes_the_answers_into_a_copy_of_an_anndata_file(tmp_path, capsys):
    reference, query, output, second_output = (tmp_path / f"{name}.h5ad" for name in ("ref", "query", "out", "out2"))
    make_cells(0)["a"].write_h5ad(reference)
    (cells := make_cells(1)["a"]).write_h5ad(query)
    run_train(reference, run := tmp_path / "run", "--holdout", 0)
    assert run_command("predict", run, "--data", query, "--out", output, "--coverage", 0.9) == 0
    assert run_command("predict", run, "--data", output, "--out", second_output) == 0
    annotated = anndata.read_h5ad(second_output)
    assert np.array_equal(annotated.X, cells.X) and annotated.uns["kept"] == 1
    assert annotated.obs.prediction.tolist() == annotated.obs.tmlc_prediction.tolist() == cells.obs.label.tolist()
    assert annotated.obs["p_CD4_CD8"].iloc[-1] > 0.5 and "B" in json.loads(annotated.obs.candidates.iloc[0])
    annotated.write_h5ad(tmp_path / "saved_again.h5ad")
    assert run_command("predict", run, "--data", query, "--out", query, "--overwrite") == 1
    assert run_command("predict", run, "--data", query, "--out", tmp_path / "out.h5mu") == 1
    assert "is a copy of the one .h5mu file" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_predict_matches_the_rows_of_a_mudata_file_by_name(tmp_path):
    for name, seed in (("reference", 0), ("query", 1)):
        cells = make_cells(seed)
        data = mudata.MuData({"a": cells["a"][5:].copy(), "b": cells["b"][::-1].copy()})
        data.obs["label"] = cells["a"].obs.label
        data.write_h5mu(tmp_path / f"{name}.h5mu")
    run_train(tmp_path / "reference.h5mu", run := tmp_path / "run", "--holdout", 0, "--label", "label")
    assert run_command("predict", run, "--data", tmp_path / "query.h5mu", "--out", tmp_path / "out.h5mu") == 0
    obs = mudata.read_h5mu(tmp_path / "out.h5mu").obs
    assert len(obs) == 35 and obs.prediction.tolist() == obs.label.tolist()


def test_the_macro_f1_prior_beats_equal_frequencies():
    model = TMLCClassifier().fit(*make_views([600, 60, 30], spread=0.45))
    views, labels = make_views([3000, 300, 150], seed=1, spread=0.45)
    equal, training, tuned = (
        f1_score(labels, model.set_params(class_frequencies=frequencies).predict(views), average="macro")
        for frequencies in (None, "training", "macro-f1")
    )
    assert tuned > equal + 0.03 and tuned > training - 0.01
