"""A tiny Qwen3.5 through real processes: its prefix hits, its bits, and the Python client's contexts."""

import json
import random

import grpc
import pytest
import torch

import tokenloom
from tests.support.calls import SECONDS, at_once, request
from tests.support.direct_model import TOLERANCE
from tests.support.families import write_family
from tests.support.host_cuda.executor import cuda_stack
from tests.support.lora import load_adapted, write_adapter
from tests.support.processes import stack
from tests.support.tiny_models import CHAT_TEMPLATE, load_reference, reference_logprobs
from tokenloom.v1 import inference_pb2 as pb

# Only the generation prompt has these, as in Qwen3.5's own template.
THINK = "<think>\n\n</think>\n\n"


def text(seed, length):
    return random.Random(seed).choices(range(3, 320), k=length)


def ask(prompt, count=12, sampling=None, **fields):
    return request(prompt, count, 7, sampling, {"ignore_eos": True}, logprobs=2, **fields)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", max_position_embeddings=1024)
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    template = CHAT_TEMPLATE.replace("assistant\n", f"assistant\n{THINK}")
    path.write_text(json.dumps(settings | {"chat_template": template}))
    return folder


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return write_adapter(model, tmp_path_factory.mktemp("adapters") / "tuned").parent


@pytest.fixture(scope="module")
def service(model, adapters):
    with stack(model, "--kv-pages", 512, "--threads", 1, "--adapter-dir", adapters) as service:
        yield service


def warm_and_cold(service, message):
    """Checks that the cache makes no difference, and returns the warm response."""
    warm = service.inference.Generate(message, timeout=SECONDS)
    message.cache_salt = f"cold {warm.request_id}"
    cold = service.inference.Generate(message, timeout=SECONDS)
    assert (cold.usage.cached_tokens, cold.choices) == (0, warm.choices)
    return warm


def test_the_last_of_six_questions_finds_their_system_prompt(service):
    answers = [warm_and_cold(service, ask(text(0, 403) + text(question, 50))) for question in range(1, 7)]
    assert answers[-1].usage.cached_tokens == 400


def test_a_next_turn_finds_the_last_prompt_though_the_template_drops_its_think(service):
    messages, previous = [], 0
    with tokenloom.Client(service.address) as client:
        for turn in range(4):
            messages.append({"role": "user", "content": "the loom " * (9 + turn)})
            prompt = client.tokenize(messages)
            assert client.detokenize(prompt).endswith(THINK)
            assert warm_and_cold(service, ask(prompt)).usage.cached_tokens > previous - 16
            messages.append({"role": "assistant", "content": "a thread"})
            previous = len(prompt) - len(client.tokenize(THINK))


def test_an_exact_repeat_runs_no_layer(service):
    first = service.inference.Generate(ask(text(9, 75), 1), timeout=SECONDS)
    before = service.stats().computed_tokens
    assert service.inference.Generate(ask(text(9, 75), 1), timeout=SECONDS).choices == first.choices
    assert service.stats().computed_tokens == before
    assert warm_and_cold(service, ask(text(9, 75))).usage.cached_tokens == 75


def test_chunks_preemption_and_a_hybrid_draft_model_change_no_bit(service, model):
    """The model drafts for itself, with no penalties, so some drafts are kept and some aren't."""
    settings = [{"temperature": 0}, {"temperature": 0.3, "frequency_penalty": 2}, {"temperature": 0.2}]
    messages = [ask(text(20, 21) + text(n, 9 * n), 50, settings[n % 3]) for n in range(6)]
    expected = [response.choices for response in at_once(service, messages)]
    flags = ["--kv-pages", 14, "--max-batch-tokens", 13, "--recurrent-states", 16, "--threads", 1]
    with stack(model, *flags, "--speculate", model) as cramped:
        assert [response.choices for response in at_once(cramped, messages)] == expected
        before = cramped.stats()
        assert at_once(cramped, messages[:1])[0].choices == expected[0]
        assert before.preemptions and cramped.stats().steps - before.steps < 40


