"""A run's figures, under the names that `vllm bench serve` gives them in JSON, and as tables."""

import itertools
import statistics
from collections.abc import Sequence

from stoker.cli.bench.load import Outcome
from stoker.cli.client.http import Json
from stoker.cli.terminal import table

LATENCIES = {
    "ttft": "Time to first token",
    "itl": "Time between tokens",
    "tpot": "A reply's time per token",
    "e2el": "Time to a reply's end",
}


def summary(outcome: Outcome, percentiles: Sequence[float]) -> Json:
    timings, seconds = outcome.timings, outcome.seconds
    read = sum(each.prompt_tokens or 0 for each in timings)
    made = sum(each.output_tokens for each in timings)
    figures: Json = {
        "duration": seconds,
        "completed": len(timings),
        "failed": len(outcome.errors),
        "errors": list(dict.fromkeys(outcome.errors))[:10],
        "total_input_tokens": read,
        "total_cached_tokens": sum(each.cached_tokens for each in timings),
        "total_output_tokens": made,
        "request_throughput": len(timings) / seconds,
        "output_throughput": made / seconds,
        "total_token_throughput": (read + made) / seconds,
    }
    samples = {
        "ttft": [each.times[0] for each in timings],
        "itl": [b - a for each in timings for a, b in itertools.pairwise(each.times)],
        "tpot": [
            (each.times[-1] - each.times[0]) / (each.output_tokens - 1)
            for each in timings
            if each.output_tokens > 1
        ],
        "e2el": [each.times[-1] for each in timings],
    }
    for metric, values in samples.items():
        ranked = sorted(1000 * value for value in values)
        figures[f"mean_{metric}_ms"] = statistics.fmean(ranked) if ranked else None
        for name, percent in statistic_names(percentiles).items():
            figures[f"{name}_{metric}_ms"] = _percentile(ranked, percent) if ranked else None
    return figures


def statistic_names(percentiles: Sequence[float]) -> dict[str, float]:
    return {"median": 50} | {f"p{percent:g}": percent for percent in sorted(percentiles)}


def label(load: Json) -> str:
    rate, limit = load["request_rate"], load["max_concurrency"]
    parts = [f"{rate:g}/s" if rate != "inf" else "", f"{limit} at once" if limit else ""]
    return ", ".join(filter(None, parts)) or "all at once"


def tables(results: list[Json], percentiles: Sequence[float]) -> str:
    """A column for each load."""

    def row(title: str, key: str, layout: str = ",.1f") -> list[str]:
        return [
            title,
            *("-" if each[key] is None else format(each[key], layout) for each in results),
        ]

    rows = [
        ["", *map(label, results)],
        row("Requests answered", "completed", ","),
        row("Requests failed", "failed", ","),
        row("Duration (s)", "duration", ",.2f"),
        row("Prompt tokens", "total_input_tokens", ","),
        row("  of those, cached", "total_cached_tokens", ","),
        row("Output tokens", "total_output_tokens", ","),
        row("Requests/s", "request_throughput", ",.2f"),
        row("Output tokens/s", "output_throughput"),
        row("All tokens/s", "total_token_throughput"),
    ]
    for metric, title in LATENCIES.items():
        rows.append([f"{title} (ms)", *[""] * len(results)])
        rows += [row(f"  {n}", f"{n}_{metric}_ms") for n in ("mean", *statistic_names(percentiles))]
    return table(rows)


def _percentile(ranked: list[float], percent: float) -> float:
    """Between the two nearest values, as NumPy's is."""
    index, share = divmod((len(ranked) - 1) * percent / 100, 1)
    low, high = ranked[int(index)], ranked[min(int(index) + 1, len(ranked) - 1)]
    return low + share * (high - low)
