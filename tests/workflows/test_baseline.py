import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support import make_views, write_table
from tmlc_dist.cli import main
from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.workflows import baseline
from tmlc_dist.workflows.job import make_job

VIEWS, LABELS = make_views([150, 60, 30], spread=0.4)
X = np.hstack(list(VIEWS.values()))
REFERENCE_PIPELINE = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))


def run_train(tmp_path, *flags):
    data, run = write_table(tmp_path / "rows.parquet", VIEWS, LABELS), tmp_path / "run"
    assert main(["train", "--local", "--data", str(data), "--out", str(run), "--epochs", "1,0", *map(str, flags)]) == 0
    return json.loads((run / "baseline.json").read_text()), pd.read_parquet(run / "holdout.parquet")


def test_baseline_matches_scikit_learn_on_the_same_folds(tmp_path):
    result, holdout = run_train(tmp_path, "--folds", 3)
    expected = balanced_accuracy_score(
        LABELS, cross_val_predict(REFERENCE_PIPELINE, X, LABELS, cv=PredefinedSplit(holdout.fold))
    )
    assert result["balanced_accuracy"] == pytest.approx(expected) and result["converged"]
    assert result["gain"] == pytest.approx(balanced_accuracy_score(LABELS, holdout.prediction) - expected)


def test_the_baseline_is_scored_on_the_given_test_rows(tmp_path):
    views, true_labels = make_views([20, 20, 20], seed=1, spread=0.4)
    result, _ = run_train(tmp_path, "--test-data", write_table(tmp_path / "test.parquet", views, true_labels))
    expected = REFERENCE_PIPELINE.fit(X, LABELS).predict(np.hstack(list(views.values())))
    assert result["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(true_labels, expected))


def test_report_states_that_the_baseline_used_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(baseline, "MAX_CELLS", 100 * X.shape[1])
    monkeypatch.setattr(baseline, "MAX_TEST_ROWS", 30)
    result, _ = run_train(tmp_path)
    assert (result["training_rows"], result["all_training_rows"], result["rows"], result["all_rows"]) == (
        100,
        192,
        30,
        48,
    )
    report = (tmp_path / "run/report.html").read_text()
    assert all(text in report for text in ("on a sample", "a sample of 30 test rows", "100 of the 192 training rows"))


def test_baseline_is_skipped_if_the_sample_is_too_small(tmp_path, monkeypatch):
    monkeypatch.setattr(baseline, "MAX_CELLS", 10 * X.shape[1])
    assert "skipped" in run_train(tmp_path)[0] and "no logistic baseline" in (tmp_path / "run/report.html").read_text()


def test_rarest_sparse_columns_are_dropped(monkeypatch):
    monkeypatch.setattr(baseline, "COST_PER_WEIGHT", baseline.MAX_STEP_COST / (3 * 1000))
    rare = sparse.random_array((len(LABELS), 20_000), density=0.001, rng=0)
    words = sparse.hstack([sparse.csr_array(np.eye(3)[LABELS]), rare], "csr", np.float32)
    job = make_job("unused", resolve_config(), from_arrays({"words": words}, LABELS))
    rows = np.flatnonzero(job.task.test)
    result = baseline.evaluate_logistic_baseline(job, rows, LABELS[rows])
    assert result["dropped_columns"] > 1000 and result["balanced_accuracy"] > 0.9
