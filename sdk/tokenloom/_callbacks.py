"""The callback form of a generation: what the callback gets, and what it answers."""

import enum
from dataclasses import dataclass
from typing import Final

from tokenloom._results import Delta, Generation


class Action(enum.Enum):
    CONTINUE = "continue"
    STOP = "stop"


Continue: Final = Action.CONTINUE
Stop: Final = Action.STOP


@dataclass(frozen=True)
class Event:
    delta: Delta
    # True on the request's last event, however many choices it has.
    finished: bool


@dataclass(frozen=True, kw_only=True)
class Outcome(Generation):
    """All that the callback was given."""

    # Whether Stop cut the generation short. Stop on the last event cuts nothing.
    stopped_by_callback: bool


def cuts_short(action: object, event: Event) -> bool:
    # True and False could each mean either.
    if action is not None and not isinstance(action, Action):
        raise TypeError(f"a callback must return Continue, Stop or None, not {type(action).__name__}")
    return action is Stop and not event.finished


def outcome(generation: Generation, stopped_by_callback: bool) -> Outcome:
    return Outcome(**vars(generation), stopped_by_callback=stopped_by_callback)
