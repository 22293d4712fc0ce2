"""The limits on a request's size, and the checks that hold a run of ids to a model."""

from collections.abc import Collection, Iterable

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_common.field_checks import check_ids
from tokenloom_frontend.text.limits import check_count

MAX_CHOICES = 256
MAX_STOP_IDS = 1024
# Of Embed's inputs, Rerank's documents and Score's continuations, and of their tokens together.
MAX_INPUTS = 2048
MAX_INPUT_TOKENS = 1 << 20
# In one answer to Score or Generate, alternatives included.
MAX_SCORED_ENTRIES = 1 << 22
# In a request as it arrives, and in Tokenize's answer.
MAX_IDS = 1 << 22
# Of a request: every entry of a list or a map is one, but for numbers.
MAX_FIELDS = 1 << 20
# Of a request to health or reflection, which needs no token.
MAX_PROBE_BYTES = 16 << 10
# Of all the chats in a request: messages, parts, tool calls and tools.
MAX_CHAT_ENTRIES = 100_000
# Of one chat. One emoji, or one spelled special token, makes each copy in rendering take four times as many.
MAX_CHAT_BYTES = 10_000_000
MAX_JSON_VALUES = 500_000
MAX_TEMPLATE_ARGUMENT_CHARS = 4_000_000
# How long a door waits for a request's bytes.
ARRIVAL_SECONDS = 60.0


def check_json_size(
    texts: Iterable[str | bytes | bytearray], field: str, limit: int = MAX_JSON_VALUES
) -> int:
    """Returns at least the count of values, each of which takes many times its bytes once it is parsed."""
    count = 0
    for text in texts:
        count += sum(map(text.count, ",[{")) if isinstance(text, str) else sum(map(text.count, b",[{"))
    check_count(field, count, limit, "commas and opening brackets in its JSON")
    return count


def check_chats(prompts: Iterable[inference_pb2.Prompt], field: str) -> None:
    """Bounds the Python objects that rendering makes, before any is made."""
    entries, texts = 0, []

    def count(more: int) -> None:
        nonlocal entries
        check_count(field, entries := entries + more, MAX_CHAT_ENTRIES, "messages, parts, calls and tools")

    chats = [prompt.chat for prompt in prompts if prompt.HasField("chat")]
    for chat in chats:
        texts.append(arguments := chat.template_args_json)
        check_count(
            f"{field}.chat.template_args_json", len(arguments), MAX_TEMPLATE_ARGUMENT_CHARS, "characters"
        )
        count(len(chat.messages) + len(chat.tools))
        texts += [tool.parameters_json for tool in chat.tools]
        for message in chat.messages:
            count(len(message.parts) + len(message.tool_calls))
            texts += [call.arguments_json for call in message.tool_calls]
    check_json_size(texts, field)
    for chat in chats:
        size = chat.ByteSize() - sum(len(part.image) for message in chat.messages for part in message.parts)
        if size > MAX_CHAT_BYTES:
            problem = f"{field} has a chat of {size} bytes, and the limit is {MAX_CHAT_BYTES}"
            raise RequestError("CONTEXT_OVERFLOW", problem, field=field, limit=MAX_CHAT_BYTES)


def check_inputs(count: int, field: str) -> None:
    if not count:
        raise bad_field(field, "must have at least one entry")
    check_count(field, count, MAX_INPUTS, "entries")


def check_fits(count: int, limit: int, model: inference_pb2.Model, field: str) -> None:
    if count > limit:
        length = model.context_length
        message = f"{field} has {count} tokens, and the context of {length} has room for {limit}"
        raise RequestError("CONTEXT_OVERFLOW", message, field=field, tokens=count, context_length=length)


def check_answer_size(work: executor_pb2.Generation, choices: int, model: inference_pb2.Model) -> None:
    """For Generate, which holds all of its answer until the end."""
    tokens = min(work.max_tokens or model.context_length, model.context_length - len(work.prompt))
    entries = choices * tokens * (work.logprobs + 1)
    if work.HasField("logprobs") and entries > MAX_SCORED_ENTRIES:
        raise bad_field(
            "logprobs",
            f"could put {entries} log-probabilities in one answer, and the limit is {MAX_SCORED_ENTRIES}: "
            "lower stopping.max_tokens, or use GenerateStream",
        )


def check_tokens(ids: Collection[int], limit: int, model: inference_pb2.Model, field: str) -> None:
    if not ids:
        raise bad_field(field, "must have at least one token")
    check_fits(len(ids), limit, model, field)
    check_ids(ids, model.vocab_size, field)
