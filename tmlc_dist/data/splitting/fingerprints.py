"""Content hashes of rows, used for exact copies, the training row index, and resumption.

A view's hash is the sum, modulo 2⁶⁴, of each cell's bits times a random key of its column. Zeros contribute nothing, so
a sparse view has the hash of its dense form, in time linear in its non-zeros. It is not cryptographic.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tmlc_dist.data.source import Source

CHUNK_CELLS = 2**16  # temporaries fit in the CPU cache
MIN_MEAN_MULTIPLICITY, MIN_EXPECTED_COLLISIONS, MAX_DISCRETE_FEATURES, MAX_SAMPLED_PATTERNS = 4, 1e-3, 1000, 2000
ABSENT_HASH = np.uint64(0)  # the hash of an absent view, and so of a row that has no view


def hash_views(views: Sequence[Any]) -> np.ndarray:
    """Return (rows, views) uint64 hashes of a batch's dense or sparse views."""
    hashers = (_hash_dense_view if isinstance(view, np.ndarray) else _hash_sparse_view for view in views)
    return np.column_stack(
        [hasher(view, view_index) for view_index, (hasher, view) in enumerate(zip(hashers, views, strict=True))]
    )


def hash_source(source: Source) -> np.ndarray:
    """Return `hash_views` of all rows."""
    return np.concatenate([hash_views(batch.views) for batch in source.iter_batches()])


def combine_view_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return one hash per row from (rows, views) `hashes`."""
    return hashes.sum(1, dtype=np.uint64)


def has_chance_duplicates(source: Source, hashes: np.ndarray) -> bool:
    """Whether equal rows are distinct samples that collide by chance, as in a table of three binary features.

    True if the mean multiplicity of a row is at least `MIN_MEAN_MULTIPLICITY` and independent features would produce
    collisions. Holding out whole patterns of such a table would not represent its use at prediction time.
    """
    ascending = np.sort(hashes)
    if (
        len(hashes) < MIN_MEAN_MULTIPLICITY * (np.count_nonzero(np.diff(ascending)) + 1)
        or source.width > MAX_DISCRETE_FEATURES
    ):
        return False
    views = next(source.iter_batches()).views
    distinct_rows = np.unique(hashes[: views[0].shape[0]], return_index=True)[1][:MAX_SAMPLED_PATTERNS]
    if (pattern_count := len(distinct_rows)) < 2:
        return True
    table = np.hstack(
        [view[distinct_rows] if isinstance(view, np.ndarray) else view[distinct_rows].toarray() for view in views]
    )
    value_counts = [np.unique(column, return_counts=True)[1] for column in table.T]
    # The probability that two rows match in each feature. Their product assumes independent features.
    match_probabilities = [
        (counts * (counts - 1)).sum() / (pattern_count * (pattern_count - 1)) for counts in value_counts
    ]
    return source.width == 1 or bool(len(hashes) * np.prod(match_probabilities) > MIN_EXPECTED_COLLISIONS)


def compute_fingerprint(source: Source, hashes: np.ndarray | None = None) -> str:
    """Return a digest of the schema, and of each row's features, label, group and predefined split."""
    digest = hashlib.sha256(repr([(view.name, view.width, view.features) for view in source.schema]).encode())
    digest.update(combine_view_hashes(hash_source(source) if hashes is None else hashes).tobytes())
    for column in (source.get_labels(), source.get_groups(), source.get_test_mask()):
        digest.update(repr(None if column is None else column.tolist()).encode())
    return digest.hexdigest()


def generate_column_keys(columns: np.ndarray, view_index: int) -> np.ndarray:
    """Return odd keys from the SplitMix64 mixer, which needs no lookup table and no library's random stream."""
    state = (columns.astype(np.uint64) + np.uint64((view_index << 40) + 1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (state ^ (state >> np.uint64(31))) | np.uint64(1)


def _to_canonical_bits(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `cells` as integers that are equal where the values are, and a mask of the missing cells."""
    cells = cells + np.float32(0)  # −0 becomes 0
    missing = np.isnan(cells)
    cells[missing] = np.nan  # one canonical NaN bit pattern
    bits = cells.view(np.uint32)
    bits ^= bits >> 16  # round numbers have trailing zero bits, which would zero the low bits of the product
    return bits, missing


def _hash_dense_view(view: np.ndarray, view_index: int) -> np.ndarray:
    row_count, width = view.shape
    keys, chunk_rows = generate_column_keys(np.arange(width + 1), view_index), max(1, CHUNK_CELLS // width)
    hashes = np.empty(row_count, np.uint64)
    for start in range(0, row_count, chunk_rows):
        bits, missing = _to_canonical_bits(view[start : start + chunk_rows])
        chunk_hashes = np.einsum("ij,j->i", bits, keys[:-1]) + keys[-1]  # the last key marks a present view
        if missing[:, 0].any():
            chunk_hashes[missing.all(1)] = ABSENT_HASH
        hashes[start : start + chunk_rows] = chunk_hashes
    return hashes


def _hash_sparse_view(view: Any, view_index: int) -> np.ndarray:
    def sum_by_row(values: np.ndarray) -> np.ndarray:
        return np.diff(np.r_[np.uint64(0), values.cumsum(dtype=np.uint64)][view.indptr])

    bits, missing = _to_canonical_bits(view.data)
    hashes = sum_by_row(bits * generate_column_keys(view.indices, view_index)) + generate_column_keys(
        np.array([view.shape[1]]), view_index
    )
    stored_counts = np.diff(view.indptr)
    hashes[(stored_counts > 0) & (sum_by_row(missing) == stored_counts)] = ABSENT_HASH
    return hashes
