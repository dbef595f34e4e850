"""Prometheus metrics under vLLM's names. Those that vLLM lacks begin with `stoker_`."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from stoker.contract.messages import FinishReason, Report
from stoker.engine.engine import Engine, Observer
from stoker.engine.observe import load
from stoker.engine.observe.adapters import AdapterRequests
from stoker.engine.observe.buckets import buckets
from stoker.engine.observe.speculation import DraftMetrics
from stoker.engine.observe.stats_log import StatsLog
from stoker.engine.request_state import RequestState

# These tables give each metric's name, without `vllm:`, and its help text.
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "prompt_tokens_cached": "Prompt tokens that came from the prefix cache.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache.",
    "num_preemptions": "Requests set aside to free pages.",
}
_HISTOGRAMS = {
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
}


class _CacheConfig(Collector):
    """Reports the KV cache's settings as labels, at each scrape, since replicas come and go."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        labels = {
            "engine": "0",
            "block_size": str(engine.settings.page_tokens),
            # As in vLLM, this is the sum over the replicas.
            "num_gpu_blocks": str(load.num_pages(engine)),
            "cache_dtype": engine.capacity.cache_dtype,
            "enable_prefix_caching": str(engine.settings.enable_prefix_caching),
        }
        metric = Metric("vllm:cache_config_info", "The cache's settings.", "gauge")
        metric.add_sample(metric.name, labels, 1)
        yield metric


class _UntypedHistogram(Collector):
    """Reports a histogram's usual series without declaring their type.

    Prometheus keeps names that end in `_total` for counters, but dashboards ask for vLLM's name.
    """

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram

    def collect(self) -> Iterator[Metric]:
        (metric,) = self._histogram.collect()
        for name, samples in itertools.groupby(metric.samples, lambda sample: sample.name):
            series = Metric(name, metric.documentation, "untyped")
            series.samples = list(samples)
            yield series


