"""Decision trees as flat node arrays, independent of the library that trained them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.cpu_kernels.trees import attribute_crossings, prune_tree, sum_by_descent, sum_by_sweep
from tmlc_dist.features import MultiViewFeatures
from tmlc_dist.support.buffer_module import BufferModule

MIN_LEAF_GROUP_COUNT = 3  # so that no leaf describes one training row or one patient
MIN_SWEEP_ROWS, MAX_SWEEP_NODES = 32, 150  # the second is for the average tree


class Tree(NamedTuple):
    """One tree in the layout of `TreeEnsemble`, with its root at 0."""

    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray
    depth: int


def create_tree(
    children: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
    groups: np.ndarray,
) -> Tree:
    """Prune a tree that was trained on the rows `x`. `values` has a row for every node; see also `prune_tree`."""
    features, thresholds = features.astype(np.int64), thresholds.astype(np.float32)
    kept, children, depth = prune_tree(children, features, thresholds, x, groups, MIN_LEAF_GROUP_COUNT)
    is_leaf = children == np.arange(len(kept))
    features = np.where(is_leaf, is_leaf.cumsum() - 1, features[kept])
    return Tree(features, np.where(is_leaf, np.inf, thresholds[kept]), children, values[kept[is_leaf]], depth)


class TreeEnsemble(BufferModule):
    """The sum of T trees over `MultiViewFeatures.visible_columns`.

    A leaf has W values. Tree t adds them to the outputs from t · W on, modulo `output_count`: every tree to all the
    outputs if W is their number, and the trees to the outputs in turn if W is 1.
    """

    roots: Tensor  # (T,)
    features: Tensor  # (nodes,) a split's column, or a leaf's row of `values`
    thresholds: Tensor  # (nodes,) a larger value goes to the right child; infinite at a leaf
    left_children: Tensor  # (nodes,) the right child follows the left one; a leaf is its own child
    values: Tensor  # (leaves, W)
    depth: Tensor  # () of the deepest tree
    output_count: Tensor  # ()

    @staticmethod
    def from_trees(trees: Sequence[Tree], output_count: int) -> TreeEnsemble:
        features, thresholds, children, values, depths = zip(*trees, strict=True)
        sizes = np.array([len(nodes) for nodes in children])
        roots, leaf_counts = sizes.cumsum() - sizes, (sizes + 1) // 2
        left_children = np.concatenate(children) + roots.repeat(sizes)
        leaf_offsets = (leaf_counts.cumsum() - leaf_counts).repeat(sizes) * (left_children == np.arange(sizes.sum()))
        return TreeEnsemble(
            roots=roots.astype(np.int32),
            features=(np.concatenate(features) + leaf_offsets).astype(np.int32),
            thresholds=np.concatenate(thresholds, dtype=np.float32),
            left_children=left_children.astype(np.int32),
            values=np.concatenate(values, dtype=np.float32),
            depth=max(depths),
            output_count=output_count,
        )

    def forward(self, features: MultiViewFeatures) -> Tensor:
        """The outputs, (B, `output_count`). Every row takes `depth` steps in every tree, and stays at a leaf."""
        x, state = features.visible_columns, self.arrays
        columns = torch.from_numpy(np.where(np.isinf(state.thresholds), 0, state.features).astype(np.int64))
        children, nodes = self.left_children.long(), self.roots.long().repeat(x.shape[0])
        for _ in range(int(state.depth)):
            inputs = x.gather(1, columns.index_select(0, nodes).view(-1, len(state.roots))).flatten()
            nodes = children.index_select(0, nodes) + (inputs > self.thresholds.index_select(0, nodes))
        values = self.values.index_select(0, self.features.long().index_select(0, nodes))
        output_count = int(state.output_count)
        return values.view(-1, len(state.roots) * state.values.shape[1] // output_count, output_count).sum(1)

    def score_rows(self, features: MultiViewFeatures) -> np.ndarray:
        """`forward` through a CPU kernel."""
        x, state = features.visible_columns.numpy(), self.arrays
        sweeps = len(x) >= MIN_SWEEP_ROWS and len(state.features) <= MAX_SWEEP_NODES * len(state.roots)
        sum_leaves: Callable[..., np.ndarray] = sum_by_sweep if sweeps else sum_by_descent
        return sum_leaves(x, *self._get_nodes(), int(state.output_count))

    def attribute_scores(self, start: MultiViewFeatures, end: MultiViewFeatures, slopes: Tensor) -> list[Tensor]:
        rows = start.visible_columns.numpy(), end.visible_columns.numpy(), slopes.numpy()
        return end.split_columns(torch.from_numpy(attribute_crossings(*rows, *self._get_nodes())))

    def _get_nodes(self) -> tuple[np.ndarray, ...]:
        state = self.arrays
        return state.roots, state.features, state.thresholds, state.left_children, state.values
