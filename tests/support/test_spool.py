import numpy as np
import pytest

from tmlc_dist.support.spool import spool_stream


@pytest.mark.parametrize(("size", "directory", "read_count"), [(100, ".", 2), (1e30, ".", 4), (100, "missing", 4)])
def test_a_stream_is_reread_until_a_complete_pass_is_cached(tmp_path, size, directory, read_count):
    calls = []

    def read():
        calls.append(1)
        return (np.arange(i) for i in range(4))

    iter_items = spool_stream(read, size, str(tmp_path / directory))
    next(iter_items())  # an incomplete pass must not be cached
    for _ in range(3):
        assert [item.tolist() for item in iter_items()] == [[], [0], [0, 1], [0, 1, 2]]
    assert len(calls) == read_count and not list(tmp_path.iterdir())
