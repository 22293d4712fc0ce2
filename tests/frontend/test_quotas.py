"""[limits.TENANT], metering and reloads of the auth file, through a real frontend."""

import json
import queue
import signal

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tests.support.calls import bearer, error_info, read_all, refusal, request, scrape, total
from tests.support.processes import free_port, wait_until
from tests.support.scripted_executor import HOLD, QUEUE_SECONDS, ScriptedExecutor, frontend
from tokenloom.v1 import common_pb2, session_pb2, session_pb2_grpc
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core import tenants

NAMES = ["free", "heavy", "few", "slow", "rush", "chatty", "humble", "metered", "refunded"]
# Each tenant's token is its name.
TENANTS = "[tenants]\n" + "".join(f'{name} = ["{name}"]\n' for name in NAMES)
LIMITS = """
[limits]
heavy = { weight = 2.5, session_pages = 40 }
few = { max_requests = 2 }
slow = { tokens_per_minute = 6 }
rush = { tokens_per_minute = 6 }
chatty = { tokens_per_minute = 6 }
refunded = { tokens_per_minute = 6 }
humble = { max_priority = "low", adapters = ["ours"] }
"""
IDS = {"tokens": {"ids": [4] * 30}}
SCORE, EMBED = pb.ScoreRequest(prompt=IDS, continuations=[IDS]), pb.EmbedRequest(inputs=[IDS])
FORWARD = {"inputs": [IDS, {"last_sampled": True}], "outputs": [{"sample": {}}, {"distribution": {}}]}


@pytest.fixture(scope="module")
def rig(tiny_model, tmp_path_factory):
    path, port = tmp_path_factory.mktemp("quotas") / "auth.toml", free_port()
    path.write_text(TENANTS + LIMITS)
    flags = ["--auth-file", path, "--metrics-port", port, "--log-format", "json"]
    with ScriptedExecutor() as executor, frontend(tiny_model, [executor], *flags) as service:
        service.executor, service.auth_file, service.metrics_port = executor, path, port
        yield service.wait_ready()
        assert "Traceback" not in service.log


def session(rig, tenant, *commands):
    requests = [session_pb2.OpenRequest(id=number, **command) for number, command in enumerate(commands, 1)]
    stub = session_pb2_grpc.SessionServiceStub(rig.channel)
    return [response.failure for response in stub.Open(iter(requests), metadata=bearer(tenant), timeout=60)]


def retry_seconds(error):
    info = error_details_pb2.RetryInfo()
    assert any(detail.Unpack(info) for detail in rpc_status.from_call(error).details)
    return info.retry_delay.ToTimedelta().total_seconds()


def reload(rig, content):
    rig.auth_file.write_text(content)
    before = rig.log.count('"reloaded"')
    rig.process.send_signal(signal.SIGHUP)
    wait_until(lambda: rig.log.count('"reloaded"') > before)


def test_all_work_tells_the_executor_its_tenant(rig):
    calls, executor, heavy = rig.inference, rig.executor, bearer("heavy")
    calls.Generate(request(), metadata=heavy), calls.Score(SCORE, metadata=heavy)
    calls.Embed(EMBED, metadata=heavy), session(rig, "heavy", {"start": {}})
    for work in (executor.generations[-1], *executor.questions[-2:], executor.new_sessions[-1]):
        assert (work.tenant.name, work.tenant.weight, work.tenant.session_pages) == ("heavy", 2.5, 40)
    calls.Generate(request(), metadata=bearer("free"))
    assert not executor.generations[-1].tenant.HasField("session_pages")


