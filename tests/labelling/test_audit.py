"""`find_label_issues`, `tmlc audit`, and the label issues in a run's report."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from tests.support import make_views, write_table
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.errors import DataError
from tmlc_dist.labelling.noise_model import NoiseModel

FAST_SETTINGS = {"epochs": (0, 0), "config": {"members": ()}}
CHANGED_ROWS = [3, 40, 100, 150]


@pytest.fixture(scope="module")
def noisy_data():
    """Four wrong labels, classes of 6, 2 and 1 rows, and view b swapped between rows 10 and 120."""
    views, truth = make_views([90, 50, 30, 6, 2, 1], widths=(8, 8, 8), spread=2.5)
    labels = truth.copy()
    labels[CHANGED_ROWS] = [1, 2, 0, 1]
    views["b"][[10, 120]] = views["b"][[120, 10]]
    return views, labels, truth


def test_wrong_labels_and_swapped_views_are_found_and_rare_rows_are_not_flagged(noisy_data):
    views, labels, truth = noisy_data
    estimator = TMLCClassifier(**FAST_SETTINGS)
    issues = estimator.find_label_issues(views, labels)
    assert list(issues) == ["label", "suggested_label", "score", "is_issue", "contradicting_view"]
    assert issues["label"].tolist() == labels.tolist() and not hasattr(estimator, "model_")
    assert sorted(issues["score"].nlargest(4).index) == np.flatnonzero(issues["is_issue"]).tolist() == CHANGED_ROWS
    assert issues["suggested_label"][CHANGED_ROWS].tolist() == truth[CHANGED_ROWS].tolist()
    assert issues["contradicting_view"].dropna().to_dict() == {10: "b", 120: "b"}


def test_a_mislabelled_group_does_not_confirm_its_own_label():
    centers, labels = make_views([30, 30], widths=(20,), spread=1)
    labels[0], groups = 1, np.arange(60).repeat(5)
    rows = centers["a"][groups] + 0.3 * np.random.default_rng(0).normal(size=(300, 20))
    issues = TMLCClassifier(**FAST_SETTINGS).find_label_issues(rows, labels[groups], groups)
    assert np.flatnonzero(issues["is_issue"]).tolist() == [0, 1, 2, 3, 4]


def test_too_few_groups_are_an_error():
    views, labels = make_views([10, 10])
    with pytest.raises(DataError, match="several groups"):
        TMLCClassifier().find_label_issues(views, labels, groups=labels)


@pytest.mark.parametrize("rate", [0.05, 0.2])
def test_the_noise_rate_is_recovered(rate):
    rng = np.random.default_rng(0)
    logits = 4 * rng.normal(size=(4000, 5))
    truth = (softmax(logits, 1).cumsum(1) > rng.random((4000, 1))).argmax(1)
    labels = (truth + (rng.random(4000) < rate) * rng.integers(1, 5, 4000)) % 5
    noise = NoiseModel.fit(logits / 2, labels, np.bincount(labels))
    assert noise.noise_rate == pytest.approx(rate, abs=0.02) and noise.scale == pytest.approx(2, rel=0.15)


def test_a_row_without_evidence_has_the_same_score_in_every_class():
    scores = NoiseModel(np.array([1000, 30, 2])).score_labels(np.zeros((3, 3)), np.arange(3), np.array([800, 24, 1]))
    np.testing.assert_allclose(scores.score, 0.02)
    assert scores.suggested.tolist() == [0, 1, 2] and not scores.is_issue.any()


def test_the_command_ranks_all_rows_of_a_predefined_split(noisy_data, tmp_path, capsys):
    views, labels, _ = noisy_data
    names, ids = np.array(["=a", "b", "c", "d", "e", "f"]), [f"s{index}" for index in range(len(labels))]
    split = np.where(np.arange(len(labels)) % 4 == 0, "test", "train")
    data = write_table(tmp_path / "rows.parquet", views, names[labels], id=ids, split=split)
    (tmp_path / "fast.yaml").write_text("epochs: [0, 0]\nmembers: []\n")
    command = f"audit --data {data} --out {tmp_path}/issues.csv --config {tmp_path}/fast.yaml --local".split()
    assert main(command) == 0
    issues = pd.read_csv(tmp_path / "issues.csv")
    assert sorted(issues["id"]) == sorted(ids) and issues["score"].is_monotonic_decreasing
    assert set(issues["id"][:4]) == {f"s{row}" for row in CHANGED_ROWS} and "'=a" in set(issues["label"])
    assert "View 'b' contradicts the others in 2 row(s)" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"rows.parquet", "fast.yaml", "issues.csv"}
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err


def test_a_run_lists_its_suspects_without_ids_in_the_report(noisy_data, tmp_path):
    views, labels, _ = noisy_data
    data = write_table(tmp_path / "rows.parquet", views, labels, id=[f"sample{index}" for index in range(len(labels))])
    assert main(f"train --data {data} --out {tmp_path}/run --local".split()) == 0
    issues, report = pd.read_csv(tmp_path / "run/label_issues.csv"), (tmp_path / "run/report.html").read_text()
    assert set(issues["id"][issues["is_issue"]]) == {f"sample{row}" for row in CHANGED_ROWS}
    section = report.split("Which labels may be wrong?")[-1].split("<h2")[0]
    assert all(f">{row}<" in section for row in CHANGED_ROWS) and "sample150" not in report
