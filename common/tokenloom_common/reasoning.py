"""Finds where a model's reasoning ends and its answer starts.

The frontend splits the output with it, and the executor uses it to know when a grammar takes over.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

# Models leave a blank line after the closing tag, which isn't part of the answer.
GAP = "\n\n"
_MAX_LEADING_SPACES = 8


class Phase(Enum):
    # The output so far may yet turn out to be the opening tag.
    UNDECIDED = auto()
    THINKING = auto()
    GAP = auto()
    ANSWER = auto()


class ReasoningState(NamedTuple):
    phase: Phase
    # The end of the output, if it is the start of a tag or of the gap.
    held: str = ""

    def flush(self) -> tuple[str, str]:
        """The reasoning and the answer that are left when the output ends here."""
        return self.held * (self.phase is Phase.THINKING), self.held * (self.phase is Phase.UNDECIDED)


@dataclass(frozen=True)
class ReasoningTags:
    opening: str
    closing: str
    # False under a constraint, where whitespace at the start is already the answer.
    skips_spaces: bool = False

    def advance(self, state: ReasoningState, text: str) -> tuple[ReasoningState, str, str]:
        """Returns the state after `text`, and the reasoning and the answer that it settles."""
        phase, text, reasoning = state.phase, state.held + text, ""
        if phase is Phase.ANSWER:
            return state, "", text
        if phase is Phase.UNDECIDED:
            spaces = _MAX_LEADING_SPACES * self.skips_spaces
            head = text[:spaces].lstrip() + text[spaces:]
            if head.startswith(self.opening):
                phase, text = Phase.THINKING, head[len(self.opening) :]
            elif self.opening.startswith(head):
                return ReasoningState(phase, text), "", ""
            else:
                return ReasoningState(Phase.ANSWER), "", text
        if phase is Phase.THINKING:
            reasoning, closed, text = text.partition(self.closing)
            if not closed:
                tails = (reasoning[-length:] for length in range(len(self.closing) - 1, 0, -1))
                held = next(
                    filter(self.closing.startswith, tails if self.closing[0] in reasoning else ()), ""
                )
                return ReasoningState(phase, held), reasoning.removesuffix(held), ""
        if GAP.startswith(text):
            return ReasoningState(Phase.GAP, text), reasoning, ""
        return ReasoningState(Phase.ANSWER), reasoning, text.removeprefix("\n").removeprefix("\n")
