"""The upper bounds of the histograms' buckets.

Each histogram has every bound that vLLM gives it, since an alert or a dashboard that selects a
bucket by its `le` label finds nothing otherwise. It also has a 1, 2, 5 series, which is finer below
vLLM's first bound.
"""

import bisect

# fmt: off
_VLLM_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
    1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)
_VLLM_PER_TOKEN = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_VLLM_PER_REQUEST = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
_VLLM_BOUNDS: dict[str, tuple[float, ...]] = {
    "time_to_first_token_seconds": _VLLM_FIRST_TOKEN,
    "inter_token_latency_seconds": _VLLM_PER_TOKEN,
    "request_time_per_output_token_seconds": _VLLM_PER_TOKEN,
    "e2e_request_latency_seconds": _VLLM_PER_REQUEST,
    "request_queue_time_seconds": _VLLM_PER_REQUEST,
    "request_prefill_time_seconds": _VLLM_PER_REQUEST,
    "request_decode_time_seconds": _VLLM_PER_REQUEST,
    "request_inference_time_seconds": _VLLM_PER_REQUEST,
    "iteration_tokens_total": (1, *(2**power for power in range(3, 15))),
    "request_params_n": (1, 2, 5, 10, 20),
}


def buckets(name: str, max_model_len: int) -> list[float]:
    """Returns the bounds of the histogram of this name, which is given without `vllm:`."""
    if name.endswith("_seconds"):
        series = _series(first_power=-3, highest=5000)
    else:
        series = _series(first_power=0, highest=max_model_len)
    return sorted({*series, *_VLLM_BOUNDS.get(name, ())})


def _series(first_power: int, highest: float) -> list[float]:
    """Returns 1, 2, 5, 10, 20 and so on, from 10 ** first_power until `highest` is covered."""
    powers = range(first_power, 10)
    bounds = [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]
    return bounds[: bisect.bisect_left(bounds, highest) + 1]
