"""What gRPC's callers get, HTTP's get too."""

import http.client
import json
import re
import signal
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from tests.support.certificates import Authority
from tests.support.fake_service import closed_port
from tests.support.http_door import NAME, QUESTION, data_of, open_door
from tests.support.processes import free_port, wait_until
from tests.support.scripted_executor import HOLD, ScriptedExecutor, _Stream, drawn
from tests.support.text_models import write_sentencepiece_style
from tests.support.tools import ROOT
from tokenloom_cli.main import app
from tokenloom_common.failures import StartupError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.jobs.generation import WINDOW_TOKENS
from tokenloom_frontend.core.limits import ARRIVAL_SECONDS
from tokenloom_frontend.http.door import MAX_BODY_OBJECTS, MAX_BODY_VALUES
from tokenloom_frontend.http.origins import OriginGuard
from tokenloom_frontend.http.server import IDLE_SECONDS, MAX_HEADER_BYTES
from tokenloom_frontend.openai.completions import MAX_OPEN_PROMPTS
from tokenloom_frontend.openai.exchange import MAX_PROMPTS
from tokenloom_frontend.openai.logprobs import MAX_LOGPROBS
from tokenloom_frontend.text.limits import MAX_JSON_DEPTH

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": [5], "max_tokens": 8, "seed": 1, "return_token_ids": True}
AUTH_FILE = """
[tenants]
ada = ["ada-token"]
bo = ["bo-token"]
[limits.ada]
max_requests = 2
max_priority = "normal"
adapters = []
[limits.bo]
tokens_per_minute = 6
"""


def token_ids(events):
    return [token for event in events if "choices" in event for token in event["choices"][0]["token_ids"]]


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"prompt": [[5], [6]]}])
def test_a_client_that_leaves_frees_its_work(door, fields):
    headers = door.script([5, HOLD])
    with door.send_raw(COMPLETIONS, SHORT | fields, headers):
        wait_until(lambda: door.executor.running)
    wait_until(lambda: not door.executor.running)
    lines = wait_until(
        lambda: [line for line in door.service.log.splitlines() if headers["x-request-id"] in line]
    )
    assert "CANCELLED" in lines[0]


def test_only_allowed_web_pages_may_call(door):
    before = len(door.executor.generations)
    for origin in (
        "https://example.com",
        "null",
        "http://localhost.example.com",
        "http://127.0.0.1.example.com:80",
    ):
        headers = {"origin": origin, "content-type": "text/plain"}
        refused = door.http.post(COMPLETIONS, content=json.dumps(SHORT), headers=headers)
        assert refused.status_code == 403 and "--allow-origin" in refused.json()["error"]["message"]
    assert len(door.executor.generations) == before
    for origin in "http://localhost", "http://127.0.0.1:5173":
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        for response in (
            door.http.options(COMPLETIONS, headers={"origin": origin, **asking}),
            door.http.post(COMPLETIONS, json=SHORT | {"stream": True}, headers={"origin": origin}),
        ):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    ("allowed", "admitted"),
    [([], False), (["*"], True), (["https://*.Example.com/"], True), (["https://example.com"], False)],
)
def test_an_allowed_origin_may_have_wildcards(allowed, admitted):
    assert OriginGuard(None, allowed).is_allowed_origin("https://chat.example.com") == admitted


def test_a_refused_body_is_logged_under_the_id_in_its_answer(door):
    request_id = door.http.post(COMPLETIONS, content=b"{").headers["x-request-id"]
    wait_until(lambda: request_id in door.service.log)


def test_the_gateways_gauges_follow_the_executors(door):
    stats = door.executor.stats.stats
    stats.running, stats.waiting, stats.held_pages, stats.cached_pages = 3, 5, 16, 40
    expected = {"num_requests_running": 3, "num_requests_waiting": 5, "kv_cache_usage_perc": 0.25}
    wait_until(lambda: samples(door.http.get("/metrics").text)["vllm:num_requests_running",])
    found = samples(door.http.get("/metrics").text)
    assert {name: found[f"vllm:{name}",] for name in expected} == expected


