"""What a gRPC target says about where it is."""

import ipaddress
import re

# gRPC's schemes for hosts. `dns://SERVER/HOST` also names who resolves it.
_SCHEME = re.compile(r"^(dns:(//[^/]*/)?|ipv[46]:/*)(?!\d+$)")


def is_loopback(target: str) -> bool:
    """By its spelling alone: looking a name up would block, and behind a proxy it may not resolve."""
    return all(map(_is_loopback_host, _SCHEME.sub("", target).split(",")))


def _is_loopback_host(address: str) -> bool:
    host = re.sub(r":\d+$", "", address).strip("[]").lower().removesuffix(".")
    try:
        parsed = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    # A connection to 0.0.0.0, which a server's log shows, stays on the machine too.
    return parsed.is_loopback or parsed.is_unspecified
