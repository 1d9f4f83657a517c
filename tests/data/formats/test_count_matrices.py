"""10x directories, AnnData's `raw`, and Zarr."""

import gzip

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import io, sparse

from tmlc_dist import load_views
from tmlc_dist.errors import DataError

COUNTS = np.random.default_rng(0).poisson(1, (12, 5)).astype(np.float32)
BARCODES, GENES, LABELS = [f"AAC{i}-1" for i in range(12)], [f"G{i}" for i in range(5)], ["B", "T"] * 6


def write_tenx(directory, prefix="", compress=False, types=None):
    directory.mkdir(exist_ok=True)
    io.mmwrite(directory / f"{prefix}matrix.mtx", sparse.coo_array(COUNTS.T.astype(int)))
    (directory / f"{prefix}barcodes.tsv").write_text("\n".join(BARCODES) + "\n")
    rows = [[f"ENSG{i}", gene, *(types[i : i + 1] if types else ())] for i, gene in enumerate(GENES)]
    (directory / f"{prefix}{'features' if types else 'genes'}.tsv").write_text("\n".join(map("\t".join, rows)))
    for path in list(directory.iterdir()) if compress else ():
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    return directory


def create_cells():
    obs = pd.DataFrame({"label": LABELS}, BARCODES)
    return anndata.AnnData(sparse.csr_matrix(COUNTS), obs, pd.DataFrame(index=GENES))


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"prefix": "pbmc_"}])
def test_a_tenx_directory_joins_its_labels_by_barcode(tmp_path, options):
    pd.DataFrame({"barcode": BARCODES, "label": LABELS})[::-1].to_csv(tmp_path / "labels.csv", index=False)
    data = load_views([write_tenx(tmp_path / "pbmc", **options), tmp_path / "labels.csv"])
    assert (data.features, data.labels.tolist(), data.ids.tolist()) == ({"pbmc": tuple(GENES)}, LABELS, BARCODES)
    assert_array_equal(data.views["pbmc"], COUNTS)


def test_each_feature_type_is_a_view(tmp_path):
    data = load_views(write_tenx(tmp_path / "pbmc", types=["Gene Expression"] * 3 + ["Antibody Capture"] * 2))
    assert data.features == {"pbmc": tuple(GENES[:3]), "antibody_capture": tuple(GENES[3:])}


def test_a_model_of_anndata_reads_a_tenx_directory(tmp_path):
    create_cells()[:, ::-1].copy().write_h5ad(tmp_path / "reference.h5ad")
    query = load_views(write_tenx(tmp_path / "query"), like=load_views(tmp_path / "reference.h5ad"))
    assert_array_equal(query.views["reference"], COUNTS[:, ::-1])


def test_missing_or_mismatched_companions_are_errors(tmp_path):
    directory = write_tenx(tmp_path / "pbmc")
    (directory / "barcodes.tsv").write_text("A\nB\n")
    with pytest.raises(DataError, match=r"5 features and 12 cells, but .* 2 barcodes"):
        load_views(directory)
    (directory / "barcodes.tsv").unlink()
    with pytest.raises(DataError, match=r"needs one of 'barcodes.tsv'"):
        load_views(directory)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_raw_has_its_own_features_and_is_read_again_at_prediction(tmp_path, name):
    cells, path = create_cells(), tmp_path / name
    cells.raw = cells.copy()
    cells = cells[:, :2].copy()
    cells.X = cells.X * 0.5
    cells.write_zarr(path) if name.endswith("zarr") else cells.write_h5ad(path)
    for location in (path, tmp_path, f"{path}/" if name.endswith("zarr") else path):
        data = load_views(location)
        assert_array_equal(data.views["cells"], COUNTS[:, :2] * 0.5)
        assert data.labels.tolist() == LABELS and "raw" in data.ignored
    data = load_views(path, views="rna=raw")
    assert data.features == {"rna": tuple(GENES)}
    assert_array_equal(load_views(path, like=data).views["rna"], COUNTS)


def test_a_damaged_zarr_directory_is_an_error(write, tmp_path):
    write("cells.zarr/zarr.json", "{")
    with pytest.raises(DataError, match=r"cells.zarr cannot be read"):
        load_views(tmp_path / "cells.zarr")
