import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from tests.support.calls import bearer, refusal, request, scrape, total
from tests.support.processes import wait_until
from tokenloom.v1 import inference_pb2 as pb

ROOT = Path(__file__).parents[2]
ADA = bearer("ada-token")
SECRET = {"text": "a secret"}
ONE_SPAN = """
from tokenloom_common import settings, tracing
tracing.configure_tracing("frontend", settings.FrontendSettings(model="m"))
parent = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "ours=1"}
tracing.TraceSpan(parent, "call", 0).end(1, {})
"""


def test_metrics_count_what_happened(guarded):
    generate = guarded.frontend.inference.Generate
    before = scrape(guarded.metrics_port)
    for _ in range(2):
        generate(request(range(200, 240), 10, stopping={"ignore_eos": True}), metadata=ADA)
    refusal(generate, request([]), metadata=ADA)
    after = scrape(guarded.metrics_port)

    def rise(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert rise("requests_total", method="Generate") == 3
    assert rise("failures_total") == rise("failures_total", reason="BAD_FIELD") == 1
    assert [rise(f"{kind}_tokens_total") for kind in ("prompt", "cached", "completion")] == [80, 40, 20]
    assert rise("first_token_seconds_count") == rise("executor_queue_seconds_count") == 2
    assert rise("token_gap_seconds_count") == rise("token_gap_seconds_bucket", le="+Inf") == 18
    assert rise("executor_computed_tokens_total") == rise("executor_batch_tokens_sum") == 40 + 18
    assert [
        total(after, name) for name in ("executor_total_pages", "executor_ready", "requests_in_flight")
    ] == [64, 1, 0]


def test_the_dashboard_and_the_docs_name_exactly_the_metrics_that_exist(guarded):
    refusal(guarded.frontend.inference.Generate, request())
    exported = {
        sample.name for sample in scrape(guarded.metrics_port) if not sample.name.endswith("_created")
    }
    dashboard = json.loads((ROOT / "deploy/monitoring/grafana/dashboards/tokenloom.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    assert set() < set(re.findall(r"(?:tokenloom|process)_\w+", queries)) <= exported

    documented = set(re.findall(r"`(tokenloom_\w+)`", (ROOT / "docs/operations.md").read_text()))
    assert documented == {
        re.sub("_(bucket|count|sum)$", "", name) for name in exported if "tokenloom" in name
    }


@pytest.mark.parametrize(
    ("method", "work", "asked"),
    [
        ("Generate", "generate", request("a secret", request_id="traced")),
        ("Score", "score", pb.ScoreRequest(prompt=SECRET, continuations=[SECRET], request_id="traced")),
        ("Embed", "embed", pb.EmbedRequest(inputs=[SECRET], request_id="traced")),
    ],
    ids=["generate", "score", "embed"],
)
def test_one_trace_runs_from_the_caller_through_both_services(guarded, tiny_model, method, work, asked):
    trace_id, caller_span = work.encode().hex().zfill(32), "00f067aa0ba902b7"
    metadata = [*ADA, ("traceparent", f"00-{trace_id}-{caller_span}-01")]
    getattr(guarded.frontend.inference, method)(asked, metadata=metadata)

    def both_spans():
        spans = {service: span for service, span in guarded.spans if span.trace_id.hex() == trace_id}
        return spans if len(spans) == 2 else None

    spans = wait_until(both_spans)
    operation = {"Generate": "text_completion", "Score": "score", "Embed": "embeddings"}[method]
    outer, inner = spans["tokenloom-frontend"], spans["tokenloom-executor"]
    assert (outer.name, outer.parent_span_id.hex()) == (f"{operation} {tiny_model}", caller_span)
    assert (inner.name, inner.parent_span_id) == (f"executor.{work}", outer.span_id)
    found = {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in outer.attributes}
    standard = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
    assert {key for key in found if key.startswith("gen_ai.")} <= standard
    assert (found["gen_ai.operation.name"], found["gen_ai.response.id"]) == (operation, "traced")
    assert found["gen_ai.usage.input_tokens"] > 0 and found["queue_seconds"] > 0
    assert b"secret" not in outer.SerializeToString() + inner.SerializeToString()


def test_the_standard_variables_alone_turn_tracing_on():
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append((self.path, self.headers["team"], ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_HEADERS": "team=search",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "30",
            "OTEL_SERVICE_NAME": "renamed",
            "no_proxy": "127.0.0.1",
        }
        subprocess.run([sys.executable, "-c", ONE_SPAN], env=os.environ | variables, check=True)
    ((path, team, export),) = received
    (batch,) = export.resource_spans
    assert (path, team, batch.scope_spans[0].spans[0].trace_state) == ("/v1/traces", "search", "ours=1")
    assert {pair.key: pair.value.string_value for pair in batch.resource.attributes}[
        "service.name"
    ] == "renamed"
