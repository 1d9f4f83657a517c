"""A sweep over settings and seeds. The winner on validation rows is refitted in the sweep's directory."""

import logging
import shlex
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from tmlc_dist.config import RESOURCE_SETTINGS, Config, read_settings, resolve_config
from tmlc_dist.data import MemorySource, Source
from tmlc_dist.data.joining.derived_sources import read_all_rows
from tmlc_dist.errors import DataError
from tmlc_dist.report.dashboard import SweepStatus, TrialStatus, render_dashboard
from tmlc_dist.report.leaderboard import Candidate, Leaderboard
from tmlc_dist.report.run.results import RunResults
from tmlc_dist.report.sweep import write_sweep_report
from tmlc_dist.support import storage
from tmlc_dist.support.page_server import HOST, serve_page
from tmlc_dist.support.spreadsheet import write_csv
from tmlc_dist.workflows import execution, reporting, resuming, train, trial_results
from tmlc_dist.workflows.job import make_job
from tmlc_dist.workflows.launchers import Launcher, create_launcher, run_parallel_trials
from tmlc_dist.workflows.trial_results import TrialResult, TrialResultStore
from tmlc_dist.workflows.tuning.plans import BudgetPlan, GridPlan, TrialPlan
from tmlc_dist.workflows.tuning.search_space import Search
from tmlc_dist.workflows.tuning.trial import (
    TRIAL_METRICS,
    WORKING_DIRECTORY,
    DeadlineExceeded,
    Trial,
    TrialRunner,
    make_validation_task,
)
from tmlc_dist.workflows.tuning.validation_curve import read_curve
from tmlc_dist.workflows.worker import CHECKPOINT_FILE, launch_locally

log = logging.getLogger(__name__)
MAX_PRINTED_CANDIDATES = 10  # under a time budget
MIN_PRIVATE_CLUSTER_BUDGET = 60  # in seconds; starting Ray would take too much of a smaller one


def read_saved_search(directory: str) -> dict[str, Any]:
    return dict(resuming.read_manifest(directory, "tune")["search"])


