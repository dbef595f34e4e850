"""Computes a run's figures under the JSON keys of `vllm bench serve`, and shows them as a table."""

import itertools
import math
import statistics
from collections.abc import Sequence

from stoker.cli.bench.load import Outcome, Timing
from stoker.cli.client.http import Json
from stoker.cli.terminal import table

LATENCY_TITLES = {
    "ttft": "Time to first token",
    "itl": "Time between tokens",
    "tpot": "A reply's time per token",
    "e2el": "Time to a reply's end",
}
MAX_ERRORS_KEPT = 10


def summary(outcome: Outcome, percentiles: Sequence[float]) -> Json:
    """Returns the figures of one run. A latency of which there is no sample is None."""
    timings = outcome.timings
    num_input_tokens = sum(timing.num_prompt_tokens or 0 for timing in timings)
    num_output_tokens = sum(timing.num_output_tokens for timing in timings)
    distinct_errors = list(dict.fromkeys(outcome.errors))
    figures: Json = {
        "duration": outcome.seconds,
        "completed": len(timings),
        "failed": len(outcome.errors),
        "errors": distinct_errors[:MAX_ERRORS_KEPT],
        "total_input_tokens": num_input_tokens,
        "total_cached_tokens": sum(timing.num_cached_tokens for timing in timings),
        "total_output_tokens": num_output_tokens,
        "request_throughput": len(timings) / outcome.seconds,
        "output_throughput": num_output_tokens / outcome.seconds,
        "total_token_throughput": (num_input_tokens + num_output_tokens) / outcome.seconds,
    }
    for metric, seconds in _latency_samples(timings).items():
        sorted_ms = sorted(1000 * sample for sample in seconds)
        figures[f"mean_{metric}_ms"] = statistics.fmean(sorted_ms) if seconds else None
        for name, percent in named_percentiles(percentiles).items():
            figures[f"{name}_{metric}_ms"] = _percentile(sorted_ms, percent) if seconds else None
    return figures


def pooling_summary(outcome: Outcome, percentiles: Sequence[float]) -> Json:
    """Returns the figures of a run that generated nothing, and counts its inputs instead."""
    of_generation = ("output", "ttft", "itl", "tpot")
    figures = {
        key: value
        for key, value in summary(outcome, percentiles).items()
        if not any(word in key.split("_") for word in of_generation)
    }
    num_inputs = sum(timing.num_inputs for timing in outcome.timings)
    figures["total_input_sequences"] = num_inputs
    figures["input_sequence_throughput"] = num_inputs / outcome.seconds
    return figures


def is_pooling(result: Json) -> bool:
    return "total_input_sequences" in result


def _latency_samples(timings: list[Timing]) -> dict[str, list[float]]:
    """Returns the samples of each latency, in seconds."""
    samples: dict[str, list[float]] = {metric: [] for metric in LATENCY_TITLES}
    for timing in timings:
        times = timing.chunk_times
        samples["ttft"].append(times[0])
        samples["itl"] += [later - earlier for earlier, later in itertools.pairwise(times)]
        if timing.num_output_tokens > 1:
            samples["tpot"].append((times[-1] - times[0]) / (timing.num_output_tokens - 1))
        samples["e2el"].append(times[-1])
    return samples


def _percentile(sorted_values: list[float], percent: float) -> float:
    """Interpolates between the two nearest values, as `numpy.percentile` does."""
    position = (len(sorted_values) - 1) * percent / 100
    below = sorted_values[math.floor(position)]
    above = sorted_values[math.ceil(position)]
    return below + (position % 1) * (above - below)


def named_percentiles(percentiles: Sequence[float]) -> dict[str, float]:
    """Returns the median and the percentiles by their names, as in {"median": 50, "p99": 99}."""
    return {"median": 50} | {f"p{percent:g}": percent for percent in sorted(percentiles)}


def load_label(result: Json) -> str:
    """Describes a result's request rate and concurrency, as in "2/s, 8 at once"."""
    parts = []
    if result["request_rate"] != "inf":
        parts.append(f"{result['request_rate']:g}/s")
    if result["max_concurrency"]:
        parts.append(f"{result['max_concurrency']} at once")
    return ", ".join(parts) or "all at once"


def format_table(results: list[Json], percentiles: Sequence[float]) -> str:
    """Returns a table with a row for each figure and a column for each result."""

    def row(title: str, key: str, number_format: str = ",.1f") -> list[str]:
        if key not in results[0]:  # Generation and pooling each have figures of their own.
            return []
        values = [result[key] for result in results]
        return [title, *("-" if value is None else f"{value:{number_format}}" for value in values)]

    rows = [
        ["", *map(load_label, results)],
        row("Requests answered", "completed", ","),
        row("Requests failed", "failed", ","),
        row("Duration (s)", "duration", ",.2f"),
        row("Inputs", "total_input_sequences", ","),
        row("Prompt tokens", "total_input_tokens", ","),
        row("  of those, cached", "total_cached_tokens", ","),
        row("Output tokens", "total_output_tokens", ","),
        row("Requests/s", "request_throughput", ",.2f"),
        row("Inputs/s", "input_sequence_throughput"),
        row("Output tokens/s", "output_throughput"),
        row("All tokens/s", "total_token_throughput"),
    ]
    for metric, title in LATENCY_TITLES.items():
        if f"mean_{metric}_ms" not in results[0]:
            continue
        rows.append([f"{title} (ms)", *("" for _ in results)])
        for statistic in ("mean", *named_percentiles(percentiles)):
            rows.append(row(f"  {statistic}", f"{statistic}_{metric}_ms"))
    return table([each for each in rows if each])
