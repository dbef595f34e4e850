"""Reads the engine's Prometheus metrics into the classes that vLLM's `get_metrics` returns."""

from dataclasses import dataclass
from typing import Any

from stoker.contract.errors import RequestError
from stoker.engine.engine import Engine
from stoker.engine.observe.metrics import Metrics

_PART_LABELS = ("le", "position")  # these tell apart the samples of one histogram or vector


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    values: list[int]  # a counter for each position of a draft


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # the observations up to each bound, of which the last is "+Inf"


async def read_metrics(engine: Engine) -> list[Metric]:
    if not isinstance(engine.observer, Metrics):
        raise RequestError(
            "get_metrics needs a model that was started with disable_log_stats=False."
        )
    return [
        _metric(name, kind, dict(labels), samples)
        for (name, labels), (kind, samples) in _series(engine.observer).items()
        if name.startswith("vllm:")
    ]


def _series(metrics: Metrics) -> dict[tuple[str, Any], tuple[str, list[Any]]]:
    """Returns the type and the samples of each metric, by its name and labels."""
    series: dict[tuple[str, Any], tuple[str, list[Any]]] = {}
    for family in metrics.registry.collect():
        name, kind = family.name, family.type
        if kind == "unknown":  # each series of an `_UntypedHistogram` is a family of its own
            name, kind = name.rpartition("_")[0], "histogram"
        for sample in family.samples:
            labels = tuple(each for each in sample.labels.items() if each[0] not in _PART_LABELS)
            series.setdefault((name, labels), (kind, []))[1].append(sample)
    return series


def _metric(name: str, kind: str, labels: dict[str, str], samples: list[Any]) -> Metric:
    if kind == "histogram":
        totals = {each.name.removeprefix(name): each.value for each in samples}
        buckets = {each.labels["le"]: int(each.value) for each in samples if "le" in each.labels}
        return Histogram(name, labels, int(totals["_count"]), totals["_sum"], buckets)
    if "position" in samples[0].labels:
        return Vector(name, labels, [int(each.value) for each in samples])
    value = samples[0].value
    return Counter(name, labels, int(value)) if kind == "counter" else Gauge(name, labels, value)
