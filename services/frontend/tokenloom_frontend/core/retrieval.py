"""Checks Embed and Rerank requests, and turns them into work for an executor. Meant for a worker thread."""

import math
from collections.abc import Callable

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_common.field_checks import MAX_NAME_LENGTH, check_at_most, check_enum, check_ids
from tokenloom_frontend.core import limits
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.core.requests import checked_priority
from tokenloom_frontend.text.limits import check_count


def embedding(request: pb.EmbedRequest, model: ServedModel, call: Call) -> executor_pb2.Embedding:
    check_enum(request.pooling, pb.Pooling, "pooling")
    work = _new_work(request, request.cache_salt, call)
    limits.check_inputs(len(request.inputs), "inputs")
    check_at_most(request.dimensions, model.embedding_size, "dimensions")
    if request.pooling == pb.POOLING_FIRST and model.generates:
        problem = f"pooling can't be POOLING_FIRST: that is for encoders, and {model.name} is a decoder"
        raise RequestError("UNSUPPORTED", problem, field="pooling")
    limits.check_chats(request.inputs, "inputs")
    work.pooling, work.normalize = request.pooling, request.normalize or not request.HasField("normalize")
    work.dimensions = request.dimensions or min(model.text.retrieval.default_dimensions, model.embedding_size)
    reader, prefix, total = _InputReader(model, request.truncate), _prefix(request.prompt_name, model), 0
    prefix_length = reader.prefix_length(prefix)
    for index, prompt in enumerate(request.inputs):
        field, is_text = f"inputs[{index}]", prompt.HasField("text")
        if request.prompt_name and not is_text:
            raise bad_field(field, "must be text, to take the prefix that prompt_name names")
        ids = reader.text(prefix + prompt.text, field) if is_text else reader.other(prompt, field)
        check_count("inputs", total := total + len(ids), limits.MAX_INPUT_TOKENS, "tokens in all")
        work.inputs.add(ids=ids)
        work.prefix_lengths.append(prefix_length * is_text)
    return work


def reranking(request: pb.RerankRequest, model: ServedModel, call: Call) -> executor_pb2.Embedding:
    work = _new_work(request, "", call)
    work.rerank = True
    limits.check_inputs(len(request.documents), "documents")
    reader, total = _InputReader(model, request.truncate), 0
    # A cut depends on which text is longer, so the query is read whole, and each document at least as far.
    query = reader.half(model.text.retrieval.default_prompt + request.query, limits.MAX_IDS, "query")
    needed = max(len(query), model.input_length)
    for index, document in enumerate(request.documents):
        field = f"documents[{index}]"
        ids, second_segment = reader.pair(query, reader.half(document, needed, field), field)
        check_count("documents", total := total + len(ids), limits.MAX_INPUT_TOKENS, "tokens with the query")
        work.inputs.add(ids=ids)
        work.second_segments.append(second_segment)
    return work


def ranking(logits: pb.EmbedResponse, top_n: int) -> pb.RerankResponse:
    response = pb.RerankResponse(usage=logits.usage, fingerprint=logits.fingerprint)
    best_first = sorted(enumerate(each.values[0] for each in logits.embeddings), key=lambda pair: -pair[1])
    for index, logit in best_first[: top_n or None]:
        # This form of the sigmoid can't overflow.
        score = math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))
        response.results.add(index=index, logit=logit, score=score)
    return response


def _new_work(request: pb.EmbedRequest | pb.RerankRequest, salt: str, call: Call) -> executor_pb2.Embedding:
    return executor_pb2.Embedding(
        request_id=call.request_id,
        priority=checked_priority(request.priority, call),
        tenant=call.account.to_proto(),
        cache_scope=call.cache_scope(salt),
        traceparent=call.traceparent,
    )


def _prefix(name: str, model: ServedModel) -> str:
    settings = model.text.retrieval
    if not name:
        return settings.default_prompt
    if not settings.prompts:
        problem = f"prompt_name can't be set: {model.name} names no prompts, so put any prefix in each input"
        raise RequestError("UNSUPPORTED", problem, field="prompt_name")
    if name not in settings.prompts:
        raise bad_field(
            "prompt_name", f"must be one of {', '.join(settings.prompts)}, not {name[:MAX_NAME_LENGTH]!r}"
        )
    return settings.prompts[name]


