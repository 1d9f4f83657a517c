"""The only module that calls FAISS. It must not import torch, so that it can run in a subprocess."""

import sys
from typing import Any

import numpy as np

from tmlc_dist.support.subprocess_proxy import create_subprocess_factory

REFINE_FACTOR = 12  # coarse candidates that are re-ranked per requested neighbor

# On macOS, FAISS and torch bundle separate OpenMP runtimes, and a process that loads both can abort.
USE_SUBPROCESS = sys.platform == "darwin"

type SearchResult = tuple[np.ndarray, np.ndarray]  # squared distances and ids, one row per query, padded with id -1


def create_faiss_index(thread_count: int | None = None) -> FaissIndex:
    return (create_subprocess_factory(FaissIndex) if USE_SUBPROCESS else FaissIndex)(thread_count)


class FaissIndex:
    """Exact search in rows passed as arguments, and approximate search in indexed rows."""

    def __init__(self, thread_count: int | None) -> None:
        import faiss  # imported lazily, since prediction never searches

        if thread_count:
            faiss.omp_set_num_threads(thread_count)
        self.faiss = faiss
        self.reset()

    def search_exact(self, queries: np.ndarray, ids: np.ndarray, rows: np.ndarray, k: int) -> SearchResult:
        """Exact search, as an inverted file with one cell.

        FAISS's flat index expands ‖a − b‖² into products, which cancel far from the origin. IVF subtracts first.
        """
        index = self.faiss.IndexIVFFlat(self.faiss.IndexFlatL2(rows.shape[1]), rows.shape[1], 1)
        index.quantizer.add(rows[:1])
        index.is_trained = True
        index.add_with_ids(rows, ids)
        return index.search(queries, k)

    def search_flat(self, queries: np.ndarray, rows: np.ndarray, k: int) -> np.ndarray:
        """Return the indices of the `k` nearest `rows`, by matrix products. Tiny distances may be out of order."""
        return np.asarray(self.faiss.knn(queries, rows, k)[1])

    def find_medoids(self, rows: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
        """Return `count` distinct indices of `rows`: the nearest to each centroid of a weighted k-means."""
        kmeans = self.faiss.Kmeans(
            rows.shape[1], count, niter=15, min_points_per_centroid=1, max_points_per_centroid=len(rows)
        )
        kmeans.cp.init_method = self.faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS
        kmeans.train(rows, weights.astype(np.float32))
        is_selected = np.zeros(len(rows), bool)
        for neighbors in self.search_flat(np.asarray(kmeans.centroids), rows, count):
            is_selected[neighbors[is_selected[neighbors].argmin()]] = True
        return np.flatnonzero(is_selected)

    def reset(self) -> None:
        self.index: Any = None
        self.ids: list[np.ndarray] = []

    def train_quantizer(self, sample: np.ndarray, cell_count: int, code_format: str) -> None:
        """Create an empty inverted file. The same sample gives the same cells on every rank."""
        self.reset()
        # Centering avoids cancellation in the cell assignment. Scaling keeps values within the float16 range.
        self.center = sample.mean(0)
        self.scale = np.float32(1 / max(np.abs(sample - self.center).max(), 1e-30))
        width = sample.shape[1]
        self.index = self.faiss.index_factory(width, f"IVF{cell_count},{code_format.format(width=width)}")
        if isinstance(self.index, self.faiss.IndexRefine):
            self.index.k_factor = REFINE_FACTOR
        clustering = self.faiss.extract_index_ivf(self.index).cp
        clustering.niter, clustering.min_points_per_centroid = 4, 1
        self.index.train((sample - self.center) * self.scale)

    def add_rows(self, ids: np.ndarray, rows: np.ndarray) -> None:
        self.ids.append(ids)
        self.index.add((rows - self.center) * self.scale)

    def search_approximate(self, queries: np.ndarray, k: int, probe_count: int) -> SearchResult:
        """Approximate search in the `probe_count` cells nearest to each query."""
        self.faiss.extract_index_ivf(self.index).nprobe = probe_count
        distances, indices = self.index.search((queries - self.center) * self.scale, k)
        return distances, np.concatenate([*self.ids, [-1]])[indices]  # -1 stays -1
