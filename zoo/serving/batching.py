"""The thread that runs the models, and the order in which requests get their forward passes."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import islice

from zoo.inference.decider import Decider, Prepared
from zoo.model.answers import Reply
from zoo.plugins.layout import batches
from zoo.plugins.questions import Floats

PAUSE_SECONDS = 0.003
"""Once no request has come for this long, a round waits for no more."""


class QueuedRequest:
    """A prepared request, or several that go as one, with the passes still needed and the logits so far."""

    def __init__(self, decider: Decider, prepared: Sequence[Prepared]) -> None:
        self.decider, self.prepared = decider, prepared
        self.prompts = [prompt for _, prompts in prepared for prompt in prompts]
        self.tokens = sum(map(len, self.prompts))
        self.passes = deque(batches(self.prompts, decider.runtime.pass_tokens))
        """For each pass, the indices of its prompts."""
        self.logits: dict[int, list[Floats]] = {}
        """For the index of each prompt that has run, one array for each of its reads."""
        self.future: Future[list[Reply]] = Future()
        """It stays pending until the last pass is over, so that it can be cancelled between passes."""

    def replies(self) -> list[Reply]:
        logits = (values for index in sorted(self.logits) for values in self.logits[index])
        return self.decider.answer_each(self.prepared, logits)


class Batcher:
    """A queue of requests, which one thread works off in rounds.

    In a round, each model first answers as many whole requests as fit in one pass, the shortest first.
    Then, of the other requests, the one that has waited longest gets one pass. So a small request waits
    for at most one pass of the large ones, and no stream of small ones can starve a large one.

    Clients that were just answered often ask again at once. A round waits for them while they keep coming, since
    a pass of short texts costs mostly the reading of the weights, however many share it.
    """

    def __init__(self, on_batch: Callable[[Decider, int], None]) -> None:
        self._on_batch = on_batch
        self.waiting: list[QueuedRequest] = []
        """The unfinished requests, in the order in which they arrived or last had a pass."""
        self._changed = threading.Condition()
        self._is_closed = False
        self._expected, self._expected_until = 0, 0.0
        """How many requests were in when the last pass ended, and when to stop waiting for as many: one pass later."""
        self.thread = threading.Thread(target=self._work, name="zoo-models", daemon=True)
        self.thread.start()

    def submit(self, decider: Decider, *prepared: Prepared) -> Future[list[Reply]]:
        """The future replies to requests that wait, and fail, as one. Cancelling spares the passes not yet begun."""
        request = QueuedRequest(decider, prepared)
        with self._changed:
            self.waiting.append(request)
            if len(self.waiting) == 1 or not self._is_short():
                self._changed.notify()
        return request.future

    def close(self) -> None:
        """Cancel every request, and have the thread end after the pass that it is in."""
        with self._changed:
            self._is_closed = True
            for request in self.waiting:
                request.future.cancel()
            self._changed.notify()

    def _work(self) -> None:
        while self._round():
            pass

    def _round(self) -> bool:
        """Wait for requests, and run one round. Returns False once the queue is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self.waiting or self._is_closed)
            seen = 0
            while len(self.waiting) > seen and self._is_short():
                seen = len(self.waiting)
                self._changed.wait(PAUSE_SECONDS)
            if self._is_closed:
                return False
            present = [request for request in self.waiting if not request.future.done()]
        groups = _shortest_that_fit(present)
        chosen = {request for group in groups for request in group}
        turn = [request for request in present if request not in chosen][:1]
        for group in (*groups, turn):
            self._run_pass(group)
        with self._changed:
            reordered = sorted(self.waiting, key=turn.__contains__)
            self.waiting = [request for request in reordered if not request.future.done()]
        return True

    def _is_short(self) -> bool:
        """Whether fewer requests wait than are expected, and would leave half a pass empty."""
        if len(self.waiting) >= self._expected or time.monotonic() > self._expected_until:
            return False
        return sum(request.tokens / request.decider.runtime.pass_tokens for request in self.waiting) < 0.5

    def _run_pass(self, requests: list[QueuedRequest]) -> None:
        """Run the next pass of these requests as one, and answer those that it completes."""
        if not (requests := [request for request in requests if not request.future.done()]):
            return
        decider, started = requests[0].decider, time.monotonic()
        due = [(request, index) for request in requests for index in request.passes[0]]
        try:
            if not any(request.logits for request in self.waiting):  # no request is split between runtimes
                decider.begin_job()
            logits = iter(decider.logits([request.prompts[index] for request, index in due]))
        except Exception as error:
            if len(requests) == 1:
                return _settle(requests[0].future, error)
        else:
            now = time.monotonic()
            self._expected, self._expected_until = len(self.waiting), now + (now - started)
            self._on_batch(decider, sum(len(request.prepared) for request in requests))
            for request, index in due:
                request.logits[index] = list(islice(logits, len(request.prompts[index].reads)))
            for request in requests:
                _end_pass(request)
            return
        # Only the request at fault may fail. Outside the `except`, the failed pass's memory has been freed.
        for request in requests:
            self._run_pass([request])


def _shortest_that_fit(requests: list[QueuedRequest]) -> list[list[QueuedRequest]]:
    """For each model, its shortest requests, as many as fit whole in one pass."""
    groups: dict[Decider, list[QueuedRequest]] = defaultdict(list)
    tokens: dict[Decider, int] = defaultdict(int)
    for request in sorted(requests, key=lambda request: request.tokens):
        tokens[request.decider] += request.tokens
        if tokens[request.decider] <= request.decider.runtime.pass_tokens:
            groups[request.decider].append(request)
    return list(groups.values())


def _end_pass(request: QueuedRequest) -> None:
    request.passes.popleft()
    if not request.passes:
        try:
            outcome: list[Reply] | Exception = request.replies()
        except Exception as error:
            outcome = error
        _settle(request.future, outcome)


def _settle(future: Future[list[Reply]], outcome: list[Reply] | Exception) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
