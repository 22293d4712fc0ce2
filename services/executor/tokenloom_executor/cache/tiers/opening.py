"""From the flags to a store. It comes before the model loads, so that a mistake is reported at once."""

import re
import ssl
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.tiers.folder import FolderStore
from tokenloom_executor.cache.tiers.store import Store

MEGABYTE = 1 << 20
_VALKEY_PORT = 6379
# A mistyped address shouldn't become a folder's name. One that starts with / or . is always a folder.
_MEANT_AS_URL = re.compile(r"^(?![/.])(valkeys?:|.*://|.*:\d+$)", re.IGNORECASE)


def open_store(settings: ExecutorSettings) -> Store | None:
    """A server that can't be reached is no refusal, since it may start later."""
    location = settings.kv_store or ""
    is_url = bool(_MEANT_AS_URL.search(location))
    if settings.kv_store_password_file and not is_url:
        raise StartupError("--kv-store-password-file needs --kv-store valkey://HOST:PORT")
    if settings.kv_store_tls_ca and not location.lower().startswith("valkeys://"):
        raise StartupError("--kv-store-tls-ca needs --kv-store valkeys://HOST:PORT")
    if is_url:
        return _open_valkey(location, settings)
    return _open_folder(location, settings.kv_store_megabytes) if location else None


def _open_folder(location: str, megabytes: int) -> Store:
    try:
        store = FolderStore(Path(location).expanduser().absolute(), megabytes * MEGABYTE)
        store.ping()
        store.make_room(0)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"--kv-store {location} isn't a folder that can be written: {cause}") from error
    return store


def _open_valkey(location: str, settings: ExecutorSettings) -> Store:
    # It takes a tenth of a second to import.
    from tokenloom_executor.cache.tiers.valkey_store import ValkeyStore

    def malformed(problem: str) -> StartupError:
        # The URL isn't quoted, since it may hold a password.
        return StartupError(f"--kv-store isn't a URL like valkey://HOST:PORT: {problem}")

    try:
        url = urlsplit(location)
        port = _VALKEY_PORT if url.port is None else url.port
        # As the resolver will. It refuses an empty label, or one that is too long.
        (url.hostname or "").encode("idna")
    except ValueError:
        raise malformed("its host or port is malformed") from None
    database = url.path.removeprefix("/") or "0"
    if url.scheme not in ("valkey", "valkeys"):
        raise malformed("it must start with valkey://, or with valkeys:// for TLS")
    if not url.hostname or any(map(str.isspace, url.hostname)) or not port:
        raise malformed("its host or port is missing or malformed")
    if url.query or url.fragment or not (database.isascii() and database.isdecimal() and len(database) < 10):
        raise malformed("only a database's number may follow the port")
    if url.password and settings.kv_store_password_file:
        raise StartupError("--kv-store has a password, and so does --kv-store-password-file")
    return ValkeyStore(
        f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}",
        settings.kv_store_timeout_seconds,
        host=url.hostname,
        port=port,
        db=int(database),
        username=unquote(url.username or "") or None,
        password=_password(settings.kv_store_password_file) or unquote(url.password or "") or None,
        ssl=url.scheme == "valkeys",
        ssl_ca_data=_certificates(settings.kv_store_tls_ca),
        ssl_check_hostname=True,
    )


def _password(path: str | None) -> str | None:
    if not path:
        return None
    if not (password := _read("--kv-store-password-file", path).rstrip("\r\n")):
        raise StartupError(f"--kv-store-password-file {path} is empty")
    return password


def _certificates(path: str | None) -> str | None:
    if not path:
        return None
    text = _read("--kv-store-tls-ca", path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError, TypeError) as error:
        raise StartupError(f"--kv-store-tls-ca {path} holds no PEM certificate") from error
    return text


def _read(flag: str, path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8")
    except OSError as error:
        raise StartupError(f"{flag} {path} can't be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{flag} {path} isn't text in UTF-8") from error
