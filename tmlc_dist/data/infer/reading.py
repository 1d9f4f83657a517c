"""Opening of each table's files by format, with the samples in rows."""

import os
import posixpath
from collections import Counter
from dataclasses import replace

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.formats.excel import read_sheets
from tmlc_dist.data.formats.files import File
from tmlc_dist.data.formats.hive import parse_partitions
from tmlc_dist.data.formats.image_directory import open_image_sets
from tmlc_dist.data.formats.matlab import read_variables
from tmlc_dist.data.formats.parquet import ParquetTable
from tmlc_dist.data.formats.table import ConcatenatedTable, Table
from tmlc_dist.data.formats.tenx import read_tenx_matrix
from tmlc_dist.data.formats.text import TextTable
from tmlc_dist.data.infer.file_roles import VARIABLE_FORMATS, TableEntry, get_table_stem, is_group_file
from tmlc_dist.data.infer.orientation import has_features_in_rows, has_samples_in_rows, transpose_table
from tmlc_dist.data.infer.variables import build_variable_table, has_ids, merge_file_variables
from tmlc_dist.data.joining.row_files import concatenate_row_files
from tmlc_dist.data.names import ID, filter_by_role, format_list, get_natural_sort_key, match_patterns, normalize_name
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.spec import Dialect, FileSpec, ReadOptions, get_non_default_fields, to_string_list
from tmlc_dist.data.validation import MAX_VIEWS
from tmlc_dist.data.values import normalize_token
from tmlc_dist.errors import DataError
from tmlc_dist.support import storage

_AUXILIARY_FILE_FLAGS = ("encoding", "delimiter", "decimal", "date_order", "class_names")


def list_sheets(file: File, sheet: str | None) -> list[File]:
    """Return one File per sheet of a workbook or modality of a MuData file, or only `sheet` if it exists."""
    names = []
    if file.format == "anndata":
        from tmlc_dist.data.formats.anndata import list_modalities

        names = list_modalities(file)
    elif file.format == "excel":
        names = list(read_sheets(file))
        names = names if len(names) > 1 or sheet in names else []
    names = [sheet] if sheet in names else names
    return [replace(file, sheet=name, name=f"{file.name} [{name}]") for name in names] or [file]


def open_tables(
    name: str, entries: list[TableEntry], options: ReadOptions, schema: Schema | None
) -> list[AnnotatedTable]:
    opened: list[AnnotatedTable] = []
    orientation_unknown = []  # tables whose orientation comes only from --samples
    for entry in entries:
        flags = get_non_default_fields(options, Dialect)
        if entry.spec.holds:  # layout flags do not apply to a file of labels, groups or masks
            flags = {key: value for key, value in flags.items() if key in _AUXILIARY_FILE_FLAGS}
        spec = replace(replace(entry.spec, **flags), sheet=None if entry.spec.sheets else entry.files[0].sheet)
        if entry.files[0].format in VARIABLE_FORMATS:
            opened += _open_variable_files(entry.files, spec, options, schema, is_only_entry=len(entries) == 1)
        else:
            table_name = name if len(entries) == 1 else None
            annotated = _open_entry(table_name, entry, spec, options, schema)
            if schema and not spec.samples and not spec.holds and has_features_in_rows(annotated, options, schema):
                # Reopen it, because the model's feature names are no longer hints for the header row.
                annotated = _open_entry(table_name, entry, replace(spec, samples="columns"), options, schema)
                annotated.notes.append(
                    f"{annotated.table.name} has a row for each feature, so its columns are the samples."
                )
            elif entry.spec.samples is None:
                orientation_unknown.append(annotated)
            opened.append(annotated)
    opened = concatenate_row_files(name, opened, options, schema)
    if (table_count := sum(not annotated.spec.holds for annotated in opened)) > MAX_VIEWS:
        raise DataError(f"{name} has {table_count:,} tables, one per view, and the limit is {MAX_VIEWS} views.")
    tables, label_tables = (
        [annotated.table for annotated in opened],
        [annotated.table for annotated in opened if annotated.spec.holds],
    )
    for annotated in opened:
        if annotated.spec.samples == "columns" and not annotated.table.in_memory:
            if annotated in orientation_unknown and has_samples_in_rows(
                annotated.table, tables, label_tables, options.label
            ):
                annotated.spec = replace(annotated.spec, samples="rows")
            else:
                annotated.table = transpose_table(annotated, options, schema)
    stem_counts = Counter(annotated.stem for annotated in opened)
    for annotated in opened:
        if annotated.spec.holds and annotated.spec.header is None and not annotated.table.has_names:
            _infer_label_file_header(annotated, opened[0], options)
        if stem_counts[annotated.stem] > 1 and annotated.files[0].sheet:  # several workbooks have a sheet of this name
            annotated.stem = f"{get_table_stem(replace(annotated.files[0], sheet=None))}_{annotated.stem}"
    return opened


