import asyncio
import threading

from tmlc_dist.serving import batching


def test_only_a_batch_that_is_estimated_to_be_fast_runs_inline(monkeypatch):
    now, ran_inline = [0.0], []
    monkeypatch.setattr(batching, "perf_counter", lambda: now[0])

    def handle_batch(bodies):
        now[0] += sum(map(len, bodies)) * batching.MAX_INLINE_SECONDS / 100  # so fewer than 100 bytes run inline
        ran_inline.append(threading.current_thread() is threading.main_thread())
        return list(bodies)

    async def submit_sequentially(bodies):
        batcher = batching.Batcher(handle_batch)
        return [await batcher.submit_request(body) for body in bodies]

    bodies = [b"x" * size for size in (10, 10, 90, 110, 10)]
    assert asyncio.run(submit_sequentially(bodies)) == bodies
    assert ran_inline == [False, True, True, False, True]


def test_consecutive_requests_share_a_batch_up_to_the_target_size():
    batch_sizes = []

    def handle_batch(bodies):
        batch_sizes.append(len(bodies))
        return list(bodies)

    async def submit_one_per_iteration(bodies):
        batcher, tasks = batching.Batcher(handle_batch), []
        for body in bodies:
            tasks.append(asyncio.create_task(batcher.submit_request(body)))
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks)

    bodies = [b"%d" % i for i in range(2 * batching.TARGET_BATCH_REQUESTS)]
    assert asyncio.run(submit_one_per_iteration(bodies)) == bodies
    assert (
        batching.TARGET_BATCH_REQUESTS
        <= batch_sizes[0]
        <= batching.TARGET_BATCH_REQUESTS + batching.READ_LOOP_ITERATIONS
    )
