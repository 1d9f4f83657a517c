"""Kernels for decision trees that are stored as `members.tabular.trees.TreeEnsemble` describes.

Indices are cast to unsigned integers, for which Numba omits the check for negative values.
"""

from typing import Any

import numpy as np
from numba import njit

from tmlc_dist.cpu_kernels import OPTIONS

BLOCK_SIZE = 1024  # rows that pass through a tree together, so that it stays in the processor's cache
INTERLEAVED_ROW_COUNT = 8  # rows that descend a tree in step, so that their memory accesses overlap
_NODES = "i4[::1], i4[::1], f4[::1], i4[::1], f4[:, ::1]"  # roots, features, thresholds, children, leaf values
U, I32 = np.uint32, np.int32


@njit(f"f4[:, ::1](f4[:, ::1], {_NODES}, i8)", **OPTIONS)
def sum_by_descent(
    x: np.ndarray,
    roots: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    values: np.ndarray,
    output_count: int,
) -> np.ndarray:
    """The ensemble's outputs, (B, `output_count`), in time proportional to the trees' depth."""
    outputs, width = np.zeros((len(x), output_count), np.float32), values.shape[1]
    last_row, last_column = len(x) - 1, U(x.shape[1] - 1)

    def descend(row: int, offset: int, node: np.uint32) -> np.uint32:
        value = x[U(min(row + offset, last_row)), min(U(features[node]), last_column)]  # at a leaf, any cell will do
        return U(children[node] + (value > thresholds[node]))

    for start in range(0, len(x), BLOCK_SIZE):
        for tree, root in enumerate(roots):
            first_output = tree * width % output_count
            for row in range(start, min(start + BLOCK_SIZE, len(x)), INTERLEAVED_ROW_COUNT):
                a = b = c = d = e = f = g = h = U(root)  # separate variables stay in registers
                previous_total, total = np.int64(-1), np.int64(0)
                while total != previous_total:
                    a, b, c, d = descend(row, 0, a), descend(row, 1, b), descend(row, 2, c), descend(row, 3, d)
                    e, f, g, h = descend(row, 4, e), descend(row, 5, f), descend(row, 6, g), descend(row, 7, h)
                    previous_total, total = total, np.int64(a + b + c + d + e + f + g + h)
                for offset, node in enumerate((a, b, c, d, e, f, g, h)):
                    for j in range(width if row + offset <= last_row else 0):
                        outputs[U(row + offset), U(first_output + j)] += values[U(features[node]), j]
    return outputs


@njit(f"f4[:, ::1](f4[:, ::1], {_NODES}, i8)", **OPTIONS)
def sum_by_sweep(
    x: np.ndarray,
    roots: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    values: np.ndarray,
    output_count: int,
) -> np.ndarray:
    """The same sums, from one vectorized pass over the rows for each split. It is faster for small trees."""
    outputs, width = np.zeros((output_count, len(x)), np.float32), values.shape[1]
    nodes = np.empty(BLOCK_SIZE, I32)
    for start in range(0, len(x), BLOCK_SIZE):
        columns = x[start : start + BLOCK_SIZE].T.copy()
        for tree, root in enumerate(roots):
            nodes[:] = root
            stop = roots[tree + 1] if tree + 1 < len(roots) else len(children)
            for node in range(root, stop):
                jump = I32(children[node] - node)
                if jump != 0:
                    column, threshold = columns[features[node]], thresholds[node]
                    for row in range(len(column)):  # a bit mask, since a branch would prevent vectorization
                        step = I32(jump + I32(column[row] > threshold))
                        nodes[row] = I32(nodes[row] + (step & I32(-I32(nodes[row] == I32(node)))))
            for j in range(width):
                output = outputs[tree * width % output_count + j, start : start + BLOCK_SIZE]
                for row in range(len(output)):
                    output[row] += values[U(features[U(nodes[row])]), j]
    return outputs.T.copy()


@njit(f"f4[:, ::1](f4[:, ::1], f4[:, ::1], f4[:, ::1], {_NODES})", **OPTIONS)
def attribute_crossings(
    start: np.ndarray,
    end: np.ndarray,
    slopes: np.ndarray,
    roots: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """Integrated gradients of `slopes` · outputs along the line from `start` to `end`, (B, d).

    A tree is constant on the line except where a feature crosses a threshold, so each jump is credited to that feature.
    Crossings are ordered by their position on the line, and then by feature.
    """
    contributions, width = np.zeros(end.shape, np.float32), values.shape[1]
    for row in range(len(end)):
        for tree, root in enumerate(roots):
            first_output, crossing, previous_score = tree * width % slopes.shape[1], (-1.0, -1), 0.0
            while crossing[0] < np.inf:
                node, next_crossing = root, (np.inf, -1)
                while children[node] != node:
                    feature, threshold = np.int64(features[node]), np.float64(thresholds[node])
                    first, last = np.float64(start[row, feature]), np.float64(end[row, feature])
                    is_right = last > threshold
                    if is_right != (first > threshold):
                        candidate: Any = (threshold - first) / (last - first), feature
                        if candidate > crossing:
                            is_right = first > threshold
                            if candidate < next_crossing:
                                next_crossing = candidate
                    node = children[node] + is_right
                score = 0.0
                for j in range(width):
                    score += slopes[row, first_output + j] * values[features[node], j]
                if crossing[1] >= 0:
                    contributions[row, crossing[1]] += score - previous_score
                crossing, previous_score = next_crossing, score
    return contributions


@njit("Tuple((i8[::1], i4[::1], i8))(i8[:, ::1], i8[::1], f4[::1], f4[:, ::1], i8[::1], i8)", **OPTIONS)
def prune_tree(
    children: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    x: np.ndarray,
    groups: np.ndarray,
    min_group_count: int,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Remove the nodes that fewer than `min_group_count` groups of the rows `x` reach, and lay out the others.

    `children`, (nodes, 2), is negative at leaves, and a child's index exceeds its parent's. A split with one such child
    is replaced by its other child, and a split with two becomes a leaf. Rows of group −1 are ignored.

    Returns the kept nodes in breadth-first order, each one's left child in it (itself at a leaf), and the depth.
    """
    seen, counts = np.empty((len(children), min_group_count), np.int64), np.zeros(len(children), np.int64)
    for row, group in enumerate(groups):
        node = 0 if group >= 0 else -1
        while node >= 0:
            if counts[node] < min_group_count and group not in seen[node, : counts[node]]:
                seen[node, counts[node]] = group
                counts[node] += 1
            node = -1 if children[node, 0] < 0 else children[node, int(x[row, features[node]] > thresholds[node])]

    kept, depths = np.zeros(len(children), np.int64), np.zeros(len(children), np.int64)
    left_children, index, kept_count = np.empty(len(children), np.int32), 0, 1
    while index < kept_count:
        left, right = children[kept[index]]
        has_left, has_right = (
            (left >= 0 and counts[left] == min_group_count),
            (right >= 0 and counts[right] == min_group_count),
        )
        if has_left != has_right:
            kept[index] = left if has_left else right
            continue
        left_children[index] = kept_count if has_left else index
        if has_left:
            kept[kept_count], kept[kept_count + 1] = left, right
            depths[kept_count : kept_count + 2] = depths[index] + 1
            kept_count += 2
        index += 1
    return kept[:kept_count].copy(), left_children[:kept_count].copy(), depths.max()  # type: ignore[return-value]
