"""Classification of input files: feature tables, shards of one table, labels, groups, masks and feature names."""

import posixpath
import re
from dataclasses import dataclass, field, replace
from itertools import takewhile

from tmlc_dist.data.formats.files import File
from tmlc_dist.data.formats.image_directory import IMAGE_COLUMN, IMAGE_FORMAT
from tmlc_dist.data.formats.parquet import ParquetTable
from tmlc_dist.data.names import (
    GROUP,
    ID,
    LABEL,
    PART_BY_ALIAS,
    PART_ORDER,
    filter_by_role,
    format_list,
    match_patterns,
    split_part_name,
)
from tmlc_dist.data.spec import FileSpec
from tmlc_dist.data.validation import MAX_VIEWS
from tmlc_dist.errors import DataError
from tmlc_dist.support.storage import split_options

VARIABLE_FORMATS = ("matlab", "npz", "npy")
_LABEL_FILE = re.compile(rf"{LABEL.pattern}|y|.*[_. -]labels?|labels?[_. -].*")
_FEATURE_NAMES_FILE = re.compile(r"(.+?)[_. -]feat(?:ure)?[_. -]?names?", re.IGNORECASE)
_VIEW = re.compile(r"(view|modality)[_. -]?\d+", re.IGNORECASE)
_SHARD = re.compile(r"(part|shard|chunk)[_. -]?\d.*|[\d_-]{4,}|.*\d-of-\d+", re.IGNORECASE)


@dataclass
class TableEntry:
    """The files of one table, before they are opened."""

    stem: str
    files: list[File]
    spec: FileSpec
    opened_tables: dict[File, ParquetTable] = field(default_factory=dict)  # avoids a second read of each footer


def get_table_stem(file: File) -> str:
    return split_part_name(file.stem)[0] or file.stem


def is_label_file(file: File) -> bool:
    return file.format not in VARIABLE_FORMATS and bool(filter_by_role(_LABEL_FILE, [get_table_stem(file)]))


def is_group_file(stem: str) -> bool:
    return bool(filter_by_role(GROUP, [stem.removesuffix("s")]) or match_patterns(["group", "groups"], [stem]))


def group_files_by_part(files: list[File]) -> dict[str | None, list[File]]:
    """Return the files of each part (train, validation, test) by file or directory name, or {None: files}."""
    part_by_file = {}
    paths = [split_options(file.location)[0].lower().split("/")[:-1] for file in files]
    common_depth = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))))
    for file, path in zip(files, paths, strict=True):
        # For parquet, a directory such as split=train is a Hive partition and becomes a column.
        names = [
            directory.rpartition("=")[2] if file.format == "text" else directory for directory in path[common_depth:]
        ]
        directory_parts = [PART_BY_ALIAS[directory] for directory in names if directory in PART_BY_ALIAS]
        name_part = split_part_name(file.stem)[1] or split_part_name(replace(file, sheet=None).stem)[1]
        part_by_file[file] = directory_parts[0] if directory_parts else name_part
    present_parts = [part for part in PART_ORDER if part in part_by_file.values()]
    # Beside .npy files without a part in their name, train_idx is an ordinary variable.
    if (
        len(present_parts) < 2
        or "train" not in present_parts
        or (None in part_by_file.values() and files[0].format == "npy")
    ):
        return {None: files}
    unassigned = [file for file, role in part_by_file.items() if role is None]
    if unexpected := [
        file.name for file in unassigned if not is_label_file(file) and not _FEATURE_NAMES_FILE.fullmatch(file.stem)
    ]:
        raise DataError(
            f"{format_list(unexpected)} is named neither train nor test, as the other files are. Rename it, or use "
            "--ignore. To split whole tables, give one of them a `split` column."
        )
    return {part: [file for file, role in part_by_file.items() if role in (part, None)] for part in present_parts}


