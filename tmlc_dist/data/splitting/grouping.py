"""Groups of dependent rows: stated groups, exact copies and near-duplicates. A split keeps each group on one side."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tmlc_dist.data.matrices import Matrix
from tmlc_dist.data.source import Source
from tmlc_dist.data.splitting.fingerprints import ABSENT_HASH, combine_view_hashes, has_chance_duplicates, hash_views
from tmlc_dist.data.splitting.near_duplicates import RowSketcher, cluster_near_duplicates

log = logging.getLogger(__name__)


class RowSignatures(NamedTuple):
    """The per-row values that grouping needs, from one pass over the data."""

    hashes: np.ndarray  # (rows, views)
    sketches: np.ndarray | None = None  # from `RowSketcher.transform`; None if no features can identify a row
    sketch_hashes: np.ndarray | None = None


def compute_batch_signatures(sketcher: RowSketcher | None, views: Sequence[Matrix]) -> list[np.ndarray]:
    """Return the fields of `RowSignatures` for one batch."""
    return [hash_views(views), *(sketcher.transform(views) if sketcher else ())]


def compute_signatures(source: Source) -> RowSignatures:
    sketcher = RowSketcher.fit(source)
    batches = (compute_batch_signatures(sketcher, batch.views) for batch in source.iter_batches())
    return RowSignatures(*map(np.concatenate, zip(*batches, strict=True)))


def find_groups(source: Source, signatures: RowSignatures) -> np.ndarray:
    """Return each row's group, as the index of the group's first row."""
    hashes = combine_view_hashes(signatures.hashes)
    by_chance = has_chance_duplicates(source, hashes)
    if signatures.sketches is None:  # equal continuous features identify one sample, even at different times
        hashes = add_event_times(hashes, read_event_times(source))
    links = _find_cluster_links(signatures, _find_first_occurrences(source.get_labels()))
    if row_count := len(np.unique(links)):
        log.info(f"{row_count:,} rows form tight clusters of near-duplicates. Each stays on one side of every split.")
    return merge_groups(source.get_groups(), hashes, by_chance, links)


def find_copy_groups(source: Source, hashes: np.ndarray, by_chance: bool) -> np.ndarray:
    """`find_groups` without near-duplicates, for the confidence intervals of test rows. `hashes` is (rows, views)."""
    event_hashes = add_event_times(combine_view_hashes(hashes), read_event_times(source))
    return merge_groups(source.get_groups(), event_hashes, by_chance)


def find_near_copies(training: RowSignatures, test: RowSignatures, codes: np.ndarray) -> np.ndarray:
    """Return a mask of the `test` rows that share a cluster with a `training` row. `codes` covers both, in order."""
    pairs = zip(training, test, strict=True)
    both = RowSignatures(*(np.concatenate([a, b]) for a, b in pairs if a is not None and b is not None))
    groups = merge_groups(None, combine_view_hashes(both.hashes), True, _find_cluster_links(both, codes))
    return groups[len(training.hashes) :] < len(training.hashes)


def detach_rows(groups: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `groups`, with each one divided into its rows inside and outside `mask`."""
    return _find_first_occurrences(2 * groups + mask)


def _find_cluster_links(signatures: RowSignatures, codes: np.ndarray) -> np.ndarray:
    """Return (2, links) row indices that connect each cluster. `codes` are non-negative class codes."""
    if signatures.sketches is None or signatures.sketch_hashes is None:
        return np.empty((2, 0), int)
    return cluster_near_duplicates(signatures.sketches, signatures.sketch_hashes, codes)


def read_event_times(source: Source) -> np.ndarray | None:
    """Return each row's uint64 hash of its dates and times, or None if `source` has no such column."""
    if (times := source.get_key("time")) is None:
        return None
    return np.array([time or 0 for time in times] if times.dtype == object else times, np.int64).view(np.uint64)


def add_event_times(hashes: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    """Return row hashes that also differ where `times` differ."""
    return hashes if times is None else np.where(hashes == ABSENT_HASH, hashes, hashes + times)


def merge_groups(
    stated: np.ndarray | None, hashes: np.ndarray, by_chance: bool = False, links: np.ndarray | None = None
) -> np.ndarray:
    """Return each row's connected component under `stated` groups, equal `hashes` and `links`, as its first row index.

    Equal hashes are ignored for rows without any view, and for all rows if they are equal `by_chance`.
    """
    rows = np.arange(len(hashes))
    groups = rows if by_chance else np.where(hashes == ABSENT_HASH, rows, _find_first_occurrences(hashes))
    edges = [] if stated is None else [np.stack([rows, _find_first_occurrences(stated)])]
    edges += [links] if links is not None and links.size else []
    if not edges:
        return groups
    from scipy.sparse import coo_array, csgraph  # slow to import

    starts, ends = np.hstack([np.stack([rows, groups]), *edges])
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), (len(rows),) * 2)
    return _find_first_occurrences(csgraph.connected_components(graph, directed=False)[1])


def _find_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each element, the lowest index that has the same value."""
    _, first, inverse = np.unique(values.astype(str) if values.dtype == object else values, True, True)
    return first[inverse]
