"""Reads the markers of reasoning from a template's renderings."""

from collections.abc import Callable
from dataclasses import replace

from tokenloom_frontend.text.chat.probes import ANSWER, FIRST, THOUGHT, Probes, answering, calling
from tokenloom_frontend.text.formats.atoms import Atoms
from tokenloom_frontend.text.formats.description import ReasoningFormat

# As fields, as Mistral's chunks, and as Apertus's blocks.
_THINKING_ANSWERS = [
    answering(thinks=True),
    answering([{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]),
    answering({"blocks": [{"type": "thoughts", "text": THOUGHT}, {"type": "response", "text": ANSWER}]}),
]
_NEXT_QUESTION = {"role": "user", "content": "And then?"}


def find_reasoning(probes: Probes, atoms: Atoms, mentions: Callable[[str], bool]) -> ReasoningFormat | None:
    """`probes` have reasoning turned on."""
    prompt = probes.after_question(prompt=True)
    plain = probes.after_question(answering()).partition(ANSWER)[0]
    earlier = probes.after_question(answering(), _NEXT_QUESTION).partition(ANSWER)[0] or plain
    # A prompt that opens the reasoning ends in a tag that earlier turns lack.
    for tag in atoms.split(prompt)[-1:]:
        if atoms.is_tag(tag) and tag not in earlier and mentions(closing := f"{tag[0]}/{tag[1:]}"):
            return ReasoningFormat(tag, closing)

    with_answer = next(filter(None, (_around(probes, each, ANSWER) for each in _THINKING_ANSWERS)), None)
    with_call = _around(probes, calling({}, thinks=True), FIRST)
    if not (shown := with_answer or with_call):
        return None
    before, after = shown
    header = atoms.shared_start(before, prompt, plain, earlier)
    closing = "".join(atoms.split(after)[:1])
    if with_answer:
        # The rest leads up to the answer, with or without reasoning.
        closing = atoms.before_shared(after, atoms.after_shared(plain, header)).strip() or after.strip()
        if with_call:
            closing = atoms.shared_start(closing, with_call[1]) or closing
    elif not atoms.is_tag(closing):
        return None
    opening = before[len(header) :].strip() or atoms.after_shared(prompt, header).strip()
    if not opening and atoms.same(plain, before + after):
        opening = _always_written(probes, atoms, before)
    if not (opening and closing):
        return None
    return ReasoningFormat(opening, closing, starts_turns=header.endswith(closing))


def _around(probes: Probes, message: dict[str, object], then: str) -> tuple[str, str] | None:
    """What is written before the thought, and between that and `then`."""
    before, thought, rest = probes.after_question(message).partition(THOUGHT)
    after, found, _ = rest.partition(then)
    # A template that knows no chunks prints them as Python would.
    return (before, after) if thought and found and not before.endswith(("'", '"')) else None


def _always_written(probes: Probes, atoms: Atoms, before: str) -> str:
    """The opening marker of a template that writes one in every turn."""
    switches = {name: not value for name, value in probes.variables.items() if isinstance(value, bool)}
    without = replace(probes, variables=probes.variables | switches).after_question(prompt=True)
    return atoms.after_shared(before, without or before).strip() or "".join(atoms.split(before)[-1:])
