"""What /metrics says of the batch, the cache and the histograms' buckets."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.faults import actions
from support.faults.injection import serve_faulty
from support.http.server import send_without_reading, serve
from support.processes import wait_for

# The `le` labels of vLLM 0.35, as its scrapes spell them.
FIRST_TOKEN = """0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0
    40.0 80.0 160.0 640.0 2560.0"""
PER_TOKEN = (
    "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0"
)
PER_REQUEST = """0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0 120.0 240.0
    480.0 960.0 1920.0 7680.0"""
PER_STEP = "1.0 8.0 16.0 32.0 64.0 128.0 256.0 512.0 1024.0 2048.0 4096.0 8192.0 16384.0"
# The labels that Stoker has had since its first release.
SECONDS = """0.001 0.002 0.005 0.01 0.02 0.05 0.1 0.2 0.5 1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0
    500.0 1000.0 2000.0 5000.0"""
TOKENS = "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 1000.0"


def samples(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def cache_config(server):
    (sample,) = samples(server, "vllm:cache_config_info")
    return sample.labels


@pytest.mark.parametrize(
    ("name", "vllms", "own"),
    [
        ("time_to_first_token_seconds", FIRST_TOKEN, SECONDS),
        ("inter_token_latency_seconds", PER_TOKEN, SECONDS),
        ("request_time_per_output_token_seconds", PER_TOKEN, SECONDS),
        ("e2e_request_latency_seconds", PER_REQUEST, SECONDS),
        ("request_queue_time_seconds", PER_REQUEST, SECONDS),
        ("request_prefill_time_seconds", PER_REQUEST, SECONDS),
        ("request_decode_time_seconds", PER_REQUEST, SECONDS),
        ("request_inference_time_seconds", PER_REQUEST, SECONDS),
        ("iteration_tokens_total", PER_STEP, TOKENS),
    ],
    ids=lambda value: value if "_" in value else "",
)
def test_a_histogram_has_vllms_buckets_beside_its_own(server, name, vllms, own):
    bounds = [sample.labels["le"] for sample in samples(server, f"vllm:{name}_bucket")]
    assert bounds == sorted({*vllms.split(), *own.split(), "+Inf"}, key=float)


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        (["--kv-cache-dtype", "fp8"], "fp8"),
        (["--quantization", "int8", "--dtype", "float16"], "float16"),
    ],
)
def test_cache_dtype_is_the_caches_and_not_the_weights(tiny, flags, dtype):
    with serve(tiny, *flags) as server:
        assert cache_config(server)["cache_dtype"] == dtype


def test_num_gpu_blocks_counts_every_replica_as_they_come_and_go(tiny):
    with serve(tiny, "-dp", "2", "--kv-cache-memory-bytes", "1000000") as server:
        both = int(cache_config(server)["num_gpu_blocks"])
        server.post("/scale_elastic_ep", new_data_parallel_size=1)
        one = int(cache_config(server)["num_gpu_blocks"])
        assert both == 2 * one
        assert f"for {16 * one} tokens" in server.log


def test_a_request_is_running_from_the_start_of_its_first_step(tiny, tmp_path):
    with (
        serve_faulty(tiny, tmp_path) as server,
        server.faults.held(),
        send_without_reading(server, prompt=[1] * 100),
    ):
        wait_for(lambda: server.metric("num_requests_running") == 1, 20)
        assert server.metric("num_requests_waiting") == 0
        pages = int(cache_config(server)["num_gpu_blocks"])
        assert server.metric("kv_cache_usage_perc") * pages == pytest.approx(7)


def test_a_replica_that_is_restarting_does_not_count_as_serving(tiny, tmp_path):
    def serving():
        return samples(server, "stoker_replicas_serving")[0].value

    with serve_faulty(tiny, tmp_path) as server:
        assert serving() == 1
        server.faults.at_start(actions.wait_until_cleared)
        server.faults.on_step(actions.kill, once=True)
        with send_without_reading(server, prompt="a"):
            wait_for(lambda: serving() == 0)
            assert server.metric("num_requests_running") == 0
            server.faults.clear()
            wait_for(lambda: serving() == 1)
