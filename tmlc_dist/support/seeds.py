"""Random generators determined by the seed, a purpose string and a step, independent of rank and earlier draws."""

import zlib

import numpy as np


def create_rng(seed: int, purpose: str, *step: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *step])
