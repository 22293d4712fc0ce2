"""One variant of a `.cu` file: its whole text, and its kernel's signature."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .. import layout

SOURCES = Path(__file__).with_name("source")
# Only a written fmaf is fused, so that two variants of one expression can't round differently.
COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")
_LAYOUT = ("PAGE_SIZE", "MAX_TOP_LOGPROBS", "PADDING_SLOT", "NO_TOKEN")


def read_source(file: str) -> str:
    return (SOURCES / file).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    pointer: bool
    const: bool


@dataclass(frozen=True)
class Program:
    """The kernel `name`, in the file of that name, with the values of its macros."""

    name: str
    threads: int = 128
    # Dynamic shared memory only.
    shared_bytes: int = 0
    macros: tuple[tuple[str, int], ...] = ()

    def text(self, bf16: bool, read: Callable[[str], str] = read_source) -> str:
        """With the headers pasted in, since CuPy's cache wouldn't notice a change to an included file."""
        included: set[str] = set()

        def paste(file: str) -> str:
            if file in included:
                return ""
            included.add(file)
            return re.sub(r'^#include "(.+)"$', lambda match: paste(match[1]), read(file), flags=re.M)

        macros = {name: getattr(layout, name) for name in _LAYOUT} | dict(self.macros)
        macros |= {"BF16": int(bf16), "THREADS": self.threads, "SHARED_BYTES": self.shared_bytes}
        defined = "".join(f"#define {name} ({value})\n" for name, value in macros.items())
        return defined + paste(f"{self.name}.cu")

    def parameters(self, read: Callable[[str], str] = read_source) -> list[Parameter]:
        (signature,) = re.findall(rf"^KERNEL {self.name}\((.*?)\)", read(f"{self.name}.cu"), re.M | re.S)
        parameters = []
        for declaration in signature.split(","):
            *qualifiers, type, name = declaration.replace("*", " ").split()
            parameters.append(Parameter(name, type, "*" in declaration, "const" in qualifiers))
        return parameters