def test_the_served_name_is_of_the_first_model_alone():
    def names(served):
        settings = FrontendSettings(model="a", served_model_name=served, executor=["h:1", "b=h:2"])
        return [model.name for model in Catalog(settings, lambda: None)]

    assert names("c") == ["c", "b"]
    with pytest.raises(StartupError, match="--served-model-name is 'b'"):
        names("b")


def test_the_manuals_examples_run_and_its_limits_are_the_codes(door, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    manual = (ROOT / "docs/http.md").read_text()
    for page in (ROOT / "README.md").read_text(), manual:
        (code,) = re.findall(r"```python\n(import openai.*?)```", page, re.S)
        assert "http://127.0.0.1:8000" in code
        exec(
            re.sub('"(smol|HuggingFaceTB/.*)"', repr(NAME), code.replace("http://127.0.0.1:8000", door.url)),
            {},
        )
        assert door.work.max_tokens and capsys.readouterr().out
        ((path, body),) = re.findall(r"^curl http://127.0.0.1:8000(\S+) -d '(.*)'", page, re.M)
        assert door.http.post(path, content=body).json()["choices"]
    stated = [int(text.replace(",", "")) for text in re.findall(r"\| ([\d,]+) \|$", manual, re.M)]
    assert stated == [
        *(MAX_MESSAGE_BYTES, MAX_BODY_VALUES, MAX_BODY_OBJECTS, MAX_JSON_DEPTH, MAX_HEADER_BYTES),
        *(ARRIVAL_SECONDS, IDLE_SECONDS, MAX_PROMPTS, MAX_OPEN_PROMPTS, MAX_LOGPROBS),
    ]


def test_tokenize_can_leave_out_a_bos_that_the_text_does_not_spell(tmp_path):
    # Text needs no executor.
    with closed_port() as nobody, open_door(write_sentencepiece_style(tmp_path), [nobody]) as door:
        wait_until(lambda: "listening for HTTP" in door.service.log, 120)
        wait_until(lambda: door.http.post("/tokenize", json={"prompt": ""}).status_code == 200)
        for text, added in ("a b", True), ("a b", False), ("<s>", False), ("", False):
            found = door.http.post("/tokenize", json={"prompt": text, "add_special_tokens": added}).json()
            assert found["tokens"] == door.tokenizer.encode(text, add_special_tokens=added).ids
        assert door.http.post(COMPLETIONS, json=SHORT | {"model": "pirate"}).status_code == 503


@pytest.fixture(scope="module")
def impatient(tiny_model):
    hurried = (
        "import tokenloom_frontend.core.limits as l; l.ARRIVAL_SECONDS = 1; import tokenloom_cli.__main__"
    )
    with (
        ScriptedExecutor(context_length=100_000) as executor,
        open_door(
            tiny_model, [executor], "--slow-reader-seconds", 2, program=[sys.executable, "-c", hurried]
        ) as door,
    ):
        door.service.wait_ready()
        yield door
        assert "Traceback" not in door.service.log


def test_a_reader_that_stops_pauses_only_itself_and_is_then_given_up(impatient):
    body = {"messages": QUESTION, "n": 4, "logprobs": True, "top_logprobs": 20, "stream": True}
    with impatient.send_raw("/v1/chat/completions", body) as connection:
        wait_until(lambda: any(each.length == each.credit for each in impatient.executor.running), 120)
        assert impatient.http.post(COMPLETIONS, json=SHORT).json()["choices"][0]["token_ids"] == drawn(
            1, 0, 8
        )
        wait_until(lambda: not impatient.executor.running)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert data_of(response.read().decode().split("\n")[-3:])[-1]["error"]["code"] == "slow_reader"


def test_a_streams_prompt_does_not_wait_for_another_to_start(impatient, monkeypatch):
    """As when the executor has room for one at a time."""
    advance = _Stream._advance

    def in_turn(stream, number, *rest):
        return number == min(stream.running) and advance(stream, number, *rest)

    monkeypatch.setattr(_Stream, "_advance", in_turn)
    body = SHORT | {"prompt": [[5], [6]], "max_tokens": WINDOW_TOKENS + 50, "stream": True}
    events = data_of(impatient.http.post(COMPLETIONS, json=body).iter_lines())
    assert (len(token_ids(events)), events[-1]) == (2 * body["max_tokens"], "[DONE]")


def test_a_request_that_trickles_is_timed_out_but_a_slow_answer_is_not(impatient):
    address = ("127.0.0.1", impatient.port)
    held = impatient.send_raw(COMPLETIONS, SHORT, impatient.script([HOLD]))
    silent, in_head = socket.create_connection(address, 60), socket.create_connection(address, 60)
    in_head.sendall(b"POST /v1/completions HTTP/1.1\r\nHo")
    in_body = impatient.send_raw(COMPLETIONS, SHORT, {"content-length": 10_000})
    with held, silent, in_head, in_body:
        assert silent.recv(12) == b""
        assert in_head.recv(12) == in_body.recv(12) == b"HTTP/1.1 408"
        impatient.executor.scripts.clear()
        assert held.recv(12) == b"HTTP/1.1 200"


def test_health_failover_and_drain(tiny_model):
    port = free_port()
    with open_door(tiny_model, [f"127.0.0.1:{port}"], "--drain-seconds", 600) as door:
        wait_until(lambda: "listening for HTTP" in door.service.log, 120)
        for response in door.http.get("/health"), door.http.post(COMPLETIONS, json=SHORT | {"stream": True}):
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")

        def begin(*script):
            request = door.http.build_request("POST", COMPLETIONS, json=SHORT | {"stream": True})
            request.headers.update(door.script(list(script)))
            return door.http.send(request, stream=True).iter_lines()

        with ScriptedExecutor(port=port) as door.executor:
            wait_until(lambda: door.http.get("/health").status_code == 200)
            lines = begin(*drawn(1, 0, 3), HOLD)
        with ScriptedExecutor(port=port) as door.executor:
            events = data_of(lines)
            assert (token_ids(events), events[-1]) == (drawn(1, 0, 8), "[DONE]")
            assert door.work.sequences[0].output

            # Its last prompt becomes a call only once the drain has begun.
            many = door.send_raw(
                COMPLETIONS, SHORT | {"prompt": [[5]] * (MAX_OPEN_PROMPTS + 1)}, held := door.script([HOLD])
            )
            wait_until(lambda: len(door.executor.running) == MAX_OPEN_PROMPTS)
            stuck, finishing = begin(9, HOLD), begin(*drawn(1, 0, 1), HOLD)
            door.service.process.send_signal(signal.SIGTERM)
            wait_until(lambda: door.http.get("/health").status_code == 503)
            assert door.http.post(COMPLETIONS, json=SHORT).json()["error"]["code"] == "draining"
            door.executor.scripts.popitem()
            del door.executor.scripts[held["x-request-id"]]
            with many:
                assert many.recv(12) == b"HTTP/1.1 200"
            assert token_ids(data_of(finishing)) == drawn(1, 0, 8)
            door.service.process.send_signal(signal.SIGTERM)
            events = data_of(stuck)
            assert (token_ids(events), events[-1]["error"]["code"]) == ([9], "draining")
            assert door.service.process.wait(60) == 0
            assert "Traceback" not in door.service.log


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    """With mutual TLS and tokens."""
    folder = tmp_path_factory.mktemp("guarded")
    authority, metrics_port = Authority(folder, "public"), free_port()
    (folder / "auth.toml").write_text(AUTH_FILE)
    cert, key = authority.issue("localhost")
    flags = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.cert, "--log-format", "json"]
    flags += ["--auth-file", folder / "auth.toml", "--metrics-port", metrics_port]
    with ScriptedExecutor() as executor, open_door(tiny_model, [executor], *flags) as door:
        identity = authority.issue("caller")

        def dial(token="", trusted=authority, identity=identity):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(trusted.cert)
            if identity:
                context.load_cert_chain(*identity)
            headers = {"authorization": f"Bearer {token}"} if token else {}
            url = f"https://localhost:{door.port}"
            return httpx.Client(base_url=url, verify=context, headers=headers, timeout=120, trust_env=False)

        door.dial, door.folder, door.files, door.metrics_port = dial, folder, (cert, key), metrics_port
        door.identity, door.ca = identity, authority.cert
        wait_until(lambda: "an executor is ready" in door.service.log, 120)
        yield door


