"""The paper's experiments, as sets of fits. A fit that several experiments share runs once."""

import logging
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from tmlc_dist import baselines
from tmlc_dist.config import RESOURCE_SETTINGS, resolve_config
from tmlc_dist.data import Source
from tmlc_dist.data.splitting.fingerprints import compute_fingerprint
from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, make_task, sample_long_tail
from tmlc_dist.errors import ConfigError, DataError
from tmlc_dist.opinions import fusion_rule
from tmlc_dist.report.findings import Findings
from tmlc_dist.report.reproduction import write_reproduction
from tmlc_dist.report.tables import Table
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.support.spreadsheet import write_csv
from tmlc_dist.workflows import execution, resuming, trial_results
from tmlc_dist.workflows.protocol import DISPLAY_NAMES, VARIANTS, FitEvaluator, FitSpec
from tmlc_dist.workflows.published_results import get_published_results, identify_paper_dataset
from tmlc_dist.workflows.trial_results import TrialResult, TrialResultStore
from tmlc_dist.workflows.tuning.search_space import MAX_TRIALS, NEIGHBOR_COUNTS

log = logging.getLogger(__name__)
PAPER_HOLDOUT, PAPER_DECAY, FIGURE3_DECAYS = 0.2, 0.3, (0.0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3)
RECIPES = ("tmlc-paper", "tmlc")
RESULT_COLUMNS = (
    *("dataset", "method", "seed", "balanced_accuracy", "accuracy", "head_accuracy", "medium_accuracy"),
    *("tail_accuracy", "ece", "error_auroc", "fit_seconds", "long_tail", "name"),
)


@dataclass(frozen=True)
class Experiment:
    methods: tuple[str, ...] | None = None  # the default methods; None selects all
    only: tuple[str, ...] | None = None  # the methods to which it can apply
    decays: tuple[float, ...] | None = None  # None selects the request's decay
    neighbors: tuple[int | None, ...] = (None,)
    repeated: bool = True
    one_set: bool = False


EXPERIMENTS = {
    "table1": Experiment(),
    "table2": Experiment(("ecml", *RECIPES), decays=(0.0,)),
    "table3": Experiment(),
    "figure2": Experiment(RECIPES, only=tuple(VARIANTS)),
    "figure3": Experiment(decays=FIGURE3_DECAYS, one_set=True),
    "figure4": Experiment(RECIPES, only=("tmlc-v2", *RECIPES), neighbors=NEIGHBOR_COUNTS),
    "figure5": Experiment(RECIPES, only=tuple(VARIANTS), repeated=False),
    "figure6": Experiment(("tmlc-paper",), repeated=False),
}


@dataclass(frozen=True)
class ReproductionRequest:
    """The options of `tmlc reproduce`. None selects the default. `settings` apply to TMLC's variants only."""

    experiments: list[str] | None
    methods: list[str] | None
    trials: int
    settings: dict[str, Any]
    long_tail: float = PAPER_DECAY
    holdout: float = PAPER_HOLDOUT
    names: dict[str, str] = field(default_factory=dict)  # display names by method

    def __post_init__(self) -> None:
        if unknown := [name for name in self.experiments or () if name not in EXPERIMENTS]:
            raise ConfigError(f"Unknown experiment {unknown[0]!r}. Choose from: {', '.join(EXPERIMENTS)}.")
        if fixed := sorted({"recipe", "method", "seed", "oversampling"} & set(self.settings)):
            raise ConfigError(f"The experiments set {', '.join(fixed)} themselves. Remove that from --config.")
        resolve_config({"long_tail": self.long_tail, "holdout": self.holdout})  # checks their ranges
        if self.trials > MAX_TRIALS:
            raise ConfigError(f"--trials takes at most {MAX_TRIALS:,}, not {self.trials:,}.")
        for method in self.methods or ():
            if method not in VARIANTS and method not in baselines.NAMES and ":" not in method:
                known = ", ".join([*VARIANTS, *baselines.NAMES])
                raise ConfigError(f"Unknown method {method!r}. Choose from {known}, or give package.module:Name.")
            if method not in VARIANTS:
                baselines.make(method, 0)
        fusion_rule(resolve_config(self.settings).fusion)  # a method's module may have registered it

    @property
    def selected_experiments(self) -> list[str]:
        return self.experiments or (["table1"] if self.methods else list(EXPERIMENTS))

    def list_excluded_methods(self) -> dict[str, dict[str, str]]:
        """Return the reason for excluding each requested method, by experiment and method."""
        reasons = {}
        for name in self.selected_experiments:
            experiment = EXPERIMENTS[name]
            if self.methods and experiment.only:
                reason = f"It applies to {', '.join(experiment.only)} only."
                reasons[name] = {method: reason for method in self.methods if method not in experiment.only}
            elif not self.methods and not experiment.methods:
                reasons[name] = _find_unavailable_methods()
        return reasons

    def plan_fits(self, datasets: dict[str, str | None]) -> dict[str, list[FitSpec]]:
        """Return each experiment's fits. `datasets` maps each name to the paper's data set that it "
        f"matches, or to None."""
        single_dataset = [
            next((name for name, paper_set in datasets.items() if paper_set == "pie"), next(iter(datasets)))
        ]
        plan = {}
        for name in self.selected_experiments:
            experiment = EXPERIMENTS[name]
            methods = (
                self.methods
                or experiment.methods
                or [method for method in DISPLAY_NAMES if method not in _find_unavailable_methods()]
            )
            methods = [method for method in methods if experiment.only is None or method in experiment.only]
            if not methods:
                raise ConfigError(
                    f"{name} applies to {', '.join(experiment.only or ())}. Add one of them to --methods."
                )
            seeds = range(self.trials if experiment.repeated else 1)
            decays = experiment.decays or (self.long_tail,)
            grid = product(
                single_dataset if experiment.one_set else datasets, seeds, methods, decays, experiment.neighbors
            )
            plan[name] = [
                FitSpec(
                    dataset,
                    method,
                    seed,
                    decay,
                    neighbors if neighbors and neighbors != self.get_default_neighbors(method) else None,
                )
                for dataset, seed, method, decay, neighbors in grid
            ]
        return plan

    def get_default_neighbors(self, method: str) -> int | None:
        return resolve_config(self.settings, VARIANTS[method]).neighbors if method in VARIANTS else None


