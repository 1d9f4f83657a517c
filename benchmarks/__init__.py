"""Speed, memory and accuracy measurements. Run `python -m benchmarks --help` from the root of the checkout."""

import os

TINY = bool(os.environ.get("BENCHMARK_TINY"))  # set by `python -m benchmarks --tiny`, and inherited by child processes


def select_size[T](full: T, tiny: T) -> T:
    """Return `tiny` in a smoke run, and otherwise `full`."""
    return tiny if TINY else full
