"""`tokenloom health`, for scripts and container health checks."""

from typing import Annotated, Any

import typer

from tokenloom_cli.flags import refuse_non_finite
from tokenloom_cli.remote import connect, with_remote_flags

CHECK_SECONDS = 5.0


@with_remote_flags
def health(
    wait: Annotated[
        float, typer.Option(help="Keep checking for this many seconds.", min=0, callback=refuse_non_finite)
    ] = 0,
    **remote: Any,
) -> None:
    """Exit with 0 if a frontend or executor is serving, else with 1."""
    with connect(remote, CHECK_SECONDS) as client:
        if wait:
            client.wait_until_ready(wait)
        else:
            client.check_health()
    print("SERVING")
