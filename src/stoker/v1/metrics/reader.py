"""vLLM's import path for the results of `get_metrics`."""

from stoker.engine.offline.metrics import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
