"""From llama.cpp's GBNF to Lark, through llguidance's converter."""

import itertools
import re
import sys
import time

from llguidance import gbnf_to_lark

_MAX_SECONDS = 2.0
# A literal, a class, a comment, a repetition or a name. Closers are optional so that none is scanned twice.
_LEXEME = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|\{[^}]*|(?P<name>[\w-]+)')
_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|.)")


def lark_from_gbnf(source: str) -> str:
    """Raises ValueError, in words that can follow the name of the field."""
    source = _respell(source)
    # The converter is Python, and quadratic in the rules. A profile hook is the one way to interrupt it.
    deadline = time.thread_time() + _MAX_SECONDS
    calls = itertools.count()

    def check_time(*_: object) -> None:
        if next(calls) % 4096 == 0 and time.thread_time() > deadline:
            raise TimeoutError

    previous = sys.getprofile()
    sys.setprofile(check_time)
    try:
        return gbnf_to_lark.gbnf_to_lark(source)
    except TimeoutError:
        raise ValueError(f"is too costly: it takes over {_MAX_SECONDS:g} seconds to read") from None
    except Exception as error:  # the converter raises plain Exceptions too
        raise ValueError(f"isn't valid GBNF: {str(error)[:500]}") from None
    finally:
        sys.setprofile(previous)


def _respell(source: str) -> str:
    """The converter drops the leading zeros of an escape, and confuses names that Lark would spell alike."""
    names = {"root": "root"}
    taken = {"root", "start"}

    def respell(lexeme: re.Match[str]) -> str:
        if not (name := lexeme["name"]):
            return _ESCAPE.sub(_unescape, lexeme[0])
        if name not in names:
            letters = re.sub("[-_]", "", name).lower()
            names[name] = f"{name}-{len(names)}-" if letters in taken else name
            taken.add(letters)
        return names[name]

    return _LEXEME.sub(respell, source)


def _unescape(escape: re.Match[str]) -> str:
    code = int(escape[1] or escape[2] or "-1", 16)
    if not 0 <= code <= sys.maxunicode or 0xD800 <= code <= 0xDFFF:
        return escape[0]
    return chr(code) if code >= 0x80 else f"\\x{code:02x}"
