"""Reader for a 10x Genomics count matrix: matrix.mtx, with its barcodes and features in files beside it."""

import io
import posixpath
from dataclasses import replace

import numpy as np

from tmlc_dist.data.formats.files import File, list_tenx_companions, open_input
from tmlc_dist.data.formats.table import MemoryTable
from tmlc_dist.data.matrices import create_csr
from tmlc_dist.data.names import deduplicate_names, format_list
from tmlc_dist.data.validation import check_memory_available
from tmlc_dist.errors import DataError
from tmlc_dist.support import storage

_ID_COLUMN = "barcode"
_ENTRY_BYTES = 32  # per non-zero, during the conversion to CSR


def read_tenx_matrix(file: File) -> MemoryTable:
    """Return one sparse view per feature type, such as gene expression and antibody capture, named by gene symbols."""
    from scipy.io import mminfo, mmread

    barcodes, features = _read_companion(file, ("barcodes",)), _read_companion(file, ("features", "genes"))
    with open_input(file) as stream:
        content = stream.read()
        *shape, entry_count = mminfo(io.BytesIO(content))[:3]
        if shape != [len(features), len(barcodes)]:
            raise DataError(
                f"{file.name} has {shape[0]:,} features and {shape[1]:,} cells, but the files beside it list "
                f"{len(features):,} features and {len(barcodes):,} barcodes. Give the three files of one run."
            )
        check_memory_available(_ENTRY_BYTES * entry_count, file.name)
        counts = create_csr(mmread(io.BytesIO(content), spmatrix=False).T)
    types = np.array([row[2] if len(row) > 2 else "" for row in features])
    symbols, notes = np.array([row[min(1, len(row) - 1)] for row in features]), list[str]()
    columns, names = {_ID_COLUMN: np.array([row[0] for row in barcodes], object)}, dict[str, tuple[str, ...]]()
    for feature_type in dict.fromkeys(types.tolist()):
        view = feature_type.lower().replace(" ", "_") if names else file.stem
        columns[view] = counts[:, np.flatnonzero(types == feature_type)]
        names[view] = tuple(deduplicate_names(symbols[types == feature_type].tolist(), file.name, notes))
    table = MemoryTable(file.name, columns, names)
    table.roles, table.notes, table.origins = {"id": _ID_COLUMN}, tuple(notes), {file.stem: "X"}
    return table


def _read_companion(file: File, stems: tuple[str, ...]) -> list[list[str]]:
    """Return the rows of the first TSV file beside `file` that has one of `stems`."""
    location, options = storage.split_options(file.location)
    candidates = list_tenx_companions(location, stems)
    for candidate in candidates:
        if storage.has_entry(candidate + options):
            with open_input(replace(file, root=candidate + options, relative_path="", name=candidate)) as stream:
                return [line.split("\t") for line in stream.read().decode("utf-8-sig").splitlines() if line]
    raise DataError(f"{file.name} needs one of {format_list(map(posixpath.basename, candidates))} beside it.")
