import grpc
import pytest
from tokenizers import Tokenizer

from tests.support.calls import join, read_all, refusal, request
from tests.support.processes import wait_until
from tests.support.scripted_executor import HOLD, drawn
from tests.support.tiny_models import EOS_ID
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.jobs.generation import WINDOW_TOKENS


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def test_a_stream_adds_up_to_the_unary_response(service, tokenizer):
    asked = request("the quick", WINDOW_TOKENS + 40, n=3, logprobs=2, request_id="whole")
    whole = service.inference.Generate(asked)
    messages = list(service.inference.GenerateStream(asked))

    assert join(messages) == whole
    assert [bool(m.request_id) for m in messages] == [True] + [False] * (len(messages) - 1)
    assert [m.HasField("usage") for m in messages] == [False] * (len(messages) - 1) + [True]
    assert messages[-1].choices[-1].finish_reason == pb.FINISH_REASON_LENGTH
    assert all(message.choices for message in messages)
    count, prompt = asked.stopping.max_tokens, tokenizer.encode("the quick").ids
    assert whole.usage == pb.Usage(prompt_tokens=len(prompt), completion_tokens=3 * count, cached_tokens=1)
    for index, choice in enumerate(whole.choices):
        assert choice.token_ids == drawn(1, index, count)
        assert choice.text == tokenizer.decode(choice.token_ids)
        assert [-entry.logprob for entry in choice.logprobs] == choice.token_ids
        assert {len(entry.top) for entry in choice.logprobs} == {2}


def test_logprob_pieces_are_raw_bytes_that_join_into_the_character(service, executor, tokenizer):
    ids = tokenizer.encode("🧵").ids
    executor.scripts["emoji"] = [ids]
    choice = service.inference.Generate(request(max_tokens=4, logprobs=0, request_id="emoji")).choices[0]
    assert [entry.piece for entry in choice.logprobs] == [bytes([byte]) for byte in "🧵".encode()]
    assert choice.text == "🧵"


def test_a_stop_string_aborts_its_choice_and_later_tokens_are_not_counted(service, executor, tokenizer):
    ids = tokenizer.encode("the brown fox").ids
    executor.scripts["stop"] = [[*ids, 50, 51, HOLD], [50, HOLD]]
    asked = request(max_tokens=400, stopping={"strings": ["own fox"]}, n=2, request_id="stop")
    call = service.inference.Generate.future(asked)
    wait_until(lambda: [sequence.choice for sequence in executor.running] == [1])
    executor.scripts["stop"] = [[], [50, EOS_ID]]

    stopped, other = call.result().choices
    assert (stopped.text, stopped.stop_string, stopped.token_ids) == ("the br", "own fox", ids)
    assert stopped.finish_reason == other.finish_reason == pb.FINISH_REASON_STOP
    assert call.result().usage.completion_tokens == len(ids) + 2


@pytest.mark.parametrize(
    ("stopping", "length"), [({}, 2), ({"ignore_eos": True}, 5), ({"ignore_eos": True, "token_ids": [60]}, 3)]
)
def test_an_ending_id_is_counted_but_adds_no_text(service, executor, tokenizer, stopping, length):
    script = [50, EOS_ID, 60, 61, 62]
    executor.scripts["end"] = [script]
    choice = service.inference.Generate(request(max_tokens=5, stopping=stopping, request_id="end")).choices[0]
    assert choice.token_ids == script[:length]
    assert choice.text == tokenizer.decode(script if length == 5 else [50])


def test_an_unset_seed_is_picked_and_reported(service):
    first, second = (service.inference.Generate(request(seed=None)) for _ in range(2))
    assert first.seed != second.seed and first.seed < 2**53
    assert first.request_id != second.request_id
    assert first.choices[0].token_ids == drawn(first.seed, 0, 8)


