"""The interface of an ensemble member. Shapes: V views, K classes, B rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from torch import Tensor, nn

from tmlc_dist.config import Config
from tmlc_dist.features import MultiViewFeatures, ViewTransform
from tmlc_dist.features.paths import FeaturePath
from tmlc_dist.members.attribution import MemberAttribution, integrate_gradients
from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.uncertainty.held_out import HeldOutCases

type Encoders = Sequence[nn.Module] | Mapping[str, nn.Module]


class ModelSpec(NamedTuple):
    """What a member needs to know to be constructed."""

    config: Config
    view_names: list[str]
    class_count: int
    transforms: list[ViewTransform]
    encoders: Encoders | None  # the user's own modules, one for each view


class EnsembleMember(nn.Module, ABC):
    """A model whose evidence enters the consensus with a weight that is fitted on held-out rows.

    Its `state_dict` is all that model files and checkpoints store of it. Every rank calls `create`, `fit` and `refit`,
    and must end with the same state.
    """

    name: ClassVar[str]  # its key in `MEMBERS`, in stored models and in metrics.json

    @classmethod
    def create(cls, spec: ModelSpec, data: TrainingData, context: TrainingContext) -> Self | None:
        """An untrained member, or None if it cannot help on `data`."""
        return None

    @classmethod
    @abstractmethod
    def from_state_dict(cls, spec: ModelSpec, state: dict[str, Tensor]) -> Self: ...

    @abstractmethod
    def fit(self, data: TrainingData, context: TrainingContext) -> HeldOutCases | None:
        """Train, and return some of `data.calibration` with this member's held-out evidence as their consensus."""

    def refit(self, data: TrainingData, context: TrainingContext) -> None:
        """Train on the rows that `fit` held out too. It is called only if the member received a weight."""

    @property
    def footprint(self) -> int:
        """The floats that one row occupies in `compute_evidence`."""
        return 0

    @abstractmethod
    def compute_evidence(self, features: MultiViewFeatures) -> Tensor:
        """Non-negative evidence (K, B) for equally frequent classes, which is 0 for a row without a usable view.

        It must not branch on the values of `features` while `torch.compiler.is_exporting()`.
        """

    def compute_outputs(self, features: MultiViewFeatures) -> tuple[Tensor, Tensor | None]:
        """`compute_evidence`, and each view's own evidence (V, K, B) if the member has any."""
        return self.compute_evidence(features), None

    def get_single_view_member(self) -> EnsembleMember | None:
        """A variant whose evidence for each view is fitted to stand alone, for rows that lack other views."""
        return None

    def compute_attributions(self, paths: Sequence[FeaturePath], class_pairs: Tensor) -> MemberAttribution:
        """Split the difference between the scores of two classes, (2, B), among the inputs."""
        return integrate_gradients(self, paths, class_pairs)

    def compute_scores(self, features: MultiViewFeatures) -> Tensor:
        """The (K, B) quantity that attributions explain: the member's term of the logits, up to its weight."""
        return self.compute_evidence(features)

    def compute_path_scores(self, paths: Sequence[FeaturePath], shares: Sequence[Tensor], steps: Tensor) -> Tensor:
        """`compute_scores` at the (T, 1, 1) `steps` of the paths, (K, T · B)."""
        views = [path.interpolate_features(share, steps) for path, share in zip(paths, shares, strict=True)]
        return self.compute_scores(MultiViewFeatures(views))
