"""Who is calling, by the tokens of --auth-file."""

import hashlib
import hmac
import re
import tomllib
from pathlib import Path

from tokenloom_common.failures import RequestError, StartupError

# What a header can carry unchanged.
_TOKEN = re.compile(r"[!-~]+")


class Access:
    """Tokens are kept as digests, which are all of one length and harmless in a dump or a traceback."""

    def __init__(self, path: str | None) -> None:
        self._open = path is None
        self._tenants: dict[bytes, str] = {}
        self._admins: set[bytes] = set()
        if path is not None:
            try:
                self._load(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
            except OSError as error:
                raise StartupError(f"--auth-file {path} can't be read: {error.strerror}") from error
            except UnicodeError as error:
                raise StartupError(f"--auth-file {path} isn't UTF-8 text") from error
            except ValueError as error:
                raise StartupError(f"--auth-file {path}: {error}") from error

    def identify(self, authorization: str, needs_admin: bool) -> str:
        """The caller's tenant. It is empty without an auth file, and for an operator who is in none."""
        if self._open:
            return ""
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            raise RequestError("BAD_TOKEN", "the call needs the metadata `authorization: Bearer TOKEN`")
        digest = _digest(token.strip())
        found = [tenant for known, tenant in self._tenants.items() if hmac.compare_digest(known, digest)]
        if not found:
            raise RequestError("BAD_TOKEN", "the token isn't known")
        if needs_admin and digest not in self._admins:
            raise RequestError("NOT_ADMIN", "the call needs an admin token")
        return found[0]

    def _load(self, document: dict[str, object]) -> None:
        tenants = document.get("tenants", {})
        if document.keys() - {"tenants", "admin"} or not isinstance(tenants, dict):
            raise ValueError("it may hold only an `admin` list and a [tenants] table")
        if "admin" in tenants:
            raise ValueError("`admin` must stand above the [tenants] line, or TOML makes it a tenant")
        for name, tokens in tenants.items():
            if not name:
                raise ValueError("a tenant's name is empty")
            for digest in _digests(tokens, f"tenant {name!r}"):
                if (other := self._tenants.setdefault(digest, name)) != name:
                    raise ValueError(f"tenants {other!r} and {name!r} share a token")
        self._admins = _digests(document.get("admin", []), "`admin`")
        self._tenants = dict.fromkeys(self._admins, "") | self._tenants
        if not self._tenants:
            raise ValueError("it holds no token, so nobody could call")


def _digests(tokens: object, owner: str) -> set[bytes]:
    if not isinstance(tokens, list) or not all(isinstance(t, str) and _TOKEN.fullmatch(t) for t in tokens):
        raise ValueError(f"{owner} must be a list of tokens, each a string of ASCII with no spaces")
    return {_digest(token) for token in tokens}


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
