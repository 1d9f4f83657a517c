"""Concatenation of text files and sheets that have the same columns and different rows, such as one file a month."""

import posixpath
import re
from dataclasses import replace
from itertools import pairwise

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.formats.table import ConcatenatedTable, Table
from tmlc_dist.data.names import ID, INDEX, LABEL, filter_by_role, format_list, match_patterns
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.spec import NONE, ReadOptions
from tmlc_dist.data.values import is_row_counter, normalize_id

_SERIAL_PART = re.compile(r"(?i)\d+|(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*")
_MAX_LABEL_MISMATCH_RATE = 0.1  # views that label the same rows may disagree by mistake, which the join reports


def concatenate_row_files(
    name: str, tables: list[AnnotatedTable], options: ReadOptions, schema: Schema | None
) -> list[AnnotatedTable]:
    """Replace each set of `tables` that are rows of one table by their concatenation. A spec's entries stay apart."""
    by_columns: dict[object, list[AnnotatedTable]] = {}
    for annotated in tables:
        spec, table = annotated.spec, annotated.table
        is_plain = table.is_parsed and table.has_names and not (spec.path or spec.holds or spec.samples == "columns")
        by_columns.setdefault(frozenset(table.kinds) if is_plain else annotated, []).append(annotated)
    result = list(tables)
    for parts in by_columns.values():
        if len(parts) > 1 and _have_different_rows(parts, options, schema):
            files = [file for part in parts for file in part.files]
            sheets = list(dict.fromkeys(file.sheet for file in files if file.sheet))
            names = (file.sheet or file.base_name for file in files)
            directory = posixpath.basename(posixpath.dirname(files[0].location))
            table_name = name if len(parts) == len(tables) else f"{files[0].name} and {len(files) - 1:,} more"
            result[result.index(parts[0])] = AnnotatedTable(
                sheets[0] if len(sheets) == 1 else _SERIAL_PART.sub("", parts[0].stem).strip("_-. ") or directory,
                ConcatenatedTable(table_name, [part.table for part in parts], {}),
                replace(parts[0].spec, sheet=None, sheets=sheets or None),
                files,
                notes=[f"Read as one table, with the same columns and different rows: {format_list(names, 4)}."],
            )
            result = [annotated for annotated in result if annotated not in parts]
    return result


def _have_different_rows(parts: list[AnnotatedTable], options: ReadOptions, schema: Schema | None) -> bool:
    """Views can share column names too, as expression and copy number share genes. Those describe the same samples."""
    tables, columns = [part.table for part in parts], list(parts[0].table.kinds)
    ids = _read_ids(tables, options)
    if ids is not None and (options.id_prefix or len(set[str]().union(*ids)) < sum(map(len, ids))):
        return False
    if schema:
        model_columns = [column for view in schema if not view.dedicated_encoder for column in view.columns]
        return len(set(model_columns)) == len(model_columns) and all(view.columns for view in schema)
    label = match_patterns([options.label], columns) if options.label else filter_by_role(LABEL, columns)
    if not label and re.fullmatch(r"-?\d+", options.label or "") and not options.label_file:
        label = columns[int(options.label or 0) :][:1]
    if label:
        labels = [table.read_column(label[0]).tolist() for table in tables]
        return any(
            len(first) != len(second)
            or sum(a != b for a, b in zip(first, second, strict=True)) > _MAX_LABEL_MISMATCH_RATE * len(first)
            for first, second in pairwise(labels)
        )
    is_series = len({_SERIAL_PART.sub("", part.stem) for part in parts}) == 1
    return is_series and (ids is not None or len({table.n_rows for table in tables}) > 1)


def _read_ids(tables: list[Table], options: ReadOptions) -> list[set[str]] | None:
    """Return each table's ids, if a column identifies its rows and does not merely count them."""
    columns = list(tables[0].kinds)
    named = match_patterns([options.id], columns) if options.id else []
    first_text = [column for column in columns[:1] if tables[0].kinds[column] == "text"]
    candidates = named + filter_by_role(ID, columns) + filter_by_role(INDEX, columns) + first_text
    for column in candidates if options.id != NONE else ():
        values = [table.read_column(column) for table in tables]
        ids = [{normalize_id(value) for value in part.tolist()} for part in values]
        if all(len(distinct) == len(part) for distinct, part in zip(ids, values, strict=True)) and not all(
            map(is_row_counter, values)
        ):
            return ids
    return None
