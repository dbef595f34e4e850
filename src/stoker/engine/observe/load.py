"""Measures the engine's present load, summed over its replicas, for the gauges and the log."""

from stoker.engine.engine import Engine


def num_running(engine: Engine) -> int:
    return sum(replica.stats.running for replica in engine.replicas)


def num_waiting(engine: Engine) -> int:
    return max(0, len(engine.live) - num_running(engine))


def num_pages(engine: Engine) -> int:
    return sum(replica.num_pages for replica in engine.replicas)


def kv_cache_usage(engine: Engine) -> float:
    """Returns the share of the KV cache's pages that are in use, from 0 to 1."""
    num_used = sum(replica.stats.cache_usage * replica.num_pages for replica in engine.replicas)
    return num_used / max(1, num_pages(engine))


def num_replicas_serving(engine: Engine) -> int:
    return sum(replica.status == "serving" for replica in engine.replicas)
