"""Label issues from out-of-fold evidence. Shapes: N rows, V views, K classes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from tmlc_dist.data import Batch, Source, read_rows
from tmlc_dist.data.matrices import Matrix
from tmlc_dist.data.splitting.splits import Task, assign_folds
from tmlc_dist.ensemble.model import Model
from tmlc_dist.errors import DataError
from tmlc_dist.features.cleaning import count_groups_by_class
from tmlc_dist.labelling.noise_model import LabelScores, NoiseModel, sample_fit_rows
from tmlc_dist.support.memory import iter_row_chunks
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.uncertainty.opinion import compute_joint_evidence

FOLD_COUNT = 5
NO_VIEW = -1
# The prior probability that a view belongs to another sample. A fitted rate would count the errors of a weak view.
SWAP_RATE = 0.005
_SCORES_SCHEMA = pa.schema(
    {"row": pa.int64(), "score": pa.float64(), "suggested": pa.int64(), "is_issue": pa.bool_(), "view": pa.int64()}
)


class Logits(NamedTuple):
    joint: np.ndarray  # (N, K) under a uniform prior
    views: np.ndarray  # (N, V, K); 0 for an absent view
    is_present: np.ndarray  # (N, V)


@dataclass(frozen=True)
class Fold:
    """A model that was trained on the rows of `task.train`, which scores those of `task.test`."""

    model: Model
    source: Source  # all rows, with the model's encoders
    task: Task  # with the classes of all rows, of which the model may lack some

    @cached_property
    def group_counts(self) -> np.ndarray:
        """(K,) the training groups of each class."""
        counts = count_groups_by_class(self.task.codes[self.task.train], self.task.groups[self.task.train])
        return np.pad(counts, (0, len(self.task.classes) - len(counts)))

    @torch.inference_mode()
    def iter_logits(self, views: Sequence[Matrix], rows: np.ndarray) -> Iterator[tuple[np.ndarray, Logits]]:
        """Yield chunks of the indices `rows` into `views`, with their logits."""
        calibration, is_known = self.model.calibration, self.group_counts > 0

        def expand_classes(logits: torch.Tensor) -> np.ndarray:
            """A class that the model lacks takes the row's smallest logit."""
            values = logits.movedim(-1, 0).numpy()
            expanded = values.min(-1, keepdims=True).repeat(len(is_known), -1)
            expanded[..., is_known] = values
            return expanded

        for chunk in iter_row_chunks(len(rows), 2 * self.model.estimate_footprint(views)):
            output = self.model.compute_evidence([view[rows[chunk]] for view in views])
            joint = compute_joint_evidence(output.consensus, calibration).log1p()
            view_logits = output.evidence * calibration.beta / len(views) if calibration else output.evidence.log1p()
            yield rows[chunk], Logits(expand_classes(joint), expand_classes(view_logits), output.discount.T.numpy() > 0)


def assign_audit_folds(task: Task, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's zero-based fold. There are fewer than `fold_count` folds if there are fewer groups."""
    folds = assign_folds(task.codes, fold_count, create_rng(seed, "folds"), task.groups)
    folds = np.unique(folds, return_inverse=True)[1].astype(np.int32)
    if any(len(np.unique(task.codes[folds != fold])) < 2 for fold in range(folds.max() + 1)):
        raise DataError(
            "Without one of the folds, fewer than two classes remain to train on. An audit needs two classes that "
            "each have several rows, from several groups."
        )
    return folds


def audit_labels(
    folds: Sequence[Fold], mapper: Callable[[Source, Callable[[Batch], pa.Table]], Iterable[pa.Table]]
) -> pa.Table:
    """Return `label`, `suggested_label`, `score`, `is_issue` and `contradicting_view`, in row order."""
    task, (label_noise, view_noises) = folds[0].task, _fit_noise_models(folds)
    tables = (
        table for fold in folds for table in mapper(fold.source, partial(_score_batch, fold, label_noise, view_noises))
    )
    scores = pa.concat_tables(tables).sort_by("row")
    table = _build_table(task, task.codes, LabelScores(*(scores[name].to_numpy() for name in LabelScores._fields)))
    view_names, view_indices = pa.array([view.name for view in task.schema]), scores["view"].to_numpy()
    return table.append_column("contradicting_view", view_names.take(pa.array(view_indices, mask=view_indices < 0)))


def audit_held_out_rows(fold: Fold, test_rows: np.ndarray) -> tuple[np.ndarray, pa.Table]:
    """Score the model's stored held-out cases, and `test_rows`. Return their indices, and a row for each."""
    task, model = fold.task, fold.model
    row_parts, logit_parts = [np.zeros(0, int)], [np.zeros((0, len(task.classes)))]
    if (calibration := model.calibration) is not None:
        cases = calibration.select_cases(~calibration.one_shot)
        row_parts.append(cases.rows.numpy())
        logit_parts.append(calibration.compute_evidence(cases.consensus).log1p().T.numpy())
    if len(test_rows):
        chunks = fold.iter_logits(read_rows(fold.source, test_rows), np.arange(len(test_rows)))
        row_parts.append(test_rows)
        logit_parts += [logits.joint for _, logits in chunks]
    rows, indices = np.unique(np.concatenate(row_parts), return_index=True)
    logits, labels = np.concatenate(logit_parts)[indices], task.codes[rows]
    sample = sample_fit_rows(len(rows), len(task.classes), create_rng(model.config.seed, "audit"))
    noise = NoiseModel.fit(logits[sample], labels[sample], model.class_counts)
    scores = noise.score_labels(logits, labels, (fold.group_counts[labels] - task.train[rows]).clip(min=0))
    return rows, _build_table(task, labels, scores)


def _build_table(task: Task, labels: np.ndarray, scores: LabelScores) -> pa.Table:
    classes = pa.array(task.classes)
    columns = {"label": classes.take(labels), "suggested_label": classes.take(scores.suggested)}
    return pa.table(columns | {"score": scores.score, "is_issue": scores.is_issue})


def _fit_noise_models(folds: Sequence[Fold]) -> tuple[NoiseModel, list[NoiseModel]]:
    """Fit one model for the labels and, if there are several views, one for each view, on a sample of the rows."""
    task, parts, label_parts = folds[0].task, [], []
    class_counts = np.bincount(task.codes)
    sample = sample_fit_rows(len(task.codes), len(class_counts), create_rng(folds[0].model.config.seed, "audit"))
    for fold in folds:
        if len(rows := sample[fold.task.test[sample] & (fold.group_counts[task.codes[sample]] > 0)]):
            parts += [logits for _, logits in fold.iter_logits(read_rows(fold.source, rows), np.arange(len(rows)))]
            label_parts.append(task.codes[rows])
    if not parts:  # every class has a single group
        return NoiseModel(class_counts), []
    logits, labels = Logits(*map(np.concatenate, zip(*parts, strict=True))), np.concatenate(label_parts)
    view_noises = []
    for v in range(len(task.schema)) if len(task.schema) > 1 else ():
        reference, is_testable = _find_class_of_other_views(logits, labels, v)
        noise = NoiseModel.fit(logits.views[is_testable, v], reference[is_testable], class_counts, SWAP_RATE)
        view_noises.append(noise)
    return NoiseModel.fit(logits.joint, labels, class_counts), view_noises


def _find_class_of_other_views(logits: Logits, labels: np.ndarray, view_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the class that the other views favour together, and a mask of the rows where that class is reliable.

    It is reliable if it is the label, or if at least two other views are present and each of them favours it.
    """
    others, is_present = (np.delete(values, view_index, 1) for values in (logits.views, logits.is_present))
    reference, view_count = others.sum(1).argmax(1), is_present.sum(1)
    is_unanimous = (view_count > 1) & ((others.argmax(2) == reference[:, None]) | ~is_present).all(1)
    return reference, logits.is_present[:, view_index] & (view_count > 0) & (is_unanimous | (reference == labels))


def _find_contradicting_views(
    logits: Logits, labels: np.ndarray, view_noises: Sequence[NoiseModel], group_counts: np.ndarray
) -> np.ndarray:
    """Return for each row the index of the only view that rejects the class of the others, or NO_VIEW."""
    contradicts = np.zeros_like(logits.is_present)
    for v, noise in enumerate(view_noises):
        reference, is_testable = _find_class_of_other_views(logits, labels, v)
        scores = noise.score_labels(logits.views[:, v], reference, group_counts[reference])
        contradicts[:, v] = is_testable & scores.is_issue
    return np.where(contradicts.sum(1) == 1, contradicts.argmax(1), NO_VIEW)


def _score_batch(fold: Fold, label_noise: NoiseModel, view_noises: Sequence[NoiseModel], batch: Batch) -> pa.Table:
    tables = [_SCORES_SCHEMA.empty_table()]
    for rows, logits in fold.iter_logits(batch.views, np.flatnonzero(fold.task.test[batch.start : batch.stop])):
        labels = fold.task.codes[batch.start + rows]
        scores = label_noise.score_labels(logits.joint, labels, fold.group_counts[labels])
        views = _find_contradicting_views(logits, labels, view_noises, fold.group_counts)
        tables.append(pa.table([batch.start + rows, *scores, views], schema=_SCORES_SCHEMA))
    return pa.concat_tables(tables)
