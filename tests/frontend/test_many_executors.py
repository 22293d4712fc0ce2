import contextlib
import os
import shutil
import subprocess

import grpc
import pytest
from google.rpc import code_pb2
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.calls import all_stats, join, read_all, refusal, request
from tests.support.processes import free_port, wait_until
from tests.support.scripted_executor import HOLD, ScriptedExecutor, drawn, frontend
from tokenloom.v1 import admin_pb2, session_pb2, session_pb2_grpc
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError

# Stands in for the name server, in the frontend's process.
NAME_SERVER = """
import os, pathlib, socket
real = socket.getaddrinfo
def getaddrinfo(host, *rest, **options):
    if host != "executors.test":
        return real(host, *rest, **options)
    hosts = pathlib.Path(os.environ["ADDRESSES"]).read_text().split()
    if not hosts:
        raise socket.gaierror("no such name")
    return [entry for host in hosts for entry in real(host, *rest, **options)]
socket.getaddrinfo = getaddrinfo
"""


def ready_addresses(service):
    return {stats.address for stats in all_stats(service) if stats.ready}


@pytest.fixture(scope="module")
def _trio(tiny_model):
    with contextlib.ExitStack() as stack:
        executors = [stack.enter_context(ScriptedExecutor()) for _ in range(3)]
        for executor in executors:
            executor.scripts = executors[0].scripts
        yield (
            stack.enter_context(frontend(tiny_model, executors, "--max-resubmissions", 1)).wait_ready(),
            executors,
        )


@pytest.fixture
def trio(_trio):
    service, executors = _trio
    wait_until(lambda: len(ready_addresses(service)) == 3)
    yield _trio
    for executor in executors:
        for record in (executor.scripts, executor.generations, executor.questions, executor.orders):
            record.clear()
        executor.answering, executor.admin_error = True, None
    assert "Traceback" not in service.log


def busy(executors):
    return wait_until(lambda: next((executor for executor in executors if executor.running), None))


def test_open_choices_resume_elsewhere_from_their_output(trio):
    service, executors = trio
    executors[0].scripts["moved"] = [[2], [*drawn(1, 1, 3), HOLD]]
    stream = service.inference.GenerateStream(request(n=2, request_id="moved"))
    first = busy(executors)
    wait_until(lambda: [sequence.length for sequence in first.running] == [3])
    first.drop_links()
    (resumed,) = wait_until(lambda: [g for e in executors for g in e.generations if g.sequences[0].output])
    executors[0].scripts.clear()

    assert resumed.prompt == [5, 6, 7]
    assert [(sequence.choice, sequence.output) for sequence in resumed.sequences] == [(1, drawn(1, 1, 3))]
    whole = join(list(stream))
    assert [choice.token_ids for choice in whole.choices] == [[2], drawn(1, 1, 8)]
    assert whole.usage == pb.Usage(prompt_tokens=3, completion_tokens=9, cached_tokens=1)


def test_a_request_that_kills_executors_is_given_up_on(trio):
    service, executors = trio
    executors[0].scripts["poison"] = [[50, HOLD]]
    stream = service.inference.GenerateStream(request(request_id="poison"))
    first = next(stream)
    victim = busy(executors)
    victim.drop_links()
    busy([executor for executor in executors if executor is not victim]).drop_links()
    messages, reason = read_all(stream, [first])
    assert (reason, join(messages).choices[0].token_ids) == ("EXECUTOR_LOST", [50])
    assert sum(len(executor.generations) for executor in executors) == 2


def test_a_scoring_is_asked_again_of_another_executor(trio):
    service, executors = trio
    for executor in executors:
        executor.answering = False
    call = service.inference.Score.future(
        pb.ScoreRequest(prompt={"text": "a"}, continuations=[{"text": "b"}])
    )
    (first,) = wait_until(lambda: [executor for executor in executors if executor.questions])
    first.drop_links()
    for executor in executors:
        executor.answering = executor is not first
    assert call.result().results[0].tokens[0].piece == b"b"


def test_a_draining_executor_finishes_its_work_and_gets_no_more(trio):
    service, executors = trio
    executors[0].scripts["last"] = [[HOLD]]
    call = service.inference.Generate.future(request(request_id="last"))
    draining = busy(executors)
    draining.announce(executor_pb2.LinkResponse(draining=True))
    wait_until(lambda: draining.address not in ready_addresses(service))
    for _ in range(6):
        service.inference.Generate(request())
    executors[0].scripts.clear()
    assert call.result().choices and sum(len(executor.generations) for executor in executors) == 7
    assert len(draining.generations) == 1
    draining.drop_links()


def test_a_prefix_stays_with_its_executor_until_that_is_much_busier(trio):
    service, executors = trio
    for tail in range(4):
        for prefix in range(6):
            # All share an opening, as chats do.
            service.inference.Generate(request([9] * 32 + [10 + prefix] * 200 + [20 + tail] * 9, 1))
    homes = [{work.prompt[40] for work in executor.generations} for executor in executors]
    assert [len(prefixes) for prefixes in homes] == [2, 2, 2]

    executors[0].scripts["hot"] = [[HOLD]]
    calls = [
        service.inference.Generate.future(request([9] * 32 + [10] * 200, request_id="hot")) for _ in range(60)
    ]
    wait_until(lambda: sum(len(executor.running) for executor in executors) == 60)
    assert min(len(executor.running) for executor in executors) >= 10
    executors[0].scripts.clear()
    assert all(call.result().choices for call in calls)


