"""The report of one training run or evaluation. Each section has a module in this package."""

import json

from tmlc_dist.report.formatting import format_count
from tmlc_dist.report.page import Section, write_page
from tmlc_dist.report.run import abstention, accuracy, classes, importance, label_issues, training
from tmlc_dist.report.run.results import Metrics, RunResults
from tmlc_dist.report.tables import Table


def write_run_report(directory: str, run: RunResults) -> None:
    summary, settings = run.metrics["training"], run.settings
    method = f"{settings['recipe']} recipe" if settings["method"] == "tmlc" else f"method {settings['method']}"
    facts = [
        summary["data"],
        format_count(sum(summary["rows"]), "training row"),
        format_count(len(summary["rows"]), "class"),
    ]
    write_page(directory, "Training run", " · ".join([*facts, method]), build_run_sections(run))


def write_evaluation_report(directory: str, subject: str, metrics: Metrics) -> None:
    """Write the report of `tmlc evaluate`, which has no sections on training."""
    run = RunResults(metrics, {})
    sections = _build_metric_sections(run, "No row is of a class that the model knows, so there is no accuracy.")
    sections.append(Section("What matters?", importance.build_blocks(run)))
    write_page(directory, "Evaluation", f"{subject} · {format_count(metrics['rows'], 'row')}", sections)


def _build_metric_sections(run: RunResults, empty_notice: str) -> list[Section]:
    if not run.metrics["rows"]:
        return [Section("How good is it?", [empty_notice])]
    return [
        Section("How good is it?", accuracy.build_blocks(run)),
        Section("On which classes?", classes.build_blocks(run)),
        Section("When should you distrust it?", abstention.build_blocks(run.metrics)),
    ]


def build_run_sections(run: RunResults) -> list[Section]:
    notice = "No rows were held out, so there is no accuracy to report. Measure the model with tmlc evaluate."
    settings = [[name, json.dumps(value, ensure_ascii=False)] for name, value in run.settings.items()]
    sections = _build_metric_sections(run, notice)
    if run.label_scores:
        sections.append(Section("Which labels may be wrong?", label_issues.build_blocks(run.label_scores)))
    return [
        *sections,
        *([Section("Which images are difficult?", run.galleries)] if run.galleries else []),
        Section("What matters?", importance.build_blocks(run)),
        Section("How was it trained?", training.build_blocks(run.metrics["training"])),
        Section("Settings", [Table("As resolved for this run.", ["Setting", "Value"], settings, 2)], folded=True),
    ]
