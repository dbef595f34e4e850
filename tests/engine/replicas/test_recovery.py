"""Workers that die or hang, requests that kill them, and restarts that do not help."""

import contextlib
import functools
import itertools
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import PIL.Image
import pytest

from stoker import LLM, SamplingParams
from stoker.engine.replicas import replica
from support.checkpoints.editing import copy_model
from support.checkpoints.tiny import VOCABULARY, write_hybrid
from support.faults import actions, conditions
from support.faults.injection import IMPATIENT, Faults, complete_together, serve_faulty
from support.http.server import complete, in_flight, restarts
from support.processes import wait_for, worker_pids

# Only tests of hangs have a short timeout, which a busy machine could trip.
watched = pytest.mark.parametrize("server", ["dense, watched"], indirect=True)
LETTERS = {"allowed_token_ids": list(b"abcdefgh ")}
KINDS = [
    {},
    {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"stop": ["abc", "hh "], "min_tokens": 40, **LETTERS},
    {"structured_outputs": {"regex": "([a-f]{3}[0-9]){14}"}},
    {"n": 3, "top_k": 20},
    {"echo": True, "logprobs": 2},
    {"bad_words": ["ab"], "top_p": 0.9, **LETTERS},
    {"logprobs": 1, "temperature": 1.5},
]
BODIES = [
    {"prompt": f"secret {n} " * (8 + n % 3), "seed": n, "max_tokens": 60, "ignore_eos": True}
    | {"logit_bias": {ord("!"): -100}, **KINDS[n % len(KINDS)]}
    for n in range(16)
]
POISON = {"prompt": "a secret, and then: bang!", "stream": False}


@pytest.fixture(scope="module")
def servers(tiny, tmp_path_factory):
    """Each starts when it is first needed."""
    write_hybrid(hybrid := tmp_path_factory.mktemp("hybrid"), "tiny-qwen3-next")

    @functools.cache
    def start(name):
        model = hybrid if "hybrid" in name else tiny
        folder = tmp_path_factory.mktemp("faults")
        flags = ["--max-num-batched-tokens", "64"]
        if "watched" in name:
            flags += ["--step-timeout", "2"]
        server = running.enter_context(serve_faulty(model, folder, *flags))
        server.usual = complete_together(server, BODIES)
        return server

    with contextlib.ExitStack() as running:
        yield start


@pytest.fixture
def server(request, servers):
    """With `reports`, those of the crashes since the test began."""
    server = servers(getattr(request, "param", "dense"))
    seen, before = len(server.log), restarts(server)
    server.reports = lambda: re.findall(r"Worker crash: (.*\n(?:  .*\n)+)", server.log[seen:])
    yield server
    server.faults.clear()
    assert complete(server, BODIES[0]) == server.usual[0]
    assert restarts(server) - before == len(server.reports())
    wait_for(lambda: server.metric("kv_cache_usage_perc") == 0)
    assert "Traceback" not in server.log and "secret" not in server.log


STAGES = {
    "prefill": partial(conditions.prefilling_beside_decodes, at_least=5),
    "decode": partial(conditions.only_decoding, at_least=13),
}
CAUSES = {"SIGKILL": "signal 9", "SIGSEGV": "signal 11", "SIGSTOP": "stopped.*no progress"}
QUICK = [
    ("dense", "prefill", "SIGKILL"),
    ("dense", "decode", "SIGSTOP"),
    ("hybrid", "prefill", "SIGSEGV"),
    ("hybrid", "decode", "SIGKILL"),
]


@pytest.mark.parametrize(
    "server, stage, name",
    [
        pytest.param(
            f"{model}, watched" if name == "SIGSTOP" else model,
            stage,
            name,
            marks=[] if (model, stage, name) in QUICK else [pytest.mark.full],
        )
        for model, stage, name in itertools.product(("dense", "hybrid"), STAGES, CAUSES)
    ],
    indirect=["server"],
)
def test_16_streams_end_as_if_undisturbed(server, stage, name):
    counted = [server.metric(f"{kind}_tokens_total") for kind in ("prompt", "generation")]
    server.faults.on_step(partial(actions.send_signal, name=name), when=STAGES[stage], once=True)
    assert complete_together(server, BODIES) == server.usual
    (report,) = server.reports()
    assert re.match(f"rank 0 was .*{CAUSES[name]}", report)
    sizes = [
        int(size) for size in re.findall(r"request \d+: (\d+) token.* at position \d+", report)
    ]
    assert f"step: {sum(sizes)} token(s) of {len(sizes)} request(s)" in report
    assert (max(sizes) > 1) == (stage == "prefill")
    prompts = sum(len(body["prompt"]) * body.get("n", 1) for body in BODIES)
    made = sum(len(choice["ids"]) for reply in server.usual for choice in reply.values())
    assert server.metric("prompt_tokens_total") - counted[0] == prompts
    assert server.metric("generation_tokens_total") - counted[1] == made


