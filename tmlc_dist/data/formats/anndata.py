"""Reader for AnnData and MuData, as HDF5 or Zarr. A modality becomes a table of its matrices and `obs` columns."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np
from pyarrow import fs

from tmlc_dist.data.formats.files import File, open_input, translate_read_errors
from tmlc_dist.data.formats.table import MemoryTable, convert_data_frame
from tmlc_dist.data.matrices import is_sparse
from tmlc_dist.data.names import deduplicate_names
from tmlc_dist.data.validation import check_memory_available
from tmlc_dist.errors import DataError, require_extra

SHARED_OBS_SHEET = "obs"  # sheet name of the annotations that all modalities of a MuData file share
_ID_COLUMN = "obs_names"


@contextmanager
def _open_root(file: File) -> Iterator[Any]:
    if not file.base_name.lower().endswith(".zarr"):
        with open_input(file) as stream, h5py.File(stream, "r") as root:
            yield root
        return
    with require_extra("anndata", file.name):
        import zarr
    filesystem, path = file.resolve_path()
    with translate_read_errors(file), TemporaryDirectory() as directory:
        if not isinstance(filesystem, fs.LocalFileSystem):  # Zarr cannot read through an Arrow filesystem
            fs.copy_files(path, directory, source_filesystem=filesystem)
            path = directory
        yield zarr.open_group(path, mode="r")


def list_modalities(file: File) -> list[str]:
    with _open_root(file) as root:
        return [*root["mod"].attrs.get("mod-order", list(root["mod"])), SHARED_OBS_SHEET] if "mod" in root else []


def read_anndata(file: File, requested: Collection[str]) -> MemoryTable:
    """Read `obs`, `X`, and each layer, `obsm` entry or `raw` whose key or path (obsm/X_pca) is in `requested`."""
    with require_extra("anndata", file.name):
        import anndata.io
    read_elem: Callable[[Any], Any] = anndata.io.read_elem
    notes: list[str] = []
    with _open_root(file) as root:
        node = root[f"mod/{file.sheet}"] if file.sheet not in (None, SHARED_OBS_SHEET) else root
        paths = {
            key: f"{container}/{key}"
            for container in ("layers", "obsm")
            for key in node.get(container, ())
            if "mod" not in node
        }
        if "raw" in node and hasattr(node["raw"], "keys") and "X" in node["raw"]:
            paths.setdefault("raw", "raw/X")
        excluded = tuple(key for key, path in paths.items() if key not in requested and path not in requested)
        obs = read_elem(node["obs"])
        columns = convert_data_frame(file.name, obs.rename_axis(_ID_COLUMN).reset_index(allow_duplicates=True)).columns
        x_column = f"{file.stem}_X" if file.stem in columns else file.stem  # avoids a collision with a column of `obs`
        paths = ({x_column: "X"} if "X" in node else {}) | {
            key: path for key, path in paths.items() if key not in excluded
        }
        features = {}
        for key, path in paths.items():
            if not path.startswith("obsm"):
                var = read_elem(node["raw/var" if path == "raw/X" else "var"])
                features[key] = tuple(deduplicate_names(list(map(str, var.index)), file.name, notes))
            dataset = node[path].get("data") if hasattr(node[path], "keys") else node[path]
            check_memory_available(getattr(dataset, "nbytes", 0), f"{file.name}: {path}")
            matrix = read_elem(node[path])
            if len(matrix.shape) != 2:
                raise DataError(f"{file.name}: {path} has the shape {matrix.shape}. Flatten it to (samples, features).")
            if hasattr(matrix, "columns"):
                features[key] = tuple(deduplicate_names(list(map(str, matrix.columns)), f"{file.name}: {path}", notes))
            columns[key] = matrix.tocsr() if is_sparse(matrix) else np.asarray(matrix)
    table = MemoryTable(file.name, columns, features)
    table.origins = paths
    table.roles, table.notes, table.excluded = {"id": _ID_COLUMN}, tuple(notes), excluded
    return table
