"""What keeps a busy frontend level with its executors."""

import asyncio

from tokenloom_common import executor_pb2
from tokenloom_executor.link import FrontendLink
from tokenloom_frontend.core.jobs.pacer import Pacer


def test_steps_that_wait_are_joined_and_each_token_keeps_its_scores():
    def step(*token_ids, **rest):
        scores = [{"entry": len(token_ids) - 1, "logprob": -token_ids[-1]}]
        return executor_pb2.LinkResponse(step={"token_ids": token_ids, "scores": scores, **rest})

    link = FrontendLink(executor_pb2.Hello(token_count=100))
    for response in (
        step(1, 2),
        step(3, 4, finished_ids=[7]),
        executor_pb2.LinkResponse(draining=True),
        step(5),
    ):
        link.send(response)
    link.hang_up()
    joined, draining, last = link.responses()
    assert (joined.step.token_ids, joined.step.finished_ids) == ([1, 2, 3, 4], [7])
    assert [joined.step.token_ids[each.entry] + each.logprob for each in joined.step.scores] == [0, 0]
    assert draining.draining and last.step.token_ids == [5]


def test_streams_write_in_order_and_only_a_few_in_a_turn_of_the_loop():
    async def run():
        pacer, writers, counts = Pacer(), [asyncio.Event() for _ in range(200)], [0]
        for writer in writers:
            pacer.wake(writer)
        while counts[-1] < len(writers):
            woken = [writer.is_set() for writer in writers]
            assert woken == sorted(woken, reverse=True) and sum(woken) - counts[-1] <= 16
            counts.append(sum(woken))
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        pacer.wake(lone := asyncio.Event())
        assert lone.is_set()

    asyncio.run(asyncio.wait_for(run(), 60))


def test_new_calls_go_ahead_of_held_writes_but_cannot_starve_them():
    async def run():
        pacer, writers = Pacer(), [asyncio.Event() for _ in range(48)]
        for writer in writers:
            pacer.wake(writer)
        pacer.note_call()
        await asyncio.sleep(0)
        assert not writers[16].is_set()
        while not writers[-1].is_set():
            pacer.note_call()
            await asyncio.sleep(0)

    asyncio.run(asyncio.wait_for(run(), 60))
