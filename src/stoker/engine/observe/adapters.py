"""The metric by which a gateway routes a request to a server that is running its LoRA adapter."""

import time
from collections.abc import Iterator

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from stoker.engine.engine import Engine


class AdapterRequests(Collector):
    """vLLM keeps every earlier set of labels, and readers take the one with the latest time.

    This has only the present one, so the series do not pile up.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        running: set[str] = set()
        waiting: set[str] = set()
        for state in list(self._engine.live.values()):
            if adapter := state.prompt.adapter:
                (waiting if state.started_at is None else running).add(adapter.name)
        labels = {
            "max_lora": str(self._engine.settings.max_loras),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        metric = Metric("vllm:lora_requests_info", "The adapters in use, and the time.", "gauge")
        metric.add_sample(metric.name, labels, time.time())
        yield metric
