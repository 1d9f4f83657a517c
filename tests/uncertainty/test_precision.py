"""`expected_precision` estimates the observed precision, and the commands report both."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import log_expit

from tests.support import write_table
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.uncertainty.precision import PrecisionEstimator, _fit_logistic


def make_screening_data(healthy_count, ill_count, seed):
    labels = np.repeat(["healthy", "ill"], [healthy_count, ill_count])
    features = np.random.default_rng(seed).normal(size=(len(labels), 4)) + 1.2 * (labels == "ill")[:, None]
    return {"a": features[:, :2].astype(np.float32), "b": features[:, 2:].astype(np.float32)}, labels


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("precision")
    data = write_table(directory / "rows.parquet", *make_screening_data(2475, 25, seed=0))
    assert main(["train", "--local", "--data", str(data), "--out", str(directory / "run")]) == 0
    return directory / "run"


@pytest.mark.parametrize(("class_frequencies", "ill_count"), [(None, 200), ("training", 200), ([80, 20], 4000)])
def test_expected_precision_matches_observed_precision(run_directory, class_frequencies, ill_count):
    model = TMLCClassifier.load(run_directory).set_params(class_frequencies=class_frequencies)
    views, labels = make_screening_data(20_000 - ill_count, ill_count, seed=1)
    opinion = model.predict_opinion(views)
    correct, predicted_ill = model.classes_[opinion.choice] == labels, opinion.choice == 1
    assert opinion.expected_precision.mean() == pytest.approx(correct.mean(), abs=0.03)
    if class_frequencies is None:
        assert opinion.confidence[predicted_ill].mean() > 0.65 and correct[predicted_ill].mean() < 0.2
        assert opinion.expected_precision[predicted_ill].mean() == pytest.approx(
            correct[predicted_ill].mean(), abs=0.04
        )


def test_without_held_out_cases_expected_precision_is_bayes_rule():
    estimator = PrecisionEstimator.fit(None, np.array([0.99, 0.01, 0.0]), None)
    evidence = np.array([[0, 0, 1e26, 0], [3, 0, 0, 0], [0, 0, 0, 9]], np.float32)
    expected = [0.04 / 1.03, 0.99, 1, 0]
    assert estimator.predict(evidence, np.array([1, 0, 0, 2])) == pytest.approx(expected, abs=1e-6)


def test_newton_solver_matches_scipy_on_overconfident_offsets():
    rng = np.random.default_rng(0)
    x, choice, correct, weights = rng.uniform(0, 16, 500), rng.integers(0, 3, 500), rng.random(500) < 0.6, np.ones(500)

    def compute_loss(parameters):
        logits = x + parameters[0] * x + parameters[1:][choice]
        return -log_expit(np.where(correct, logits, -logits)).sum() + [4, 1, 1, 1, 1] @ parameters**2 / 2

    actual = np.r_[_fit_logistic(x, x, choice, correct, weights, class_count=4)]
    assert actual == pytest.approx(minimize(compute_loss, np.zeros(5)).x, abs=1e-4)


def test_holdout_and_predictions_have_the_same_expected_precision(run_directory, tmp_path):
    data, output = run_directory.parent / "rows.parquet", tmp_path / "p.parquet"
    assert main(["predict", str(run_directory), "--local", "--data", str(data), "--out", str(output)]) == 0
    holdout, columns = pd.read_parquet(run_directory / "holdout.parquet"), ["expected_precision", "familiarity"]
    assert holdout.columns[-3:].tolist() == ["group", *columns]
    np.testing.assert_allclose(holdout[columns], pd.read_parquet(output)[columns].iloc[holdout.row], atol=1e-4)


def test_evaluate_prints_observed_error_rate_first_and_class_precision(run_directory, tmp_path, capsys):
    data = write_table(tmp_path / "shifted.parquet", *make_screening_data(300, 300, seed=2))
    command = ["evaluate", str(run_directory), "--local", "--data", str(data), "--class-frequencies", "training"]
    assert main([*command, "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert main(command) == 0
    stdout, observed = capsys.readouterr().out, metrics["answered_errors"] / metrics["answered_rows"]
    assert observed > 5 * metrics["answered_error"]
    assert re.search(f"Wrong when answered {observed:.1%} .* on these rows.*; {metrics['answered_error']:.1%}", stdout)
    for item in metrics["classes"]:
        assert re.search(rf"{item['label']} .* of {item['predicted_rows']} \({item['precision']:.1%}\)", stdout)
