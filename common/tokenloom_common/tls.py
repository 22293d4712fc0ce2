"""TLS credentials from PEM files. They are checked here, since gRPC's own failures name no cause."""

import ssl
from pathlib import Path

import grpc

from tokenloom_common.failures import StartupError
from tokenloom_common.settings import FrontendSettings, ServerSettings


class ServerCertificates:
    """A listening port's. After `reload`, new connections get the new ones, and open ones go on."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        # For gRPC, and for a door that uses Python's ssl. Both are None without TLS, and follow reloads.
        self.credentials: grpc.ServerCredentials | None = None
        self.context: ssl.SSLContext | None = None
        self.reload()
        if settings.tls_cert is not None:
            self.credentials = grpc.dynamic_ssl_server_credentials(
                self._configuration, lambda: self._configuration, settings.tls_client_ca is not None
            )
            self.context = self._context
            # Called in every handshake, whether or not the client names a server.
            self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._context)

    def reload(self) -> None:
        """A broken file raises StartupError, and changes nothing."""
        settings, context = self._settings, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        identity = _identity("--tls", settings.tls_cert, settings.tls_key, context)
        authorities = _authorities("--tls-client-ca", settings.tls_client_ca, context)
        if identity is None:
            if authorities is not None:
                raise StartupError("--tls-client-ca needs --tls-cert and --tls-key")
            return
        if authorities is not None:
            context.verify_mode = ssl.CERT_REQUIRED
        self._configuration = grpc.ssl_server_certificate_configuration([identity], authorities)
        self._context = context


class ExecutorCertificates:
    """What a frontend trusts and shows when it dials an executor."""

    def __init__(self, settings: FrontendSettings) -> None:
        self._settings = settings
        # None without TLS.
        self.credentials: grpc.ChannelCredentials | None = None
        self.reload()

    def reload(self) -> None:
        """A broken file raises StartupError, and changes nothing."""
        settings, context = self._settings, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        identity = _identity("--executor-tls", settings.executor_tls_cert, settings.executor_tls_key, context)
        authorities = _authorities("--executor-tls-ca", settings.executor_tls_ca, context)
        if authorities is not None:
            self.credentials = grpc.ssl_channel_credentials(authorities, *identity or ())
        elif identity is not None:
            raise StartupError("--executor-tls-cert needs --executor-tls-ca")


def _identity(
    prefix: str, cert: str | None, key: str | None, context: ssl.SSLContext
) -> tuple[bytes, bytes] | None:
    """The key and the certificate chain, which are also loaded into `context`."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise StartupError(f"{prefix}-cert and {prefix}-key must be given together")
    identity = _read(f"{prefix}-key", key), _read(f"{prefix}-cert", cert)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert, key, password=lambda: b"")
    except OSError as error:
        raise StartupError(
            f"{prefix}-cert {cert} and {prefix}-key {key} must be a PEM certificate and its unencrypted key"
        ) from error
    return identity


def _authorities(flag: str, path: str | None, context: ssl.SSLContext) -> bytes | None:
    if path is None:
        return None
    content = _read(flag, path)
    try:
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
