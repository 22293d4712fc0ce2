import math

import pytest
from google.protobuf.wrappers_pb2 import BytesValue

from tests.support.calls import error_info, read_all, refusal, request
from tests.support.processes import wait_until
from tests.support.scripted_executor import HOLD, MAX_TOP_LOGPROBS, drawn
from tests.support.tiny_models import VOCAB_SIZE
from tokenloom.v1 import admin_pb2, common_pb2, session_pb2
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_frontend.core import limits

FLOAT_FIELDS = [f.name for f in common_pb2.Sampling.DESCRIPTOR.fields if f.type == f.TYPE_FLOAT]
NOT_FINITE = [math.nan, math.inf, -math.inf]
TEXT = {"text": "the fox"}


def ids(*values):
    return {"tokens": {"ids": values}}


BAD_GENERATIONS = [
    *((f"sampling.{name}", request(sampling={name: x})) for name in FLOAT_FIELDS for x in NOT_FINITE),
    *(("sampling.logit_bias", request(sampling={"logit_bias": {4: x}})) for x in NOT_FINITE),
    *(
        ("adapter.noise_scale", request(adapter={"name": "a", "noise_seed": 1, "noise_scale": x}))
        for x in NOT_FINITE
    ),
    ("adapter.noise_scale", request(adapter={"name": "a", "noise_scale": 1})),
    ("adapter.noise_seed", request(adapter={"noise_seed": 0})),
    ("adapter.name", request(adapter={"name": "a" * 257})),
    ("sampling.temperature", request(sampling={"temperature": -0.1})),
    ("sampling.top_p", request(sampling={"top_p": 1.5})),
    ("sampling.min_p", request(sampling={"min_p": -1})),
    ("sampling.repetition_penalty", request(sampling={"repetition_penalty": 0})),
    ("sampling.logit_bias", request(sampling={"logit_bias": {VOCAB_SIZE: 1}})),
    ("stopping.token_ids", request(stopping={"token_ids": [VOCAB_SIZE], "min_tokens": 1})),
    ("stopping.token_ids", request(stopping={"token_ids": range(VOCAB_SIZE), "min_tokens": 1})),
    ("stopping.token_ids", request(stopping={"token_ids": [4] * (limits.MAX_STOP_IDS + 1)})),
    ("stopping.max_tokens", request(max_tokens=0)),
    ("stopping.min_tokens", request(max_tokens=3, stopping={"min_tokens": 4})),
    ("n", request(n=limits.MAX_CHOICES + 1)),
    ("logprobs", request(logprobs=MAX_TOP_LOGPROBS + 1)),
    ("priority", request(priority=9)),
    ("request_id", request(request_id="x" * 100_000)),
    ("cache_salt", request(cache_salt="s" * 257)),
    ("prompt", request("")),
    ("prompt", request([])),
    ("prompt", request([4, VOCAB_SIZE])),
    ("prompt", pb.GenerateRequest()),
]
BAD_OTHERS = [
    ("Score", "continuations", pb.ScoreRequest(prompt=TEXT)),
    ("Score", "continuations", pb.ScoreRequest(prompt=TEXT, continuations=[TEXT] * (limits.MAX_INPUTS + 1))),
    ("Score", "continuations[1]", pb.ScoreRequest(prompt=TEXT, continuations=[TEXT, {"text": ""}])),
    ("Score", "continuations[0]", pb.ScoreRequest(prompt=TEXT, continuations=[ids(VOCAB_SIZE)])),
    ("Score", "continuations[0]", pb.ScoreRequest(prompt=TEXT, continuations=[{"chat": {}}])),
    ("Score", "prompt", pb.ScoreRequest(prompt=ids(), continuations=[TEXT])),
    ("Score", "top_logprobs", pb.ScoreRequest(prompt=TEXT, continuations=[TEXT], top_logprobs=21)),
    ("Score", "cache_salt", pb.ScoreRequest(prompt=TEXT, continuations=[TEXT], cache_salt="s" * 257)),
    ("Embed", "cache_salt", pb.EmbedRequest(inputs=[TEXT], cache_salt="s" * 257)),
    ("Embed", "inputs", pb.EmbedRequest()),
    ("Embed", "inputs[1]", pb.EmbedRequest(inputs=[TEXT, ids(VOCAB_SIZE)])),
    ("Embed", "pooling", pb.EmbedRequest(inputs=[TEXT], pooling=7)),
    ("Tokenize", "prompt", pb.TokenizeRequest(prompt=ids(VOCAB_SIZE))),
    ("Detokenize", "token_ids", pb.DetokenizeRequest(token_ids=[VOCAB_SIZE])),
]


