"""What one request's choices share: which stages their assemblers have, and how they are set."""

import hashlib
import itertools
from dataclasses import dataclass, field

from tokenloom_common import executor_pb2
from tokenloom_common.reasoning import Phase, ReasoningTags
from tokenloom_frontend.text.output.assembler import Assembler
from tokenloom_frontend.text.output.fit import Fit
from tokenloom_frontend.text.output.pieces import OutputPieces
from tokenloom_frontend.text.output.stop_strings import StopStrings
from tokenloom_frontend.text.output.tool_calls import ToolCallParser
from tokenloom_frontend.text.tool_formats import THINK_CLOSING, THINK_OPENING, ToolFormat


@dataclass(kw_only=True)
class TextTask:
    prompt: list[int]
    # For the executor. Empty and None for a request with no constraint.
    grammar: str
    reasoning: executor_pb2.Reasoning | None
    pieces: OutputPieces
    # Where the output starts.
    phase: Phase
    tool_format: ToolFormat
    # Empty if the output isn't searched for calls.
    tool_names: frozenset[str]
    stop_strings: list[str]
    # Set if there is a constraint beside the stop strings.
    fit: Fit | None
    min_tokens: int
    # Ids that end a chat's turn in its template, beside the model's end-of-sequence ids.
    turn_end_ids: frozenset[int] = frozenset()
    _choices: "itertools.count[int]" = field(default_factory=itertools.count)

    def __post_init__(self) -> None:
        # The ids of calls differ between turns and choices, yet a repeated request gets the same answer.
        identity = repr(self.prompt) if self.tool_names else ""
        self._digest = hashlib.sha256(identity.encode()).digest()

    def assembler(self) -> Assembler:
        marker = self.pieces.marker
        return Assembler(
            self.pieces,
            ReasoningTags(marker(THINK_OPENING), marker(THINK_CLOSING), skips_spaces=not self.grammar),
            self.phase,
            ToolCallParser(self.tool_format, self.tool_names, marker) if self.tool_names else None,
            StopStrings(self.stop_strings, self.fit and self.fit.fork()) if self.stop_strings else None,
            self.min_tokens,
            self._digest + b"%d" % next(self._choices),
        )
