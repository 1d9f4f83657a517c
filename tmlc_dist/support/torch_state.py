"""Context managers that set and restore torch's global state: threads, RNG, default dtype and autocast."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

MAX_PARALLEL_ITEMS = 16  # limits the number of items in memory
type ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
type ParallelCaller = Callable[[Sequence[Callable[[], Any]]], list[Any]]
_RNG_LOCK = threading.RLock()


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextmanager
def create_parallel_map() -> Iterator[ParallelMap]:
    """Limit torch to one thread, and yield a `map` that runs on torch's previous number of threads."""
    thread_count = min(torch.get_num_threads(), MAX_PARALLEL_ITEMS)
    with limit_threads(1), ThreadPoolExecutor(thread_count, initializer=partial(torch.set_num_threads, 1)) as executor:
        yield partial(executor.map, buffersize=thread_count)


@contextmanager
def create_thread_pool(size: int) -> Iterator[ParallelCaller]:
    """Yield a function that runs `size` calls in parallel, dividing torch's threads, and returns their results."""
    thread_count = torch.get_num_threads()
    worker_count = max(1, min(size, thread_count))

    def run_calls(calls: Sequence[Callable[[], Any]]) -> list[Any]:
        futures = {i: pool.submit(call) for i, call in enumerate(calls) if i % worker_count}
        inline_results = {i: call() for i, call in enumerate(calls) if i not in futures}
        return [futures[i].result() if i in futures else inline_results[i] for i in range(len(calls))]

    pool = ThreadPoolExecutor(
        max(1, worker_count - 1), initializer=partial(torch.set_num_threads, thread_count // worker_count)
    )
    with limit_threads(thread_count // worker_count), pool:
        yield run_calls


@contextmanager
def fork_seeded_rng(seed: int, gpus: list[torch.device] | None = None) -> Iterator[None]:
    """Seed torch's global RNG, and restore it on exit. A lock serializes concurrent fits."""
    with _RNG_LOCK, torch.random.fork_rng(devices=gpus or []):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus or ():
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def isolate_torch_state(device: torch.device, thread_count: int | None, seed: int | None) -> Iterator[None]:
    """Set the torch state for a fit, regardless of the caller's. `seed` is for stochastic modules such as dropout."""
    previous = torch.get_default_dtype()
    rng_context = (
        fork_seeded_rng(seed, [device] if device.type == "cuda" else []) if seed is not None else nullcontext()
    )
    torch.set_default_dtype(torch.float32)
    try:
        with (
            rng_context,
            limit_threads(thread_count),
            torch.inference_mode(False),
            torch.autocast(device.type, enabled=False),
        ):
            yield  # leaving inference mode also enables gradients
    finally:
        torch.set_default_dtype(previous)
