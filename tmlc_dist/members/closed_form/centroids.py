"""Landmarks that reveal no training group: each is a mean over at least `MIN_CLUSTER_GROUPS` groups."""

import numpy as np
from scipy import sparse

from tmlc_dist.data.splitting.splits import group_rows_by_class

MIN_CLUSTER_GROUPS = 3
NEIGHBOR_WEIGHT = 0.25  # weight of the nearest other rows in a landmark of a single-group class


def assign_clusters(squared_distances: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each row's cluster. A cluster lies in one class, and has `MIN_CLUSTER_GROUPS` of its groups, or all.

    A class's groups are first partitioned into blocks, and every cluster of a block has rows of all its groups. If
    clusters overlapped in only some groups, their means would form a linear system in the groups' means.
    """
    cluster_ids, cluster_count = np.empty(len(labels), int), 0
    for rows in filter(len, group_rows_by_class(labels)):
        distances = squared_distances[np.ix_(rows, rows)]
        _, row_groups, group_sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
        if len(group_sizes) in (1, len(rows)):
            cluster_ids[rows] = cluster_count + _microaggregate(distances)
            cluster_count = cluster_ids[rows].max() + 1
            continue
        averaging = sparse.csr_array((1 / group_sizes[row_groups], (row_groups, np.arange(len(rows)))))
        for block in group_rows_by_class(_microaggregate(averaging @ distances @ averaging.T)[row_groups]):
            cluster_ids[rows[block]] = cluster_count + _match_rows(distances[np.ix_(block, block)], row_groups[block])
            cluster_count = cluster_ids[rows[block]].max() + 1
    return cluster_ids


def _microaggregate(distances: np.ndarray) -> np.ndarray:
    """Partition n items into clusters of at least `MIN_CLUSTER_GROUPS`. Overwrites the diagonal of `distances`, (n, n).

    The most isolated items select their nearest unassigned neighbours first.
    """
    if (unassigned_count := len(distances)) < 2 * MIN_CLUSTER_GROUPS:
        return np.zeros(len(distances), int)
    np.fill_diagonal(distances, -1)
    cluster_ids, penalty, cluster_count = np.full(len(distances), -1), np.zeros(len(distances), np.float32), 0
    for item in np.argsort(-np.partition(distances, 1)[:, 1], kind="stable").tolist():
        if cluster_ids[item] < 0 and unassigned_count >= MIN_CLUSTER_GROUPS:
            nearest = np.argpartition(distances[item] + penalty, MIN_CLUSTER_GROUPS - 1)[:MIN_CLUSTER_GROUPS]
            cluster_ids[nearest], penalty[nearest] = cluster_count, np.inf
            cluster_count, unassigned_count = cluster_count + 1, unassigned_count - MIN_CLUSTER_GROUPS
    is_unassigned = cluster_ids < 0
    cluster_ids[is_unassigned] = cluster_ids[np.where(is_unassigned, np.inf, distances[is_unassigned]).argmin(1)]
    return cluster_ids


def _match_rows(distances: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a cluster for each row: one per row of the smallest group, each with a row of every other group."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and prediction does not need it

    anchors, *other_groups = sorted((np.flatnonzero(groups == group) for group in np.unique(groups)), key=len)
    cluster_ids = distances[anchors].argmin(0)
    cluster_ids[anchors] = np.arange(len(anchors))
    for rows in other_groups:
        cluster_ids[rows[linear_sum_assignment(distances[np.ix_(anchors, rows)])[1]]] = np.arange(len(anchors))
    return cluster_ids


def build_membership(cluster_ids: np.ndarray, groups: np.ndarray) -> sparse.csr_array:
    """Return the rows' weights in the clusters, (L, n). Within a cluster, each group's weights sum to 1."""
    _, pairs, pair_sizes = np.unique(cluster_ids * (groups.max() + 1) + groups, return_inverse=True, return_counts=True)
    return sparse.csr_array((1 / pair_sizes[pairs], (cluster_ids, np.arange(len(groups)))), dtype=np.float32)


def compute_centroids(
    points: np.ndarray, squared_distances: np.ndarray, membership: sparse.csr_array, groups: np.ndarray
) -> np.ndarray:
    """Return the weighted mean of each cluster. That of a single group is moved towards the nearest other rows."""
    group_counts = membership.sum(1).round()
    means, single = membership @ points / group_counts[:, None], membership[group_counts == 1]
    if single.shape[0] and len(points) > 1:
        is_same_group = groups[single.indices[single.indptr[:-1]], None] == groups
        distances = np.where(is_same_group, np.inf, single @ squared_distances)
        neighbors = np.argsort(distances, axis=1, kind="stable")[:, : min(MIN_CLUSTER_GROUPS, len(points) - 1)]
        means[group_counts == 1] += NEIGHBOR_WEIGHT * (points[neighbors].mean(1) - means[group_counts == 1])
    return np.asarray(means)


def select_first_groups(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the index of the first row of each of the first `MIN_CLUSTER_GROUPS` groups of every class."""
    first_rows = np.sort(np.unique(groups.astype(np.int64) * (int(labels.max()) + 1) + labels, return_index=True)[1])
    first_rows = first_rows[np.argsort(labels[first_rows], kind="stable")]
    ranks = np.arange(len(first_rows)) - np.searchsorted(labels[first_rows], labels[first_rows])
    return first_rows[ranks < MIN_CLUSTER_GROUPS]
