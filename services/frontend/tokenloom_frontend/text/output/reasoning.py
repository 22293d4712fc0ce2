"""The stage that parts reasoning from the answer.

The executor's constraints/reasoning.py finds the same boundary in the same bytes: change them together.
"""

from dataclasses import dataclass
from enum import Enum, auto

OPENING, CLOSING = "<think>", "</think>"
# Models leave a blank line after the closing tag, which isn't part of the answer.
_GAP_NEWLINES = 2
_MAX_LEADING_SPACES = 8


class Phase(Enum):
    UNDECIDED = auto()
    THINKING = auto()
    GAP = auto()
    ANSWER = auto()


@dataclass
class ReasoningSplitter:
    opening: str
    closing: str
    phase: Phase
    # Under a constraint, whitespace at the start is already the answer.
    skips_spaces: bool
    _held: str = ""
    _gap: int = _GAP_NEWLINES

    def feed(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and the answer that are settled."""
        if self.phase is Phase.ANSWER:
            return "", text
        text, self._held, reasoning = self._held + text, "", ""
        if self.phase is Phase.UNDECIDED:
            head = text
            if self.skips_spaces:
                head = text[:_MAX_LEADING_SPACES].lstrip() + text[_MAX_LEADING_SPACES:]
            if head.startswith(self.opening):
                self.phase, text = Phase.THINKING, head[len(self.opening) :]
            elif self.opening.startswith(head):
                self._held, text = text, ""
            else:
                self.phase = Phase.ANSWER
        if self.phase is Phase.THINKING:
            reasoning, closed, text = text.partition(self.closing)
            if closed:
                self.phase = Phase.GAP
            elif (at := reasoning.rfind(self.closing[0])) >= 0 and self.closing.startswith(reasoning[at:]):
                reasoning, self._held = reasoning[:at], reasoning[at:]
        if self.phase is Phase.GAP:
            while self._gap and text.startswith("\n"):
                self._gap, text = self._gap - 1, text[1:]
            if text:
                self.phase = Phase.ANSWER
        return reasoning, text

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self.phase is Phase.THINKING else ("", held)