def test_bench_reaches_the_port_with_the_usual_flags(guarded):
    cert, key = guarded.identity
    flags = [
        "--address",
        f"https://127.0.0.1:{guarded.port}",
        "--server-name",
        "localhost",
        "--token",
        "ada-token",
    ]
    flags += [
        "--ca-file",
        guarded.ca,
        "--cert-file",
        cert,
        "--key-file",
        key,
        "--concurrency",
        1,
        "--json",
        "-",
    ]
    result = CliRunner().invoke(
        app, ["bench", "--output-tokens", "2", *map(str, flags)], catch_exceptions=False
    )
    assert json.loads(result.stdout)[0]["output_tokens"] == 16


def test_the_port_needs_tls_and_a_clients_certificate(guarded):
    assert guarded.dial().get("/health").status_code == 200
    for client in guarded.http, guarded.dial(identity=None):
        with pytest.raises(httpx.TransportError):
            client.get("/health")


def test_a_token_is_checked_before_the_body_is_read(guarded):
    for token in "", "wrong":
        for response in (
            guarded.dial(token).post(COMPLETIONS, content=b"{"),
            guarded.dial(token).get("/v1/models"),
        ):
            assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert guarded.dial("ada-token").post(COMPLETIONS, content=b"{").status_code == 400


