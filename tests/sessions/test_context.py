"""The Python client's sessions, against a real stack."""

import grpc
import pytest

import tokenloom
from tests.support.direct_model import PROMPT, TOLERANCE, expected_logprobs
from tests.support.processes import wait_until
from tests.support.session_rig import forward, pages
from tests.support.tiny_models import VOCAB_SIZE
from tokenloom.v1 import session_pb2, session_pb2_grpc

SAMPLINGS = [
    {"temperature": 0},
    {"seed": 1},
    {"seed": 2, "temperature": 1.5, "top_k": 20},
    {"seed": 3, "top_p": 0.8},
    {"seed": 4, "min_p": 0.1},
    {"seed": 2**64 - 1, "top_k": 30, "top_p": 0.9, "logit_bias": {7: 4.0}},
]


def generated(client, prompt, count, **sampling):
    return client.generate(prompt, max_tokens=count, ignore_eos=True, logprobs=0, **sampling).choices[0]


def greedy(client, prompt, count):
    return list(generated(client, prompt, count, temperature=0).token_ids)


def ids(samples):
    return [sample.token_id for sample in samples]


def held(client, session):
    return client.stats()[0].sessions.get(session.info.id)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_decode_loop_gives_exactly_generates_tokens(client, session, sampling):
    choice = generated(client, PROMPT, 40, **sampling)
    wanted = [(token.token_id, token.logprob) for token in choice.logprobs]
    with session.context(PROMPT) as stepped, stepped.fork() as pipelined:
        for samples in ([stepped.step(**sampling) for _ in range(40)], pipelined.generate(40, **sampling)):
            assert [(sample.token_id, sample.logprob) for sample in samples] == wanted


def test_an_unseeded_draw_reports_a_seed_that_repeats_it(session):
    with session.context(PROMPT) as context:
        samples = context.wait(context.ask(*[{"sample": {"temperature": 5}, "draw_index": 0}] * 8))
        assert len({each.sample.seed for each in samples}) == 8
        again = [
            {"sample": {"temperature": 5, "seed": each.sample.seed}, "draw_index": 0} for each in samples
        ]
        assert context.wait(context.ask(*again)) == samples


def test_every_request_is_answered_after_a_half_close(client):
    count, sampling = 300, {"seed": 5}
    requests = [{"allocate": pages(*range(20))}, {"forward": forward([5], sample=sampling)}]
    requests += [{"forward": forward(None, end, sample=sampling)} for end in range(2, count + 1)]
    messages = (session_pb2.OpenRequest(id=number, **fields) for number, fields in enumerate(requests))
    responses = list(session_pb2_grpc.SessionServiceStub(client.channel).Open(messages, timeout=120))
    assert [response.id for response in responses] == list(range(count + 1))
    assert [each.outputs[0].sample.token_id for each in responses[1:]] == list(
        generated(client, [5], count, **sampling).token_ids
    )


def test_forks_diverge_and_a_roll_back_forgets(client, session, reference):
    with session.context(PROMPT[:40]) as parent:
        with parent.fork() as child:
            child.fill(PROMPT[60:])
            assert ids(child.generate(5, temperature=0)) == greedy(client, PROMPT[:40] + PROMPT[60:], 5)
        assert ids(parent.generate(20, temperature=0)) == greedy(client, PROMPT[:40], 20)
        parent.roll_back(43)
        assert parent.tokens == PROMPT[:17]
        wanted = expected_logprobs(reference, PROMPT[:17])[-1]
        found = parent.distribution(3, token_ids=[9])
        assert list(found) == [*wanted.topk(3).indices.tolist(), 9]
        assert all(abs(logprob - wanted[token]) < TOLERANCE for token, logprob in found.items())
        assert held(client, session) == 2
    wait_until(lambda: held(client, session) == 0)


def test_passes_past_a_stop_or_a_break_leave_no_trace(client, session):
    wanted = greedy(client, PROMPT, 12)
    with session.context(PROMPT) as context:
        assert ids(context.generate(50, stop_ids={wanted[0]}, temperature=0)) == wanted[:1]
        left = context.generate(50, temperature=0)
        assert [next(left).token_id for _ in range(4)] == wanted[1:5]
        assert ids(context.generate(7, temperature=0)) == wanted[5:]
        with pytest.raises(RuntimeError, match="while `generate`"):
            next(left)


