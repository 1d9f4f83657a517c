"""Detection of tight clusters of near-duplicate rows, such as replicates or augmented copies of one sample.

Let r₁ ≤ r₂ ≤ … be a row's distances to its nearest neighbours. If rows are independent and the local intrinsic
dimension is d, then P(rⱼ₊₁ / rⱼ > g) = g^(−j·d). A ratio far beyond that bound separates a cluster of j + 1 rows from
all other rows. The test is scale-free, so dense and sparse regions are treated alike. It does not hold in two cases:

- Discrete features have such gaps by construction, so `RowSketcher` excludes them.
- A well-separated class is a cluster too, so a cluster counts only if it is a small fraction of its class.

A sample of `PROBE_ROWS` rows is tested first. All rows are searched only if that sample contains clusters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tmlc_dist.data.encoders.text import CharacterEncoder
from tmlc_dist.data.matrices import Matrix, is_sparse
from tmlc_dist.data.source import Source
from tmlc_dist.data.splitting.fingerprints import combine_view_hashes, generate_column_keys, hash_views
from tmlc_dist.support.faiss_index import FaissIndex, create_faiss_index
from tmlc_dist.support.seeds import create_rng

SAMPLE_ROWS, MAX_COLUMNS_PER_VIEW = 1024, 256
MIN_DISTINCT_VALUES = 16  # in the sample, for a column to count as continuous
MIN_CONTINUOUS_COLUMNS = 3
MIN_INFORMATIVE_CELLS = 64  # per row, in a sparse or discrete view. Rows with fewer are similar by chance
MIN_SKETCH_WIDTH, MAX_SKETCH_WIDTH, MAX_SKETCH_CELLS = 16, 64, 2**26
PROBE_ROWS, MAX_CLUSTER_SIZE, DIMENSION_NEIGHBORS = 256, 128, 32
MIN_GAP, MIN_LINK_GAP = 2.5, 1.5  # rⱼ₊₁ / rⱼ, to detect clusters and to link rows once they are detected
MIN_LOG_ODDS = 9.0  # against a gap among independent rows
MAX_CLASS_FRACTION = 1 / 6  # of one cluster
MIN_CLUSTERED_FRACTION, MIN_CLUSTER_COUNT = 0.1, 4  # of the probe
MAX_EXACT_ROWS = 20_000
MIN_DISTANCE = 1e-5  # below it, distances are rounding errors


@dataclass(frozen=True)
class DenseProjection:
    """Robust scaling of the selected columns of a dense view, followed by a linear map to the sketch."""

    columns: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    matrix: np.ndarray  # (columns, sketch width)


@dataclass(frozen=True)
class RowSketcher:
    """Maps rows to short vectors that preserve distances in the features that can identify a row."""

    width: int
    dense: dict[int, DenseProjection]  # by view index
    sparse: tuple[int, ...]  # view indices

    @classmethod
    def fit(cls, source: Source) -> RowSketcher | None:
        """Select and scale features on the first batch. None if too few features can identify a row."""
        views = next(source.iter_batches()).views
        rng, row_count = create_rng(0, "row sketch"), views[0].shape[0]
        rows = np.sort(rng.permutation(row_count)[:SAMPLE_ROWS])
        selected, sparse = {}, []
        for index, (view, matrix) in enumerate(zip(source.schema, views, strict=True)):
            if not is_sparse(matrix):
                columns = np.sort(rng.permutation(view.width)[:MAX_COLUMNS_PER_VIEW])
                selected[index] = _select_columns(matrix[np.ix_(rows, columns)], columns, view.width)
            elif not isinstance(view.dedicated_encoder, CharacterEncoder):  # a few words have many character n-grams
                sparse += [index] * bool(np.median(np.diff(matrix.indptr)) >= MIN_INFORMATIVE_CELLS)
        column_count = sum(len(columns) for columns, _, _ in selected.values())
        if column_count < MIN_CONTINUOUS_COLUMNS and not sparse:
            return None
        width = int(np.clip(MAX_SKETCH_CELLS // source.n_rows, MIN_SKETCH_WIDTH, MAX_SKETCH_WIDTH))
        if sparse or column_count > width:
            matrix = rng.standard_normal((column_count, width), np.float32) / np.float32(math.sqrt(width))
        else:
            matrix = np.eye(column_count, dtype=np.float32)
        blocks = np.split(matrix, np.cumsum([len(columns) for columns, _, _ in selected.values()]))
        pairs = zip(selected.items(), blocks, strict=False)
        dense = {index: DenseProjection(*scaling, block) for (index, scaling), block in pairs if len(block)}
        return cls(matrix.shape[1], dense, tuple(sparse))

    def transform(self, views: Sequence[Matrix]) -> tuple[np.ndarray, np.ndarray]:
        """Return the (rows, `width`) sketches, and a hash per row of the features that they are computed from."""
        sketches, inputs = np.zeros((views[0].shape[0], self.width), np.float32), [views[i] for i in self.sparse]
        for matrix in inputs:
            sketches += _project_sparse_view(matrix, self.width)
        for index, projection in self.dense.items():
            inputs.append(values := views[index].take(projection.columns, axis=1))
            with np.errstate(over="ignore"):
                scaled = np.tanh((values - projection.center) / projection.scale)  # bounds outliers and sentinels
            scaled[np.isnan(scaled)] = 0
            sketches += scaled @ projection.matrix
        return sketches, combine_view_hashes(hash_views(inputs))


def _select_columns(sample: np.ndarray, columns: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the usable `columns` of a view of `width` features, with their centres and scales.

    Both come from the quartiles of a column's distinct values, so a frequent sentinel value does not affect them.
    """
    values = np.sort(sample, axis=0)
    median = values[(~np.isnan(values)).sum(0) // 2, np.arange(len(columns))]
    informative_cells = np.median((np.abs(sample / 2 - median / 2) > 0).mean(1)) * width
    values[1:][values[1:] == values[:-1]] = np.nan
    values.sort(axis=0)
    distinct_counts = (~np.isnan(values)).sum(0)
    low, center, high = values[np.outer((1, 2, 3), distinct_counts) // 4, np.arange(len(columns))].astype(np.float64)
    usable = distinct_counts >= (2 if informative_cells >= MIN_INFORMATIVE_CELLS else MIN_DISTINCT_VALUES)
    scale = np.minimum(3 * (high - low), np.finfo(np.float32).max)
    return columns[usable], center[usable].astype(np.float32), scale[usable].astype(np.float32)


def _project_sparse_view(matrix: Matrix, width: int) -> np.ndarray:
    """CountSketch of the signed square roots of the values, with each row scaled to unit length."""
    row_count = matrix.shape[0]
    rows, values = np.repeat(np.arange(row_count), np.diff(matrix.indptr)), np.nan_to_num(matrix.data)
    norms = np.sqrt(np.bincount(rows, np.abs(values), row_count))
    keys = (generate_column_keys(matrix.indices, 0) >> np.uint64(32)).astype(np.int64)
    signed = np.copysign(np.sqrt(np.abs(values)), values) * (keys % 2 * 2 - 1)
    sums = np.bincount(rows * width + keys // 2 % width, signed, row_count * width).reshape(row_count, width)
    return np.asarray(sums / np.maximum(norms, 1e-30)[:, None], np.float32)


def cluster_near_duplicates(sketches: np.ndarray, hashes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return (2, links) row indices that connect each cluster. `codes` are non-negative class codes.

    `sketches` and `hashes` come from `RowSketcher.transform`. Rows with equal hashes count as one row, and are linked
    only as members of a cluster: they may be different samples that share, for example, their site's features.
    """
    _, unique_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    if len(unique_rows) * MAX_CLASS_FRACTION < 2:
        return np.empty((2, 0), int)
    is_unique = np.zeros(len(hashes), bool)
    is_unique[unique_rows] = True
    rows = np.flatnonzero(is_unique)
    vectors = sketches if is_unique.all() else sketches[rows]
    index = create_faiss_index()
    if (scale := _detect_clusters(index, vectors, codes[rows])) is None:
        return np.empty((2, 0), int)
    links = rows[_connect_neighbors(index, vectors, *scale)]
    representatives = unique_rows[inverse]
    copies = np.flatnonzero(np.isin(representatives, links) & ~is_unique)
    return np.hstack([links, [copies, representatives[copies]]])


def _detect_clusters(index: FaissIndex, vectors: np.ndarray, codes: np.ndarray) -> tuple[float, int] | None:
    """Return upper bounds on the radius and the size of clusters, or None if a class-balanced sample has too few."""
    class_sizes = np.bincount(codes)[codes]
    # Weighted sampling without replacement, so that near-duplicates are also found if only a rare class has them.
    priorities = create_rng(0, "near-duplicate probe").exponential(size=len(codes)) * class_sizes
    probe = np.argpartition(priorities, min(PROBE_ROWS, len(codes)) - 1)[:PROBE_ROWS]
    neighbor_count = min(MAX_CLUSTER_SIZE + DIMENSION_NEIGHBORS, len(vectors))
    neighbors = index.search_flat(vectors[probe], vectors, neighbor_count)
    distances, neighbors = _sort_by_distance(vectors, probe, neighbors)
    log_distances = np.log(distances[:, 1:])  # column j − 1 holds log rⱼ
    log_gaps = np.diff(log_distances, axis=1)
    sizes = np.arange(2, neighbor_count)  # of the cluster that each gap would delimit
    is_allowed = sizes <= np.minimum(MAX_CLASS_FRACTION * class_sizes[probe, None], MAX_CLUSTER_SIZE)
    gap_index, rows = (log_gaps * is_allowed).argmax(1), np.arange(len(probe))
    log_gap = (log_gaps * is_allowed)[rows, gap_index]

    # Maximum-likelihood estimate of d (Levina and Bickel, 2004) from the neighbours outside the cluster.
    is_outside = np.arange(neighbor_count - 1) > gap_index[:, None]
    inverse_dimension = ((log_distances[:, -1:] - log_distances) * is_outside).sum(1) / is_outside.sum(1)
    inverse_dimension = np.maximum(inverse_dimension, 1 / vectors.shape[1])
    # j is capped at 2, because a mixture of scales has large clusters more often than the bound allows.
    log_odds = np.minimum(gap_index + 1, 2) * log_gap / inverse_dimension
    clustered = np.flatnonzero((log_gap >= math.log(MIN_GAP)) & (log_odds >= MIN_LOG_ODDS))
    cluster_count = len({neighbors[row, : sizes[gap_index[row]]].min() for row in clustered})
    if len(clustered) < MIN_CLUSTERED_FRACTION * len(probe) or cluster_count < MIN_CLUSTER_COUNT:
        return None
    inner, outer = (distances[clustered, gap_index[clustered] + offset] for offset in (1, 2))
    radius = np.quantile(np.minimum(3 * inner, np.sqrt(inner * outer)), 0.9)
    return float(radius), int(sizes[gap_index[clustered]].max())


def _connect_neighbors(index: FaissIndex, vectors: np.ndarray, radius: float, cluster_size: int) -> np.ndarray:
    """Link each row to the neighbours before its largest gap within `radius`, if that is at least `MIN_LINK_GAP`."""
    row_count, links = len(vectors), []
    neighbor_count = min(2 * cluster_size + 4, MAX_CLUSTER_SIZE + 1, row_count)
    if is_approximate := row_count > MAX_EXACT_ROWS:
        cell_count = int(math.sqrt(row_count))
        index.train_quantizer(np.ascontiguousarray(vectors[:: max(1, cell_count // 20)]), cell_count, "Flat")
        index.add_rows(np.arange(row_count), vectors)
    for rows in np.array_split(np.arange(row_count), math.ceil(row_count * neighbor_count / 2**17)):
        if is_approximate:
            neighbors = index.search_approximate(vectors[rows], neighbor_count, 2)[1]
            neighbors = np.where(neighbors < 0, neighbors[:, :1], neighbors)
        else:
            neighbors = index.search_flat(vectors[rows], vectors, neighbor_count)
        distances, neighbors = _sort_by_distance(vectors, rows, neighbors)
        gaps = distances[:, 2:] / distances[:, 1:-1] * (distances[:, 1:-1] <= radius)
        sizes = (gaps.argmax(1) + 2) * (gaps.max(1) >= MIN_LINK_GAP)
        # The nearest neighbour and the lowest row index connect a cluster with two links per row.
        lowest = np.where(np.arange(neighbor_count) < sizes[:, None], neighbors, row_count).min(1)
        links += [np.stack([rows, targets])[:, sizes > 0] for targets in (neighbors[:, 1], lowest)]
    index.reset()
    return np.hstack(links)


def _sort_by_distance(vectors: np.ndarray, rows: np.ndarray, neighbors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Recompute the distances from `rows` to `neighbors` by subtraction, since FAISS's products cancel near zero."""
    differences = vectors[neighbors] - vectors[rows, None]
    distances = np.sqrt(np.einsum("ijk,ijk->ij", differences, differences)).clip(MIN_DISTANCE)
    order = distances.argsort(1, kind="stable")
    return np.take_along_axis(distances, order, 1), np.take_along_axis(neighbors, order, 1)
