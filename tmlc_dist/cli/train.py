"""`tmlc train`."""

import argparse
import logging

from tmlc_dist.cli import common
from tmlc_dist.cli.parsers import add_command, make_bounded_parser
from tmlc_dist.cli.printing import print_metrics, suggest_folds
from tmlc_dist.errors import ConfigError

log = logging.getLogger(__name__)


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = add_command(commands, "train", "train a model, on Ray or in this process", run_train)
    common.add_training_flags(parser)
    add = parser.add_argument
    add("--neighbors", type=int, metavar="R", help="neighbours mixed into each pseudo-row (default: 5)")
    add(
        "--folds",
        type=make_bounded_parser(int, 2),
        metavar="K",
        help="score every row by cross-validation, then train on all",
    )
    add("--out", metavar="RUN", help="a new directory or s3:// URI (default: runs/<timestamp>)")
    execution = parser.add_mutually_exclusive_group()
    execution.add_argument(
        "--workers", type=make_bounded_parser(int, 1), metavar="N", help="Ray workers (default: automatic)"
    )
    execution.add_argument("--local", action="store_true", help="train in this process, even with RAY_ADDRESS set")
    add("--gpu", action="store_true", help="train on CUDA, one GPU per worker")
    add("--resume", action="store_true", help="continue the interrupted run in --out")
    add("--checkpoint-every", type=make_bounded_parser(float, 0), default=60, metavar="SECONDS", help="default: 60")


def run_train(arguments: argparse.Namespace) -> None:
    from tmlc_dist.config import resolve_config

    directory, settings = common.resolve_output_directory(arguments), common.collect_settings(arguments)
    if arguments.folds and arguments.holdout:
        raise ConfigError("--folds scores every row, so it cannot be combined with --holdout. Omit one of them.")
    config, folds = resolve_config(settings), arguments.folds
    source, test_source = common.open_training_data(arguments)

    from tmlc_dist.workflows import train
    from tmlc_dist.workflows.job import make_job

    if arguments.resume:
        saved, saved_folds = train.read_saved_settings(directory)
        config, folds = resolve_config(saved, settings), folds or saved_folds
    options = {"gpu": arguments.gpu, "checkpoint_every": arguments.checkpoint_every}
    job = make_job(directory, config, source, test_source, folds, arguments.local, **options)
    log.info(f"Run: {directory}")
    metrics = train.run_training(job, arguments.local, arguments.workers, arguments.resume)
    print_metrics(metrics)
    if config.holdout and not (folds or test_source) and source.get_test_mask() is None:
        suggest_folds(metrics, source.n_rows)
    try:
        from tmlc_dist.workflows import reporting

        reporting.add_baseline(job)
        reporting.add_importance(job)
        reporting.add_thumbnails(job)
        reporting.add_label_issues(job)
        reporting.write_report(directory)
    except Exception as error:  # the model is already saved, so a plotting failure is not fatal
        log.warning(f"No report.html was written ({error!r}). The same command with --resume writes it alone.")
    print(f"Saved in {directory}")
