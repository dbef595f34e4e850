"""The checks that every attention-only family gets. A new family adds one line to `FAMILIES`."""

import random
import re
from typing import NamedTuple

import pytest
import torch
import transformers

from stoker import LLM
from stoker.models.registry import architectures
from support.checkpoints import tiny
from support.checkpoints.oracle import by_cpu, logprob_errors, mean_error_on_prose
from support.files import GRANITE, ROOT, SMOL, downloaded
from support.marks import full
from support.worker.in_process import Replies, start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads


class Family(NamedTuple):
    model_type: str
    published: str = ""  # a checkpoint on the Hub
    # Bounds on that checkpoint's mean error in nats, where the CPU keeps activations exact and
    # where it rounds them to bf16.
    bounds: tuple[float, float] = (0, 0)
    changes: dict | None = None  # what the tiny random checkpoint changes in its config


FAMILIES = [
    Family("llama", SMOL, (0.008, 0.02)),
    Family("mistral", changes={"sliding_window": None}),
    Family("qwen2"),
    Family("qwen3", changes={"head_dim": 16}),
    Family("qwen3_moe", changes=tiny.QWEN_MOE),
    Family("granitemoe", GRANITE, (0.03, 0.045), tiny.GRANITE_MOE),
    Family("granite", "ibm-granite/granite-3.3-2b-instruct", (0.02, 0.02), tiny.MULTIPLIERS),
    Family("smollm3", "HuggingFaceTB/SmolLM3-3B", (0.02, 0.02)),
    Family("olmo2", "allenai/OLMo-2-0425-1B-Instruct", (0.02, 0.02)),
]
# test_hybrids.py and test_vision.py check these.
OTHER_TYPES = re.compile(r"qwen3_next|qwen3_5.*|glm5_next.*|idefics3|smolvlm")


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda family: family.model_type)
def checkpoint(request, tmp_path_factory):
    """Returns a tiny checkpoint's folder and its oracle."""
    family, folder = request.param, tmp_path_factory.mktemp("family")
    changes = {"num_hidden_layers": 4} | (family.changes or {})
    return folder, tiny.write_model(folder, family.model_type, **changes)


def test_every_family_is_tested():
    served = {each.model_type for each in architectures()}
    untested = served - {family.model_type for family in FAMILIES}
    assert all(map(OTHER_TYPES.fullmatch, untested)), untested


def test_only_its_own_file_names_an_architecture():
    families = ROOT / "src/stoker/models/families"
    names = re.compile("|".join(each.name for each in architectures()))
    naming = {path for path in ROOT.glob("src/**/*.py") if names.search(path.read_text())}
    assert naming == set(families.glob("[!_]*.py"))


@pytest.mark.parametrize("backend", ["native", full("torch")])
def test_a_tiny_checkpoint_matches_transformers_in_fp32(checkpoint, backend):
    folder, oracle = checkpoint
    prompt = random.Random(0).choices(range(tiny.VOCABULARY), k=290)
    with LLM(folder, dtype="float32", backend=backend, max_num_batched_tokens=100) as llm:
        assert torch.cat(logprob_errors(llm, oracle, prompt, 30)).max() < 1e-4


def test_a_reply_has_the_same_bits_in_any_batch(checkpoint):
    folder, _ = checkpoint
    alone = start_worker(folder, max_num_seqs=1, max_num_batched_tokens=7)
    assert Replies(start_worker(folder)).bits == Replies(alone).bits


@pytest.mark.parametrize("layout", ["tp=2", full("tp=4"), full("tp=4 dcp=2")])
def test_several_ranks_agree_with_one(checkpoint, layout):
    folder, _ = checkpoint
    want = Replies(start_worker(folder, dtype="float32"))
    with ranks_in_threads(folder, dtype="float32", **parallel_settings(layout)) as (worker, *_):
        got = Replies(worker)
    assert got.tokens == want.tokens
    got, want = ([score.logprob for score in each.scores[0]] for each in (got, want))
    assert got == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize(
    "family",
    [each if each.published == SMOL else full(each) for each in FAMILIES if each.published],
    ids=lambda family: family.model_type,
)
def test_the_published_checkpoint_is_close_to_transformers_on_prose(family):
    folder = downloaded(family.published)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with LLM(folder, max_model_len=512, kv_cache_memory_bytes=256 << 20) as llm:
        assert mean_error_on_prose(llm, oracle, folder, family.published) < by_cpu(*family.bounds)
