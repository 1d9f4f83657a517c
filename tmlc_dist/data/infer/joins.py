"""Inference of how tables are joined: by id, by foreign key or by position. An ambiguous join raises DataError."""

import re
from collections import Counter
from itertools import combinations, permutations

from tmlc_dist.data.annotated_table import AnnotatedTable, format_sheet_hint
from tmlc_dist.data.infer.ids import (
    MIN_EVIDENCE_ROWS,
    MIN_ID_DISTINCT_RATIO,
    compute_distinct_ratio,
    get_distinct_values,
    has_majority_overlap,
    select_outer_columns,
)
from tmlc_dist.data.names import (
    GROUP,
    ID,
    INDEX,
    OTHER_ID,
    TEXT_NAME,
    filter_by_role,
    format_list,
    match_patterns,
    normalize_name,
)
from tmlc_dist.data.spec import NONE, ReadOptions
from tmlc_dist.data.values import is_row_counter
from tmlc_dist.errors import DataError

_ID_OR_TIME = re.compile(rf"{ID.pattern}|{OTHER_ID.pattern}|time(stamp)?")  # keys that may be fractional


def infer_joins(tables: list[AnnotatedTable], options: ReadOptions) -> None:
    """Given each table's id, set the foreign keys and choose between joining by id and aligning by position."""
    _infer_foreign_keys(tables)
    for annotated in tables if options.id == NONE else ():
        annotated.ignored += [annotated.id] if annotated.id else []
        annotated.id = annotated.joins_on = None
    id_names = [annotated.id for annotated in tables if annotated.id and not annotated.id.isdigit()]
    for annotated in tables:
        _reject_long_format(annotated)
        annotated.exclude_columns(match_patterns(id_names, annotated.get_role_candidates()))
    if len(sample_tables := [annotated for annotated in tables if not annotated.joins_on]) > 1:
        _resolve_join_mode(sample_tables, options)


def _infer_foreign_keys(tables: list[AnnotatedTable]) -> None:
    """Set `joins_on` of a parent table, such as patients, to the column of a child table that references its ids."""
    for parent, child in permutations(tables, 2):
        key = parent.id
        if not key or key.isdigit() or filter_by_role(INDEX, [key]) or parent.joins_on or child.joins_on:
            continue
        parent_ids = get_distinct_values(parent, key)
        child_ids = get_distinct_values(child, child.id) if child.id else set()
        if has_majority_overlap(parent_ids, child_ids) and not filter_by_role(GROUP, [key]):
            continue  # both tables list the same samples
        foreign_keys = [column for column in match_patterns([key], child.table.kinds) if column != child.id]
        if not foreign_keys and child.group and not parent_ids & child_ids:
            foreign_keys = [child.group]
        if foreign_keys and parent_ids & get_distinct_values(child, foreign_keys[0]):
            parent.joins_on = foreign_keys[0]
            child.exclude_columns([column for column in foreign_keys if column in child.get_unassigned_columns()])


def _reject_long_format(annotated: AnnotatedTable) -> None:
    """Raise DataError if each row is one measurement: the key repeats, and is unique together with a text column."""
    table, key, unassigned = annotated.table, annotated.id or annotated.group, annotated.get_unassigned_columns()
    numeric = [column for column in unassigned if table.kinds[column] == "number"]
    has_value_column = len(numeric) == 1 and (annotated.id or match_patterns(["value*"], numeric))
    if not key or not has_value_column or compute_distinct_ratio(annotated, key) > 0.5:
        return
    for column in (column for column in unassigned if table.kinds[column] in ("text", "category")):
        pairs = zip(annotated.get_values(key).tolist(), annotated.get_values(column).tolist(), strict=True)
        if len(set(pairs)) == table.n_rows:
            raise DataError(
                f"{table.name} is a long table, with one row for each {key!r} and {column!r}. It must be pivoted to "
                f"one row per sample, as by pandas' pivot(index={key!r}, columns={column!r}, values={numeric[0]!r})."
            )


