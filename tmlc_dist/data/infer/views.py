"""Assigning a table's columns to views: by explicit patterns, by a model's schema, or by name prefix."""

import re
from dataclasses import replace
from itertools import chain

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.encoders.base import ColumnEncoder
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.encoders.number import NumberEncoder
from tmlc_dist.data.formats.table import ColumnBatches, Table
from tmlc_dist.data.infer.column_types import infer_column_types
from tmlc_dist.data.joining.view_matching import (
    check_missing_columns,
    create_missing_columns_error,
    create_missing_views_error,
    list_missing_columns,
)
from tmlc_dist.data.names import find_name_indices, format_list, match_patterns, normalize_name
from tmlc_dist.data.schema import COLUMN_ORIGIN_PREFIX, Schema, View
from tmlc_dist.data.spec import FileSpec, ReadOptions, to_string_list
from tmlc_dist.data.validation import MAX_VIEWS
from tmlc_dist.errors import DataError

type ViewColumns = dict[str, list[str]]
# In order of preference: rna__TP53, left_hand_12, rna_TP53, pixel12.
_PREFIX_PATTERNS = [r"(.+?)(?:__|[:|/]).", r"(.+)[_. \[-]f?\d+\]?$", r"(.+?)[_. \[-].", r"(\D+)\d+$"]


def infer_views(
    annotated: AnnotatedTable,
    patterns: ViewColumns | None,
    options: ReadOptions,
    schema: Schema | None,
    is_only_table: bool,
) -> None:
    """Fill `annotated.views`. Unless `is_only_table`, the table is by default one view that is named after it."""
    table = annotated.table
    groups = _resolve_view_columns(annotated, patterns, schema, is_only_table)
    annotated.views = {
        _adapt_view(annotated, view, columns, options): columns for view, columns in annotated.views.items()
    }
    if groups is not None and not annotated.views and (groups or not annotated.spec.holds):
        _add_typed_columns(annotated, groups, options)
    if groups is None:
        columns = annotated.get_unassigned_columns()
    else:
        columns = list(dict.fromkeys(column for group in groups.values() for column in group))
    images = {column: ImageEncoder(column, "", 0) for column in columns if column in annotated.image_columns}
    scalars = [column for column in columns if table.kinds[column] != "vector" and column not in images]
    encoders = infer_column_types(annotated, scalars, options, schema) | images
    dedicated = {column: [column] for column, encoder in encoders.items() if encoder.has_dedicated_view}
    retained = set(annotated.get_unassigned_columns())
    if groups is None and is_only_table:
        suffixes = {column: encoder.view_suffix for column, encoder in encoders.items() if encoder.view_suffix}
        shared = [c for c in columns if c in retained and c not in dedicated and c not in suffixes]
        groups = _group_by_prefix(annotated, shared) | dedicated
        for column in (column for column in columns if column in suffixes):
            groups.setdefault(suffixes[column], []).append(column)
    elif groups is None:
        groups = {annotated.stem: columns}
    groups = {name: [column for column in group if column in retained] for name, group in groups.items()}
    annotated.view_columns = {name: group for name, group in groups.items() if group}
    for name, group in annotated.view_columns.items():
        by_suffix: dict[str | None, list[str]] = {}
        for column in (column for column in group if column not in dedicated):
            by_suffix.setdefault(encoders[column].view_suffix if column in encoders else None, []).append(column)
        for suffix, shared in by_suffix.items():
            view_name = f"{name}_{suffix}" if suffix and len(by_suffix) > 1 else name
            view = _build_view(table, view_name, shared, encoders, schema)
            # An explicit pattern overrides the origin that the model has stored.
            annotated.views[replace(view, origin=None) if schema and patterns else view] = shared
        for column in (column for column in group if column in dedicated):
            base_name = name if len(group) == 1 else column if is_only_table else f"{name}_{column}"
            stored = _find_stored_encoders(column, base_name, schema)
            for view_name, encoder in (stored or encoders[column].expand_views(base_name, options)).items():
                annotated.views[View.from_encoders(view_name, [encoder])] = [column]
    if annotated.group in columns and annotated.group in retained:
        annotated.notes.append(f"The group {annotated.group!r} is also a feature, because a view lists it.")
    for description in sorted({encoder.description for encoder in encoders.values()}):
        described = (column for column, encoder in encoders.items() if encoder.description == description)
        annotated.notes.append(f"Read as {description}: {format_list(described)}.")


