"""Says how hard to think in a template's own words."""

import re
from collections.abc import Callable
from typing import Any

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# A template may write these into the prompt as they are. It names any other level that it knows.
_USUAL = ("low", "medium", "high")
_SPELLINGS = {"none": ("none", "no_think")}
# The value for off, and for on.
_SWITCHES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "disable_reasoning": (True, False),
}
_LEVELS = ("reasoning_effort", "thinking_effort", "reasoning_strength")


def effort_arguments(effort: str, source: str, renders: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """A level that the template lacks becomes the nearest that it has, the higher of two."""
    words = set(re.findall(r"\w+", source))
    quoted = {*_USUAL, *re.findall(r"""['"](\w+)['"]""", source)}
    wanted = EFFORTS.index(effort)
    # Only "none" may turn reasoning off.
    nearest = sorted(range(bool(wanted), len(EFFORTS)), key=lambda at: (abs(at - wanted), -at))
    levels = [word for at in nearest for word in _SPELLINGS.get(EFFORTS[at], [EFFORTS[at]]) if word in quoted]
    choices = {name: [values[bool(wanted)]] for name, values in _SWITCHES.items()}
    arguments: dict[str, Any] = {}
    for name, values in (choices | dict.fromkeys(_LEVELS, levels)).items():
        if name in words:
            arguments |= next(({name: value} for value in values if renders(arguments | {name: value})), {})
    return arguments
