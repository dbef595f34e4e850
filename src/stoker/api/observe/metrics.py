"""Prometheus metrics under vLLM's names, and the periodic log line."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from stoker.api.observe.buckets import buckets
from stoker.api.observe.speculation import DraftMetrics
from stoker.contract.messages import FinishReason, Report
from stoker.engine.engine import Engine, Observer
from stoker.engine.request_state import RequestState

HIT_RATE_REQUESTS = 1000  # the log line's hit rate covers this many recent requests


class _CacheConfig(Collector):
    """The cache's settings as labels. They are read at each scrape, since replicas come and go."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        labels = {
            "engine": "0",
            "block_size": str(engine.settings.page_tokens),
            # As in vLLM, this is the sum over the replicas.
            "num_gpu_blocks": str(sum(replica.num_pages for replica in engine.replicas)),
            "cache_dtype": engine.capacity.cache_dtype,
            "enable_prefix_caching": str(engine.settings.enable_prefix_caching),
        }
        family = Metric("vllm:cache_config_info", "The cache's settings.", "gauge")
        family.add_sample(family.name, labels, 1)
        yield family


class _Untyped(Collector):
    """A histogram's usual series, declared without a type.

    Prometheus keeps names that end in `_total` for counters, but dashboards ask for vLLM's name.
    """

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram

    def collect(self) -> Iterator[Metric]:
        (family,) = self._histogram.collect()
        for name, samples in itertools.groupby(family.samples, lambda sample: sample.name):
            series = Metric(name, family.documentation, "untyped")
            series.samples = list(samples)
            yield series


