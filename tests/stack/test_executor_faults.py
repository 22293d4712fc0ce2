"""Steps that raise, hang or give NaN, in a real executor behind a real frontend."""

import contextlib

import pytest

from tests.support import faulty_executor as faults
from tests.support.calls import SECONDS, join, read_all, refusal, request
from tests.support.processes import Service, wait_until
from tokenloom.v1 import inference_pb2 as pb

# Keeps the model's own output from setting a fault off.
TAME = {"logit_bias": dict.fromkeys(range(faults.GIVES_NAN, 320), -100)}
ENDLESS = {"ignore_eos": True}


@contextlib.contextmanager
def faulty_stack(model):
    flags = ["--kv-pages", 256, "--max-batch-tokens", 32, "--step-timeout-seconds", 3]
    with (
        Service("executor", model, *flags, program=faults.PROGRAM) as executor,
        Service("frontend", model, "--executor", executor.address, "--failover-seconds", 1) as frontend,
    ):
        executor.wait_ready()
        yield frontend.wait_ready(), executor


@pytest.fixture(scope="module")
def services(tiny_model):
    with faulty_stack(tiny_model) as both:
        yield both


def generate(frontend, prompt, max_tokens=8, **fields):
    return frontend.inference.Generate(
        request(prompt, max_tokens, 1, TAME, ENDLESS, **fields), timeout=SECONDS
    )


def beside_a_slow_prefill(frontend, culprit):
    """Starts a stream, keeps it from finishing, sends `culprit`, and returns both outcomes."""
    brake = frontend.inference.GenerateStream(request([faults.DAWDLES] * 24, 1, cache_salt=str(culprit)))
    stream = frontend.inference.GenerateStream(request([5, 6], 500, 1, TAME, ENDLESS, n=2), timeout=SECONDS)
    first = next(stream)
    outcome = generate(frontend, culprit, return_partial=True)
    brake.cancel()
    return read_all(stream, [first]), outcome


def test_a_step_that_raises_ends_its_requests_with_what_they_had(services):
    frontend, executor = services
    whole = generate(frontend, [5, 6], 500, n=2)
    (messages, reason), culprit = beside_a_slow_prefill(frontend, [faults.RAISES] * 20)
    assert reason == culprit.failure.reason == "MODEL_FAILED"
    partial = join(messages)
    for choice, undisturbed in zip(partial.choices, whole.choices, strict=True):
        assert choice.finish_reason == pb.FINISH_REASON_ERROR
        assert choice.token_ids == undisturbed.token_ids[: len(choice.token_ids)]
    assert partial.usage.completion_tokens == sum(len(choice.token_ids) for choice in partial.choices) > 0
    assert "injected" in executor.log
    wait_until(lambda: frontend.stats().held_pages == 0)
    again = generate(frontend, [5, 6], 500, n=2)
    assert (again.choices, again.usage.cached_tokens) == (whole.choices, 0)


def test_nan_logits_fail_only_their_own_request(services):
    frontend, _ = services
    (messages, reason), culprit = beside_a_slow_prefill(frontend, [faults.GIVES_NAN] * 20)
    assert (reason, culprit.failure.reason) == (None, "MODEL_FAILED")
    assert join(messages).choices == generate(frontend, [5, 6], 500, n=2).choices
    embed = pb.EmbedRequest(inputs=[{"tokens": {"ids": [faults.GIVES_NAN] * 2}}])
    assert refusal(frontend.inference.Embed, embed)[0] == ("INTERNAL", "MODEL_FAILED")


def test_running_out_of_memory_goes_unnoticed(services, tiny_stack):
    frontend, executor = services
    prompt = [faults.RUNS_OUT] * 32
    assert generate(frontend, prompt).choices == generate(tiny_stack, prompt).choices
    assert "retrying a step" in executor.log


def test_a_long_prefill_is_no_hang_but_a_stuck_step_is(services):
    frontend, executor = services
    assert generate(frontend, [faults.DAWDLES] * 480).usage.completion_tokens == 8
    assert executor.health() == "SERVING"
    assert generate(frontend, [faults.HANGS] * 2, return_partial=True).failure.reason == "NO_PROGRESS"
    assert executor.process.wait(SECONDS) == 1
    wait_until(lambda: frontend.health() == "NOT_SERVING")


def test_a_lost_device_ends_the_process(tiny_model):
    with faulty_stack(tiny_model) as (frontend, executor):
        assert generate(frontend, [faults.POISONS] * 2, return_partial=True).failure.reason == "EXECUTOR_LOST"
        assert executor.process.wait(SECONDS) == 1
