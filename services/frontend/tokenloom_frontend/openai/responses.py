"""/v1/responses, with no stored state: the input holds the whole conversation."""

from typing import ClassVar

from pydantic import Field

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.openai.backend import InferenceBackend, StreamingBackend
from tokenloom_frontend.openai.bodies import BodyPart, Json, Many, Positive, Uint32, required, unsupported
from tokenloom_frontend.openai.conversation import (
    CHAT_RENAMINGS,
    Content,
    ContentItem,
    ConversationFields,
    Effort,
    chat_message,
)
from tokenloom_frontend.openai.exchange import EventWriter, StreamableExchange
from tokenloom_frontend.openai.logprobs import fragment
from tokenloom_frontend.openai.response_events import ResponseBuilder
from tokenloom_frontend.openai.sampling import (
    SAMPLING_RENAMINGS,
    SamplingBody,
    TextFormat,
    choose_weights,
    constrain,
)
from tokenloom_frontend.text.limits import MAX_MESSAGES, check_count

_STATELESS = "no response is stored, so send the whole conversation as input"


class InputItem(BodyPart):
    """A message, a function_call, a function_call_output or reasoning."""

    type: str = "message"
    role: str | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: Content | None = None
    summary: Many[ContentItem] = Field(default=[])


class TextOptions(BodyPart):
    format: TextFormat | None = None
    verbosity: str = "medium"


class ReasoningOptions(BodyPart):
    effort: Effort | None = None


class ResponsesBody(ConversationFields, SamplingBody):
    # The first is about OpenAI's own tools, and the second about padding its events.
    ignored: ClassVar[frozenset[str]] = SamplingBody.ignored | {"max_tool_calls", "stream_options"}
    neutral: ClassVar[Json] = SamplingBody.neutral | {"background": False, "truncation": "disabled"}
    advice: ClassVar[dict[str, str]] = SamplingBody.advice | dict.fromkeys(
        ("previous_response_id", "conversation", "background", "prompt"), _STATELESS
    )

    input: str | Many[InputItem]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Many[str] = Field(default=[], description="Only message.output_text.logprobs adds anything.")
    top_logprobs: Uint32 = 0
    metadata: Json = Field(default={})

    @classmethod
    def check_keys(cls, given: Json) -> None:
        super().check_keys(given)
        # Before each becomes an object.
        if isinstance(items := given.get("input"), list):
            check_count("input", len(items), MAX_MESSAGES, "items")


class ResponsesExchange(StreamableExchange):
    """Answers a conversation of input items."""

    schema = ResponsesBody

    def __init__(self, body: ResponsesBody, request_id: str) -> None:
        super().__init__(body, request_id)
        if body.text.verbosity != "medium":
            raise unsupported("text.verbosity")
        self._request = request = body.generate_request(request_id, body.max_output_tokens)
        if body.top_logprobs or "message.output_text.logprobs" in body.include:
            request.logprobs = body.top_logprobs
        constraint = constrain(request, body.text.format, "text.format")
        origins = _write_messages(request.prompt.chat, body)
        body.write_request(request, body.reasoning.effort)
        self.renamings = [
            *SAMPLING_RENAMINGS,
            *CHAT_RENAMINGS,
            constraint,
            (r"^messages\[(\d+)\].*", lambda match: origins[int(match[1])]),
            ("^messages$", "input"),
            ("^logprobs", "top_logprobs"),
        ]
        header = {"id": f"resp_{request_id}", "created_at": self.created, "model": self.model}
        self._builder = ResponseBuilder(header | _settings(body), self.streamed)

    async def answer(self, backend: InferenceBackend) -> Json:
        await choose_weights(self._request, self.model, backend)
        response: pb.GenerateResponse = await backend.call("Generate", self._request)
        await backend.offload(response.ByteSize(), lambda: self._builder.add(response))
        return self._builder.response

    async def stream(self, backend: StreamingBackend, write: EventWriter) -> None:
        async def relay(response: pb.GenerateStreamResponse) -> None:
            if events := await backend.offload(response.ByteSize(), lambda: self._builder.add(response)):
                await write(events)

        await choose_weights(self._request, self.model, backend)
        await backend.stream(self._request, relay)

    def failure_events(self, error: RequestError) -> bytes:
        return self._builder.fail(error)


def _write_messages(chat: pb.Chat, body: ResponsesBody) -> list[str]:
    """Returns the field that each message began with.

    A model's turn is several items, and is one message again here. So are the instructions and the system
    messages after them, since many templates take only one.
    """
    messages, origins = chat.messages, []
    if body.instructions:
        messages.add(role="system", content=body.instructions)
        origins.append("instructions")
    items = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    if not items:
        raise bad_field("input", "is empty")
    for index, item in enumerate(items):
        message = _message(item, field := f"input[{index}]")
        last = messages[-1] if messages else pb.ChatMessage()
        said = last.content or last.parts
        if last.role == message.role == "assistant" and (
            message.tool_calls or not (message.reasoning or said)
        ):
            last.MergeFrom(message)
        elif last.role == message.role == "system" and len(messages) == 1:
            last.CopyFrom(pb.ChatMessage(role="system", content=f"{_text(last)}\n\n{_text(message)}"))
        else:
            messages.append(message)
            origins.append(field)
    return origins


def _text(message: pb.ChatMessage) -> str:
    if any(part.HasField("image") for part in message.parts):
        raise bad_field("input", "can't have an image in a system message")
    return message.content or "".join(part.text for part in message.parts)


def _message(item: InputItem, field: str) -> pb.ChatMessage:
    match item.type:
        case "message":
            role, content = required(item.role, f"{field}.role"), required(item.content, f"{field}.content")
            return chat_message(role, content, f"{field}.content")
        case "function_call":
            call = pb.ToolCall(
                id=required(item.call_id, f"{field}.call_id"),
                name=required(item.name, f"{field}.name"),
                arguments_json=item.arguments,
            )
            return pb.ChatMessage(role="assistant", tool_calls=[call])
        case "function_call_output":
            message = chat_message("tool", required(item.output, f"{field}.output"), f"{field}.output")
            message.tool_call_id = required(item.call_id, f"{field}.call_id")
            return message
        case "reasoning":
            parts = item.content or item.summary
            text = parts if isinstance(parts, str) else "".join(part.text or "" for part in parts)
            return pb.ChatMessage(role="assistant", reasoning=text)
    advice = _STATELESS if item.type == "item_reference" else "there are no hosted tools"
    raise unsupported(f"{field}.type", f"it is {item.type[:40]!r}, and {advice}")


def _settings(body: ResponsesBody) -> Json:
    """What a response repeats of its request."""
    plain = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
    given = body.model_dump(include={"tools", "tool_choice", "text"}, exclude_unset=True, by_alias=True)
    settings = body.model_dump(include={*plain, "top_logprobs", "reasoning"})
    settings |= {"tools": [], "tool_choice": "auto", "text": {"format": {"type": "text"}}} | given
    try:
        return {name: fragment(value) for name, value in settings.items()}
    except TypeError as error:
        raise RequestError("BAD_FIELD", f"the body can't be repeated in the response: {error}") from None
