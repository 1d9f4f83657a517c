"""The spec of a data set: each file's dialect and each column's role. Unset fields are inferred."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from tmlc_dist.data.embedding.pinning import normalize_model_name
from tmlc_dist.errors import ConfigError, StorageError
from tmlc_dist.support import storage

NONE = "none"  # as the column of a role: the table has none, and inference is disabled
DateOrder = Literal["dmy", "mdy", "ymd"]
_PYDANTIC_CONFIG = {"extra": "forbid", "coerce_numbers_to_str": True}
_YAML_HEADER = "# How tmlc reads this data. Edit it and pass it as --data. Whatever is left out is inferred.\n"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The format options of a file."""

    sheet: str | None = None  # of a workbook, or the modality of a MuData file
    samples: Literal["rows", "columns"] | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: DateOrder | None = None  # of dates such as 01/02/2024
    encoding: str | None = None
    skip_lines: int | None = None
    class_names: bool | None = None  # whether a Hugging Face ClassLabel column is read as names rather than indices

    def __post_init__(self) -> None:
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and len(self.delimiter.encode()) != 1:
            raise ConfigError(f"--delimiter takes one ASCII character or 'tab', not {self.delimiter!r}.")
        if self.samples not in (None, "rows", "columns"):
            raise ConfigError(f"--samples takes 'rows' or 'columns', not {self.samples!r}.")
        if self.decimal not in (None, ".", ","):
            raise ConfigError(f"--decimal takes '.' or ',', not {self.decimal!r}.")
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise ConfigError(f"--date-order takes dmy, mdy or ymd, not {self.date_order!r}.")
        if self.skip_lines is not None and self.skip_lines < 0:
            raise ConfigError(f"--skip-lines takes a count from 0, not {self.skip_lines}.")


@dataclass(frozen=True, kw_only=True)
class FileSpec(Dialect):
    """One table: a file, or a directory or list of files that hold its rows."""

    __pydantic_config__ = _PYDANTIC_CONFIG

    path: str | list[str] = ""
    sheets: list[str] | None = None  # the sheets whose rows form this table, in every workbook of `path`
    part: Literal["train", "validation", "test"] | None = None
    holds: Literal["labels", "groups", "mask"] | None = None  # instead of features
    feature_names: str | None = None  # a file with one name per line
    id: str | None = None
    joins_on: str | None = None  # the foreign key in other tables that references these ids
    label: str | None = None
    group: str | None = None
    split: str | None = None
    time: str | None = None
    mask: str | list[str] | None = None
    views: dict[str, str | list[str]] | None = None
    ignore: str | list[str] | None = None
    numbers: str | list[str] | None = None
    categories: str | list[str] | None = None
    text: str | list[str] | None = None
    images: str | list[str] | None = None
    dates: str | list[str] | None = None
    durations: str | list[str] | None = None
    amounts: str | list[str] | None = None
    vectors: str | list[str] | None = None
    choices: str | list[str] | None = None

    @property
    def typed_patterns(self) -> dict[str, list[str]]:
        """The column patterns under each key that states a type."""
        keys = ("numbers", "categories", "text", "dates", "durations", "amounts", "vectors", "choices", "images")
        return {key: to_string_list(getattr(self, key)) for key in keys}

    @property
    def is_complete(self) -> bool:
        """Whether the entry states every role, view and ignored column, as one that tmlc wrote does."""
        return None not in (self.id, self.label, self.group, self.split, self.views, self.ignore)


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """Options that apply to the whole data set."""

    id_prefix: int | None = None  # ids are compared by this many leading characters
    loose_ids: bool = False  # ignore case, dashes, dots and leading zeros in ids
    keep_labels: Sequence[str] = ()  # labels kept verbatim as classes, such as NA
    missing_labels: Sequence[str] = ()  # additional tokens for a missing label
    embed: str | None = None  # a sentence-transformers model, which adds a view for each text column
    image_models: Sequence[str] = ()  # backbones, each of which adds a view for each image column


