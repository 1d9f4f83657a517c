"""The scikit-learn estimator."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state

from tmlc_dist.config import Config, resolve_config
from tmlc_dist.data import Source, from_arrays, log_source_summary
from tmlc_dist.data.preprocessing import fit_source, subtract_large_offsets
from tmlc_dist.data.shards import Shard
from tmlc_dist.data.splitting.fingerprints import combine_view_hashes, has_chance_duplicates, hash_source
from tmlc_dist.data.splitting.grouping import compute_signatures, find_copy_groups, find_groups
from tmlc_dist.data.splitting.splits import encode_labels, make_task, require_known_labels
from tmlc_dist.data.splitting.time_order import find_group_times
from tmlc_dist.ensemble import serialization
from tmlc_dist.ensemble.explain import Explanation, Importance, explain_source
from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.rate_drift import MIN_MISSING_RATE_ROWS, RateDriftDetector
from tmlc_dist.ensemble.recalibration import recalibrate_model
from tmlc_dist.errors import ConfigError, DataError, ModelError, UnfamiliarDataWarning
from tmlc_dist.labelling.audit import FOLD_COUNT, Fold, assign_audit_folds, audit_labels
from tmlc_dist.labelling.selection import SampleSelector
from tmlc_dist.members.base import Encoders
from tmlc_dist.support import storage
from tmlc_dist.support.process_group import SINGLE_PROCESS
from tmlc_dist.training.fit import find_device, fit_model
from tmlc_dist.uncertainty.drift import MIN_DRIFT_ROWS, DriftDetector
from tmlc_dist.uncertainty.opinion import Opinion
from tmlc_dist.uncertainty.policy import FALSE_ALARM_RATE, Frequencies, Policy

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)
# Constructor arguments that are settings of `Config`, with their names there.
_SETTINGS = {name: name for name in ("recipe", "method", "epochs", "batch_size", "hidden", "oversampling")}
_SETTINGS["n_neighbors"] = "neighbors"
_RESERVED_SETTINGS = {"recipe", "method", "seed", "holdout"}  # settings that `config` cannot hold
_MAX_COPY_FRACTION = 0.1  # of the rows given to `calibrate`, beyond those that recur


class NotFittedError(ModelError, exceptions.NotFittedError):
    """The estimator was used before `fit`."""


def _is_shown_once(message: str) -> bool:
    """Whether the user's filters leave this warning to be shown once, and not always, never or as an error."""
    for action, text, category, module, _ in warnings.filters:
        if issubclass(UnfamiliarDataWarning, category) and not module and (text is None or text.match(message)):
            return action in ("default", "module", "once")
    return True