def test_generate_runs_up_to_the_context_length(session):
    with session.context([5] * 510) as context:
        with pytest.raises(tokenloom.InvalidArgumentError, match="CONTEXT_OVERFLOW"):
            list(context.generate(9))
        assert len(context) == 513
        context.roll_back(2)
        first = context.distribution(1)
        assert len(ids(context.generate(9, stop_ids=first, temperature=0))) == 1
        context.step()


def test_a_failure_that_nobody_waited_for_is_raised_next_and_the_context_goes_on(client, session):
    with session.context(PROMPT[:20]) as context:
        context.fill([VOCAB_SIZE, *PROMPT[:40]])
        with context.fork() as child:
            for each in (child, context):
                with pytest.raises(tokenloom.TokenloomError) as raised:
                    each.step()
                each.roll_back(41)
                assert each.step(temperature=0).token_id == greedy(client, PROMPT[:20], 1)[0]
        assert raised.value.metadata["field"] == "forward.inputs"

        hog = pages(*range(session.info.max_pages - 3))
        wait_until(lambda: held(client, session) == 2)
        session.send(allocate=hog).result()
        context.fill(PROMPT)
        with pytest.raises(tokenloom.OverloadedError, match="OUT_OF_PAGES"):
            context.step()
        session.send(free=hog).result()
        assert greedy(client, context.tokens, 1) == [context.step(temperature=0).token_id]


def test_a_snapshot_carries_a_prefix_to_another_session(client):
    with client.session() as author, author.context(PROMPT[:45]) as context:
        context.step()
        context.roll_back(6)
        assert context.export("prefix").last_page_len == 8
    assert [snapshot.name for snapshot in client.stats()[0].snapshots] == ["prefix"]
    with client.session(near_snapshot="prefix") as reader, reader.context(snapshot="prefix") as context:
        reader.drop_snapshot("prefix")
        with pytest.raises(ValueError, match="fill at least one"):
            context.step()
        context.fill(PROMPT[40:43])
        before = client.stats()[0].computed_tokens
        token = context.step(temperature=0).token_id
        assert client.stats()[0].computed_tokens - before == 3
        assert [token] == greedy(client, PROMPT[:43], 1)
        with pytest.raises(tokenloom.NotFoundError):
            reader.context(snapshot="prefix")
    with pytest.raises(tokenloom.NotFoundError, match="SNAPSHOT"):
        client.session(near_snapshot="prefix")


def test_an_operator_closes_a_session(client, session):
    context = session.context(PROMPT)
    context.step()
    client.close_session(session.info.id)
    assert held(client, session) is None
    with pytest.raises(tokenloom.AbortedError, match="CLOSED"):
        context.step()
    with pytest.raises(tokenloom.NotFoundError, match="SESSION"):
        client.close_session(session.info.id)


def test_a_disconnect_frees_all_and_fails_what_is_sent_later(client, tiny_stack):
    with tokenloom.Client(tiny_stack.address) as other:
        session = other.session()
        context = session.context(PROMPT)
        context.step()
        assert held(client, session) == 6
    wait_until(lambda: client.stats()[0].held_pages == 0)
    with pytest.raises(tokenloom.TokenloomError) as raised:
        context.step()
    assert raised.value.code == grpc.StatusCode.CANCELLED


def test_misuse_is_named_and_harms_nothing(client, session):
    with pytest.raises(tokenloom.NotFoundError, match="MODEL"):
        client.session(model="none")
    with pytest.raises(TypeError, match="modle"):
        client.session(modle="none")
    with session.context() as context:
        for kind, call in [
            (ValueError, context.step),
            (TypeError, lambda: context.fill("text")),
            (tokenloom.InvalidArgumentError, lambda: context.fill([1, -1])),
            (ValueError, lambda: context.roll_back(1)),
            (tokenloom.InvalidArgumentError, lambda: context.forward([1, 2], positions=[0])),
            (ValueError, lambda: context.forward([])),
        ]:
            with pytest.raises(kind):
                call()
        context.fill(PROMPT)
        with pytest.raises(tokenloom.InvalidArgumentError, match="temprature"):
            context.step(temprature=0)
        assert ids(context.generate(3, temperature=0)) == greedy(client, PROMPT, 3)
    with pytest.raises(RuntimeError, match="closed"):
        context.step()
