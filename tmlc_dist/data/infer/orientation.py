"""Detection and transposition of tables with one row per feature and one column per sample, as in omics."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.formats.table import MemoryTable, Table
from tmlc_dist.data.joining.derived_sources import read_all_rows
from tmlc_dist.data.joining.table_source import TableSource
from tmlc_dist.data.names import (
    GROUP,
    ID,
    LABEL,
    deduplicate_names,
    filter_by_role,
    find_name_indices,
    format_list,
    match_patterns,
)
from tmlc_dist.data.schema import Schema, View
from tmlc_dist.data.spec import ReadOptions, to_string_list
from tmlc_dist.data.values import normalize_id
from tmlc_dist.errors import DataError

_ANNOTATION = re.compile(
    r"(entrez|ensembl|ncbi|hgnc|gene|probe|locus|transcript|feature)([_. -]?(gene)?[_. -]?(id|no|number|length))?"
    r"|chr|chrom(osome)?|(\w+[_. ])?(start|end|length|position)|stop|strand"
)


def _have_similar_ids(first_ids: Iterable[object], second_ids: Iterable[object]) -> bool:
    """Whether two lists share over a quarter of their ids, in full or by prefix."""
    id_sets = [set(map(normalize_id, values)) for values in (first_ids, second_ids)]
    if not all(id_sets):
        return False
    length = max(6, min(int(np.median(list(map(len, ids)))) for ids in id_sets))
    # Long ids may differ in their last characters, which encode the assay.
    prefix_sets = [{key[: max(length - 4, 12) if length > 12 else length] for key in ids} for ids in id_sets]
    return any(4 * len(a & b) > min(len(a), len(b)) > 1 for a, b in (id_sets, prefix_sets))


def has_samples_in_rows(table: Table, tables: list[Table], label_tables: list[Table], label: str | None) -> bool:
    """Whether the ids of the other `tables` show that `table` has its samples in rows despite --samples columns."""

    def get_header_ids(candidate: Table) -> list[str]:
        return [
            column for column in list(candidate.kinds)[1:] if candidate.has_names and not filter_by_role(ID, [column])
        ]

    def read_row_ids(candidate: Table) -> list[object]:
        scalars = [column for column, kind in candidate.kinds.items() if kind != "vector"]
        columns = {*filter_by_role(ID, scalars), *scalars[:1]}
        return [value for column in columns for value in candidate.read_column(column).tolist()]

    others = [other for other in tables if other is not table]
    if "vector" in table.kinds.values() or any(
        _have_similar_ids(read_row_ids(table), get_header_ids(other)) for other in others
    ):
        return True
    if any(_have_similar_ids(read_row_ids(table), read_row_ids(label_table)) for label_table in label_tables):
        return True
    other_ids = (read(other) for other in others for read in (get_header_ids, read_row_ids))
    if not others or any(_have_similar_ids(get_header_ids(table), ids) for ids in other_ids):
        return False
    role_columns = filter_by_role(GROUP, table.kinds) + filter_by_role(LABEL, table.kinds)
    return bool(role_columns or match_patterns(to_string_list(label), table.kinds))


def has_features_in_rows(annotated: AnnotatedTable, options: ReadOptions, schema: Schema) -> bool:
    """Whether the first column names most or enough features of a view of `schema`, and the header has too few."""

    def count_present_columns(view: View, names: list[str]) -> int:
        return len(view.columns) - find_name_indices(view.columns, names).count(None)

    table, views = annotated.table, [view for view in schema if view.columns]
    if (
        not views
        or "vector" in table.kinds.values()
        or any(count_present_columns(view, list(table.kinds)) >= view.min_column_count for view in views)
    ):
        return False
    if (name_column := _split_columns(annotated, options)[0]) is None:
        return False
    names = list(map(str, table.read_column(name_column).tolist()))
    is_long = 2 * len(set(names)) <= len(names)  # long format repeats every feature name
    return not is_long and any(
        count_present_columns(view, names) >= min(view.min_column_count, len(view.columns) // 2 + 1) for view in views
    )


def _split_columns(annotated: AnnotatedTable, options: ReadOptions) -> tuple[str | None, list[str], list[str]]:
    """Return the column of feature names, the remaining columns, and the ignored columns."""
    table = annotated.table
    ignored = match_patterns([*options.ignore, *to_string_list(annotated.spec.ignore)], table.kinds)
    others = [column for column in table.kinds if column not in ignored]
    name_column = others.pop(0) if others and (table.has_names or table.kinds[others[0]] != "number") else None
    return name_column, others, ignored


def transpose_table(annotated: AnnotatedTable, options: ReadOptions, schema: Schema | None) -> Table:
    """Transpose the table in memory. Its first column names the features; other annotation columns are excluded."""
    table, notes = annotated.table, list(annotated.table.notes)
    name_column, samples, ignored = _split_columns(annotated, options)
    text = [column for column in samples if table.kinds[column] != "number"]
    is_categorical = 2 * len(text) > len(samples)  # the features are categories, so text columns are samples
    annotations = (
        {*filter_by_role(_ANNOTATION, samples), *([] if is_categorical else text)}
        if annotated.spec.ignore is None
        else ()
    )
    if excluded := [column for column in samples if column in annotations]:
        notes.append(f"{table.name}: left out {format_list(excluded)}, which describes the features and is no sample.")
    samples = [column for column in samples if column not in annotations]
    if not samples:
        raise DataError(f"{table.name} has no column of samples. Check --samples, or set `samples` per file in a spec.")
    if duplicates := [name for name in table.duplicate_names if f"{name}.1" in samples]:
        raise DataError(
            f"{table.name} has several columns for the sample {format_list(duplicates)}. Remove or rename one."
        )
    row_names = table.read_column(name_column).tolist() if name_column else range(table.n_rows)
    id_column, *features = deduplicate_names(
        ["id", *("" if name is None else str(name) for name in row_names)], table.name, notes
    )
    labels = match_patterns(to_string_list(options.label) + to_string_list(annotated.spec.label), features)
    if is_categorical or labels or filter_by_role(LABEL, features[:3] + features[-3:]):
        columns = _convert_rows_to_arrays(table, samples)
    else:
        try:
            view = View(table.name, len(samples), tuple(samples))
            columns = list(read_all_rows(TableSource(table, {view: samples}))[0])
        except DataError:
            if not schema or "vector" in table.kinds.values():
                raise
            columns = _convert_rows_to_arrays(table, samples)  # the text may be in a row that the model does not use
    ids = {id_column: pa.array(samples)} if table.has_names else {}
    transposed = MemoryTable(table.name, ids | dict(zip(features, columns, strict=True)))
    transposed.has_names, transposed.notes, transposed.excluded = (
        name_column is not None,
        tuple(notes),
        (*ignored, *excluded),
    )
    transposed.roles = {"id": id_column if ids else None, "split": None}
    transposed.settings = {**table.settings, "samples": "columns"}
    return transposed


def _convert_rows_to_arrays(table: Table, samples: list[str]) -> list[pa.Array]:
    """Return each row as a float64 array if all its cells are numeric, or else as a string array."""
    batches = list(table.read_batches(samples, 0, table.n_rows, table.n_rows, set(samples)))
    cells = pa.concat_arrays([batch[sample].cast(pa.large_string()) for sample in samples for batch in batches])
    return [_cast_if_numeric(cells.take(np.arange(i, len(cells), table.n_rows))) for i in range(table.n_rows)]


def _cast_if_numeric(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return cells
