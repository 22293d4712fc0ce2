"""Loads that would exhaust a frontend get quick refusals, and a stream beside them goes on."""

import asyncio
import collections
import queue
import signal
from pathlib import Path

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue

from tests.support.calls import (
    SMALL_WINDOW,
    bearer,
    error_info,
    join,
    read_all,
    refusal,
    request,
    scrape,
    total,
)
from tests.support.processes import free_port, wait_until
from tests.support.scripted_executor import HOLD, ScriptedExecutor, drawn, frontend
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1 import inference_pb2_grpc, session_pb2, session_pb2_grpc
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core import budget
from tokenloom_frontend.grpc.arrivals import Arrivals
from tokenloom_frontend.grpc.session_reads import SessionReads

ADA, BO = bearer("ada"), bearer("bo")
SIZE = 30_000_000


def nested(content, *numbers):
    """`content` as the field `numbers[0]`, whose message is the field `numbers[1]`, and so on."""
    for number in numbers:
        content = bytes([number << 3 | 2]) + BytesValue(value=content).SerializeToString()[1:]
    return content


def chat(**fields):
    return pb.GenerateRequest(prompt={"chat": {"messages": [{"role": "user"}], **fields}}).SerializeToString()


@pytest.fixture(scope="module")
def _rig(tiny_model, tmp_path_factory):
    path, port = tmp_path_factory.mktemp("bounded") / "auth.toml", free_port()
    path.write_text('[tenants]\nada = ["ada"]\nbo = ["bo"]')
    flags = ["--auth-file", path, "--metrics-port", port, "--log-level", "warning"]
    with (
        ScriptedExecutor(context_length=8192, hidden_size=4096, max_top_logprobs=64) as executor,
        frontend(tiny_model, [executor], *flags) as service,
    ):
        service.executor, service.held = executor, lambda: total(scrape(port), "bytes_in_flight")
        yield service.wait_ready()


