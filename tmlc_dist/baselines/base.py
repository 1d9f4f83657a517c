"""The base class of the comparison methods: input validation, label encoding, scaling and seeding."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, get_type_hints

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from torch import Tensor

from tmlc_dist.baselines.scaling import make_scaler
from tmlc_dist.config import Config
from tmlc_dist.data import from_arrays, read_all_rows
from tmlc_dist.data.matrices import Matrix, convert_matrix, find_absent_rows
from tmlc_dist.data.splitting.splits import make_task
from tmlc_dist.data.validation import check_memory_available
from tmlc_dist.errors import ConfigError, DataError
from tmlc_dist.estimator import NotFittedError, ViewsClassifierMixin


@dataclass(frozen=True)
class ScaledRows:
    """N scaled rows. Missing cells and absent views hold their feature's training mean, or 0 in a sparse view."""

    scaled: list[Matrix]  # each (N, width)
    present: Tensor  # (N, V) booleans

    def __len__(self) -> int:
        return len(self.present)

    def __getitem__(self, index: Tensor) -> ScaledRows:
        return ScaledRows([view[np.asarray(index)] for view in self.scaled], self.present[index])

    @property
    def widths(self) -> list[int]:
        return [view.shape[1] for view in self.scaled]

    @cached_property
    def views(self) -> list[Tensor]:
        """Each view as a dense tensor, for the networks."""
        if any(map(sparse.issparse, self.scaled)):
            check_memory_available(4 * len(self) * sum(self.widths), "For this method, the sparse data")
        return [torch.from_numpy(convert_matrix(view, sparse=False)) for view in self.scaled]

    @property
    def concatenated(self) -> Tensor:
        return torch.cat(self.views, dim=1)

    @property
    def matrix(self) -> Matrix:
        """The concatenated views in float64, for other libraries. It is sparse if any view is."""
        if not any(map(sparse.issparse, self.scaled)):
            return np.hstack(self.scaled, dtype=np.float64)
        # Unlike `csr_array`, `csr_matrix` narrows its indices to the 32 bits that libsvm needs.
        stacked = sparse.hstack([sparse.csr_array(view) for view in self.scaled], "csr", np.float64)
        return sparse.csr_matrix((stacked.data, stacked.indices, stacked.indptr), stacked.shape)


# A dataclass gives a constructor that only stores its parameters, as scikit-learn requires. `repr` is inherited.
@dataclass(kw_only=True, eq=False, repr=False)
class Baseline(ViewsClassifierMixin, BaseEstimator, ABC):
    """An in-memory estimator with the input of `TMLCClassifier`. Subclasses implement the two abstract methods."""

    view_sizes: Any = None
    random_state: Any = 0
    scaling: ClassVar[str] = "standard"

    @abstractmethod
    def _fit_rows(self, rows: ScaledRows, labels: Tensor) -> None:
        """Fit to `rows`, which each have at least one view. `labels` are indices into `classes_`."""

    @abstractmethod
    def _predict_probabilities(self, rows: ScaledRows) -> Tensor:
        """Return (N, K) probabilities, each independent of the other rows."""

    def _get_predictable_mask(self, rows: ScaledRows) -> Tensor:
        """Return a mask of the `rows` that have a view which the fitted method reads."""
        return rows.present.any(1)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train on every row of `X`. A method's internal validation split keeps each of `groups` on one side."""
        self._check_parameters()
        source = from_arrays(X, y, groups=groups, view_sizes=self.view_sizes)
        task, views = make_task(source, Config(holdout=0)), read_all_rows(source)
        for view, values in zip(source.schema, views, strict=True):
            if find_absent_rows(values).all():
                raise DataError(f"No training row has the view {view.name!r}. Remove it from the data.")
        seed = self.random_state
        self.seed_ = int(seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31))
        self.schema_, self.classes_, self.n_features_in_ = source.schema, task.classes, source.width
        self.scalers_ = [make_scaler(view, self.scaling) for view in views]
        rows = self._scale_views(views)
        has_any_view = rows.present.any(1)
        self._groups = task.groups[has_any_view.numpy()]
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            # scikit-learn mistakes many one-row classes for a regression target.
            warnings.filterwarnings("ignore", "The number of unique classes is greater")
            torch.default_generator.manual_seed(self.seed_)
            self._fit_rows(rows[has_any_view], torch.from_numpy(task.codes).long()[has_any_view])
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities in the order of `classes_`, uniform for a row without a view that the method reads."""
        if not hasattr(self, "scalers_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit`.")
        parts = []
        for batch in from_arrays(X, schema=self.schema_).iter_batches():
            rows = self._scale_views(batch.views)
            part = np.full((len(rows), len(self.classes_)), 1 / len(self.classes_))
            if (is_predictable := self._get_predictable_mask(rows)).any():
                with torch.no_grad():
                    part[is_predictable.numpy()] = self._predict_probabilities(rows[is_predictable]).numpy()
            parts.append(part)
        return np.concatenate(parts)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row."""
        choice = self.predict_proba(X).argmax(1)
        return self.classes_[choice]

    def _predict_with_classifier(self, classifier: Any, x: Tensor | Matrix) -> Tensor:
        """Return the probabilities of the inner `classifier`, over all of `classes_`."""
        probability = classifier.predict_proba(x.numpy() if isinstance(x, Tensor) else x)
        return self._expand_to_all_classes(probability, classifier.classes_)

    def _expand_to_all_classes(self, probability: np.ndarray, fitted_classes: np.ndarray) -> Tensor:
        """Insert zeros for the classes not in `fitted_classes`, none of whose training rows had a view."""
        expanded = np.zeros((len(probability), len(self.classes_)))
        expanded[:, fitted_classes] = probability
        return torch.from_numpy(expanded)

    def _scale_views(self, views: Sequence[Matrix]) -> ScaledRows:
        scaled = [scaler(view) for view, scaler in zip(views, self.scalers_, strict=True)]
        return ScaledRows(scaled, torch.from_numpy(np.column_stack([~find_absent_rows(view) for view in views])))

    def _check_parameters(self) -> None:
        """Validate each parameter against its annotation."""
        annotations = get_type_hints(type(self), include_extras=True)
        for name, value in self.get_params(deep=False).items():
            try:
                TypeAdapter(annotations.get(name, Any)).validate_python(value)
            except ValidationError as error:
                reason = error.errors()[0]["msg"]
                raise ConfigError(f"`{name}` of {type(self).__name__} cannot be {value!r}. {reason}.") from None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags
