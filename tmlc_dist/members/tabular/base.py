"""What the tabular members share: held-out evidence, absent views and attributions."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tmlc_dist.features import MultiViewFeatures
from tmlc_dist.features.paths import FeaturePath
from tmlc_dist.members.attribution import MemberAttribution, subtract_pairs
from tmlc_dist.members.base import EnsembleMember, ModelSpec
from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.members.tabular.head import EvidenceHead
from tmlc_dist.members.tabular.sample import TabularSample, count_dense_columns, find_learnt_classes
from tmlc_dist.members.weighting import (
    compute_absence_factors,
    compute_tempered_losses,
)
from tmlc_dist.support.buffer_module import BufferModule
from tmlc_dist.support.tensors import select_prefix
from tmlc_dist.support.torch_state import create_parallel_map, limit_threads
from tmlc_dist.uncertainty.held_out import HeldOutCases

MIN_CASE_COUNT = 40  # held-out cases, to weight the members on
MIN_LOSS = 0.04  # the view networks' held-out log loss, below which there is too little left to gain
MAX_CASE_FLOATS = 2**25  # of the held-out cases' columns, which every rank holds
MAX_PROBED_VIEWS = 16  # among more views, one view's absence is covered by the mean discount
SLOPE_STEP_COUNT = 8


class Scorer(Protocol):
    """A `BufferModule` whose (B, C) scores are a sum over inputs or over trees."""

    def __call__(self, features: MultiViewFeatures) -> Tensor: ...

    def score_rows(self, features: MultiViewFeatures) -> np.ndarray:
        """The same scores by the fastest way on the CPU."""

    def attribute_scores(self, start: MultiViewFeatures, end: MultiViewFeatures, slopes: Tensor) -> list[Tensor]:
        """For each view, its inputs' parts of the change in `slopes` · scores from `start` to `end`."""


class FoldModel(NamedTuple):
    scorer: Scorer
    is_held_out: np.ndarray  # a mask of the cases whose groups it did not train on


class TabularMember(EnsembleMember):
    scorer_type: ClassVar[type[BufferModule]]
    are_logits: ClassVar[bool] = True
    max_class_count: ClassVar[int]  # beyond it, training and prediction cost more than the member adds

    def __init__(self, head: EvidenceHead, scorer: Scorer | None = None) -> None:
        super().__init__()
        self.head, self.scorer = head, scorer

    @classmethod
    @abstractmethod
    def accepts_columns(cls, dense_column_count: int, class_count: int) -> bool: ...

    @abstractmethod
    def fit_scorers(self, sample: TabularSample, data: TrainingData, context: TrainingContext) -> list[FoldModel]:
        """Set `scorer`, and return models that are trained like it and together hold out every case.

        None are returned if a first one shows that the member will not help.
        """

    @classmethod
    def create(cls, spec: ModelSpec, data: TrainingData, context: TrainingContext) -> Self | None:
        cases, column_count = data.calibration, count_dense_columns(data)
        if cls.name not in spec.config.members or not spec.config.landmarks or cases is None:
            return None
        if len(cases.truth) < MIN_CASE_COUNT or len(cases.truth) * column_count > MAX_CASE_FLOATS:
            return None
        is_learnt = find_learnt_classes(data)
        class_count = int(is_learnt.sum())
        if not max(2, spec.class_count / 2) <= class_count <= cls.max_class_count:
            return None
        loss = context.group.run_on_rank_zero(
            lambda: compute_tempered_losses(cases.consensus, cases.truth, cases.weights).min().item()
        )
        if loss < MIN_LOSS or not cls.accepts_columns(column_count, class_count):
            return None
        return cls(EvidenceHead.create(cls.are_logits, is_learnt, len(spec.transforms)))

    @classmethod
    def from_state_dict(cls, spec: ModelSpec, state: dict[str, Tensor]) -> Self:
        scorer: Any = cls.scorer_type.from_state_dict(select_prefix(state, "scorer"))
        return cls(EvidenceHead.from_state_dict(select_prefix(state, "head")), scorer)

    def fit(self, data: TrainingData, context: TrainingContext) -> HeldOutCases | None:
        cases = data.calibration
        assert cases is not None
        with context.recorder.time_stage(self.name.replace("_", " ")):
            if TabularSample not in context.cache:
                context.cache[TabularSample] = TabularSample.read(data, context)
            sample = context.cache[TabularSample]
            if not (folds := self.fit_scorers(sample, data, context)):
                return None
            with limit_threads(1):
                self.head, evidence = context.group.run_on_rank_zero(lambda: self._fit_head(folds, sample, cases))
        return replace(cases.select_cases(torch.ones_like(cases.one_shot)), consensus=evidence)

    def compute_held_out_loss(self, folds: Sequence[FoldModel], sample: TabularSample, cases: HeldOutCases) -> float:
        """At the best temperature, for comparing settings."""
        evidence = self.head.convert_rows(_score_held_out(folds, sample.cases), sample.cases)
        return compute_tempered_losses(evidence, cases.truth, cases.weights).min().item()

    def _fit_head(
        self, folds: Sequence[FoldModel], sample: TabularSample, cases: HeldOutCases
    ) -> tuple[EvidenceHead, Tensor]:
        """The head with its absence factors, and the evidence for the cases."""
        head, features, view_count = self.head, sample.cases, len(sample.cases.views)
        scores = _score_held_out(folds, features)
        if 1 < view_count <= MAX_PROBED_VIEWS:
            masked = (
                features.replace_discount(features.discount * mask[:, None]) for mask in 1 - torch.eye(view_count)
            )
            variants = scores, *(_score_held_out(folds, variant) for variant in masked)
            by_variant = [head.convert_rows(variant, features) for variant in variants]
            head = head.replace_buffers(absence_factors=compute_absence_factors(by_variant, cases.truth, cases.weights))
        # A one-shot case stands for a class that is too small to learn, so its own class must not be recognized.
        columns = head.class_columns[cases.truth]
        is_hidden = (one_hot(columns, scores.shape[1] + 1)[:, :-1].bool() & cases.one_shot[:, None]).numpy()
        scores = np.where(is_hidden, np.float32(-np.inf if self.are_logits else 0), scores)
        evidence = head.convert_rows(scores, features)
        unlearnt = evidence[head.class_columns.argmax()]  # one-shot cases exist only beside such a class
        return head, torch.where(one_hot(cases.truth, len(evidence)).T.bool() & cases.one_shot, unlearnt, evidence)

    def compute_evidence(self, features: MultiViewFeatures) -> Tensor:
        assert self.scorer is not None
        if torch.compiler.is_exporting():
            return self.head(self.scorer(features), features)
        return self.head.convert_rows(self.scorer.score_rows(features), features)

    def compute_attributions(self, paths: Sequence[FeaturePath], class_pairs: Tensor) -> MemberAttribution:
        """The head is linearized between the scores at both ends of the paths, and the scorer attributes those."""
        assert self.scorer is not None
        end = MultiViewFeatures([path.features for path in paths])
        start = MultiViewFeatures([path.features._replace(cleaned=path.baseline, sparse=None) for path in paths])
        first, last = (torch.from_numpy(self.scorer.score_rows(features)) for features in (start, end))
        base, score = (subtract_pairs(self.head(scores, end), class_pairs) for scores in (first, last))
        steps, change = (torch.arange(SLOPE_STEP_COUNT)[:, None, None] + 0.5) / SLOPE_STEP_COUNT, last - first
        with torch.enable_grad():
            scores = (first + steps * change).requires_grad_()
            total = subtract_pairs(self.head(scores, end).mean(0), class_pairs).sum()
            slopes = torch.autograd.grad(total, scores)[0].sum(0)
        # The smallest correction that makes the linearization exact at both ends.
        residual = score - base - (slopes * change).sum(1)
        slopes += change * (residual / change.square().sum(1).clamp(min=1e-8))[:, None]
        return MemberAttribution(base, self.scorer.attribute_scores(start, end, slopes.contiguous()))


def run_tasks[T, R](function: Callable[[T], R], tasks: Sequence[T], context: TrainingContext) -> list[R]:
    """`function` of every task, on every rank. The tasks are divided among the ranks and their threads."""
    group = context.group

    def run_local_tasks() -> list[R]:
        with create_parallel_map() as map_tasks:
            return list(map_tasks(function, tasks[group.rank :: group.size]))

    by_rank = group.gather_objects(group.run_on_all_ranks(run_local_tasks))
    return [by_rank[i % group.size][i // group.size] for i in range(len(tasks))]


def _score_held_out(folds: Sequence[FoldModel], cases: MultiViewFeatures) -> np.ndarray:
    """Each case's mean score over the models that held it out."""
    parts = [
        (is_held_out, scorer.score_rows(cases.select_rows(torch.from_numpy(np.flatnonzero(is_held_out)))))
        for scorer, is_held_out in folds
    ]
    totals = np.zeros((len(folds[0].is_held_out), parts[0][1].shape[1]), np.float32)
    for rows, scores in parts:
        totals[rows] += scores
    return totals / np.sum([fold.is_held_out for fold in folds], 0, np.float32)[:, None]
