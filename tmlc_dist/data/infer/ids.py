"""Inference of each table's id column."""

import numpy as np

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.encoders.text import is_prose
from tmlc_dist.data.names import ID, INDEX, OTHER_ID, TEXT_NAME, filter_by_role, match_patterns, normalize_name
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.values import is_row_counter

MIN_ID_DISTINCT_RATIO = 0.8  # from this ratio of distinct values, a column is an id with duplicates, not a category
MIN_EVIDENCE_ROWS = 20  # with fewer rows, integer features could be distinct or equal by chance
type ColumnsByTable = dict[AnnotatedTable, list[str]]


def get_distinct_values(annotated: AnnotatedTable, column: str) -> set[str]:
    return set(map(str, annotated.get_values(column).tolist()))


def compute_distinct_ratio(annotated: AnnotatedTable, column: str) -> float:
    return len(set(annotated.get_values(column).tolist())) / annotated.table.n_rows


def has_majority_overlap[T](first: set[T], second: set[T]) -> bool:
    return 2 * len(first & second) > min(len(first), len(second))


def select_outer_columns(columns: list[str], count: int = 25) -> list[str]:
    """Return the first and last `count` columns, where annotations occur. Other columns could match by chance."""
    return list(dict.fromkeys(columns[:count] + columns[-count:]))


def filter_id_candidates(annotated: AnnotatedTable, columns: list[str]) -> list[str]:
    """Return those of `columns` that hold neither fractions nor free text."""
    columns = [column for column in annotated.filter_non_fractional(columns) if not filter_by_role(TEXT_NAME, [column])]
    return [column for column in columns if not is_prose(annotated.get_values(column))]


def get_edge_column(annotated: AnnotatedTable, position: int, schema: Schema | None) -> str | None:
    """Return the unassigned scalar column at `position` (0 or -1), unless it has to be a feature."""
    unassigned = [column for column in annotated.get_unassigned_columns() if not filter_by_role(INDEX, [column])]
    scalars = [column for column in unassigned if annotated.table.kinds[column] != "vector"]
    needs_features = not (annotated.label and annotated.spec.holds) and not annotated.mask
    if not scalars or (len(unassigned) < 2 and needs_features):
        return None
    stem, column = normalize_name(annotated.stem), scalars[position]
    if any(normalize_name(view.name) == stem and view.width == len(unassigned) for view in schema or ()):
        return None
    return None if column in annotated.explicit_features or annotated.table.has_fractions(column) else column


def infer_ids(tables: list[AnnotatedTable], schema: Schema | None) -> None:
    """Set the id of each table for which none is specified: by name, by a column that all share, or by content."""
    named_ids = {annotated: _find_named_ids(annotated) for annotated in tables}
    if not all(named_ids.values()):
        shared = _find_shared_id_columns(named_ids, schema)
        named_ids |= {annotated: [column] for annotated, column in shared.items() if "id" not in annotated.fixed_roles}
    candidates = {annotated: named_ids[annotated] or _find_unnamed_ids(annotated, schema) for annotated in tables}
    for annotated in (annotated for annotated in tables if "id" not in annotated.fixed_roles):
        others = {other: columns for other, columns in candidates.items() if other is not annotated}
        named_id = _select_named_id(annotated, named_ids[annotated], others)
        annotated.id = named_id or _select_unnamed_id(annotated, candidates[annotated], others)
        if not annotated.group and "group" not in annotated.fixed_roles:  # the sample of each cell or spot
            samples = match_patterns(["sample*"], filter_by_role(ID, annotated.get_role_candidates()))
            repeated = [column for column in samples if compute_distinct_ratio(annotated, column) < 1]
            annotated.group = next(iter(annotated.filter_non_fractional(repeated)), None)


def _find_named_ids(annotated: AnnotatedTable) -> list[str]:
    if "id" in annotated.fixed_roles:
        return [annotated.id] if annotated.id else []
    columns = filter_id_candidates(annotated, filter_by_role(ID, annotated.get_role_candidates()))
    groups = filter_by_role(ID, [annotated.group] if annotated.group else [])  # groups of one row can be the ids too
    return columns + [column for column in groups if compute_distinct_ratio(annotated, column) == 1]


def _find_unnamed_ids(annotated: AnnotatedTable, schema: Schema | None) -> list[str]:
    first_column = get_edge_column(annotated, 0, schema)
    return filter_id_candidates(annotated, _get_index_columns(annotated) + ([first_column] if first_column else []))


def _get_index_columns(annotated: AnnotatedTable) -> list[str]:
    assigned = {*annotated.ignored, *annotated.explicit_features, annotated.label, annotated.group, annotated.split}
    declared = [column for column in annotated.table.index_columns if column not in assigned]
    return list(dict.fromkeys(declared + filter_by_role(INDEX, annotated.get_role_candidates())))


