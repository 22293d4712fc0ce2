"""Real executors, stopped in the middle of a stream."""

import contextlib
import re
import signal

import grpc
import pytest

from tests.support.calls import SMALL_WINDOW, all_stats, join, read_all, refusal, request
from tests.support.processes import Service, wait_until
from tests.support.scripted_executor import frontend
from tests.support.tiny_models import write_model
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1 import inference_pb2_grpc

# Longer than the credit that an unread stream can earn, so it is still running when its executor is stopped.
LONG = request(
    "the quick brown fox",
    900,
    7,
    {"frequency_penalty": 0.3},
    {"ignore_eos": True},
    n=2,
    logprobs=20,
    request_id="long",
)
# Its grammar counts, so an executor that took it up at any other place would write something else.
PATTERN = "<([a-e][0-9]){400}>"
CONSTRAINED = request("the quick brown fox", 900, 7, n=2, logprobs=20, constraint={"regex": PATTERN})


@contextlib.contextmanager
def paused_stream(service, message=LONG):
    """Gives a function that reads the stream to its end."""
    with grpc.insecure_channel(service.address, SMALL_WINDOW) as channel:
        stream = inference_pb2_grpc.InferenceServiceStub(channel).GenerateStream(message, timeout=200)
        first = next(stream)

        def finish():
            messages, reason = read_all(stream, [first])
            return join(messages), reason

        yield finish


def holder(service, executors):
    (address,) = (stats.address for stats in all_stats(service) if stats.held_pages)
    return next(executor for executor in executors if executor.address == address)


def wait_for_ready(service, count):
    wait_until(lambda: sum(stats.ready for stats in all_stats(service)) == count, 240)


def assert_same(whole, reason, undisturbed):
    assert reason is None and whole.choices == undisturbed.choices
    assert whole.usage.completion_tokens == undisturbed.usage.completion_tokens


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1024)


@pytest.fixture(scope="module")
def executors(model):
    """A list that tests may replace dead executors in."""
    with contextlib.ExitStack() as stack:

        class Executors(list):
            def start(self, port=None):
                self.append(
                    stack.enter_context(
                        Service("executor", model, "--kv-pages", 256, "--threads", 1, port=port)
                    )
                )

        started = Executors()
        started.start()
        started.start()
        yield started


@pytest.fixture(scope="module")
def service(model, executors):
    flags = ["--executor-timeout-seconds", 3, "--failover-seconds", 200]
    with frontend(model, executors, *flags) as started:
        wait_for_ready(started.wait_ready(), 2)
        yield started
        assert "Traceback" not in started.log


@pytest.fixture(scope="module")
def undisturbed(service):
    return service.inference.Generate(LONG)


def test_a_stream_goes_on_from_another_executor_when_its_own_freezes(service, executors, undisturbed):
    with paused_stream(service) as finish:
        frozen = holder(service, executors)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            assert_same(*finish(), undisturbed)
        finally:
            frozen.process.send_signal(signal.SIGCONT)
    assert "resubmitting" in service.log
    wait_for_ready(service, 2)
    wait_until(lambda: not any(stats.held_pages for stats in all_stats(service)))


def test_each_choice_keeps_its_place_in_a_constraint_when_its_executor_is_killed(service, executors):
    undisturbed = service.inference.Generate(CONSTRAINED)
    wait_until(lambda: not any(stats.held_pages for stats in all_stats(service)))
    moves = service.log.count("resubmitting")
    with paused_stream(service, CONSTRAINED) as finish:
        killed = holder(service, executors)
        killed.process.kill()
        killed.process.wait()
        executors.remove(killed)
        executors.start(killed.port)
        whole, reason = finish()
    wait_for_ready(service, 2)
    assert service.log.count("resubmitting") > moves
    assert_same(whole, reason, undisturbed)
    for choice in whole.choices:
        assert choice.finish_reason == pb.FINISH_REASON_STOP and re.fullmatch(PATTERN, choice.text)


def test_a_dead_frontends_work_is_dropped_and_anothers_is_not(model, service, executors, undisturbed):
    with frontend(model, executors) as doomed, paused_stream(service) as finish:
        with paused_stream(doomed.wait_ready()):
            doomed.process.kill()
            doomed.process.wait()
        assert_same(*finish(), undisturbed)
    wait_until(lambda: not any(stats.held_pages or stats.running for stats in all_stats(service)))


def test_streams_outlive_a_drained_executor_and_then_a_killed_one(model, service, executors, undisturbed):
    with paused_stream(service) as finish:
        drained = holder(service, executors)
        drained.process.terminate()
        wait_for_ready(service, 1)
        moves = service.log.count("resubmitting")
        assert_same(*finish(), undisturbed)
        assert drained.process.wait(60) == 0 and "Traceback" not in drained.log
        assert service.log.count("resubmitting") == moves
        executors.remove(drained)

    with (
        frontend(model, executors, "--failover-seconds", 0.2) as impatient,
        paused_stream(impatient.wait_ready()) as finish_impatient,
        paused_stream(service) as finish,
    ):
        killed = executors.pop()
        killed.process.kill()
        killed.process.wait()
        partial, reason = finish_impatient()
        assert reason == "EXECUTOR_LOST" and 0 < partial.usage.completion_tokens < 1800
        for part, whole in zip(partial.choices, undisturbed.choices, strict=True):
            assert part.finish_reason == pb.FINISH_REASON_ERROR
            assert part.token_ids == whole.token_ids[: len(part.token_ids)]
        assert impatient.health() == "NOT_SERVING"
        assert refusal(impatient.inference.Generate, LONG)[0] == ("UNAVAILABLE", "NOT_READY")

        executors.start(killed.port)
        assert_same(*finish(), undisturbed)