def test_a_bad_field_is_named_reaches_no_executor_and_harms_no_other_request(service, executor):
    executor.scripts["bystander"] = [[HOLD]]
    bystander = service.inference.Generate.future(request(request_id="bystander"))
    wait_until(lambda: executor.running)
    sent = len(executor.generations) + len(executor.questions)

    for method, field, bad in [*(("Generate", *case) for case in BAD_GENERATIONS), *BAD_OTHERS]:
        outcome, error = refusal(getattr(service.inference, method), bad)
        assert outcome == ("INVALID_ARGUMENT", "BAD_FIELD"), field
        assert error_info(error).metadata["field"] == field
        assert field in error.details()

    assert len(executor.generations) + len(executor.questions) == sent
    executor.scripts.clear()
    assert bystander.result().choices[0].token_ids == drawn(1, 0, 8)


def test_bytes_that_are_no_request_are_a_bad_field(service):
    cut_short, not_utf8 = b"\x0a\x05ab", b"\x0a\x01\xff"
    for module in (admin_pb2, pb, session_pb2):
        (described,) = module.DESCRIPTOR.services_by_name.values()
        for method in described.methods:
            call = service.channel.stream_stream(f"/{described.full_name}/{method.name}")
            assert read_all(call(iter([cut_short]), timeout=30)) == ([], "BAD_FIELD"), method.name
    outcome, error = refusal(service.channel.unary_unary("/tokenloom.v1.InferenceService/Generate"), not_utf8)
    assert outcome == ("INVALID_ARGUMENT", "BAD_FIELD") and "UTF-8" in error.details()


def test_deeply_nested_unknown_fields_do_not_break_the_link(service, executor):
    generate = service.channel.unary_unary("/tokenloom.v1.InferenceService/Generate")
    session = service.channel.stream_stream("/tokenloom.v1.SessionService/Open")
    links_lost = service.log.count("no link")
    for depth in range(94, 100):
        groups = b"\xa3\x06" * depth + b"\xa4\x06" * depth
        # A BytesValue's tag takes one byte, and gives way to that of `sampling`.
        sampling = b"\x1a" + BytesValue(value=groups).SerializeToString()[1:]
        assert generate(request().SerializeToString() + sampling, timeout=30)
        opening = session_pb2.OpenRequest(id=1, resume_queue={}).SerializeToString()
        assert len(list(session(iter([opening + groups]), timeout=30))) == 1
    assert service.log.count("no link") == links_lost


def test_the_ends_of_each_range_are_accepted(service):
    sampling = {"temperature": 0, "top_p": 0, "min_p": 1, "logit_bias": {VOCAB_SIZE - 1: -100}}
    asked = request([VOCAB_SIZE - 1] * 511, None, 2**64 - 1, sampling, n=limits.MAX_CHOICES, logprobs=20)
    choices = service.inference.Generate(asked).choices
    assert [choice.finish_reason for choice in choices] == [
        pb.FINISH_REASON_CONTEXT_FULL
    ] * limits.MAX_CHOICES
    assert service.inference.Score(
        pb.ScoreRequest(prompt=ids(*[4] * 500), continuations=[ids(*[4] * 12)])
    ).results
    assert service.inference.Embed(pb.EmbedRequest(inputs=[ids(*[4] * 512)])).embeddings


@pytest.mark.parametrize(
    ("method", "too_long"),
    [
        ("Generate", request([4] * 512)),
        ("Generate", request("x" * 1_000_000)),
        ("Score", pb.ScoreRequest(prompt=ids(*[4] * 500), continuations=[ids(*[4] * 12)], append_eos=True)),
        ("Embed", pb.EmbedRequest(inputs=[ids(*[4] * 513)])),
    ],
    ids=["ids", "text", "score", "embed"],
)
def test_what_does_not_fit_the_context_is_refused(service, method, too_long):
    assert refusal(getattr(service.inference, method), too_long)[0] == (
        "INVALID_ARGUMENT",
        "CONTEXT_OVERFLOW",
    )


def test_an_unknown_model_is_not_found(service, tiny_model):
    outcome, error = refusal(service.inference.Generate, request(model="模" * 50_000))
    assert outcome == ("NOT_FOUND", "MODEL") and "模" in error.details()
    assert service.inference.Generate(request(model=str(tiny_model))).model == str(tiny_model)


def test_a_request_id_cannot_forge_a_log_line(service):
    service.inference.Generate(request(request_id="one\nforged line"))
    assert "forged line" in service.log and "\nforged line" not in service.log