def _adapt_view(annotated: AnnotatedTable, view: View, columns: list[str], options: ReadOptions) -> View:
    """Return a model's `view` with encoders for this table's notation, such as its order of day and month."""
    dialect, pairs = annotated.get_dialect(options), zip(view.encoders, columns, strict=False)
    return replace(view, encoders=tuple(e.adapt_format(ColumnBatches(annotated.table, c), dialect) for e, c in pairs))


def _find_stored_encoders(column: str, base_name: str, schema: Schema | None) -> dict[str, ColumnEncoder]:
    """Return the model's views of a text or image column, which name the pretrained models that it was trained on."""
    return {
        view.name: encoder
        for view in schema or ()
        if (encoder := view.dedicated_encoder)
        and encoder.column == column
        and f"{view.name}_".startswith(f"{base_name}_")
    }


def _get_origin(table: Table, column: str) -> str:
    return table.origins.get(column, COLUMN_ORIGIN_PREFIX + column)


def _resolve_view_columns(
    annotated: AnnotatedTable, patterns: ViewColumns | None, schema: Schema | None, is_only_table: bool
) -> ViewColumns | None:
    """Return the columns of each view, if `patterns`, `schema` or vector columns determine them.

    A model's views of scalar columns are written directly to `annotated.views`, since their encoders are known.
    """
    table, columns = annotated.table, annotated.get_unassigned_columns()
    for view in schema or ():  # an all-null parquet column with a view's name is that view, absent from every row
        if view.name in table.untyped_columns and view.name not in view.columns and "header" not in table.settings:
            table.kinds[view.name] = "vector"
    vectors = [column for column in columns if table.kinds[column] == "vector"]
    groups = None
    if patterns is not None:
        groups = {name: matches for name, entry in patterns.items() if (matches := match_patterns(entry, columns))}
    if schema and (groups is None or (groups and not vectors and any(view.encoders for view in schema))):
        candidates = [
            [column for i, column in enumerate(vectors) if i == index or _get_origin(table, column) == view.origin]
            for view, index in zip(schema, find_name_indices([view.name for view in schema], vectors), strict=True)
        ]
        remaining = tuple(view for view, matches in zip(schema, candidates, strict=True) if not matches)
        scalars = [column for column in columns if table.kinds[column] != "vector"]
        annotated.views = _match_model_views(annotated, scalars, remaining, is_only_table and not vectors)
        if annotated.views or not remaining:
            return {column: [column] for matches in candidates for column in matches}
    return {column: [column] for column in vectors} if groups is None and vectors else groups


def _add_typed_columns(annotated: AnnotatedTable, groups: ViewColumns, options: ReadOptions) -> None:
    """Add to `groups` the columns with an explicit type, which are features even if no view lists them."""
    used = {column for group in groups.values() for column in group}
    unused = [c for c in annotated.get_unassigned_columns() if c not in used and c in annotated.requested_features]
    spec = FileSpec() if options.views else annotated.spec  # --view overrides the spec's selection of columns
    text_columns = match_patterns([*options.text, *to_string_list(spec.text)], unused)
    other_patterns = [*options.categories, *chain(*spec.typed_patterns.values())]
    text_columns += [column for column in annotated.image_columns if column in unused and not options.views]
    for column in dict.fromkeys(text_columns + match_patterns(other_patterns, unused)):
        groups.setdefault(column if column in text_columns else "other", []).append(column)


