"""The steps that a request goes through: the key, the upload, the queue, tokenising, and the model's passes."""

import asyncio
import hmac
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as Http

from zoo.inference.decider import Decider, Prepared
from zoo.serving.batching import Batcher
from zoo.serving.exchanges import BRIEF_BYTES, Exchange, Item
from zoo.serving.following import Follower
from zoo.serving.metrics import Metrics
from zoo.serving.pool import ModelPool
from zoo.serving.settings import Limits, Refusal
from zoo.serving.uploads import Uploads, discard

HEALTH_SECONDS = 60
UNWATCHED_SECONDS = 0.05
"""How long a request is in before its connection is watched. Most are answered sooner, and are spared a task."""
Result = TypeVar("Result")


class Service:
    """What the routes call: it answers requests and health checks with a pool of models."""

    def __init__(self, pool: ModelPool, limits: Limits, key: str | None) -> None:
        self.pool, self.limits, self._key = pool, limits, key
        self.has_key, self.queued = bool(key), 0
        self.metrics = Metrics(pool)
        self.metrics.queued.set_function(lambda: self.queued)
        self.uploads, self.batcher = Uploads(limits), Batcher(self.metrics.count_batch)
        self.follower = Follower(pool)
        self._light, self._heavy = ThreadPoolExecutor(4, "zoo-light"), ThreadPoolExecutor(1, "zoo-heavy")
        self._probing: asyncio.Future[dict[str, str]] | None = None
        self._stop_time: float | None = None
        self._deadlines: set[asyncio.Timeout] = set()

    def stop_in(self, seconds: float) -> None:
        """Give each request that is in, or still arriving, that long. It gets 503 if it is not answered by then."""
        self._stop_time = asyncio.get_running_loop().time() + seconds
        for deadline in self._deadlines:
            deadline.reschedule(self._stop_time)

    def close(self, seconds: float) -> bool:
        """End the threads. Returns False if one is still at work after `seconds`: a pass cannot be interrupted."""

        def join() -> None:
            self._light.shutdown(cancel_futures=True)
            self._heavy.shutdown(cancel_futures=True)
            self.batcher.thread.join()
            self.follower.join()

        self.follower.stop()
        self.batcher.close()
        joining = threading.Thread(target=join, daemon=True)
        joining.start()
        joining.join(seconds)
        return not joining.is_alive()

    @asynccontextmanager
    async def _until_stopped(self) -> AsyncIterator[None]:
        deadline = asyncio.timeout_at(self._stop_time)
        self._deadlines.add(deadline)
        try:
            async with deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise Refusal(
                503, "the server is stopping", {"Retry-After": "1", "Connection": "close"}
            ) from None
        finally:
            self._deadlines.remove(deadline)

    def check_key(self, http: Http) -> None:
        if not self._key:
            return
        scheme, _, token = http.headers.get("authorization", "").partition(" ")
        if not (
            scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), self._key.encode())
        ):
            message = "send the server's key as `Authorization: Bearer KEY`"
            raise Refusal(401, message, {"WWW-Authenticate": "Bearer"})

    async def answer(self, http: Http, exchange: Exchange) -> None:
        """Read the exchange's requests from the body, and give each its reply or its error."""
        async with self._until_stopped():
            try:
                self.check_key(http)
            except Refusal:
                await discard(http)
                raise
            body = await self.uploads.receive(http)
            if self.queued >= self.limits.queue:
                raise Refusal(429, f"the queue of {self.limits.queue} is full", {"Retry-After": "1"})
            self.queued += 1
            try:
                await self._while_connected(http, self._answer(exchange, body, http.headers))
            finally:
                self.queued -= 1

    async def _while_connected(self, http: Http, work: Coroutine[None, None, None]) -> None:
        """A client that timed out will ask again: answering it twice would deepen the overload."""
        loop, connected, watchers = asyncio.get_running_loop(), asyncio.timeout(None), []

        async def watch() -> None:
            await http.receive()
            connected.reschedule(0)

        timer = loop.call_later(UNWATCHED_SECONDS, lambda: watchers.append(loop.create_task(watch())))
        try:
            async with connected:
                await work
        except TimeoutError:
            if not connected.expired():
                raise
            raise ClientDisconnect from None
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()

    async def _answer(self, exchange: Exchange, body: bytes, headers: Mapping[str, str]) -> None:
        """A batch is tokenised and queued one pass at a time, so it takes the memory and turns of one request."""
        is_brief = len(body) <= BRIEF_BYTES and "content-encoding" not in headers
        await _call(None if is_brief else self._light, exchange.read, body, headers, self.pool, self.limits)
        for decider, pending in exchange.by_model().items():
            preparer: Executor | None = self._heavy if any(item.is_heavy for item in pending) else self._light
            if len(pending) == 1 and pending[0].is_brief:
                preparer = None
            while pending:
                if group := await _call(preparer, _next_group, decider, pending):
                    await self._run(decider, group)

    async def _run(self, decider: Decider, group: Sequence[tuple[Item, Prepared]]) -> None:
        """Answer requests together. If that fails they run singly, so that only the one at fault fails."""
        try:
            replies = await asyncio.wrap_future(self.batcher.submit(decider, *(pair[1] for pair in group)))
        except Exception as error:
            if len(group) == 1:
                group[0][0].outcome = error
                return
        else:
            for (item, (request, _)), reply in zip(group, replies, strict=True):
                item.outcome = reply
                self.metrics.count_answers(decider, request, reply)
            return
        for pair in group:
            await self._run(decider, [pair])

    async def faults(self) -> dict[str, str]:
        """The cause for each model that cannot answer a question through the queue. Overlapping checks share one."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
        async with self._until_stopped():
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.shield(self._probing), HEALTH_SECONDS)
        return dict.fromkeys(self.pool.served, f"no answer in {HEALTH_SECONDS} s")

    async def _probe(self) -> dict[str, str]:
        served = self.pool.served
        asked = (self.batcher.submit(model.decider, model.probe) for model in served.values())
        outcomes = await asyncio.gather(*map(asyncio.wrap_future, asked), return_exceptions=True)
        pairs = zip(served, outcomes, strict=True)
        return {name: repr(outcome) for name, outcome in pairs if isinstance(outcome, BaseException)}


async def _call(threads: Executor | None, work: Callable[..., Result], *arguments: Any) -> Result:
    """Do work in one of these threads or, if it would take less time than the way there, at once."""
    if threads is None:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


def _next_group(decider: Decider, pending: deque[Item]) -> list[tuple[Item, Prepared]]:
    """Take the next requests that fit in one pass, or a single larger one. A bad one gets its error instead."""
    group: list[tuple[Item, Prepared]] = []
    tokens = 0
    while pending:
        item = pending.popleft()
        try:
            prepared = item.prepared or decider.prepare(item.request)
        except Exception as error:
            item.outcome = error
            continue
        tokens += sum(map(len, prepared[1]))
        if group and tokens > decider.runtime.pass_tokens:
            item.prepared = prepared
            pending.appendleft(item)
            break
        item.prepared = None
        group.append((item, prepared))
    return group
