"""Completion of a data set's spec by inference, and export of the completed spec."""

import posixpath
from dataclasses import replace
from itertools import chain
from typing import Any

from tmlc_dist.data.annotated_table import ROLES, AnnotatedTable
from tmlc_dist.data.encoders.embedding import EmbeddingEncoder
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.formats.files import File, list_files
from tmlc_dist.data.formats.text import TextTable
from tmlc_dist.data.infer.groups import check_group_leakage, infer_group_from_ids
from tmlc_dist.data.infer.leakage import exclude_leaking_columns
from tmlc_dist.data.infer.roles import infer_roles, resolve_view_patterns
from tmlc_dist.data.infer.time_column import drop_group_of_recurring_events, infer_time_column
from tmlc_dist.data.infer.views import infer_views
from tmlc_dist.data.names import deduplicate_names, format_list, match_patterns
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.spec import NONE, Dialect, FileSpec, ReadOptions
from tmlc_dist.data.validation import require_matches
from tmlc_dist.errors import DataError


def infer_spec(name: str, tables: list[AnnotatedTable], options: ReadOptions, schema: Schema | None) -> None:
    """Assign a role to every column of `tables` and build their views. `schema` is the model's, in prediction."""
    infer_roles(name, tables, options, schema)
    infer_time_column(name, tables, options, schema)
    label_table = None if schema else next((annotated for annotated in tables if annotated.label), None)
    feature_table_count = sum(not annotated.spec.holds and annotated.spec.views != {} for annotated in tables)
    for annotated in tables:
        is_only_table = feature_table_count == 1 and not annotated.spec.feature_names
        patterns = resolve_view_patterns(annotated, options)
        has_vectors = any(annotated.table.kinds[column] == "vector" for column in annotated.get_unassigned_columns())
        # Any other pattern requests its columns, and scalar columns beside vectors are no features by default.
        if label_table and (
            not has_vectors if patterns is None else any("*" in view_patterns for view_patterns in patterns.values())
        ):
            exclude_leaking_columns(annotated, label_table)
        infer_views(annotated, patterns, options, schema, is_only_table)
        if annotated.spec.feature_names:
            _apply_feature_names(annotated, list_files(annotated.spec.feature_names)[0])
    names = [view.name for annotated in tables for view in annotated.views]
    for annotated in tables:  # single views with equal names, such as `embedding`, take their tables' names
        if len(annotated.views) == 1 and names.count(next(iter(annotated.views)).name) > 1:
            annotated.views = {replace(view, name=annotated.stem): columns for view, columns in annotated.views.items()}
            annotated.view_columns = {view.name: columns for view, columns in annotated.views.items()}
    columns = [column for annotated in tables for column in annotated.table.kinds]
    found_views = {
        view for annotated in tables for view in (*annotated.view_columns, *annotated.table.settings.get("views", ()))
    }
    missing_views = [view for view in options.get_view_patterns() if view not in found_views and not schema]
    if missing_views or not names:
        problem = f"no column for --view {missing_views[0]}" if missing_views else "no view: no column of features"
        excluded = [key for annotated in tables for key in annotated.table.excluded]
        advice = f" It also has {format_list(excluded)}, which --view may name." * bool(excluded)
        raise DataError(f"{name} has {problem}. Its columns are {format_list(columns, 20)}.{advice}")
    if not schema and not any(annotated.table.is_resolved for annotated in tables):
        require_matches("--view", list(chain(*options.get_view_patterns().values())), columns, name)
        typed_patterns = (*options.categories, *options.text)
        if unused := [pattern for pattern in typed_patterns if not match_patterns([pattern], columns)]:
            raise DataError(
                f"{name} has nothing named {format_list(unused)} for --category or --text. Check the spelling."
            )
        require_matches("--image", [pattern for pattern in options.images if pattern != NONE], columns, name)
        kinds = {encoder.kind for annotated in tables for view in annotated.views for encoder in view.encoders}
        if options.image_models and ImageEncoder.kind not in kinds:
            raise DataError(f"{name} has no image column for --image-model. Name one with --image.")
        if options.embed and EmbeddingEncoder.kind not in kinds:
            raise DataError(f"{name} has no text column for --embed. Name one with --text.")
    if label_table:
        if not options.id_prefix:
            infer_group_from_ids(tables, label_table)
        check_group_leakage(tables, label_table)
        drop_group_of_recurring_events(tables, label_table)


