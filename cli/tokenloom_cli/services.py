"""The commands that serve. Each imports its service only to start it: an image holds just one."""

import dataclasses
import os
import signal
from typing import Any

from tokenloom.internal.executor_settings import ExecutorSettings
from tokenloom.internal.frontend_settings import FrontendSettings
from tokenloom.internal.settings import ServiceSettings
from tokenloom_cli import flags

_FRONTEND = {setting.name: setting for setting in dataclasses.fields(FrontendSettings)}
_EXECUTOR = {setting.name: setting for setting in dataclasses.fields(ExecutorSettings)}
_SHARED = {setting.name for setting in dataclasses.fields(ServiceSettings)} - {"host"}
# Under `up`, any other name that both services have, such as `port`, is the frontend's.
_UP_EXECUTOR = {name: s for name, s in _EXECUTOR.items() if name in _SHARED or name not in _FRONTEND}
# `up` makes the link between the two itself, on loopback.
_UP_FRONTEND = {n: s for n, s in _FRONTEND.items() if n != "executor" and not n.startswith("executor_tls")}


@flags.with_flags((_UP_FRONTEND | _UP_EXECUTOR).values())
def up(**values: Any) -> None:
    """Run a frontend and an executor on this machine."""
    _exit_on_signals()
    from tokenloom_cli.supervisor import supervise

    supervise(
        flags.build(FrontendSettings, values),
        flags.build(ExecutorSettings, {name: values[name] for name in _UP_EXECUTOR}),
    )


@flags.with_flags(_FRONTEND.values())
def frontend(**values: Any) -> None:
    """Run a frontend: the public API and the tokenizer."""
    _exit_on_signals()
    from tokenloom_frontend.main import serve

    serve(flags.build(FrontendSettings, values))


@flags.with_flags(_EXECUTOR.values())
def executor(**values: Any) -> None:
    """Run an executor: the weights and the KV cache."""
    _exit_on_signals()
    from tokenloom_executor.main import serve

    serve(flags.build(ExecutorSettings, values))


def _exit_on_signals() -> None:
    """Covers the seconds of importing before a service sets its own handlers, with nothing yet to drain."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
