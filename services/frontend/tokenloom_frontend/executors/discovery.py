"""From the values of --executor to addresses."""

import asyncio
import socket
from dataclasses import dataclass

from tokenloom_common.failures import StartupError
from tokenloom_common.ports import join_address
from tokenloom_common.settings import FrontendSettings


@dataclass(frozen=True)
class Target:
    host: str
    port: int

    def __str__(self) -> str:
        return join_address(self.host, self.port)

    async def resolve(self) -> list[str]:
        """Empty if the lookup fails."""
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        # A host with addresses of both families is still one executor.
        found = [entry for entry in found if entry[0] == socket.AF_INET] or found
        return sorted({join_address(str(address[0]), self.port) for *_, address in found})


def targets_by_model(settings: FrontendSettings) -> dict[str, list[Target]]:
    targets: dict[str, list[Target]] = {settings.model: []}
    for value in settings.executor:
        model, _, address = value.strip().rpartition("=")
        host, _, port = address.rpartition(":")
        if not host or "/" in host or not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 1 << 16):
            raise StartupError(f"--executor must be HOST:PORT or MODEL=HOST:PORT, not {value!r}")
        targets.setdefault(model or settings.model, []).append(Target(host.strip("[]"), int(port)))
    if not targets[settings.model]:
        raise StartupError(f"no --executor is given for model {settings.model!r}")
    return targets
