import numpy as np
import pytest

from tmlc_dist.data import source
from tmlc_dist.data.formats import text


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a file of that name, and return its path."""

    def write(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write


@pytest.fixture
def small_batches(monkeypatch):
    """Make small files span many batches and blocks."""
    monkeypatch.setattr(source, "BATCH_BYTES", 100)
    monkeypatch.setattr(text, "BLOCK_BYTES", 70)


@pytest.fixture
def read():
    """Each view of a range of a Source's rows as one matrix, checking the contract of its batches."""

    def read(source, start=0, stop=None):
        batches, row = list(source.iter_batches(start, stop)), start
        for batch in batches:
            n = len(batch.views[0])
            assert batch.start == row and n > 0
            assert [(v.dtype, v.shape) for v in batch.views] == [(np.float32, (n, v.width)) for v in source.schema]
            row += n
        assert row == (source.n_rows if stop is None else stop)
        return [np.concatenate(parts) for parts in zip(*(batch.views for batch in batches), strict=True)]

    return read
