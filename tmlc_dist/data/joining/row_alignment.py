"""Aligning the rows of several tables to one list of samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tmlc_dist.data.annotated_table import AnnotatedTable, format_sheet_hint
from tmlc_dist.data.names import format_list, match_patterns
from tmlc_dist.data.spec import DatasetOptions
from tmlc_dist.data.validation import get_missing_mask, validate_ids
from tmlc_dist.data.values import normalize_id, unify_key_types
from tmlc_dist.errors import DataError

type RowAlignment = dict[AnnotatedTable, np.ndarray]  # for each table, the row index of each sample, or -1


def align_rows(
    tables: list[AnnotatedTable], options: DatasetOptions, notes: list[str], report_join_method: bool
) -> tuple[RowAlignment, np.ndarray | None]:
    """Return the alignment, and the groups that shared id prefixes imply.

    The samples are those of the first table in its order, followed by those that later tables add.
    """
    sample_tables = [annotated for annotated in tables if not annotated.joins_on]
    is_join = len(sample_tables) > 1
    if (is_join or (sample_tables and options.id_prefix)) and all(annotated.id for annotated in sample_tables):
        method, (alignment, prefixes) = "joined by id", _align_by_id(sample_tables, options)
    else:
        method, alignment, prefixes = "aligned by position", _align_by_position(sample_tables), None
    if is_join and report_join_method:
        notes.append(f"The tables are {method}.")
    for annotated in tables:
        if column := annotated.joins_on:
            links = [
                (t, t.get_values(match)) for t in sample_tables for match in match_patterns([column], t.table.kinds)
            ]
            if not links or not annotated.id:
                raise DataError(
                    f"{annotated.table.name}: `joins_on` needs an id in this table and that column in another."
                )
            key_columns = [_read_ids(annotated), merge_columns(column, links, alignment)]
            primary_keys, foreign_keys = _create_join_keys(key_columns, options.loose_ids)
            alignment[annotated] = primary_keys.get_indexer(foreign_keys)
            notes.append(f"Each sample takes the row of {annotated.table.name} that has its {column!r}.")
    for annotated, rows in alignment.items():
        table = annotated.table
        if not (rows >= 0).any():
            raise DataError(f"{table.name} has no id in common with the column {annotated.joins_on!r}.")
        if annotated.views and (absent_count := np.count_nonzero(rows < 0)):
            notes.append(f"{table.name} lacks {absent_count:,} of the samples: an absent view.")
        if len(alignment) > 1 and (unmatched_count := table.n_rows - len(np.unique(rows[rows >= 0]))):
            notes.append(f"{table.name}: {unmatched_count:,} ids belong to no sample and are left out.")
    return alignment, prefixes


def merge_columns(
    role: str, columns: list[tuple[AnnotatedTable, np.ndarray]], alignment: RowAlignment, require_equal: bool = True
) -> np.ndarray:
    """Return one value per sample, from the first table that has one."""
    if ((first_rows := alignment[columns[0][0]]) >= 0).all() and (len(columns) == 1 or not require_equal):
        return np.asarray(columns[0][1][first_rows])
    merged = np.full(len(first_rows), None, object)
    for (annotated, _), values in zip(columns, unify_key_types([values for _, values in columns]), strict=True):
        rows = alignment[annotated]
        has_value, is_filled = (rows >= 0) & ~get_missing_mask(values)[rows], ~get_missing_mask(merged)
        values = values.astype(object)[rows]
        if require_equal and (conflicts := has_value & is_filled & (merged != values)).any():
            sample = int(conflicts.argmax())
            raise DataError(
                f"{annotated.table.describe_row(int(rows[sample]))} has the {role} {values[sample]!r}, but another "
                f"table has {merged[sample]!r} for that sample. Correct it; tables in different orders need an id "
                "column (--id)."
            )
        merged[has_value & ~is_filled] = values[has_value & ~is_filled]
    return merged if get_missing_mask(merged).any() or isinstance(merged[0], str) else np.array(merged.tolist())


def _read_ids(annotated: AnnotatedTable) -> np.ndarray:
    return validate_ids(annotated.get_values(annotated.id or ""), annotated.table.describe_row)


def _create_join_keys(columns: list[np.ndarray], loose_ids: bool, prefix_length: int | None = None) -> list[Any]:
    """Return each id column as a pandas index of the keys that are compared."""
    import pandas as pd

    if prefix_length or loose_ids:
        normalize = normalize_id if loose_ids else str
        columns = [np.array([normalize(str(id_)[:prefix_length]) for id_ in ids.tolist()], object) for ids in columns]
    return [pd.Index(keys, dtype=keys.dtype if keys.dtype.kind == "O" else None) for keys in unify_key_types(columns)]


def _align_by_position(tables: list[AnnotatedTable]) -> RowAlignment:
    row_counts = [annotated.table.n_rows for annotated in tables]
    if len(tables) > 1:
        # Blank rows are samples if that equalizes the row counts and some table has values in those rows.
        blank_rows = [[] if annotated.id else annotated.table.get_blank_rows() for annotated in tables]
        padded_counts = [count + len(rows) for count, rows in zip(row_counts, blank_rows, strict=True)]
        if len(set(padded_counts)) == 1 and any(rows != blank_rows[0] for rows in blank_rows):
            row_counts = padded_counts
            for annotated, rows in zip(tables, blank_rows, strict=True):
                annotated.table.keep_blank_rows, annotated.column_cache = bool(rows), {}
    if len(set(row_counts)) > 1:
        counts = ", ".join(f"{t.table.name} has {count:,}" for t, count in zip(tables, row_counts, strict=True))
        raise DataError(
            f"The tables differ in their number of rows, so they have inconsistent numbers of samples ({counts}). "
            "Give each an id column to join on (--id), or check --header and --no-header." + format_sheet_hint(tables)
        )
    id_tables = [annotated for annotated in tables if annotated.id]
    id_columns = unify_key_types(list(map(_read_ids, id_tables))) if len(id_tables) > 1 else []
    if any(not np.array_equal(id_columns[0], ids) for ids in id_columns[1:]):
        names = format_list(annotated.table.name for annotated in tables if not annotated.id)
        raise DataError(f"The tables list different ids, so {names} cannot be aligned. Give each an id column (--id).")
    return dict.fromkeys(tables, np.arange(row_counts[0]))


def _align_by_id(tables: list[AnnotatedTable], options: DatasetOptions) -> tuple[RowAlignment, np.ndarray | None]:
    ids = {annotated: _read_ids(annotated) for annotated in tables}
    id_columns, prefix_length = list(ids.values()), options.id_prefix
    keys = dict(zip(tables, _create_join_keys(id_columns, options.loose_ids, prefix_length), strict=True))
    has_shared_prefixes = prefix_length and not all(index.is_unique for index in keys.values())
    prefix_keys = {}
    if prefix_length and has_shared_prefixes:
        # Tables with longer ids are joined on the full id. The others are broadcast to the samples of each prefix.
        prefix_keys = {t: keys[t] for t in tables if max(len(str(id_)) for id_ in ids[t].tolist()) <= prefix_length}
        full_keys = zip(tables, _create_join_keys(id_columns, options.loose_ids), strict=True)
        keys = {annotated: index for annotated, index in full_keys if annotated not in prefix_keys}
    for annotated, index in (keys | prefix_keys).items():
        validate_ids(index.to_numpy(), annotated.table.describe_row)
    first_index, *other_indexes = [index for annotated, index in keys.items() if annotated.views] or keys.values()
    samples = first_index.append(other_indexes).unique()
    alignment = {annotated: index.get_indexer(samples) for annotated, index in keys.items()}
    _reject_near_identical_ids(keys)
    for annotated, rows in alignment.items():
        others = [other for other in alignment if other is not annotated]
        if others and not any(((rows >= 0) & (alignment[other] >= 0)).any() for other in others):
            raise DataError(
                f"{annotated.table.name} has no id in common with {others[0].table.name}: its ids are "
                f"{format_list(ids[annotated], 3)}, and theirs {format_list(ids[others[0]], 3)}. "
                f"{_suggest_id_flags(id_columns, options)}{format_sheet_hint(tables)}"
            )
    if not has_shared_prefixes:
        return alignment, None
    sample_ids = merge_columns("id", [(t, ids[t]) for t in alignment], alignment, require_equal=False)
    (prefixes,) = _create_join_keys([sample_ids], options.loose_ids, prefix_length)
    return alignment | {t: index.get_indexer(prefixes) for t, index in prefix_keys.items()}, prefixes.to_numpy()


def _suggest_id_flags(id_columns: Sequence[np.ndarray], options: DatasetOptions) -> str:
    """Return a hint with the flags under which the ids would match, if there are any."""
    id_columns = [ids[:100_000] for ids in id_columns]
    id_length = min(int(np.median([len(str(id_)) for id_ in ids[:1000].tolist()])) for ids in id_columns)
    for length in range(min(id_length, 40), 3, -1):
        for loose_ids in (False, True):
            first, *others = key_sets = list(map(set, _create_join_keys(id_columns, loose_ids, length)))
            is_selective = all(len(keys) * 4 > len(ids) for keys, ids in zip(key_sets, id_columns, strict=True))
            has_overlap = all(2 * len(first & other) > min(len(first), len(other)) for other in others)
            if is_selective and has_overlap and length != options.id_prefix:
                flags = f"--id-prefix {length}{' --loose-ids' * loose_ids}"
                return f"They agree in their first {length} characters: pass {flags}."
    return (
        "Check --id; if the samples are columns, pass --samples columns. "
        "Files that are rows of one table need names such as part-0.csv and part-1.csv."
    )


def _reject_near_identical_ids(keys: dict[AnnotatedTable, Any]) -> None:
    """Spreadsheets strip leading zeros, and R replaces dashes with dots. Either would turn one sample into two."""
    first_index, *other_indexes = keys.values()
    if first_index.dtype.kind in "iu":
        return
    common_keys = set(first_index).intersection(*other_indexes)
    first_seen: dict[str, tuple[object, AnnotatedTable]] = {}
    for annotated, index in keys.items():
        for key in index[~index.isin(common_keys)]:
            other_key, other = first_seen.setdefault(normalize_id(key), (key, annotated))
            if other_key not in index and key not in keys[other]:
                raise DataError(
                    f"{other.table.name} has the id {other_key!r}, and {annotated.table.name} has {key!r}. If such ids "
                    "are one sample, pass --loose-ids, which ignores case, dashes, dots and leading zeros. "
                    "Otherwise make the ids more distinct."
                )
