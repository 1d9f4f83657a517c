import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from tests.support import make_views, write_table
from tmlc_dist.cli import main
from tmlc_dist.metrics.curves import compute_risk_coverage_curve
from tmlc_dist.metrics.intervals import compute_auroc_interval
from tmlc_dist.report.charts import truncate_labels
from tmlc_dist.report.run.abstention import _describe_review_threshold
from tmlc_dist.report.tables import Cell, Table, format_mean_std
from tmlc_dist.support.spreadsheet import write_csv
from tmlc_dist.workflows.reporting import write_report

UNSAFE_LABELS = ["<script>alert(1)</script>", r"$\frac{", '" onload="x', "=1+1", "稀有 {{ 7*7 }}"]


class ParsedReport(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.html = (directory / "report.html").read_text(encoding="utf-8")
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def train_run(tmp_path, views, labels, *flags):
    data, run_directory = write_table(tmp_path / "rows.parquet", views, labels), tmp_path / "run"
    arguments = ["--data", data, "--out", run_directory, "--recipe", "paper", "--epochs", "3,2", *flags]
    assert main(["train", "--local", *map(str, arguments)]) == 0
    return run_directory


def test_report_shows_metrics_and_escapes_labels(tmp_path):
    views, codes = make_views([40, 20, 10, 10, 1])
    run_directory = train_run(tmp_path, {"<img src=x>": views["a"], "=2+2": views["b"]}, np.array(UNSAFE_LABELS)[codes])
    features = [
        {"view": "=2+2", "feature": f"<i>{n}", "class": "=1+1", "importance": n, "stability": 1} for n in range(30)
    ]
    write_csv(f"{run_directory}/importance.csv", list(features[0]), features)
    write_report(str(run_directory))

    page, metrics = ParsedReport(run_directory), json.loads((run_directory / "metrics.json").read_text())
    low, high = metrics["balanced_accuracy_interval"]
    order = [f"{metrics['balanced_accuracy']:.1%}", f"{low:.1%} to {high:.1%}", "logistic baseline", "On which classes"]
    positions = [page.text.index(text) for text in [*order, "distrust", "What matters", "Stability", "Learning curve"]]
    assert positions == sorted(positions)
    assert all(name in page.text for name in [*UNSAFE_LABELS, "<img src=x>", "<i>29"]) and "<i>5" not in page.text
    assert not {"script", "img", "link", "iframe", "i"} & set(page.tags) and "'=" not in page.text
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert "There is no test row of “稀有" in page.text and "undefined" not in page.text and "medium" not in page.text

    plots = sorted((run_directory / "plots").glob("*.svg"))
    assert len(plots) == page.tags.count("svg") == 8
    for plot in plots:
        assert not [node for node in ElementTree.parse(plot).iter() if node.tag.endswith(("script", "img"))]
        plot_data = pd.read_csv(plot.with_suffix(".csv"), dtype=str)
        assert len(plot_data) and not plot_data.stack().dropna().str.startswith("=").any()
    recalls = [item["recall"] for item in metrics["classes"] if item["rows"]]
    assert sorted(pd.read_csv(run_directory / "plots/recall.csv").recall) == pytest.approx(sorted(recalls))


def test_report_size_is_bounded_for_1000_classes(tmp_path):
    page = ParsedReport(train_run(tmp_path, *make_views([4] * 10 + [3] * 990), "--epochs", "1,0"))
    assert "The most frequent confusions" in page.text and "recall in the tail" in page.text
    assert 1000 < page.tags.count("tr") < 1300 and len(page.html) < 800_000


def test_report_omits_accuracy_without_test_rows(tmp_path):
    text = ParsedReport(train_run(tmp_path, *make_views([30, 10]), "--holdout", "0")).text
    assert "No rows were held out" in text and "balanced accuracy" not in text and "Learning curve" in text


def describe_threshold(confidence, errors):
    correct, groups = ~np.isin(np.arange(len(confidence)), errors), np.arange(len(confidence))
    metrics = {"rows": len(correct), "errors": len(errors)}
    metrics["risk_coverage"] = compute_risk_coverage_curve(confidence, correct, np.ones(len(correct)))
    return _describe_review_threshold(
        metrics | {"error_auroc_interval": compute_auroc_interval(confidence, correct, groups)}
    )


def test_review_threshold_requires_significance():
    assert "Check" not in describe_threshold(np.linspace(0.5, 0.99, 44), [3, 30])  # one error against one
    assert "Of the 40 such test rows, 20 are wrong (50.0%), against 1 of the other 160" in describe_threshold(
        np.linspace(0.5, 0.99, 200), [*range(0, 40, 2), 100]
    )
    saturated = np.r_[np.linspace(0.4, 0.9, 20), np.linspace(0.9999, 1, 180)]
    assert "a confidence under 82.1%. Of the 16 such" in describe_threshold(saturated, list(range(12)))


def test_report_failure_preserves_model(tmp_path, capsys):
    run_directory = train_run(tmp_path, *make_views([30, 10]))
    (run_directory / "report.html").unlink()
    (run_directory / "report.html" / "subdirectory").mkdir(parents=True)
    train_run(tmp_path, *make_views([30, 10]), "--resume")
    assert "No report.html was written" in capsys.readouterr().err and (run_directory / "model" / "model.json").exists()


def test_tables_escape_markup():
    table = Table("50% & more", ["Name", "x"], [["[a]|b_\\input{c}\n<i>", Cell("1.00 ± 0.50", strong=True)]])
    assert table.to_markdown().splitlines()[-1] == r"| \[a\]\|b\_\\input{c} \<i\> | **1.00 ± 0.50** |"
    assert table.to_text().endswith(" | **1.00 ± 0.50**")
    row = r"{[}a]\textbar{}b\_\textbackslash{}input\{c\} \textless{}i\textgreater{} & \textbf{1.00 $\pm$ 0.50} \\"
    assert row in table.to_latex().splitlines() and r"\caption{50\% \& more}" in table.to_latex()


@pytest.mark.parametrize(("values", "text"), [([0.5, None, 0.7], "60.00 ± 14.14"), ([0.5], "50.00"), ([None], "–")])
def test_format_mean_std(values, text):
    assert format_mean_std(values) == text


def test_truncated_labels_are_unique():
    assert truncate_labels(["cat", "caterpillar tracks"]) == ["cat", "caterpillar…"]
    assert truncate_labels(["product/category/0", "product/category/19"]) == ["…0", "…19"]
    assert truncate_labels(["carcinoma type A", "carcinoma type B", "none"]) == [
        "1. carcinom…",
        "2. carcinom…",
        "3. none",
    ]
