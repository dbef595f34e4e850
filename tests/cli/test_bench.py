"""`stoker bench`."""

import json
import random
import statistics
import threading
import time
from xml.etree import ElementTree

import numpy as np
import pytest

from stoker.cli.bench.command import draw_interval
from stoker.cli.bench.load import Outcome, Timing
from stoker.cli.bench.report import summary
from support.commands import stoker
from support.http.mock_server import delta, mock_server


def bench(server, line, *words, **options):
    return json.loads(
        stoker("bench", "--url", server.url, "--json", *line.split(), *words, **options).stdout
    )


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_random_prompts_have_the_length_that_was_asked_for(server, backend):
    before = server.metric("generation_tokens_total")
    line = f"serve --backend {backend} --num-prompts 6 --random-input-len 200 --random-output-len 9"
    result = bench(server, line)
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (6, 0, 54)
    assert result["total_input_tokens"] == pytest.approx(6 * 200, rel=0.02)
    assert result["output_throughput"] == pytest.approx(54 / result["duration"])
    assert server.metric("generation_tokens_total") - before == 54 + 2  # and two to calibrate


@pytest.mark.full
def test_shared_prefixes_and_turns_hit_the_cache(server):
    line = "--num-prompts 4 --max-concurrency 1 --input-len 30 --output-len 2 --dataset-name"
    shared = bench(server, f"{line} prefix_repetition --prefix-repetition-num-prefixes 2")
    assert 2 * 240 <= shared["total_cached_tokens"] <= 2 * 256
    turns = bench(server, f"{line} multi-turn --num-turns 3")
    assert turns["completed"] == 12 and turns["total_cached_tokens"] >= 4 * (16 + 48)


def test_a_sweep_as_a_table_a_file_and_a_plot(server, tmp_path):
    line = "--num-prompts 4 --input-len 60 --output-len 4 --max-concurrency 1,2 4 --plot sweep.svg"
    line += " --metric-percentiles 99.9 --result-dir new --result-filename r.json"
    printed = stoker("bench", "--port", server.port, *line.split(), cwd=tmp_path).stdout
    results = json.loads((tmp_path / "new/r.json").read_text())
    assert [(each["max_concurrency"], each["total_cached_tokens"]) for each in results] == [
        (1, 0),
        (2, 0),
        (4, 0),
    ]
    (row,) = (row for row in printed.splitlines() if row.startswith("Output tokens/s"))
    assert row.split()[2:] == [f"{each['output_throughput']:,.1f}" for each in results]
    assert "4 at once" in printed and "p99.9" in printed
    curves = ElementTree.parse(tmp_path / "sweep.svg").findall(".//{*}polyline")
    heights = [-float(point.split(",")[1]) for point in curves[0].get("points").split()]
    rates = [each["output_throughput"] for each in results]
    assert len(curves) == 5 and statistics.correlation(heights, rates) > 0.99


def test_another_vendors_server_and_a_file_of_prompts(tmp_path):
    lock = threading.Lock()
    in_flight = []
    concurrency = []  # as each request arrived

    def answer(body):
        with lock:
            in_flight.append(body)
            concurrency.append(len(in_flight))
        yield delta(role="assistant", content="")
        time.sleep(0.05)
        yield from [delta(content="a")] * body["max_tokens"]
        in_flight.remove(body)
        yield delta("length")

    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    lines = [{"prompt": "é", "output_tokens": 3}]
    lines += [{"body": {"messages": messages, "max_completion_tokens": 5}}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    with mock_server(answer) as server:
        line = "--num-prompts 6 --max-concurrency 2 --header X-Team=a --dataset-path"
        result = bench(server, line, path)
        assert result["total_output_tokens"] == 24  # counted from chunks, since there is no usage
        assert 50 <= result["median_ttft_ms"] < 1000 * result["duration"] and max(concurrency) == 2
        assert sum(body["messages"] == messages for body in server.bodies) == 3
        assert server.calls[-1][1]["X-Team"] == "a" and "ignore_eos" not in server.bodies[-1]
        path.write_text('{"prompt": "a"}\n\n{"text": "b"}')
        refusal = stoker("bench", "--url", server.url, "--dataset-path", path, status=1).stderr
        assert "prompts.jsonl, line 3: it needs `prompt`" in refusal


def test_conversations_are_shared_among_adapters():
    def models(line):
        with mock_server(lambda body: [delta("stop", content="a")]) as server:
            bench(server, f"--backend openai-chat --max-concurrency 1 --lora-modules a b {line}")
        return "".join(body["model"] for body in server.bodies if body["max_tokens"] > 1)

    turns = "--dataset-name multi-turn --num-turns 2 --num-prompts 3"
    assert models(f"--lora-assignment round-robin {turns}") == "aabbaa"
    drawn = models("--num-prompts 20 --input-len 9 --seed 0")
    assert set(drawn) == {"a", "b"} and "aa" in drawn


def test_failed_requests_are_counted_and_explained():
    def answer(body):
        return [delta("stop" if body["max_tokens"] == 1 else None, content="a")]

    with mock_server(answer) as server:
        url = f"{server.url}/v1/chat/completions"
        done = stoker("bench", "--url", url, "--num-prompts", 3, "--json", status=1)
    assert {path for path, _ in server.calls} == {"/v1/chat/completions"}
    result = json.loads(done.stdout)
    assert (result["completed"], result["failed"], result["p99_ttft_ms"]) == (0, 3, None)
    assert "3 request(s) failed: the stream" in done.stderr


@pytest.mark.full
def test_arrivals_keep_their_rate(server):
    line = "--num-prompts 5 --input-len 9 --output-len 1 --request-rate 10 --burstiness inf"
    assert bench(server, line)["duration"] >= 0.4
    rng = random.Random(0)
    for burstiness in (0.25, 1):
        intervals = [draw_interval(rng, 4, burstiness) for _ in range(20000)]
        spread = 0.25 / burstiness**0.5
        assert [np.mean(intervals), np.std(intervals)] == pytest.approx([0.25, spread], rel=0.05)


@pytest.mark.parametrize(
    "seconds, cpu_seconds, expected", [(10, 9, True), (10, 5, False), (0.1, 0.1, False)]
)
def test_only_a_long_and_busy_run_is_blamed_on_the_client(seconds, cpu_seconds, expected):
    outcome = Outcome(seconds, [], [], interrupted=False, cpu_seconds=cpu_seconds)
    assert outcome.is_client_bound == expected


def test_percentiles_are_numpys():
    times = np.random.default_rng(0).random((7, 5)).cumsum(1)
    timings = [
        Timing(list(row), num_prompt_tokens=10, num_cached_tokens=0, num_output_tokens=5, text="")
        for row in times
    ]
    outcome = Outcome(seconds=2, timings=timings, errors=[], interrupted=False)
    figures = summary(outcome, percentiles=[0, 90, 100])
    samples = {"ttft": times[:, 0], "itl": np.diff(times), "tpot": np.diff(times).mean(1)}
    for metric, values in samples.items():
        for name, percent in (("p0", 0), ("median", 50), ("p90", 90), ("p100", 100)):
            assert figures[f"{name}_{metric}_ms"] == pytest.approx(
                1000 * np.percentile(values, percent)
            )
    assert figures["total_token_throughput"] == 7 * 15 / 2
