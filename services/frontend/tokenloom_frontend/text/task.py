"""One request, as the text side has prepared it."""

import hashlib
import itertools
from dataclasses import dataclass, field

from tokenloom_common import executor_pb2
from tokenloom_frontend.text.output.assembler import Assembler, OutputSettings


@dataclass(kw_only=True)
class TextTask:
    prompt: list[int]
    # For the executor. Empty and None if it has nothing to enforce.
    grammar: str
    reasoning: executor_pb2.Reasoning | None
    # Ids that end a chat's turn in its template, beside the model's end-of-sequence ids.
    turn_end_ids: frozenset[int]
    output: OutputSettings
    _choices: "itertools.count[int]" = field(default_factory=itertools.count)

    def __post_init__(self) -> None:
        # The ids of calls differ between turns and choices, yet a repeated request gets the same answer.
        identity = repr(self.prompt) if self.output.tools else ""
        self._digest = hashlib.sha256(identity.encode()).digest()

    def assembler(self) -> Assembler:
        return Assembler(self.output, self._digest + b"%d" % next(self._choices))