def _open_entry(
    name: str | None, entry: TableEntry, spec: FileSpec, options: ReadOptions, schema: Schema | None
) -> AnnotatedTable:
    """Open the files of `entry` as one table. `name` is the data set's name if this is its only table."""
    # Column names from the flags, the spec or the model identify the header row.
    known_names = [options.label, options.id, options.group, spec.label, spec.id, *options.text, *options.categories]
    if schema and spec.samples != "columns":
        known_names += [column for view in schema for column in view.columns[:3]]
    header_hints = {normalize_name(known_name) for known_name in known_names if known_name}
    tables = open_image_sets(entry.files, options.group or spec.group, schema) or {
        file: entry.opened_tables.get(file) or _open_table(file, spec, options, header_hints, schema)
        for file in entry.files
    }
    tables = {file: table for file, table in tables.items() if file.format != "parquet" or table.n_rows}
    if not tables:
        raise DataError(f"{entry.files[0].name} has no rows.")
    files, table = list(tables), next(iter(tables.values()))
    for file, file_table in tables.items():
        _select_class_names(file_table, spec, schema)
        file_table.directories = (storage.get_parent(file.location), os.getcwd())
    specified = [spec.id, spec.label, spec.group, spec.split, spec.ignore, *spec.typed_patterns.values()]
    known_columns = {
        column for setting in (*specified, options.label, options.group) for column in to_string_list(setting)
    }
    known_columns.update(column for view in schema or () for column in view.columns)
    constants = parse_partitions(files, known_columns, infer=not spec.is_complete)
    if len(files) > 1 or constants:
        table = ConcatenatedTable(name or posixpath.dirname(files[0].name), list(tables.values()), constants)
    if not name and not spec.holds and spec.views is None and is_group_file(entry.stem) and len(table.kinds) == 1:
        spec = replace(spec, holds="groups", samples=None)
    elif files[0].format == "anndata" and "vector" not in table.kinds.values():  # a MuData file's shared annotations
        spec = replace(spec, views=spec.views or {})
    return AnnotatedTable(entry.stem, table, spec, files)


def _open_table(
    file: File, spec: FileSpec, options: ReadOptions, header_hints: set[str], schema: Schema | None = None
) -> Table:
    if file.format == "parquet":
        return ParquetTable(file)
    if file.format == "anndata":
        from tmlc_dist.data.formats.anndata import read_anndata

        requested = {
            pattern
            for patterns in (options.get_view_patterns() or spec.views or {}).values()
            for pattern in to_string_list(patterns)
        }
        return read_anndata(file, requested | {view.anndata_element or view.name for view in schema or ()})
    if file.format == "tenx":
        return read_tenx_matrix(file)
    if file.format == "text":
        return TextTable(file, spec, header_hints, expect_header=not spec.holds)
    decimal = spec.decimal or "."
    content = next(iter(read_sheets(file, file.sheet, decimal).values()), None)
    if content is None:
        raise DataError(f"{file.name} is empty: it has no rows.")
    return TextTable(
        file, replace(spec, delimiter=",", decimal=decimal, encoding=None), header_hints, not spec.holds, content
    )