def test_a_call_is_logged_counted_and_traced_as_its_tenants(guarded):
    parent = f"00-{'1' * 32}-{'2' * 16}-01"
    headers = guarded.script("Hello") | {"traceparent": parent}
    usage = guarded.dial("ada-token").post(COMPLETIONS, json=SHORT, headers=headers).json()["usage"]
    assert guarded.work.traceparent == parent
    (line,) = [
        json.loads(line) for line in guarded.service.log.splitlines() if headers["x-request-id"] in line
    ]
    assert (line["tenant"], line["model"], line["completion_tokens"]) == (
        "ada",
        NAME,
        usage["completion_tokens"],
    )
    counted = samples(httpx.get(f"http://127.0.0.1:{guarded.metrics_port}", trust_env=False).text)
    assert counted["tokenloom_completion_tokens_total", "ada"] >= usage["completion_tokens"]


def test_a_tenants_limits_are_429_and_403(guarded):
    ada, bo = guarded.dial("ada-token"), guarded.dial("bo-token")
    for field, value in ("priority", -1), ("model", "pirate"):
        response = ada.post(COMPLETIONS, json=SHORT | {field: value})
        assert (response.status_code, response.json()["error"]["param"]) == (403, field)
    # More prompts than the tenant may have in flight.
    assert len(ada.post(COMPLETIONS, json=SHORT | {"prompt": [[5]] * 7}).json()["choices"]) == 7
    with ThreadPoolExecutor(2) as threads:
        held = [
            threads.submit(ada.post, COMPLETIONS, json=SHORT, headers=guarded.script([HOLD])) for _ in "ab"
        ]
        wait_until(lambda: len(guarded.executor.running) == 2)
        assert ada.post(COMPLETIONS, json=SHORT).status_code == 429
        guarded.executor.scripts.clear()
        assert [each.result().status_code for each in held] == [200, 200]
    over = [bo.post(COMPLETIONS, json=SHORT) for _ in "ab"][-1]
    assert (over.status_code, over.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert int(over.headers["retry-after"]) > 1


def test_the_port_follows_a_reload_of_its_certificate(guarded):
    other = Authority(guarded.folder, "other")
    originals = [path.read_bytes() for path in guarded.files]

    def serves(contents, **trust):
        for path, content in zip(guarded.files, contents, strict=True):
            path.write_bytes(content)
        guarded.service.process.send_signal(signal.SIGHUP)

        def answers():
            try:
                return guarded.dial(**trust).get("/health").status_code == 200
            except httpx.ConnectError:
                return False

        return wait_until(answers)

    assert serves([path.read_bytes() for path in other.issue("localhost")], trusted=other)
    assert serves(originals)
