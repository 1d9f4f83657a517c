"""Opening user-supplied locations as a Source: find the tables, complete their spec, and join them."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.datasets.paper import PAPER_SETS, fetch_dataset
from tmlc_dist.data.formats.files import FORMAT_NAMES, File, list_files
from tmlc_dist.data.formats.image_directory import find_image_set
from tmlc_dist.data.images.cells import has_image_suffix
from tmlc_dist.data.infer.completion import build_file_spec, infer_spec
from tmlc_dist.data.infer.file_roles import TableEntry, find_tables, get_table_stem, group_files_by_part, is_label_file
from tmlc_dist.data.infer.reading import list_sheets, open_tables
from tmlc_dist.data.joining.derived_sources import StackedSource
from tmlc_dist.data.joining.joined_source import JoinedSource
from tmlc_dist.data.names import PART_ORDER, filter_by_role, format_list, match_patterns
from tmlc_dist.data.preprocessing import map_encoders, subtract_large_offsets
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.source import Source
from tmlc_dist.data.spec import (
    DatasetOptions,
    FileSpec,
    ReadOptions,
    Spec,
    get_non_default_fields,
    read_spec,
    to_string_list,
)
from tmlc_dist.data.validation import require_matches
from tmlc_dist.errors import ConfigError, DataError
from tmlc_dist.support.storage import Location, split_options

_DOCUMENTATION_STEM = re.compile(
    r"(read[_ ]?me|about|licen[cs]e|notes?|changelog|citation|codebook|data[_ ]dictionary|legend|(md5|sha\d*)sums?)\b.*"
)
type EntriesByPart = dict[
    str | None, list[TableEntry]
]  # keyed by train, validation and test, or by None for unsplit data


def open_source(
    src: Location | Sequence[Location],
    options: ReadOptions | None = None,
    schema: Schema | None = None,
    *,
    unlabelled: bool = False,
) -> Source:
    """Open files, directories, URIs, a spec or a named set. With a model's `schema`, the result has that model's views.

    Without a schema the rows are for training, so those that lack a label are left out unless `unlabelled` is set.
    """
    options = options or ReadOptions()
    locations = [os.fspath(location) for location in ([src] if isinstance(src, str | os.PathLike) else src)]
    if not locations or not all(locations):
        raise DataError("No data was given. Name a file, a directory or a URI.")
    name = ", ".join(locations) if len(locations) < 4 else f"{locations[0]} and {len(locations) - 1:,} more"
    auxiliary = _find_auxiliary_tables(options)
    skipped: list[File] = []
    if any(map(_is_spec, locations)):
        if len(locations) > 1:
            raise ConfigError(f"A spec lists all the files, so give it alone, not {name}.")
        spec = read_spec(locations[0])
        options = replace(
            options, **get_non_default_fields(spec, DatasetOptions) | get_non_default_fields(options, DatasetOptions)
        )
        parts = _find_entries_in_spec(spec, options)
    else:
        parts = _find_entries_in_files(name, locations, auxiliary, options, skipped)
    sources: dict[str, Source] = {}
    members: list[AnnotatedTable] = []
    specs: list[FileSpec] = []
    for part, entries in parts.items():  # the training part's schema applies to the other parts
        part_name, known_schema = (
            f"{name} ({part})" if part else name,
            next((s.schema for s in sources.values()), schema),
        )
        part_members = open_tables(part_name, entries + auxiliary, options, known_schema)
        group = next((member.group for member in members if member.group and not member.group.isdigit()), None)
        time = options.time or next((member.time for member in members if member.time), None)
        for member in part_members:
            member.spec = replace(member.spec, part=part)  # type: ignore[arg-type]
        infer_spec(part_name, part_members, replace(options, group=options.group or group, time=time), known_schema)
        for member in part_members:  # the names of a ClassLabel are classes verbatim, even NA
            member.table.has_final_labels |= member.label in member.table.class_names
        sources[part or ""] = JoinedSource(part_name, part_members, options)
        specs += [build_file_spec(member, options, known_schema) for member in part_members]
        members += part_members
    source = next(iter(sources.values()))
    if len(sources) > 1:
        label_files = [member.files[0] for member in members if member.spec.holds == "labels"]
        if len(set(label_files)) < len(label_files) and not all(part.has_ids for part in sources.values()):
            raise DataError(f"{name}: one file of labels cannot serve train and test without ids. Give one per part.")
        source = StackedSource(
            name, sources.items(), options, all(member.table.has_final_labels for member in members if member.label)
        )
    has_images = any(member.image_columns for member in members)  # then a column names the image files
    unused = [file for file in skipped if not (has_images and has_image_suffix(file.base_name))]
    source.ignored = tuple(dict.fromkeys([*source.ignored, *(f.sheet or f.relative_path or f.name for f in unused)]))
    source.resolved_spec = Spec(files=specs, **get_non_default_fields(options, DatasetOptions))
    if schema is not None:
        return source.prepare_for_model(schema)
    require_matches("--ignore", options.ignore, [*source.ignored, *(file.base_name for file in skipped)], name)
    source = subtract_large_offsets(map_encoders(source, lambda encoder: encoder.narrow_features()))
    return source if unlabelled else source.drop_unlabelled_rows()


def open_with_absent_views(
    src: Sequence[Location], options: ReadOptions, schema: Schema, absent: Sequence[str]
) -> Source:
    """Open `src` for a model's `schema`, with the views in `absent` missing. A text column names all its views."""
    names = {view: [view.name, *(view.columns if view.dedicated_encoder else ())] for view in schema}
    subject = f"The model, whose views are {format_list((view.name for view in schema), 64)},"
    require_matches("--absent", absent, [name for aliases in names.values() for name in aliases], subject)
    present = tuple(view for view in schema if not match_patterns(absent, names[view]))
    if not present:
        raise ConfigError("--absent names every view of the model. At least one is needed.")
    source = open_source(src, options, present)
    return source.pad_to(schema) if absent else source