def _select_class_names(table: Table, spec: FileSpec, schema: Schema | None) -> None:
    """Keep in `table.class_names` the columns to decode: a feature as in `schema`, any other as `spec` says."""
    if not table.class_names:
        return
    use_names = not spec.is_complete if spec.class_names is None else spec.class_names
    encoders = {encoder.column: encoder for view in schema or () for encoder in view.encoders if encoder.requires_fit}
    table.class_names = {
        column: names
        for column, names in table.class_names.items()
        if (
            any(map(encoders[column].is_known_value, filter(None, map(normalize_token, names))))
            if column in encoders
            else use_names
        )
    }
    table.settings = {"class_names": use_names}


def _infer_label_file_header(annotated: AnnotatedTable, feature_table: AnnotatedTable, options: ReadOptions) -> None:
    """Reopen a label file with a header if the row count or the ids of `feature_table` show that it has one."""
    table = annotated.table
    first_column, last_column = (table.read_column(list(table.kinds)[position]).tolist() for position in (0, -1))
    has_unique_first_label = last_column.count(last_column[0]) == 1 and isinstance(last_column[0], str)
    if len(table.kinds) == 1:
        is_unnamed_series = feature_table.table.has_names and last_column[0] == 0
        has_header = table.n_rows == feature_table.table.n_rows + 1 and (has_unique_first_label or is_unnamed_series)
    else:
        scalars = [column for column, kind in feature_table.table.kinds.items() if kind != "vector"]
        id_columns = filter_by_role(ID, scalars) or scalars[:1]
        ids = {str(value) for column in id_columns for value in feature_table.get_values(column).tolist()}
        has_header = has_unique_first_label and str(first_column[0]) not in ids
    if has_header:
        annotated.table = _open_table(annotated.files[0], replace(annotated.spec, header=True), options, set())


def _open_variable_files(
    files: list[File], spec: FileSpec, options: ReadOptions, schema: Schema | None, is_only_entry: bool
) -> list[AnnotatedTable]:
    """Merge the variables of `files` into one table, or return one per file if several have ids to join on."""
    ignore = [*options.ignore, *to_string_list(spec.ignore)]
    files = sorted(files, key=lambda file: get_natural_sort_key(file.stem)) if files[0].format == "npy" else files
    contents = {file: read_variables(file, ignore) for file in files}
    has_keyed_files = sum(has_ids(variables, options.id) for variables in contents.values()) > 1
    tables = []
    for file_variables in (
        [{file: variables} for file, variables in contents.items()] if has_keyed_files else [contents]
    ):
        variables, first_file = (
            merge_file_variables({file.stem: content for file, content in file_variables.items()}),
            next(iter(file_variables)),
        )

        def applies_to_variables(pattern: str | None, variables: dict[str, object] = variables) -> bool:
            return pattern is not None and (
                (is_only_entry and not has_keyed_files) or bool(match_patterns([pattern.partition("[")[0]], variables))
            )

        flags = {
            role: flag
            for role in ("label", "id", "group", "mask")
            if applies_to_variables(flag := getattr(options, role))
        }
        views = {
            view: patterns
            for view, patterns in options.get_view_patterns().items()
            if any(map(applies_to_variables, patterns))
        }
        table_spec = replace(spec, **flags, views=views or spec.views, ignore=ignore)  # type: ignore[arg-type]
        table_name = (
            first_file.name
            if len(file_variables) == 1
            else format_list((file.name for file in file_variables), 3).replace("'", "")
        )
        table = build_variable_table(
            table_name,
            variables,
            table_spec,
            schema,
            first_file.format == "matlab",
            is_multi_file=len(file_variables) > 1 and first_file.format != "npy",
        )
        tables.append(AnnotatedTable(get_table_stem(first_file), table, spec, files=list(file_variables)))
    return tables