def _find_shared_id_columns(named_ids: ColumnsByTable, schema: Schema | None) -> dict[AnnotatedTable, str]:
    """Return each table's column of the first name that all tables have, with distinct and overlapping values."""
    if len(named_ids) < 2:
        return {}
    columns_by_name = {}
    for annotated, columns in named_ids.items():
        candidates = annotated.get_role_candidates()
        edges = [get_edge_column(annotated, position, schema) for position in (0, -1)]
        text = [column for column in candidates if annotated.table.kinds[column] != "number"]
        columns_by_name[annotated] = {
            normalize_name(column): column
            for column in (*columns, *filter_by_role(OTHER_ID, candidates), *edges, *text)
            if column and not column.isdigit() and not filter_by_role(INDEX, [column])
        }

    def is_join_key(annotated: AnnotatedTable, name: str) -> bool:
        table, column = annotated.table, columns_by_name[annotated][name]
        needs_evidence = table.kinds[column] == "number" and not schema and not filter_by_role(OTHER_ID, [column])
        if not filter_id_candidates(annotated, [column]) or (needs_evidence and table.n_rows < MIN_EVIDENCE_ROWS):
            return False
        return compute_distinct_ratio(annotated, column) >= MIN_ID_DISTINCT_RATIO and has_majority_overlap(
            get_distinct_values(annotated, column), get_distinct_values(first, columns_by_name[first][name])
        )

    first = next(iter(named_ids))
    for name in columns_by_name[first]:
        is_shared = all(name in columns for columns in columns_by_name.values())
        if is_shared and all(is_join_key(annotated, name) for annotated in named_ids):
            return {annotated: columns[name] for annotated, columns in columns_by_name.items()}
    return {}


def _select_named_id(annotated: AnnotatedTable, columns: list[str], others: ColumnsByTable) -> str | None:
    """Return the best of `columns`: one that is distinct and matches the id candidates of `others`."""

    def compute_penalties(column: str) -> tuple[bool, ...]:
        other_ids = (get_distinct_values(other, name) for other, names in others.items() for name in names)
        return (
            compute_distinct_ratio(annotated, column) < MIN_ID_DISTINCT_RATIO,
            not all(match_patterns([column], names) for names in others.values()),
            bool(others) and is_row_counter(annotated.get_values(column)),
            not any(has_majority_overlap(get_distinct_values(annotated, column), ids) for ids in other_ids),
            normalize_name(column) != "id",
            not normalize_name(column).startswith("sample"),
        )

    if len(columns) == 1 and compute_distinct_ratio(annotated, columns[0]) < MIN_ID_DISTINCT_RATIO:
        columns += [index for index in _get_index_columns(annotated) if not is_row_counter(annotated.get_values(index))]
    return min(columns, key=compute_penalties) if len(columns) > 1 else next(iter(columns), None)


def _select_unnamed_id(annotated: AnnotatedTable, columns: list[str], others: ColumnsByTable) -> str | None:
    """Return the index, or a first column of distinct text, of consecutive integers or of another table's ids."""
    table, index_columns, counter_index = annotated.table, _get_index_columns(annotated), None
    for column in columns:
        values, distinct_ratio = annotated.get_values(column), compute_distinct_ratio(annotated, column)
        if column in index_columns:
            # pandas' default index repeats after concat, and identifies nothing in a single table.
            is_default = column.startswith("__") and values.dtype.kind in "iu"
            if (distinct_ratio < 1 and (is_default or not others)) or (is_default and not others):
                continue
            if not is_row_counter(values):
                return column
            counter_index = column
        elif distinct_ratio >= MIN_ID_DISTINCT_RATIO and values.dtype.kind != "f":
            if filter_by_role(OTHER_ID, [column]):
                return column if distinct_ratio == 1 or others else counter_index
            is_scalar_table = "vector" not in table.kinds.values()  # beside vectors, text may be a caption
            has_evidence = len(values) >= MIN_EVIDENCE_ROWS or annotated.spec.holds or not column[-1].isdigit()
            is_consecutive = values.dtype.kind in "iu" and len(values) > 4 and bool((np.diff(values) == 1).all())
            if (is_scalar_table and table.kinds[column] != "number") or (
                has_evidence and (_matches_other_ids(annotated, column, others) or (is_consecutive and is_scalar_table))
            ):
                note = f"{table.name}: the first column, {column!r}, is taken as the id (--id changes it)."
                annotated.notes.append(note)
                return column
    return counter_index


def _matches_other_ids(annotated: AnnotatedTable, column: str, others: ColumnsByTable) -> bool:
    """Whether `column` overlaps a likely id column of `others`, or has exactly the distinct values of any candidate."""
    ids = get_distinct_values(annotated, column) if others else set()
    for other, names in others.items():
        for name in names:
            has_id_name = normalize_name(name) == normalize_name(column) or filter_by_role(ID, [name])
            if has_id_name or name == other.id or other.spec.holds or annotated.spec.holds:
                if has_majority_overlap(ids, get_distinct_values(other, name)):
                    return True
            elif ids == get_distinct_values(other, name) and len(ids) == annotated.table.n_rows >= MIN_EVIDENCE_ROWS:
                return True
    return False