@dataclass(frozen=True, kw_only=True)
class Spec(DatasetOptions):
    __pydantic_config__ = _PYDANTIC_CONFIG

    files: list[FileSpec] = field(default_factory=list)

    def get_role_column(self, role: Literal["label", "group", "time"]) -> str | None:
        """Return the name of the column with `role`, or None if there is none or it is identified by position."""
        columns = (getattr(entry, role) for entry in self.files)
        return next((column for column in columns if column and column != NONE and not column.isdigit()), None)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Dialect, DatasetOptions):
    """The command-line flags. Each applies to every file that supports it, and overrides a spec."""

    label: str | None = None  # a column's name or position (-1 is the last), or a variable's name
    label_file: str | None = None
    id: str | None = None  # as `label`; "index" is the row names, and "none" aligns tables by position
    group: str | None = None  # as `label`; "none" treats every row as independent
    time: str | None = None  # a column's name; "none" holds out random rows instead of the latest
    mask: str | None = None  # a variable, file or column pattern that marks the present views of each sample
    views: Sequence[str] | Mapping[str, str] = ()  # "NAME=PATTERN,PATTERN", or the name of a list column or variable
    ignore: Sequence[str] = ()  # patterns of columns, variables or files
    categories: Sequence[str] = ()
    text: Sequence[str] = ()
    images: Sequence[str] = ()  # patterns of columns; "none" disables their detection

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.views, Mapping):
            views = [f"{name}={','.join(to_string_list(patterns))}" for name, patterns in self.views.items()]
            object.__setattr__(self, "views", views)
        for name in (
            "views",
            "ignore",
            "categories",
            "text",
            "images",
            "image_models",
            "keep_labels",
            "missing_labels",
        ):
            object.__setattr__(self, name, tuple(to_string_list(getattr(self, name))))
        for name in ("label", "id", "group", "time", "mask", "label_file", "sheet", "embed"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        object.__setattr__(self, "embed", self.embed and normalize_model_name(self.embed))
        object.__setattr__(self, "image_models", tuple(map(normalize_model_name, self.image_models)))
        if self.id_prefix is not None and self.id_prefix < 1:
            raise ConfigError(f"--id-prefix takes a count of characters from 1, not {self.id_prefix}.")

    def get_view_patterns(self) -> dict[str, list[str]]:
        """Return the column patterns of each requested view."""
        patterns_by_view: dict[str, list[str]] = {}
        for view in self.views:
            name, _, patterns = view.partition("=")
            patterns_by_view.setdefault(name.strip(), []).extend(part.strip() for part in (patterns or name).split(","))
        return patterns_by_view


def to_string_list(value: Any) -> list[str]:
    return [] if value is None else [str(value)] if isinstance(value, str | int) else list(map(str, value))


def get_non_default_fields(settings: Any, dataclass_type: type) -> dict[str, Any]:
    """Return the fields of `dataclass_type` whose values in `settings` differ from their defaults."""
    values = {definition.name: getattr(settings, definition.name) for definition in fields(dataclass_type)}
    return {
        definition.name: values[definition.name]
        for definition in fields(dataclass_type)
        if values[definition.name] != definition.default
    }


def _map_paths(entry: FileSpec, map_path: Any) -> FileSpec:
    paths = [path if "://" in path else map_path(path) for path in to_string_list(entry.path)]
    names = entry.feature_names and (
        entry.feature_names if "://" in entry.feature_names else map_path(entry.feature_names)
    )
    return replace(entry, path=paths[0] if len(paths) == 1 else paths, feature_names=names)


def read_spec(location: str) -> Spec:
    """Read the spec at `location`, resolving its relative paths against its directory."""
    import yaml
    from pydantic import TypeAdapter, ValidationError

    from tmlc_dist.support.yaml_loading import load_yaml

    class Loader(yaml.BaseLoader):  # reads all scalars as strings, so that a column named NO or 007 keeps its name
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            mapping, keys = super().construct_mapping(node, deep), [key for key, _ in node.value]
            if len(mapping) < len(keys):  # PyYAML would silently keep the last duplicate
                key = next(key for i, key in enumerate(keys) if key.value in [previous.value for previous in keys[:i]])
                raise ConfigError(f"{location}, line {key.start_mark.line + 1} repeats {key.value!r}. Merge the two.")
            return mapping

    try:
        spec = TypeAdapter(Spec).validate_python(load_yaml(storage.read_bytes(location), Loader))
    except ValidationError as error:
        first_error = error.errors()[0]
        key_path = " > ".join(str(part + 1 if isinstance(part, int) else part) for part in first_error["loc"])
        cause = "there is no such setting" if "keyword" in first_error["type"] else first_error["msg"]
        raise ConfigError(
            f"{location}, {key_path or 'top'}: {cause}. `tmlc inspect --write-spec` writes a valid one."
        ) from error
    except StorageError:
        raise
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the spec {location}: {error}") from error
    if not spec.files or not all(entry.path for entry in spec.files):
        raise ConfigError(f"{location} must list its tables under `files`, each with a `path`.")
    directory = os.path.dirname(location)
    return replace(
        spec,
        files=[
            _map_paths(entry, lambda path: os.path.join(directory, os.path.expanduser(path))) for entry in spec.files
        ],
    )


def to_yaml(spec: Spec, directory: str | None = None) -> str:
    """Serialize `spec`, with paths relative to `directory` if that is given."""
    import yaml

    files = [
        _map_paths(entry, lambda path: os.path.relpath(path, directory) if directory else path) for entry in spec.files
    ]
    content = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in get_non_default_fields(spec, DatasetOptions).items()
    }
    content["files"] = [{"path": entry.path} | get_non_default_fields(entry, FileSpec) for entry in files]
    return _YAML_HEADER + yaml.safe_dump(
        content, default_flow_style=None, sort_keys=False, allow_unicode=True, width=110
    )
