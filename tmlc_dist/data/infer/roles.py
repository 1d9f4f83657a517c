"""Assignment of column roles, in order of precedence: as specified, by name, by content."""

import re

from tmlc_dist.data.annotated_table import ROLES, TOKEN_SLICE, AnnotatedTable
from tmlc_dist.data.encoders.text import is_prose
from tmlc_dist.data.formats.table import Table
from tmlc_dist.data.images.columns import assign_path_ids, mark_image_columns
from tmlc_dist.data.infer.groups import MIN_ENTITY_COUNT, infer_fallback_group, infer_group_by_name
from tmlc_dist.data.infer.ids import compute_distinct_ratio, get_distinct_values, infer_ids
from tmlc_dist.data.infer.joins import infer_joins
from tmlc_dist.data.infer.labels import infer_labels
from tmlc_dist.data.names import (
    ID,
    INDEX,
    LABEL,
    OTHER_ID,
    SPLIT,
    SPLIT_IF_TEXT,
    filter_by_role,
    find_name_indices,
    format_list,
    has_wildcard,
    match_patterns,
    normalize_name,
)
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.spec import NONE, ReadOptions, to_string_list
from tmlc_dist.data.validation import require_matches
from tmlc_dist.errors import DataError

_NON_VIEW_VECTORS = re.compile(r"labels?|input_ids|token_type_ids|attention_mask")  # list columns of labels or tokens


def resolve_view_patterns(annotated: AnnotatedTable, options: ReadOptions) -> dict[str, list[str]] | None:
    """Return the column patterns of each view requested of this table, or None if the views are to be inferred."""
    if annotated.table.is_resolved:
        return None
    if annotated.spec.holds and options.views:  # a label table contributes only columns named in full
        return {
            name: [pattern for pattern in patterns if not has_wildcard(pattern)]
            for name, patterns in options.get_view_patterns().items()
        }
    if options.views or annotated.spec.views is None:
        return options.get_view_patterns() or ({} if annotated.spec.holds else None)
    return {name: to_string_list(patterns) for name, patterns in annotated.spec.views.items()}


def infer_roles(name: str, tables: list[AnnotatedTable], options: ReadOptions, schema: Schema | None) -> None:
    """Set the id, label, group, split, mask and ignored columns of `tables`, which form the data set `name`."""
    has_label_file = any(annotated.spec.holds == "labels" for annotated in tables)
    for annotated in tables:
        _apply_column_selection(annotated, options, schema)
        mark_image_columns(annotated, options, schema)
        flags = {role: getattr(options, role, None) for role in ROLES}
        if has_label_file and annotated.spec.holds != "labels" and re.fullmatch(r"-?\d+", options.label or ""):
            flags["label"] = None  # a position refers to the label file
        for role, flag in flags.items():
            _apply_explicit_role(annotated, role, flag, schema)
    for role in ("label", "id", "group", "mask"):
        reference = getattr(options, role)
        is_required = reference not in (None, NONE) and (role == "id" or not schema)
        if is_required and not any(getattr(annotated, role) for annotated in tables):
            columns = [column for annotated in tables for column in annotated.table.kinds]
            raise DataError(
                f"{name} has no column {reference!r} for --{role}. Its columns are {format_list(columns, 20)}."
            )
    if options.label and any(annotated.label for annotated in tables):
        for annotated in tables:
            annotated.fixed_roles.add("label")
    for annotated in tables:
        _infer_roles_by_name(annotated, has_label_file or options.label is not None, schema)
        candidates = annotated.get_role_candidates()
        key_columns = [getattr(annotated, role) for role in ROLES] + filter_by_role(ID, candidates)
        key_columns += candidates[:2] + candidates[-1:] * (len(tables) > 1)
        annotated.table.register_columns(
            [c for c in key_columns if c in annotated.table.kinds and not annotated.table.has_fractions(c)]
        )
        infer_group_by_name(annotated)
    infer_ids(tables, schema)
    assign_path_ids(tables)
    infer_joins(tables, options)
    infer_labels(tables, schema)
    infer_fallback_group(tables)
    for annotated in tables:
        _exclude_reserved_columns(annotated, schema)