class Sweep:
    """`start_time` is the value of `time.monotonic` from which the time budget counts."""

    def __init__(
        self,
        directory: str,
        search: Search,
        source: Source,
        test_source: Source | None,
        gpu: bool,
        local: bool,
        start_time: float,
    ) -> None:
        self.directory, self.search, self.grid = directory, search, search.list_candidates()
        self.job = make_job(directory, self.grid[0], source, test_source, local=local, gpu=gpu)
        self.is_small = self.job.is_small  # small data is sent to the trials in memory
        source = self.job.source
        if self.is_small and not source.in_memory:
            memory_source = MemorySource(
                source.name, source.schema, read_all_rows(source), source.get_labels(), source.get_ids()
            )
            memory_source.resolved_spec, memory_source.roles = source.resolved_spec, source.roles
            self.job = replace(self.job, source=memory_source)
        self.validation_row_count, self.unvalidated_class_count = self._check_validation_rows()
        self.store = TrialResultStore(directory, (), lambda _: self._log_leaderboard())
        self.start_time = start_time
        self.stage: Any = "Starting"
        self.refitted_config: Config | None = None
        self.plan: TrialPlan

    def _check_validation_rows(self) -> tuple[int, int]:
        """Return the number of validation rows of the first seed, and the number of classes that have none."""
        task, fraction = self.job.task, self.search.validation
        codes = task.codes[make_validation_task(task, fraction, self.job.config.seed).test]
        if (class_count := len(set(codes.tolist()))) < 2:
            raise DataError(
                f"A fraction of {fraction:g} of the training rows of {self.job.source.name} holds fewer than two "
                "classes, so candidates cannot be compared. Raise --validation, or train without a sweep."
            )
        if unvalidated_count := len(task.classes) - class_count:
            log.warning(
                f"{unvalidated_count:,} class(es) are too small to validate on, and take no part in the choice."
            )
        return len(codes), unvalidated_count

    def run(self, resume: bool, local: bool, workers: int | None, port: int) -> tuple[Leaderboard, TrialResult]:
        """Run the pending trials and refit the winner. Return the leaderboard and the winner's test metrics."""
        search = self.search
        settings = [config.model_dump(mode="json", exclude=RESOURCE_SETTINGS) for config in self.grid]
        candidate_values = {
            name: [*{repr(candidate[name]): candidate[name] for candidate in settings}.values()] for name in settings[0]
        }
        invariants = {
            "the data": self.job.fingerprint,
            "--trials": search.trials,
            "--validation": search.validation,
            "--metric": search.metric,
            "the use of --time-budget": search.time_budget is not None,
        }
        with resuming.open_output_directory(
            self.directory,
            "tune",
            invariants | candidate_values,
            resume,
            has_saved_progress=lambda: bool(self.store.results),
            metadata={"search": vars(search)},
            shrinkable=() if self.job.is_finished or search.time_budget else candidate_values,
        ):
            if search.time_budget:
                self.plan = BudgetPlan(search, self.store, self.directory, self.start_time)
            else:
                self.plan = GridPlan(search, self.store)
            with serve_page(lambda: render_dashboard(self._get_status()), port) as port, ExitStack() as session:
                log.info(f"Dashboard: http://{HOST}:{port}")
                log.info(f"TensorBoard: tensorboard --logdir {shlex.quote(self.directory)}, then http://localhost:6006")
                if self.job.is_finished:
                    self.refitted_config = self._read_refitted_config()
                    return self._refit_winner(launch_locally)
                return self._refit_winner(self._run_trials(local, workers, session))

    def _run_trials(self, local: bool, workers: int | None, session: ExitStack) -> Launcher:
        """Return the launcher for the refit. A Ray session that it needs stays open in `session`."""
        plan, store, budget = self.plan, self.store, self.search.time_budget
        if budget:
            log.info(f"{plan.estimate_progress()[1]:.0f} s of the budget are left, after {len(store.results)} trials.")
        else:
            log.info(f"{len(store.names)} trials, {len(store.names) - len(store.results)} to run.")
        self._write_reports(live=True)
        is_beneficial = budget is None or budget >= MIN_PRIVATE_CLUSTER_BUDGET
        if not execution.uses_ray(local, workers, is_beneficial):
            trial_results.log_report_urls(self.directory, None)
            self.stage = "Searching"
            with suppress(DeadlineExceeded):
                runner = TrialRunner(self.job, self.search, launch_locally, plan.deadline)
                store.run_sequentially(plan.iter_trials(), runner)
            return launch_locally

        from tmlc_dist.distributed import cluster

        trial_results.log_report_urls(self.directory, session.enter_context(cluster.open_session()))
        self.stage = "Searching"
        if plan.estimate_progress()[0] < 1:
            run_parallel_trials(
                plan.iter_trials(),
                lambda launch: TrialRunner(self.job, self.search, launch),
                store,
                self.job,
                workers,
                self.is_small,
                plan.deadline,
            )
        # Starting Ray Train takes longer than a small fit.
        return create_launcher(self.is_small and not self.job.gpu and workers in (None, 1), workers)

    def _read_refitted_config(self) -> Config | None:
        location = f"{self.directory}/{train.CONFIG_FILE}"
        return resolve_config(read_settings(location)) if storage.has_entry(location) else None

    def _refit_winner(self, launch: Launcher) -> tuple[Leaderboard, TrialResult]:
        self.stage = "Refitting"
        if isinstance(self.plan, BudgetPlan) and not self.job.is_finished:
            self.plan.save_state()
        leaderboard = self._write_reports(live=not self.store.failures)
        self.plan.require_success()
        log.info(f"Refitting {leaderboard.best.name} on all the training rows.")
        job = replace(self.job, config=self.plan.candidates[leaderboard.candidates.index(leaderboard.best)])
        if (previous := self._read_refitted_config()) and previous.find_differences(job.config) and not job.is_finished:
            for name in (CHECKPOINT_FILE, "folds"):  # of an interrupted refit of another candidate
                storage.remove_path(f"{self.directory}/{name}")
        metrics = train.complete_job(job, launch)
        reporting.add_baseline(job)
        reporting.add_importance(job)
        reporting.add_thumbnails(job)
        self._write_reports(live=False, run=reporting.read_results(self.directory))
        storage.remove_path(f"{self.directory}/{WORKING_DIRECTORY}")
        self.stage = "Finished"
        return leaderboard, metrics

    def _build_leaderboard(self) -> Leaderboard:
        """The dashboard's thread calls this too, so it iterates over no dictionary that the search changes."""
        plan, results, refitted = self.plan, self.store.results, None
        candidates = []
        for index, config in enumerate(list(plan.candidates)):
            trials = {trial.config.seed: results[trial.name] for trial in plan.trials[index] if trial.name in results}
            settings = self.search.format_searched_settings(config)
            candidates.append(Candidate(settings, trials, index == plan.default_index, index in plan.pruned))
            if self.refitted_config and settings == self.search.format_searched_settings(self.refitted_config):
                refitted = candidates[-1]
        return Leaderboard(
            self.job.source.name,
            candidates,
            self.search.trials,
            self.validation_row_count,
            self.unvalidated_class_count,
            self.store.failures.copy(),
            self.search.metric,
            self.search.time_budget,
            refitted,
        )

    def _get_status(self) -> SweepStatus:
        leaderboard, is_searching = self._build_leaderboard(), self.stage in ("Starting", "Searching")
        start_indices = {name: index for index, name in enumerate(list(self.plan.started))}

        def get_trial_status(trial: Trial, candidate: Candidate) -> TrialStatus:
            seed, start_index = trial.config.seed, start_indices.get(trial.name, -1)
            if result := candidate.trials.get(seed):
                return TrialStatus(seed, "finished", result.get("curve", ()), start_index)
            if trial.name in leaderboard.failures:
                return TrialStatus(seed, "failed")
            is_started = is_searching and start_index >= 0
            if is_started and (curve := read_curve(trial.get_directory(self.directory))) is not None:
                return TrialStatus(seed, "running", curve, start_index)
            return TrialStatus(seed, "pending" if is_searching and not candidate.is_pruned else "skipped")

        trials = [
            [get_trial_status(trial, candidate) for trial in self.plan.trials[index]]
            for index, candidate in enumerate(leaderboard.candidates)
        ]
        progress = self.plan.estimate_progress() if is_searching else (1.0, None)
        return SweepStatus(leaderboard, trials, self.stage, *progress, self.directory)

    def _write_reports(self, live: bool, run: RunResults | None = None) -> Leaderboard:
        results, trials = self.store.results, [trial for trials in self.plan.trials for trial in trials]
        rows = [
            trial.searched_settings | {metric: results[trial.name].get(metric) for metric in TRIAL_METRICS}
            for trial in trials
            if trial.name in results
        ]
        write_csv(
            f"{self.directory}/{trial_results.RESULTS_FILE}", [*trials[0].searched_settings, *TRIAL_METRICS], rows
        )
        leaderboard = self._build_leaderboard()
        write_sweep_report(self.directory, leaderboard, live, run)
        return leaderboard

    def _log_leaderboard(self) -> None:
        log.info(self._write_reports(live=True).build_table(MAX_PRINTED_CANDIDATES).to_text())