class Metrics(Observer):
    def __init__(self, engine: Engine, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._engine = engine
        self._labels = {"model_name": model_name, "engine": "0"}
        self._recent: deque[tuple[int, int]] = deque(maxlen=HIT_RATE_REQUESTS)  # hits, queries
        self._lengths: dict[int, list[int]] = {}  # of ended choices, until their prompt's last ends
        self._start_period()
        self._was_busy = False

        for name, about, read in (
            ("num_requests_running", "Requests in the batch.", self._running),
            ("num_requests_waiting", "Requests waiting to run.", self._waiting),
            ("kv_cache_usage_perc", "Share of pages in use, to 1.", self._cache_usage),
            ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", self._cache_usage),
        ):
            self._metric(Gauge, name, about).set_function(read)
        self.registry.register(_CacheConfig(engine))
        self._own_metric(
            Gauge, "start_time_seconds", "When this server became ready, in Unix time."
        ).set_to_current_time()
        self._own_metric(
            Gauge, "replicas_serving", "Replicas that are not loading or restarting."
        ).set_function(self._replicas_serving)

        self._counts = {
            name: self._metric(Counter, name, about)
            for name, about in {
                "prompt_tokens": "Prompt tokens, cached ones included.",
                "prompt_tokens_cached": "Prompt tokens that came from the prefix cache.",
                "generation_tokens": "Tokens generated.",
                "prefix_cache_queries": "Tokens looked up in the prefix cache.",
                "prefix_cache_hits": "Tokens found in the prefix cache.",
                "num_preemptions": "Requests set aside to free pages.",
            }.items()
        }
        labels = [*self._labels, "finished_reason"]
        ended = Counter("vllm:request_success", "Requests ended.", labels, registry=self.registry)
        self._ended = {
            reason: ended.labels(**self._labels, finished_reason=reason)
            for reason in (*get_args(FinishReason), "repetition")
        }
        context = engine.capacity.max_model_len
        self._histograms = {
            name: self._metric(Histogram, name, about, buckets=buckets(name, context))
            for name, about in {
                "time_to_first_token_seconds": "From arrival to the first token.",
                "inter_token_latency_seconds": "From one token to the next.",
                "request_time_per_output_token_seconds": "A request's mean time between tokens.",
                "e2e_request_latency_seconds": "From arrival to the end.",
                "request_queue_time_seconds": "From arrival to the first step.",
                "request_prefill_time_seconds": "From the first step to the first token.",
                "request_decode_time_seconds": "From the first token to the last.",
                "request_inference_time_seconds": "From the first step to the last token.",
                "request_prompt_tokens": "Prompt tokens per request.",
                "request_generation_tokens": "Generated tokens per request.",
                "request_max_num_generation_tokens": "Tokens in a request's longest choice.",
                "request_params_n": "The n parameter.",
                "request_params_max_tokens": "The max_tokens parameter.",
            }.items()
        }
        steps = Histogram(
            "vllm:iteration_tokens_total",
            "Tokens per step.",
            self._labels,
            registry=None,
            buckets=buckets("iteration_tokens_total", context),
        )
        self._histograms["iteration_tokens_total"] = steps.labels(**self._labels)
        self.registry.register(_Untyped(steps))
        speculation = engine.settings.speculation
        self.drafts = speculation and DraftMetrics(self.registry, self._labels, speculation)
        self._restarts = self._own_metric(
            Counter, "worker_restarts", "Times that workers were replaced after a crash or a hang."
        )
        self._http_requests = Counter(
            "http_requests",
            "HTTP requests.",
            ["handler", "method", "status"],
            registry=self.registry,
        )
        self._http_seconds = Histogram(
            "http_request_duration_seconds",
            "Time to the end of an HTTP reply.",
            ["handler", "method"],
            buckets=buckets("http_request_duration_seconds", context),
            registry=self.registry,
        )

    def stepped(self, report: Report) -> None:
        self._preemptions += report.preemptions
        self._counts["num_preemptions"].inc(report.preemptions)
        if self.drafts:
            self.drafts.stepped(report)
        if report.tokens:
            self._observe(iteration_tokens_total=report.tokens)

    def started(self, choice: RequestState) -> None:
        tokens, cached = len(choice.prompt.tokens), choice.cached_tokens
        self._prompt_tokens += tokens - cached
        self._counts["prompt_tokens"].inc(tokens)
        self._counts["prompt_tokens_cached"].inc(cached)
        if self._engine.settings.enable_prefix_caching:
            self._recent.append((cached, tokens))
            self._counts["prefix_cache_queries"].inc(tokens)
            self._counts["prefix_cache_hits"].inc(cached)

    def gained(self, choice: RequestState, tokens: int, now: float) -> None:
        self._generated_tokens += tokens
        self._counts["generation_tokens"].inc(tokens)
        if choice.last_token_at is None:
            self._observe(time_to_first_token_seconds=now - choice.arrived_at)
        else:
            self._observe(inter_token_latency_seconds=now - choice.last_token_at)

    def finished(self, choice: RequestState) -> None:
        now, made = time.monotonic(), len(choice.tokens)
        started = choice.started_at or now
        first, last = choice.first_token_at or now, choice.last_token_at or now
        self._ended[choice.finish_reason].inc()
        self._observe(
            e2e_request_latency_seconds=now - choice.arrived_at,
            request_queue_time_seconds=started - choice.arrived_at,
            request_prefill_time_seconds=first - started,
            request_decode_time_seconds=last - first,
            request_inference_time_seconds=last - started,
            request_prompt_tokens=len(choice.prompt.tokens),
            request_generation_tokens=made,
            request_params_max_tokens=choice.prompt.params.max_tokens or 0,
        )
        if made > 1:
            self._observe(request_time_per_output_token_seconds=(last - first) / (made - 1))
        # A prompt's choices share its `Prompt`, which therefore outlives this entry.
        key, n = id(choice.prompt), choice.prompt.params.n
        self._lengths.setdefault(key, []).append(made)
        if len(self._lengths[key]) == n:
            longest = max(self._lengths.pop(key))
            self._observe(request_params_n=n, request_max_num_generation_tokens=longest)

    def restarted(self) -> None:
        self._restarts.inc()

    def served(self, handler: str, method: str, status: int, seconds: float) -> None:
        self._http_requests.labels(handler, method, f"{status // 100}xx").inc()
        self._http_seconds.labels(handler, method).observe(seconds)

    def log_line(self) -> str | None:
        """The period since the last call, unless both it and the one before were idle."""
        seconds = time.monotonic() - self._period_start
        hits, queries = map(sum, zip((0, 0), *self._recent, strict=True))
        line = (
            f"Engine 000: Avg prompt throughput: {self._prompt_tokens / seconds:.1f} tokens/s, "
            f"Avg generation throughput: {self._generated_tokens / seconds:.1f} tokens/s, "
            f"Running: {self._running()} reqs, Waiting: {self._waiting()} reqs, "
            + (f"Preemptions: {self._preemptions}, " if self._preemptions else "")
            + f"GPU KV cache usage: {100 * self._cache_usage():.1f}%, "
            f"Prefix cache hit rate: {100 * hits / max(1, queries):.1f}%"
        )
        busy = bool(self._prompt_tokens or self._generated_tokens or self._engine.live)
        shown, self._was_busy = busy or self._was_busy, busy
        self._start_period()
        return line if shown else None

    def _start_period(self) -> None:
        self._period_start = time.monotonic()
        self._prompt_tokens = self._generated_tokens = self._preemptions = 0

    def _running(self) -> int:
        return sum(replica.stats.running for replica in self._engine.replicas)

    def _waiting(self) -> int:
        return max(0, len(self._engine.live) - self._running())

    def _cache_usage(self) -> float:
        replicas = self._engine.replicas
        used = sum(replica.stats.cache_usage * replica.num_pages for replica in replicas)
        return used / max(1, sum(replica.num_pages for replica in replicas))

    def _replicas_serving(self) -> int:
        return sum(replica.status == "serving" for replica in self._engine.replicas)

    def _metric(self, kind: Any, name: str, about: str, **options: Any) -> Any:
        family = kind(f"vllm:{name}", about, self._labels, registry=self.registry, **options)
        return family.labels(**self._labels)

    def _own_metric(self, kind: Any, name: str, about: str) -> Any:
        """Makes a metric that vLLM does not have."""
        family = kind(f"stoker_{name}", about, self._labels, registry=self.registry)
        return family.labels(**self._labels)

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)