def _check_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    try:
        weights = np.asarray(sample_weight, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"sample_weight must be numbers ({error}).") from None
    if weights.shape not in ((), (row_count,)):
        raise DataError(
            f"sample_weight has the shape {weights.shape}. Give one weight for each of the {row_count} rows."
        )
    weights = np.broadcast_to(weights, row_count)
    if len(invalid := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise DataError(
            f"sample_weight[{invalid[0]}] is {weights[invalid[0]]}. Weights must be finite and not negative."
        )
    if not weights.any():
        raise DataError("sample_weight is zero for every row. At least two classes need a positive weight.")
    return weights / weights.max()


def _reject_training_rows(hashes: np.ndarray, training_hashes: np.ndarray) -> None:
    """Raise DataError if far more `hashes` are training rows than recurring features explain."""
    counts = np.unique(training_hashes, return_counts=True)[1]
    recurring_fraction = counts[counts > 1].sum() / max(len(training_hashes), 1)  # as expected of new rows
    if (is_copy := np.isin(hashes, training_hashes)).mean() > _MAX_COPY_FRACTION + 2 * recurring_fraction:
        raise DataError(
            f"{is_copy.sum():,} of the {len(hashes):,} rows of X are training rows, on which the model is "
            "overconfident. Pass `calibrate` rows that `fit` did not see."
        )


class ViewsClassifierMixin(ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, with frames and labels aligned as in `fit`."""
        return float(super().score(X, from_arrays(X, y).get_labels(), sample_weight))


class TMLCClassifier(ViewsClassifierMixin, BaseEstimator):
    """Trusted multi-view classifier for long-tailed data.

    Input is a dict or list of views (arrays, data frames or sparse matrices), or one matrix cut by `view_sizes`.
    An all-NaN row is an absent view. A parameter left at None takes the recipe's value.

    Parameters
    ----------
    recipe : "default", or "paper" for the method exactly as published.
    n_neighbors : R, the neighbours from which a pseudo-row is made.
    epochs : the epochs of the views' networks, before and after balancing.
    batch_size : rows in a step of those.
    hidden : layer widths of a perceptron per view; by default the networks are linear.
    encoders : your own module per view, in a list or a dict. Copies are trained, each under a linear head.
    oversampling : "lending" for the joint network, the paper's "uncertainty", or its ablations "random" and "none".
    method : "tmlc", or a comparison method that shares its loop: "tmc", "ecml" or "uimc".
    config : any other settings, by their names in `tmlc_dist.config.Config`.
    view_sizes : widths of the views, when they come side by side in one matrix.
    class_frequencies : how common each class is where the model is used, "training" or "macro-f1"; by default, equally.
    target_error : also abstain below the confidence that kept errors to this rate on held-out training rows.
    false_alarm_rate : the share of ordinary rows that abstain as unfamiliar; 0 turns that off. Like the two above, it
        can be changed after the fit.
    device : "cpu" or "cuda", for training. The fitted model is on the CPU.
    random_state : the seed.

    Attributes
    ----------
    classes_ : the sorted labels.
    n_features_in_ : the columns of all views, before categories and text are encoded.
    feature_names_in_ : their names, if every view has names.
    view_names_ : the views, in the order of `Opinion.view_uncertainty`.
    history_ : points of the learning curve.
    plan_ : the parents (row numbers of the input) and weights of the pseudo-rows, or None if there are none.
    n_filled_cells_ : training cells that were imputed or clipped.
    """

    # With metadata routing on, the groups that a splitter gets reach `fit` too, without `set_fit_request`.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        recipe: str = "default",
        *,
        n_neighbors: int | None = None,
        epochs: tuple[int, int] | None = None,
        batch_size: int | None = None,
        hidden: tuple[int, ...] | None = None,
        encoders: Encoders | None = None,
        oversampling: str | None = None,
        method: str = "tmlc",
        config: Mapping[str, Any] | None = None,
        view_sizes: Sequence[int] | None = None,
        class_frequencies: Frequencies | None = None,
        target_error: float | None = None,
        false_alarm_rate: float = FALSE_ALARM_RATE,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.recipe = recipe
        self.n_neighbors = n_neighbors
        self.epochs = epochs
        self.batch_size = batch_size
        self.hidden = hidden
        self.encoders = encoders
        self.oversampling = oversampling
        self.method = method
        self.config = config
        self.view_sizes = view_sizes
        self.class_frequencies = class_frequencies
        self.target_error = target_error
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Train on every row of `X`. Rows that share a value of `groups`, such as a patient, are held out together.

        `sample_weight` weights the rows within each class, and a row of weight 0 is not trained on. To weight the
        classes, set `class_frequencies`.
        """
        source, config = self._open_training_data(X, y, groups)
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, source.n_rows)
        train_mask = np.ones(source.n_rows, bool) if weights is None else weights > 0
        source = fit_source(source, train_mask, normalize_counts=config.recipe == "default")
        signatures, device = compute_signatures(source), find_device(self.device)
        row_groups = find_groups(source, signatures)
        task = make_task(source, config, row_groups, find_group_times(source, row_groups))
        task = task if weights is None else task.apply_weights(weights)
        fitted = fit_model(task, Shard.from_source(source), config, SINGLE_PROCESS, device, self.encoders)
        self._set_model(fitted.model)
        self._training_hashes = combine_view_hashes(signatures.hashes)[task.train]
        self.history_, self.plan_, self.n_filled_cells_ = fitted.history, fitted.plan, sum(fitted.filled_cells.values())
        return self

    def _open_training_data(self, X: Any, y: Any, groups: Any) -> tuple[Source, Config]:
        if y is None:
            raise DataError("TMLCClassifier requires y to be passed, but the target y is None.")
        if reserved := _RESERVED_SETTINGS & set(self.config or ()):
            raise ConfigError(
                f"`config` cannot set {sorted(reserved)}. Use the parameters `recipe`, `method` and `random_state`; "
                "`fit` holds no rows out."
            )
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        parameters = {setting: getattr(self, name) for name, setting in _SETTINGS.items()}
        defaults = {"scaling": "standard"} if self.encoders is not None and self.recipe == "default" else {}
        config = resolve_config(defaults, self.config or {}, parameters, {"seed": int(seed), "holdout": 0})
        source = from_arrays(X, y, groups=groups, view_sizes=self.view_sizes)
        log_source_summary(source)
        return subtract_large_offsets(source), config

    def find_label_issues(self, X: Any, y: Any, groups: Any = None) -> pd.DataFrame:
        """Score each label by five-fold cross-validation, with `groups` kept whole. It is independent of `fit`.

        Returns a frame in row order: `label`, `suggested_label`, `score` (the probability that the label is wrong),
        `is_issue`, and `contradicting_view` (the one view that contradicts all the others, if any).
        """
        source, config = self._open_training_data(X, y, groups)
        task, device, folds = make_task(source, config), find_device(self.device), []
        fold_indices = assign_audit_folds(task, FOLD_COUNT, config.seed)
        for is_test in (fold_indices == index for index in range(fold_indices.max() + 1)):
            fold_source = fit_source(source, ~is_test, normalize_counts=config.recipe == "default")
            fold_task = replace(task, schema=fold_source.schema, train=~is_test, test=is_test)
            arguments = fold_task.select_split(~is_test, is_test), Shard.from_source(fold_source), config
            folds.append(
                Fold(fit_model(*arguments, SINGLE_PROCESS, device, self.encoders).model, fold_source, fold_task)
            )
        return audit_labels(folds, lambda data, score_batch: map(score_batch, data.iter_batches())).to_pandas()

    def select_samples(self, X: Any, count: int) -> np.ndarray:
        """The indices of the `count` rows that are most useful to label, the best first.

        They are near a class boundary, likely rare or unfamiliar, and unlike each other. A row without any view is
        never selected, so there may be fewer.
        """
        model = self._get_model()
        source, policy = from_arrays(X, schema=model.schema), model.policy(false_alarm_rate=self.false_alarm_rate)
        selector = SampleSelector(model, policy, count, np.ones(source.n_rows, bool), np.zeros(0, np.uint64))
        return np.array(selector.select_rows(lambda score_batch: map(score_batch, source.iter_batches()))["row"])

    def calibrate(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Refit the temperature and every threshold on new labelled rows. The members do not change.

        For rows that are exchangeable with these, `predict_set` then has the conformal guarantee.
        """
        model = self._get_model()
        source = from_arrays(X, y, groups=groups, schema=model.schema)
        codes, hashes = encode_labels(source.get_labels(), model.classes), hash_source(source)
        require_known_labels(source, source.get_labels(), codes, model.classes)
        row_hashes = combine_view_hashes(hashes)
        _reject_training_rows(row_hashes, self._training_hashes)
        row_groups = find_copy_groups(source, hashes, has_chance_duplicates(source, row_hashes))
        self.model_ = recalibrate_model(model, source, np.ones(source.n_rows, bool), codes, row_groups)
        self._shown_warnings.clear()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row, also where `predict_opinion` would abstain."""
        choice = self.predict_proba(X).argmax(1)
        return self.classes_[choice]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities in the order of `classes_`."""
        with self._open_scoring(X) as (batches, policy, drift):
            return np.concatenate([self.model_.predict_probability(views, policy, drift) for views in batches])

    def predict_opinion(self, X: Any) -> Opinion:
        """Belief, uncertainty, conflict between the views, whether to abstain, and why."""
        return self._compute_opinion(X, None)

    def predict_set(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """A (rows, classes) mask of sets that contain the true class at the rate `coverage`, however rare it is."""
        return np.asarray(self._compute_opinion(X, coverage or 0).candidates)

    def _compute_opinion(self, X: Any, coverage: float | None) -> Opinion:
        with self._open_scoring(X, coverage) as (batches, policy, drift):
            opinion = Opinion.concatenate_parts([self.model_.predict_opinion(views, policy) for views in batches])
            if drift:
                drift.add_batch(opinion.familiarity, opinion.view_familiarity, opinion.view_distance)
            return opinion

    @contextmanager
    def _open_scoring(
        self, X: Any, coverage: float | None = None
    ) -> Iterator[tuple[Iterator[list[Any]], Policy, DriftDetector | None]]:
        """The views of `X` in batches, and the policy. Afterwards, warns of what was added to the drift."""
        model = self._get_model()
        policy = model.policy(self.class_frequencies, self.target_error, self.false_alarm_rate, coverage)
        source = from_arrays(X, schema=model.schema)
        drift = DriftDetector(model.schema, policy) if source.n_rows >= MIN_DRIFT_ROWS else None
        rate_drift = RateDriftDetector(model, policy) if source.n_rows >= MIN_MISSING_RATE_ROWS else None
        rate_counts = []

        def iter_views() -> Iterator[list[Any]]:
            for batch in source.iter_batches():
                if rate_drift:
                    rate_counts.append(rate_drift.count_batch(batch.views))
                yield batch.views

        yield iter_views(), policy, drift
        messages = drift.format_warnings(include_counts=False) if drift else []
        if rate_drift:  # an all-NaN matrix is how a caller states that a view is absent
            optional_views = [view.name for view in model.schema if len(view.columns) != 1]
            messages += rate_drift.format_missing_warnings(np.sum(rate_counts, 0), optional_views, include_rates=False)
        for message in messages:
            # Python resets its warning registry whenever a library changes the filters, as pandas does in every call.
            if _is_shown_once(message):
                if message in self._shown_warnings:
                    continue
                self._shown_warnings.add(message)
            warnings.warn(message, UnfamiliarDataWarning, stacklevel=4)

    def explain(self, X: Any) -> Explanation:
        """What each view and feature added to each row's log odds of the predicted class against the runner-up."""
        return Explanation.concatenate_parts(list(self._iter_explanations(X)))

    def feature_importance(self, X: Any) -> pd.DataFrame:
        """`view`, `feature`, `class`, `importance` and `direction` over these rows, each class's best first."""
        return Importance.from_explanations(self._get_model(), self._iter_explanations(X)).to_table().to_pandas()

    def _iter_explanations(self, X: Any) -> Iterator[Explanation]:
        model = self._get_model()
        return explain_source(model, from_arrays(X, schema=model.schema), model.policy(self.class_frequencies).prior)

    def save(self, folder: storage.Location) -> None:
        """Write the model to a new or empty directory, as JSON and safetensors."""
        serialization.save_model(self._get_model(), folder)

    @classmethod
    def load(cls, folder: storage.Location, encoders: Encoders | None = None) -> Self:
        """Open what `save` or `tmlc train` wrote. A model trained with `encoders` needs modules of the same shape."""
        model = serialization.load_model(folder, encoders)
        config = model.config
        settings = {
            name: value
            for name, value in config.get_explicit_settings().items()
            if name not in (*_RESERVED_SETTINGS, "long_tail")
        }
        parameters = {name: settings.pop(setting) for name, setting in _SETTINGS.items() if setting in settings}
        estimator = cls(
            config.recipe,
            method=config.method,
            random_state=config.seed,
            config=settings,
            encoders=encoders,
            **parameters,
        )
        estimator._set_model(model)
        return estimator

    def _set_model(self, model: Model) -> None:
        self.model_, self.classes_ = model, model.classes
        self._shown_warnings: set[str] = set()
        self._training_hashes = np.zeros(0, np.uint64)  # they are not saved with the model
        self.view_names_ = [view.name for view in model.schema]
        # A text column has two views, so a name can occur twice.
        names = list(dict.fromkeys(column for view in model.schema for column in view.columns))
        if all(view.columns for view in model.schema):
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):  # from an earlier fit
            del self.feature_names_in_
        self.n_features_in_ = len(names) + sum(view.width for view in model.schema if not view.columns)

    def _get_model(self) -> Model:
        if not hasattr(self, "model_"):
            raise NotFittedError("This TMLCClassifier is not fitted yet. Call `fit`, or open a model with `load`.")
        return self.model_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags
