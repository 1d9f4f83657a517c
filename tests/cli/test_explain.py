"""`tmlc explain`, and the importance in a run's report."""

import numpy as np
import pandas as pd
import pytest

from tests.ensemble.explain.test_contributions import make_sentences
from tests.report.test_run_report import ParsedReport
from tests.support import run_tmlc
from tmlc_dist.cli import main

SCRIPT = "<script>alert(1)</script>"


def run_command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A table with text, a category that one row alone has, an unlabelled row and hostile names, and its run."""
    folder, (frame, labels) = tmp_path_factory.mktemp("explain"), make_sentences(75, 0)
    rng = np.random.default_rng(0)
    frame.loc[[3, 6], "message"] += " Zebediah"
    frame["=1+1"] = rng.normal(size=75) + 4 * (labels == "refund")
    frame[SCRIPT] = rng.normal(size=75) + 4 * (labels == "password")
    frame["site"] = ["rare", *rng.choice(["north", "south"], 74)]
    frame["label"] = pd.Series(labels).replace({"refund": "=2+2", "password": "<b>"}).mask(frame.index == 7)
    frame["id"] = [f"@{i}" for i in range(75)]
    frame.to_csv(data := folder / "rows.csv", index=False)
    assert run_command("train", "--data", data, "--out", folder / "run", "--folds", 3, "--local") == 0
    return folder / "run", data


def test_a_run_reports_importance_and_discloses_no_rare_word(trained):
    run, _ = trained
    table, page = pd.read_csv(run / "importance.csv"), ParsedReport(run)
    own = table[(table["class"] == "delivery") & (table.view == "message_words")].iloc[0]
    assert (own.feature, own.stability) == ("delivery", 1) and table.stability.min() == 0
    assert "zebediah" not in set(table.feature) and "site" in set(table.feature)
    assert all(text in page.text for text in ("Stability", SCRIPT, "=1+1")) and "script" not in page.tags


def test_the_files_add_up_and_names_stay_text(trained, tmp_path):
    run, data = trained
    assert run_command("explain", run, "--data", data, "--out", tmp_path, "--format", "csv", "--top", 0, "--local") == 0
    rows, lines, table = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("rows", "contributions", "importance"))
    assert list(rows.id) == [f"'@{i}" for i in range(75)] and "'=2+2" in set(rows.prediction)
    sums = lines.pivot_table("contribution", "id", "view", "sum").loc[rows.id].add_prefix("view_")
    np.testing.assert_allclose(sums, rows[sums.columns], atol=1e-4)
    np.testing.assert_allclose(rows.base + sums.sum(axis=1).to_numpy(), rows.score, atol=0.001)
    assert list(table.columns) == ["view", "feature", "class", "importance", "stability", "direction"]
    assert {"'=1+1", SCRIPT, "zebediah"} <= set(lines.feature)
    for file in tmp_path.rglob("*.csv"):
        assert not pd.read_csv(file, dtype=str).stack().dropna().str.match("[=@]").any()
    page = ParsedReport(tmp_path)
    assert SCRIPT in page.text and "'=" not in page.text and "<b>" in page.text and "script" not in page.tags


def test_nothing_is_overwritten_unasked(trained, tmp_path, capsys):
    run, data = trained
    flags = ["explain", run / "model", "--data", data, "--absent", "message", "--top", 2, "--local", "--out"]
    assert run_command(*flags, tmp_path, "--format", "csv") == 0
    assert run_command(*flags, tmp_path) == run_command(*flags, run, "--overwrite") == run_command(*flags, data) == 1
    errors = capsys.readouterr().err
    assert all(words in errors for words in ("pass --overwrite", "is a run", "is a file"))
    assert run_command(*flags, tmp_path, "--overwrite") == 0 and not (tmp_path / "rows.csv").exists()
    assert len(pd.read_parquet(tmp_path / "contributions.parquet")) == 150
    assert not pd.read_parquet(tmp_path / "rows.parquet").view_message_words.any()


def test_converted_text_is_explained_as_a_whole(trained, tmp_path, capsys):
    run, data = trained
    assert run_command("convert", data, "--out", tmp_path / "rows.parquet") == 0
    assert run_command("explain", run / "model", "--data", tmp_path / "rows.parquet", "--out", tmp_path / "out") == 0
    assert "its words cannot be named" in capsys.readouterr().err
    assert "(message as a whole)" in set(pd.read_csv(tmp_path / "out/importance.csv").feature)


@pytest.mark.ray
def test_ray_gives_the_same_files(trained, head, tmp_path):
    run, data = trained
    assert run_command("explain", run / "model", "--data", data, "--out", tmp_path / "here", "--local") == 0
    run_tmlc("explain", run / "model", "--data", data, "--out", tmp_path / "ray", env=head[1])
    for name, read in (("rows.parquet", pd.read_parquet), ("importance.csv", pd.read_csv)):
        here, there = (read(tmp_path / side / name) for side in ("here", "ray"))
        keys = list(here.columns[:3])
        pd.testing.assert_frame_equal(*(x.set_index(keys).sort_index() for x in (here, there)), atol=1e-3)
