"""The paper's tables with the published results, and the report that contains them and the figures."""

from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean, median

from tmlc_dist.report import comparison, paper_figures
from tmlc_dist.report.charts import Chart
from tmlc_dist.report.findings import Findings, FitRecords, format_trial_counts, group_records
from tmlc_dist.report.formatting import join_phrases
from tmlc_dist.report.page import Section, write_page
from tmlc_dist.report.sweep import build_failure_sections
from tmlc_dist.report.tables import Cell, Table, format_mean_std
from tmlc_dist.support import storage

MAX_SHORTFALL = 2.0  # percentage points below a published result that count as not reproduced
_VARIANT_DESCRIPTIONS = {
    "tmlc": "the default recipe",
    "tmlc-paper": "the published method",
    "tmlc-v1": "the published method without pseudo-rows",
    "tmlc-v2": "the published method with random weights for the parents of pseudo-rows",
}
_BOLD_LEGEND = f"Bold: ahead of every other method in a paired test, p < {comparison.SIGNIFICANCE_LEVEL:g}"
_SELECTION_BIAS_NOTE = (
    "The published results come from other splits, and TMLC's released code reports its best epoch on the test rows, "
    "which are also used for scaling. That favours it most where the test set is small. How the paper configured the "
    "other methods is not known."
)


def write_reproduction(directory: str, findings: Findings, live: bool) -> list[Table]:
    """Write the report and, unless `live`, each table and figure as files. Return the tables."""
    changes = [f"{text}." for text in _describe_changed_settings(list(chain(*findings.rows.values())))]
    summary = [*_describe_best_methods(findings), _describe_protocol(findings), *changes, *findings.omissions]
    summary += _describe_discrepancies(findings)
    sections = [Section("Summary", summary), *build_failure_sections(findings.failures)]
    tables = []
    for name, records in findings.rows.items():
        if not records:
            continue
        title, builders = _EXPERIMENTS[name]
        blocks = {file: build_block(records, findings) for file, build_block in builders.items()}
        blocks = {file: block for file, block in blocks.items() if not isinstance(block, Table) or block.rows}
        sections.append(Section(title, list(blocks.values())))
        tables += [block for block in blocks.values() if isinstance(block, Table)]
        for file, block in () if live else blocks.items():
            if isinstance(block, Table):
                files = {"md": block.to_markdown().encode(), "tex": block.to_latex().encode()}
            else:
                files = {file_format: block.render_image(file_format) for file_format in ("pdf", "png")}
                block.write_data(f"{directory}/{file}.csv")
            for suffix, content in files.items():
                storage.write_bytes(f"{directory}/{file}.{suffix}", content)
    subtitle = f"{', '.join(findings.published)} · {findings.finished:,} of {findings.planned:,} fits"
    write_page(directory, "The experiments of the TMLC paper", f"{subtitle}{' · running' * live}", sections, live)
    return tables


def _describe_protocol(findings: Findings) -> str:
    datasets_by_split: dict[str, list[str]] = {}
    for dataset, split in findings.splits.items():
        datasets_by_split.setdefault(split, []).append(dataset)
    sentences = [f"On {', '.join(names)}, {split}" for split, names in datasets_by_split.items()]
    thinned = f"The training rows are thinned with decay {findings.decay:g}"
    sentences.append(thinned if findings.decay else "The classes keep their natural sizes")
    sentences.append("All methods get the same rows and are scored once, when training has ended")
    names = {row["method"]: row["name"] for records in findings.rows.values() for row in records}
    sentences += [f"{names[method]} is {text}" for method, text in _VARIANT_DESCRIPTIONS.items() if method in names]
    return f"{'. '.join(sentences)}."


def _describe_best_methods(findings: Findings) -> list[str]:
    lines = []
    for dataset, records in group_records(findings.rows.get("table1", []), "dataset").items():
        best, comparisons = _compare_with_best(records)
        if not comparisons:
            continue
        tied = [name for name, result in comparisons.items() if not comparison.is_significant_gain(result)]
        if tied:
            conclusion = f"but its lead over {join_phrases(tied, len(tied))} could be chance"
        else:
            conclusion = "and a paired test supports its lead over every other method"
        lines.append(f"On {dataset}, {best} has the highest balanced accuracy, {conclusion}.")
    return lines


