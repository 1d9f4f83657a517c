"""Nearest rows in joint evidence (Eq. 9), through FAISS. Each rank indexes its local rows; results are merged."""

import math

import numpy as np
import torch

from tmlc_dist.support.faiss_index import REFINE_FACTOR, SearchResult, create_faiss_index
from tmlc_dist.support.memory import iter_row_chunks
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.row_store import RowStore

MAX_EXACT_PAIRS = 10**8  # queries times rows, up to which the search is exact
TARGET_RECALL = 0.97  # on a sample, which leaves a margin over the documented 0.95
RECALL_SAMPLE_SIZE = 400
# Vector encodings, in order of preference. For wide vectors, 4-bit codes with reranking scan several times faster, but
# are too coarse for tight clusters. The fallbacks are half precision, and then exact search.
INDEX_ENCODINGS, MIN_QUANTIZED_WIDTH = ("PQ{width}x4fs,Refine(SQfp16)", "SQfp16"), 32


def find_nearest_neighbors(
    vectors: RowStore,
    block: int,
    pool: np.ndarray,
    queries: np.ndarray,
    k: int,
    group: ProcessGroup,
    rng: np.random.Generator,
) -> tuple[np.ndarray, float]:
    """Return each query's `k` nearest other ids in `pool`, closest first, and the measured recall.

    `pool` is all the ids of `block`, on any rank. If it is too small, results are padded with the query's id.
    """
    index = create_faiss_index(torch.get_num_threads())

    def search_exact(ids: np.ndarray) -> SearchResult:
        query_vectors = vectors.gather_rows(ids, group)
        return _merge_results(
            [index.search_exact(query_vectors, *chunk, k + 1) for chunk in vectors.scan_block(block)], ids, k, group
        )

    def search_approximate(ids: np.ndarray) -> SearchResult:
        return _merge_results(
            [index.search_approximate(vectors.gather_rows(ids, group), k + 1, probe_count)], ids, k, group
        )

    def measure_recall() -> float:
        """A row as close as a true neighbour is a hit, since duplicates tie."""
        neighbors = search_approximate(sample)[1]
        differences = (
            vectors.gather_rows(neighbors.ravel(), group).reshape(*neighbors.shape, -1)
            - vectors.gather_rows(sample, group)[:, None]
        )
        return float(np.mean((np.square(differences).sum(2) <= radius * (1 + 1e-5)) & (neighbors != sample[:, None])))

    search, measured_recall = search_exact, 1.0
    if len(pool) * len(queries) > MAX_EXACT_PAIRS and len(queries) > 2 * RECALL_SAMPLE_SIZE:
        sample = rng.choice(queries, RECALL_SAMPLE_SIZE, replace=False)
        radius, cell_count = search_exact(sample)[0][:, -1:], int(2 * math.sqrt(len(queries)))
        training_vectors = vectors.gather_rows(rng.choice(pool, min(len(pool), 20 * cell_count), replace=False), group)
        for encoding in INDEX_ENCODINGS if vectors.width >= MIN_QUANTIZED_WIDTH else INDEX_ENCODINGS[1:]:
            index.train_quantizer(training_vectors, cell_count, encoding)
            for ids, rows in vectors.scan_block(block):
                index.add_rows(ids, rows)
            probe_count = cell_count
            if measure_recall() >= TARGET_RECALL:  # otherwise the encoding is too coarse
                search, probe_count = search_approximate, 2
                while (measured_recall := measure_recall()) < TARGET_RECALL:
                    probe_count = min(math.ceil(1.25 * probe_count), cell_count)
                break
    parts = iter_row_chunks(len(queries), vectors.width + 4 * REFINE_FACTOR * (k + 1))
    neighbors = np.concatenate([search(queries[part])[1] for part in parts])
    index.reset()
    return neighbors, measured_recall


def _merge_results(results: list[SearchResult], ids: np.ndarray, k: int, group: ProcessGroup) -> SearchResult:
    all_results = [result for rank_results in group.gather_objects(results) for result in rank_results]
    distance, neighbors = (np.hstack(parts) for parts in zip(*all_results, strict=True))
    # Among duplicates the query may have any rank or be omitted, and FAISS pads a short result with -1.
    is_invalid = (neighbors < 0) | (neighbors == ids[:, None])
    distance, neighbors = np.where(is_invalid, np.inf, distance), np.where(is_invalid, ids[:, None], neighbors)
    order = np.lexsort((neighbors, distance))[:, :k]
    return np.take_along_axis(distance, order, 1), np.take_along_axis(neighbors, order, 1)