def test_settings_reach_the_executor_and_text_does_not(service, executor):
    adapter = {"name": "tuned", "noise_seed": 0, "noise_scale": -0.5}
    sampling = {"temperature": 0, "logit_bias": {9: 2.0}}
    fields = {"adapter": adapter, "priority": 3, "cache_salt": "pepper", "stopping": {"min_tokens": 2}}
    asked = request("a secret weaver", seed=0, sampling=sampling, **fields)
    service.inference.Generate(asked)
    service.inference.Generate(request())
    work, unsalted = executor.generations[-2:]
    assert (work.sampling, work.adapter, work.priority, work.min_tokens) == (
        asked.sampling,
        asked.adapter,
        3,
        2,
    )
    assert work.cache_scope != unsalted.cache_scope
    assert b"secret" not in work.SerializeToString() and b"pepper" not in work.SerializeToString()
    assert "secret" not in service.log and work.request_id in service.log


@pytest.mark.parametrize("script", [[HOLD], [50, HOLD]])
def test_cancelling_aborts_every_choice(service, executor, script):
    executor.scripts["held"] = [script] * 3
    for start in (service.inference.GenerateStream, service.inference.Generate.future):
        call = start(request(n=3, request_id="held"))
        wait_until(lambda: len(executor.running) == 3)
        call.cancel()
        wait_until(lambda: not executor.running)


def test_a_deadline_aborts_the_work(service, executor):
    executor.scripts["late"] = [[50, HOLD]]
    call = service.inference.Generate.future(request(request_id="late"), timeout=1.5)
    wait_until(lambda: executor.running)
    assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: not executor.running)


def test_a_failure_ends_each_open_choice_once_with_its_partial_output(service, executor, tokenizer):
    held_back = tokenizer.encode("brown").ids
    failure = RequestError("MODEL_FAILED", "the step failed", step=7)
    executor.scripts["bad"] = [[EOS_ID], [*held_back, failure], [50, HOLD]]
    asked = request(n=3, max_tokens=50, stopping={"strings": ["own fox"]}, request_id="bad")

    messages, reason = read_all(service.inference.GenerateStream(asked))
    outcome, error = refusal(service.inference.Generate, asked)
    asked.return_partial = True
    partial = service.inference.Generate(asked)

    assert (reason, outcome) == ("MODEL_FAILED", ("INTERNAL", "MODEL_FAILED"))
    assert error.details() == "the step failed"
    assert partial.failure == failure.to_failure()
    assert join(messages).choices == partial.choices and join(messages).usage == partial.usage
    assert [c.finish_reason for c in partial.choices] == [
        pb.FINISH_REASON_STOP,
        *[pb.FINISH_REASON_ERROR] * 2,
    ]
    assert partial.choices[1].text == "brown"
    assert partial.usage.completion_tokens == len(held_back) + 2


def test_a_refusal_by_the_executor_is_a_status_with_no_output(service, executor):
    executor.scripts["refused"] = [[RequestError("ADAPTER", "no such adapter " + "é" * 20000)]]
    asked = request(request_id="refused", return_partial=True)
    assert read_all(service.inference.GenerateStream(asked)) == ([], "ADAPTER")
    assert refusal(service.inference.Generate, asked)[0] == ("NOT_FOUND", "ADAPTER")


def test_past_the_limit_calls_are_refused_and_accepted_ones_finish(service, executor):
    executor.scripts["crowd"] = [[HOLD]]
    calls = [service.inference.Generate.future(request(request_id="crowd")) for _ in range(240)]
    wait_until(lambda: sum(call.done() for call in calls) == 240 - 24 and len(executor.running) == 24)
    assert refusal(service.inference.Generate, request())[0] == ("RESOURCE_EXHAUSTED", "OVERLOADED")
    assert service.stats().ready and service.health() == "SERVING"

    executor.scripts.clear()
    codes = [call.code().name for call in calls]
    assert (codes.count("OK"), codes.count("RESOURCE_EXHAUSTED")) == (24, 216)
    assert service.inference.Generate(request()).usage.completion_tokens == 8
