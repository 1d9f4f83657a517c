"""The paper's six data sets, downloaded once to a cache directory and verified by sha256."""

import posixpath
from pathlib import Path

from tmlc_dist.errors import DataError
from tmlc_dist.support import storage

_RCML = "https://raw.githubusercontent.com/jiajunsi/RCML/c9c5ab41e6fe62a85e5f6441a4dc7b568e1fa421/data"
_LFS = (
    "https://media.githubusercontent.com/media/mvresearch/multiview-dataset/"
    "a7e417b498f11625430e37b804e8e22bc1944878/dataset"
)
DOWNLOADS = {
    "handwritten": (f"{_RCML}/handwritten.mat", "8a9ad81f11c05fd7f07f1369bcbbaefc3d391bad10d3aa32366bd47d608eb05d"),
    "pie": (f"{_RCML}/PIE_face_10.mat", "7b7f5b73b140c9e00d6d9a4ed78e0292b298bd12fbcfb2c96125795c7f8150f8"),
    "scene15": (f"{_RCML}/scene15_mtv.mat", "52a71c6c675d5b0c1e07189778716bc52b972b17b58d8156c01422bcce2e4442"),
    "caltech101-20": (f"{_LFS}/Caltech101-20.mat", "63b593468e24c7c81b38586c28b82a56aaeb04f15de62555161d1230a2c72b17"),
    "nus-wide": (f"{_LFS}/NUS-WIDE.mat", "f1171f38374ea3645975de25ebc4b71f077a4365270906d6aadfc76118b7cf84"),
    "animal": (f"{_LFS}/Animal.mat", "ae44519666155a104f1704a3b8ea64cbf00a00912138af99477746ab417fafdb"),
}
PAPER_SETS = tuple(DOWNLOADS)


def get_cache_path(name: str) -> Path:
    return storage.get_cache_directory() / posixpath.basename(DOWNLOADS[name.lower()][0])


def is_cached(name: str) -> bool:
    return get_cache_path(name).is_file()


def fetch_dataset(name: str) -> Path:
    import pooch

    (url, sha256), path = DOWNLOADS[name.lower()], get_cache_path(name)
    if path.is_file() and pooch.file_hash(str(path)) != sha256:  # pooch would overwrite it
        raise DataError(f"{path} is not the paper's {name}: its sha256 differs. Remove it, or pass it by its path.")
    try:
        return path if path.is_file() else Path(pooch.retrieve(url, sha256, path.name, path.parent))
    except (OSError, ValueError) as error:
        cause = "its sha256 is not the expected one" if type(error) is ValueError else type(error).__name__
        raise DataError(
            f"Could not download {name} ({cause}). Fetch {url} by other means and save it as {path}, "
            "or set TMLC_CACHE to a directory that has it."
        ) from error
