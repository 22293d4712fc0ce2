"""A misspelt variable would otherwise be ignored without a word."""

import dataclasses
import os
import sys
from typing import Any

from tokenloom_cli.config_file import nearest
from tokenloom_common.settings import ServiceSettings

PREFIX = "TOKENLOOM_"


def warn_of_unknown_variables(ctx: Any) -> None:
    """Any command's variable is known, since services share an environment. A value may be a secret."""
    commands = ctx.find_root().command.commands.values()
    known = {parameter.envvar for command in commands for parameter in command.params if parameter.envvar}
    for name in sorted(name for name in os.environ if name.startswith(PREFIX) and name not in known):
        problem = f"the variable {name} is unknown, and has no effect{nearest(name, known)}"
        if "log_format" in ctx.params:
            _log(ctx, problem)
        else:
            print(f"warning: {problem}", file=sys.stderr)


def _log(ctx: Any, problem: str) -> None:
    import structlog

    from tokenloom_common.logs import configure_logs

    values = {setting.name: ctx.params[setting.name] for setting in dataclasses.fields(ServiceSettings)}
    configure_logs(ctx.info_name, ServiceSettings(**values))
    structlog.get_logger().warning(problem)
