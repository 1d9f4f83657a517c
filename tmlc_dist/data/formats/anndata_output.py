"""Writing a copy of an AnnData or MuData file with further columns in `obs`."""

import logging
import shutil
import tempfile
from typing import cast

import h5py
import numpy as np
import pandas as pd

from tmlc_dist.data.formats.files import File, open_input
from tmlc_dist.data.names import deduplicate_names
from tmlc_dist.errors import OutputError, require_extra
from tmlc_dist.support import storage

log = logging.getLogger(__name__)
COLLISION_PREFIX = "tmlc_"
_COPY_BYTES = 2**24


def write_annotated_copy(file: File, columns: pd.DataFrame, is_aligned: bool, location: str) -> None:
    """Add `columns` to a copy of `file`, whose other content is not decoded.

    If `is_aligned`, they are in the order of `obs`. Otherwise their index holds the names of its rows.
    """
    with require_extra("anndata", location):
        import anndata.io
    with tempfile.TemporaryFile() as copy:
        with open_input(file) as stream:
            shutil.copyfileobj(stream, copy, _COPY_BYTES)
        with h5py.File(copy, "r+") as root:
            obs = root["obs"]
            if not is_aligned:
                columns = _align_to_names(columns, cast(pd.DataFrame, anndata.io.read_elem(obs)).index, file.name)
            names = _choose_column_names(list(columns), set(obs), file.name)
            column_order = [*obs.attrs["column-order"], *names]
            for name, (_, values) in zip(names, columns.items(), strict=True):
                anndata.io.write_elem(obs, name, _to_storable_array(values))
            obs.attrs["column-order"] = column_order
        copy.seek(0)
        with storage.open_atomic_writer(location) as stream:
            shutil.copyfileobj(copy, stream, _COPY_BYTES)


def _align_to_names(columns: pd.DataFrame, obs_names: pd.Index, file_name: str) -> pd.DataFrame:
    columns = columns.set_axis(columns.index.astype(str))
    if unmatched := columns.index.difference(obs_names).tolist():
        raise OutputError(
            f"{len(unmatched):,} predicted id(s), such as {unmatched[0]!r}, are not among the obs_names of "
            f"{file_name}. End --out in .parquet or .csv."
        )
    if not obs_names.isin(columns.index).all():  # use the types that can be missing
        columns = columns.convert_dtypes(convert_floating=False, convert_integer=False)
    return columns.reindex(obs_names)


def _choose_column_names(names: list[str], existing: set[str], file_name: str) -> list[str]:
    """No existing column is replaced. A slash, as in the class CD4/CD8, would separate HDF5 groups."""
    names, prefix = deduplicate_names([name.replace("/", "_") for name in names], file_name, []), ""
    while collisions := [prefix + name for name in names if prefix + name in existing]:
        prefix += COLLISION_PREFIX
        log.warning(f"{file_name} already has {collisions[0]!r} in obs, so the new columns start with {prefix!r}.")
    return [prefix + name for name in names]


def _to_storable_array(values: pd.Series) -> np.ndarray | pd.api.extensions.ExtensionArray:
    if isinstance(values.dtype, pd.BooleanDtype):
        return values.array
    if pd.api.types.is_numeric_dtype(values):
        return values.to_numpy()
    codes, categories = pd.factorize(values, sort=True)
    return pd.Categorical.from_codes(codes, pd.Index(categories, object))
