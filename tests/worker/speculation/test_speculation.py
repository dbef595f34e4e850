"""Speculation changes no token and no score, whatever the drafts are."""

import json
import os
import random
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.schedule.cache import snapshots
from stoker.worker.loop import Worker
from stoker.worker.speculation.draft_runner import ComputeDraftLogits
from support.checkpoints.editing import copy_model, edit_tensors
from support.checkpoints.mtp import write_nemotron_h_with_mtp, write_with_mtp
from support.checkpoints.quantised import FORMATS, quantise_folder
from support.checkpoints.tiny import qwen3_5, write_model
from support.commands import plan_facts
from support.http.server import serve
from support.images import IMAGE_MARKERS, image_prompt, noise_image
from support.marks import full
from support.worker.drafts import force_drafts, watch_command
from support.worker.in_process import (
    PARAMS,
    PROMPTS,
    Replies,
    StepCounts,
    generate_and_count,
    keep_in_flight,
    start_worker,
)
from support.worker.random_requests import RandomRequests
from support.worker.ranks import DIVISIBLE_GLM, DIVISIBLE_QWEN, parallel_settings, ranks_in_threads

NEUTRAL = [SamplingParams(max_tokens=75, temperature=heat, logprobs=0) for heat in (0, 1, 0.7, 0)]
CASES = [
    *((family, "ngram") for family in ("dense", "qwen", "glm")),
    *((family, "mtp") for family in ("qwen", "glm")),
    ("dense", "qwen"),  # These two have a draft model.
    ("glm", "dense"),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("speculation")
    write_model(root / "dense", num_key_value_heads=1)
    predict = {
        "qwen": write_with_mtp(root / "qwen", "tiny-qwen3-next", **DIVISIBLE_QWEN),
        "glm": write_with_mtp(root / "glm", "tiny-glm5-next", **DIVISIBLE_GLM),
        "qwen3.5": write_with_mtp(root / "qwen3.5", qwen3_5("qwen3_5", nested=False)),
        "nemotron": write_nemotron_h_with_mtp(root / "nemotron"),
    }
    return type("Models", (), {"__truediv__": lambda _, name: root / name, "predict": predict})()


def fixed(models, drafter, tokens=5):
    """Drafts of full length, whether they pay or not."""
    named = {"method": drafter} if drafter in ("ngram", "mtp") else {"model": str(models / drafter)}
    return named | {"num_speculative_tokens": tokens, "enable_adaptive_verification": False}


def draft_logits(worker):
    """Returns a list to which the draft network's logits are added from now on."""
    seen = []
    watch_command(worker, ComputeDraftLogits, lambda _, logits: seen.append(logits.copy()))
    return seen


def next_turns(replies):
    return [old + reply + [7] * 20 for old, reply in zip(PROMPTS, replies.tokens, strict=True)]


@pytest.mark.parametrize("right", [1, 0, 0.7])
@pytest.mark.parametrize("family, drafter", CASES)
def test_forced_drafts_change_no_bit_and_leave_a_true_cache(models, family, drafter, right):
    plain, worker = (
        start_worker(models / family),
        start_worker(models / family, fixed(models, drafter)),
    )
    want = Replies(plain)
    force_drafts(worker, want.tokens, right)
    got = Replies(worker)
    assert got.bits == want.bits
    assert got.drafted > 200
    low, high = {1: (1, 1), 0: (0, 0), 0.7: (0.25, 0.6)}[right]
    assert low <= got.accepted / got.drafted <= high

    # The next turn resumes from pages and snapshots that were made among drafts.
    turns = next_turns(want)
    want = Replies(plain, turns)
    force_drafts(worker, want.tokens, right)
    got = Replies(worker, turns)
    assert got.bits == want.bits
    assert all(cached > len(old) + 30 for cached, old in zip(got.cached, PROMPTS, strict=True))
    if drafter == "qwen":  # A hybrid draft model resumes only where it has a snapshot.
        hybrid = start_worker(models / "qwen")
        want = Replies(hybrid, next_turns(Replies(hybrid)))
    assert got.cached == want.cached


@pytest.mark.parametrize(
    "family, drafter", [each if "mtp" in each else full(*each) for each in CASES]
)
def test_under_preemption_small_budgets_and_stop_tokens(models, family, drafter):
    plain = start_worker(models / family)
    whole = Replies(plain)
    for budget, pages in ((3, 99), (9, 99), (512, 14)):
        worker = start_worker(
            models / family, fixed(models, drafter), max_num_batched_tokens=budget
        )
        worker.scheduler.cache.pools[0].size = pages
        force_drafts(worker, whole.tokens, 0.8)
        got = Replies(worker)
        assert got.bits == whole.bits
        assert got.accepted and (pages == 99 or got.preemptions)
    stops = [reply[9 + index] for index, reply in enumerate(whole.tokens)]
    force_drafts(worker, whole.tokens, 1)
    assert Replies(worker, stops=stops).bits == Replies(plain, stops=stops).bits


@pytest.mark.parametrize("seed", [*range(7), *map(full, range(7, 140))])
def test_random_traffic(models, monkeypatch, seed):
    """Requests come, share prefixes, are preempted and are aborted, with steps in flight."""
    monkeypatch.setattr(snapshots, "PROMPT_STRIDE", 32)
    chance, (family, drafter) = random.Random(seed), CASES[seed % len(CASES)]
    numbers = chance.choice([{}, {"quantization": "int8", "kv_cache_dtype": "fp8"}])
    plain = start_worker(models / family, enable_prefix_caching=False, **numbers)
    traffic = RandomRequests(chance, plain)
    worker = start_worker(
        models / family,
        fixed(models, drafter, chance.choice([1, 3, 20, 64])),
        max_num_batched_tokens=chance.choice([7, 40, 512]),
        max_num_seqs=chance.choice([1, 3, 12, 12]),
        enable_prefix_caching=chance.random() < 0.8,
        **numbers,
    )
    worker.scheduler.cache.pools[0].size = chance.choice([16, 24, 400])
    keep_in_flight(worker, chance.randint(1, 4))
    force_drafts(worker, traffic.replies, chance.choice([0.5, 0.9, 1]))
    traffic.check(worker)


def test_more_drafts_than_a_slice_of_logits_or_a_journal_holds(models):
    prompts = [random.Random(n).choices(range(250), k=3 + n) for n in range(50)]
    params = [replace(PARAMS[n % 4], max_tokens=12) for n in range(50)]
    want = Replies(start_worker(models / "qwen"), prompts, params)
    worker = start_worker(models / "qwen", fixed(models, "mtp"))
    force_drafts(worker, want.tokens, 0.7)
    got = Replies(worker, prompts, params)
    assert got.bits == want.bits and got.accepted > 100


@pytest.mark.parametrize(
    "family, text",
    [
        ("qwen", ""),
        ("glm", ""),
        ("qwen3.5", ""),
        ("qwen", "tp=2"),
        ("glm", "tp=2 ep dcp=2"),
        ("nemotron", ""),
        full("nemotron", "tp=2"),
    ],
)
def test_mtp_matches_a_plain_implementation(models, family, text):
    """Over a prompt in chunks, accepted and rejected drafts, and a prefix from the cache."""
    settings = {"dtype": "float32", "max_num_batched_tokens": 24} | parallel_settings(text)
    params = [replace(PARAMS[0], max_tokens=14)]
    with ranks_in_threads(models / family, **settings) as (plain, *_):
        want = Replies(plain, PROMPTS[:1], params)
    config, seen = fixed(models, "mtp", 3), []
    with ranks_in_threads(models / family, speculative_config=config, **settings) as (worker, *_):
        network, logits = worker.driver.hooks[0].network, draft_logits(worker)
        guess = network.guess

        def watched(*arguments):
            logits.clear()
            drafts = guess(*arguments)
            seen.extend((list(each.tokens), draft, logits[:]) for each, draft in drafts.items())
            return drafts

        network.guess = watched
        force_drafts(worker, want.tokens, 0.7)
        cold, warm = (Replies(worker, PROMPTS[:1], params) for _ in range(2))
    assert cold.bits == warm.bits == want.bits and warm.cached[0] >= 32
    assert 0 < cold.accepted < cold.drafted
    for tokens, draft, rows in (seen[0], seen[3], seen[-3]):
        for depth, row in enumerate(rows):
            expected = models.predict[family](tokens, draft[:depth])
            assert row[0] == pytest.approx(expected.numpy(), abs=2e-3)
            assert draft[depth] == expected.argmax()


def first_guess(folder):
    worker = start_worker(folder, fixed(None, "mtp"), dtype="float32")
    logits = draft_logits(worker)
    Replies(worker, PROMPTS[2:3], [replace(PARAMS[0], max_tokens=3)])
    return logits[0]


@pytest.mark.parametrize(
    "family, name", [("glm", "exl3"), ("qwen", "int4 by channel"), full("qwen", "block fp8")]
)
def test_a_quantised_mtp_layer_matches_its_twin(models, tmp_path, family, name):
    folder = copy_model(models / family, tmp_path)
    twin = quantise_folder(folder, FORMATS[name], lambda n: "mtp." in n or "layers.4." in n)
    assert first_guess(folder) == pytest.approx(first_guess(twin), abs=1e-3)


def test_an_mtp_layer_that_a_quantiser_saved_in_a_file_of_its_own(models, tmp_path):
    folder = copy_model(models / "qwen", tmp_path)
    stored = load_file(folder / "model.safetensors")
    layer = {name: tensor for name, tensor in stored.items() if name.startswith("mtp.")}
    edit_tensors(folder, dict.fromkeys(layer))
    save_file(layer, folder / "model_mtp.safetensors")
    files = dict.fromkeys(stored, "model.safetensors")
    files |= dict.fromkeys(layer, "model_mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert (first_guess(folder) == first_guess(models / "qwen")).all()


@pytest.mark.parametrize("family", ["dense", "qwen", "glm"])
def test_a_model_that_drafts_for_itself_is_always_right(models, family):
    """So the draft model's cache, states, snapshots and random numbers are all the model's."""
    plain, worker = (
        start_worker(models / family),
        start_worker(models / family, fixed(models, family)),
    )
    prompts = PROMPTS
    for _ in range(2):
        got = Replies(worker, prompts, NEUTRAL)
        assert got.bits == Replies(plain, prompts, NEUTRAL).bits
        assert got.accepted == got.drafted > 200
        prompts = [old + reply for old, reply in zip(prompts, got.tokens, strict=True)]
    assert min(got.cached) >= 32


@pytest.mark.parametrize(
    "family, drafter, text",
    [
        ("qwen", "ngram", "tp=4 ep dcp=2"),
        full("glm", "mtp", "tp=4 dcp=4 merge=ag_rs"),
        ("dense", "glm", "tp=2 dcp=2"),
    ],
)
def test_on_several_ranks(models, family, drafter, text):
    with ranks_in_threads(models / family, **parallel_settings(text)) as (plain, *_):
        want = Replies(plain)
    config = fixed(models, drafter)
    with ranks_in_threads(
        models / family, speculative_config=config, **parallel_settings(text)
    ) as (worker, *_):
        force_drafts(worker, want.tokens, 0.7)
        got = Replies(worker)
    assert got.bits == want.bits and 0 < got.accepted < got.drafted


@pytest.mark.parametrize(
    "family, drafter", [("qwen", "mtp"), full("glm", "mtp"), full("qwen", "dense")]
)
def test_on_the_torch_backend(models, family, drafter):
    settings, params = {"backend": "torch", "dtype": "float32"}, [replace(PARAMS[0], max_tokens=20)]
    want = Replies(start_worker(models / family, **settings), PROMPTS[2:], params * 2)
    worker = start_worker(models / family, fixed(models, drafter, 3), **settings)
    force_drafts(worker, want.tokens, 0.7)
    got = Replies(worker, PROMPTS[2:], params * 2)
    assert got.tokens == want.tokens and 0 < got.accepted < got.drafted
    scores = [[score.logprob for score in each.scores[0]] for each in (got, want)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.parametrize(
    "family, drafter, stages",
    [("qwen", "qwen", 2), ("glm", "mtp", 3), ("glm", "glm", 4)],
)
@pytest.mark.full
def test_in_a_pipeline_that_preempts(models, family, drafter, stages):
    """The drafts know nothing of penalties, so some are wrong."""
    # At this temperature the shared random numbers decide, so even a random MTP layer is right.
    hot = SamplingParams(max_tokens=75, temperature=1e4, logprobs=0)
    prompts = [*PROMPTS, *PROMPTS, PROMPTS[1]]
    params = [replace(each, seed=1) for each in [*PARAMS, *PARAMS, hot]]
    want, _ = generate_and_count(models / family, prompts, params)
    got, counts = generate_and_count(
        models / family,
        prompts,
        params,
        speculative_config=fixed(models, drafter),
        pipeline_parallel_size=stages,
        kv_cache_memory_bytes={"qwen": 24 * 16 * 192, "glm": 24 * 16 * 1200}[family],
    )
    assert got == want and counts.preemptions
    assert 0 < counts.accepted < counts.drafted


def test_with_grammars_stop_strings_and_images(models):
    schema = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 6, "maxItems": 9}
    base = replace(PARAMS[2], seed=1, logit_bias=dict.fromkeys(range(258, 263), -100))
    params = [
        replace(base, structured_outputs={"json": schema}, max_tokens=200),
        replace(base, structured_outputs={"regex": "(abc){9}d"}, stop=["cd"]),
        replace(base, allowed_token_ids=[97, 98, 99], bad_words=["abc"], stop=["aab"], n=3),
        replace(base, prompt_logprobs=1),
    ]
    prompts = [
        '["north", "south", "north"]',
        "abcabc",
        "abcabc",
        image_prompt(IMAGE_MARKERS, noise_image(0, 60, 60)),
    ]
    want, _ = generate_and_count(models / "glm", prompts, params)
    assert len(json.loads(want[0][0].text)) >= 6
    for drafter in ("mtp", "ngram"):
        config = fixed(models, drafter)
        got, counts = generate_and_count(models / "glm", prompts, params, speculative_config=config)
        assert got == want and counts.drafted
    assert 20 < counts.accepted < counts.drafted


def test_a_restart_among_drafts_finds_a_relative_draft_model_from_another_folder(
    models, monkeypatch
):
    params = replace(PARAMS[1], seed=1, prompt_logprobs=1)
    monkeypatch.chdir(models / ".")
    config = fixed(models, "qwen") | {"model": Path("qwen")}
    with LLM(models / "qwen", speculative_config=config) as llm:
        llm._engine.observer = counts = StepCounts()
        want = llm.generate(PROMPTS, params)
        monkeypatch.chdir("/")
        pid, stepped = llm._engine.replicas[0]._ranks._processes[0]._process.pid, counts.stepped
        counts.accepted, counts.restarted = 0, Mock()

        def kill_once(report):
            stepped(report)
            if counts.accepted and not counts.restarted.called:
                os.kill(pid, signal.SIGKILL)

        counts.stepped = kill_once
        got = llm.generate(PROMPTS, params)
    counts.restarted.assert_called_once()
    assert [(r.outputs, r.prompt_logprobs) for r in got] == [
        (r.outputs, r.prompt_logprobs) for r in want
    ]


def test_the_server_reports_vllms_metrics(tiny):
    config = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}'
    flags = (
        "--speculative-config",
        config,
        "--speculative-config.enable_adaptive_verification=false",
    )
    with serve(tiny, "--max-model-len", "128", *flags) as server:
        body = {"prompt": "aaaa", "allowed_token_ids": [97], "max_tokens": 11}
        assert server.post("/v1/completions", **body)["choices"][0]["text"] == "a" * 11
        names = ("drafts", "draft_tokens", "accepted_tokens")
        assert [server.metric(f"spec_decode_num_{name}_total") for name in names] == [3, 7, 7]
        placed = "spec_decode_num_accepted_tokens_per_pos_total"
        assert [server.metric(placed, f'position="{n}"') for n in range(3)] == [3, 2, 2]


def test_a_missing_layer_or_another_vocabulary_is_refused_before_loading(models, tiny, tmp_path):
    told = []
    with pytest.raises(StartupError, match="no multi-token prediction layer"):
        Worker.alone(Settings(model="", speculative_config={"method": "mtp"}), tiny, told.append)
    assert not told

    wider = copy_model(tiny, tmp_path / "wider", vocab_size=300)
    with pytest.raises(StartupError, match="300 tokens"):  # as `stoker plan` comes to it
        start_worker(tiny, {"model": str(wider)})
    swapped = copy_model(tiny, tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    faults = {wider: "300 tokens, but the model's has 263", swapped: "is not the model's"}
    for folder, words in (faults | {tmp_path / "absent": "no folder"}).items():
        (folder / "model.safetensors").unlink(missing_ok=True)
        with pytest.raises(StartupError, match=f"--speculative-config.*{words}"):
            LLM(tiny, speculative_config={"model": str(folder)})


def test_plan_counts_what_serve_holds(models):
    told, flags = [], "--speculative-config.method mtp --max-model-len 256"
    settings = Settings(model="", speculative_config={"method": "mtp"}, max_model_len=256)
    Worker.alone(settings, models / "glm", told.append)
    (plain,), (rank,) = (plan_facts(models / "glm", line)["ranks"] for line in ("", flags))
    assert rank["weights"] == told[0].weight_bytes > plain["weights"]
    assert rank["cache_per_token"] == told[0].cache_bytes / told[0].pages / 16
    assert rank["state"] == told[0].state_bytes * told[0].slots > 2 * plain["state"]
