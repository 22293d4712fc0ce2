"""The soak's requests. Each is a function of its seed, and returns what any run of it must agree on."""

import contextlib
import itertools
import random
import time
import uuid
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
SHARES = {"stream": 40, "unary": 18, "cancelled": 12, "slow": 4, "score": 7, "embed": 7}
SHARES |= {"session": 12, "snapshot": 4}
# A session that is silent for this long is parked.
PAUSE_SECONDS = 0.7
# One that a failed try can't drop must be gone before the executors are checked for leaks.
SNAPSHOT_SECONDS = 20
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
    # A tenant that is refused between an export and its drop would leave the snapshot to expire.
    tenants = TENANTS[:-1] if kind_of(seed) == "snapshot" else TENANTS
    return random.Random(f"tenant {seed}").choice(tenants)


def send(service, seed, disturbed, outages=True):
    """Tries again only where a caller is meant to: generations and sessions must survive a lost executor."""
    kind, tenant = kind_of(seed), tenant_of(seed)
    retried = {"QUOTA"} if tenant == "trial" else set()
    if kind in ("session", "snapshot"):
        retried.add("OUT_OF_PAGES")
    if kind == "snapshot":
        # It is lost if the store goes with its executor, and other weights can't use it.
        retried |= {"SNAPSHOT", "EXECUTOR_LOST"}
    if outages:
        retried.add("NOT_READY")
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
        return _decode_in_session(service, prompt, dice, disturbed, options)
    if kind == "snapshot":
        return _hand_over_a_snapshot(service, prompt, dice, disturbed, options)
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


def _decode_in_session(service, prompt, dice, disturbed, options):
    """Decodes, forks, and goes on in both branches, one of which is rolled back first."""
    count, more, sample = dice.randint(4, 24), dice.randint(2, 8), {"seed": dice.getrandbits(32)}
    end, pauses = len(prompt) + count - 1, dice.random() < 0.6 and disturbed
    pages = range((end + more) // PAGE_SIZE + 1)
    fork = range(100, 100 + len(pages))
    before = [{"allocate": _pages(pages)}, *_decoding(pages, 0, prompt, count, sample)]
    before.append({"fork": {"source": _pages(pages), "handles": fork}})
    after = [
        {"queue": 1, "after": [len(before)], **command}
        for command in _decoding(fork, end - 3, prompt[:2], more, sample)
    ]
    after += _decoding(pages, end, None, more, sample)
    return Outcome([_run_session(service, [before, after], pauses, options)])


def _hand_over_a_snapshot(service, prompt, dice, disturbed, options):
    """A second session, on whichever executor is less busy, goes on from where the first has ended."""
    name, sample = uuid.uuid4().hex, {"seed": dice.getrandbits(32)}
    pages = range(-(-len(prompt) // PAGE_SIZE))
    export = {"name": name, "resources": _pages(pages), "ttl_seconds": SNAPSHOT_SECONDS}
    first = [
        {"allocate": _pages(pages)},
        *_decoding(pages, 0, prompt, 1, sample),
        {"export_snapshot": export},
    ]
    tokens = _run_session(service, [first], False, options)
    start = [{"import_snapshot": {"name": name}}, {"drop_snapshot": {"name": name}}]
    rest = [{"allocate": _pages([len(pages)])}]
    rest += _decoding(range(len(pages) + 1), len(prompt), tokens, PAGE_SIZE, sample)
    try:
        return Outcome([tokens + _run_session(service, [start, rest], disturbed, options)])
    except (Failed, grpc.RpcError):
        with contextlib.suppress(Failed, grpc.RpcError):
            _run_session(service, [[{"start": {"near_snapshot": name}}, start[-1]]], False, options)
        raise


def _pages(handles):
    return {"kind": session_pb2.RESOURCE_KIND_KV_PAGE, "handles": handles}


def _decoding(pages, slot, tokens, count, sample):
    """Passes from this slot on that sample `count` tokens. The first runs `tokens`, or the last sampled."""
    for _ in range(count):
        rows = len(tokens) if tokens else 1
        last_page, last_slot = divmod(slot + rows - 1, PAGE_SIZE)
        forward = {
            "inputs": [{"tokens": {"ids": tokens}} if tokens else {"last_sampled": True}],
            "kv_pages": pages[: last_page + 1],
            "last_page_len": last_slot + 1,
            "outputs": [{"row": rows - 1, "sample": sample}],
        }
        yield {"forward": forward}
        slot, tokens = slot + rows, None


def _run_session(service, bursts, pauses, options):
    """Returns what was sampled, in the order of the requests."""

    def requests():
        ids = itertools.count(1)
        for number, burst in enumerate(bursts):
            time.sleep(PAUSE_SECONDS if number and pauses else 0)
            yield from (session_pb2.OpenRequest(id=next(ids), **command) for command in burst)

    stream = session_pb2_grpc.SessionServiceStub(service.channel).Open(requests(), **options)
    responses = sorted(stream, key=lambda response: response.id)
    for response in responses:
        if response.HasField("failure"):
            raise Failed(response.failure.reason)
    if [response.id for response in responses] != list(range(1, sum(map(len, bursts)) + 1)):
        raise Failed("responses that don't match the requests")
    return [output.sample.token_id for response in responses for output in response.outputs]
