"""Adapters in slots against checkpoints with the same adapters merged in, for every kind of layer.

Each check runs a LoRA, a DoRA and the base in the same steps.
"""

import random
import re
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

from stoker.manifest.records import AdapterSpec
from stoker.worker.model.adapter_slots import LoraWeights
from support.checkpoints import tiny
from support.checkpoints.editing import edit_tensors
from support.checkpoints.families import FAMILIES, Family, write_family
from support.checkpoints.quantised import FORMATS, quantise_folder, write_quantisable
from support.marks import full
from support.worker.drafts import force_drafts
from support.worker.in_process import PARAMS, Replies, keep_in_flight, start_worker
from support.worker.ranks import DIVISIBLE_GLM, parallel_settings, ranks_in_threads
from support.worker.slots import (
    WITH_SLOTS,
    FixedSlots,
    base_weights,
    fill_slots,
    logprobs_in_slots,
    random_adapter,
    write_merged,
)

PROMPTS = [random.Random(n).choices(range(3, 250), k=n) for n in (45, 9, 21)]
SLOTS = [1, 0, 2]  # of each prompt
FP32 = {"dtype": "float32", "max_model_len": 128, "max_num_batched_tokens": 40}
HYBRIDS = [
    # With its usual weights, this model magnifies fp32's rounding a hundredfold at some tokens.
    Family("tiny-qwen3-next", changes={"initializer_range": 0.1}),
    Family("tiny-glm5-next", changes=DIVISIBLE_GLM),
]
BY_NAME = {family.name: family for family in (*FAMILIES, *HYBRIDS)}
# Between them, these have fused modules, biases, both layouts of experts, MLA and a recurrence.
QUICK = {"phi3", "tiny-gpt-oss", "tiny-deepseek-v3", "tiny-qwen3-next"}


def two_adapters(worker, folder):
    """The LoRA is on every module, and the DoRA on most."""
    model = worker.declaration.model
    base = base_weights(model, folder)
    lora = random_adapter(model, base, seed=1)
    return [lora, random_adapter(model, base, seed=2, dora=True, skipped_share=0.3)]


def check_against_twins(ranks, folder, tmp_path, *, new_tokens=4, tolerance=1e-4):
    """`folder` has the base's weights, unquantised."""
    worker = ranks[0]
    adapters = two_adapters(worker, folder)
    fill_slots(ranks, adapters)
    got = logprobs_in_slots(worker, PROMPTS, SLOTS, new_tokens)
    base = logprobs_in_slots(start_worker(folder, **FP32), PROMPTS, new_tokens=new_tokens)
    for prompt, slot, own, unadapted in zip(PROMPTS, SLOTS, got, base, strict=True):
        want = unadapted
        if slot:
            model = worker.declaration.model
            twin = write_merged(model, folder, adapters[slot - 1], tmp_path / f"twin-{slot}")
            (want,) = logprobs_in_slots(start_worker(twin, **FP32), [prompt], None, new_tokens)
            assert want != pytest.approx(unadapted, abs=100 * tolerance)
        assert own == pytest.approx(want, abs=tolerance)


def written(tmp_path, name):
    folder = tmp_path / "base"
    write_family(folder, BY_NAME[name])
    return folder


@pytest.mark.parametrize("name", [name if name in QUICK else full(name) for name in BY_NAME])
def test_each_family_on_two_ranks(tmp_path, name):
    folder = written(tmp_path, name)
    with ranks_in_threads(folder, **FP32, **WITH_SLOTS, tensor_parallel_size=2) as ranks:
        check_against_twins(ranks, folder, tmp_path)


@pytest.mark.parametrize(
    "name, layout",
    [
        ("qwen3_moe", "tp=2 ep"),
        full("granitemoe", "tp=2 ep"),
        full("tiny-gpt-oss", "tp=4 ep"),
        full("tiny-nemotron-h", "tp=4 ep dcp=2"),
        full("llama", "tp=4 dcp=2"),
    ],
)
def test_whole_experts_and_replicated_heads(tmp_path, name, layout):
    folder = written(tmp_path, name)
    with ranks_in_threads(folder, **FP32, **WITH_SLOTS, **parallel_settings(layout)) as ranks:
        check_against_twins(ranks, folder, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "gptq reordered",
        *map(full, ["int4 with zeros", "int8", "block fp8", "awq", "fp8 by tensor", "exl3"]),
    ],
)
def test_a_quantised_base(tmp_path, name):
    """DoRA's norms are those of the decoded weights. Some matrices have parts of two layouts."""
    folder = write_quantisable(tmp_path / "packed", "qwen3_moe")
    plain = re.compile(r"embed_tokens|experts\.1\.|experts\.2\.up_proj|layers\.1\.\w+\.k_proj")
    unpacked = quantise_folder(folder, FORMATS[name], lambda name: not plain.search(name))
    size = 2 if name == "gptq reordered" else 1
    with ranks_in_threads(folder, **FP32, **WITH_SLOTS, tensor_parallel_size=size) as ranks:
        check_against_twins(ranks, unpacked, tmp_path, tolerance=2e-4)


