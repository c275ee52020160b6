"""The HTTP routes."""

import json
import random
import time
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from zoo.model.answers import Reply
from zoo.progress import logger
from zoo.serving.exchanges import Batch, Exchange, OpenAI, Single
from zoo.serving.openapi import description
from zoo.serving.service import Service
from zoo.serving.settings import Refusal

_ids = random.Random()
"""Of requests. They are no secret, and `uuid` would ask the system for each."""


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    request_id = f"{_ids.getrandbits(128):032x}"
    headers = {"x-typesafe-request-id": request_id, "x-request-id": request_id, **(headers or {})}
    text = (
        content.model_dump_json()
        if isinstance(content, Reply)
        else json.dumps(content, separators=(",", ":"))
    )
    return Response(text, status, headers, "application/json")


def create_app(service: Service) -> Starlette:
    metrics = service.metrics
    described = description(service.limits, service.has_key)

    async def respond(http: Request, exchange: Exchange) -> Response:
        started = time.perf_counter()
        try:
            await service.answer(http, exchange)
            content, statuses = exchange.success()
            response = _json(content)
        except Exception as error:
            response = _json(*exchange.refusal(error), error.headers if isinstance(error, Refusal) else None)
            statuses = [response.status_code] * len(exchange.items)
        for item, status in zip(exchange.items, statuses, strict=True):
            metrics.count_request(item.decider, status, time.perf_counter() - started)
        return response

    async def system_one(http: Request) -> Response:
        return await respond(http, Single())

    async def batch(http: Request) -> Response:
        return await respond(http, Batch())

    async def decisions(http: Request) -> Response:
        return await respond(http, OpenAI())

    async def models(http: Request) -> Response:
        service.check_key(http)
        return _json(
            {"models": [{"name": name, **model.listing} for name, model in service.pool.served.items()]}
        )

    async def health(_: Request) -> Response:
        """Whether every model answers. This route needs no key, so the causes go only to the log."""
        faults = await service.faults()
        for name, cause in faults.items():
            logger.error(f"{name} failed its health check: {cause}")
        return _json({"status": "failing"}, 503) if faults else _json({"status": "ok"})

    async def exposition(http: Request) -> Response:
        service.check_key(http)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def openapi(_: Request) -> Response:
        return _json(described)

    posts = {"/v1/systemone": system_one, "/v1/systemone/batch": batch, "/v1/decisions": decisions}
    gets = {"/v1/models": models, "/health": health, "/metrics": exposition, "/openapi.json": openapi}
    routes = [Route(path, handle, methods=["POST"]) for path, handle in posts.items()]
    routes += [Route(path, handle) for path, handle in gets.items()]
    handlers: dict[Any, Any] = {
        Refusal: lambda _, error: _json(*Exchange.refusal(error), error.headers),
        HTTPException: lambda _, error: _json({"detail": error.detail}, error.status_code, error.headers),
    }
    return Starlette(routes=routes, exception_handlers=handlers)
