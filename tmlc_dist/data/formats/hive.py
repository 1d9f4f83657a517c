"""Hive partitioning: a directory such as label=cat/ stands for a constant column of the parquet files below it."""

from collections.abc import Collection, Sequence
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from tmlc_dist.data.formats.files import File
from tmlc_dist.data.values import parse_key_column
from tmlc_dist.support import storage

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


def parse_partitions(files: Sequence[File], known_columns: Collection[str], infer: bool) -> dict[str, np.ndarray]:
    """Return the partition columns of `files`, each with one value per file.

    A directory below the path that the user gave is always a partition. A directory within that path is one if its key
    is in `known_columns`, or if `infer` is set and its value differs between the files.
    """
    if files[0].format != "parquet":
        return {}
    partitions = [_parse_path(storage.split_options(file.location)[0]) for file in files]
    nested_keys = _parse_path(files[0].relative_path)
    columns = {key: [partition.get(key) for partition in partitions] for key in partitions[0]}
    return {
        key: parse_key_column(pa.array(values, pa.string()))
        for key, values in columns.items()
        if key in nested_keys
        or key in known_columns
        or (infer and len(set(values)) > 1 and all(key in partition for partition in partitions))
    }


def _parse_path(path: str) -> dict[str, str | None]:
    pairs = [directory.split("=", 1) for directory in path.split("/")[:-1] if "=" in directory]
    return {unquote(key): None if value == _NULL_VALUE else unquote(value) for key, value in pairs}
