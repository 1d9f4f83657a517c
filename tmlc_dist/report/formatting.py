"""Formatting of numbers and labels for sentences and table cells. None is formatted as a dash."""

from collections.abc import Sequence

from tmlc_dist.report.charts import truncate_label

MISSING = "–"


def format_percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1%}"


def format_number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}"


def format_interval(interval: Sequence[float] | None) -> str:
    return MISSING if interval is None else f"{interval[0]:.1%} to {interval[1]:.1%}"


def format_points(difference: float) -> str:
    """Format a difference of two fractions in percentage points."""
    return f"{round(100 * difference, 1) + 0.0:.1f}".replace("-", "−")


def format_count(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def quote_label(name: object) -> str:
    return f"“{truncate_label(name, 40)}”"


def join_phrases(items: Sequence[str], max_items: int = 6, conjunction: str = "and") -> str:
    *leading, final = (
        items if len(items) <= max_items else [*items[: max_items - 1], f"{len(items) - max_items + 1:,} more"]
    )
    return f"{', '.join(leading)} {conjunction} {final}" if leading else final