def infer_frame_roles(annotated: AnnotatedTable, schema: Schema | None, has_default_index: bool) -> None:
    """Infer the roles in a data frame given to the estimator, by the rules for files.

    The caller selected the columns and has no flag to keep one, so two kinds stay features: names that only resemble
    `split`, and low-cardinality codes such as `region_id`.
    """
    _apply_model_features(annotated, schema)
    mark_image_columns(annotated, ReadOptions(), schema)
    infer_group_by_name(annotated)
    infer_fallback_group([annotated])
    candidates = annotated.get_role_candidates()
    labels, ids = annotated.filter_non_fractional(filter_by_role(LABEL, candidates)), _find_id_columns(annotated)
    if "label" not in annotated.fixed_roles:
        annotated.label = min(labels, key=lambda column: normalize_name(column) != "label", default=None)
    if has_default_index:
        annotated.id = min(ids, key=lambda column: compute_distinct_ratio(annotated, column) < 1, default=None)
    annotated.exclude_columns([column for column in labels + ids if column not in (annotated.label, annotated.id)])
    codes = annotated.filter_non_fractional(filter_by_role(OTHER_ID, annotated.get_role_candidates()))
    annotated.requested_features.update(
        [column for column in codes if len(get_distinct_values(annotated, column)) < MIN_ENTITY_COUNT],
        [column for column in _find_split_columns(annotated) if normalize_name(column) != "split"],
        [column for column, kind in annotated.table.kinds.items() if kind == "vector"],
    )
    _exclude_reserved_columns(annotated, schema)


def _apply_model_features(annotated: AnnotatedTable, schema: Schema | None) -> None:
    annotated.explicit_features = {column for view in schema or () for column in view.columns}
    annotated.requested_features |= annotated.explicit_features


def _find_id_columns(annotated: AnnotatedTable) -> list[str]:
    columns = annotated.filter_non_fractional(filter_by_role(ID, annotated.get_role_candidates()))
    return [c for c in columns if annotated.table.kinds[c] == "number" or not is_prose(annotated.get_values(c))]


def _resolve_column(table: Table, reference: str, role: str) -> str | None:
    """Return the column that `reference` denotes for `role`: a name, a position, or a token slice for the group."""
    columns = list(table.kinds)
    (index,) = find_name_indices([reference], columns)
    if index is None and role == "id" and reference == "index":
        return next(iter((*table.index_columns, *filter_by_role(INDEX, columns))), None)
    if index is None and role == "group" and (match := TOKEN_SLICE.fullmatch(reference)):
        column = _resolve_column(table, match[1], "id")
        return column and column + match[2]
    if index is None and re.fullmatch(r"-?[0-9]+", reference):
        columns = [name for name in columns if name not in table.index_columns]  # parquet stores a frame's index last
        index = int(reference) if -len(columns) <= int(reference) < len(columns) else None
    if index is not None and table.kinds[columns[index]] == "vector":
        raise DataError(
            f"{table.name}: column {reference!r} holds lists, but the {role} is one integer or text per row."
        )
    return None if index is None else columns[index]


def _apply_column_selection(annotated: AnnotatedTable, options: ReadOptions, schema: Schema | None) -> None:
    """Record the columns that the flags and the spec select as features, as ignored, or as the mask."""
    table, spec = annotated.table, annotated.spec
    typed_patterns = [pattern for patterns in spec.typed_patterns.values() for pattern in patterns]
    requested = [
        pattern for patterns in (resolve_view_patterns(annotated, options) or {}).values() for pattern in patterns
    ]
    requested += [*typed_patterns, *options.categories, *options.text]
    _apply_model_features(annotated, schema)
    annotated.explicit_features.update(
        match_patterns(
            [pattern for pattern in requested if pattern in table.kinds or not has_wildcard(pattern)], table.kinds
        )
    )
    annotated.requested_features = annotated.explicit_features.union(
        match_patterns([pattern for pattern in requested if pattern != "*"], table.kinds)
    )
    ignore = to_string_list(spec.ignore)  # an exact name overrides a view that lists the column; a pattern does not
    annotated.ignored = [
        c
        for c in match_patterns(ignore, table.kinds)
        if c not in requested or normalize_name(c) in map(normalize_name, ignore)
    ]
    annotated.ignored += match_patterns(options.ignore, table.kinds)
    if not schema and not table.is_resolved:
        names = [
            name
            for patterns_in_spec in (*(spec.views or {}).values(), spec.ignore, typed_patterns)
            for name in to_string_list(patterns_in_spec)
        ]
        require_matches("the spec", names, [*table.kinds, *table.excluded], table.name)
    annotated.joins_on = spec.joins_on
    if "mask" in table.roles:
        annotated.mask = to_string_list(table.roles["mask"])
    elif spec.holds == "mask" and not spec.mask:
        keys = {spec.id, *filter_by_role(ID, table.kinds), *filter_by_role(INDEX, table.kinds)}
        annotated.mask = [column for column, kind in table.kinds.items() if kind == "number" and column not in keys]
    else:
        annotated.mask = match_patterns(to_string_list(spec.mask or options.mask), table.kinds)