def test_max_requests_limits_only_its_own_tenant_and_only_while_they_run(rig):
    rig.executor.scripts["held"] = [[50, HOLD]]
    held = [rig.inference.GenerateStream(request(request_id="held"), metadata=bearer("few")) for _ in "ab"]
    assert all(next(stream) for stream in held)
    outcome, error = refusal(rig.inference.Generate, request(), metadata=bearer("few"))
    assert outcome == ("RESOURCE_EXHAUSTED", "QUOTA") and retry_seconds(error) > 0
    assert rig.inference.Generate(request(), metadata=bearer("free")).choices
    rig.executor.scripts.clear()
    assert [read_all(stream)[1] for stream in held] == [None, None]
    assert rig.inference.Generate(request(), metadata=bearer("few")).choices


def test_a_spent_token_quota_refuses_all_work_and_says_for_how_long(rig):
    slow = bearer("slow")
    assert rig.inference.Generate(request(max_tokens=102), metadata=slow).usage.completion_tokens == 102
    for method, asked in [("Generate", request()), ("Score", SCORE), ("Embed", EMBED)]:
        outcome, error = refusal(getattr(rig.inference, method), asked, metadata=slow)
        # It is 100 tokens short of having one, at ten seconds each.
        assert outcome == ("RESOURCE_EXHAUSTED", "QUOTA") and 900 < retry_seconds(error) <= 1000
        assert error_info(error).metadata["quota"] == "tokens_per_minute"
    with pytest.raises(grpc.RpcError, match="6 tokens a minute"):
        session(rig, "slow", {"start": {}})
    assert rig.inference.Tokenize(pb.TokenizeRequest(prompt=IDS), metadata=slow).token_ids


def test_calls_that_come_together_do_not_all_pass_the_quota(rig):
    calls = [rig.inference.Generate.future(request([4] * 30), metadata=bearer("rush")) for _ in range(20)]
    assert sorted(call.code().name for call in calls) == ["OK"] + ["RESOURCE_EXHAUSTED"] * 19


def test_a_call_that_fails_before_any_output_costs_nothing(rig):
    rig.executor.scripts["refused"], tenant = [[RequestError("ADAPTER", "there is none")]], bearer("refunded")
    for _ in range(2):
        asked = request([4] * 30, request_id="refused")
        assert refusal(rig.inference.Generate, asked, metadata=tenant)[0][1] == "ADAPTER"
    assert total(scrape(rig.metrics_port), "prompt_tokens_total", tenant="refunded") == 0