def read_previous_request(directory: str) -> tuple[TrialResult, set[str]]:
    """Return the last request in `directory`, and the names of its data sets."""
    manifest = resuming.read_manifest(directory, "reproduce")
    return manifest["request"], set(manifest["datasets"])


class Reproduction:
    """A directory of fit results. Each request adds to it, and the tables and figures cover all stored results."""

    def __init__(self, directory: str, sources: dict[str, Source], request: ReproductionRequest, resume: bool) -> None:
        self.directory, self.sources, self.request, self.resume = directory, sources, request, resume
        manifest = resuming.read_manifest(directory, "reproduce") if resume else {"datasets": {}, "plan": {}}
        datasets = {name: _validate_and_identify_dataset(name, source, request) for name, source in sources.items()}
        self.requested_fits = request.plan_fits(datasets)

        self.invariants: TrialResult = {
            f"the data of {name}": compute_fingerprint(source) for name, source in sources.items()
        }
        self.invariants |= {"--long-tail": request.long_tail, "--holdout": request.holdout}
        for method in {fit.method for fits in self.requested_fits.values() for fit in fits}:
            self.invariants[f"the definition of {method}"] = (
                resolve_config(request.settings, VARIANTS[method]).model_dump_json(exclude=RESOURCE_SETTINGS)
                if method in VARIANTS
                else baselines.describe_method(method)
            )

        self.datasets = manifest["datasets"] | datasets
        self.plan: dict[str, dict[str, FitSpec]] = {}
        for name in EXPERIMENTS:
            if fits := [FitSpec(**fit) for fit in manifest["plan"].get(name, ())] + self.requested_fits.get(name, []):
                self.plan[name] = {fit.name: fit for fit in fits}
        self.fits = {name: fit for fits in self.plan.values() for name, fit in fits.items()}
        plan = {name: [asdict(fit) for fit in fits.values()] for name, fits in self.plan.items()}
        self.names = _resolve_display_names({fit.method for fit in self.fits.values()}, request.names)
        self.splits = manifest.get("splits", {}) | {
            name: _describe_split(data, request) for name, data in sources.items()
        }
        self.excluded_methods = manifest.get("left_out", {}) | request.list_excluded_methods()
        self.metadata = {
            "datasets": self.datasets,
            "plan": plan,
            "splits": self.splits,
            "left_out": self.excluded_methods,
        }

    def run(self, local: bool) -> list[Table]:
        metadata = self.metadata | {"request": asdict(self.request)}
        with resuming.open_output_directory(
            self.directory, "reproduce", self.invariants, self.resume, metadata=metadata
        ):
            return self._run_missing_fits(local)

    def _run_missing_fits(self, local: bool) -> list[Table]:
        store = TrialResultStore(self.directory, self.fits, lambda store: self._write_reports(store, live=True))
        tsne_fits = set(self.plan.get("figure5", ()))
        requested = {fit.name: fit for fits in self.requested_fits.values() for fit in fits}
        pending = [
            name
            for name in requested
            if name not in store.results or (name in tsne_fits and "map" not in store.results[name])
        ]
        fits = {name: requested[name] for name in pending}
        evaluator = FitEvaluator(self.sources, fits, tsne_fits, self.request.settings, self.request.holdout)
        for note in self._describe_exclusions():
            log.warning(note)
        log.info(f"{len(requested):,} fits, {len(pending):,} to run.")
        if not pending or not execution.uses_ray(local, is_beneficial=True):
            trial_results.log_report_urls(self.directory, None)
            store.run_sequentially(pending, evaluator)
        else:
            from tmlc_dist.distributed import cluster, tuning

            with cluster.open_session(dashboard=True) as dashboard:
                trial_results.log_report_urls(self.directory, dashboard)
                tuning.run_trials(pending, evaluator, store, {"CPU": 1}, tuning.compute_trial_capacity({"CPU": 1}))
        tables = self._write_reports(store, live=False)
        store.require_success()
        return tables

    def _describe_exclusions(self) -> list[str]:
        notes = []
        for name, reasons in self.excluded_methods.items():
            planned, by_reason = {fit.method for fit in self.plan[name].values()}, defaultdict(list)
            for method, reason in reasons.items():
                if method not in planned:
                    by_reason[reason].append(method)
            notes += [f"{name} leaves out {', '.join(methods)}. {reason}" for reason, methods in by_reason.items()]
        return notes

    def _write_reports(self, store: TrialResultStore, live: bool) -> list[Table]:
        method_order = {name: index for index, name in enumerate(DISPLAY_NAMES)}
        dataset_order = {name: index for index, name in enumerate(self.datasets)}

        def get_sort_key(fit: FitSpec) -> tuple:
            return (
                dataset_order[fit.dataset],
                method_order.get(fit.method, len(method_order)),
                fit.method,
                fit.long_tail,
                fit.seed,
            )

        rows = {
            fit.name: asdict(fit) | {"name": self.names[fit.method]} | store.results[fit.name]
            for fit in sorted(self.fits.values(), key=lambda fit: (*get_sort_key(fit), fit.neighbors or 0))
            if fit.name in store.results
        }
        decay = self.request.long_tail
        main_rows = [row for name, row in rows.items() if row["long_tail"] == decay and not self.fits[name].neighbors]
        write_csv(f"{self.directory}/{trial_results.RESULTS_FILE}", RESULT_COLUMNS, main_rows or list(rows.values()))
        write_csv(
            f"{self.directory}/fits.csv", (*RESULT_COLUMNS, "neighbors", "conflictive_accuracy"), [*rows.values()]
        )
        matches_paper_protocol = (decay, self.request.holdout) == (PAPER_DECAY, PAPER_HOLDOUT)
        findings = Findings(
            {name: [row for fit, row in rows.items() if fit in fits] for name, fits in self.plan.items()},
            # Published results are shown only if the paper's protocol was used.
            {
                name: get_published_results(paper_set if matches_paper_protocol else None)
                for name, paper_set in self.datasets.items()
            },
            self.splits,
            decay,
            self._describe_exclusions(),
            len(rows),
            len(self.fits),
            store.failures,
        )
        return write_reproduction(self.directory, findings, live)