def test_health_holds_and_requests_wait_while_a_restart_itself_fails(server):
    server.faults.at_start(partial(actions.exit_with, status=3, after_seconds=0.3), once=True)
    os.kill(worker_pids(server.process.pid)[0], signal.SIGKILL)
    wait_for(server.reports)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(complete, server, BODIES[3])
        while not reply.done():
            assert server.http.get("/health").status_code == 200
            time.sleep(0.02)
    assert reply.result() == server.usual[3]
    first, second = server.reports()
    assert "none was running" in first and "exited with status 3" in second


@watched
def test_a_step_that_is_slow_but_moving_is_not_killed(server):
    server.faults.on_step(partial(actions.compute_slowly, seconds=3), once=True)
    assert complete(server, BODIES[0]) == server.usual[0]
    assert not server.reports()


@pytest.mark.full
@watched
def test_pausing_the_whole_server_is_no_hang(server):
    front = server.process.pid
    (worker,) = worker_pids(front)
    with ThreadPoolExecutor(1) as pool, server.faults.held():
        reply = pool.submit(complete, server, BODIES[0])
        wait_for(lambda: in_flight(server))
        for pid, number, seconds in [
            (worker, signal.SIGSTOP, 0.1),
            (front, signal.SIGSTOP, 2.2),
            (front, signal.SIGCONT, 0.3),
            (worker, signal.SIGCONT, 0),
        ]:
            os.kill(pid, number)
            time.sleep(seconds)
    assert reply.result() == server.usual[0] and not server.reports()


@watched
def test_a_busy_hang_is_noticed_even_if_its_client_has_left(server):
    server.faults.on_step(actions.spin, once=True)
    with server.http.stream("POST", "/v1/completions", json=BODIES[0] | {"stream": True}):
        wait_for(lambda: not server.faults.pending)
    assert "rank 0 made no progress for 2 s" in wait_for(server.reports)[0]


def test_an_exception_from_an_op_is_a_crash_with_its_first_cause(server):
    fault = partial(actions.raise_and_fail_to_clean_up, message="illegal memory access\nadvice")
    server.faults.on_step(fault, when=conditions.decoding, once=True)
    assert complete(server, BODIES[0]) == server.usual[0]
    (report,) = server.reports()
    assert re.match(r"rank 0 failed: RuntimeError: illegal memory access \(at ops/\S+\)\n", report)


@pytest.mark.parametrize(
    "fields, action, error, arguments",
    [
        ({"guided_choice": ["a"]}, actions.fail_next_token_mask, "RuntimeError", ["broken"]),
        ({"guided_choice": ["b"]}, actions.fail_next_grammar, "RuntimeError", ["broken"]),
        (
            {"prompt_logprobs": 2},
            partial(actions.fail_next_op, op="score"),
            "MemoryError",
            ["broken"],
        ),
        ({"logprobs": 2}, partial(actions.fail_next_op, op="score"), "OSError", [12, "broken"]),
    ],
)
def test_a_requests_own_exception_restarts_nothing(server, fields, action, error, arguments):
    plain, counted = [0, 1, 2, 4, 6], server.metric("request_success_total", "error")
    server.faults.on_step(partial(action, error=error, arguments=arguments), once=True)
    complete(server, BODIES[0])
    *replies, error = complete_together(server, [*(BODIES[n] for n in plain), POISON | fields])
    assert error["code"] == 500 and "broken" in error["message"]
    assert replies == [server.usual[n] for n in plain]
    assert server.metric("request_success_total", "error") == counted + 1
    assert not server.reports()


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_a_sampled_id_outside_the_vocabulary_ends_one_request(server, token):
    spoil = partial(actions.replace_next_sampled_token, token=token)
    server.faults.on_step(
        spoil, when=partial(conditions.decoding_exactly, num_sequences=3), once=True
    )
    replies = complete_together(server, [BODIES[0]] * 3)
    assert replies.count(server.usual[0]) == 2 and 500 in [each.get("code") for each in replies]
    assert not server.reports()


def test_a_request_that_always_crashes_fails_alone(server):
    server.faults.on_step(actions.segfault, when=partial(conditions.has_token, token=ord("!")))
    replies = complete_together(server, [*BODIES[:7], POISON, *BODIES[7:15]])
    error = replies.pop(7)
    assert error["code"] == 500 and "signal 11" in error["message"]
    assert replies == server.usual[:15]
    assert 3 <= len(server.reports()) <= 6 and "even alone" in server.reports()[-1]


