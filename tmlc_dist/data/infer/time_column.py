"""Inference of the time column: the time of each row's event, by which the splits are ordered."""

import re

import numpy as np

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.infer.groups import count_class_mismatches
from tmlc_dist.data.infer.labels import encode_keys, encode_row_labels
from tmlc_dist.data.names import find_name_indices, format_list, match_patterns
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.spec import NONE, ReadOptions, to_string_list
from tmlc_dist.data.splitting.event_times import find_time_columns, read_ordering_times
from tmlc_dist.data.splitting.time_order import find_split_obstacle
from tmlc_dist.data.times import SECONDS_PER_DAY
from tmlc_dist.errors import DataError

# Dates that describe a person or a contract. The values alone cannot reveal those of children, or of a short contract.
_ATTRIBUTE_NAME = re.compile(
    r"birth|born|bday|geburt|geboorte|naissance|nacimiento|nasci|death|expir|deadline|(^|[\W_])(do[bd]|due)($|[\W_])",
    re.I,
)
_NUMERIC_TIME_NAME = re.compile(
    r"(.*[_. -])?((date)?time(stamp)?|date|ts|epoch|(creat|updat)ed(_at)?)(_?(m?s|utc))?", re.I
)
# yyyymmdd, and Unix times from 1990 to 2100 in seconds and in milliseconds
_NUMERIC_TIME_RANGES = ((19_000_101, 21_001_231), (6.3e8, 4.1e9), (6.3e11, 4.1e12))
_MIN_KNOWN_FRACTION, _MIN_DISTINCT_TIMES = 0.9, 3
_MAX_EVENT_SPREAD = 10 * 365 * SECONDS_PER_DAY  # interquartile range; adults' birth dates have about twice that
_MIN_SORTED_SCORE = 0.9
_MAX_ENTITY_MISMATCH_RATIO = 0.1  # observed / expected mismatches, below which the class belongs to the group


def infer_time_column(name: str, tables: list[AnnotatedTable], options: ReadOptions, schema: Schema | None) -> None:
    """Set `time` in at most one of `tables`. A date stays a feature; a number, which only grows, does not."""
    if options.time == NONE or (not options.time and any(annotated.spec.time == NONE for annotated in tables)):
        return
    if not _apply_explicit_time(name, tables, options, schema) and not schema:
        _select_event_time(tables, options)
    for annotated in tables:
        if annotated.time and annotated.time in annotated.get_unassigned_columns():
            annotated.exclude_columns([annotated.time] * (annotated.table.kinds[annotated.time] == "number"))


def _apply_explicit_time(name: str, tables: list[AnnotatedTable], options: ReadOptions, schema: Schema | None) -> bool:
    """Apply the flag, or else the spec, or else the role that a file declares. Return whether any is set."""
    references = [options.time or annotated.spec.time or annotated.table.roles.get("time") for annotated in tables]
    for annotated, reference in zip(tables, references, strict=True):
        columns = [column for column, kind in annotated.table.kinds.items() if kind != "vector"]
        if reference and (index := find_name_indices([reference], columns)[0]) is not None:
            annotated.time = columns[index]
            return True
    if (missing := next(filter(None, references), None)) and not schema:
        columns = [column for annotated in tables for column in annotated.table.kinds]
        raise DataError(f"{name} has no column {missing!r} for --time. Its columns are {format_list(columns, 20)}.")
    return bool(missing)


def _select_event_time(tables: list[AnnotatedTable], options: ReadOptions) -> None:
    """Among several event times, take the one that best follows the order of the rows, and then the first."""
    if (label_table := next((annotated for annotated in tables if annotated.label), None)) is None:
        return
    candidates = []
    for annotated in (annotated for annotated in tables if not annotated.joins_on and not annotated.spec.is_complete):
        for column in _list_candidate_columns(annotated, options):
            times = read_ordering_times(annotated.table, column, annotated.spec.date_order, strict=False)
            if (score := _score_event_time(times, annotated.table.kinds[column] == "number")) is None:
                continue
            classes = encode_row_labels(annotated, label_table)
            is_valid = (classes >= 0) & ~np.isnan(times)
            if obstacle := find_split_obstacle(times[is_valid], classes[is_valid]):
                annotated.notes.append(f"The splits are not ordered by {column!r}, because {obstacle}.")
            else:
                candidates.append((score, annotated, column))
    if candidates:
        _, annotated, column = max(candidates, key=lambda candidate: candidate[0])
        annotated.time = column


def _list_candidate_columns(annotated: AnnotatedTable, options: ReadOptions) -> list[str]:
    table = annotated.table
    excluded = {
        annotated.label,
        *match_patterns([*options.ignore, *to_string_list(annotated.spec.ignore)], table.kinds),
    }
    columns = [column for column in table.kinds if column not in excluded]
    numeric = [c for c in columns if table.kinds[c] == "number" and _NUMERIC_TIME_NAME.fullmatch(c)]
    return [c for c in find_time_columns(table, columns) + numeric if not _ATTRIBUTE_NAME.search(c)]


def _score_event_time(times: np.ndarray, is_numeric: bool) -> float | None:
    """Return 0, or up to 1 for `times` that follow the order of the rows; or None if they are not times of events."""
    known = times[~np.isnan(times)]
    if len(known) < _MIN_KNOWN_FRACTION * len(times) or len(np.unique(known)) < _MIN_DISTINCT_TIMES:
        return None
    order_score = abs(np.corrcoef(np.searchsorted(np.sort(known), known), np.arange(len(known)))[0, 1])
    score = round(float(order_score), 1) * bool(order_score > 0.5)
    if is_numeric:
        return score if any(low <= known.min() and known.max() <= high for low, high in _NUMERIC_TIME_RANGES) else None
    if np.abs(known).max() <= 2 * SECONDS_PER_DAY:  # times of day
        return None
    has_clock_times = len(np.unique(known % SECONDS_PER_DAY)) > 2  # a time zone with summer time gives two
    spread = np.subtract(*np.quantile(known, [0.75, 0.25]))
    return score if has_clock_times or spread <= _MAX_EVENT_SPREAD or order_score >= _MIN_SORTED_SCORE else None


def drop_group_of_recurring_events(tables: list[AnnotatedTable], label_table: AnnotatedTable) -> None:
    """With a time column, unset an inferred group whose rows have classes of their own, as a card's payments do.

    The model is used on later events of known entities, so the splits must contain those. A group that determines the
    class stays, since its later rows would only test memorization. So does any group beside a predefined split.
    """
    if not any(annotated.time for annotated in tables) or any(t.split or t.spec.part for t in tables):
        return
    for annotated in tables:
        if not (column := annotated.group) or "group" in annotated.fixed_roles:
            continue
        groups, classes = encode_keys(annotated.get_values(column).tolist()), encode_row_labels(annotated, label_table)
        is_valid = (groups >= 0) & (classes >= 0)
        expected, observed = count_class_mismatches(groups[is_valid], classes[is_valid])
        if observed > _MAX_ENTITY_MISMATCH_RATIO * expected:
            annotated.group = None
            annotated.ignored += [column] * (
                column in annotated.table.kinds and column not in annotated.explicit_features
            )
            annotated.notes = [note for note in annotated.notes if "--group none" not in note]
            annotated.notes.append(
                f"The values of {column!r} recur over time with different classes, so their later rows are tested too. "
                f"To test on new ones only, pass --group {column!r}."
            )
