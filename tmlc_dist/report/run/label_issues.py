"""The section on labels that are probably wrong. It shows no ids, since a report is meant to be shared."""

import pyarrow as pa

from tmlc_dist.report.formatting import format_count, format_percent
from tmlc_dist.report.page import Block
from tmlc_dist.report.tables import Table

MAX_LISTED_ROWS = 10


def build_blocks(scores: pa.Table) -> list[Block]:
    """`scores` is label_issues.csv, which is sorted by descending score."""
    issues = scores.filter(scores["is_issue"])
    summary = (
        f"Of {format_count(len(scores), 'row')} scored without their own label, {len(issues) or 'none'} "
        f"probably {'have' if len(issues) > 1 else 'has'} a wrong one. label_issues.csv has their ids, and tmlc audit "
        "checks every row."
    )
    rows = [
        [str(row["row"]), row["label"], row["suggested_label"], format_percent(row["score"])]
        for row in issues.slice(0, MAX_LISTED_ROWS).to_pylist()
    ]
    header = ["Row, from 0", "Label", "Suggested", "Probability of a wrong label"]
    return [summary, Table("The most suspect labels.", header, rows, 3)] if rows else [summary]
