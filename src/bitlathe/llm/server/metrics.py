"""The server's figures, for Prometheus."""

from collections.abc import Callable, Iterator, Mapping
from typing import Final

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bitlathe.llm.server.jobs import Usage

_SECONDS: Final = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_GAUGES: Final = {
    "running": "Sequences that are being generated.",
    "waiting": "Sequences in the queue.",
    "blocks": "Blocks of the KV cache.",
    "free_blocks": "Blocks of the KV cache that no sequence holds.",
}
_COUNTERS: Final = {
    "preemptions": "Times that a sequence gave up its blocks.",
    "drafted_tokens": "Tokens that were guessed or forced ahead.",
    "accepted_tokens": "Drafted tokens that were kept.",
}


class Metrics(Collector):
    def __init__(self, state: Callable[[], Mapping[str, int]]) -> None:
        """`state` gives the engine's own counts when they are asked for."""
        self.registry, self._state = CollectorRegistry(), state
        self.registry.register(self)
        self.requests = Counter("bitlathe_requests", "Requests to generate.", ["status"], registry=self.registry)
        self._tokens = Counter("bitlathe_tokens", "Tokens of requests to generate.", ["kind"], registry=self.registry)
        self.first_token, self.duration = (
            Histogram(f"bitlathe_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)
            for name, text in {
                "first_token": "Until a request's first token.",
                "request": "Until a request's last token.",
            }.items()
        )

    def count(self, usage: Usage) -> None:
        for kind, tokens in usage._asdict().items():
            self._tokens.labels(kind).inc(tokens)

    def collect(self) -> Iterator[Metric]:
        state = self._state()
        yield from (GaugeMetricFamily(f"bitlathe_{name}", text, state[name]) for name, text in _GAUGES.items())
        yield from (CounterMetricFamily(f"bitlathe_{name}", text, state[name]) for name, text in _COUNTERS.items())
