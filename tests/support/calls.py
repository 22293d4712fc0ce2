"""Requests and their outcomes, through the bare stubs."""

import urllib.request

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from prometheus_client.parser import text_string_to_metric_families

from tokenloom.v1 import admin_pb2
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common import executor_pb2, executor_pb2_grpc

SECONDS = 120
# Channel options under which a stream that isn't read soon stops. By default, the client buffers megabytes.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def request(prompt=(5, 6, 7), max_tokens=8, seed=1, sampling=None, stopping=None, **fields):
    return pb.GenerateRequest(
        prompt={"text": prompt} if isinstance(prompt, str) else {"tokens": {"ids": prompt}},
        sampling={"seed": seed, **(sampling or {})},
        stopping={"max_tokens": max_tokens, **(stopping or {})},
        **fields,
    )


def error_info(error):
    info = error_details_pb2.ErrorInfo()
    if status := rpc_status.from_call(error):
        status.details[0].Unpack(info)
    return info


def refusal(method, message, **options):
    """The call's code and reason, and the error itself."""
    with pytest.raises(grpc.RpcError) as caught:
        method(message, timeout=SECONDS, **options)
    return (caught.value.code().name, error_info(caught.value).reason), caught.value


def read_all(stream, first=()):
    """A stream's messages, and the reason that it ended with, or None."""
    messages = list(first)
    try:
        for message in stream:
            messages.append(message)
    except grpc.RpcError as error:
        return messages, error_info(error).reason or error.code().name
    return messages, None


def join(messages):
    """The response that a stream's messages add up to."""
    first = messages[0]
    whole = pb.GenerateResponse(
        request_id=first.request_id, model=first.model, seed=first.seed, fingerprint=first.fingerprint
    )
    whole.usage.CopyFrom(messages[-1].usage)
    for delta in (delta for message in messages for delta in message.choices):
        while len(whole.choices) <= delta.index:
            whole.choices.add(index=len(whole.choices))
        choice = whole.choices[delta.index]
        assert not choice.finish_reason, "a choice went on after its end"
        text, reasoning = choice.text + delta.text, choice.reasoning + delta.reasoning
        choice.MergeFrom(delta)
        choice.text, choice.reasoning = text, reasoning
    return whole


def at_once(service, messages):
    streams = [service.inference.GenerateStream(message, timeout=SECONDS) for message in messages]
    return [join(read_all(stream)[0]) for stream in streams]


def all_stats(service, **options):
    return service.admin.GetStats(admin_pb2.GetStatsRequest(), timeout=SECONDS, **options).executors


def tier_stats(service):
    """Of its first executor, by tier."""
    with grpc.insecure_channel(service.stats().address) as channel:
        stub = executor_pb2_grpc.ExecutorServiceStub(channel)
        return {
            tier.name: tier for tier in stub.GetStats(executor_pb2.GetStatsRequest(), timeout=SECONDS).tiers
        }


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def scrape(metrics_port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{metrics_port}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    return sum(
        s.value for s in samples if s.name == f"tokenloom_{name}" and labels.items() <= s.labels.items()
    )