def test_a_quota_is_earned_back_evenly_and_never_saved_up(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(tenants, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    account = tenants.Account("ada")
    account.set_limits(tenants.TenantLimits(tokens_per_minute=600))
    now[0] += 3600
    account.spend(699)
    with pytest.raises(RequestError) as caught:
        account.check_tokens()
    assert caught.value.retry_seconds == 10
    now[0] += 9.9
    with pytest.raises(RequestError):
        account.check_tokens()
    now[0] += 0.11
    account.check_tokens()


def test_a_session_over_its_quota_loses_the_request_and_not_the_session(rig):
    failures = session(rig, "chatty", {"forward": FORWARD}, {"forward": FORWARD}, {"resume_queue": {}})
    assert [failure.reason for failure in failures] == ["", "QUOTA", ""]
    assert float(failures[1].metadata["retry_seconds"]) > 0


def test_a_priority_or_adapter_that_is_not_allowed_is_refused(rig):
    humble, normal, theirs = bearer("humble"), common_pb2.PRIORITY_NORMAL, {"name": "theirs"}
    for method, asked, field in [
        ("Generate", request(priority=normal), "priority"),
        ("Generate", request(adapter=theirs), "adapter.name"),
        ("Score", pb.ScoreRequest(prompt=IDS, continuations=[IDS], priority=normal), "priority"),
        ("Score", pb.ScoreRequest(prompt=IDS, continuations=[IDS], adapter=theirs), "adapter.name"),
        ("Embed", pb.EmbedRequest(inputs=[IDS], priority=normal), "priority"),
    ]:
        outcome, error = refusal(getattr(rig.inference, method), asked, metadata=humble)
        assert (*outcome, error_info(error).metadata["field"]) == ("PERMISSION_DENIED", "NOT_ALLOWED", field)
    commands = [{"forward": {"adapter": theirs}}, {"forward": {}, "priority": normal}, {"forward": {}}]
    assert [each.reason for each in session(rig, "humble", *commands)] == ["NOT_ALLOWED", "NOT_ALLOWED", ""]

    rig.inference.Generate(request(adapter={"name": "ours"}), metadata=humble)
    sent = rig.executor.generations[-1], rig.executor.session_requests[-1].request
    assert [work.priority for work in sent] == [common_pb2.PRIORITY_LOW] * 2
    rig.executor.adapters[:] = ["ours", "theirs"]
    assert rig.inference.ListModels(pb.ListModelsRequest(), metadata=humble).models[0].adapters == ["ours"]


def test_tokens_of_every_kind_of_work_are_counted_for_their_tenant(rig):
    def counts():
        samples = scrape(rig.metrics_port)
        return [total(samples, f"{kind}_tokens_total", tenant="metered") for kind in ("prompt", "completion")]

    metered = bearer("metered")
    assert any(sample.labels.get("tenant") == "metered" for sample in scrape(rig.metrics_port))
    rig.inference.Generate(request(n=2), metadata=metered)
    assert counts() == [3, 16]
    rig.inference.Score(SCORE, metadata=metered), rig.inference.Embed(EMBED, metadata=metered)
    assert counts() == [63, 46]
    session(rig, "metered", {"forward": FORWARD})
    assert counts() == [93, 47]


def test_a_request_has_one_log_line_with_all_that_billing_needs(rig, tiny_model):
    rig.inference.Generate(request(request_id="logged", adapter={"name": "ours"}), metadata=bearer("free"))
    (line,) = [json.loads(line) for line in rig.log.splitlines() if '"logged"' in line]
    expected = {"tenant": "free", "model": str(tiny_model), "fingerprint": "fp_a", "adapter": "ours"}
    expected |= {"executor": rig.executor.address, "queue_seconds": QUEUE_SECONDS, "finish_reason": "length"}
    expected |= {"prompt_tokens": 3, "cached_tokens": 1, "completion_tokens": 8, "outcome": "OK"}
    assert expected.items() <= line.items() and 0 < line["first_token_seconds"] <= line["seconds"]


def test_sighup_reloads_tokens_and_limits_and_a_broken_file_changes_nothing(rig):
    generate, requests = rig.inference.Generate, queue.SimpleQueue()
    rig.executor.scripts["across"] = [[50, HOLD]]
    across = rig.inference.GenerateStream(request(request_id="across"), metadata=bearer("free"))
    stub = session_pb2_grpc.SessionServiceStub(rig.channel)
    opened = stub.Open(iter(requests.get, None), metadata=bearer("free"), timeout=60)
    requests.put(session_pb2.OpenRequest(id=1, start={}))
    assert next(across) and next(opened)

    changed = TENANTS.replace('["free"]', '["fresh"]') + 'new = ["new"]\n' + LIMITS
    changed += "new = { tokens_per_minute = 1 }\n"
    reload(rig, changed)
    assert generate(request(), metadata=bearer("new")).choices
    for content in (changed, changed + "[oops", ""):
        reload(rig, content)
        assert refusal(generate, request(), metadata=bearer("free"))[0][1] == "BAD_TOKEN"
        assert refusal(generate, request(), metadata=bearer("new"))[0][1] == "QUOTA"
        assert generate(request(), metadata=bearer("fresh")).choices
    assert "holds no token" in rig.log and "the old one stays in use" in rig.log

    rig.executor.scripts.clear()
    requests.put(session_pb2.OpenRequest(id=2, resume_queue={}))
    assert (read_all(across)[1], read_all(opened)) == (None, ([], "BAD_TOKEN"))
    requests.put(None)
    reload(rig, TENANTS + LIMITS)
