"""Works out a model's output format from how its template writes earlier turns."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from tokenloom_frontend.text.chat.find_calls import CallFinder
from tokenloom_frontend.text.chat.find_reasoning import find_reasoning
from tokenloom_frontend.text.chat.probes import ANSWER, FIRST, SECOND, Probes, Shape, answering, calling
from tokenloom_frontend.text.formats import known
from tokenloom_frontend.text.formats.atoms import Atoms
from tokenloom_frontend.text.formats.description import CallFormat, OutputFormat, ReasoningFormat
from tokenloom_frontend.text.formats.syntax import Syntax

# Many templates never write earlier reasoning, and only mention its markers.
_MENTIONED = (known.THINK, ReasoningFormat("[THINK]", "[/THINK]"))


@dataclass(frozen=True, eq=False)
class Analysis:
    syntax: Syntax
    shape: Shape
    # Where the format of calls comes from. Empty if none was found, and the fallback is used.
    origin: str
    # Whether the template is given the tools, and earlier calls. Otherwise they are written into messages.
    takes_tools: bool
    takes_calls: bool


@dataclass(frozen=True, kw_only=True)
class Analyser:
    atoms: Atoms
    special: Collection[str]
    eos: Collection[str]
    # The value of --tool-format, and what the checkpoint's response_template says.
    override: str
    declared: OutputFormat

    def analyse(self, source: str, probes: Probes, thinking_on: dict[str, Any]) -> Analysis:
        """`probes` have the request's variables, and `thinking_on` are those that turn reasoning on."""
        mentions = source.__contains__
        probes = probes.fitted()
        shown = self._shown_reasoning(source, probes, thinking_on)
        mentioned = (
            each for each in _MENTIONED if mentions(each.closing) or each.closing in self.atoms.tokens
        )
        reasoning = (
            self.declared.reasoning or shown or next(mentioned, known.THINK if mentions("think>") else None)
        )
        turn = _Turn(self, probes, reasoning or known.THINK, reasons=shown is not None)
        finder = CallFinder(probes, self.atoms, turn.own_start, turn.own_end)
        writes_calls = probes.writes_calls()
        form = OutputFormat(
            reasoning=reasoning,
            answer_opening=turn.answer_opening,
            silent=turn.silent,
            skips_reasoning=turn.skips_reasoning,
        )
        if known.has_channels(mentions):
            form, origin = known.CHANNELS, "channels"
        else:
            calls, origin = self._calls(source, finder if writes_calls else None)
            form = replace(form, calls=calls)
            form = replace(form, turn_ends=tuple(end for end in turn.ends if not _is_inside(end, form)))
        if self.override != "auto":
            form, origin = replace(form, calls=known.named_calls(self.override, mentions)), "--tool-format"
        takes_calls = bool(origin) and (writes_calls or mentions("tool_calls"))
        form = replace(
            form, calls=form.calls or known.HERMES, parallel=finder.parallel or not (origin and writes_calls)
        )
        # A template that teaches the model a format that we can't parse isn't given the tools.
        takes_tools = bool(origin) and FIRST in probes.whole(prompt=True)
        shape = probes.shape if takes_calls else Shape()
        return Analysis(Syntax(form, self.atoms, self.special), shape, origin, takes_tools, takes_calls)

    def _shown_reasoning(
        self, source: str, probes: Probes, thinking_on: dict[str, Any]
    ) -> ReasoningFormat | None:
        # The request's variables may choose among markers, or keep the template from writing any.
        for variables in (thinking_on | probes.variables, probes.variables | thinking_on):
            if found := find_reasoning(replace(probes, variables=variables), self.atoms, source.__contains__):
                return found
        return None

    def _calls(self, source: str, finder: CallFinder | None) -> tuple[tuple[CallFormat, ...], str]:
        found = finder.find() if finder else ()
        if declared := self.declared.calls:
            # Where the two agree, the template knows more: the whitespace, and what stands between calls.
            agree = finder and finder.proves(declared)
            return found + declared if agree else declared + found, "response_template"
        if found:
            return found, "the chat template"
        hinted = known.hinted_calls(source.__contains__)
        return (hinted, "a mention in the chat template") if hinted and not finder else ((), "")


class _Turn:
    """Tells a model's own output from what the template writes around it."""

    def __init__(self, analyser: Analyser, probes: Probes, reasoning: ReasoningFormat, reasons: bool) -> None:
        self._atoms = atoms = analyser.atoms
        self._special, self._reasoning = analyser.special, reasoning
        prompt = probes.after_question(prompt=True)
        lead, answered, tail = probes.after_question(answering()).partition(ANSWER)
        self._header = atoms.shared_start(prompt, lead)
        # Only if a prompt stops on the way to the answer is the rest of that way the model's to write.
        on_the_way = not self._without_reasoning(prompt[len(self._header) :]).strip()
        if not (answered and on_the_way and (reasons or prompt != probes.after_question())):
            self._header = lead
        self._spaces = prompt[len(prompt.rstrip()) :]
        # Some models skip their reasoning by writing only its end.
        self.skips_reasoning = reasons and lead[len(self._header) :].lstrip().startswith(reasoning.closing)
        self.answer_opening = self.own_start(lead) if self.own_start(lead).strip() else ""

        self._ends = set(analyser.eos)
        self.ends = self._new_end(tail)
        if self._ends.intersection(atoms.runs(tail)):
            call_tail = probes.after_question(calling({})).partition(FIRST)[2]
            between = probes.after_question(calling({}, {})).partition(FIRST)[2].rpartition(SECOND)[0]
            self.ends += self._new_end(call_tail, unless_in=between)
        closing = self.own_end(tail).strip()
        self.silent = (closing,) if atoms.has_token(closing) else ()

    def own_start(self, lead: str) -> str:
        return self._without_reasoning(
            self._atoms.after_shared(lead, self._header).removeprefix(self._spaces)
        )

    def own_end(self, tail: str) -> str:
        runs = self._atoms.runs(tail)
        return "".join(runs[: next((at for at, run in enumerate(runs) if run in self._ends), None)]).rstrip()

    def _without_reasoning(self, text: str) -> str:
        without = self._atoms.without_start
        return without(without(text, self._reasoning.opening), self._reasoning.closing)

    def _new_end(self, tail: str, unless_in: str = "") -> list[str]:
        """The special token that the tail ends in, unless it holds one that is known to end a turn."""
        atoms = self._atoms.split(tail)
        found = [atom for atom in atoms[-1:] if atom in self._special and atom not in unless_in]
        found *= self._ends.isdisjoint(atoms)
        self._ends.update(found)
        return found


def _is_inside(token: str, form: OutputFormat) -> bool:
    """Some models end each part of a turn as they end the whole."""
    markers = [marker for call in form.calls[:1] for marker in (call.opening, call.head, call.between)]
    return any(token in marker for marker in (*markers, form.reasoning.closing if form.reasoning else ""))
