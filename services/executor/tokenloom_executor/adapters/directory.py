"""The adapter directory. Every path that comes from a caller's name is made here."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Hashable, Mapping
from pathlib import Path

from google.rpc import code_pb2

from tokenloom_common.failures import RequestError, StartupError, bad_field

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_MAX_NAME_BYTES = 255


class AdapterDirectory:
    def __init__(self, folder: str) -> None:
        self.root = Path(os.path.realpath(Path(folder).expanduser()))
        if not self.root.is_dir():
            raise StartupError(f"--adapter-dir {folder!r} isn't a folder")

    def names(self) -> list[str]:
        try:
            return sorted(path.name for path in self.root.iterdir() if self._holds(path.name))
        except OSError:
            return []

    def check_name(self, name: str, field: str) -> None:
        if not _is_plain(name):
            rule = f"1 to {_MAX_NAME_BYTES} bytes of printable text, with no slash and no leading dot"
            raise bad_field(field, f"must be a folder's name: {rule}")

    def find(self, name: str, field: str) -> Path:
        self.check_name(name, field)
        if not self._holds(name):
            raise RequestError("ADAPTER", f"there is no adapter {name!r} with an {CONFIG_FILE}", adapter=name)
        return self.root / name

    def publish(self, name: str, files: Mapping[str, bytes]) -> None:
        """The folder appears whole or not at all. An equal one is no error: executors can share a disk."""
        self.check_name(name, "name")
        target, draft = self.root / name, self.root / f".draft-{uuid.uuid4().hex}"
        try:
            if not os.path.lexists(target):
                draft.mkdir()
                for filename, content in files.items():
                    with (draft / filename).open("wb") as file:
                        file.write(content)
                        file.flush()
                        os.fsync(file.fileno())
                draft.rename(target)
                return
        except OSError as error:
            if not os.path.lexists(target):
                message = f"adapter {name!r} can't be written: {error.strerror}"
                raise RequestError("BAD_ADAPTER", message) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            if self._holds(name) and all((target / file).read_bytes() == files[file] for file in files):
                return
        message = f"adapter {name!r} already exists, with other content"
        raise RequestError("ADAPTER", message, code_pb2.ALREADY_EXISTS, adapter=name)

    def _holds(self, name: str) -> bool:
        """A link counts only if it stays inside the directory."""
        folder = Path(os.path.realpath(self.root / name))
        try:
            return _is_plain(name) and self.root in folder.parents and (folder / CONFIG_FILE).is_file()
        except OSError:
            return False


def version_of(folder: Path) -> Hashable:
    """Changes when either file is rewritten or replaced, even by a copy that keeps the old times."""
    try:
        stats = [(folder / filename).stat() for filename in (CONFIG_FILE, WEIGHTS_FILE)]
    except OSError:
        return None
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)


def _is_plain(name: str) -> bool:
    fits = name.isprintable() and 0 < len(name.encode()) <= _MAX_NAME_BYTES
    return fits and not name.startswith(".") and "/" not in name and "\\" not in name