def _apply_feature_names(annotated: AnnotatedTable, file: File) -> None:
    if annotated.table.has_names or len(annotated.views) != 1 or next(iter(annotated.views)).encoders:
        annotated.table.excluded += (file.base_name,)
        return
    ((view, columns),) = annotated.views.items()
    table = TextTable(file, Dialect(header=False, skip_lines=0, encoding=annotated.spec.encoding))
    features = deduplicate_names(
        list(map(str, table.read_column(list(table.kinds)[-1]).tolist())), file.name, annotated.notes
    )
    if len(features) != view.width:
        raise DataError(
            f"{file.name} has {len(features):,} names for the {view.width:,} features of {annotated.table.name}. "
            f"Give one name per line and no header, or exclude it with --ignore {file.base_name}."
        )
    annotated.views = {replace(view, features=tuple(features)): columns}


def build_file_spec(annotated: AnnotatedTable, options: ReadOptions, schema: Schema | None) -> FileSpec:
    """Return a spec that reads this table identically without any inference."""
    unassigned = annotated.get_unassigned_columns()
    typed_columns: dict[str, list[str]] = {}
    for encoder in (encoder for view in annotated.views for encoder in view.encoders):
        is_stored_as_cells = annotated.table.kinds.get(encoder.column, "vector") != "vector"
        if encoder.spec_key and is_stored_as_cells and (encoder.has_dedicated_view or not schema):
            typed_columns.setdefault(encoder.spec_key, []).append(encoder.column)

    def abbreviate_columns(name: str, columns: list[str]) -> list[str]:
        abbreviations = (
            [pattern] for pattern in (f"{name}_*", f"{name}*", "*") if match_patterns([pattern], unassigned) == columns
        )
        return next(abbreviations, columns) if len(columns) > 8 else columns

    settings: dict[str, Any] = {role: getattr(annotated, role) or NONE for role in ROLES} | {
        "path": _get_spec_path(annotated.files),
        "time": annotated.time,
        "joins_on": annotated.joins_on,
        "mask": annotated.mask or None,
        "views": resolve_view_patterns(annotated, options)
        if schema
        else {name: abbreviate_columns(name, columns) for name, columns in annotated.view_columns.items()},
        "ignore": list(dict.fromkeys([*annotated.table.excluded, *annotated.ignored])),
        **dict.fromkeys(annotated.spec.typed_patterns.keys() - {"numbers"}),
        **{key: list(dict.fromkeys(columns)) for key, columns in typed_columns.items()},
    }
    return replace(annotated.spec, **settings | dict(annotated.table.settings))


def _get_spec_path(files: list[File]) -> str | list[str]:
    """Return the directory of `files` if it has no other data (keeping Hive partitions), or else their paths."""
    locations = list(dict.fromkeys(file.location for file in files))
    share_directory = all(file.relative_path and file.root == files[0].root for file in files)
    if share_directory and (len(files) > 1 or "=" in files[0].relative_path):
        common_path = posixpath.commonpath([posixpath.dirname(file.relative_path) for file in files])
        parent = "/".join(name for name in common_path.split("/") if "=" not in name or files[0].format != "parquet")
        directory = File(files[0].root, parent, "").location
        listing = [file for file in list_files(directory) if file.format and not file.stem.lower().startswith("readme")]
        if [file.location for file in listing] == locations:
            return directory
    return locations
