"""The Python client of Tokenloom. The generated gRPC stubs are in `tokenloom.v1`."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from tokenloom._api import *  # noqa: F403
else:
    # Loaded on first use: the services import this package too, and a process that means to fork
    # must be able to import it without starting gRPC.
    def __getattr__(name):
        if name == "__all__" or name[:1].isupper():
            api = importlib.import_module("tokenloom._api")
            if hasattr(api, name):
                return getattr(api, name)
        raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")

    def __dir__():
        return [*globals(), *__getattr__("__all__")]
