"""Kernels over rows in CSR layout: their TF-IDF weighting, and their products with weights."""

import numpy as np
from numba import njit

from tmlc_dist.cpu_kernels import OPTIONS, SUMMING, ZERO, F

_VECTOR, _ROWS = "Array(f4, 1, 'C', readonly=True)", "i8[::1], i4[::1], f4[::1]"


@njit(f"(i8[::1], i4[::1], {_VECTOR}, {_VECTOR}, i8, f4, f4)", **OPTIONS)
def compute_tfidf(
    offsets: np.ndarray, inputs: np.ndarray, data: np.ndarray, idf: np.ndarray, limit: int, bias: float, radius: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """`SparseFeatures.forward`: the offsets, indices and values of the rows, their distances, and their presence.

    `inputs` is 0 for a column without weights. A row keeps at most `limit` entries, beside its bias.
    """
    row_count = len(offsets) - 1
    new_offsets, distance, present = np.zeros(row_count + 1, np.int64), np.zeros(row_count, F), np.zeros(row_count, F)
    indices, values = np.empty(len(data) + row_count, np.int32), np.empty(len(data) + row_count, F)
    for b in range(row_count):
        start = stop = new_offsets[b] + 1
        nonzero_count, missing_count, total_square, unknown_square = 0, 0, 0.0, 0.0
        for i in range(offsets[b], offsets[b + 1]):
            missing_count += data[i] != data[i]
            if abs(data[i]) > 0:
                value = np.copysign(np.sqrt(abs(data[i])), data[i]) * idf[inputs[i]]
                nonzero_count, total_square = nonzero_count + 1, total_square + np.float64(value) ** 2
                if inputs[i]:
                    indices[stop], values[stop], stop = inputs[i], value, stop + 1
                else:
                    unknown_square += np.float64(value) ** 2
        if missing_count and missing_count == offsets[b + 1] - offsets[b]:
            new_offsets[b + 1] = new_offsets[b]
            continue
        if stop - start > limit:
            largest, stop = start + np.argsort(-np.abs(values[start:stop]), kind="mergesort")[:limit], start + limit
            indices[start:stop], values[start:stop] = indices[largest], values[largest]
        total_square = max(total_square, 1e-30)
        for i in range(start, stop):
            values[i] = values[i] / np.sqrt(total_square)
        indices[start - 1], values[start - 1], new_offsets[b + 1] = 0, bias, stop
        present[b], distance[b] = 1, nonzero_count / radius + unknown_square / total_square / 2
    return new_offsets, indices[: new_offsets[-1]], values[: new_offsets[-1]], distance, present


@njit(f"void({_ROWS}, i8[::1], f4[::1], f4[:, ::1], f4[:, ::1], b1)", **OPTIONS)
def multiply_sparse_layer(
    offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    gates: np.ndarray,
    table: np.ndarray,
    hidden: np.ndarray,
    backward: bool,
) -> None:
    """Add the product of the `rows` whose gate is not 0 with `table` to `hidden`; backward, its gradient to `table`."""
    for b in range(len(rows)):
        for i in range(offsets[rows[b]], offsets[rows[b] + 1] if gates[b] else 0):
            index, value = np.uint32(indices[i]), values[i]
            if index >= len(table):
                continue
            if backward:
                for j in range(table.shape[1]):
                    table[index, j] += value * hidden[b, j]
            else:
                for j in range(table.shape[1]):
                    hidden[b, j] += value * table[index, j]


@njit(f"void({_ROWS}, i8[::1], f4[:, ::1], f4[:, ::1], b1)", **SUMMING)
def multiply_sparse_head(
    offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    head: np.ndarray,
    logits: np.ndarray,
    backward: bool,
) -> None:
    """Set the (K, B) logits of a (K, inputs) head for `rows`; backward, set `head` to the gradient given theirs."""
    if backward:
        head[:] = 0
    for b in range(len(rows)):
        start, stop = offsets[rows[b]], offsets[rows[b] + 1]
        row_indices, row_values = indices[start:stop].view(np.uint32), values[start:stop]
        for k in range(len(head)):
            if backward:
                gradient = logits[k, b]
                for i in range(len(row_values)):
                    head[k, row_indices[i]] += gradient * row_values[i]
            else:
                total = ZERO
                for i in range(len(row_values)):
                    total += head[k, row_indices[i]] * row_values[i]
                logits[k, b] = total
