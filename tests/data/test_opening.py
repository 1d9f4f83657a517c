import hashlib
import io
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat
from scipy.spatial import KDTree

from tmlc_dist.cli import main
from tmlc_dist.data import from_arrays, is_cached, load_views, open_source, write_parquet
from tmlc_dist.data.datasets import paper
from tmlc_dist.errors import ConfigError, DataError

PUBLIC_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
requires_public_data = pytest.mark.skipif(
    not PUBLIC_DATA_DIRECTORY.exists(), reason="the public data sets are not here"
)
X, Y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2


def create_mat_bytes():
    savemat(stream := io.BytesIO(), {"X": X, "Y": Y})
    return stream.getvalue()


@pytest.mark.parametrize("suffix", ["mat", "npz", "parquet"])
def test_corrupt_files(write, tmp_path, suffix):
    write("a.mat", create_mat_bytes())
    np.savez(tmp_path / "a.npz", X=X, Y=Y)
    write_parquet(from_arrays(X, Y), tmp_path / "a.parquet")
    intact = (tmp_path / f"a.{suffix}").read_bytes()
    for content, message in (
        (intact[: len(intact) // 2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"", "empty"),
    ):
        with pytest.raises(DataError, match=f"b.{suffix}.*{message}"):
            load_views(write(f"b.{suffix}", content))


def test_invalid_paths(write, tmp_path):
    for src, message in (
        (tmp_path / "absent.csv", "does not exist"),
        (write("only/book.docx", "PK"), "not a format"),
        (tmp_path / "only", "has no parquet"),
        ([write("a.mat", create_mat_bytes())] * 2, "twice"),
    ):
        with pytest.raises(DataError, match=message):
            open_source(src)
    with pytest.raises(ConfigError, match="no option 'lable'"):
        load_views(tmp_path / "a.mat", lable="Y")


def test_named_set_is_downloaded_once_and_checked(write, tmp_path, monkeypatch):
    content = write("served/pie.mat", create_mat_bytes()).read_bytes()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url, sha256 = f"http://127.0.0.1:{server.server_port}/pie.mat", hashlib.sha256(content).hexdigest()
    monkeypatch.setenv("TMLC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    try:
        monkeypatch.setattr(paper, "DOWNLOADS", {"pie": (url, "0" * 64)})
        with pytest.raises(DataError, match="sha256 is not the expected one"):
            open_source("pie")
        assert not is_cached("pie")
        monkeypatch.setattr(paper, "DOWNLOADS", {"pie": (url, sha256)})
        assert open_source("PIE").n_rows == 40 and is_cached("pie")
    finally:
        server.shutdown()
        server.server_close()
    assert open_source("pie").n_rows == 40
    cached = write("cache/pie.mat", "something else")
    with pytest.raises(DataError, match="sha256 differs"):
        open_source("pie")
    cached.unlink()
    with pytest.raises(DataError, match=r"Could not download pie.*save it as .*cache.pie\.mat"):
        open_source("pie")


def test_convert_and_inspect(write, tmp_path, capsys):
    table = str(write("wide.csv", "no,p,q,site,kind\n7,1,,3,cat\n8,,,4,Cat\n9,5,6,7,cat\n"))
    out = str(tmp_path / "out.parquet")
    flags = ["--id", "no", "--label", "-1", "--view", "a=p,q", "--ignore", "site"]
    assert not main(["convert", table, *flags, "--out", out])
    printed = capsys.readouterr().out
    assert "Ignored: 'site'" in printed and "'Cat' is read as 'cat'" in printed
    assert not main(["inspect", out])
    report = " ".join(capsys.readouterr().out.split())
    for fact in ("3 rows, 1 view", "a 2 1 1 'p', 'q'", "cat: 3", "Ids: '7', '8', '9'"):
        assert fact in report
    before = Path(out).read_bytes()
    assert main(["convert", table, *flags, "--out", out])
    assert "already exists" in capsys.readouterr().err and Path(out).read_bytes() == before


@requires_public_data
@pytest.mark.parametrize(
    ("name", "rows", "classes", "widths"),
    [
        ("PIE_face_10.mat", 680, 68, [484, 256, 279]),
        ("scene15_mtv.mat", 4485, 15, [20, 59, 40]),
        ("LandUse-21.mat", 2100, 21, [20, 59, 40]),
        ("100leaves.mat", 1600, 100, [64, 64, 64]),
        ("Prokaryotic.mat", 551, 4, [393, 3, 438]),
        ("CiteSeer.mat", 3312, 6, [3312, 3703]),
        ("layouts/rosmap", 351, 2, [200, 200, 200]),
    ],
)
def test_public_sets_need_no_flag(name, rows, classes, widths):
    data = load_views(PUBLIC_DATA_DIRECTORY / name)
    assert [view.shape for view in data.views.values()] == [(rows, width) for width in widths]
    assert len(set(data.labels)) == classes


@requires_public_data
@pytest.mark.parametrize("name", ["handwritten_v73.mat", "handwritten_presplit.mat", "handwritten_csv"])
def test_the_layouts_of_handwritten_hold_the_same_rows(name):
    def load_matrix(path):
        data = load_views(path)
        return np.hstack([*sorted(data.views.values(), key=np.shape), 1e3 * (data.labels - data.labels.min())[:, None]])

    reference, other = (
        load_matrix(PUBLIC_DATA_DIRECTORY / "handwritten.mat"),
        load_matrix(PUBLIC_DATA_DIRECTORY / "layouts" / name),
    )
    assert other.shape == reference.shape == (2000, 650)
    for indexed, queries in ((reference, other), (other, reference)):
        np.testing.assert_allclose(indexed[KDTree(indexed).query(queries)[1]], queries, rtol=1e-4, atol=1e-4)
