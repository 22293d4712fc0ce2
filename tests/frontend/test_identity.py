"""A request starts and ends on one set of weights."""

import contextlib

import pytest

from tests.support.calls import all_stats, join, read_all, request
from tests.support.processes import free_port, wait_until
from tests.support.scripted_executor import HOLD, ScriptedExecutor, drawn, frontend
from tokenloom.v1 import inference_pb2 as pb

TEXT = {"text": "the fox"}
START = [50, 51]


class Fleet(contextlib.ExitStack):
    """Three addresses of one frontend, at which a test starts the executors that it needs."""

    def __init__(self, service, ports):
        super().__init__()
        self.service, self._ports = service, ports

    def start(self, place, fingerprint, arithmetic="cpu", script=None):
        executor = ScriptedExecutor(port=self._ports[place], fingerprint=fingerprint, arithmetic=arithmetic)
        executor.scripts["moved"] = [script or []]
        self.callback(self.stop, executor)
        wait_until(lambda: executor.address in self._ready())
        return executor

    def stop(self, executor):
        executor.stop()
        wait_until(lambda: executor.address not in self._ready())

    def replace(self, executor, fingerprint):
        self.stop(executor)
        return self.start(self._ports.index(executor.port), fingerprint)

    def stream(self):
        """One that has written START, and its messages so far."""
        stream, messages = self.service.inference.GenerateStream(request(request_id="moved"), timeout=120), []
        while not messages or len(join(messages).choices[0].token_ids) < len(START):
            messages.append(next(stream))
        return stream, messages

    def _ready(self):
        return [stats.address for stats in all_stats(self.service) if stats.ready]


@pytest.fixture(scope="module")
def _frontend(tiny_model):
    ports = [free_port() for _ in range(3)]
    # So long that a request which waits for nothing would outlast its deadline.
    with frontend(tiny_model, [f"127.0.0.1:{port}" for port in ports], "--failover-seconds", 600) as service:
        wait_until(service.health, 120)
        yield service, ports
        assert "Traceback" not in service.log


@pytest.fixture
def fleet(_frontend):
    with Fleet(*_frontend) as fleet:
        yield fleet


def test_every_response_and_the_model_name_the_weights(fleet):
    calls = fleet.service.inference
    fleet.start(0, "fp_old")
    assert {
        calls.Generate(request()).fingerprint,
        next(calls.GenerateStream(request())).fingerprint,
        calls.Score(pb.ScoreRequest(prompt=TEXT, continuations=[TEXT])).fingerprint,
        calls.Embed(pb.EmbedRequest(inputs=[TEXT])).fingerprint,
    } == {"fp_old"}
    fleet.start(1, "fp_new"), fleet.start(2, "fp_new", "cuda")
    assert calls.ListModels(pb.ListModelsRequest()).models[0].fingerprints == ["fp_new", "fp_old"]


def test_an_answer_is_never_finished_by_other_weights(fleet):
    old = fleet.start(0, "fp_old", script=[*START, HOLD])
    stream, first = fleet.stream()
    others = [fleet.start(1, "fp_new"), fleet.start(2, "fp_new"), fleet.replace(old, "fp_new")]
    messages, reason = read_all(stream, first)
    (choice,) = join(messages).choices
    assert (stream.code().name, reason) == ("UNAVAILABLE", "EXECUTOR_LOST") and "fp_old" in stream.details()
    assert (choice.token_ids, choice.finish_reason) == (START, pb.FINISH_REASON_ERROR)
    assert not any(other.generations for other in others)


def test_an_answer_waits_for_its_own_weights_to_come_back(fleet):
    old = fleet.start(0, "fp_old", script=[*START, HOLD])
    stream, first = fleet.stream()
    others = [fleet.start(1, "fp_new"), fleet.start(2, "fp_new")]
    fleet.replace(old, "fp_old")
    messages, reason = read_all(stream, first)
    assert reason is None and join(messages).choices[0].token_ids == START + drawn(1, 0, 8)[2:]
    assert not any(other.generations for other in others)


def test_failover_prefers_the_same_arithmetic_and_crosses_it_if_it_must(fleet):
    first = fleet.start(0, "fp_old", script=[*START, HOLD])
    streams = [fleet.stream() for _ in range(4)]
    unlike = fleet.start(1, "fp_old", "cuda")
    like = fleet.start(2, "fp_old", script=[*START, HOLD])
    fleet.stop(first)
    wait_until(lambda: len(like.running) == 4)
    fleet.stop(like)
    assert [read_all(*stream)[1] for stream in streams] == [None] * 4 and len(unlike.generations) == 4


def test_work_that_has_no_output_yet_starts_again_on_any_weights(fleet):
    old, calls = fleet.start(0, "fp_old", script=[HOLD]), fleet.service.inference
    old.answering = False
    waiting = [
        calls.Generate.future(request(request_id="moved"), timeout=120),
        calls.Embed.future(pb.EmbedRequest(inputs=[TEXT]), timeout=120),
    ]
    wait_until(lambda: old.running and old.questions)
    fleet.replace(old, "fp_new")
    assert [call.result().fingerprint for call in waiting] == ["fp_new"] * 2
