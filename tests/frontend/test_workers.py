import asyncio
import threading

import pytest

from tests.support.calls import request
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.workers import Workers


def test_long_requests_hold_up_no_short_one_and_their_queue_is_bounded():
    async def run():
        workers, go_on, long = Workers(), threading.Event(), request("x" * (30 << 20))
        queued = [asyncio.create_task(workers.admit(long, lambda _: go_on.wait())) for _ in range(8)]
        await asyncio.sleep(0)
        try:
            with pytest.raises(RequestError) as caught:
                await workers.admit(long, lambda _: go_on.wait())
            assert caught.value.reason == "OVERLOADED"
            assert await workers.admit(request("short"), lambda _: "done") == "done"
        finally:
            go_on.set()
        assert all(await asyncio.gather(*queued))
        assert await workers.admit(long, lambda _: go_on.wait())

    asyncio.run(asyncio.wait_for(run(), 60))
