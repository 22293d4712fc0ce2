"""The iterator and callback forms."""

import asyncio

import pytest

import tokenloom
from tests.support.fake_service import FakeService, delta
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError

STOP, ERROR = pb.FINISH_REASON_STOP, pb.FINISH_REASON_ERROR
WHOLE = [delta("a"), delta("b"), delta("c", STOP, last=True)]
ENDLESS = [delta("a"), delta("b"), FakeService.HANG]


def test_deltas_join_by_choice_and_by_tool_call(client, fake):
    fake.script["GenerateStream"] = [
        delta("x", index=1, tool_calls=[pb.ToolCall(id="c1", name="add", arguments_json='{"a"')]),
        delta("hi", STOP),
        delta("y", STOP, index=1, last=True, tool_calls=[pb.ToolCall(arguments_json=": 1}")]),
    ]
    stream = client.stream("p", n=2)
    assert [(d.index, d.text) for d in stream] == [(1, "x"), (0, "hi"), (1, "y")]
    result = stream.result
    assert [choice.text for choice in result.choices] == ["hi", "xy"]
    [call] = result.choices[1].tool_calls
    assert (call.id, call.name, call.arguments) == ("c1", "add", {"a": 1})
    assert (result.seed, result.usage.completion_tokens) == (5, 9)


def test_closing_a_stream_cancels_it(client, fake):
    fake.script["GenerateStream"] = ENDLESS
    stream = client.stream("p")
    assert next(stream).text + next(stream).text == "ab"
    stream.close()
    assert fake.cancelled.wait(30)
    assert list(stream) == []
    assert (stream.result.text, stream.result.usage) == ("ab", None)


def test_leaving_a_loop_cancels_its_stream(fake):
    fake.script["GenerateStream"] = ENDLESS
    with tokenloom.Client(fake.address) as client:
        for piece in client.stream("p"):
            if piece.text == "b":
                break
        assert fake.cancelled.wait(30)


def test_cancelling_a_task_cancels_its_stream(fake):
    fake.script["GenerateStream"] = ENDLESS

    async def main():
        started = asyncio.Event()

        async def callback(event):
            if event.delta.text == "b":
                started.set()

        async with tokenloom.AsyncClient(fake.address) as client:
            task = asyncio.create_task(client.generate_with_callback("p", callback))
            await started.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await asyncio.to_thread(fake.cancelled.wait, 30)

    asyncio.run(main())


def test_a_failed_stream_delivers_its_deltas_and_then_raises_with_them(client, fake):
    fake.script["GenerateStream"] = [delta("a"), delta("b", ERROR), RequestError("EXECUTOR_LOST", "gone")]
    texts = []
    with pytest.raises(tokenloom.UnavailableError) as caught:
        for piece in client.stream("p"):
            texts.append(piece.text)
    assert texts == ["a", "b"]
    assert (caught.value.reason, caught.value.partial.text) == ("EXECUTOR_LOST", "ab")
    assert caught.value.partial.choices[0].finish_reason == "error"


def test_a_stream_that_lacks_its_last_message_is_an_error(client, fake):
    fake.script["GenerateStream"] = [delta("a")]
    with pytest.raises(tokenloom.InternalError):
        list(client.stream("p"))


def test_only_the_last_event_of_all_choices_is_finished(client, fake):
    last = delta("c", STOP, index=1, last=True)
    last.choices.add(index=2, text="d", finish_reason=STOP)
    fake.script["GenerateStream"] = [delta("a", STOP), last]
    events = []
    outcome = client.generate_with_callback("p", events.append, n=3)
    assert [(event.delta.text, event.finished) for event in events] == [
        ("a", False),
        ("c", False),
        ("d", True),
    ]
    assert not outcome.stopped_by_callback


@pytest.mark.parametrize(("script", "at", "stopped"), [(ENDLESS, "b", True), (WHOLE, "c", False)])
def test_stop_counts_only_before_the_last_event(client, fake, script, at, stopped):
    fake.script["GenerateStream"] = script
    outcome = client.generate_with_callback(
        "p", lambda event: tokenloom.Stop if event.delta.text == at else tokenloom.Continue
    )
    assert outcome.stopped_by_callback is stopped
    assert outcome.text == ("ab" if stopped else "abc")
    assert not stopped or fake.cancelled.wait(30)


@pytest.mark.parametrize("error", [KeyError("mine"), tokenloom.OverloadedError("of another call")])
def test_a_callback_that_raises_cancels_and_its_exception_passes_unchanged(client, fake, error):
    fake.script["GenerateStream"] = ENDLESS

    def callback(event):
        if event.delta.text == "b":
            raise error

    with pytest.raises(type(error)) as caught:
        client.generate_with_callback("p", callback)
    assert caught.value is error
    assert fake.cancelled.wait(30)


def test_a_callback_may_not_answer_with_a_bool(client, fake):
    fake.script["GenerateStream"] = WHOLE
    with pytest.raises(TypeError, match="Continue, Stop or None"):
        client.generate_with_callback("p", lambda event: False)
