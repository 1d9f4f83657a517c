"""Reader for MATLAB and NumPy files. Variables become arrays, sparse matrices, strings, and lists for cell arrays."""

import math
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from tmlc_dist.data.formats.files import File, open_input
from tmlc_dist.data.matrices import is_sparse
from tmlc_dist.data.names import match_patterns
from tmlc_dist.data.validation import check_memory_available
from tmlc_dist.errors import DataError


def read_variables(file: File, ignore: Sequence[str]) -> dict[str, Any]:
    with open_input(file) as stream:
        if file.format == "npy":
            check_memory_available(stream.size(), file.name)
            variables = {file.stem: _load_array(lambda: np.load(stream, allow_pickle=False), file.name)}
        elif file.format == "npz":
            variables = _read_npz(stream, file.name, ignore)
        elif b"\x89HDF" in (
            file.read_prefix(4),
            file.read_prefix(516)[512:],
        ):  # regardless of the version in the header text
            variables = _read_hdf5(stream, file.name)
        else:
            variables = _read_v5(stream, file.name)
    return _flatten_structs(variables)


def _load_array(load: Callable[[], np.ndarray], subject: str) -> np.ndarray:
    try:
        array = load()
    except ValueError as error:
        if "Object arrays" not in str(error):
            raise
        raise DataError(
            f"{subject} holds pickled Python objects, which are never unpickled. Save each view as a separate numeric "
            "array, as in np.savez('set.npz', a=a, b=b, labels=y), with text as .astype(str); or use --ignore."
        ) from error
    return np.strings.decode(array) if array.dtype.kind == "S" else array


def flatten_vector(value: Any) -> np.ndarray | None:
    """Return a row, column or cell array of scalars as a vector, otherwise None. Integral doubles become int64."""
    if isinstance(value, list) and all(item is None or np.size(item) <= 1 for item in value):
        items = [None if item is None or np.size(item) == 0 else np.asarray(item).item() for item in value]
        value = np.array(items, object if None in items else None)
    if not hasattr(value, "shape") or sum(size > 1 for size in value.shape) > 1:
        return None
    vector = np.ravel(value.toarray() if is_sparse(value) else value)
    is_integral = vector.dtype.kind == "f" and (np.abs(vector) < 2**53).all() and not (vector % 1).any()
    return vector.astype(np.int64) if is_integral or vector.dtype.kind in "iu" else vector


def _flatten_structs(variables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Replace each struct by one variable per field, such as data.X and data.Y."""
    flat = {}
    for key, value in variables.items():
        flat.update(_flatten_structs(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _read_npz(stream: BinaryIO, name: str, ignore: Sequence[str]) -> dict[str, Any]:
    with zipfile.ZipFile(stream) as archive:
        check_memory_available(sum(member.file_size for member in archive.infolist()), name)
    stream.seek(0)
    with np.load(stream, allow_pickle=False) as arrays:
        skipped = match_patterns(ignore, arrays.files)
        return {
            k: None if k in skipped else _load_array(partial(arrays.get, k), f"{name}: {k!r}") for k in arrays.files
        }


def _read_v5(stream: BinaryIO, name: str) -> dict[str, Any]:
    from scipy.io import loadmat, whosmat

    dense_shapes = [shape for _, shape, matlab_class in whosmat(stream) if matlab_class not in ("sparse", "logical")]
    check_memory_available(4 * sum(math.prod(map(int, shape)) for shape in dense_shapes), name)
    stream.seek(0)
    return {
        key: _convert_v5_value(value)
        for key, value in loadmat(stream, spmatrix=False).items()
        if not key.startswith("__")
    }


def _convert_v5_value(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.names:
        is_struct = type(value) is np.ndarray and value.size == 1  # tables and other objects are opaque
        return {field: _convert_v5_value(value.flat[0][field]) for field in value.dtype.names} if is_struct else None
    if value.dtype.kind == "O":
        return [_convert_v5_value(item) for item in value.ravel(order="F")]
    if value.dtype.kind == "U":
        return str(value.item()) if value.size == 1 else np.strings.rstrip(value)
    return value


def _read_hdf5(stream: BinaryIO, name: str) -> dict[str, Any]:
    import h5py
    from scipy.sparse import csc_array

    def read_dataset(dataset: h5py.Dataset) -> np.ndarray:
        check_memory_available(math.prod(dataset.shape) * dataset.dtype.itemsize, f"{name}: {dataset.name}")
        return np.asarray(dataset[()])

    def read_node(node: Any) -> Any:
        if isinstance(node, h5py.Group):
            if "MATLAB_sparse" not in node.attrs:
                return {key: read_node(item) for key, item in node.items() if not key.startswith("#")}
            offsets = read_dataset(node["jc"]).astype(np.int64)
            shape = (int(node.attrs["MATLAB_sparse"]), len(offsets) - 1)
            if "data" not in node:
                return csc_array(shape)
            matrix = csc_array(
                (read_dataset(node["data"]), read_dataset(node["ir"]).astype(np.int64), offsets), shape=shape
            )
            matrix.check_format()
            return matrix
        if node.attrs.get("MATLAB_empty") or "MATLAB_object_decode" in node.attrs:
            return None
        if h5py.check_ref_dtype(node.dtype):
            return [read_node(node.file[reference]) for reference in read_dataset(node).ravel()]
        array = read_dataset(node).T  # MATLAB is column-major
        if node.attrs.get("MATLAB_class") in (b"char", "char"):
            lines = [line.astype("<u2").tobytes().decode("utf-16-le").rstrip() for line in array]
            return lines[0] if len(lines) == 1 else np.array(lines)
        return array["real"] + 1j * array["imag"] if array.dtype.names == ("real", "imag") else array

    with h5py.File(stream, "r") as root:
        return dict(read_node(root))
