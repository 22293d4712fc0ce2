"""The routes, and their description as OpenAPI."""

import functools
import json
from http import HTTPStatus

from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import tokenloom
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.http.door import AsgiEndpoint, HttpDoor
from tokenloom_frontend.http.lookups import DetokenizeExchange, ModelsExchange, TokenizeExchange
from tokenloom_frontend.http.probes import BalancerProbes
from tokenloom_frontend.http.replies import HttpReply
from tokenloom_frontend.openai.bodies import Json
from tokenloom_frontend.openai.errors import error_body, refusal
from tokenloom_frontend.openai.exchange import Exchange
from tokenloom_frontend.openai.routes import ROUTES

_POSTS: dict[str, type[Exchange]] = {
    **ROUTES,
    "/tokenize": TokenizeExchange,
    "/detokenize": DetokenizeExchange,
}
_OUTCOMES = {
    "200": {"description": "JSON, or with `stream` server-sent events."},
    "default": {"description": 'An error, as {"error": {"message", "type", "param", "code"}}.'},
}


def make_app(catalog: Catalog, gate: Gate) -> Starlette:
    door, probes = HttpDoor(catalog, gate), BalancerProbes(catalog, gate)

    async def describe(_: Request, reply: HttpReply) -> None:
        await reply.whole(await gate.workers.run(0, _openapi))

    posts = {path: door.endpoint(kind) for path, kind in _POSTS.items()}
    posts["/tokenize"] = door.endpoint(TokenizeExchange, catalog=catalog)
    gets = {
        "/v1/models": door.endpoint(ModelsExchange),
        "/v1/models/{model:path}": door.endpoint(ModelsExchange),
        "/health": AsgiEndpoint(probes.health),
        "/metrics": AsgiEndpoint(probes.gauges),
        "/openapi.json": AsgiEndpoint(describe),
    }
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    routes += [Route(path, endpoint, methods=["GET"]) for path, endpoint in gets.items()]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_route})


async def _no_route(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.scope['path'][:200]!r}: /openapi.json lists them"
    body = error_body(refusal(HTTPStatus(error.status_code), message))
    return JSONResponse(body, error.status_code, error.headers)


@functools.cache
def _openapi() -> bytes:
    references, definitions = models_json_schema(
        [(kind.schema, "validation") for kind in _POSTS.values()], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {}
    for path, kind in _POSTS.items():
        content = {"application/json": {"schema": references[kind.schema, "validation"]}}
        paths[path] = _operation("post", kind.__doc__, requestBody={"required": True, "content": content})
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    paths |= {
        "/v1/models": _operation("get", "Lists the models and their adapters."),
        "/v1/models/{model}": _operation("get", "Describes a model or an adapter.", parameters=[name]),
        "/health": _operation("get", "200 while a model is served, else 503.", security=[]),
        "/metrics": _operation("get", "The gauges that an inference gateway routes by.", security=[]),
    }
    schemes = {"token": {"type": "http", "scheme": "bearer"}}
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Tokenloom", "version": tokenloom.__version__},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": schemes},
        "security": [{"token": []}, {}],
    }
    return json.dumps(document).encode()


def _operation(method: str, summary: str | None, **more: object) -> Json:
    return {method: {"summary": summary, "responses": _OUTCOMES, **more}}
