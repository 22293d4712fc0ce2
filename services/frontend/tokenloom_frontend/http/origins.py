"""Which web pages may call. A browser sends a simple POST to any port without asking, localhost's too."""

import re
from collections.abc import Sequence

import structlog
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_NAME_LENGTH
from tokenloom_frontend.http.door import AsgiEndpoint
from tokenloom_frontend.http.replies import HttpReply

log = structlog.get_logger()


class OriginGuard(CORSMiddleware):
    """CORS alone only hides the answer from a page, after its request has run."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        super().__init__(
            app,
            allow_origin_regex="|".join(map(_pattern, allowed)),
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("x-request-id", "retry-after"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        if origin is None:
            await self.app(scope, receive, send)
        elif self.is_allowed_origin(origin):
            await super().__call__(scope, receive, send)
        else:
            await AsgiEndpoint(_refuse)(scope, receive, send)


async def _refuse(request: Request, reply: HttpReply) -> None:
    origin = request.headers["origin"][:MAX_NAME_LENGTH]
    log.info("a web page was refused: see --allow-origin", origin=origin, request_id=reply.request_id)
    raise RequestError("NOT_ALLOWED", f"pages from {origin!r} may not call this server: see --allow-origin")


def _pattern(origin: str) -> str:
    """A browser writes an origin in lower case, with no final slash, and leaves the usual port out."""
    pattern = re.escape(origin.strip().rstrip("/").lower())
    return pattern.replace(r":\*", r"(:\d+)?").replace(r"\*", ".*")