class _InputReader:
    """Encodes inputs, and cuts them as transformers does: the ids that the tokenizer adds all stay."""

    def __init__(self, model: ServedModel, truncate: bool) -> None:
        self._model, self._text, self._settings = model, model.text, model.text.retrieval
        self._truncate, self._room = truncate, model.input_length

    def prefix_length(self, prefix: str) -> int:
        if not prefix:
            return 0
        ids = self._text.encode(pb.Prompt(text=prefix), "prompt_name").ids
        return len(ids) - len(self._text.trailing_ids)

    def text(self, text: str, field: str) -> list[int]:
        def encode(part: str, limit: int) -> list[int]:
            return self._text.encode_text(part, f"{field}.text", limit, repeats_end=not self._model.generates)

        # With a tokenizer that adds nothing, an empty text would have no state to pool.
        ids = self._enough_of(text, encode, self._room, field) or self._text.eos_ids[:1]
        return self._checked(self._fitted(ids), field)

    def other(self, prompt: pb.Prompt, field: str) -> list[int]:
        """Tokens, or a chat."""
        if not self._truncate:
            self._check_fits(len(prompt.tokens.ids), field)
        ids = self._text.encode(prompt, field, limits.MAX_IDS if self._truncate else self._room).ids
        return self._checked(self._fitted(ids), field)

    def half(self, text: str, count: int, field: str) -> list[int]:
        """One text of a pair. A special token that it spells stays text, so it can't pose as the other."""
        ids = self._enough_of(
            text, lambda part, limit: self._text.encode_plain(part, field, limit), count, field
        )
        if not self._truncate:
            self._check_fits(len(ids), field)
        return ids

    def pair(self, query: list[int], document: list[int], field: str) -> tuple[list[int], int]:
        """The ids, and where those of type 1 start. The longer text is cut first."""
        before, between, after, typed_separators = self._text.pair_template
        room = self._room - len(before) - len(between) - len(after)
        if self._truncate and len(query) + len(document) > room:
            shorter = min(len(query), len(document), room // 2)
            kept = room - shorter if len(query) > len(document) else shorter
            query, document = self._cut(query, kept), self._cut(document, room - kept)
        first = [*before, *query, *between]
        ids = self._checked([*first, *document, *after] or self._text.eos_ids[:1], field, " with the query")
        return ids, len(ids) if typed_separators is None else len(first) - typed_separators

    def _enough_of(
        self, text: str, encode: Callable[[str, int], list[int]], count: int, field: str
    ) -> list[int]:
        """Of a text that will be cut, only `count` tokens are needed, and a margin for its torn end."""
        if self._settings.wants_chats:
            problem = (
                f"{field} can't be plain text: {self._model.name} was trained on its chat template's output"
            )
            raise RequestError("UNSUPPORTED", problem, field=field)
        if not self._truncate:
            return encode(text, self._room)
        chars = 8 * self._room
        while True:
            ids = encode(text[-chars:] if self._settings.cuts_start else text[:chars], limits.MAX_IDS)
            if chars >= len(text) or len(ids) > count + self._room:
                return ids
            chars *= 2

    def _fitted(self, ids: list[int]) -> list[int]:
        if not self._truncate or len(ids) <= self._room:
            return ids
        leading, trailing = self._text.leading_ids, self._text.trailing_ids
        first = len(leading) * (ids[: len(leading)] == leading)
        end = len(ids) - len(trailing) * (ids[len(ids) - len(trailing) :] == trailing)
        return [*ids[:first], *self._cut(ids[first:end], self._room - first - len(ids[end:])), *ids[end:]]

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(0, len(ids) - count) :] if self._settings.cuts_start else ids[: max(0, count)]

    def _checked(self, ids: list[int], field: str, counting: str = "") -> list[int]:
        if not ids:
            raise bad_field(field, "must have at least one token")
        self._check_fits(len(ids), field, counting)
        check_ids(ids, self._model.info.vocab_size, field)
        return ids

    def _check_fits(self, count: int, field: str, counting: str = "") -> None:
        if count > (room := self._room):
            problem = f"{field} has {count} tokens{counting}, and the model takes {room}"
            advice = "" if self._truncate else ": shorten it, or set truncate"
            raise RequestError(
                "CONTEXT_OVERFLOW", problem + advice, field=field, tokens=count, context_length=room
            )
