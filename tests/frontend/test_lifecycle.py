import queue
import signal
import socket

import grpc
import pytest

from tests.support.calls import SMALL_WINDOW, join, read_all, refusal, request
from tests.support.processes import free_port, wait_until
from tests.support.scripted_executor import HOLD, ScriptedExecutor, drawn, frontend
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1 import inference_pb2_grpc, session_pb2_grpc


def failure_line(service):
    """What a process that can't start leaves as its last line."""
    with service:
        assert service.process.wait(60) == 1
        assert "Traceback" not in service.log
        return service.log.splitlines()[-1]


def test_nothing_is_served_until_an_executor_is_ready(tiny_model):
    port = free_port()
    with frontend(tiny_model, [f"localhost:{port}"]) as service:
        assert wait_until(service.health) == "NOT_SERVING"
        assert refusal(service.inference.Generate, request())[0] == ("UNAVAILABLE", "NOT_READY")
        assert refusal(service.inference.ListModels, pb.ListModelsRequest())[0][1] == "NOT_READY"
        with ScriptedExecutor(port=port):
            assert service.wait_ready().inference.Generate(request()).choices
        wait_until(lambda: service.health() == "NOT_SERVING")
        assert refusal(service.inference.Generate, request())[0] == ("UNAVAILABLE", "NOT_READY")
        assert not service.stats().ready
        assert service.inference.Tokenize(pb.TokenizeRequest(prompt={"text": "the"})).token_ids


def test_a_port_in_use_stops_the_second_frontend(service, executor, tiny_model):
    assert f"port {service.port} is already in use" in failure_line(
        frontend(tiny_model, [executor], port=service.port)
    )
    assert service.inference.Generate(request()).choices
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is already" in failure_line(
            frontend(tiny_model, [executor], "--metrics-port", port)
        )


def test_a_frontend_that_cannot_work_stops_with_one_line(executor, tiny_model, tmp_path):
    assert "HOST:PORT" in failure_line(frontend(tiny_model, ["127.0.0.1"]))
    assert "tokenizer" in failure_line(frontend(tmp_path, [executor]))
    with ScriptedExecutor(refusal=(grpc.StatusCode.FAILED_PRECONDITION, "it serves another model")) as other:
        assert "it serves another model" in failure_line(frontend(tiny_model, [other]))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_open_streams_finish_and_exits_cleanly(executor, tiny_model, number):
    executor.scripts["open"] = [[*drawn(1, 0, 1), HOLD]]
    with frontend(tiny_model, [executor]) as service:
        stream, cancelled = (
            service.wait_ready().inference.GenerateStream(request(request_id="open")) for _ in "ab"
        )
        first, _ = next(stream), next(cancelled)
        cancelled.cancel()
        service.process.send_signal(number)
        wait_until(lambda: service.health() == "NOT_SERVING")
        assert refusal(service.inference.Generate, request())[0] == ("UNAVAILABLE", "DRAINING")
        executor.scripts.clear()
        messages, reason = read_all(stream, [first])
        assert reason is None and join(messages).choices[0].token_ids == drawn(1, 0, 8)
        assert service.process.wait(30) == 0
        assert "Traceback" not in service.log and "stopped" in service.log.splitlines()[-1]


def test_calls_that_outlast_the_drain_get_what_they_had_and_the_reason(executor, tiny_model):
    executor.scripts["stuck"] = [[50, HOLD]]
    with frontend(tiny_model, [executor], "--drain-seconds", 0.1) as service:
        # Like a call whose prompt is still being read, it has no work on an executor.
        unsent = queue.SimpleQueue()
        silent = session_pb2_grpc.SessionServiceStub(service.wait_ready().channel).Open(
            iter(unsent.get, None)
        )
        stream = service.inference.GenerateStream(request(request_id="stuck"))
        first = next(stream)
        service.process.terminate()
        messages, reason = read_all(stream, [first])
        (choice,) = join(messages).choices
        assert (reason, choice.token_ids, choice.finish_reason) == ("DRAINING", [50], pb.FINISH_REASON_ERROR)
        assert read_all(silent) == ([], "DRAINING")
        unsent.put(None)
        assert service.process.wait(30) == 0 and "Traceback" not in service.log


def test_a_client_may_ping_often_during_a_silent_call(service, executor):
    executor.scripts["silent"] = [[HOLD]]
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(service.address, options) as channel:
        call = inference_pb2_grpc.InferenceServiceStub(channel).Generate.future(request(request_id="silent"))
        # By default, a server hangs up at the third ping that comes too soon.
        with pytest.raises(grpc.FutureTimeoutError):
            call.result(timeout=5)
        executor.scripts.clear()
        assert call.result().choices


def test_a_reader_that_stops_pauses_only_itself_and_is_then_ended(tiny_model):
    flags = ["--slow-reader-seconds", 2, "--max-requests", 2]
    with (
        ScriptedExecutor(context_length=10**6) as executor,
        frontend(tiny_model, [executor], *flags) as service,
        grpc.insecure_channel(service.wait_ready().address, SMALL_WINDOW) as channel,
    ):
        # Only a stream's memory is bounded, whatever its length.
        outcome, error = refusal(service.inference.Generate, request(max_tokens=None, logprobs=20))
        assert outcome[1] == "BAD_FIELD" and "use GenerateStream" in error.details()

        stalled = inference_pb2_grpc.InferenceServiceStub(channel).GenerateStream(
            request(max_tokens=None, logprobs=20)
        )
        first = next(stalled)
        (sequence,) = executor.running
        wait_until(lambda: sequence.length == sequence.credit)
        assert (
            join(list(service.inference.GenerateStream(request(max_tokens=300)))).usage.completion_tokens
            == 300
        )
        wait_until(lambda: not executor.running)

        executor.scripts["both"] = [[50, HOLD]]
        both_places = [service.inference.GenerateStream(request(request_id="both")) for _ in range(2)]
        assert all(next(stream).choices for stream in both_places)
        messages, reason = read_all(stalled, [first])
        (choice,) = join(messages).choices
        assert (reason, choice.finish_reason) == ("SLOW_READER", pb.FINISH_REASON_ERROR)
        assert choice.token_ids == drawn(1, 0, sequence.length) and sequence.length < 2000
        for stream in both_places:
            stream.cancel()
