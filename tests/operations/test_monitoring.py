import json
import re
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.calls import bearer, refusal, request
from tests.support.processes import wait_until
from tokenloom.v1 import inference_pb2 as pb

ROOT = Path(__file__).parents[2]
ADA = bearer("ada-token")
SECRET = {"text": "a secret"}


def scrape(guarded):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{guarded.metrics_port}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    return sum(
        s.value for s in samples if s.name == f"tokenloom_{name}" and labels.items() <= s.labels.items()
    )


def test_metrics_count_what_happened(guarded):
    generate = guarded.frontend.inference.Generate
    before = scrape(guarded)
    for _ in range(2):
        generate(request(range(200, 240), 10, stopping={"ignore_eos": True}), metadata=ADA)
    refusal(generate, request([]), metadata=ADA)
    after = scrape(guarded)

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
    exported = {sample.name for sample in scrape(guarded) if not sample.name.endswith("_created")}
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
def test_one_trace_runs_from_the_caller_through_both_services(guarded, method, work, asked):
    trace_id, caller_span = work.encode().hex().zfill(32), "00f067aa0ba902b7"
    metadata = [*ADA, ("traceparent", f"00-{trace_id}-{caller_span}-01")]
    getattr(guarded.frontend.inference, method)(asked, metadata=metadata)

    def both_spans():
        spans = {service: span for service, span in guarded.spans if span.trace_id.hex() == trace_id}
        return spans if len(spans) == 2 else None

    spans = wait_until(both_spans)
    outer, inner = spans["tokenloom-frontend"], spans["tokenloom-executor"]
    assert (outer.name, outer.parent_span_id.hex()) == (method, caller_span)
    assert (inner.name, inner.parent_span_id) == (f"executor.{work}", outer.span_id)
    assert b"traced" in outer.SerializeToString()
    assert b"secret" not in outer.SerializeToString() + inner.SerializeToString()