def _resolve_join_mode(tables: list[AnnotatedTable], options: ReadOptions) -> None:
    """Keep the ids if every table has some. Otherwise align by position, unless a column contradicts that."""
    ids = {annotated: annotated.get_values(annotated.id) for annotated in tables if annotated.id}
    indexed = [annotated for annotated in ids if filter_by_role(INDEX, [annotated.id or ""])]
    default_indexed = [t for t in indexed if is_row_counter(ids[t]) and "id" not in t.fixed_roles]
    # A default index is an id if another table's index is a selection from it.
    has_selection = len(default_indexed) < len(ids) and all(t in indexed and ids[t].dtype.kind in "iu" for t in ids)
    if len(ids) == len(tables) and (not default_indexed or has_selection):
        if default_indexed and len({annotated.table.n_rows for annotated in tables}) == 1:
            reordered = next(annotated for annotated in ids if annotated not in default_indexed)
            raise DataError(
                f"The row names of {reordered.table.name} are shuffled or selected, and those of "
                f"{default_indexed[0].table.name} only count its rows, as after reset_index. Pass --id none to pair "
                "the rows by position, or --id index to pair them by name."
            )
        return
    if options.id != NONE:
        _require_same_group_order([annotated for annotated in tables if "id" not in annotated.fixed_roles])
    for annotated in default_indexed:
        annotated.ignored.append(annotated.id or "")
        annotated.id = None
    # A single-column --label-file cannot have ids, so passing it requests alignment by position.
    positional = [t for t in tables if t.spec.holds == "labels" and options.label_file and len(t.table.kinds) == 1]
    without_ids = [t.table.name for t in tables if not t.id and t.spec.id != NONE and t not in positional]
    if without_ids and (keyed := next((annotated for annotated in ids if not is_row_counter(ids[annotated])), None)):
        row_counts = ", ".join(f"{annotated.table.name} has {annotated.table.n_rows:,}" for annotated in tables)
        raise DataError(
            f"{keyed.table.name} has ids in {keyed.id!r}, but {format_list(without_ids)} has none to join on (rows: "
            f"{row_counts}). Name the column with --id, or pass --id none if all rows are in the same order. If a flag "
            "such as --skip-lines applies to only one file, set it in a spec (`tmlc inspect --write-spec`)."
            + format_sheet_hint(tables)
        )
    if options.id != NONE and any(annotated.spec.id != NONE for annotated in tables):
        _require_same_row_order(tables)


def _require_same_group_order(tables: list[AnnotatedTable]) -> None:
    columns = [(t, column) for t in tables for column in t.filter_non_fractional(filter_by_role(GROUP, t.table.kinds))]
    for (first, column), (second, other_column) in combinations(columns, 2):
        has_same_name = normalize_name(column) == normalize_name(other_column)
        if has_same_name and _read_strings(first, column) != _read_strings(second, other_column):
            raise DataError(
                f"{first.table.name} and {second.table.name} list {column!r} in different orders, and it repeats, so "
                "it does not identify the samples. Give both a column of sample ids (--id)."
            )


def _require_same_row_order(tables: list[AnnotatedTable]) -> None:
    """Raise DataError if columns of two tables hold the same values in different orders."""
    outer_columns = {
        t: [
            column
            for column in select_outer_columns(t.get_role_candidates())
            if not filter_by_role(TEXT_NAME, [column])
        ]
        for t in tables
        if t.table.has_names
    }
    name_counts = Counter(normalize_name(column) for columns in outer_columns.values() for column in columns)
    first_occurrences: dict[object, tuple[AnnotatedTable, str, list[str]]] = {}
    for annotated, columns in outer_columns.items():
        table, has_evidence = annotated.table, annotated.table.n_rows >= MIN_EVIDENCE_ROWS
        # Most numeric columns are measurements, which their first rows suffice to rule out.
        keys = [column for column in columns if table.kinds[column] != "number"] + [
            column
            for column in columns
            if has_evidence
            and table.kinds[column] == "number"
            and name_counts[normalize_name(column)] > 1
            and not column.isdigit()
            and table.estimate_distinct_ratio(column) >= MIN_ID_DISTINCT_RATIO
            and (filter_by_role(_ID_OR_TIME, [column]) or not table.has_fractions(column))
        ]
        table.register_columns(keys)
        for column in keys:
            values = _read_strings(annotated, column)
            is_distinct = has_evidence and compute_distinct_ratio(annotated, column) >= MIN_ID_DISTINCT_RATIO
            signature = (None if is_distinct else normalize_name(column), frozenset(Counter(values).items()))
            other, other_column, other_values = first_occurrences.setdefault(signature, (annotated, column, values))
            if other is not annotated and other_values != values:
                raise DataError(
                    f"{other_column!r} in {other.table.name} and {column!r} in {table.name} hold the same values in "
                    "different orders, so the rows may be different samples. Give the tables one column of sample ids "
                    "(--id), or pass --id none if all rows are in the same order."
                )


def _read_strings(annotated: AnnotatedTable, column: str) -> list[str]:
    return list(map(str, annotated.get_values(column).tolist()))
