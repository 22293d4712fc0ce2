"""A model's files, from a folder, a GGUF file or the Hugging Face hub."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors

from tokenloom_common.failures import StartupError
from tokenloom_common.file_hashes import file_hash, stamp
from tokenloom_common.gguf_file import GgufFile, read_gguf

_Json = TypeVar("_Json", dict[str, Any], list[Any])
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def gguf_parts(filename: str) -> list[str]:
    """The names of all parts of a split GGUF, given any one of them. A whole file is its only part."""
    if not (match := _SPLIT.fullmatch(filename)) or not int(match[2]):
        return [filename]
    stem, count, suffix = match.groups()
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]


class ModelFiles:
    """Fetches each file when it is first asked for, so a frontend never downloads weights."""

    def __init__(self, name: str) -> None:
        self.name = name
        # A GGUF file is a whole model: `find` looks at nothing beside it.
        self.gguf: GgufFile | None = None
        self._offline = False
        # Each file that was handed out, as it was then.
        self._stamps: dict[Path, str] = {}
        try:
            path = Path(name).expanduser()
            self._folder = path if name and path.is_dir() else None
            is_file = path.is_file()
        except (OSError, RuntimeError) as error:
            raise StartupError(f"model {name!r} can't be opened: {error}") from error
        if self._folder is None and path.suffix.lower() == ".gguf":
            self.gguf = read_gguf(path)
            for part in gguf_parts(path.name):
                self._note(path.with_name(part))
        elif is_file:
            raise StartupError(f"model {name!r} is a file: name the folder with config.json, or a .gguf")

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        if self.gguf:
            return None
        path = self._folder / filename if self._folder else self._download(filename)
        return self._note(path) if path and path.is_file() else None

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.lacks(filename)
        return path

    def lacks(self, what: str, advice: str = "") -> StartupError:
        cause = " in the cache, and the hub is out of reach" if self._offline else advice
        return StartupError(f"model {self.name!r} has no {what}{cause}")

    def read_text(self, filename: str) -> str | None:
        """Without any byte-order mark, and with Unix line ends."""
        path = self.find(filename)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(f"{path} can't be read as UTF-8 text: {error}") from error

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return self.read_json_as(dict, filename)

    def read_json_as(self, kind: type[_Json], filename: str) -> _Json | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            # From bytes, so that json itself tells UTF-8 with a byte-order mark and UTF-16 apart.
            value = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise StartupError(f"{path} isn't valid JSON: {error}") from error
        if not isinstance(value, kind):
            raise StartupError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
        return value

    def config_digest(self) -> bytes:
        """Lets two services tell whether they were given the same model. Empty without a config.json."""
        if self.gguf:
            return self.gguf.digest
        config = self.read_json("config.json")
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).digest() if config else b""

    def content_hashes(self) -> list[str]:
        """Of every file that was handed out, but for what `config_digest` covers."""
        paths = [path for path in self._stamps if path.name != "config.json"]
        with ThreadPoolExecutor() as pool:
            hashes = sorted(pool.map(file_hash, paths))
        if changed := [path for path in paths if stamp(path) != self._stamps[path]]:
            raise StartupError(f"{changed[0]} changed while the model was loading")
        return hashes

    def _note(self, path: Path) -> Path:
        self._stamps.setdefault(path, stamp(path))
        return path

    def _download(self, filename: str) -> Path | None:
        unknown = f"model {self.name!r} is neither a folder nor a model that the Hugging Face hub gives us"
        try:
            # The cache comes first: a restart must not wait on the hub, or pick up other weights.
            cached = huggingface_hub.try_to_load_from_cache(self.name, filename)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            return Path(huggingface_hub.hf_hub_download(self.name, filename))
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
            # Offline, a file missing from a cached model is taken to be one that the model lacks.
            known = isinstance(huggingface_hub.try_to_load_from_cache(self.name, "config.json"), str)
            if status == HTTPStatus.NOT_FOUND or (status is None and known):
                self._offline = status is None
                return None
            raise StartupError(f"{unknown}: it isn't cached, and the hub refused or didn't reply") from error
        except errors.GatedRepoError as error:
            raise StartupError(f"model {self.name!r} is gated: accept its terms and set HF_TOKEN") from error
        except errors.EntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise StartupError(unknown) from error
        except OSError as error:
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(f"can't download {filename} of model {self.name!r}: {reason}") from error
