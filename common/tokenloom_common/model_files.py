"""A model's files, from a folder, a GGUF file or the Hugging Face hub."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from tokenloom_common.config_digests import digest_of_config, digest_of_gguf
from tokenloom_common.failures import StartupError
from tokenloom_common.file_hashes import file_hash, stamp
from tokenloom_common.gguf_file import GgufFile, read_gguf
from tokenloom_common.gguf_names import file_for_quantization, gguf_parts, how_to_choose, is_gguf
from tokenloom_common.hub import HubCommit

_Json = TypeVar("_Json", dict[str, Any], list[Any])


def locate(name: str, revision: str | None) -> Path | HubCommit:
    """A name is taken for the hub's only if it can't be a path on this machine. Downloads nothing."""
    try:
        path, parts = Path(name).expanduser(), name.split("/")
        # `models/llama/typo.gguf` has the form of `org/repo/file.gguf`.
        lost_gguf = is_gguf(name) and (len(parts) < 3 or Path(parts[0]).expanduser().exists())
        is_local = bool(name) and (path.exists() or lost_gguf)
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"model {name!r} can't be opened: {error}") from error
    if not is_local:
        return HubCommit("/".join(parts[:2]) if is_gguf(name) else name.partition(":")[0], revision)
    if revision:
        raise StartupError(f"--revision is for a model on the hub, and {name!r} is on this machine")
    return path


class ModelFiles:
    """Fetches each file when it is first asked for, so a frontend downloads no weights but a GGUF's."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        # A GGUF file is a whole model: `find` looks at nothing beside it.
        self.gguf: GgufFile | None = None
        # Each file that was handed out, as it was then.
        self._stamps: dict[Path, str] = {}
        self._source = source = locate(name, revision)
        if isinstance(source, HubCommit):
            parts = [self.require(part) for part in self._gguf_names(source)]
        elif source.is_dir():
            parts = []
        elif is_gguf(name):
            parts = [self._note(source.with_name(part)) for part in gguf_parts(source.name)]
        else:
            raise StartupError(f"model {name!r} is a file: name the folder with config.json, or a .gguf")
        if parts:
            self.gguf = read_gguf(parts[0])

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        if self.gguf:
            return None
        source = self._source
        path = source.find(filename) if isinstance(source, HubCommit) else source / filename
        return self._note(path) if path and path.is_file() else None

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.lacks(filename)
        return path

    def confirm_absent(self, filename: str, advice: str) -> None:
        """For a file that a model may lack, but that must not be done without if the model has it."""
        if isinstance(hub := self._source, HubCommit) and filename in hub.unconfirmed:
            raise StartupError(f"{self.lacks(filename)}{advice}")

    def lacks(self, what: str, advice: str = "") -> StartupError:
        if isinstance(hub := self._source, HubCommit):
            choices = how_to_choose(hub.repo, hub.names())
            advice = f" in the cache, and {hub.outage}" if hub.outage else choices or advice
        return StartupError(f"model {self.name!r} has no {what}{advice}")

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
        """What fine-tunes of one model have in common. Empty without a config.json."""
        if self.gguf:
            return digest_of_gguf(self.gguf.metadata)
        config = self.read_json("config.json")
        return digest_of_config(config) if config else b""

    def config_hash(self) -> bytes:
        """Of the whole config, however it is laid out."""
        if self.gguf:
            return self.gguf.digest
        config = self.read_json("config.json")
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).digest() if config else b""

    def content_hashes(self) -> list[str]:
        """Of every file that was handed out, but for what `config_hash` covers."""
        config = self.find("config.json")
        paths = [path for path in self._stamps if path != config]
        with ThreadPoolExecutor() as pool:
            hashes = sorted(pool.map(file_hash, paths))
        if changed := [path for path in paths if stamp(path) != self._stamps[path]]:
            raise StartupError(f"{changed[0]} changed while the model was loading")
        return hashes

    def _note(self, path: Path) -> Path:
        self._stamps.setdefault(path, stamp(path))
        return path

    def _gguf_names(self, hub: HubCommit) -> list[str]:
        """What `org/repo/file.gguf` or `org/repo:Q4_K_M` stands for."""
        choice = self.name.removeprefix(hub.repo)
        if not choice:
            return []
        filename = (
            choice[1:] if choice[0] == "/" else file_for_quantization(hub.repo, hub.names(), choice[1:])
        )
        if filename is None:
            raise self.lacks(f"GGUF file of {choice[1:]!r}")
        return gguf_parts(filename)
