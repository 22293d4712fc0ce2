"""The commands that serve. Each imports its service only to start it: an image holds just one."""

import dataclasses
from collections.abc import Collection
from typing import Annotated, Any

import typer

from tokenloom_cli.child import exit_on_signals
from tokenloom_cli.config_file import read_config
from tokenloom_cli.flags import with_flags
from tokenloom_common.settings import ExecutorSettings, FrontendSettings, ServiceSettings

_FRONTEND, _EXECUTOR, _SHARED = (
    {setting.name: setting for setting in dataclasses.fields(kind)}
    for kind in (FrontendSettings, ExecutorSettings, ServiceSettings)
)
# Under `up`, any other name that both services have, such as `port`, is the frontend's.
_UP_EXECUTOR = {name: s for name, s in _EXECUTOR.items() if name in _SHARED or name not in _FRONTEND}
# `up` makes the link between the two itself, on loopback.
_UP_FRONTEND = {n: s for n, s in _FRONTEND.items() if n != "executor" and not n.startswith("executor_tls")}


def _config_flag(**wanted: Collection[str]) -> Any:
    def load(ctx: typer.Context, path: str | None) -> None:
        if path is not None:
            ctx.default_map = read_config(path, {"frontend": _FRONTEND, "executor": _EXECUTOR}, wanted)

    help = "A TOML file of these flags. Flags and variables come before it."
    # Eager, so that the other flags find their defaults in place.
    return typer.Option(envvar="TOKENLOOM_CONFIG", callback=load, is_eager=True, metavar="FILE", help=help)


_UP_CONFIG = _config_flag(executor=_UP_EXECUTOR, frontend=_UP_FRONTEND)
_FRONTEND_CONFIG, _EXECUTOR_CONFIG = _config_flag(frontend=_FRONTEND), _config_flag(executor=_EXECUTOR)


@with_flags((_UP_FRONTEND | _UP_EXECUTOR).values())
def up(config: Annotated[str | None, _UP_CONFIG] = None, **values: Any) -> None:
    """Run a frontend and an executor on this machine."""
    exit_on_signals()
    from tokenloom_cli.supervisor import supervise

    frontend = FrontendSettings(**{name: values[name] for name in _UP_FRONTEND})
    supervise(frontend, ExecutorSettings(**{name: values[name] for name in _UP_EXECUTOR}))


@with_flags(_FRONTEND.values())
def frontend(config: Annotated[str | None, _FRONTEND_CONFIG] = None, **values: Any) -> None:
    """Run a frontend: the public API and the tokenizer."""
    exit_on_signals()
    from tokenloom_frontend.main import serve

    serve(FrontendSettings(**values))


@with_flags(_EXECUTOR.values())
def executor(config: Annotated[str | None, _EXECUTOR_CONFIG] = None, **values: Any) -> None:
    """Run an executor: the weights and the KV cache."""
    exit_on_signals()
    from tokenloom_executor.main import serve

    serve(ExecutorSettings(**values))