def find_tables(name: str, files: list[File], has_label_file: bool, skipped: list[File]) -> list[TableEntry]:
    """Return one entry per table. If `has_label_file`, files named as labels are appended to `skipped`."""
    matches = {file: _FEATURE_NAMES_FILE.fullmatch(file.stem) for file in files if file.format == "text"}
    feature_name_files = {match[1]: file for file, match in matches.items() if match}
    files = [file for file in files if file not in feature_name_files.values()]
    label_files = [file for file in files if is_label_file(file)] if len(files) > 1 else []
    if match_patterns(["z"], map(get_table_stem, files)):  # x, y and z are axes
        label_files = [file for file in label_files if not match_patterns(["y"], [get_table_stem(file)])]
    files = [file for file in files if file not in label_files]
    if not files:
        raise DataError(f"{name} has labels or feature names, but no table of features.")
    entries = _group_parquet_files([file for file in files if file.format == "parquet"])
    if variables := [file for file in files if file.format in VARIABLE_FORMATS]:
        entries.append(TableEntry(get_table_stem(variables[0]), variables, FileSpec()))
    if image_sets := [file for file in files if file.format == IMAGE_FORMAT]:
        entries.append(TableEntry(IMAGE_COLUMN, image_sets, FileSpec()))
    table_files = [file for file in files if file.format not in ("parquet", IMAGE_FORMAT, *VARIABLE_FORMATS)]
    if len(table_files) > 1 and all(file.format == "text" and _SHARD.fullmatch(file.stem) for file in table_files):
        # Spark writes an empty partition as an empty file or as only the header.
        prefixes = [file.read_prefix(1 << 16) for file in table_files]
        header = max(prefixes, key=len).partition(b"\n")[0] + b"\n"
        non_empty = [file for file, prefix in zip(table_files, prefixes, strict=True) if prefix not in (b"", header)]
        entries.append(TableEntry(_get_table_name(table_files[0]), non_empty or table_files, FileSpec()))
    else:
        for file in table_files:
            holds = "mask" if len(files) > 1 and match_patterns(["mask", "masks"], [get_table_stem(file)]) else None
            names_path = (
                feature_name_files[get_table_stem(file)].location
                if get_table_stem(file) in feature_name_files
                else None
            )
            entries.append(TableEntry(get_table_stem(file), [file], FileSpec(holds=holds, feature_names=names_path)))  # type: ignore[arg-type]
    skipped += label_files if has_label_file else []
    return entries + [
        TableEntry("labels", [file], FileSpec(holds="labels")) for file in label_files if not has_label_file
    ]


def _group_parquet_files(files: list[File]) -> list[TableEntry]:
    """Group files with the same columns as shards of one table, unless they hold the same samples."""
    tables = {file: ParquetTable(file) for file in files}
    files = [file for file in files if tables[file].n_rows] or files[:1]
    files_by_schema: dict[frozenset[tuple[str, bool]], list[File]] = {}
    for file in files:
        files_by_schema.setdefault(
            frozenset((column, kind == "vector") for column, kind in tables[file].kinds.items()), []
        ).append(file)
    vectors = [column for columns in files_by_schema for column, is_vector in columns if is_vector]
    # Tables with ids and one vector column each are separate views. Otherwise a shared vector column indicates shards.
    has_keyed_views = len(vectors) <= len(files_by_schema) and all(
        filter_by_role(ID, dict(columns)) for columns in files_by_schema
    )
    if len(set(map(_get_table_name, files))) == 1 or (len(set(vectors)) < len(vectors) and not has_keyed_views):
        files_by_schema = {frozenset(): files}
    entries = []
    for schema_files in files_by_schema.values():
        files_by_table: dict[str, list[File]] = {}
        for file in schema_files:
            files_by_table.setdefault(_get_table_name(file), []).append(file)
        # Stems that differ only in digits are shards, unless they match `_VIEW`.
        stems = {stem if _VIEW.fullmatch(stem) else re.sub(r"\d", "", stem) for stem in files_by_table}
        has_distinct_stems = 1 < len(stems) == len(files_by_table) <= MAX_VIEWS and not any(
            "=" in stem for stem in stems
        )
        if len(files_by_table) > 1 and not (
            has_distinct_stems
            and _have_same_samples(
                *([tables[file] for file in table_files] for table_files in list(files_by_table.values())[:2])
            )
        ):
            files_by_table = {posixpath.basename(posixpath.dirname(schema_files[0].location)): schema_files}
        entries += [TableEntry(stem, table_files, FileSpec(), tables) for stem, table_files in files_by_table.items()]
    return entries


def _get_table_name(file: File) -> str:
    """Return the file's stem, or its directory's name if it is a shard."""
    return posixpath.basename(posixpath.dirname(file.location)) if _SHARD.fullmatch(file.stem) else get_table_stem(file)


def _have_same_samples(first: list[ParquetTable], second: list[ParquetTable]) -> bool:
    kinds = first[0].kinds
    scalars = [column for column, kind in kinds.items() if kind != "vector"]
    keys = filter_by_role(ID, scalars) or [
        c for c in first[0].index_columns if not c.startswith("__") or kinds.get(c) == "text"
    ]
    column = next(iter(keys or filter_by_role(LABEL, scalars)), None)
    if kinds != second[0].kinds or len(kinds) - len(scalars) > 1 or column is None:
        return False
    first_values, second_values = (
        [value for table in tables for value in table.read_column(column).tolist()] for tables in (first, second)
    )
    if not keys:
        return first_values == second_values and len(set(first_values)) > 1
    return 2 * len(set(first_values) & set(second_values)) > min(len(first_values), len(second_values))
