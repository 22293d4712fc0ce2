import asyncio
import threading

from tests.support.calls import request
from tokenloom_frontend.core.workers import Workers


def test_long_requests_hold_up_no_short_one_and_no_stream():
    async def run():
        workers, go_on, long = Workers(), threading.Event(), request("x" * (1 << 20))
        queued = [asyncio.create_task(workers.read(long, lambda _: go_on.wait())) for _ in range(8)]
        await asyncio.sleep(0)
        try:
            assert await workers.read(request("short"), lambda _: "done") == "done"
            assert await workers.build(4 << 20, threading.current_thread) is not threading.current_thread()
        finally:
            go_on.set()
        assert all(await asyncio.gather(*queued))

    asyncio.run(asyncio.wait_for(run(), 60))
