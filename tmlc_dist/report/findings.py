"""The results of a reproduction so far, in the form that its tables and figures read."""

from dataclasses import dataclass
from typing import Any

type FitRecords = list[dict[str, Any]]  # one per fit


@dataclass(frozen=True)
class Findings:
    rows: dict[str, FitRecords]  # by experiment
    published: dict[str, dict[str, dict[str, tuple[float, ...]]]]  # by data set, table and method
    splits: dict[str, str]  # by data set, a description of its test split
    decay: float
    omissions: list[str]  # one sentence per method excluded from an experiment, with the cause
    finished: int
    planned: int
    failures: dict[str, str]


def group_records(records: FitRecords, *keys: str) -> dict[Any, FitRecords]:
    """Group by the value of one key, or by a tuple for several keys, in order of first appearance."""
    groups: dict[Any, FitRecords] = {}
    for record in records:
        groups.setdefault(record[keys[0]] if len(keys) == 1 else tuple(record[key] for key in keys), []).append(record)
    return groups


def format_trial_counts(groups: dict[Any, FitRecords]) -> str:
    counts = sorted({len(records) for records in groups.values()})
    span = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    return f"{span} trial{'' if counts == [1] else 's'}"
