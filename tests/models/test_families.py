"""The checks that every family gets. A family adds one line to support/checkpoints/families.py."""

import json
import random
import re
from typing import NamedTuple

import pytest
import torch
import transformers
from msgspec.structs import replace

from stoker import LLM, SamplingParams
from stoker.contract.messages import Request, Submit
from stoker.manifest.records import CacheSpec
from stoker.models.registry import architectures
from support.checkpoints.families import FAMILIES, is_config_file, write_family
from support.checkpoints.oracle import by_cpu, marker_ids, mean_error_on_prose, oracle_logprobs
from support.commands import plan_facts
from support.files import CONFIGS, ROOT, SMOL, downloaded, outside_file
from support.marks import full
from support.worker.drafts import force_drafts
from support.worker.in_process import PARAMS, PROMPTS, Replies, start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads

# test_hybrids.py, test_vision.py and test_encoders.py check these.
OTHER_TYPES = re.compile(r"qwen3_next|qwen3_5.*|glm5_next.*|idefics3|smolvlm|.*berta?")
PROMPT = random.Random(0).choices(range(250), k=290)
FP32 = {"dtype": "float32", "max_model_len": 400, "max_num_batched_tokens": 100}


class Checkpoint(NamedTuple):
    folder: object
    oracle: object


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Returns a function that writes a family's tiny checkpoint, once."""
    checkpoints = {}

    def write(family):
        key = repr(family)
        if key not in checkpoints:
            folder = tmp_path_factory.mktemp("family")
            checkpoints[key] = Checkpoint(folder, write_family(folder, family))
        return checkpoints[key]

    return write


def name_of(value):
    return getattr(value, "name", None)


every_family = pytest.mark.parametrize("family", FAMILIES, ids=name_of)


def worst_error(worker, oracle, prompt=PROMPT, new_tokens=30):
    """Returns the largest error of a log-probability, over the prompt and the decoded tokens."""
    params = SamplingParams(
        max_tokens=new_tokens,
        logprobs=0,
        prompt_logprobs=0,
        logit_bias=dict.fromkeys(marker_ids(oracle.config), -100),
    )
    worker.handle(Submit(Request(0, prompt, len(prompt), params, 1, [])))
    tokens, got = list(prompt), []
    while not worker.is_idle:
        for output in worker.run(worker.schedule()).outputs:
            tokens += output.tokens
            got += [score.logprob for score in (*output.prompt_scores, *output.scores)]
    assert len(got) == len(prompt) + new_tokens - 1
    want = oracle_logprobs(oracle, tokens[:-1])[range(len(got)), tokens[1:]]
    return (torch.tensor(got) - want).abs().max()


def test_every_family_is_tested():
    tested = {name for family in FAMILIES for name in (family.name, *family.also)}
    for family in filter(is_config_file, FAMILIES):
        config = json.loads((CONFIGS / f"{family.name}.json").read_text())
        tested |= {config["model_type"], config.get("text_config", {}).get("model_type")}
    untested = {each.model_type for each in architectures()} - tested
    assert all(map(OTHER_TYPES.fullmatch, untested)), untested


def test_only_its_own_file_names_an_architecture():
    families = ROOT / "src/stoker/models/families"
    names = re.compile("|".join(each.name for each in architectures()))
    naming = {path for path in ROOT.glob("src/**/*.py") if names.search(path.read_text())}
    # A GGUF has no config.json, so the file that makes one from its metadata names the class too.
    for folder in ("families", "towers"):
        naming -= set(ROOT.glob(f"src/stoker/models/gguf/{folder}/*.py"))
    assert naming == set(families.glob("[!_]*.py"))


@every_family
@pytest.mark.parametrize("backend", ["native", full("torch")])
def test_one_rank_matches_transformers(written, family, backend):
    folder, oracle = written(family)
    assert worst_error(start_worker(folder, backend=backend, **FP32), oracle) < 1e-4


@pytest.mark.parametrize(
    "family, layout",
    [
        full(family, layout) if index else (family, layout)
        for family in FAMILIES
        for index, layout in enumerate(family.layouts)
    ],
    ids=name_of,
)
def test_several_ranks_match_transformers(written, family, layout):
    folder, oracle = written(family)
    with ranks_in_threads(folder, **FP32, **parallel_settings(layout)) as (worker, *_):
        assert worst_error(worker, oracle) < 1e-4


