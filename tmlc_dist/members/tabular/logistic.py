"""Multinomial logistic regression over dense and sparse views, with its penalty chosen on held-out rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tmlc_dist.cpu_kernels.evidence import compute_clipped_product
from tmlc_dist.features import MultiViewFeatures
from tmlc_dist.features.cleaning import has_many_values
from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.members.tabular.base import FoldModel, TabularMember, run_tasks
from tmlc_dist.members.tabular.sample import LabelledRows, TabularSample, compute_row_weights, sample_capped_classes
from tmlc_dist.support.buffer_module import BufferModule
from tmlc_dist.support.seeds import create_rng

FOLD_COUNT = 4
PENALTIES = (100, 10, 1, 0.1, 0.01)  # on half the squared weights; tried in turn until the held-out loss rises
MAX_ITERATIONS = 50
MAX_WEIGHT_COUNT = 2**16  # for the dense columns, and again for the sparse ones, of which the most frequent are used
MIN_ROW_COUNT, MAX_WORK = 1000, 2**23  # the work is rows times dense columns times classes
MAX_MAGNITUDE = 6  # standardized values are clipped here, so that no cell can dominate a row
SPARSE_SCALE = 5  # of rows at unit length, so that one penalty suits them and standardized columns


class LinearScorer(BufferModule):
    scale: Tensor  # (d,) standardizes the dense columns
    weights: Tensor  # (C, d) of the dense columns
    sparse_weights: Tensor  # (the sum of `sparse_widths`, C)
    bias: Tensor  # (C,)
    sparse_widths: Tensor  # (V,) the number of each sparse view's inputs that have weights; 0 for a dense view

    def forward(self, features: MultiViewFeatures) -> Tensor:
        scores = self._standardize(features) @ self.weights.T + self.bias
        for v, table in self._iter_tables():
            if rows := features.views[v].sparse:
                scores = scores + rows.multiply_table(table) * features.gates[:, v, None]
        return scores

    def score_rows(self, features: MultiViewFeatures) -> np.ndarray:
        state = self.arrays
        if len(state.sparse_weights):
            return self.forward(features).numpy()
        inputs = features.visible_columns.numpy()
        return compute_clipped_product(inputs, state.scale, MAX_MAGNITUDE, state.weights, state.bias)

    def attribute_scores(self, start: MultiViewFeatures, end: MultiViewFeatures, slopes: Tensor) -> list[Tensor]:
        change = self._standardize(end) - self._standardize(start)
        contributions = end.split_columns(change * (slopes @ self.weights))
        for v, table in self._iter_tables():
            rows = end.views[v].sparse
            assert rows is not None
            entry_slopes = (slopes * end.gates[:, v, None]).repeat_interleave(rows.lengths, 0)
            entry_weights = table[rows.indices.clamp(max=len(table) - 1)] * (rows.indices < len(table))[:, None]
            contributions[v] = rows.values * (entry_slopes * entry_weights).sum(1)
        return contributions

    def _standardize(self, features: MultiViewFeatures) -> Tensor:
        return (features.visible_columns * self.scale).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)

    def _iter_tables(self) -> Iterator[tuple[int, Tensor]]:
        widths = self.arrays.sparse_widths.tolist()
        tables = self.sparse_weights.split(widths)
        return ((v, table) for v, table in enumerate(tables) if widths[v])


class LogisticMember(TabularMember):
    name, scorer_type, max_class_count = "logistic_regression", LinearScorer, 32

    @classmethod
    def accepts_columns(cls, dense_column_count: int, class_count: int) -> bool:
        return dense_column_count * class_count <= MAX_WEIGHT_COUNT

    def fit_scorers(self, sample: TabularSample, data: TrainingData, context: TrainingContext) -> list[FoldModel]:
        """The member is the mean of the folds' models."""
        rows, rng, cases = sample.training, create_rng(context.config.seed, "logistic folds"), data.calibration
        assert cases is not None
        class_count, x = len(rows.class_counts), rows.columns
        # A column with two values is scaled by its range, so that a rare category is penalized more.
        spread = np.where(has_many_values(x), x.std(0, dtype=np.float64), np.ptp(x.astype(np.float64), axis=0) / 2)
        scale = ((spread > 1e-30) / spread.clip(min=1e-30)).astype(np.float32)
        max_width = MAX_WEIGHT_COUNT // class_count // max(sum(transform.is_sparse for transform in data.transforms), 1)
        widths = np.array(
            [min(transform.input_count, max_width) * transform.is_sparse for transform in data.transforms]
        )
        inputs = _join_inputs(rows, scale, widths)
        row_limit = max(MIN_ROW_COUNT, MAX_WORK // (max(x.shape[1], 1) * class_count))
        folds, is_used = sample.split_folds(FOLD_COUNT, rng), sample_capped_classes(rows.labels, row_limit, rng)

        def fit_fold(penalty: float, task: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            mask, initial = task
            weights, log_prior = compute_row_weights(rows.labels[mask], rows.weights[mask], rows.class_counts, 1)
            return _fit_weights(inputs[mask], rows.labels[mask], weights, log_prior, penalty, initial)

        def create_scorer(solution: np.ndarray) -> LinearScorer:
            dense, others, bias = np.split(solution.astype(np.float32), [len(scale), -1])
            return LinearScorer(
                scale=scale,
                weights=dense.T.copy(),
                sparse_weights=SPARSE_SCALE * others,
                bias=bias[0].copy(),
                sparse_widths=widths,
            )

        solutions, best_loss = [np.zeros((inputs.shape[1] + 1, class_count))] * FOLD_COUNT, np.inf
        for penalty in PENALTIES:
            tasks = [(mask & is_used, solution) for (mask, _), solution in zip(folds, solutions, strict=True)]
            solutions = run_tasks(partial(fit_fold, penalty), tasks, context)
            models = [FoldModel(create_scorer(s), held_out) for s, (_, held_out) in zip(solutions, folds, strict=True)]
            loss = context.group.run_on_rank_zero(partial(self.compute_held_out_loss, models, sample, cases))
            if loss > best_loss:
                break
            best_loss, best_models, self.scorer = loss, models, create_scorer(np.mean(solutions, 0))
        return best_models


def _join_inputs(rows: LabelledRows, scale: np.ndarray, widths: np.ndarray) -> np.ndarray | sparse.csr_array:
    dense = (rows.columns * scale).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    blocks = []
    for view, width in zip(rows.features.views, widths.tolist(), strict=True):
        if view.sparse:
            _, indices, _ = view.sparse.to_arrays()
            block = view.sparse.to_csr(max(width, indices.max(initial=0) + 1))[:, :width] * np.float32(SPARSE_SCALE)
            block.data[block.indices == 0] = 0  # input 0 is the view's bias, and the model has its own
            blocks.append(block)
    return sparse.hstack([sparse.csr_array(dense), *blocks], format="csr") if blocks else dense


def _fit_weights(
    x: np.ndarray | sparse.csr_array,
    labels: np.ndarray,
    weights: np.ndarray,
    log_prior: np.ndarray,
    penalty: float,
    initial: np.ndarray,
) -> np.ndarray:
    """The (inputs + 1, C) weights and bias, by L-BFGS from `initial`.

    scikit-learn's estimator has no offsets for the logits, and warns through the process-wide filters at its iteration
    limit, which cannot be silenced from several threads.
    """
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    truth, total = (labels, np.arange(len(labels))), weights.sum()
    weights, penalty = (weights / total).astype(np.float32), penalty / total

    def compute_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        table, bias = flat.reshape(initial.shape)[:-1], flat[-len(log_prior) :] + log_prior
        logits = np.ascontiguousarray((x @ table.astype(np.float32)).T) + bias.astype(np.float32)[:, None]
        log_p = torch.from_numpy(logits).log_softmax(0)
        errors = log_p.exp().numpy()
        errors[truth] -= 1
        errors *= weights
        loss = penalty / 2 * np.square(table).sum() - (log_p.numpy()[truth] * weights).sum(dtype=np.float64)
        return loss, np.r_[(x.T @ errors.T + penalty * table).ravel(), errors.sum(1)]

    options = {"maxiter": MAX_ITERATIONS, "gtol": 1e-4, "ftol": 1e-6}
    return np.reshape(
        minimize(compute_objective, initial.ravel(), jac=True, method="L-BFGS-B", options=options).x, initial.shape
    )