def _compare_with_best(records: FitRecords) -> tuple[str, dict[str, tuple[float, float]]]:
    """Return the best method by balanced accuracy on one data set, and its difference and p-value per other method."""
    methods = group_records(records, "name")
    best = comparison.find_best_method(methods, "balanced_accuracy")
    best_fits = methods.pop(best)
    results = {name: comparison.compare_methods(best_fits, fits, "balanced_accuracy") for name, fits in methods.items()}
    return best, {name: result for name, result in results.items() if result}


def _describe_discrepancies(findings: Findings) -> list[str]:
    lines = []
    for table, metric in (("table1", "balanced_accuracy"), ("table2", "accuracy")):
        compared = [
            (f"{records[0]['name']} on {dataset}", 100 * fmean(row[metric] for row in records), published[0])
            for (dataset, method), records in group_records(findings.rows.get(table, []), "dataset", "method").items()
            if (published := findings.published[dataset][table].get(method))
        ]
        shortfalls = [
            f"{label} ({measured:.1f} against {published:.1f})"
            for label, measured, published in compared
            if measured < published - MAX_SHORTFALL
        ]
        if text := "; ".join(shortfalls):
            lines.append(f"Not reproduced in Table {table[-1]}, by more than {MAX_SHORTFALL:g} points: {text}.")
        elif compared:
            lines.append(f"No result in Table {table[-1]} is over {MAX_SHORTFALL:g} points below the published one.")
    lines += [_SELECTION_BIAS_NOTE] if lines else []
    inverted = [
        f"{method} on {dataset}"
        for (dataset, method), records in group_records(findings.rows.get("figure2", []), "dataset", "name").items()
        if fmean(row["noise"][-1]["auroc"] for row in records) < 0.5
    ]
    if inverted:
        lines.append(
            f"Figure 2 comes out reversed for {'; '.join(inverted)}: noise lowers the uncertainty, where the paper "
            "shows it rising. A linear layer's evidence grows with the size of its input."
        )
    return lines


def _build_result_cells(records: FitRecords, metric: str) -> dict[tuple[str, str], Cell]:
    """Return cells by (data set, method), with each data set's significant winner in bold."""
    cells = {}
    for dataset, subset in group_records(records, "dataset").items():
        methods = group_records(subset, "method")
        winner = comparison.find_significant_winner(methods, metric)
        for method, fits in methods.items():
            cells[dataset, method] = Cell(format_mean_std(row[metric] for row in fits), strong=method == winner)
    return cells


def _get_display_names(records: FitRecords) -> dict[str, str]:
    """Return each method's display name, ordered as in the data set with the most fits."""
    subsets = sorted(group_records(records, "dataset").values(), key=len, reverse=True)
    return {row["method"]: row["name"] for subset in subsets for row in subset}


def _describe_aggregation(records: FitRecords, has_paired_test: bool = True) -> str:
    trials = format_trial_counts(group_records(records, "dataset", "method"))
    bold = [_BOLD_LEGEND] if has_paired_test and len(_get_display_names(records)) > 1 else []
    return ". ".join([f"mean ± standard deviation of {trials}", *bold, *_describe_changed_settings(records)])


def _describe_changed_settings(records: FitRecords) -> list[str]:
    changed = ", ".join(dict.fromkeys(setting for row in records for setting in row.get("changed", ())))
    return [f"TMLC's variants ran with changed settings: {changed}"] if changed else []


def _build_table1(records: FitRecords, findings: Findings) -> Table:
    results, header = _build_result_cells(records, "balanced_accuracy"), ["Method"]
    lines: dict[str, list[str | Cell]] = {method: [name] for method, name in _get_display_names(records).items()}
    for dataset in group_records(records, "dataset"):
        published = {method: pair for method, pair in findings.published[dataset]["table1"].items() if method in lines}
        header += [dataset, "published"] if published else [dataset]
        for method, line in lines.items():
            line.append(results.get((dataset, method), "–"))
            if published:
                line.append("{:.2f} ± {:.2f}".format(*published[method]) if method in published else "–")
    training = "long-tailed training" if findings.decay else "training on the natural class sizes"
    caption = f"Balanced accuracy (%) after {training}: {_describe_aggregation(records)}."
    return Table(caption, header, list(lines.values()))


def _build_paired_test_table(records: FitRecords, findings: Findings) -> Table:
    lines = []
    for dataset, subset in group_records(records, "dataset").items():
        best, comparisons = _compare_with_best(subset)
        for name, (difference, p) in sorted(comparisons.items(), key=lambda item: item[1]):
            lines.append([dataset, best, name, f"{100 * difference:.2f}", f"{p:.3f}" if p >= 0.001 else "< 0.001"])
    caption = "The leader's gain in balanced accuracy on the same test rows, and the p-value of a paired test."
    return Table(caption, ["Data set", "Leader", "Against", "Gain in points", "p"], lines, labels=3)


def _build_fit_time_table(records: FitRecords, findings: Findings) -> Table:
    datasets = list(group_records(records, "dataset"))
    seconds = {
        key: f"{median(row['fit_seconds'] for row in subset):.2f}"
        for key, subset in group_records(records, "dataset", "method").items()
    }
    names = _get_display_names(records)
    lines = [[name, *(seconds.get((dataset, method), "–") for dataset in datasets)] for method, name in names.items()]
    return Table("Processor seconds of one fit: the median over the trials.", ["Method", *datasets], lines)


def _make_table_builder(name: str, caption: str, columns: dict[str, str]) -> Callable[[FitRecords, Findings], Table]:
    def build_table(records: FitRecords, findings: Findings) -> Table:
        results = [_build_result_cells(records, metric) for metric in columns.values()]
        published = {key: findings.published[key[0]][name].get(key[1]) for key in results[0]}
        has_published, names = any(published.values()), _get_display_names(records)
        lines: list[Sequence[str | Cell]] = []
        for key, values in published.items():
            published_text = " / ".join(f"{x:.2f}" for x in values or ()) or "–"
            lines.append([key[0], names[key[1]], *(cells[key] for cells in results), *[published_text] * has_published])
        header = ["Data set", "Method", *columns, *["Published"] * has_published]
        return Table(f"{caption}: {_describe_aggregation(records)}.", header, lines, labels=2)

    return build_table


def _build_noise_table(records: FitRecords, findings: Findings) -> Table:
    levels = range(1, len(records[0]["noise"]))
    lines = [
        [*key, *(format_mean_std([row["noise"][level]["auroc"] for row in subset], scale=1) for level in levels)]
        for key, subset in group_records(records, "dataset", "name").items()
    ]
    header = ["Data set", "Method", *(f"σ = {records[0]['noise'][level]['sigma']:g}" for level in levels)]
    caption = "AUROC of the uncertainty for telling noisy rows from clean ones, where 0.5 is blind"
    return Table(f"{caption}: {_describe_aggregation(records, has_paired_test=False)}.", header, lines, labels=2)


def _make_figure_builder(plot_figure: Callable[[FitRecords], Chart]) -> Callable[[FitRecords, Findings], Chart]:
    return lambda records, findings: plot_figure(records)


_build_table2 = _make_table_builder(
    "table2",
    "Accuracy (%) after training without thinning",
    {"Normal": "accuracy", "Conflictive": "conflictive_accuracy"},
)
_build_table3 = _make_table_builder(
    "table3",
    "Mean recall (%) of the 3 largest classes, the next 5 and the rest",
    {"Head": "head_accuracy", "Medium": "medium_accuracy", "Tail": "tail_accuracy"},
)
# By experiment: its heading, and the builder of each output by file name.
_EXPERIMENTS: dict[str, tuple[str, dict[str, Callable[[FitRecords, Findings], Table | Chart]]]] = {
    "table1": (
        "Table 1: balanced accuracy",
        {"table1": _build_table1, "table1_tests": _build_paired_test_table, "table1_seconds": _build_fit_time_table},
    ),
    "table2": ("Table 2: conflicting views", {"table2": _build_table2}),
    "table3": ("Table 3: head, medium and tail", {"table3": _build_table3}),
    "figure2": (
        "Figure 2: uncertainty under noise",
        {"figure2": _make_figure_builder(paper_figures.plot_noise_uncertainty), "figure2_auroc": _build_noise_table},
    ),
    "figure3": ("Figure 3: decay rates", {"figure3": _make_figure_builder(paper_figures.plot_decay_rates)}),
    "figure4": ("Figure 4: neighbours", {"figure4": _make_figure_builder(paper_figures.plot_neighbor_counts)}),
    "figure5": ("Figure 5: joint evidence", {"figure5": _make_figure_builder(paper_figures.plot_evidence_embeddings)}),
    "figure6": ("Figure 6: class counts", {"figure6": _make_figure_builder(paper_figures.plot_class_counts)}),
}
