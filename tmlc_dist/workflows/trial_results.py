"""Storage of trial results. Each result is a separate file, so a killed command loses only the running trials."""

import logging
import re
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from tmlc_dist.errors import TrainingError, format_error
from tmlc_dist.metrics.selection import SELECTION_METRICS
from tmlc_dist.support import storage

log = logging.getLogger(__name__)
type TrialResult = dict[str, Any]
RESULTS_FILE = "results.csv"
REFRESH_SECONDS, MAX_REFRESH_TIME_FRACTION = 5.0, 0.05  # of the driver's time


class TrialResultStore:
    """The results of the trials `names`. `publish` is called periodically as results arrive.

    Results are written to `directory` if `persist` is set. Folds do not set it, because each has a run directory.
    """

    def __init__(
        self, directory: str, names: Iterable[str], publish: Callable[[TrialResultStore], object], persist: bool = True
    ) -> None:
        self.directory, self.publish, self.persist = f"{directory}/trials", publish, persist
        self.stored_files = set(storage.list_names(self.directory))
        self.names: list[str] = []
        self.results: dict[str, TrialResult] = {}
        self.failures: dict[str, str] = {}
        self.is_report_stale, self.next_publish_time = False, 0.0
        self.metric, self.has_fixed_count = "balanced_accuracy", True  # for the progress messages
        self.add_trials(names)

    def add_trials(self, names: Iterable[str]) -> None:
        for name in names:
            self.names.append(name)
            if (file_name := f"{to_file_name(name)}.json") in self.stored_files:
                self.results[name] = storage.read_json(f"{self.directory}/{file_name}")

    def is_complete(self, name: str) -> bool:
        return name in self.results or name in self.failures

    def on_trial_finished(self, name: str, result: TrialResult) -> None:
        if self.persist:
            storage.write_json(f"{self.directory}/{to_file_name(name)}.json", result)
        self.results[name], self.is_report_stale = result, True
        value, total = result[self.metric], f"/{len(self.names)}" if self.has_fixed_count else ""
        score = "no row to score" if value is None else SELECTION_METRICS[self.metric].format_value(value)
        log.info(f"[{len(self.results)}{total}] {name}: {score}")

    def on_trial_failed(self, name: str, cause: str) -> None:
        self.failures[name], self.is_report_stale = cause, True
        log.warning(f"{name} failed: {cause}")

    def on_poll(self) -> None:
        if self.is_report_stale and (start := time.monotonic()) >= self.next_publish_time:
            self.publish(self)
            self.is_report_stale = False
            self.next_publish_time = start + max(
                REFRESH_SECONDS, (time.monotonic() - start) / MAX_REFRESH_TIME_FRACTION
            )

    def run_sequentially(self, trials: Iterable[object], run_trial: Callable[[Any], TrialResult]) -> None:
        """Run the trials in this process, without Ray. The `str` of a trial is its name."""
        package_logger = logging.getLogger("tmlc_dist")
        level = package_logger.level
        for trial in trials:
            package_logger.setLevel(logging.WARNING)  # suppress per-trial progress lines
            try:
                result: TrialResult | Exception = run_trial(trial)
            except Exception as error:
                result = error
            finally:
                package_logger.setLevel(level)
            if isinstance(result, Exception):
                self.on_trial_failed(str(trial), format_error(result))
            else:
                self.on_trial_finished(str(trial), result)
            self.on_poll()

    def require_success(self, plural_noun: str = "trials") -> None:
        by_cause: dict[str, list[str]] = {}
        for name in self.names:
            if name in self.failures:
                by_cause.setdefault(self.failures[name], []).append(name)
        if by_cause:
            causes = "".join(f"\n  {'; '.join(names)}: {cause}" for cause, names in by_cause.items())
            total = len(self.names) if self.has_fixed_count else len(self.results) + len(self.failures)
            resume_hint = (
                f"\nThe others are kept. With --resume, only the missing {plural_noun} run." if self.results else ""
            )
            raise TrainingError(f"{len(self.failures)} of {total} {plural_noun} failed:{causes}{resume_hint}")


def to_file_name(name: str) -> str:
    """Return a portable file name that is unique to the trial `name`."""
    sanitized = re.sub(r"[^a-z0-9=,._-]", "_", name)[:100]
    return sanitized if sanitized == name else f"{sanitized}-{zlib.crc32(name.encode()):08x}"


def log_report_urls(directory: str, dashboard: str | None) -> None:
    if dashboard:
        log.info(f"Ray dashboard: http://{dashboard} (`ray get-auth-token` prints the token that it asks for)")
    log.info(f"Report: {'' if '://' in directory else 'file://'}{directory}/report.html")
