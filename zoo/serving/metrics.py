"""The server's Prometheus metrics."""

from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from zoo.data.requests import Request
from zoo.inference.decider import Decider
from zoo.model.answers import Reply
from zoo.plugins.questions import as_text
from zoo.serving.pool import ModelPool

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
MODEL = ("model", "digest")


class Metrics:
    """The counters of one server. Their labels hold only what its models hold, never what a client sent."""

    def __init__(self, pool: ModelPool) -> None:
        self.registry = registry = CollectorRegistry()
        self._series = cache(lambda metric, *labels: metric.labels(*labels))
        ProcessCollector(registry=registry)
        registry.register(_PoolCollector(pool))
        self.queued = Gauge(
            "zoo_queued_requests", "Requests admitted and not yet answered.", registry=registry
        )
        self._requests = Counter("zoo_requests", "Decision requests.", [*MODEL, "status"], registry=registry)
        self._questions = Counter("zoo_questions", "Questions answered.", MODEL, registry=registry)
        self._answers = Counter(
            "zoo_answers",
            "Answers. `question` and `class` are empty unless the question is one of the model's own.",
            [*MODEL, "type", "question", "class", "needs_review"],
            registry=registry,
        )
        self._tokens = Counter("zoo_input_tokens", "Tokens of answered requests.", MODEL, registry=registry)
        self._seconds = Histogram(
            "zoo_request_seconds", "Time to an answer.", MODEL, buckets=SECONDS, registry=registry
        )
        self._batches = Histogram(
            "zoo_batch_requests", "Requests run together.", MODEL, buckets=BATCH_SIZES, registry=registry
        )

    def count_request(self, decider: Decider | None, status: int, seconds: float) -> None:
        self._series(self._requests, *_labels(decider), status).inc()
        if status == 200:
            self._series(self._seconds, *_labels(decider)).observe(seconds)

    def count_batch(self, decider: Decider, size: int) -> None:
        self._series(self._batches, *_labels(decider)).observe(size)

    def count_answers(self, decider: Decider, request: Request, reply: Reply) -> None:
        model, stored = _labels(decider), decider.questions
        self._series(self._questions, *model).inc(len(reply.answers))
        self._series(self._tokens, *model).inc(reply.usage.input_tokens)
        for name, answer in reply.answers.items():
            key = request.questions[name].key
            question = next(
                (own for own in (name, *stored) if own in stored and stored[own].key == key), None
            )
            named = ("", "") if question is None else (question, as_text(answer.value))
            self._series(self._answers, *model, answer.type, *named, str(answer.needs_review).lower()).inc()


class _PoolCollector(Collector):
    """The gauges that tell which models are served now."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[GaugeMetricFamily]:
        info = GaugeMetricFamily("zoo_model_info", "1 for each model that is served.", labels=MODEL)
        stale = GaugeMetricFamily(
            "zoo_model_stale", "1 while the model that a name now stands for cannot be loaded.", labels=MODEL
        )
        failed = [self._pool.find(name) for name in self._pool.stale]
        for model in self._pool.served.values():
            info.add_metric(_labels(model.decider), 1)
            stale.add_metric(_labels(model.decider), model.decider in failed)
        yield from (info, stale)


def _labels(decider: Decider | None) -> tuple[str, str]:
    return (decider.name, decider.digest or "") if decider else ("", "")
