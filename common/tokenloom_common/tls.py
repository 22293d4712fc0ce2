"""TLS credentials from PEM files. They are checked here, since gRPC's own failures name no cause."""

import ssl
from pathlib import Path

import grpc

from tokenloom_common.failures import StartupError
from tokenloom_common.settings import FrontendSettings, ServerSettings


def server_credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    identity = _identity("--tls", settings.tls_cert, settings.tls_key)
    authorities = _authorities("--tls-client-ca", settings.tls_client_ca)
    if identity is None:
        if authorities is not None:
            raise StartupError("--tls-client-ca needs --tls-cert and --tls-key")
        return None
    return grpc.ssl_server_credentials([identity], authorities, require_client_auth=authorities is not None)


def executor_credentials(settings: FrontendSettings) -> grpc.ChannelCredentials | None:
    identity = _identity("--executor-tls", settings.executor_tls_cert, settings.executor_tls_key)
    authorities = _authorities("--executor-tls-ca", settings.executor_tls_ca)
    if authorities is None:
        if identity is not None:
            raise StartupError("--executor-tls-cert needs --executor-tls-ca")
        return None
    return grpc.ssl_channel_credentials(authorities, *identity or ())


def _identity(prefix: str, cert: str | None, key: str | None) -> tuple[bytes, bytes] | None:
    """The key and the certificate chain."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise StartupError(f"{prefix}-cert and {prefix}-key must be given together")
    identity = _read(f"{prefix}-key", key), _read(f"{prefix}-cert", cert)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password=lambda: b"")
    except ssl.SSLError as error:
        raise StartupError(
            f"{prefix}-cert {cert} and {prefix}-key {key} must be a PEM certificate and its unencrypted key"
        ) from error
    return identity


def _authorities(flag: str, path: str | None) -> bytes | None:
    if path is None:
        return None
    content = _read(flag, path)
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=content.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError) as error:
        raise StartupError(f"{flag} {path} holds no PEM certificate") from error
    return content


def _read(flag: str, path: str) -> bytes:
    try:
        # As text, to lose any byte-order mark and carriage returns.
        return Path(path).read_text(encoding="utf-8-sig", errors="replace").encode()
    except OSError as error:
        raise StartupError(f"{flag} {path} can't be read: {error.strerror}") from error