def test_admin_calls_reach_every_executor(trio):
    service, executors = trio
    admin, derive = service.admin, admin_pb2.DeriveAdapterRequest(base="a", name="b", seeds=[1], weights=[1])
    admin.ClearPrefixCache(admin_pb2.ClearPrefixCacheRequest())
    admin.DeriveAdapter(derive)
    for executor in executors[:2]:
        executor.admin_error = RequestError("SESSION", "no such session")
    executors[2].admin_error = None
    admin.CloseSession(close := admin_pb2.CloseSessionRequest(id="s"))
    for executor in executors:
        kinds = [order.WhichOneof("kind") for order in executor.orders]
        assert kinds == ["clear_prefix_cache", "derive_adapter", "close_session"]

    executors[2].admin_error = executors[0].admin_error
    assert refusal(admin.CloseSession, close)[0] == ("NOT_FOUND", "SESSION")
    executors[0].admin_error = executors[1].admin_error = None
    executors[2].admin_error = RequestError("ADAPTER", "it holds other weights", code_pb2.ALREADY_EXISTS)
    assert refusal(admin.DeriveAdapter, derive)[0] == ("ALREADY_EXISTS", "ADAPTER")
    derive.weights.append(1)
    assert refusal(admin.DeriveAdapter, derive)[0] == ("INVALID_ARGUMENT", "BAD_FIELD")


def test_a_session_starts_near_its_own_tenants_snapshot(trio):
    service, executors = trio
    for executor, tenant in zip(executors, ["another", "another", ""], strict=True):
        executor.snapshots.add((tenant, "shared"))
    start = session_pb2.OpenRequest(id=1, start={"near_snapshot": "shared"})
    assert len(list(session_pb2_grpc.SessionServiceStub(service.channel).Open(iter([start])))) == 1
    assert [len(executor.session_requests) for executor in executors] == [0, 0, 1]


def test_models_are_chosen_by_name(tiny_model, tmp_path):
    other = str(shutil.copytree(tiny_model, tmp_path / "other"))
    with (
        ScriptedExecutor() as first,
        ScriptedExecutor(context_length=64) as second,
        frontend(tiny_model, [first, f"{other}={second.address}"]) as service,
    ):
        wait_until(lambda: len(ready_addresses(service.wait_ready())) == 2)
        models = service.inference.ListModels(pb.ListModelsRequest()).models
        assert [(model.name, model.context_length) for model in models] == [
            (str(tiny_model), 512),
            (other, 64),
        ]
        assert service.inference.Generate(request(model=other)).model == other
        assert (len(first.generations), len(second.generations)) == (0, 1)
        assert refusal(service.inference.Generate, request())[0] == ("INVALID_ARGUMENT", "BAD_FIELD")

        second.stop()
        check = health_pb2_grpc.HealthStub(service.channel).Check
        not_serving = health_pb2.HealthCheckResponse.NOT_SERVING
        wait_until(lambda: check(health_pb2.HealthCheckRequest(service=other)).status == not_serving)
        assert refusal(service.inference.Generate, request(model=other))[0][1] == "NOT_READY"
        assert service.health() == "SERVING" and service.inference.Generate(request(model=str(tiny_model)))


def test_a_refusal_for_one_model_does_not_stop_a_frontend_that_serves_another(executor, tiny_model, tmp_path):
    other, port = shutil.copytree(tiny_model, tmp_path / "other"), free_port()
    with frontend(tiny_model, [executor, f"{other}=127.0.0.1:{port}"]) as service:
        service.wait_ready()
        with ScriptedExecutor(port=port, refusal=(StatusCode.FAILED_PRECONDITION, "it is the wrong one")):
            wait_until(lambda: "it is the wrong one" in service.log)
            with pytest.raises(subprocess.TimeoutExpired):
                service.process.wait(2)
            assert service.inference.Generate(request(model=str(tiny_model))).choices


def test_a_name_is_followed_as_its_addresses_change(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NAME_SERVER)
    addresses = tmp_path / "addresses"
    addresses.write_text("127.0.0.1")
    env = {"PYTHONPATH": str(tmp_path), "ADDRESSES": os.fspath(addresses)}
    with (
        ScriptedExecutor() as old,
        ScriptedExecutor("127.0.0.2", old.port) as new,
        frontend(tiny_model, [f"executors.test:{old.port}"], env=env) as service,
    ):
        old.scripts["long"] = [[HOLD]]
        call = service.wait_ready().inference.Generate.future(request(request_id="long"))
        busy([old])
        addresses.write_text("")
        wait_until(lambda: "doesn't resolve" in service.log)
        assert ready_addresses(service) == {old.address}

        addresses.write_text("127.0.0.2")
        wait_until(lambda: ready_addresses(service) == {new.address})
        service.inference.Generate(request())
        old.obeying.clear()
        order = service.admin.ClearPrefixCache.future(admin_pb2.ClearPrefixCacheRequest(), timeout=30)
        wait_until(lambda: old.orders)
        old.scripts.clear()
        assert call.result().choices and (len(old.generations), len(new.generations)) == (1, 1)
        # The order is all that the old one has left, and it outlasts the next lookups.
        with pytest.raises(grpc.FutureTimeoutError):
            order.result(2.5)
        old.obeying.set()
        assert order.code() == StatusCode.OK
        wait_until(lambda: len(all_stats(service)) == 1)
        assert "Traceback" not in service.log
