"""Checks a public request, and turns it into work for an executor. Meant for a worker thread."""

import secrets

from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import bad_field
from tokenloom_common.field_checks import check_adapter, check_at_most, check_enum, check_ids, check_sampling
from tokenloom_frontend.core import limits
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.text.limits import check_count
from tokenloom_frontend.text.output.assembler import Assembler


def generation(
    request: inference_pb2.GenerateRequest, model: ServedModel, call: Call
) -> tuple[executor_pb2.Generation, list[Assembler]]:
    """The work, and an assembler for each choice."""
    info, stopping = model.info, request.stopping
    check_sampling(request.sampling, info.vocab_size)
    check_adapter(request.adapter)
    call.account.check_adapter(request.adapter)
    priority = checked_priority(request.priority, call)
    check_at_most(request.n, limits.MAX_CHOICES, "n")
    check_at_most(request.logprobs, info.limits.max_top_logprobs, "logprobs")
    if stopping.HasField("max_tokens"):
        if not stopping.max_tokens:
            raise bad_field("stopping.max_tokens", "must be at least 1, or unset")
        check_at_most(stopping.min_tokens, stopping.max_tokens, "stopping.min_tokens")
    check_count("stopping.token_ids", len(stopping.token_ids), limits.MAX_STOP_IDS, "ids")
    check_ids(stopping.token_ids, info.vocab_size, "stopping.token_ids")
    room = info.context_length - 1
    limits.check_fits(len(request.prompt.tokens.ids), room, info, "prompt")
    limits.check_chats([request.prompt], "prompt")
    task = model.text.prepare(request, room, call.account.name)
    limits.check_tokens(task.prompt, room, info, "prompt")
    work = executor_pb2.Generation(
        request_id=call.request_id,
        prompt=task.prompt,
        sampling=model.text.sampling(request.sampling),
        max_tokens=stopping.max_tokens or None,
        min_tokens=stopping.min_tokens,
        ending_ids=_ending_ids(stopping, model, task.turn_end_ids),
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        priority=priority,
        tenant=call.account.to_proto(),
        cache_scope=call.cache_scope(request.cache_salt),
        adapter=request.adapter if request.adapter.name else None,
        grammar=task.grammar,
        reasoning=task.reasoning,
        traceparent=call.traceparent,
    )
    if not work.sampling.HasField("seed"):
        work.sampling.seed = secrets.randbits(53)
    return work, [task.assembler() for _ in range(request.n or 1)]


def scoring(request: inference_pb2.ScoreRequest, model: ServedModel, call: Call) -> executor_pb2.Scoring:
    info, text = model.info, model.text
    check_adapter(request.adapter)
    call.account.check_adapter(request.adapter)
    priority = checked_priority(request.priority, call)
    check_at_most(request.top_logprobs, info.limits.max_top_logprobs, "top_logprobs")
    limits.check_inputs(len(request.continuations), "continuations")
    if request.append_eos and not text.eos_ids:
        raise bad_field("append_eos", "can't be set: the model has no end-of-sequence token")
    limits.check_chats([request.prompt], "prompt")
    limits.check_fits(len(request.prompt.tokens.ids), room := info.context_length - 1, info, "prompt")
    prompt = text.encode(request.prompt, "prompt", room, with_images=True).ids
    limits.check_tokens(prompt, room, info, "prompt")
    work = executor_pb2.Scoring(
        request_id=call.request_id,
        prompt=prompt,
        top_logprobs=request.top_logprobs,
        adapter=request.adapter if request.adapter.name else None,
        priority=priority,
        tenant=call.account.to_proto(),
        cache_scope=call.cache_scope(request.cache_salt),
        traceparent=call.traceparent,
    )
    room, total = info.context_length - len(work.prompt), 0
    max_total = min(limits.MAX_INPUT_TOKENS, limits.MAX_SCORED_ENTRIES // (request.top_logprobs + 1))
    for index, continuation in enumerate(request.continuations):
        field = f"continuations[{index}]"
        if continuation.WhichOneof("kind") not in ("text", "tokens"):
            raise bad_field(field, "must be text or tokens")
        limits.check_fits(len(continuation.tokens.ids), room, info, field)
        ids = list(continuation.tokens.ids) or text.encode_plain(continuation.text, field, room)
        if request.append_eos:
            ids = [*ids, text.eos_ids[0]]
        limits.check_tokens(ids, room, info, field)
        check_count("continuations", total := total + len(ids), max_total, "tokens in all")
        work.continuations.add(ids=ids)
    return work


def checked_priority(asked: common_pb2.Priority, call: Call) -> common_pb2.Priority:
    check_enum(asked, common_pb2.Priority, "priority")
    return call.account.priority(asked)


def _encode(prompt: inference_pb2.Prompt, room: int, model: ServedModel, field: str) -> list[int]:
    limits.check_fits(len(prompt.tokens.ids), room, model.info, field)
    ids = model.text.encode(prompt, field, room).ids
    limits.check_tokens(ids, room, model.info, field)
    return ids


def _ending_ids(stopping: inference_pb2.Stopping, model: ServedModel, turn_ends: frozenset[int]) -> list[int]:
    text = model.text
    ids = {*stopping.token_ids, *(() if stopping.ignore_eos else turn_ends.union(text.eos_ids))}
    barred = ids.union(text.missing_ids)
    if stopping.min_tokens and all(token_id in barred for token_id in range(len(text.pieces))):
        raise bad_field("stopping.token_ids", "holds every token, which leaves none to reach min_tokens with")
    return sorted(ids)
