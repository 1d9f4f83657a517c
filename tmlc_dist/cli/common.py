"""Helpers shared by subcommands: training flags, opening training data, and resolving output paths."""

import argparse
import logging
import os
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tmlc_dist.cli.data import add_read_flags, build_read_options
from tmlc_dist.cli.parsers import parse_integers
from tmlc_dist.errors import ConfigError

if TYPE_CHECKING:
    from tmlc_dist.data import ReadOptions, Source
    from tmlc_dist.data.spec import Spec

log = logging.getLogger(__name__)
SETTING_FLAGS = ("recipe", "method", "fusion", "epochs", "batch_size", "neighbors", "seed", "holdout", "long_tail")


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    """Add the data and recipe flags, except `--neighbors`, whose type differs between commands."""
    add = parser.add_argument
    add(
        "--data",
        nargs="+",
        metavar="SRC",
        help="files, directory, URI or name of a paper's set (default: embedded digits)",
    )
    add("--test-data", nargs="+", metavar="SRC", help="rows to report accuracy on, instead of a holdout")
    add("--absent", action="append", default=[], metavar="VIEW", help="a view that --test-data lacks; may be repeated")
    add("--recipe", help="default, or paper for the method exactly as published")
    add("--method", help="tmlc (default), or a comparison method: tmc, ecml, uimc")
    add("--fusion", metavar="RULE", help="the rule that fuses the views' evidence; --plugin adds custom rules")
    add("--epochs", type=parse_integers, metavar="A,B", help="epochs before and after balancing")
    add("--batch-size", type=int, metavar="N", help="rows per step, over all workers")
    add("--seed", type=int, help="random seed of the split, the initial weights and all sampling (default: 0)")
    add("--holdout", type=float, metavar="SHARE", help="stratified test fraction; 0 trains on all (default: 0.2)")
    add("--long-tail", type=float, metavar="DECAY", help="subsample the classes exponentially (the paper uses 0.3)")
    add("--config", metavar="FILE.yaml", help="any other settings; flags take precedence")
    add_read_flags(parser)


def collect_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Merge the explicit settings. In increasing precedence: the embedded data's `long_tail`, `--config`, flags."""
    from tmlc_dist.config import read_explicit_settings

    flags = {name: value for name in SETTING_FLAGS if (value := getattr(arguments, name, None)) is not None}
    from_file = read_explicit_settings(arguments.config) if arguments.config else {}
    return ({} if arguments.data else {"long_tail": 0.3}) | from_file | flags


def open_training_data(arguments: argparse.Namespace) -> tuple[Source, Source | None]:
    from tmlc_dist.data import open_source, open_with_absent_views

    absent = getattr(arguments, "absent", [])  # `reproduce` has no such flag
    if absent and not arguments.test_data:
        raise ConfigError("--absent names a view that --test-data lacks. To train without a view, pass --ignore.")
    if arguments.data:
        source = open_source(arguments.data, build_read_options(arguments))
    else:
        from tmlc_dist.data.datasets.digits import load_digits_source

        source = load_digits_source()
    if not arguments.test_data:
        return source, None
    options = build_read_options(arguments)
    test_source = open_with_absent_views(arguments.test_data, options, source.schema, absent)
    if (
        source.resolved_spec
        and (grouped := apply_training_group(options, source.resolved_spec, test_source)) != options
    ):
        test_source = open_with_absent_views(arguments.test_data, grouped, source.schema, absent)
    test_source = test_source.drop_unlabelled_rows()
    if options.label_file and not test_source.has_ids:
        raise ConfigError(
            f"--label-file is matched by position, so it cannot also label {test_source.name}. "
            "Give the rows ids, or run `tmlc convert` on the test rows with their own --label-file."
        )
    log_notes(test_source)
    return source, test_source


def apply_training_group(options: ReadOptions, training_spec: Spec, source: Source) -> ReadOptions:
    """Set `options.group` to the training spec's group if `source` has that column, so that no group leaks.

    The time column is set too, since it identifies the later events of a known group.
    """
    from tmlc_dist.data.annotated_table import TOKEN_SLICE

    if training_spec.get_role_column("group"):
        options = replace(options, time=options.time or training_spec.get_role_column("time"))
    if options.group or not (group := training_spec.get_role_column("group")):
        return options
    column = match[1] if (match := TOKEN_SLICE.fullmatch(group)) else group
    features = [name for view in source.schema for name in view.columns]
    is_id = source.roles.get("id", "").startswith(repr(column))  # if each group has one row, or is part of the id
    if not (is_id or column in (*source.ignored, *features)):
        return options
    log.info(f"The group is taken to be {group!r}, as in training (--group changes it).")
    return replace(options, group=group)


def log_notes(source: Source) -> None:
    for note in source.notes:
        log.info(note)


def list_input_paths(arguments: argparse.Namespace) -> list[str]:
    """Return the paths that the command reads, and so must not overwrite."""
    from tmlc_dist.data import list_input_paths

    return [*list_input_paths(arguments.data), *filter(None, [arguments.read_label_file])]


def resolve_output_directory(arguments: argparse.Namespace) -> str:
    """Return the directory of --out, which must not exist unless --resume is given."""
    from tmlc_dist.workflows import resuming

    if arguments.resume and not arguments.out:
        raise ConfigError("--resume needs the interrupted command's output directory as --out.")
    directory = resolve_output_path(arguments.out)
    if not arguments.resume:
        resuming.require_new_directory(directory)
    return directory


def resolve_output_path(path: str | None) -> str:
    """Return the absolute form of `path`, or of `runs/<timestamp>` if it is None.

    A relative path is resolved against TMLC_OUTPUT_DIR if that is set. A job submitted with `--working-dir` runs in a
    directory that Ray deletes, so there it is resolved against `~/tmlc`.
    """
    from tmlc_dist.support import storage

    root = os.environ.get("TMLC_OUTPUT_DIR") or ("~/tmlc" if "runtime_resources" in Path.cwd().parts else ".")
    path = path or f"runs/{datetime.now():%Y%m%d-%H%M%S-%f}"  # microseconds separate concurrent commands
    return storage.to_absolute(path if "://" in path or path.startswith(("/", "~")) else f"{root}/{path}")