def _apply_explicit_role(annotated: AnnotatedTable, role: str, flag: str | None, schema: Schema | None) -> None:
    """Set `role` from `flag`, or else from the spec, or else from the role that the file declares."""
    table, spec_value = annotated.table, None if annotated.table.is_resolved else getattr(annotated.spec, role)
    column = (
        table.roles.get(role)
        if spec_value is None
        else None
        if spec_value == NONE
        else _resolve_column(table, spec_value, role)
    )
    if spec_value not in (None, NONE) and column is None and (role == "id" or not schema):
        raise DataError(
            f"{table.name} has no column {spec_value!r}, the spec's {role}. It has {format_list(table.kinds, 20)}."
        )
    if spec_value is None and column in annotated.ignored:
        column = None
    flag_column = _resolve_column(table, flag, role) if flag and flag != NONE and not table.is_resolved else None
    # A table without the --id column keeps its id. So does each under --id none, or its ids would become features.
    is_overridden = flag_column or (flag and role != "id" and (flag == NONE or spec_value))
    if is_overridden:
        annotated.ignored += [column] if column and column != flag_column else []
        column = flag_column
    if is_overridden or spec_value or role in table.roles or (flag and role == "group"):
        annotated.fixed_roles.add(role)
    setattr(annotated, role, column)


def _infer_roles_by_name(annotated: AnnotatedTable, has_external_label: bool, schema: Schema | None) -> None:
    table, candidates = annotated.table, annotated.get_role_candidates()
    if annotated.spec.holds == "groups" and "group" not in annotated.fixed_roles:
        annotated.group = candidates[-1] if candidates else None
        annotated.fixed_roles.add("group")
    if "label" not in annotated.fixed_roles and (not has_external_label or annotated.spec.holds == "labels"):
        labels = [
            c for c in filter_by_role(LABEL, candidates) if normalize_name(c) == "label" or not table.has_fractions(c)
        ]
        labels = match_patterns(["label"], labels) or labels
        if not labels and not match_patterns(["x"], candidates):
            labels = annotated.filter_non_fractional(match_patterns(["y"], candidates))
        if len(labels) > 1 and schema is None:
            raise DataError(f"{table.name}: each of {format_list(labels)} could be the label. Name one with --label.")
        annotated.label = labels[0] if len(labels) == 1 else None
    if "split" not in annotated.fixed_roles:
        splits = [
            c for c in _find_split_columns(annotated) if normalize_name(c) != "fold" or table.kinds[c] != "number"
        ]
        annotated.split = min(splits, key=lambda column: normalize_name(column) == "fold", default=None)


def _find_split_columns(annotated: AnnotatedTable) -> list[str]:
    candidates = annotated.get_role_candidates()
    return annotated.filter_non_fractional(filter_by_role(SPLIT, candidates)) + [
        c for c in filter_by_role(SPLIT_IF_TEXT, candidates) if annotated.table.kinds[c] != "number"
    ]


def _exclude_reserved_columns(annotated: AnnotatedTable, schema: Schema | None) -> None:
    """Exclude the remaining columns named like a label, id or split. A transposed table has only features."""
    table, candidates = annotated.table, annotated.get_role_candidates()
    if table.settings.get("samples") == "columns":
        return
    # If the table has another label, `class` is usually a feature such as a fare class.
    labels = [
        column
        for column in filter_by_role(LABEL, candidates)
        if normalize_name(column) != "class" or not annotated.label
    ]
    indexes = filter_by_role(INDEX, candidates) + [column for column in table.index_columns if column in candidates]
    reserved = labels + _find_id_columns(annotated) + filter_by_role(OTHER_ID, candidates) + indexes
    vectors = [column for column in annotated.get_unassigned_columns() if table.kinds[column] == "vector"]
    tokens = [] if schema else filter_by_role(_NON_VIEW_VECTORS, vectors)
    annotated.exclude_columns(annotated.filter_non_fractional(reserved) + _find_split_columns(annotated) + tokens)
    # Unnamed integer indexes repeat after concatenation, without identifying anything.
    annotated.excluded_ids += [
        column
        for column in indexes
        if column in annotated.ignored
        and (table.kinds[column] in ("text", "category") or not filter_by_role(INDEX, [column]))
    ]
