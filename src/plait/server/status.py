"""/health and /metrics."""

from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from plait.engine.engine import Engine
from plait.memory.experts import ExpertCache
from plait.server.service import Served, Service
from plait.server.wire import json_response

METRICS_TYPE = "text/plain; version=0.0.4"

health_router = APIRouter()
metrics_router = APIRouter()


@health_router.api_route("/health", methods=["GET", "HEAD"])
@health_router.api_route("/v1/health", methods=["GET", "HEAD"])
async def health() -> Response:
    return json_response({"status": "ok"})


@metrics_router.get("/metrics")
async def metrics(service: Served) -> Response:
    return Response(metrics_text(service), media_type=METRICS_TYPE)


def metrics_text(service: Service) -> bytes:
    registry = CollectorRegistry()
    registry.register(_EngineCollector(service.model.engine))
    registry.register(_ExpertCollector(service.model.backend.expert_caches))
    return generate_latest(registry)


class _ExpertCollector(Collector):
    def __init__(self, caches: Sequence[ExpertCache]) -> None:
        self._caches = caches

    def collect(self) -> Iterator[Metric]:
        for kind, name, field, meaning in (
            (CounterMetricFamily, "hits", "hits", "Experts' matrices found in the cache."),
            (CounterMetricFamily, "misses", "misses", "Experts' matrices that had to be fetched."),
            (GaugeMetricFamily, "bytes", "budget", "The size of the expert cache."),
        ):
            metric = kind(f"plait:expert_cache_{name}", meaning, labels=["device"])
            for cache in self._caches:
                metric.add_metric([cache.tier], getattr(cache, field))
            if self._caches:
                yield metric


class _EngineCollector(Collector):
    """What llama-server also reports keeps its name there, so that dashboards carry over."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        now = self._engine.counters
        computed = now.prompt_tokens - now.cached_tokens
        yield CounterMetricFamily("llamacpp:prompt_tokens", "Prompt tokens that were not cached.", computed)
        yield CounterMetricFamily("llamacpp:tokens_predicted", "Tokens generated.", now.output_tokens)
        yield CounterMetricFamily("llamacpp:n_decode", "Steps run.", now.steps)
        for name, meaning, count in (
            ("drafts", "Runs of guesses that were checked.", now.drafts),
            ("draft_tokens", "Guesses that were checked.", now.drafted_tokens),
            ("accepted_tokens", "Guesses that were right.", now.accepted_tokens),
        ):
            yield CounterMetricFamily(f"llamacpp:spec_decode_num_{name}", meaning, count)
        yield GaugeMetricFamily("llamacpp:requests_processing", "Answers being generated.", now.running)
        yield GaugeMetricFamily("llamacpp:requests_deferred", "Answers waiting for their turn.", now.waiting)
        yield GaugeMetricFamily("plait:pages", "Pages of memory held by answers and the prefix cache.", now.pages)
        yield CounterMetricFamily("plait:requests", "Prompts handed to the engine.", now.requests)
        yield CounterMetricFamily("plait:rows", "Rows computed, of prompts and answers.", now.rows)
        yield CounterMetricFamily("plait:cached_tokens", "Prompt tokens found in the cache.", now.cached_tokens)
        yield CounterMetricFamily("plait:images", "Pictures encoded, and not found in a cache.", now.images)
        yield CounterMetricFamily("plait:pauses", "Answers paused because memory was full.", now.pauses)