def list_input_paths(src: Sequence[str]) -> list[str]:
    """Return the locations in `src`, followed by those that a spec among them references."""
    entries = [entry for location in src if _is_spec(location) for entry in read_spec(location).files]
    return [
        *src,
        *(path for entry in entries for path in to_string_list(entry.path) + to_string_list(entry.feature_names)),
    ]


def _is_spec(location: str) -> bool:
    return split_options(location)[0].lower().endswith((".yaml", ".yml"))


def _list_data_files(location: str, sheet: str | None, options: ReadOptions, skipped: list[File]) -> list[File]:
    if location.lower() in PAPER_SETS and not os.path.exists(location):
        return [File(str(fetch_dataset(location).absolute()), "", location)]
    selected: list[File] = []
    images: list[File] = []
    skipped_count = len(skipped)
    for file in list_files(location):
        # A column pattern such as 'batch*' must not exclude a file, so a file pattern needs a suffix.
        ignored = match_patterns(
            [pattern for pattern in options.ignore if "." in pattern], [file.base_name, file.relative_path]
        )
        if not ignored and has_image_suffix(file.base_name):
            images.append(file)
            continue
        if not ignored and not file.relative_path and file.format is None:
            file.require_data()
            raise DataError(f"{file.name} is not a format that can be read. Save it as {FORMAT_NAMES}.")
        if ignored or file.format is None or (file.relative_path and filter_by_role(_DOCUMENTATION_STEM, [file.stem])):
            skipped.append(file)
            continue
        for sheet_file in list_sheets(file, sheet):
            is_excluded = sheet_file.sheet not in (None, sheet) and (
                filter_by_role(_DOCUMENTATION_STEM, [sheet_file.stem]) or sheet_file.sheet in options.ignore
            )
            (skipped if is_excluded else selected).append(sheet_file)
    if image_set := find_image_set(location, images, selected, skipped[skipped_count:]):
        return [image_set]
    skipped += images
    return selected


def _find_auxiliary_tables(options: ReadOptions) -> list[TableEntry]:
    """Return the tables that --label-file and --mask name."""
    mask = options.mask if posixpath.splitext(options.mask or "")[1] in (".csv", ".tsv", ".txt", ".parquet") else None
    entries = []
    for holds, location in (("labels", options.label_file), ("mask", mask)):
        if location is not None:
            files = _list_data_files(location, options.sheet, ReadOptions(), [])
            if len(files) != 1 or files[0].format not in ("text", "parquet", "excel"):
                raise ConfigError(
                    f"{location} is not one CSV, TSV, parquet or Excel table, as a file of {holds} must be."
                )
            entries.append(TableEntry(holds, files, FileSpec(holds=holds)))  # type: ignore[arg-type]
    return entries


def _find_entries_in_files(
    name: str, locations: list[str], auxiliary: list[TableEntry], options: ReadOptions, skipped: list[File]
) -> EntriesByPart:
    files = [file for location in locations for file in _list_data_files(location, options.sheet, options, skipped)]
    sheets = [file.sheet or "" for file in files + [entry.files[0] for entry in auxiliary]]
    if options.sheet and options.sheet not in sheets:
        raise DataError(
            f"{name} has no sheet {options.sheet!r} for --sheet. It has {format_list(filter(None, sheets))}."
        )
    if len({(file.location, file.sheet) for file in files}) < len(files):
        raise DataError(f"{name} names a file twice. Give each once.")
    auxiliary_files = {(entry.files[0].location, entry.files[0].sheet) for entry in auxiliary}
    if not (files := [file for file in files if (file.location, file.sheet) not in auxiliary_files]):
        raise DataError(f"{name} has no {FORMAT_NAMES} file to read.")
    has_label_file = options.label_file is not None
    return {
        part: find_tables(name, part_files, has_label_file, skipped)
        for part, part_files in group_files_by_part(files).items()
    }


def _find_entries_in_spec(spec: Spec, options: ReadOptions) -> EntriesByPart:
    named_parts = [part for part in PART_ORDER if any(entry.part == part for entry in spec.files)]
    parts: EntriesByPart = {part: [] for part in named_parts} or {None: []}
    for entry in spec.files:
        files = [
            file
            for path in to_string_list(entry.path)
            for file in _list_data_files(
                path, entry.sheet, ReadOptions(ignore=to_string_list(entry.images and entry.ignore)), []
            )
            if not entry.sheets or file.sheet in (None, *entry.sheets)
        ]
        if not files or (entry.sheet and files[0].sheet != entry.sheet):
            raise DataError(
                f"{entry.path}, which the spec names, has no {f'sheet {entry.sheet!r}' if entry.sheet else 'table'}."
            )
        if entry.holds is None and entry.views is None and len(spec.files) > 1 and is_label_file(files[0]):
            entry = replace(entry, holds="labels")
        if entry.holds == "labels" and options.label_file:
            continue
        for table_files in [[file] for file in files] if files[0].sheet and not entry.sheets else [files]:
            stem = (
                posixpath.basename(table_files[0].root)
                if table_files[0].relative_path
                else get_table_stem(table_files[0])
            )
            for part in [entry.part] if entry.part else parts:
                parts[part].append(TableEntry(stem, table_files, entry))
    return {part: sorted(entries, key=lambda entry: entry.spec.holds is not None) for part, entries in parts.items()}
