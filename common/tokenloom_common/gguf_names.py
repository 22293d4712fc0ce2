"""How GGUF files are named: the parts of a split one, and the quantization in a repository's names."""

import re
from collections.abc import Iterable

from tokenloom_common.failures import StartupError

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_MAX_LISTED = 12


def is_gguf(filename: str) -> bool:
    return filename.lower().endswith(".gguf")


def gguf_parts(filename: str) -> list[str]:
    """The names of all parts of a split GGUF, given any one of them. A whole file is its only part."""
    if not (match := _SPLIT.fullmatch(filename)) or not int(match[2]):
        return [filename]
    stem, count, suffix = match.groups()
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]


def gguf_models(filenames: Iterable[str]) -> dict[str, str]:
    """Each model's first file, by its name without part or suffix. Picture encoders are left out."""
    models: dict[str, str] = {}
    for filename in sorted(filenames):
        if is_gguf(filename) and "mmproj" not in filename.lower():
            if split := _SPLIT.fullmatch(filename):
                models.setdefault(split[1], gguf_parts(filename)[0])
            else:
                # Some repositories hold the same model both split and whole.
                models[filename[: -len(".gguf")]] = filename
    return models


def file_for_quantization(repo: str, filenames: Iterable[str], tag: str) -> str | None:
    """The tag must stand as a word: Q4_K isn't Q4_K_M, and F16 isn't BF16."""
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    found = [filename for stem, filename in gguf_models(filenames).items() if word.search(stem)]
    if len(found) > 1:
        raise StartupError(f"model {repo!r} has several files of {tag}{how_to_choose(repo, found)}")
    return found[0] if found else None


def how_to_choose(repo: str, filenames: Iterable[str]) -> str:
    """The end of an error's message. Empty if there is no GGUF file to choose."""
    files = list(gguf_models(filenames).values())
    listed = ", ".join(files[:_MAX_LISTED]) + (", ..." if len(files) > _MAX_LISTED else "")
    return f": name one of {listed}, as in {repo}/{files[0]}" if files else ""