class Metrics(Observer):
    """Updates the metrics as the engine reports its events. As in vLLM, a choice is a request."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._engine = engine
        self._labels = {"model_name": model_name, "engine": "0"}
        self._stats_log = StatsLog(engine)
        self._num_reported_steps = 1  # in the latest report
        # This has the lengths of a prompt's finished choices until its last one finishes. The key
        # is the `id` of the `Prompt`, which the unfinished choices keep alive.
        self._choice_lengths: dict[int, list[int]] = {}

        self._register_gauges()
        self._counters = {
            name: self._register(Counter, f"vllm:{name}", help_text)
            for name, help_text in _COUNTERS.items()
        }
        self._finish_counters = self._register_finish_counters()
        self._histograms = self._register_histograms()
        speculation = engine.settings.speculation
        self._drafts = (
            DraftMetrics(self.registry, self._labels, speculation) if speculation else None
        )
        self._restarts = self._register(
            Counter,
            "stoker_worker_restarts",
            "Times that workers were replaced after a crash or a hang.",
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
            buckets=self._buckets("http_request_duration_seconds"),
            registry=self.registry,
        )

    def stepped(self, report: Report) -> None:
        self._stats_log.num_preemptions += report.preemptions
        if report.preemptions:
            self._counters["num_preemptions"].inc(report.preemptions)
        if self._drafts:
            self._drafts.record_step(report)
        self._num_reported_steps = report.steps
        if report.tokens:
            self._observe_each_step("iteration_tokens_total", report.tokens)

    def started(self, choice: RequestState) -> None:
        num_tokens = len(choice.prompt.tokens)
        num_cached = choice.cached_tokens
        self._stats_log.num_prefilled_tokens += num_tokens - num_cached
        self._counters["prompt_tokens"].inc(num_tokens)
        self._counters["prompt_tokens_cached"].inc(num_cached)
        if self._engine.settings.enable_prefix_caching:
            self._stats_log.add_cache_lookup(num_hits=num_cached, num_queried=num_tokens)
            self._counters["prefix_cache_queries"].inc(num_tokens)
            self._counters["prefix_cache_hits"].inc(num_cached)

    def gained(self, choice: RequestState, tokens: int, now: float) -> None:
        self._stats_log.num_generated_tokens += tokens
        self._counters["generation_tokens"].inc(tokens)
        if choice.last_token_at is None:
            self._observe(time_to_first_token_seconds=now - choice.arrived_at)
        else:
            self._observe_each_step("inter_token_latency_seconds", now - choice.last_token_at)

    def finished(self, choice: RequestState) -> None:
        now = time.monotonic()
        num_generated = len(choice.tokens)
        started_at = choice.started_at or now
        first_token_at = choice.first_token_at or now
        last_token_at = choice.last_token_at or now
        decode_seconds = last_token_at - first_token_at
        self._finish_counters[choice.finish_reason].inc()
        self._observe(
            e2e_request_latency_seconds=now - choice.arrived_at,
            request_queue_time_seconds=started_at - choice.arrived_at,
            request_prefill_time_seconds=first_token_at - started_at,
            request_decode_time_seconds=decode_seconds,
            request_inference_time_seconds=last_token_at - started_at,
            request_prompt_tokens=len(choice.prompt.tokens),
            request_generation_tokens=num_generated,
            request_params_max_tokens=choice.prompt.params.max_tokens or 0,
        )
        if num_generated > 1:
            seconds_per_token = decode_seconds / (num_generated - 1)
            self._observe(request_time_per_output_token_seconds=seconds_per_token)

        lengths = self._choice_lengths.setdefault(id(choice.prompt), [])
        lengths.append(num_generated)
        if len(lengths) == choice.prompt.params.n:
            del self._choice_lengths[id(choice.prompt)]
            self._observe(
                request_params_n=len(lengths), request_max_num_generation_tokens=max(lengths)
            )

    def restarted(self) -> None:
        self._restarts.inc()

    def record_http_request(
        self, *, handler: str, method: str, status: int, seconds: float
    ) -> None:
        self._http_requests.labels(handler, method, f"{status // 100}xx").inc()
        self._http_seconds.labels(handler, method).observe(seconds)

    def take_log_lines(self) -> list[str]:
        """Returns the lines to log about the period since the last call."""
        lines = [self._stats_log.take_line()]
        if self._drafts:
            lines.append(self._drafts.take_log_line())
        return [line for line in lines if line]

    def _register_gauges(self) -> None:
        def register(name: str, help_text: str, measure: Callable[[Engine], float]) -> None:
            self._register(Gauge, name, help_text).set_function(partial(measure, self._engine))

        register("vllm:num_requests_running", "Requests in the batch.", load.num_running)
        register("vllm:num_requests_waiting", "Requests waiting to run.", load.num_waiting)
        register("vllm:kv_cache_usage_perc", "Share of pages in use, to 1.", load.kv_cache_usage)
        register(
            "vllm:gpu_cache_usage_perc",
            "The older name of kv_cache_usage_perc.",
            load.kv_cache_usage,
        )
        self.registry.register(_CacheConfig(self._engine))
        if self._engine.settings.enable_lora:
            self.registry.register(AdapterRequests(self._engine))
        self._register_sleep_state()
        start_time = self._register(
            Gauge, "stoker_start_time_seconds", "When this server became ready, in Unix time."
        )
        start_time.set_to_current_time()
        register(
            "stoker_replicas_serving",
            "Replicas that are not loading or restarting.",
            load.num_replicas_serving,
        )

    def _register_sleep_state(self) -> None:
        """As in vLLM, all three are 0 at level 0."""
        gauge = Gauge(
            "vllm:engine_sleep_state",
            "1 for the state that the engine is in: awake, or asleep at level 1 or 2.",
            [*self._labels, "sleep_state"],
            registry=self.registry,
        )

        def is_at(level: int | None) -> bool:
            return self._engine.control.sleep_level == level

        for state, level in (("awake", None), ("weights_offloaded", 1), ("discard_all", 2)):
            gauge.labels(**self._labels, sleep_state=state).set_function(partial(is_at, level))

    def _register_finish_counters(self) -> dict[str | None, Counter]:
        """Returns a counter for each finish reason. Only vLLM ever counts `repetition`."""
        label_names = [*self._labels, "finished_reason"]
        counter = Counter(
            "vllm:request_success", "Requests ended.", label_names, registry=self.registry
        )
        reasons = (*get_args(FinishReason), "repetition")
        return {
            reason: counter.labels(**self._labels, finished_reason=reason) for reason in reasons
        }

    def _register_histograms(self) -> dict[str, Histogram]:
        histograms = {
            name: self._register(Histogram, f"vllm:{name}", help_text, buckets=self._buckets(name))
            for name, help_text in _HISTOGRAMS.items()
        }
        tokens_per_step = Histogram(
            "vllm:iteration_tokens_total",
            "Tokens per step.",
            self._labels,
            registry=None,
            buckets=self._buckets("iteration_tokens_total"),
        )
        self.registry.register(_UntypedHistogram(tokens_per_step))
        histograms["iteration_tokens_total"] = tokens_per_step.labels(**self._labels)
        return histograms

    def _register(self, metric_type: Any, name: str, help_text: str, **options: Any) -> Any:
        """Registers a metric, and returns its one series, which has this server's labels."""
        metric = metric_type(name, help_text, self._labels, registry=self.registry, **options)
        return metric.labels(**self._labels)

    def _buckets(self, name: str) -> list[float]:
        return buckets(name, self._engine.capacity.max_model_len)

    def _observe_each_step(self, name: str, total: float) -> None:
        """Adds an equal share of the total to a histogram, for each step of the latest report."""
        observe = self._histograms[name].observe
        for _ in range(self._num_reported_steps):
            observe(total / self._num_reported_steps)

    def _observe(self, **values: float) -> None:
        """Adds each value to the histogram that its keyword names."""
        for name, value in values.items():
            self._histograms[name].observe(value)
