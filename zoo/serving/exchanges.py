"""The three forms in which decisions are asked for over HTTP: one request, a batch, and OpenAI's."""

import traceback
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import ClientDisconnect

from zoo.inference.decider import Decider, Prepared
from zoo.model.answers import Reply
from zoo.plugins.errors import InputError, WindowError, ZooError
from zoo.progress import logger
from zoo.serving import decisions
from zoo.serving.bodies import checked_request, json_size, read_body, read_request
from zoo.serving.pool import ModelPool
from zoo.serving.settings import MAX_BATCH, Limits, Refusal

LONGEST_MESSAGE = 2000
BRIEF_BYTES = 2000
"""A request that is no longer is read and tokenised on the event loop, in under a millisecond."""
LIGHT_BYTES = 32 << 10
"""Longer texts, and images, are prepared one at a time, apart from the other requests."""


@dataclass
class Item:
    """One request on its way through the server."""

    request: dict[str, Any] = field(default_factory=dict)
    size: int = 0
    """In bytes, without its images."""
    decider: Decider | None = None
    """The model that answers it, even if its name moves to another meanwhile."""
    prepared: Prepared | None = None
    """Kept only while it waits, tokenised, for the next pass of its batch."""
    outcome: Reply | Exception | None = None

    @property
    def is_heavy(self) -> bool:
        return self.size > LIGHT_BYTES or bool(self.request["images"] or self.request["assets"])

    @property
    def is_brief(self) -> bool:
        """The model's own questions count too, if they are those that it will be asked."""
        own = self.decider.questions if self.decider and self.request.get("questions") is None else {}
        size = self.size + sum(question.characters for question in own.values())
        return size <= BRIEF_BYTES and not self.is_heavy

    def reply(self) -> Reply:
        """Its reply. Its error, if it has one, is raised."""
        if isinstance(self.outcome, Exception):
            raise self.outcome
        assert self.outcome
        return self.outcome


def failure(error: Exception) -> tuple[int, str]:
    """The status and the message for an error. One that is not the client's goes to the log."""
    message = str(error)[:LONGEST_MESSAGE]
    if isinstance(error, Refusal):
        return error.status, message
    if isinstance(error, InputError):
        return 422, message
    if isinstance(error, ClientDisconnect):
        return 499, "the client has left"
    logger.error("".join(traceback.format_exception(error)))
    return 500, message if isinstance(error, ZooError) else "failed; see the server's log"


class Exchange(ABC):
    """One HTTP request for decisions, and its response."""

    def __init__(self) -> None:
        self.items = [Item()]

    @abstractmethod
    def read(self, body: bytes, headers: Mapping[str, str], pool: ModelPool, limits: Limits) -> None:
        """Fill `items` from the body."""

    @abstractmethod
    def success(self) -> tuple[Any, list[int]]:
        """The response's body once every item has an outcome, and each item's status."""

    @staticmethod
    def refusal(error: Exception) -> tuple[Any, int]:
        """The response's body and status when the exchange fails as a whole."""
        status, message = failure(error)
        return {"detail": message}, status

    def by_model(self) -> dict[Decider, deque[Item]]:
        """The items that are to be answered."""
        groups: dict[Decider, deque[Item]] = defaultdict(deque)
        for item in self.items:
            if item.decider:
                groups[item.decider].append(item)
        return groups


class Single(Exchange):
    """`POST /v1/systemone`."""

    def read(self, body: bytes, headers: Mapping[str, str], pool: ModelPool, limits: Limits) -> None:
        request, size = read_request(body, headers, limits)
        self.items = [Item(request, size, pool.find(request.get("model")))]

    def success(self) -> tuple[Any, list[int]]:
        return self.items[0].reply(), [200]


class Batch(Exchange):
    """`POST /v1/systemone/batch`. Each request is held to the limits, and fails, as it would alone."""

    def read(self, body: bytes, headers: Mapping[str, str], pool: ModelPool, limits: Limits) -> None:
        raw, _, parts = read_body(body, headers, limits)
        requests = raw.get("requests") if isinstance(raw, dict) else None
        if not isinstance(requests, list) or not 1 <= len(requests) <= MAX_BATCH:
            raise InputError(f"a batch must be an object whose `requests` is a list of 1 to {MAX_BATCH}")
        if others := raw.keys() - {"requests", "model"}:
            raise InputError(
                f"a batch holds only `requests` and `model`; put {min(others)!r:.80} in each request"
            )
        default, items = pool.find(raw.get("model")), []
        for entry in requests:
            try:
                request, size = checked_request(entry, json_size(entry), parts, limits)
                name = request.get("model")
                items.append(Item(request, size, default if name is None else pool.find(name)))
            except (InputError, Refusal) as error:
                items.append(Item(outcome=error))
        self.items = items

    def success(self) -> tuple[Any, list[int]]:
        replies: list[dict[str, Any]] = []
        for item in self.items:
            if isinstance(item.outcome, Exception):
                status, message = failure(item.outcome)
                replies.append({"error": message, "status": status})
            else:
                replies.append(item.reply().model_dump())
        return {"replies": replies}, [reply.get("status", 200) for reply in replies]


class OpenAI(Exchange):
    """`POST /v1/decisions`."""

    def read(self, body: bytes, headers: Mapping[str, str], pool: ModelPool, limits: Limits) -> None:
        raw, size, _ = read_body(body, headers, limits)
        self._asked = decisions.parse(raw)
        decider = pool.find(self._asked.model)
        request = self._asked.as_system_one(decider.questions)
        self.items = [Item(*checked_request(request, size, {}, limits), decider)]

    def success(self) -> tuple[Any, list[int]]:
        return self._asked.decision(self.items[0].reply()).model_dump(), [200]

    @staticmethod
    def refusal(error: Exception) -> tuple[Any, int]:
        """That API answers an invalid request with 400."""
        status, message = failure(error)
        codes = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
        cause = decisions.Cause(
            message=message,
            type="server_error" if status >= 500 else "invalid_request_error",
            code="context_length_exceeded" if isinstance(error, WindowError) else codes.get(status),
        )
        return decisions.DecisionError(error=cause).model_dump(), 400 if status == 422 else status