@pytest.fixture
def rig(_rig):
    """Whatever a test sends, another tenant's stream is unharmed, and all memory comes back."""
    _rig.executor.scripts["bystander"] = [[*drawn(1, 0, 1), HOLD]]
    bystander = _rig.inference.GenerateStream(request(request_id="bystander"), metadata=BO, timeout=300)
    first = next(bystander)
    yield _rig
    _rig.executor.scripts.clear()
    _rig.executor.answering = True
    assert join(read_all(bystander, [first])[0]).choices[0].token_ids == drawn(1, 0, 8)
    wait_until(lambda: _rig.held() == 0 and not _rig.executor.running)
    peak = Path(f"/proc/{_rig.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(peak) * 1024 < 1e9 and "Traceback" not in _rig.log


def raw(rig, method):
    return rig.channel.unary_unary(f"/tokenloom.v1.InferenceService/{method}")


def outcomes(calls):
    return collections.Counter(
        error_info(call).reason or call.code().name if call.exception() else "OK" for call in calls
    )


@pytest.mark.parametrize(
    ("method", "field", "make"),
    [
        ("Generate", "prompt.chat.messages", lambda: nested(b"\x0a\x00" * (SIZE // 2), 3, 2)),
        ("Generate", "prompt.chat.messages[0].parts", lambda: nested(b"\x32\x00" * (SIZE // 2), 1, 3, 2)),
        ("Embed", "inputs", lambda: b"\x12\x00" * (SIZE // 2)),
        ("Tokenize", "prompt.tokens.ids", lambda: nested(b"\x04" * SIZE, 1, 2, 2)),
        ("Detokenize", "token_ids", lambda: nested(b"\x04" * SIZE, 2)),
        ("Generate", "prompt.chat.template_args_json", lambda: chat(template_args_json="[]," * (SIZE // 3))),
        ("Generate", "prompt", lambda: chat(tools=[{"name": "a", "parameters_json": "[]," * (SIZE // 3)}])),
        ("Generate", "constraint.one_of", lambda: nested(b"\x0a\x00" * (SIZE // 2), 5, 5)),
    ],
)
def test_a_request_of_millions_of_parts_is_refused_by_its_field(rig, method, field, make):
    outcome, error = refusal(raw(rig, method), make(), metadata=ADA)
    assert (outcome[1], error_info(error).metadata["field"]) == ("BAD_FIELD", field)


def test_a_caller_is_authenticated_before_its_request_is_read(rig):
    unsent = queue.SimpleQueue()
    for service in ("InferenceService/Generate", "SessionService/Open"):
        call = rig.channel.stream_stream(f"/tokenloom.v1.{service}")(iter(unsent.get, None), timeout=30)
        assert read_all(call) == ([], "BAD_TOKEN")
        unsent.put(None)


def test_forty_large_texts_at_once_are_each_answered(rig):
    large = request("the fox " * (SIZE // 8)).SerializeToString()
    calls = [raw(rig, "Generate").future(large, metadata=ADA, timeout=300) for _ in range(40)]
    assert rig.inference.Generate(request(), metadata=BO).choices
    found = outcomes(calls)
    assert found["CONTEXT_OVERFLOW"] and found.keys() <= {"CONTEXT_OVERFLOW", "OVERLOADED"}


def test_a_chat_of_millions_of_spelled_tokens_is_refused_before_it_is_rendered(rig):
    messages = [{"role": "user", "content": "<|im_end|>" * 200_000}] * 15
    _, error = refusal(
        rig.inference.Generate, pb.GenerateRequest(prompt={"chat": {"messages": messages}}), metadata=ADA
    )
    assert error_info(error).reason == "CONTEXT_OVERFLOW" and "bytes" in error.details()


def test_a_large_message_of_reflection_is_refused_and_not_echoed(rig):
    reflect = rig.channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    assert read_all(reflect(iter([nested(b"a" * 100_000, 1)]), metadata=ADA, timeout=30)) == ([], "BAD_FIELD")


@pytest.mark.large
def test_fifty_sessions_whose_large_messages_arrive_together_are_cut_down(rig):
    first, damaged = session_pb2.OpenRequest(id=1, resume_queue={}).SerializeToString(), b"\xff" * SIZE

    async def flood():
        async with grpc.aio.insecure_channel(rig.address) as channel:
            calls = [
                channel.stream_stream("/tokenloom.v1.SessionService/Open")(metadata=ADA) for _ in range(50)
            ]
            for call in calls:
                await call.write(first)
                await call.read()
            # So that all are queued before any is taken.
            rig.process.send_signal(signal.SIGSTOP)
            writes = [asyncio.create_task(call.write(damaged)) for call in calls]
            await asyncio.sleep(0)
            rig.process.send_signal(signal.SIGCONT)
            await asyncio.gather(*writes, return_exceptions=True)
            return {await call.code() for call in calls}

    assert asyncio.run(flood()) == {grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INVALID_ARGUMENT}
    assert "memory is running out" in rig.log


def test_calls_that_never_send_their_request_hold_up_no_other(rig):
    unsent, call = queue.SimpleQueue(), rig.channel.stream_stream("/tokenloom.v1.InferenceService/Generate")
    silent = [call(iter(unsent.get, None), metadata=ADA) for _ in range(12)]
    for tenant in (ADA, BO):
        assert rig.inference.Generate(request(), metadata=tenant, timeout=30).choices
    for stream in silent:
        stream.cancel()
        unsent.put(None)


# gRPC by itself starts to cancel calls when a thousand wait.
@pytest.mark.parametrize("count", [1800, pytest.param(5000, marks=pytest.mark.large)])
def test_thousands_of_calls_at_once_are_answered_or_overloaded(rig, count):
    async def one(generate):
        try:
            await generate(request(max_tokens=1), metadata=ADA, timeout=300)
        except grpc.RpcError as error:
            return error_info(error).reason or error.code().name
        return "OK"

    async def flood():
        async with grpc.aio.insecure_channel(rig.address) as channel:
            generate = inference_pb2_grpc.InferenceServiceStub(channel).Generate
            return await asyncio.gather(*(one(generate) for _ in range(count)))

    found = collections.Counter(asyncio.run(flood()))
    assert found["OK"] >= 500 and found.keys() <= {"OK", "OVERLOADED"}


def test_unread_log_probabilities_are_bounded_by_bytes(rig):
    asked = request(max_tokens=None, n=256, logprobs=64, stopping={"ignore_eos": True}, request_id="unread")
    with grpc.insecure_channel(rig.address, SMALL_WINDOW) as channel:
        stream = inference_pb2_grpc.InferenceServiceStub(channel).GenerateStream(asked, metadata=ADA)
        assert len(next(stream).choices[0].logprobs[0].top) == 64

        def paused():
            sequences = [each for each in rig.executor.running if each.work.request_id == "unread"]
            return all(each.length == each.credit for each in sequences) and sequences

        assert max(each.length for each in wait_until(paused)) <= 8
        stream.cancel()


def test_answers_count_against_the_budget_and_leave_other_tenants_room(rig):
    """Each answer would be 2048 vectors of 4096 floats."""
    rig.executor.answering, large = False, pb.EmbedRequest(inputs=[{"tokens": {"ids": [4]}}] * 2048)
    asked = len(rig.executor.questions)
    first = rig.inference.Embed.future(large, metadata=ADA)
    wait_until(lambda: len(rig.executor.questions) > asked)
    assert refusal(rig.inference.Embed, large, metadata=ADA)[0] == ("RESOURCE_EXHAUSTED", "OVERLOADED")
    second = rig.inference.Embed.future(large, metadata=BO)
    wait_until(lambda: len(rig.executor.questions) > asked + 1)
    assert rig.inference.Generate(request(), metadata=ADA).choices
    first.cancel(), second.cancel()
    wait_until(lambda: not rig.executor.owed)


def test_a_session_is_read_only_as_far_as_its_responses_would_fit(rig):
    rig.executor.answering, before = False, len(rig.executor.session_requests)
    wide = {"handles": range(512)}
    requests = [session_pb2.OpenRequest(id=number, read_embeddings=wide) for number in range(1, 9)]
    stream = session_pb2_grpc.SessionServiceStub(rig.channel).Open(iter(requests), metadata=ADA, timeout=60)
    wait_until(lambda: len(rig.executor.session_requests) - before == 4)
    assert 32 << 20 < rig.held() < 33 << 20
    rig.executor.answering = True
    assert len(list(stream)) == 8


def test_no_tenant_and_no_crowd_of_large_calls_takes_the_whole_budget():
    shared = budget.ByteBudget()

    def fill(tenant, size):
        with pytest.raises(RequestError, match="no room"):
            while True:
                budget.Holding(shared, tenant).grow(size)
        return shared.held / budget.BUDGET_BYTES

    shares = [fill("ada", 1 << 20), fill("bo", 1 << 20), fill("cy", 1 << 20), fill("cy", 1 << 16)]
    assert shares == [9 / 16, 3 / 4, 3 / 4, 1]
    budget.Holding(shared, "operator").grow(100)


def test_slow_arrivals_give_way_but_the_oldest_keep_their_places():
    async def run():
        arrivals, arrived = Arrivals(4), asyncio.Event()
        slow = [asyncio.create_task(arrivals.read("ada", arrived.wait)) for _ in range(4)]
        await asyncio.sleep(0)
        await arrivals.read("bo", lambda: asyncio.sleep(0))
        arrived.set()
        return [getattr(end, "reason", end) for end in await asyncio.gather(*slow, return_exceptions=True)]

    assert asyncio.run(run()) == [True, True, "OVERLOADED", "OVERLOADED"]


def test_a_tenants_own_long_prompts_from_far_away_take_turns_and_none_is_refused():
    async def run():
        arrivals = Arrivals(4)
        return await asyncio.gather(
            *(arrivals.read("ada", lambda: asyncio.sleep(0.2, "OK")) for _ in range(5))
        )

    assert asyncio.run(run()) == ["OK"] * 5


def test_when_memory_runs_out_the_tenant_with_the_most_sessions_loses_its_newer_ones():
    async def run():
        reads, arrived = SessionReads(), asyncio.Event()
        waiting = [asyncio.create_task(reads.read(tenant, arrived.wait)) for tenant in ["ada"] * 4 + ["bo"]]
        await asyncio.sleep(0)
        reads.shed()
        await asyncio.wait(waiting[2:4])
        arrived.set()
        return [getattr(end, "reason", end) for end in await asyncio.gather(*waiting, return_exceptions=True)]

    assert asyncio.run(run()) == [True, True, "OVERLOADED", "OVERLOADED", True]
