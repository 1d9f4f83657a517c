"""Warnings about the rates of missing values, unseen values and predicted classes."""

import json

import numpy as np
import pandas as pd
import pytest

from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.data import from_arrays
from tmlc_dist.ensemble.rate_drift import RateDriftDetector
from tmlc_dist.errors import UnfamiliarDataWarning
from tmlc_dist.serving.service import PredictionService

TRAINING_FREQUENCIES = (0.8, 0.15, 0.05)


def make_frame(row_count, seed, frequencies=TRAINING_FREQUENCIES):
    """`weight` is missing in 30% of the rows, and `city` has a few infrequent values."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, row_count, p=frequencies)
    frame = pd.DataFrame(2.5 * np.eye(3)[labels] + rng.normal(size=(row_count, 3)), columns=["age", "dose", "rate"])
    frame["weight"] = np.where(rng.random(row_count) < 0.3, np.nan, rng.normal(size=row_count))
    cities = [f"town{seed}x{index}" if rng.random() < 0.03 else rng.choice(["a", "b"]) for index in range(row_count)]
    return frame.assign(city=pd.Categorical(cities), unit=pd.Categorical(rng.choice(["u", "v"], row_count))), labels


@pytest.fixture(scope="module")
def estimator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rates") / "model"
    TMLCClassifier(config={"members": ()}).fit(*make_frame(500, 0)).save(directory)
    return TMLCClassifier.load(directory)


def list_warnings(estimator, frame, **options):
    model = estimator.model_
    policy, (batch,) = model.policy(**options), from_arrays(frame, schema=model.schema).iter_batches()
    detector = RateDriftDetector(model, policy)
    counts = detector.count_batch(batch.views, model.predict_opinion(batch.views, policy).choice)
    return detector.format_warnings(counts)


@pytest.mark.parametrize("frequencies", [TRAINING_FREQUENCIES, None])
def test_ordinary_batches_give_no_warning(estimator, frequencies):
    for seed, row_count in enumerate([1, 20, 30, 100, 100, 300, 5000], 1):
        assert list_warnings(estimator, make_frame(row_count, seed, frequencies)[0]) == []


@pytest.mark.parametrize(
    ("column", "change", "expected"),
    [
        ("dose", lambda values: values * np.nan, "100% of rows (0% in training)"),
        ("weight", lambda values: values.fillna(0), "0% of rows ("),
        ("city", lambda values: values.cat.rename_categories({"a": "new"}), "% of rows ("),
        ("unit", lambda values: values.cat.rename_categories({"u": "new"}), "% of rows (0% in training)"),
    ],
)
def test_a_changed_column_is_named(estimator, column, change, expected):
    frame, _ = make_frame(200, 1)
    message = list_warnings(estimator, frame.assign(**{column: change(frame[column])}))[0]
    assert f"column {column!r}" in message and expected in message and message.count("column '") == 1


def test_a_changed_class_mix_is_reported_unless_it_is_given(estimator):
    frame, _ = make_frame(400, 1, (0.1, 0.1, 0.8))
    (message,) = list_warnings(estimator, frame)
    assert (
        "mix of predicted classes" in message
        and f"2 in {(estimator.predict(frame) == 2).mean():.0%} of rows" in message
    )
    assert list_warnings(estimator, frame, class_frequencies=[1, 1, 8]) == []


def test_the_estimator_and_the_command_warn_of_a_null_column(estimator, tmp_path, capsys):
    frame = make_frame(50, 1)[0].assign(dose=np.nan)
    with pytest.warns(UnfamiliarDataWarning, match="column 'dose'"):
        estimator.predict(frame)
    estimator.save(tmp_path / "model")
    frame.to_csv(tmp_path / "new.csv", index=False)
    assert main(f"predict {tmp_path}/model --data {tmp_path}/new.csv --out {tmp_path}/out.csv --local".split()) == 0
    assert "column 'dose'" in capsys.readouterr().err


def test_the_health_warning_follows_the_recent_rows(estimator):
    service = PredictionService(estimator.model_, estimator.model_.policy())

    def send_rows(frame):
        for start in range(0, len(frame), 40):
            service.predict_batch([json.dumps({"rows": frame[start : start + 40].to_dict("records")}).encode()])
        return " ".join(service.drift_monitor.get_summary()["warnings"])

    assert send_rows(make_frame(0, 1)[0]) == send_rows(make_frame(400, 1)[0]) == ""
    assert "column 'dose'" in send_rows(make_frame(200, 2)[0].assign(dose=None))
    assert send_rows(make_frame(1100, 3)[0]) == ""
