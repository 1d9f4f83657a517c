"""`tmlc convert`, `tmlc inspect`, and the flags that every command reading data shares."""

import argparse
import os
from dataclasses import fields
from typing import TYPE_CHECKING

from tmlc_dist.cli.parsers import add_command
from tmlc_dist.errors import ConfigError

if TYPE_CHECKING:
    from tmlc_dist.data import ReadOptions

_MAX_SPEC_LINES = 80
_SOURCE_HELP = "parquet, CSV, Excel, .h5ad, .h5mu, .mat or .npz files, a directory, URI, spec, or a paper data set"


def add_read_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading data", "Needed only when an error message names one.")

    def add_flag(name: str, field: str, metavar: str | None, help_text: str, **options: object) -> None:
        options |= {"metavar": metavar} if metavar else {}
        group.add_argument(name, dest=f"read_{field}", help=help_text, **options)  # type: ignore[arg-type]

    add_flag("--label", "label", "COLUMN", "the labels' column or variable; an index counts from 0, and -1 is the last")
    add_flag("--label-file", "label_file", "FILE", "a table of labels, joined by id or by position")
    add_flag("--id", "id", "COLUMN", "the column of sample ids; 'index' for row names, 'none' to go by position")
    add_flag("--group", "group", "COLUMN", "rows with equal values stay on one side of every split; or 'none'")
    add_flag("--time", "time", "COLUMN", "the time of each row, so that the latest rows are held out; or 'none'")
    add_flag("--view", "views", "NAME=PATTERN", "a view's columns, as in 'rna=ENSG*'; repeatable", action="append")
    add_flag("--ignore", "ignore", "PATTERN", "columns, variables or files to exclude; repeatable", action="append")
    add_flag("--category", "categories", "PATTERN", "columns to read as categories; may be repeated", action="append")
    add_flag("--text", "text", "PATTERN", "columns to read as free text; may be repeated", action="append")
    add_flag("--embed", "embed", "MODEL", "a sentence-transformers model, which adds a view for each text column")
    add_flag("--image", "images", "PATTERN", "columns of image paths or bytes, or 'none'; repeatable", action="append")
    help_text = "a backbone for images (default: facebook/dinov2-small); repeat it for a view from each"
    add_flag("--image-model", "image_models", "MODEL", help_text, action="append")
    add_flag("--mask", "mask", "NAME", "a variable, file or columns with a 0 or 1 for each sample and view")
    add_flag("--missing-label", "missing_labels", "WORD", "a missing-label token; may be repeated", action="append")
    add_flag("--keep-label", "keep_labels", "WORD", "a label kept verbatim, such as NA; '*' for all", action="append")
    add_flag("--id-prefix", "id_prefix", "N", "join tables by the first N characters of their ids", type=int)
    help_text = "join ids that differ in case, dashes, dots or leading zeros"
    add_flag("--loose-ids", "loose_ids", None, help_text, action="store_const", const=True)
    add_flag("--sheet", "sheet", "NAME", "the one sheet of a workbook, or modality of a MuData file, to read")
    add_flag("--samples", "samples", None, "the sample axis of a table or matrix", choices=["rows", "columns"])
    add_flag("--header", "header", None, "whether text tables have a header", action=argparse.BooleanOptionalAction)
    help_text = "whether Hugging Face ClassLabel columns are read as names (the default) or as indices"
    add_flag("--class-names", "class_names", None, help_text, action=argparse.BooleanOptionalAction)
    add_flag("--delimiter", "delimiter", "CHAR", "the delimiter of text tables; 'tab' for a tab")
    add_flag("--decimal", "decimal", "CHAR", "the decimal mark of text tables: '.' or ','", choices=[".", ","])
    add_flag("--date-order", "date_order", "ORDER", "of dates such as 01/02/2024", choices=["dmy", "mdy", "ymd"])
    add_flag("--encoding", "encoding", "NAME", "the encoding of text tables (default: utf-8)")
    add_flag("--skip-lines", "skip_lines", "N", "how many lines precede a text table", type=int)


def build_read_options(arguments: argparse.Namespace) -> ReadOptions:
    from tmlc_dist.data import ReadOptions

    values = {field.name: getattr(arguments, f"read_{field.name}") for field in fields(ReadOptions)}
    return ReadOptions(**{name: value for name, value in values.items() if value is not None})


def add_commands(commands: argparse._SubParsersAction) -> None:
    help_text = "write data as one parquet file in the layout that trains fastest"
    convert = add_command(commands, "convert", help_text, _run_convert)
    convert.add_argument("--out", required=True, metavar="FILE.parquet", help="a new file or URI")
    inspect = add_command(commands, "inspect", "validate data and print the inferred spec", _run_inspect)
    inspect.add_argument(
        "--write-spec", metavar="data.yaml", help="save how the data was read, to edit and pass as --data"
    )
    for parser in (convert, inspect):
        parser.add_argument("src", nargs="+", metavar="SRC", help=_SOURCE_HELP)
        add_read_flags(parser)


def _run_convert(arguments: argparse.Namespace) -> None:
    from tmlc_dist.data import describe_source, open_source, write_parquet
    from tmlc_dist.data.preprocessing import map_encoders
    from tmlc_dist.support import storage

    if not storage.split_options(arguments.out)[0].lower().endswith((".parquet", ".pq")):
        raise ConfigError(f"--out is {arguments.out}, but convert writes parquet. End the name with .parquet.")
    storage.require_new(arguments.out)
    source = open_source(arguments.src, build_read_options(arguments), unlabelled=True)
    print(describe_source(source, brief=True), flush=True)
    write_parquet(map_encoders(source, lambda encoder: encoder.widen_features()), arguments.out)
    print(f"Wrote {arguments.out}")


def _run_inspect(arguments: argparse.Namespace) -> None:
    from tmlc_dist.data import describe_source, open_source
    from tmlc_dist.data.spec import to_yaml
    from tmlc_dist.support import storage

    if spec_path := arguments.write_spec:
        if not spec_path.lower().endswith((".yaml", ".yml")):
            raise ConfigError(f"--write-spec is {spec_path}, but a spec is YAML. End the name with .yaml.")
        storage.require_new(spec_path)
    source = open_source(arguments.src, build_read_options(arguments), unlabelled=True)
    assert source.resolved_spec is not None
    if spec_path:  # write it before validating the rows, since editing the spec can fix an invalid column
        directory = None if "://" in spec_path else os.path.dirname(storage.to_absolute(spec_path))
        storage.write_bytes(spec_path, to_yaml(source.resolved_spec, directory).encode())
        print(f"Wrote {spec_path}")
    print(describe_source(source))
    if not spec_path:
        lines = to_yaml(source.resolved_spec, os.getcwd()).splitlines()[1:]
        ellipsis = ["..."] * (len(lines) > _MAX_SPEC_LINES)
        print("Spec (--write-spec saves it):", *lines[:_MAX_SPEC_LINES], *ellipsis, sep="\n  ")
