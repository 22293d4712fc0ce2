"""All that the rest of the frontend needs to know about text. Bad input raises RequestError."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import bad_field
from tokenloom_common.reasoning import Phase
from tokenloom_frontend.text import grammar
from tokenloom_frontend.text.chat.effort import EFFORTS
from tokenloom_frontend.text.chat.messages import text_of
from tokenloom_frontend.text.chat.renderer import ChatRenderer, RenderedChat
from tokenloom_frontend.text.output.fit import FitCompiler
from tokenloom_frontend.text.output.pieces import OutputPieces, decode
from tokenloom_frontend.text.output.stop_strings import check_stop_strings
from tokenloom_frontend.text.sampling_defaults import with_defaults
from tokenloom_frontend.text.task import TextTask
from tokenloom_frontend.text.tool_formats import THINK_CLOSING, THINK_OPENING
from tokenloom_frontend.text.vocabulary.spellings import unescape
from tokenloom_frontend.text.vocabulary.tokenizer import Vocabulary

# Enough of a prompt's end to hold a reasoning tag and the whitespace after it.
_TAIL_TOKENS = 16


class Encoded(NamedTuple):
    ids: list[int]
    # For a chat, the rendered template.
    rendered: str


class TextModel:
    """Thread-safe. Methods whose work grows with their input belong on a worker thread."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        chats: ChatRenderer,
        config_digest: bytes,
        recommended: common_pb2.Sampling,
    ) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._chats = chats
        self._output = OutputPieces(tokenizer)
        self._fits = FitCompiler(tokenizer)
        # Each id's bytes. Empty for those that the tokenizer lacks.
        self.pieces = tokenizer.pieces
        self.missing_ids = [token_id for token_id, piece in enumerate(self.pieces) if not piece]
        self.special_ids = sorted(set(tokenizer.spellings.ids.values()))
        # The first is the one that ends a turn.
        self.eos_ids = [each for each in dict.fromkeys(vocabulary.eos_ids) if each < len(self.pieces)]
        # What the tokenizer puts after every text.
        self.trailing_ids = list(tokenizer.trailing_ids)
        self.config_digest = config_digest
        self._reasons = chats.mentions_thinking or THINK_CLOSING.encode() in self.pieces
        self._tag_ids = [self._ids_of_tag(tag) for tag in (THINK_OPENING, THINK_CLOSING)]
        self._recommended = recommended
        self._efforts = {effort: chats.effort_arguments(effort) for effort in EFFORTS}
        # What the text side adds to the executor's.
        self.capabilities = [inference_pb2.CAPABILITY_NATIVE_TOOLS] * chats.takes_tools
        self.capabilities += [inference_pb2.CAPABILITY_REASONING] * self._reasons

    def sampling(self, asked: common_pb2.Sampling) -> common_pb2.Sampling:
        """With `model_defaults` resolved."""
        return with_defaults(asked, self._recommended)

    def effort_arguments(self, effort: str, field: str = "reasoning_effort") -> dict[str, Any]:
        """The template arguments for one of OpenAI's levels. Empty if the template has none. Quick."""
        if effort not in self._efforts:
            raise bad_field(field, f"must be one of {', '.join(EFFORTS)}")
        return dict(self._efforts[effort])

    def encode(self, prompt: inference_pb2.Prompt, field: str, token_limit: int | None = None) -> Encoded:
        """Ids pass through unchecked. Text that can't fit `token_limit` may get CONTEXT_OVERFLOW unread."""
        ids, chat = self._encode(prompt, field, token_limit)
        return Encoded(ids, unescape(chat.escaped) if chat else "")

    def encode_plain(self, text: str, field: str, token_limit: int | None = None) -> list[int]:
        """With no special tokens, added or spelled."""
        return self._tokenizer.encode([text], field, token_limit)

    def decode(self, ids: Sequence[int], keep_special: bool) -> str:
        text = decode(self.pieces if keep_special else self._output.visible, ids)
        # After a BOS, the first space is the tokenizer's own. Anywhere else, it may be the text's.
        bos = list(self._tokenizer.leading_ids)
        whole = self._tokenizer.adds_space and bos and list(ids[: len(bos)]) == bos
        return text.removeprefix(" ") if whole else text

    def prepare(self, request: inference_pb2.GenerateRequest, token_limit: int) -> TextTask:
        """Checks and uses `prompt`, `constraint`, `stopping.strings` and `stopping.min_tokens`."""
        stop_strings = check_stop_strings(request.stopping.strings)
        lark = grammar.constraint_grammar(request.constraint)
        ids, chat = self._encode(request.prompt, "prompt", token_limit)
        fit = self._fits.at_start(lark) if lark and stop_strings else None

        asked = request.prompt.chat
        functions = [tool["function"] for tool in chat.tools] if chat else []
        if asked.tool_name or asked.tool_mode == inference_pb2.TOOL_MODE_REQUIRED:
            if lark:
                raise bad_field("constraint", "can't be combined with a required or named tool")
            forced = [function for function in functions if asked.tool_name in ("", function["name"])]
            special_ids = self._tokenizer.spellings.ids
            lark = grammar.tool_grammar(forced, self._chats.tool_format, not asked.tool_name, special_ids)
        elif asked.tool_mode == inference_pb2.TOOL_MODE_NONE:
            functions = []

        phase = self._first_phase(ids, asked, chat, constrained=bool(lark))
        start_ids, end_ids = self._tag_ids
        reasoning = executor_pb2.Reasoning(start_ids=start_ids, end_ids=end_ids, open=phase is Phase.THINKING)
        return TextTask(
            prompt=ids,
            grammar=lark,
            reasoning=reasoning if lark and phase is not Phase.ANSWER else None,
            pieces=self._output,
            phase=phase,
            tool_format=self._chats.tool_format,
            tool_names=frozenset(function["name"] for function in functions),
            stop_strings=stop_strings,
            fit=fit,
            min_tokens=request.stopping.min_tokens,
        )

    def _encode(
        self, prompt: inference_pb2.Prompt, field: str, token_limit: int | None
    ) -> tuple[list[int], RenderedChat | None]:
        tokenizer = self._tokenizer
        match prompt.WhichOneof("kind"):
            case "tokens":
                return list(prompt.tokens.ids), None
            case "text":
                ids = tokenizer.encode(tokenizer.spellings.split(prompt.text), f"{field}.text", token_limit)
                leading, trailing = list(tokenizer.leading_ids), list(tokenizer.trailing_ids)
                if ids[: len(leading)] != leading:
                    ids = leading + ids
                return ids if ids[-len(trailing) :] == trailing else ids + trailing, None
            case "chat":
                chat = self._chats.render(prompt.chat, f"{field}.chat")
                split = tokenizer.spellings.split(chat.escaped)
                parts = [unescape(part) if isinstance(part, str) else part for part in split]
                return tokenizer.encode(parts, f"{field}.chat", token_limit), chat
        raise bad_field(field, "must hold text, tokens or a chat")

    def _first_phase(
        self, ids: list[int], asked: inference_pb2.Chat, chat: RenderedChat | None, constrained: bool
    ) -> Phase:
        tail = decode(self.pieces, ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(THINK_OPENING):
            return Phase.THINKING
        if asked.continue_last_message and (begun := text_of(asked.messages[-1]).lstrip()):
            still_open = begun.startswith(THINK_OPENING) and THINK_CLOSING not in begun
            return Phase.THINKING if still_open else Phase.ANSWER
        if tail.endswith(THINK_CLOSING):
            return Phase.ANSWER
        # A constraint lets only a model that is known to reason, and hasn't been told not to, put it off.
        if constrained:
            thinks = self._reasons and not (chat and chat.variables.get("enable_thinking") is False)
        else:
            thinks = self._reasons or chat is not None
        return Phase.UNDECIDED if thinks else Phase.ANSWER

    def _ids_of_tag(self, tag: str) -> list[int]:
        """Ids whose bytes are exactly the tag's, which encoding it alone may not give."""
        if tag.encode() in self.pieces:
            return [self.pieces.index(tag.encode())]
        ids = self._tokenizer.encode([tag], "tag")
        if decode(self.pieces, ids) == tag:
            return ids
        return [self.pieces.index(bytes([byte])) for byte in tag.encode() if bytes([byte]) in self.pieces]
