"""Inner loops compiled by Numba, where array operations would spend their time on dispatch and temporaries.

The signatures make them compile on import, once per installation: the result is cached on disk if it can be.
"""

from typing import Any

import numpy as np
from numba import njit


def _can_cache() -> bool:
    """Whether Numba can write to NUMBA_CACHE_DIR, this directory or the user's home. If not, caching raises."""
    try:
        njit(cache=True)(_can_cache)  # locates the cache without compiling
    except RuntimeError:
        return False
    return True


# NaN and infinity keep their meaning, so that a diverged run is noticed.
OPTIONS: dict[str, Any] = {
    "cache": _can_cache(),
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "arcp", "nsz"},
}
# A sum along a row is vectorised only if its order is free.
SUMMING: dict[str, Any] = OPTIONS | {"fastmath": OPTIONS["fastmath"] | {"reassoc"}}
F = np.float32  # a bare literal would widen the arithmetic to float64
ZERO, ONE = F(0), F(1)
