"""Streaming a column through a pretrained model into the cache. Memory holds one batch, and a key for each row."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tmlc_dist.data.embedding.cache import KEY_DTYPE, CachedRows, get_cache_root
from tmlc_dist.data.encoders.pretrained import PretrainedEncoder
from tmlc_dist.data.source import Source
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.errors import DataError, StorageError
from tmlc_dist.support.progress import ProgressMeter

log = logging.getLogger(__name__)
SHARD_BATCHES = 16  # batches per shard. A killed process loses at most this many
MIN_MISSING_FILE_COUNT = 20  # from this many paths on, a column in which no file exists is an error
_MAX_THREADS = 8
_EMPTY_KEY, _MISSING_FILE_KEY = b"", b"missing"


class ColumnEmbedder:
    """Adds the values that are not yet in the cache under `root`. The model is loaded only if there is one."""

    def __init__(self, encoder: PretrainedEncoder, root: str, device: str | None = None) -> None:
        self._encoder, self._device, self._cache = encoder, device, encoder.open_cache(root)
        self._cache.find_keys(np.empty(0, KEY_DTYPE))  # loads the index before several threads use it
        self._new_keys: set[bytes] = set()

    def iter_keys(self, values: Iterable[Any], first_row: int, describe_row: RowDescriber) -> Iterator[bytes]:
        """Yield the key of each value. All are in the cache once the iterator is exhausted."""
        import torch

        encoder = self._encoder
        keys: list[bytes] = []
        inputs: list[Any] = []
        vectors: list[np.ndarray] = []

        def load_input(item: tuple[int, Any]) -> tuple[bytes, Any]:
            with encoder.name_cell_in_errors(item[1], item[0], describe_row):
                return self._load_input(item[1])

        def embed_batch() -> None:
            vectors.append(encoder.load_backbone(self._device).embed_inputs(inputs))
            inputs.clear()

        def write_shard() -> None:
            self._cache.write_shard(keys[: sum(map(len, vectors))], np.concatenate(vectors))
            keys.clear()
            vectors.clear()

        items = enumerate(values, first_row)
        with ThreadPoolExecutor(min(_MAX_THREADS, torch.get_num_threads())) as executor:
            try:
                for key, model_input in (
                    executor.map(load_input, items, buffersize=2 * encoder.batch_size)
                    if encoder.reads_in_threads
                    else map(load_input, items)
                ):
                    if model_input is not None and key not in self._new_keys:
                        self._new_keys.add(key)
                        keys.append(key)
                        inputs.append(model_input)
                        if len(inputs) == encoder.batch_size:
                            embed_batch()
                        if len(vectors) == SHARD_BATCHES:
                            write_shard()
                    yield key
                if inputs:
                    embed_batch()
            finally:  # the finished batches survive a damaged image and Ctrl-C
                if vectors:
                    write_shard()

    def _load_input(self, value: Any) -> tuple[bytes, Any]:
        """Return the key of `value`, and the model's input unless the embedding exists."""
        if not value:
            return _EMPTY_KEY, None
        if (content := self._encoder.read_content(value)) is None:
            return _MISSING_FILE_KEY, None
        key = hashlib.sha256(content).digest()[: KEY_DTYPE.itemsize]
        if key in self._new_keys or self._cache.find_keys(np.array([key], KEY_DTYPE))[0] >= 0:
            return key, None
        return key, self._encoder.load_backbone(self._device).prepare_input(content)


def embed_locally(source: Source, start: int = 0, stop: int | None = None) -> CachedRows:
    """An `Embedder` that runs in this process, and can be limited to the rows from `start` to `stop`."""
    root, stop = get_cache_root(), source.n_rows if stop is None else stop
    values = (value for batch in source.iter_batches(start, stop) for value in batch.views[0][:, 0])
    keys = ColumnEmbedder(get_encoder(source), root).iter_keys(values, start, source.describe_row)
    return collect_rows(source, root, keys, stop - start, lambda row: source.describe_row(start + row))


def get_encoder(source: Source) -> PretrainedEncoder:
    """Return the encoder of a source whose only view holds the parsed values of one column."""
    (encoder,) = source.schema[0].encoders
    assert isinstance(encoder, PretrainedEncoder)
    return encoder


def collect_rows(
    source: Source, root: str, key_stream: Iterable[bytes], row_count: int, describe_row: Callable[[int], str]
) -> CachedRows:
    """Consume `key_stream` under a progress bar, and return the location of each key in the cache."""
    encoder = get_encoder(source)
    progress = ProgressMeter(f"Embedding {encoder.column!r} with {encoder.model}", row_count, "row")
    keys = np.fromiter(progress.track_items(key_stream), KEY_DTYPE)
    is_missing = keys == _MISSING_FILE_KEY
    is_present = ~is_missing & (keys != _EMPTY_KEY)
    if count := int(is_missing.sum()):
        message = (
            f"Column {encoder.column!r}: {count:,} file(s) do not exist, the first at "
            f"{describe_row(int(is_missing.argmax()))}."
        )
        if count >= MIN_MISSING_FILE_COUNT and not is_present.any() and row_count == source.n_rows:
            raise DataError(f"{message} Make the paths absolute, or relative to the table's directory.")
        log.warning(f"{message} The view is absent from those rows.")
    rows = encoder.open_cache(root).locate_rows(keys, encoder.width)
    if (rows.addresses[is_present, 0] < 0).any():
        raise StorageError(f"Embeddings were removed from the cache {root} while they were computed. Run again.")
    return rows