def _build_view(
    table: Table, name: str, columns: list[str], encoders: dict[str, ColumnEncoder], schema: Schema | None
) -> View:
    if any(table.kinds[column] == "vector" for column in columns):
        if len(columns) > 1:
            raise DataError(
                f"{table.name}: a column of lists is a view of its own, but --view {name} has {format_list(columns)}."
            )
        view = table.get_vector_view(columns[0])
        view = replace(view, name=name, origin=view.origin or _get_origin(table, columns[0]))
        view = view if view.width else next((expected for expected in schema or () if expected.name == name), view)
        if not view.width:
            raise DataError(f"{table.name}: view {name!r} has no values in any row. Exclude it with --ignore.")
        return view
    if encoders:  # such columns are matched by name at prediction, even if the names are positional
        members = [encoders.get(column) or NumberEncoder(column) for column in columns]
        return View.from_encoders(
            name, [e.link_columns(members[:i]) if e.view_suffix else e for i, e in enumerate(members)]
        )
    return View(name, len(columns), tuple(columns) if table.has_names else None)


def _match_model_views(
    annotated: AnnotatedTable, columns: list[str], schema: Schema, is_only_table: bool
) -> dict[View, list[str]]:
    """Return the views of `schema` that consist of `columns`, so that prediction needs no flag."""
    table, stem = annotated.table, normalize_name(annotated.stem)
    has_encoders = any(view.encoders for view in schema)
    if not table.has_names and not has_encoders:
        return {}
    namesakes = [view for view in schema if f"{normalize_name(view.name)}_".startswith(f"{stem}_")]
    column_uses = [(column, view.dedicated_encoder) for view in schema for column in view.columns]
    if len(set(column_uses)) < len(column_uses):  # the column names do not distinguish the views
        if is_only_table:
            return {}
        schema = tuple(view for view in namesakes if view.dedicated_encoder or normalize_name(view.name) == stem)
    elif is_only_table and not all(view.columns for view in schema) and not has_encoders:
        return {}
    indices = {view: find_name_indices(view.columns, columns) for view in schema if view.columns}
    complete = {view: [columns[i] for i in row if i is not None] for view, row in indices.items() if None not in row}
    incomplete = [view for view in indices if view not in complete]
    partial = [view for view in incomplete if set(indices[view]) != {None}]
    if not (required := incomplete if is_only_table else [v for v in partial if v in namesakes or not complete]):
        return complete
    missing = {view: list_missing_columns(view, columns) for view in [*complete, *required]}
    usable = {
        view.select_columns(set(view.columns).difference(missing[view])): [columns[i] for i in row if i is not None]
        for view, row in indices.items()
        if view in missing and len(row) - len(missing[view]) >= view.min_column_count
    }
    unusable = [view for view in required if len(view.columns) - len(missing[view]) < view.min_column_count]
    if not unusable:
        return usable
    if usable and not set(unusable).intersection(partial):
        raise create_missing_views_error(unusable, tuple(usable), table.name)
    if unusable[0].allows_missing_columns:
        check_missing_columns(unusable[0], missing[unusable[0]], table.name)
    raise create_missing_columns_error(list(dict.fromkeys(c for view in unusable for c in missing[view])), table.name)


def _group_by_prefix(annotated: AnnotatedTable, columns: list[str]) -> ViewColumns:
    """Group columns such as rna_1, rna_2, protein_a, protein_b. Unless a few groups cover most, return one view."""
    if not annotated.table.has_names or len(columns) < 2 or all(map(str.isdigit, columns)):
        return {"view0": columns}
    best_ungrouped, best_groups = columns, {}
    for pattern in _PREFIX_PATTERNS:
        by_prefix: ViewColumns = {}
        for column in columns:
            match = re.match(pattern, column)
            by_prefix.setdefault(normalize_name(match[1]) if match else "", []).append(column)
        groups = {group[0][: len(prefix)]: group for prefix, group in by_prefix.items() if prefix and len(group) > 1}
        ungrouped = [column for prefix, group in by_prefix.items() if not prefix or len(group) == 1 for column in group]
        max_groups = 8 if ungrouped else MAX_VIEWS
        if len(ungrouped) < len(best_ungrouped) and len(groups) <= max_groups and "other" not in groups:
            best_ungrouped, best_groups = ungrouped, groups
    if len(best_ungrouped) > len(columns) / 3:
        annotated.notes.append("The columns are one view, as their names suggest no groups (--view changes it).")
        return {annotated.stem: columns}
    annotated.notes.append("Columns are grouped into views by the start of their names (--view changes it).")
    other_columns = set(best_ungrouped)
    return best_groups | {"other": [column for column in columns if column in other_columns]}