def test_a_fault_that_needs_a_prefill_beside_a_long_decode_fails_nobody(server):
    long = {"prompt": "x" * 500, "seed": 1, "max_tokens": 400, "ignore_eos": True}
    usual = complete(server, long)
    both = partial(conditions.prefilling_beside_a_decode_beyond, position=500)
    server.faults.on_step(actions.segfault, when=both)
    with ThreadPoolExecutor(2) as pool:
        with server.faults.held():
            first = pool.submit(complete, server, long)
            wait_for(lambda: in_flight(server) == 1)
        # Prompts keep arriving for as long as the long request lasts.
        while not first.done():
            others = pool.map(lambda n: complete(server, BODIES[n] | {"max_tokens": 2}), (0, 1))
            assert [each[0]["ids"] for each in others] == [
                u[0]["ids"][:2] for u in server.usual[:2]
            ]
    assert first.result() == usual
    assert 2 <= len(server.reports()) <= 4 and "separate steps" in server.reports()[-1]


def test_when_even_a_harmless_request_crashes_the_server_gives_up(tiny, tmp_path):
    with serve_faulty(tiny, tmp_path, command=IMPATIENT) as server:
        server.faults.on_step(actions.kill)
        bodies = [BODIES[0], BODIES[1] | {"stream": False}, BODIES[2]]
        assert [reply["code"] for reply in complete_together(server, bodies)] == [500] * 3
        assert server.http.get("/health").status_code == 503
        assert complete(server, POISON)["code"] == 500
        assert server.process.wait(60) == 1
        assert re.search("stoker: error: .*restarts did not help.*rank 0.*signal 9", server.log)
        assert "Traceback" not in server.log


@pytest.fixture
def faults(tmp_path_factory, monkeypatch):
    faults = Faults(tmp_path_factory.mktemp("faults"))
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)
    return faults


@pytest.mark.full
def test_llm_with_images_and_without_seeds(tmp_path, faults, caplog):
    write_hybrid(tmp_path, "tiny-glm5-next", max_position_embeddings=4096)
    text = "Look: <|begin_of_image|><|image|><|end_of_image|> and tell me about it."
    images = [PIL.Image.linear_gradient("L").rotate(90 * n).convert("RGB") for n in range(2)]
    prompts = [{"prompt": text, "multi_modal_data": {"image": image}} for image in images]
    params = SamplingParams(n=2, max_tokens=30, ignore_eos=True, logprobs=1, prompt_logprobs=1)

    def run():
        with LLM(tmp_path, max_num_batched_tokens=32) as llm:
            return llm.generate(prompts, params, use_tqdm=False)

    def tower_fails(error, *arguments):
        spoil = partial(actions.fail_next_image_tile, error=error, arguments=arguments)
        faults.at_start(spoil, once=True)

    usual = run()
    tower_fails("RuntimeError", "a device fault")
    kill_twice = partial(actions.kill_now_and_in_a_later_decode, at_least=3)
    faults.on_step(kill_twice, when=partial(conditions.prefilling_beyond, position=40), once=True)
    assert run() == usual and caplog.text.count("Worker crash") == 3

    tower_fails("MemoryError")
    first, second = run()
    assert first.outputs[0].finish_reason == "error" and second == usual[1]
    assert first.outputs[1] == usual[0].outputs[1] and caplog.text.count("Worker crash") == 3


def test_llm_prefills_past_a_position_that_cannot_be_decoded(tiny, faults, caplog):
    params = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
    with LLM(tiny) as llm:
        (usual,) = llm.generate("x" * 9, params)
        faults.on_step(actions.kill, when=partial(conditions.decoding_at, position=12))
        (disturbed,) = llm.generate("x" * 9, params)
    assert disturbed.outputs == usual.outputs
    assert 1 <= caplog.text.count("Worker crash") <= 2


@pytest.mark.full
def test_llm_fails_a_request_that_crashes_only_in_decode_and_goes_on(tiny, faults):
    params = SamplingParams(seed=1, max_tokens=200, ignore_eos=True)
    with LLM(tiny, max_model_len=1024) as llm:
        (usual,) = llm.generate("short", params)
        faults.on_step(actions.kill, when=partial(conditions.decoding_beyond, position=300))
        bad, good = llm.generate(["x" * 400, "short"], params)
    assert bad.outputs[0].finish_reason == "error" and len(bad.outputs[0].token_ids) < 6
    assert good.outputs == usual.outputs


@pytest.mark.parametrize(
    "trouble", ["missing", pytest.param("no progress", marks=pytest.mark.full)]
)
def test_llm_raises_when_no_worker_can_start(tiny, tmp_path, faults, monkeypatch, trouble):
    monkeypatch.setattr(replica, "BACKOFF", (0,))
    monkeypatch.setattr(replica, "LOAD_SECONDS", 0)
    with LLM(folder := copy_model(tiny, tmp_path), step_timeout=0.5) as llm:
        if trouble == "missing":
            (folder / "model.safetensors").unlink()
        else:
            faults.at_start(actions.hang)
        faults.on_step(actions.kill)
        for _ in range(2):
            with pytest.raises(
                RuntimeError, match=f"restarts did not help.*(safetensors|{trouble})"
            ):
                llm.generate("a")
