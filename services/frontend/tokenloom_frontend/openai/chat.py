"""/v1/chat/completions."""

from typing import ClassVar

from pydantic import Field

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import bad_field
from tokenloom_frontend.openai.backend import InferenceBackend, StreamingBackend
from tokenloom_frontend.openai.bodies import BodyPart, Json, Many, Positive, Uint32, unsupported
from tokenloom_frontend.openai.choices import ChoicesBody, ChoicesExchange
from tokenloom_frontend.openai.conversation import (
    CHAT_RENAMINGS,
    Content,
    ConversationFields,
    Effort,
    chat_message,
)
from tokenloom_frontend.openai.errors import Renaming
from tokenloom_frontend.openai.exchange import EventWriter, token_ids
from tokenloom_frontend.openai.logprobs import chat_logprobs, check_logprob_count
from tokenloom_frontend.openai.sampling import SAMPLING_RENAMINGS, choose_weights, constrain, json_text
from tokenloom_frontend.text.limits import MAX_MESSAGES, check_count

MESSAGE_RENAMINGS: list[Renaming] = [
    *CHAT_RENAMINGS,
    (r"((?:^tools|\.tool_calls)\[\d+\])\.", r"\1.function."),
]
_CHUNK = "chat.completion.chunk"


class CalledFunction(BodyPart):
    name: str
    arguments: str | Json = ""


class PastCall(BodyPart):
    id: str = ""
    function: CalledFunction


class ChatTurn(BodyPart):
    role: str
    content: Content = ""
    refusal: str = ""
    tool_calls: Many[PastCall] = Field(default=[])
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    function_call: Json | None = None

    def message(self, field: str) -> pb.ChatMessage:
        if self.function_call is not None:
            raise unsupported(f"{field}.function_call", "use tool_calls")
        message = chat_message(self.role, self.content or self.refusal, f"{field}.content")
        message.tool_call_id, message.reasoning = self.tool_call_id, self.reasoning_content or self.reasoning
        for call in self.tool_calls:
            arguments = call.function.arguments
            text = arguments if isinstance(arguments, str) else json_text(arguments)
            message.tool_calls.add(id=call.id, name=call.function.name, arguments_json=text)
        return message


class MessageFields(ConversationFields):
    messages: Many[ChatTurn]
    continue_final_message: bool = False
    add_generation_prompt: bool = Field(True, description="False only with continue_final_message.")

    @classmethod
    def check_keys(cls, given: Json) -> None:
        super().check_keys(given)
        # Before each becomes an object.
        if isinstance(messages := given.get("messages"), list):
            check_count("messages", len(messages), MAX_MESSAGES, "messages")

    def write_messages(self, chat: pb.Chat) -> None:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise unsupported("add_generation_prompt", "it can be false only with continue_final_message")
        chat.messages.extend(turn.message(f"messages[{at}]") for at, turn in enumerate(self.messages))
        chat.continue_last_message = self.continue_final_message


class ChatBody(MessageFields, ChoicesBody):
    neutral: ClassVar[Json] = ChoicesBody.neutral | {
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
        "echo": False,
        "add_special_tokens": False,
    }
    advice: ClassVar[dict[str, str]] = ChoicesBody.advice | {
        "functions": "use tools",
        "function_call": "use tool_choice",
    }

    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = Field(None, description="Default: until the context is full.")
    logprobs: bool = False
    top_logprobs: Uint32 = 0
    reasoning_effort: Effort | None = None


class ChatExchange(ChoicesExchange):
    """Answers a chat."""

    schema = ChatBody

    def __init__(self, body: ChatBody, request_id: str) -> None:
        super().__init__(body, request_id, "chatcmpl-")
        if body.top_logprobs and not body.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        self._request = request = body.generate_request(
            request_id, body.max_completion_tokens or body.max_tokens
        )
        request.n = body.n
        if body.logprobs:
            request.logprobs = body.top_logprobs
        constraint = constrain(request, body.response_format, "response_format")
        body.write_messages(request.prompt.chat)
        body.write_request(request, body.reasoning_effort)
        self.renamings = [*SAMPLING_RENAMINGS, *MESSAGE_RENAMINGS, constraint, ("^logprobs", "top_logprobs")]
        # Goes with the whole answer, or with the first chunk.
        self._prompt_ids: Json = {}
        self._begun = False

    async def answer(self, backend: InferenceBackend) -> Json:
        await self._prepare(backend)
        response: pb.GenerateResponse = await backend.call("Generate", self._request)
        self.note_source(response)
        self.usage.CopyFrom(response.usage)
        if self._request.HasField("logprobs"):
            check_logprob_count(self.usage.completion_tokens * (self._request.logprobs + 1))
        choices = await backend.offload(response.ByteSize(), lambda: list(map(self._whole, response.choices)))
        return self.whole("chat.completion", choices) | self._prompt_ids

    async def stream(self, backend: StreamingBackend, write: EventWriter) -> None:
        async def relay(response: pb.GenerateStreamResponse) -> None:
            if events := await backend.offload(response.ByteSize(), lambda: self._chunks(response)):
                await write(events)

        await self._prepare(backend)
        await backend.stream(self._request, relay)
        await write(self.closing_events(_CHUNK))

    async def _prepare(self, backend: InferenceBackend) -> None:
        await choose_weights(self._request, self.model, backend)
        if self.returns_ids or self.counts_as_it_goes:
            ids = await token_ids(backend, self._request.model, self._request.prompt)
            self.usage.prompt_tokens = len(ids)
            self._prompt_ids = {"prompt_token_ids": ids} if self.returns_ids else {}

    def _whole(self, choice: pb.Choice) -> Json:
        message: Json = {"role": "assistant", "content": None if choice.tool_calls else "", "refusal": None}
        message |= self._content(choice)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self.choice(choice, choice.index, self._logprobs(choice), message=message)

    def _chunks(self, response: pb.GenerateStreamResponse) -> bytes:
        events = []
        if not self._begun:
            self._begun = True
            self.note_source(response)
            # OpenAI's client numbers choices as they first appear, and any of them may start first.
            for index in range(self._request.n):
                delta = {"role": "assistant", "content": ""}
                opening = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
                events.append(self.chunk(_CHUNK, opening, **self._prompt_ids))
                self._prompt_ids = {}
        for choice in response.choices:
            if self.counts_as_it_goes:
                self.usage.completion_tokens += len(choice.token_ids)
            delta, logprobs = self._content(choice), self._logprobs(choice)
            if delta or logprobs or choice.finish_reason or self.returns_ids:
                events.append(self.chunk(_CHUNK, self.choice(choice, choice.index, logprobs, delta=delta)))
        if response.HasField("usage"):
            self.usage.CopyFrom(response.usage)
        return b"".join(events)

    def _content(self, choice: pb.Choice) -> Json:
        content: Json = {"content": text} if (text := self.text(choice)) else {}
        if reasoning := choice.reasoning:
            # Clients read one or the other.
            content["reasoning_content"] = content["reasoning"] = reasoning
        if choice.tool_calls:
            content["tool_calls"] = [_tool_call(call) for call in choice.tool_calls]
        return content

    def _logprobs(self, choice: pb.Choice) -> Json | None:
        return {"content": chat_logprobs(choice.logprobs), "refusal": None} if choice.logprobs else None


def _tool_call(call: pb.ToolCall) -> Json:
    """Clients join every string of a call's deltas, so only the first has the id and the name."""
    if not call.name:
        return {"index": call.index, "function": {"arguments": call.arguments_json}}
    function = {"name": call.name, "arguments": call.arguments_json}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