@every_family
@pytest.mark.full
def test_a_pipeline_has_one_ranks_bits(written, family):
    folder, _ = written(family)
    params = replace(PARAMS[1], seed=1, max_tokens=12, ignore_eos=True)
    replies = []
    for stages in (1, 2):
        with LLM(folder, pipeline_parallel_size=stages, **FP32) as llm:
            replies.append([each.outputs for each in llm.generate([PROMPT, PROMPT[7:]], params)])
    assert replies[0] == replies[1]


@every_family
@pytest.mark.full
@pytest.mark.gpu
def test_triton_matches_transformers(written, family):
    """The prompt is short, since the interpreter is slow. Tiny windows are shorter still."""
    folder, oracle = written(family)
    settings = FP32 | {"max_num_seqs": 2, "kv_cache_memory_bytes": 1 << 24}
    settings |= {"max_num_batched_tokens": 64, "language_model_only": True}
    worker = start_worker(folder, backend="triton", skip_kernel_check=True, **settings)
    assert worst_error(worker, oracle, PROMPT[:100], new_tokens=3) < 1e-4


def poison_freed_window_pages(worker):
    """Before each step, fills with NaN every page of a window group that holds nothing."""
    model, schedule = worker.declaration.model, worker.schedule
    pools = dict(zip(model.manifest.cache_groups, worker.scheduler.cache.pools, strict=True))

    def schedule_and_poison():
        plan = schedule()
        for cache in model.manifest.local(CacheSpec):
            if cache.window:
                model.cache_pages[cache][pools[cache.group]._empty] = 0xFF
        return plan

    worker.schedule = schedule_and_poison


@every_family
def test_the_bits_are_the_same_batched_chunked_cached_preempted_and_speculated(written, family):
    folder, _ = written(family)
    want = Replies(start_worker(folder, max_num_seqs=1, enable_prefix_caching=False))

    batched = start_worker(folder)
    assert Replies(batched).bits == want.bits
    turns = [old + reply + [7] * 20 for old, reply in zip(PROMPTS, want.tokens, strict=True)]
    short = [replace(each, max_tokens=5) for each in PARAMS]
    second = Replies(batched, turns, short)
    assert all(len(turn) - 20 - n <= 64 for turn, n in zip(turns, second.cached, strict=True))
    chunked = start_worker(folder, max_num_batched_tokens=7, enable_prefix_caching=False)
    poison_freed_window_pages(chunked)
    assert Replies(chunked, turns, short).bits == second.bits

    drafts = {"method": "ngram", "num_speculative_tokens": 5, "enable_adaptive_verification": False}
    crowded = start_worker(folder, drafts, max_num_batched_tokens=23)
    crowded.scheduler.cache.pools[0].size = 14
    force_drafts(crowded, want.tokens, 0.7)
    got = Replies(crowded)
    assert got.bits == want.bits and got.preemptions and 0 < got.accepted < got.drafted


@every_family
@pytest.mark.full
@pytest.mark.parametrize("formats", [("auto", "auto"), ("int8", "fp8"), ("int4", "auto")], ids=str)
def test_rounded_weights_and_caches_keep_their_bits_in_any_batch(written, family, formats):
    folder, _ = written(family)
    settings = {"dtype": "float16", "quantization": formats[0], "kv_cache_dtype": formats[1]}
    params = [replace(each, max_tokens=8) for each in PARAMS]
    alone = start_worker(folder, max_num_seqs=1, max_num_batched_tokens=9, **settings)
    got = Replies(start_worker(folder, **settings), params=params)
    assert got.bits == Replies(alone, params=params).bits
    assert all(len(tokens) == 8 for tokens in got.tokens)


@pytest.mark.parametrize("name", [name for family in FAMILIES for name in family.real_configs])
@pytest.mark.full
def test_plan_takes_the_real_config(name):
    path = outside_file(f"reference/configs/families/{name}")
    num_ranks = 4 if name == "Qwen2.5-VL-7B.json" else 8  # That model has 28 heads.
    flags = f"--device-memory 141GiB -tp {num_ranks} -ep --max-model-len 4096"
    facts = plan_facts(path, flags)
    assert facts["weight_bytes_per_rank"] > 1e8 and facts["ranks"][0]["cache_per_request"] > 0


@pytest.mark.parametrize(
    "family",
    [each if each.published == SMOL else full(each) for each in FAMILIES if each.published],
    ids=name_of,
)
def test_the_published_checkpoint_is_close_to_transformers_on_prose(family):
    folder = downloaded(family.published)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with LLM(folder, max_model_len=512, kv_cache_memory_bytes=256 << 20) as llm:
        assert mean_error_on_prose(llm, oracle, folder, family.published) < by_cpu(*family.bounds)
