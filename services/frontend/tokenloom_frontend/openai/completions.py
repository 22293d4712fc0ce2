"""/v1/completions. Each prompt is a call of its own, and an echo's log-probabilities come from Score."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from google.rpc import code_pb2
from pydantic import Field

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.openai.backend import InferenceBackend, StreamingBackend
from tokenloom_frontend.openai.bodies import Json, Prompts, Uint32
from tokenloom_frontend.openai.choices import ChoicesBody, ChoicesExchange, summed
from tokenloom_frontend.openai.errors import rename_field
from tokenloom_frontend.openai.exchange import (
    MAX_PROMPTS,
    EventWriter,
    prompt_messages,
    run_together,
    spelled,
    token_ids,
)
from tokenloom_frontend.openai.logprobs import CompletionLogprobs, check_logprob_count
from tokenloom_frontend.openai.sampling import SAMPLING_RENAMINGS, choose_weights, constrain
from tokenloom_frontend.text.limits import check_count

# Of a whole answer's prompts, this many run at once. A stream's all do, so it can have no more.
MAX_OPEN_PROMPTS = 64
# A stream keeps back this much at most while some of its prompts have yet to start.
_HELD_BYTES = 1 << 20
_KIND = "text_completion"


class CompletionBody(ChoicesBody):
    neutral: ClassVar[Json] = ChoicesBody.neutral | {"suffix": "", "add_special_tokens": True}

    prompt: Prompts
    max_tokens: Uint32 = Field(16, description="With echo, it may be 0.")
    logprobs: Uint32 | None = Field(None, description="How many alternatives to give for each token.")
    echo: bool = False

    @classmethod
    def check_keys(cls, given: Json) -> None:
        # The best n of n are all of them.
        if given.get("best_of") == given.get("n", 1):
            del given["best_of"]
        super().check_keys(given)


@dataclass
class _PromptRun:
    number: int
    prompt: pb.Prompt
    # Known only where the answer needs them.
    ids: list[int] = field(default_factory=list)
    echo: str = ""
    echo_logprobs: Json | None = None
    usage: pb.Usage = field(default_factory=pb.Usage)
    # Of each choice that has begun.
    logprobs: dict[int, CompletionLogprobs] = field(default_factory=dict)
    choices: list[Json] = field(default_factory=list)


class CompletionExchange(ChoicesExchange):
    """Continues text or ids."""

    schema = CompletionBody

    def __init__(self, body: CompletionBody, request_id: str) -> None:
        super().__init__(body, request_id, "cmpl-")
        if not (body.max_tokens or body.echo):
            raise bad_field("max_tokens", "must be at least 1, unless echo is set")
        self._runs = [_PromptRun(*entry) for entry in enumerate(prompt_messages(body.prompt, "prompt"))]
        check_count("n", body.n * len(self._runs), MAX_PROMPTS, "choices over all prompts")
        if body.stream:
            check_count("prompt", len(self._runs), MAX_OPEN_PROMPTS, "entries to stream")
        self._echoes = body.echo
        self._logprob_count = 0
        # All but the prompt.
        self._shared = shared = body.generate_request(request_id, body.max_tokens)
        shared.n = body.n
        if body.logprobs is not None:
            shared.logprobs = body.logprobs
        constraint = constrain(shared, body.response_format, "response_format")
        self.renamings = [*SAMPLING_RENAMINGS, constraint, ("^top_logprobs", "logprobs")]

    async def answer(self, backend: InferenceBackend) -> Json:
        async def complete(run: _PromptRun) -> None:
            await self._read_prompt(run, backend)
            if self._shared.stopping.max_tokens:
                response = await backend.call("Generate", self._request(run))
            else:
                response = self._nothing(run)
            self.note_source(response)
            run.usage.CopyFrom(response.usage)
            if self._shared.HasField("logprobs"):
                self._count_logprobs(response.usage.completion_tokens)
            size = response.ByteSize() + len(run.ids) * self._shared.n
            run.choices = await backend.offload(
                size, lambda: [self._choice(run, c) for c in response.choices]
            )

        await choose_weights(self._shared, self.model, backend)
        await _in_turns(self._runs, lambda run: self._naming_prompt(run, complete(run)))
        self.usage = summed(run.usage for run in self._runs)
        return self.whole(_KIND, [choice for run in self._runs for choice in run.choices])

    async def stream(self, backend: StreamingBackend, write: EventWriter) -> None:
        # Chunks are held until every prompt has been accepted, so that a refusal is still a status.
        # Waiting instead would count as slow reading, and keep the pages that the other prompts wait for.
        held, unstarted = bytearray(), {run.number for run in self._runs}

        async def send(run: _PromptRun, chunks: bytes) -> None:
            if unstarted:
                unstarted.discard(run.number)
                held.extend(chunks)
                if unstarted and len(held) < _HELD_BYTES:
                    return
                chunks = bytes(held)
                unstarted.clear()
                held.clear()
            await write(chunks)

        async def complete(run: _PromptRun) -> None:
            async def relay(response: pb.GenerateStreamResponse) -> None:
                size = response.ByteSize()
                if not run.logprobs:
                    self.note_source(response)
                    size += len(run.ids) * self._shared.n
                self.usage.completion_tokens += sum(len(choice.token_ids) for choice in response.choices)
                if response.HasField("usage"):
                    run.usage.CopyFrom(response.usage)
                await send(run, await backend.offload(size, lambda: self._chunks(run, response)))

            await self._read_prompt(run, backend)
            self.usage.prompt_tokens += len(run.ids)
            if self._shared.stopping.max_tokens:
                await backend.stream(self._request(run), relay)
            else:
                await relay(self._nothing(run))

        await choose_weights(self._shared, self.model, backend)
        await run_together(self._naming_prompt(run, complete(run)) for run in self._runs)
        self.usage = summed(run.usage for run in self._runs)
        await write(self.closing_events(_KIND))

    async def _naming_prompt(self, run: _PromptRun, work: Awaitable[None]) -> None:
        try:
            await work
        except RequestError as error:
            name = f"prompt[{run.number}]" if len(self._runs) > 1 else "prompt"
            rename_field(error, [(r"^(prompt|continuations|token_ids)\b.*", name)])
            raise

    def _request(self, run: _PromptRun) -> pb.GenerateRequest:
        request = pb.GenerateRequest(prompt=run.prompt)
        request.MergeFrom(self._shared)
        return request

    def _nothing(self, run: _PromptRun) -> pb.GenerateStreamResponse:
        """The outcome of generating no token."""
        choices = [pb.Choice(index=i, finish_reason=pb.FINISH_REASON_LENGTH) for i in range(self._shared.n)]
        usage = pb.Usage(prompt_tokens=len(run.ids))
        return pb.GenerateStreamResponse(model=self._shared.model, choices=choices, usage=usage)

    async def _read_prompt(self, run: _PromptRun, backend: InferenceBackend) -> None:
        model = self._shared.model
        if self._echoes or self.returns_ids or self.counts_as_it_goes:
            run.ids = await token_ids(backend, model, run.prompt)
        if not self._echoes:
            return
        if not run.ids:
            raise bad_field("prompt", "must have at least one token")
        run.echo = run.prompt.text or await spelled(backend, model, run.ids)
        if self._shared.HasField("logprobs") and run.echo_logprobs is None:
            first = pb.TokenLogprob(piece=(await spelled(backend, model, run.ids[:1])).encode())
            entries = [first, *await self._score(run.ids, backend)]
            self._count_logprobs(len(entries) * self._shared.n)
            size = len(entries) * (self._shared.logprobs + 1) * 16
            run.echo_logprobs = await backend.offload(size, lambda: _echo_columns(entries, run.echo))

    async def _score(self, ids: list[int], backend: InferenceBackend) -> Iterable[pb.TokenLogprob]:
        """Of all ids but the first. Generate then finds the prompt's pages in the cache."""
        shared = self._shared
        if len(ids) == 1:
            return ()
        request = pb.ScoreRequest(
            model=shared.model,
            prompt={"tokens": {"ids": ids[:1]}},
            continuations=[{"tokens": {"ids": ids[1:]}}],
            top_logprobs=shared.logprobs,
            adapter=shared.adapter,
            priority=shared.priority,
            cache_salt=shared.cache_salt,
            request_id=shared.request_id,
        )
        try:
            response: pb.ScoreResponse = await backend.call("Score", request)
        except RequestError as error:
            if error.reason == "CONTEXT_OVERFLOW" and (length := error.metadata.get("context_length")):
                error.message = (
                    f"{error.metadata['field']} has {len(ids)} tokens, and the context is {length}"
                )
            raise
        self.fingerprint = self.fingerprint or response.fingerprint
        return response.results[0].tokens

    def _count_logprobs(self, tokens: int) -> None:
        self._logprob_count += tokens * (self._shared.logprobs + 1)
        check_logprob_count(self._logprob_count)

    def _chunks(self, run: _PromptRun, response: pb.GenerateStreamResponse) -> bytes:
        return b"".join([self.chunk(_KIND, self._choice(run, choice)) for choice in response.choices])

    def _choice(self, run: _PromptRun, choice: pb.Choice) -> Json:
        """A choice's first delta, or the whole of it, starts with the echo."""
        text, logprobs, begins = self.text(choice), None, choice.index not in run.logprobs
        if begins:
            text = run.echo + text
            run.logprobs[choice.index] = CompletionLogprobs(len(run.echo))
        if self._shared.HasField("logprobs"):
            logprobs = run.logprobs[choice.index].columns(choice.logprobs)
            if begins and run.echo_logprobs:
                logprobs = {name: run.echo_logprobs[name] + column for name, column in logprobs.items()}
        described = self.choice(choice, run.number * self._shared.n + choice.index, logprobs, text=text)
        return described | {"prompt_token_ids": run.ids} if begins and self.returns_ids else described


def _echo_columns(entries: list[pb.TokenLogprob], text: str) -> Json:
    reader = CompletionLogprobs()
    columns = reader.columns(entries)
    # Nothing comes before the first token to predict it.
    columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
    # The tokenizer may have put a BOS or a space in front, which the text lacks.
    added = reader.offset - len(text)
    return columns | {"text_offset": [max(offset - added, 0) for offset in columns["text_offset"]]}


async def _in_turns(runs: list[_PromptRun], complete: Callable[[_PromptRun], Awaitable[None]]) -> None:
    """Runs several at once, and fewer if the service has no room for as many."""
    waiting, running = deque(runs), 0

    async def work() -> None:
        nonlocal running
        while waiting:
            run = waiting.popleft()
            running += 1
            try:
                await complete(run)
            except RequestError as error:
                if error.code != code_pb2.RESOURCE_EXHAUSTED or running == 1:
                    raise
                waiting.appendleft(run)
                return
            finally:
                running -= 1

    await run_together(work() for _ in runs[:MAX_OPEN_PROMPTS])
