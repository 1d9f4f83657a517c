"""Dynamic batching: queued requests are scored in one call, which costs little more than scoring one."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

MAX_BATCH_BYTES = 2**20  # a larger request is a batch by itself
MAX_BUFFERED_BYTES = 2**28  # total of all request bodies that are being uploaded, queued or scored
LARGE_REQUEST_FRACTION = 7 / 8  # of MAX_BUFFERED_BYTES, so that large uploads cannot starve small requests
TARGET_BATCH_REQUESTS = 128  # larger batches barely reduce the time per row
READ_LOOP_ITERATIONS = 3  # event loop iterations that move a request from its socket to the queue
MAX_INLINE_SECONDS = 0.03  # maximum time for which a batch may block the event loop

type BatchHandler = Callable[[Sequence[bytes]], list[bytes]]  # maps request bodies to response bodies


class OverloadedError(Exception):
    """The buffered request bodies would exceed MAX_BUFFERED_BYTES."""


class BufferBudget:
    """Counts the bytes of each request body from their arrival until the response is ready."""

    def __init__(self, max_request_bytes: int) -> None:
        self._limit = max(MAX_BUFFERED_BYTES, max_request_bytes / LARGE_REQUEST_FRACTION + MAX_BATCH_BYTES)
        self._used_bytes = 0

    @contextmanager
    def open_reservation(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that reserves bytes for one request or raises OverloadedError. Release them on exit."""
        reserved_bytes = 0

        def reserve_bytes(size: int) -> None:
            nonlocal reserved_bytes
            fraction = LARGE_REQUEST_FRACTION if reserved_bytes + size > MAX_BATCH_BYTES else 1
            if size and self._used_bytes + size > fraction * self._limit:
                raise OverloadedError
            reserved_bytes += size
            self._used_bytes += size

        try:
            yield reserve_bytes
        finally:
            self._used_bytes -= reserved_bytes


class Batcher:
    """Runs one batch at a time. A request starts immediately if the model is idle; otherwise it joins the next batch.

    A slow batch runs in a thread, so that the event loop keeps reading requests and answering health checks. A fast
    batch runs inline, because contention for the GIL would take longer than the batch.
    """

    def __init__(self, handler: BatchHandler) -> None:
        self._handler = handler
        self._queue: deque[tuple[bytes, asyncio.Future[bytes]]] = deque()
        self._max_inline_bytes = 0.0  # batch size that takes MAX_INLINE_SECONDS at the last batch's throughput
        self._task: asyncio.Task[None] | None = None

    async def submit_request(self, body: bytes) -> bytes:
        """Return the response body, or raise the exception that the handler raises for `body` alone."""
        future: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._queue.append((body, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain_queue())
        try:
            return await future
        finally:
            del future  # breaks the exception-frame reference cycle, which would keep the parsed request in memory

    async def _drain_queue(self) -> None:
        while self._queue:
            await self._wait_for_arrivals()
            batch = [self._queue.popleft()]
            size = len(batch[0][0])
            while self._queue and size + len(self._queue[0][0]) <= MAX_BATCH_BYTES:
                batch.append(self._queue.popleft())
                size += len(batch[-1][0])
            bodies, futures = zip(*batch, strict=True)
            run_inline = size < self._max_inline_bytes
            results = (
                self._run_timed_batch(bodies) if run_inline else await asyncio.to_thread(self._run_timed_batch, bodies)
            )
            for future, result in zip(futures, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    async def _wait_for_arrivals(self) -> None:
        """Yield to the event loop, so that it sends pending responses and reads requests that have arrived."""
        previous_length = 0
        while previous_length < len(self._queue) < TARGET_BATCH_REQUESTS:
            previous_length = len(self._queue)
            for _ in range(READ_LOOP_ITERATIONS):
                await asyncio.sleep(0)

    def _run_timed_batch(self, bodies: Sequence[bytes]) -> list[bytes | Exception]:
        start = perf_counter()
        results = self._run_isolating_errors(bodies)
        if not any(isinstance(result, Exception) for result in results):  # failed batches distort the throughput
            self._max_inline_bytes = sum(map(len, bodies)) * MAX_INLINE_SECONDS / (perf_counter() - start)
        return results

    def _run_isolating_errors(self, bodies: Sequence[bytes]) -> list[bytes | Exception]:
        """Bisect a failing batch until each exception belongs to one request, so that the others succeed."""
        try:
            return [*self._handler(bodies)]
        except Exception as error:
            if len(bodies) == 1:
                return [error]
        middle = len(bodies) // 2
        return self._run_isolating_errors(bodies[:middle]) + self._run_isolating_errors(bodies[middle:])