@cache
def _find_unavailable_methods() -> dict[str, str]:
    """The methods whose optional packages are missing, each with the remedy."""
    missing = {}
    for name in baselines.NAMES:
        try:
            baselines.make(name, 0)
        except ConfigError as error:
            missing[name] = str(error)
    return missing


def _resolve_display_names(methods: set[str], custom_names: dict[str, str]) -> dict[str, str]:
    names = {method: custom_names.get(method) or DISPLAY_NAMES.get(method, method) for method in sorted(methods)}
    for name in names.values():
        if len(conflicting_methods := [method for method in names if names[method] == name]) > 1:
            raise ConfigError(
                f"{' and '.join(conflicting_methods)} would both be shown as {name!r}. Give each its own name."
            )
    return names


def _describe_split(source: Source, request: ReproductionRequest) -> str:
    """Describe the selection of test rows, for the report."""
    if source.get_test_mask() is not None:
        return "every trial is scored on the data's own test rows"
    if source.get_groups() is not None:
        return f"each trial holds out about {request.holdout:.0%} of the rows, in whole groups"
    return f"each trial holds out {request.holdout:.0%} of every class"


def _validate_and_identify_dataset(name: str, source: Source, request: ReproductionRequest) -> str | None:
    """Return the paper's data set that `source` matches, or None. Raises `DataError` if it cannot be split."""
    task = make_task(source, resolve_config({"holdout": request.holdout}))
    if len(set(task.codes[task.test].tolist()) - {UNKNOWN_CLASS}) < 2:
        raise DataError(
            f"{source.name} is too small: fewer than two classes have a test row. Add rows, or raise --holdout."
        )
    for note in source.notes:
        log.info(note)
    log.info(f"{name}: {_describe_split(source, request)}.")
    if decay := request.long_tail:
        kept_count = sample_long_tail(task.codes[task.train], decay, create_rng(0, "long tail")).sum()
        log.info(
            f"{name}: decay {decay:g} keeps {kept_count:,} of {task.train.sum():,} training rows. "
            f"It subsamples the classes in "
            f"sorted order, starting from the {np.count_nonzero(task.codes[task.train] == 0):,} rows of class "
            f"{task.classes.tolist()[0]!r}. With --long-tail 0 they keep their natural sizes."
        )
    return identify_paper_dataset(name, source.n_rows, len(task.classes), [view.width for view in source.schema])
