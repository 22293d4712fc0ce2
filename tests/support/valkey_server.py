"""A real valkey-server on loopback, which keeps nothing on disk."""

import socket
import subprocess

import valkey

from tests.support.certificates import Authority
from tests.support.processes import free_port, wait_until
from tests.support.tools import tool


class ValkeyServer:
    """`flags` are what an executor needs to use it."""

    def __init__(self, folder, password=None, tls=False, options=()):
        self.port, self._folder = free_port(), folder
        self.url = f"valkeys://localhost:{self.port}" if tls else f"valkey://127.0.0.1:{self.port}"
        self.settings = {"kv_store": self.url}
        self._options = ["--bind", "127.0.0.1", "--save", "", "--dir", folder, *options]
        if tls:
            authority = Authority(folder, "valkey-ca")
            cert, key = authority.issue("localhost")
            self._options += ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            self._options += ["--tls-cert-file", cert, "--tls-key-file", key]
            self.settings["kv_store_tls_ca"] = str(authority.cert)
        else:
            self._options += ["--port", self.port]
        if password:
            self._options += ["--requirepass", password]
            (path := folder / "valkey-password").write_text(f"{password}\n")
            self.settings["kv_store_password_file"] = str(path)
        self.flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.settings.items()]
        self.client = valkey.Valkey(
            "localhost" if tls else "127.0.0.1",
            self.port,
            password=password,
            ssl=tls,
            ssl_ca_certs=self.settings.get("kv_store_tls_ca"),
        )

    def start(self):
        """Again after `kill`, it is empty and on the same port."""
        log = self._folder / "valkey.log"
        self.process = subprocess.Popen([tool("valkey-server"), *map(str, self._options), "--logfile", log])
        wait_until(lambda: self.process.poll() is not None or self._listening())
        assert self.process.poll() is None, log.read_text()
        return self

    def kill(self):
        self.client.connection_pool.disconnect()
        self.process.kill()
        self.process.wait()

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