def test_scores_share_their_prompt_and_match_transformers(service, model):
    prompt, endings = text(30, 40), [text(seed, 20) for seed in (31, 32)]
    message = pb.ScoreRequest(
        prompt={"tokens": {"ids": prompt}}, continuations=[{"tokens": {"ids": e}} for e in endings]
    )
    before = service.stats().computed_tokens
    results = service.inference.Score(message, timeout=SECONDS).results
    assert service.stats().computed_tokens - before == 40 + 2 * 19
    for ending, result in zip(endings, results, strict=True):
        expected = reference_logprobs(load_reference(model), prompt, ending)[range(20), ending].tolist()
        assert [token.logprob for token in result.tokens] == pytest.approx(expected, abs=TOLERANCE)


def test_contexts_fork_roll_back_and_snapshot_to_generates_tokens(service):
    def generated(prompt):
        return list(service.inference.Generate(ask(prompt, 30), timeout=SECONDS).choices[0].token_ids)

    def continued(context):
        prompt, context.draws = context.tokens, 0
        return prompt, [sample.token_id for sample in context.generate(30, seed=7)]

    with tokenloom.Client(service.address) as client, client.session() as session:
        context = session.context(text(40, 70))
        fork = context.fork()
        fork.fill(text(41, 5))
        runs = [continued(context), continued(fork)]
        for count in (1, 20, 90):
            context.roll_back(count)
            runs.append(continued(context))
        fork.export("hybrid")
        restored = session.context(text(42, 3), snapshot="hybrid")
        runs.append((fork.tokens + text(42, 3), continued(restored)[1]))
        with pytest.raises(tokenloom.TokenloomError) as refused:
            fork.forward([5], positions=[3])
    assert (refused.value.code, refused.value.reason) == (grpc.StatusCode.FAILED_PRECONDITION, "UNSUPPORTED")
    assert [tokens for _, tokens in runs] == [generated(prompt) for prompt, _ in runs]


def test_a_replay_runs_with_the_rows_own_adapter(service, model, adapters):
    with tokenloom.Client(service.address) as client, client.session() as session:
        context = session.context(text(50, 90), adapter="tuned")
        context.distribution()
        context.roll_back(47)
        found = context.distribution(5)
    expected = reference_logprobs(load_adapted(model, adapters / "tuned"), text(50, 90)[:43], [0])[0]
    assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("pooling", [pb.POOLING_MEAN, pb.POOLING_LAST])
def test_embeddings_match_transformers(service, model, pooling):
    message = pb.EmbedRequest(inputs=[{"tokens": {"ids": text(60, 50)}}], pooling=pooling, normalize=False)
    with torch.no_grad():
        states = load_reference(model).model(torch.tensor([text(60, 50)])).last_hidden_state[0]
    expected = states.mean(0) if pooling == pb.POOLING_MEAN else states[-1]
    (found,) = service.inference.Embed(message, timeout=SECONDS).embeddings
    assert list(found.values) == pytest.approx(expected.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["host", "gpu"])
def test_cuda_graphs_give_the_same_bits_batched_cached_drafted_and_in_a_session(model, on_gpu):
    """The constraint makes the output repeat, so that it is drafted. A session's passes never are."""
    repeating = ask(text(70, 5), 16, {"temperature": 0}, constraint={"regex": "(x|y){99}"})
    messages = [ask(text(71, 37), 4), ask(text(71, 20), 4), repeating]
    flags = ["--kv-pages", 20, "--max-batch-tokens", 24, "--reproducible", "--speculate", "ngram"]
    with cuda_stack(model, on_gpu, *flags) as service, tokenloom.Client(service.address) as client:
        together = [response.choices for response in at_once(service, messages)]
        assert [warm_and_cold(service, message).choices for message in messages] == together
        drafted = together[2][0]
        with client.session() as session:
            context = session.context([*text(70, 5), *drafted.token_ids, 9, 9, 9])
            context.distribution()
            context.roll_back(4)
            replayed = context.step(temperature=0, logit_bias={drafted.token_ids[-1]: 100})
    assert replayed.logprob == drafted.logprobs[-1].logprob
