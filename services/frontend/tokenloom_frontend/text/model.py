"""All that the rest of the frontend needs to know about text. Bad input raises RequestError."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import bad_field
from tokenloom_common.reasoning import Phase, ReasoningTags
from tokenloom_frontend.text.chat.messages import text_of
from tokenloom_frontend.text.chat.placeholders import expanded, image_layouts, refuse_images
from tokenloom_frontend.text.chat.renderer import ChatRenderer, RenderedChat
from tokenloom_frontend.text.formats.description import OutputFormat
from tokenloom_frontend.text.formats.syntax import Syntax
from tokenloom_frontend.text.grammars.constraints import constraint_lark
from tokenloom_frontend.text.grammars.lark import packed
from tokenloom_frontend.text.grammars.turns import turn_grammar
from tokenloom_frontend.text.output.assembler import OutputSettings
from tokenloom_frontend.text.output.fit import FitCompiler
from tokenloom_frontend.text.output.pieces import decode, unfinished_character, visible_pieces
from tokenloom_frontend.text.output.stop_strings import check_stop_strings
from tokenloom_frontend.text.retrieval_settings import RetrievalSettings
from tokenloom_frontend.text.sampling_defaults import with_defaults
from tokenloom_frontend.text.task import TextTask
from tokenloom_frontend.text.vocabulary.spellings import unescape
from tokenloom_frontend.text.vocabulary.tokenizer import Vocabulary

# Enough of a prompt's end to hold a marker of reasoning and the whitespace after it.
_TAIL_TOKENS = 64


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
        retrieval: RetrievalSettings,
    ) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._chats, self._recommended = chats, recommended
        self._visible = visible_pieces(tokenizer)
        self._fits = FitCompiler(tokenizer)
        # Each id's bytes. Empty for those that the tokenizer lacks.
        self.pieces = tokenizer.pieces
        self.missing_ids = [token_id for token_id, piece in enumerate(self.pieces) if not piece]
        self.special_ids = sorted(set(tokenizer.spellings.ids.values()))
        # The first is the one that ends a turn.
        self.eos_ids = [each for each in dict.fromkeys(vocabulary.eos_ids) if each < len(self.pieces)]
        # What the tokenizer puts around every text, and around a pair.
        self.leading_ids, self.trailing_ids = list(tokenizer.leading_ids), list(tokenizer.trailing_ids)
        self.pair_template, self.retrieval = tokenizer.pair_template, retrieval
        self.config_digest = config_digest
        self.analysis = chats.usual
        # None if the model reads only text. The id is that of the tokens that an image's features replace.
        self.image_processor = images = chats.images
        self.feature_id = tokenizer.structure.ids[images.feature_token] if images else -1
        syntax = chats.usual.syntax
        # What the text side adds to the executor's.
        self.capabilities = [inference_pb2.CAPABILITY_NATIVE_TOOLS] * chats.usual.takes_tools
        self.capabilities += [inference_pb2.CAPABILITY_REASONING] * bool(syntax.form.reasoning)
        # Outside a chat, only reasoning is looked for.
        only_reasoning = OutputFormat(reasoning=syntax.form.reasoning)
        self._plain_syntax = Syntax(only_reasoning, syntax.atoms, tokenizer.spellings.ids)
        self._byte_ids = {piece[0]: i for i, piece in enumerate(self._visible) if len(piece) == 1}

    def sampling(self, asked: common_pb2.Sampling) -> common_pb2.Sampling:
        """With `model_defaults` resolved."""
        return with_defaults(asked, self._recommended)

    def encode(
        self,
        prompt: inference_pb2.Prompt,
        field: str,
        token_limit: int | None = None,
        with_images: bool = False,
    ) -> Encoded:
        """Ids pass through unchecked. Text that can't fit `token_limit` may get CONTEXT_OVERFLOW unread."""
        if self.image_processor and not with_images:
            refuse_images(prompt.chat, f"{field}.chat", "the model reads those only to generate and score")
        ids, chat = self._encode(prompt, field, token_limit)
        return Encoded(ids, unescape(chat.escaped) if chat else "")

    def encode_text(
        self, text: str, field: str, token_limit: int | None, repeats_end: bool = False
    ) -> list[int]:
        """A BOS that the text spells is never doubled. Nor is a closing id, without `repeats_end`."""
        ids = self._tokenizer.encode(self._tokenizer.spellings.split(text), field, token_limit)
        leading, trailing = self.leading_ids, self.trailing_ids
        if ids[: len(leading)] != leading:
            ids = leading + ids
        return ids if ids[-len(trailing) :] == trailing and not repeats_end else ids + trailing

    def encode_plain(self, text: str, field: str, token_limit: int | None = None) -> list[int]:
        """With no special tokens, added or spelled."""
        return self._tokenizer.encode([text], field, token_limit)

    def decode(self, ids: Sequence[int], keep_special: bool) -> str:
        text = decode(self.pieces if keep_special else self._visible, ids)
        # After a BOS, the first space is the tokenizer's own. Anywhere else, it may be the text's.
        bos = list(self._tokenizer.leading_ids)
        whole = self._tokenizer.adds_space and bos and list(ids[: len(bos)]) == bos
        return text.removeprefix(" ") if whole else text

    def prepare(self, request: inference_pb2.GenerateRequest, token_limit: int, tenant: str = "") -> TextTask:
        """Checks and uses `prompt`, `constraint`, the stop strings, `min_tokens` and the reasoning limit."""
        asked, stopping = request.prompt.chat, request.stopping
        stop_strings = check_stop_strings(stopping.strings)
        lark = constraint_lark(request.constraint, self._plain_syntax.atoms.tokens)
        ids, chat = self._encode(request.prompt, "prompt", token_limit)
        syntax = chat.analysis.syntax if chat else self._plain_syntax
        offered = chat.tools if chat and asked.tool_mode != inference_pb2.TOOL_MODE_NONE else []
        tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in offered}
        parallel = syntax.form.parallel and (
            asked.parallel_tool_calls or not asked.HasField("parallel_tool_calls")
        )
        grammar = turn_grammar(lark, asked, tools, syntax, parallel)

        phase = self._first_phase(ids, asked, chat, syntax, constrained=bool(grammar))
        opening, closing = syntax.text(syntax.reasoning.opening), syntax.text(syntax.reasoning.closing)
        output = OutputSettings(
            pieces=self._visible,
            partial=unfinished_character(self.pieces, ids),
            syntax=syntax,
            tags=ReasoningTags(opening, closing, skips_spaces=not grammar),
            phase=phase,
            tools=tools,
            parallel=parallel,
            stop_strings=stop_strings,
            fit=self._fits.at_start(packed(lark), tenant) if lark and stop_strings else None,
            min_tokens=stopping.min_tokens,
        )
        limit = stopping.max_reasoning_tokens if stopping.HasField("max_reasoning_tokens") else None
        limited = limit is not None and (syntax.form.reasoning or phase is Phase.THINKING)
        return TextTask(
            prompt=ids,
            grammar=grammar,
            reasoning=self._reasoning(syntax, phase, limit)
            if phase is not Phase.ANSWER and (grammar or limited)
            else None,
            turn_end_ids=frozenset(
                syntax.atoms.tokens[end] for end in syntax.form.turn_ends if end in syntax.atoms.tokens
            ),
            output=output,
        )

    def _encode(
        self, prompt: inference_pb2.Prompt, field: str, token_limit: int | None
    ) -> tuple[list[int], RenderedChat | None]:
        tokenizer = self._tokenizer
        match prompt.WhichOneof("kind"):
            case "tokens":
                return list(prompt.tokens.ids), None
            case "text":
                return self.encode_text(prompt.text, f"{field}.text", token_limit), None
            case "chat":
                chat = self._chats.render(prompt.chat, f"{field}.chat")
                text = chat.escaped
                if images := self.image_processor:
                    layouts = image_layouts(prompt.chat, images, f"{field}.chat", token_limit)
                    text = expanded(text, layouts, images.placeholder, f"{field}.chat")
                split = tokenizer.structure.split(text)
                parts = [unescape(part) if isinstance(part, str) else part for part in split]
                return tokenizer.encode(parts, f"{field}.chat", token_limit, guarded=True), chat
        raise bad_field(field, "must hold text, tokens or a chat")

    def _first_phase(
        self,
        ids: list[int],
        asked: inference_pb2.Chat,
        chat: RenderedChat | None,
        syntax: Syntax,
        constrained: bool,
    ) -> Phase:
        markers, reasons = syntax.reasoning, syntax.form.reasoning is not None
        tail = decode(self.pieces, ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(markers.opening):
            return Phase.THINKING
        if asked.continue_last_message and (begun := text_of(asked.messages[-1]).lstrip()):
            still_open = begun.startswith(markers.opening) and markers.closing not in begun
            return Phase.THINKING if still_open else Phase.ANSWER
        if tail.endswith(markers.closing) and not markers.starts_turns:
            return Phase.ANSWER
        # A constraint lets only a model that is known to reason, and hasn't been told not to, put it off.
        if constrained:
            told_not_to = chat and any(
                chat.variables.get(name) is False for name in ("enable_thinking", "thinking")
            )
            return Phase.UNDECIDED if reasons and not told_not_to else Phase.ANSWER
        return Phase.UNDECIDED if reasons or chat else Phase.ANSWER

    def _reasoning(self, syntax: Syntax, phase: Phase, limit: int | None) -> executor_pb2.Reasoning:
        tokens = syntax.atoms.tokens
        opening, closing = (
            syntax.atoms.runs(syntax.reasoning.opening),
            syntax.atoms.runs(syntax.reasoning.closing),
        )
        return executor_pb2.Reasoning(
            start_ids=[i for run in opening for i in ([tokens[run]] if run in tokens else self._spell(run))],
            end_ids=[i for run in closing for i in ([tokens[run]] if run in tokens else self._spell(run))],
            marker_ids=sorted({tokens[run] for run in opening + closing if run in tokens}),
            open=phase is Phase.THINKING,
            max_tokens=limit,
        )

    def _spell(self, text: str) -> list[int]:
        """Ids whose bytes are exactly the text's, which encoding it alone may not give."""
        ids = self._tokenizer.encode([text], "marker", guarded=True)
        if decode(self.pieces, ids) == text:
            return ids
        return [self._byte_ids[byte] for byte in text.encode() if byte in self._byte_ids]
