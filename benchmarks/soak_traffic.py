"""The soak's requests. Each is a function of its seed, and returns what any run of it must agree on."""

import itertools
import random
import time
from dataclasses import dataclass

import grpc

from tests.support.calls import SMALL_WINDOW, bearer, error_info, join, read_all, request
from tests.support.tiny_models import CORPUS, VOCAB_SIZE
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1 import inference_pb2_grpc, session_pb2, session_pb2_grpc

# A call that takes this long has hung.
HANG_SECONDS = 240
SLOW_READER_SECONDS = 1
PAGE_SIZE = 16
SHARES = {"stream": 40, "unary": 18, "cancelled": 12, "slow": 4, "score": 7, "embed": 7, "session": 12}
# Each tenant's token is its name. The last has so few places that it is often told to wait.
TENANTS = ["search", "support", "research", "trial"]


class Failed(Exception):
    """Its argument is the reason."""


@dataclass(frozen=True)
class Outcome:
    # Token ids for each choice, and anything else that must be equal.
    tokens: list
    rest: object = None
    # Set when the call was cut short on purpose, so that its tokens are only a start.
    cut: str = ""
    # Empty for a session, and for a stream that was cancelled unread.
    fingerprint: str = ""

    def agrees_with(self, undisturbed):
        if not self.cut:
            return self == undisturbed
        return self.fingerprint in ("", undisturbed.fingerprint) and all(
            whole[: len(part)] == part for part, whole in zip(self.tokens, undisturbed.tokens, strict=False)
        )


def kind_of(seed):
    return random.Random(f"kind {seed}").choices(list(SHARES), SHARES.values())[0]


def tenant_of(seed):
    return random.Random(f"tenant {seed}").choice(TENANTS)


def send(service, seed, disturbed, outages=True):
    """Tries again only where a caller is meant to: a generation must survive any lost executor by itself."""
    kind, tenant = kind_of(seed), tenant_of(seed)
    retried = {"QUOTA"} if tenant == "trial" else set()
    if kind == "session":
        retried.add("OUT_OF_PAGES")
    if outages:
        retried |= {"NOT_READY", "EXECUTOR_LOST"} if kind == "session" else {"NOT_READY"}
    options = {"timeout": HANG_SECONDS, "metadata": bearer(tenant)}
    deadline = time.monotonic() + HANG_SECONDS
    while True:
        try:
            return _send_once(service, kind, random.Random(seed), disturbed, options)
        except grpc.RpcError as error:
            reason = error_info(error).reason or error.code().name
        except Failed as error:
            (reason,) = error.args
        if reason not in retried or time.monotonic() > deadline:
            raise Failed(f"{kind} {seed} ended with {reason}")
        time.sleep(0.1)


def _send_once(service, kind, dice, disturbed, options):
    prompt = _prompt(dice)
    if kind == "score":
        continuations = [{"text": text[: dice.randint(1, 60)]} for text in CORPUS]
        asked = pb.ScoreRequest(prompt={"tokens": {"ids": prompt}}, continuations=continuations)
        answer = service.inference.Score(asked, **options)
        return Outcome([], list(answer.results), fingerprint=answer.fingerprint)
    if kind == "embed":
        asked = pb.EmbedRequest(
            inputs=[{"tokens": {"ids": prompt}}],
            pooling=dice.choice([pb.POOLING_UNSPECIFIED, pb.POOLING_LAST, pb.POOLING_MEAN]),
        )
        answer = service.inference.Embed(asked, **options)
        return Outcome([], list(answer.embeddings), fingerprint=answer.fingerprint)
    if kind == "session":
        return _decode_in_session(service, prompt, dice, options)
    asked = _generation(prompt, dice, long=kind == "slow")
    if kind == "unary" or not disturbed:
        return _outcome(service.inference.Generate(asked, **options))
    if kind == "slow":
        return _read_slowly(service, asked, dice, options)
    stream = service.inference.GenerateStream(asked, **options)
    if kind == "stream":
        return _outcome(join(list(stream)))
    messages = list(itertools.islice(stream, dice.randint(0, 12)))
    stream.cancel()
    return _outcome(join(messages), "cancelled") if messages else Outcome([], cut="cancelled")


def _prompt(dice):
    """Starts with one of a few prefixes, so that the cache and the router take part."""
    shared = random.Random(dice.randrange(6)).choices(range(3, VOCAB_SIZE), k=dice.choice([0, 40, 96]))
    return shared + dice.choices(range(3, VOCAB_SIZE), k=dice.randint(1, 40))


def _generation(prompt, dice, long):
    sampling = dice.choice([{"temperature": 0}, {"top_p": 0.9}, {"frequency_penalty": 0.5, "top_k": 40}])
    if long:
        return request(prompt, 300, dice.getrandbits(64), sampling, {"ignore_eos": True}, logprobs=20)
    stopping = dice.choice([{}, {"ignore_eos": True}, {"strings": ["the", "o"], "min_tokens": 8}])
    extras = dice.choice([{}, {}, {"n": 3}, {"logprobs": 3}, {"constraint": {"regex": "[a-f]{20,60}"}}])
    priority = dice.randrange(4)
    return request(
        prompt, dice.randint(8, 160), dice.getrandbits(64), sampling, stopping, priority=priority, **extras
    )


def _outcome(response, cut=""):
    rest = list(response.choices), response.usage.prompt_tokens, response.usage.completion_tokens
    return Outcome([list(choice.token_ids) for choice in response.choices], rest, cut, response.fingerprint)


def _read_slowly(service, asked, dice, options):
    with grpc.insecure_channel(service.address, SMALL_WINDOW) as channel:
        stream = inference_pb2_grpc.InferenceServiceStub(channel).GenerateStream(asked, **options)
        first = next(stream)
        time.sleep(SLOW_READER_SECONDS * dice.choice([0.3, 2.5]))
        messages, reason = read_all(stream, [first])
    if reason not in (None, "SLOW_READER"):
        raise Failed(reason)
    return _outcome(join(messages), reason or "")


def _decode_in_session(service, prompt, dice, options):
    count, sample = dice.randint(4, 40), {"seed": dice.getrandbits(32)}
    pages = range((len(prompt) + count) // PAGE_SIZE + 1)
    commands = [{"allocate": {"kind": session_pb2.RESOURCE_KIND_KV_PAGE, "handles": pages}}]
    for index in range(count):
        last_page, last_slot = divmod(len(prompt) + index - 1, PAGE_SIZE)
        forward = {
            "inputs": [{"last_sampled": True} if index else {"tokens": {"ids": prompt}}],
            "kv_pages": pages[: last_page + 1],
            "last_page_len": last_slot + 1,
            "outputs": [{"row": 0 if index else len(prompt) - 1, "sample": sample}],
        }
        commands.append({"forward": forward})
    requests = (session_pb2.OpenRequest(id=number, **command) for number, command in enumerate(commands, 1))
    responses = list(session_pb2_grpc.SessionServiceStub(service.channel).Open(requests, **options))
    for response in responses:
        if response.HasField("failure"):
            raise Failed(response.failure.reason)
    if len(responses) != len(commands):
        raise Failed(f"{len(responses)} responses to {len(commands)} requests")
    return Outcome([[output.sample.token_id for response in responses for output in response.outputs]])
