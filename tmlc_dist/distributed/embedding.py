"""Embedding a column in Ray Data actors. They write to the cache, and send the driver only a key for each row."""

import logging
import math
import os
import pickle

import pyarrow as pa
import ray

from tmlc_dist.data import Batch, Source
from tmlc_dist.data.embedding.cache import CACHE_VARIABLE, CachedRows, get_cache_root
from tmlc_dist.data.embedding.streaming import SHARD_BATCHES, ColumnEmbedder, collect_rows, get_encoder
from tmlc_dist.distributed import cluster, nodes, reading
from tmlc_dist.errors import OutputError, TMLCError
from tmlc_dist.support import storage

log = logging.getLogger(__name__)
SHARED_CACHE_NAME = "tmlc-embeddings"
MAX_ACTOR_CPUS = 4  # more threads gain little, and fewer would multiply the copies of the model


def choose_cache_root(output_directory: str | None) -> str | None:
    """Return a cache that every node can use, or None if there is none, so that each task embeds its own rows."""
    is_single_node = len({node["NodeID"] for node in ray.nodes() if node["Alive"]}) == 1 and not nodes.can_autoscale()
    if is_single_node or os.environ.get(CACHE_VARIABLE):
        return get_cache_root()
    return output_directory and f"{storage.get_parent(output_directory)}/{SHARED_CACHE_NAME}"


class _EmbeddingActor:
    def __init__(self, source_ref: ray.ObjectRef, root: str, resources: dict[str, int]) -> None:
        cluster.set_thread_count(resources["num_cpus"])
        self._source, self._root = ray.get(source_ref), root
        self._device = "cuda" if resources["num_gpus"] else "cpu"  # Ray does not hide a GPU that is not reserved
        self._embedder: ColumnEmbedder | None = None

    def __call__(self, table: pa.Table) -> pa.Table:
        if reading.ERROR_COLUMN in table.column_names:
            return table
        values = map(pickle.loads, table["value"].to_pylist())
        try:
            self._embedder = self._embedder or ColumnEmbedder(get_encoder(self._source), self._root, self._device)
            rows = table["row"].to_pylist()
            keys = list(self._embedder.iter_keys(values, 0, lambda index: self._source.describe_row(rows[index])))
        except TMLCError as error:
            return pa.table({reading.ERROR_COLUMN: [pickle.dumps(error)]})
        return pa.table({"row": table["row"], "key": pa.array(keys, pa.binary())})


def _pack_values(batch: Batch) -> pa.Table:
    values = pa.array(map(pickle.dumps, batch.views[0][:, 0]), pa.large_binary())
    return pa.table({"row": pa.array(range(batch.start, batch.stop), pa.int64()), "value": values})


def embed_on_cluster(root: str, source: Source) -> CachedRows:
    """With `root` bound, an `Embedder` that has one actor per GPU, or else per few CPUs. Each loads the model once."""
    reading.wait_for_cpus()
    try:
        nodes.require_shared_directory(root)
    except OutputError as error:
        raise OutputError(f"{error} For the cache of embeddings, set {CACHE_VARIABLE} to such a location.") from None
    log.info(f"Embeddings are cached in {root}.")
    task_rows = SHARD_BATCHES * get_encoder(source).batch_size
    node_cpus, gpu_count = nodes.get_max_resources(), int(sum(nodes.get_max_resources("GPU")))
    cpu_count = int(max(1, min(MAX_ACTOR_CPUS, min(node_cpus) // max(nodes.get_max_resources("GPU"), default=1))))
    max_actors = min(
        gpu_count or int(sum(cpus // cpu_count for cpus in node_cpus)), math.ceil(source.n_rows / task_rows)
    )
    resources = {"num_cpus": cpu_count, "num_gpus": min(gpu_count, 1)}
    # The read task reserves no CPU, since the actors may hold them all.
    dataset = reading.read_dataset(
        source, 0, source.n_rows, _pack_values, num_cpus=0, compute=ray.data.TaskPoolStrategy(size=1)
    ).map_batches(
        _EmbeddingActor,
        fn_constructor_args=(ray.put(source), root, resources),
        batch_size=task_rows,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=max(1, max_actors)),
        **resources,
    )
    keys = (key for table in reading.iter_tables(dataset) for key in table["key"].to_pylist())
    return collect_rows(source, root, keys, source.n_rows, source.describe_row)
