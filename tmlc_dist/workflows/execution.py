"""The choice between local execution and Ray. Ray is imported only after it has been chosen."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from tmlc_dist.data import Batch, Source
from tmlc_dist.data.embedding.streaming import embed_locally

if TYPE_CHECKING:
    from tmlc_dist.workflows.scoring import Mapper


def uses_ray(local: bool, workers: int | None = None, is_beneficial: bool = False) -> bool:
    """Whether a command runs on Ray: if the user requests it, or if it `is_beneficial` on a single machine.

    `--workers` and RAY_ADDRESS, which `ray job submit` sets, request Ray. `--local` overrides both. Starting Ray takes
    seconds, and one process already uses every core, so on a single machine it is beneficial only with several GPUs or
    many parallel fits.
    """
    return not local and (workers is not None or bool(os.environ.get("RAY_ADDRESS")) or is_beneficial)


@contextmanager
def open_mapper(local: bool) -> Iterator[Mapper]:
    """Yield a `Mapper` that is valid until the context exits."""
    if uses_ray(local):
        from tmlc_dist.distributed import cluster, reading

        with cluster.open_session():
            yield partial(_embed_and_map, reading.map_on_cluster, local)
    else:
        from tmlc_dist.workflows.scoring import map_locally

        yield partial(_embed_and_map, map_locally, local)


def _embed_and_map(
    mapper: Mapper, local: bool, source: Source, function: Callable[[Batch], pa.Table]
) -> Iterator[pa.Table]:
    compute_embeddings(source, local)
    return mapper(source, function)


def compute_embeddings(source: Source, local: bool, output_directory: str | None = None) -> None:
    """Embed the text and the images of `source` into the cache. Several nodes share one beside `output_directory`."""
    if not uses_ray(local):
        source.precompute_embeddings(embed_locally)
    elif any(encoder.pretrained_model for view in source.schema for encoder in view.encoders):
        from tmlc_dist.distributed import cluster, embedding

        with cluster.open_session():
            if root := embedding.choose_cache_root(output_directory):
                source.precompute_embeddings(partial(embedding.embed_on_cluster, root))