def test_adapters_of_gpt_oss_stay_interleaved_if_its_experts_are_modules(tmp_path):
    """llm-compressor and GGUF store it so, but PEFT adapts transformers' two stacks."""
    stacked = tmp_path / "stacked"
    tiny.write_hybrid(stacked, "tiny-gpt-oss", num_hidden_layers=1)
    folder = shutil.copytree(stacked, tmp_path / "modules")
    changes = {}
    for name, stack in load_file(folder / "model.safetensors").items():
        if found := re.fullmatch(r"(.*\.experts)\.(\w+)_proj(_bias)?", name):
            changes[name] = None
            modules = found[2].split("_")
            for expert, tensor in enumerate(stack):
                for first, module in enumerate(modules):
                    own = f"{found[1]}.{expert}.{module}_proj.{'bias' if found[3] else 'weight'}"
                    changes[own] = tensor.t()[first :: len(modules)].contiguous().clone()
    edit_tensors(folder, changes)
    check_against_twins([start_worker(folder, **FP32, **WITH_SLOTS)], stacked, tmp_path)


@pytest.mark.parametrize(
    "backend, name",
    [
        ("torch", "qwen3_moe"),
        full("torch", "tiny-deepseek-v3"),
        pytest.param("triton", "tiny-deepseek-v3", marks=[pytest.mark.full, pytest.mark.gpu]),
    ],
)
def test_the_other_backends(tmp_path, backend, name):
    folder = written(tmp_path, name)
    settings = {"max_num_seqs": 3, "kv_cache_memory_bytes": 1 << 24, "skip_kernel_check": True}
    worker = start_worker(folder, backend=backend, **FP32, **WITH_SLOTS, **settings)
    check_against_twins([worker], folder, tmp_path, new_tokens=2)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    tiny.write_model(folder, "qwen3_moe", **tiny.QWEN_MOE, tie_word_embeddings=True)
    return folder


def with_adapters(folder, config=None, **settings):
    worker = start_worker(folder, config, **WITH_SLOTS, **settings)
    fill_slots([worker], two_adapters(worker, folder))
    return worker


@pytest.mark.parametrize("quantization", ["auto", full("int4")])
def test_a_requests_bits_do_not_depend_on_the_adapters_beside_it(experts, quantization):
    worker = with_adapters(experts, quantization=quantization)
    together = logprobs_in_slots(worker, PROMPTS, SLOTS)
    for prompt, slot, want in zip(PROMPTS, SLOTS, together, strict=True):
        assert logprobs_in_slots(worker, [prompt], [slot]) == [want]

    without_lora = logprobs_in_slots(start_worker(experts, quantization=quantization), PROMPTS)
    assert [own == base for own, base in zip(together, without_lora, strict=True)] == [
        slot == 0 for slot in SLOTS
    ]
    fill_slots([worker], [{}, {}])
    assert logprobs_in_slots(worker, PROMPTS, SLOTS) == without_lora


def test_the_head_finds_its_rows_slots_while_later_steps_are_in_flight(experts):
    want = logprobs_in_slots(with_adapters(experts), PROMPTS, SLOTS)
    pipelined = with_adapters(experts, max_num_batched_tokens=13)
    keep_in_flight(pipelined, 3)
    assert logprobs_in_slots(pipelined, PROMPTS, SLOTS) == want


def test_drafts_are_verified_with_their_requests_adapter(experts):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    plain, speculating = with_adapters(experts), with_adapters(experts, drafts)
    for worker in (plain, speculating):
        worker.driver.hooks.append(FixedSlots(SLOTS))
    want = Replies(plain, PROMPTS, PARAMS)
    force_drafts(speculating, want.tokens, 0.7)
    got = Replies(speculating, PROMPTS, PARAMS)
    assert got.bits == want.bits and 0 < got.accepted < got.drafted


def test_experts_take_a_stacked_adapter_although_they_are_stored_one_by_one(experts):
    worker = start_worker(experts, **WITH_SLOTS)
    layer = "model.layers.0.mlp.experts"
    assert f"{layer}.0.up_proj.weight" in worker.declaration.model.store.source.tensors
    a, b = (np.random.default_rng(0).normal(0, 0.3, size) for size in [(6, 4, 48), (6, 48, 4)])
    stacked = {f"{layer}.gate_up_proj": LoraWeights(a, b, 0.5)}
    one_by_one = {
        f"{layer}.{expert}.{module}": LoraWeights(a[expert], half, 0.5)
        for expert in range(6)
        for module, half in zip(["gate_proj", "up_proj"], np.split(b[expert], 2), strict=True)
    }
    fill_slots([worker], [stacked, one_by_one])
    first, second, base = logprobs_in_slots(worker, PROMPTS[:1] * 3, [1, 2, 0])
    assert first == second != base


def test_the_slots_count_in_the_memory_only_of_a_model_that_has_them(experts):
    def manifest(**settings):
        return start_worker(experts, **settings).declaration.manifest

    plain, adapted = manifest(), manifest(**WITH_SLOTS)
    assert not plain.local(AdapterSpec) and not plain.adapter_targets
    targets = [each for each in adapted.adapter_targets.values() if not each.experts]
    values = 2 * 32 * sum(each.inputs + each.outputs for each in targets)
    assert adapted.workspace_bytes - plain.workspace_bytes > 2 * values

    few = manifest(**WITH_SLOTS, lora_target_modules=["v_proj", "lm_head"])
    layers = [f"model.layers.{index}.self_attn.v_proj" for index in range(2)]
    assert list(few.adapter_targets) == [*layers, "lm_head"]
    assert few.adapter_bytes < adapted.adapter_bytes / 5
