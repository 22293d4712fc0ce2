"""Who is calling, by the tokens of --auth-file."""

import hashlib
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from tokenloom_common.failures import RequestError, StartupError
from tokenloom_frontend.core.tenants import Account, TenantLimits

# What a header can carry unchanged.
_TOKEN = re.compile(r"[!-~]+")


@dataclass
class _AuthFile:
    """Tokens are kept as digests, which are harmless in a dump, and whose lookup's time tells nothing."""

    tenants: dict[bytes, str] = field(default_factory=dict)
    admins: set[bytes] = field(default_factory=set)
    limits: dict[str, TenantLimits] = field(default_factory=dict)


class Access:
    def __init__(self, path: str | None) -> None:
        self._path = path
        self._file = _AuthFile()
        # The empty name is everyone's without an auth file, and that of an operator who is in no tenant.
        self.accounts = {"": Account("")}
        self.reload()

    def reload(self) -> None:
        """A broken file raises StartupError, and changes nothing."""
        if (path := self._path) is None:
            return
        try:
            self._file = _parse(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
        except OSError as error:
            raise StartupError(f"--auth-file {path} can't be read: {error.strerror}") from error
        except UnicodeError as error:
            raise StartupError(f"--auth-file {path} isn't UTF-8 text") from error
        except ValueError as error:
            raise StartupError(f"--auth-file {path}: {error}") from error
        for name in set(self._file.tenants.values()):
            account = self.accounts.setdefault(name, Account(name))
            account.set_limits(self._file.limits.get(name, TenantLimits()))

    def identify(self, authorization: str, needs_admin: bool = False) -> Account:
        if self._path is None:
            return self.accounts[""]
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            raise RequestError("BAD_TOKEN", "the call needs the header `authorization: Bearer TOKEN`")
        digest = _digest(token.strip())
        if digest not in self._file.tenants:
            raise RequestError("BAD_TOKEN", "the token isn't known")
        if needs_admin and digest not in self._file.admins:
            raise RequestError("NOT_ADMIN", "the call needs an admin token")
        return self.accounts[self._file.tenants[digest]]


def _parse(document: dict[str, object]) -> _AuthFile:
    tenants, limits, file = document.get("tenants", {}), document.get("limits", {}), _AuthFile()
    unknown = document.keys() - {"tenants", "admin", "limits"}
    if unknown or not isinstance(tenants, dict) or not isinstance(limits, dict):
        raise ValueError("it may hold only an `admin` list, a [tenants] table and [limits.TENANT] tables")
    if "admin" in tenants:
        raise ValueError("`admin` must stand above the [tenants] line, or TOML makes it a tenant")
    for name, tokens in tenants.items():
        if not name:
            raise ValueError("a tenant's name is empty")
        for digest in _digests(tokens, f"tenant {name!r}"):
            if (other := file.tenants.setdefault(digest, name)) != name:
                raise ValueError(f"tenants {other!r} and {name!r} share a token")
    for name, table in limits.items():
        if name not in tenants or not isinstance(table, dict):
            raise ValueError(f"limits.{name} must be a table, named for one of [tenants]")
        file.limits[name] = _limits(table, f"limits.{name}")
    file.admins = _digests(document.get("admin", []), "`admin`")
    file.tenants = dict.fromkeys(file.admins, "") | file.tenants
    if not file.tenants:
        raise ValueError("it holds no token, so nobody could call")
    return file


def _limits(table: dict[str, object], owner: str) -> TenantLimits:
    if unknown := sorted(table.keys() - TenantLimits.model_fields.keys()):
        raise ValueError(f"{owner} has no {unknown[0]!r}, only {', '.join(TenantLimits.model_fields)}")
    try:
        return TenantLimits.model_validate(table)
    except ValidationError as error:
        # Without the value, which could be a misplaced token.
        first = error.errors()[0]
        raise ValueError(f"{owner}.{first['loc'][0]}: {first['msg']}") from None


def _digests(tokens: object, owner: str) -> set[bytes]:
    if not isinstance(tokens, list) or not all(isinstance(t, str) and _TOKEN.fullmatch(t) for t in tokens):
        raise ValueError(f"{owner} must be a list of tokens, each a string of ASCII with no spaces")
    return {_digest(token) for token in tokens}


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
