"""All that the rest of the frontend needs to know about text. Bad input raises RequestError."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.executor.v1 import executor_pb2
from tokenloom.v1 import inference_pb2


class Assembler(ABC):
    """Turns one choice's tokens into text, reasoning and tool calls. Cheap enough for the event loop."""

    @abstractmethod
    def push(self, token_id: int) -> bool:
        """Takes a token that isn't an ending id. True if it completes a stop string: push no more."""

    @abstractmethod
    def take(self, choice: inference_pb2.Choice) -> None:
        """Writes what is settled, and not yet taken, to `text`, `reasoning` and `tool_calls`."""

    @abstractmethod
    def finish(self, choice: inference_pb2.Choice, reason: inference_pb2.FinishReason) -> None:
        """Takes the rest too, and sets `stop_string` and `finish_reason`: STOP may become TOOL_CALLS."""


class Task(ABC):
    """The text side of one checked GenerateRequest."""

    prompt: list[int]
    # For the executor's Generation. Empty and None for a request with no constraint.
    grammar: str
    reasoning: executor_pb2.Reasoning | None

    @abstractmethod
    def assembler(self) -> Assembler:
        """A new one, for one choice."""


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    # For a chat, the rendered template.
    rendered: str = ""


class TextModel(ABC):
    """Thread-safe. Methods whose work grows with their input belong on a worker thread."""

    # Each id's bytes. Empty for the ids in `missing_ids`, which the tokenizer lacks.
    pieces: Sequence[bytes]
    missing_ids: Sequence[int]
    special_ids: Sequence[int]
    # The first is the one that ends a turn.
    eos_ids: Sequence[int]
    config_digest: bytes

    @abstractmethod
    def encode(self, prompt: inference_pb2.Prompt, field: str, token_limit: int | None = None) -> Encoded:
        """Ids pass through unchecked. Text that can't fit `token_limit` may get CONTEXT_OVERFLOW unread."""

    @abstractmethod
    def encode_plain(self, text: str, field: str, token_limit: int | None = None) -> list[int]:
        """With no special tokens, added or spelled."""

    @abstractmethod
    def decode(self, ids: Sequence[int], keep_special: bool) -> str:
        """An id that the tokenizer lacks stands for no text."""

    @abstractmethod
    def prepare(self, request: inference_pb2.GenerateRequest, token_limit: int) -> Task:
        """Checks and uses `prompt`, `constraint`, `stopping.strings` and `stopping.min_tokens`."""
