"""What Qwen3.8-Flash-Next has beyond the checks of every family: its n-gram table and MTP layer."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from stoker import SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.messages import Request, Submit
from stoker.contract.settings import Settings
from stoker.manifest.records import NgramTableSpec
from stoker.models.registry import read_config
from stoker.worker.doctor.run import declare_without_weights
from stoker.worker.speculation.draft_runner import ComputeDraftLogits
from support.checkpoints import qwen4, tiny
from support.checkpoints.editing import copy_model, edit_tensors
from support.checkpoints.oracle import oracle_logprobs
from support.checkpoints.towers import run_to_the_end
from support.files import CONFIGS, outside_file
from support.marks import full
from support.worker.drafts import force_drafts, watch_command
from support.worker.in_process import PARAMS, PROMPTS, Replies, start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads

NAME = "tiny-qwen4-exp"
TABLE = "model.language_model.layers.0.ple.ple_embedding"
FP32 = {"dtype": "float32", "max_num_batched_tokens": 24}
# N-grams end at the boundary token, which here comes first, alone, twice, and at a chunk's edge.
PROMPT = [
    tiny.END if place in (0, 9, 14, 15, 23, 48) else token
    for place, token in enumerate(random.Random(0).choices(range(250), k=60))
]
SHORT = [replace(each, max_tokens=14) for each in PARAMS]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen4")
    oracle = tiny.write_hybrid(folder, NAME)
    return folder, oracle, qwen4.add_mtp(folder, oracle)


@pytest.fixture
def own_copy(written, tmp_path):
    return copy_model(written[0], tmp_path), copy.deepcopy(written[1])


def worst_error(folder, oracle):
    worker = start_worker(folder, **FP32)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    worker.handle(Submit(Request(0, PROMPT, len(PROMPT), params, 1, [])))
    _, scores = run_to_the_end(worker)[0][0]
    want = oracle_logprobs(oracle, PROMPT[:-1])[range(len(PROMPT) - 1), PROMPT[1:]]
    return (torch.tensor([score.logprob for score in scores]) - want).abs().max()


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.bfloat16, full(torch.float16)], ids=str
)
def test_a_table_of_any_type_may_lie_in_several_files(own_copy, dtype):
    folder, oracle = own_copy
    qwen4.store_tables_as(folder, oracle, dtype)
    files = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
    shards = qwen4.table_shards(folder)
    edit_tensors(folder, dict.fromkeys(shards))
    for number in range(3):
        own = dict(list(shards.items())[number::3])
        save_file(own, folder / f"table-{number}.safetensors")
        files |= dict.fromkeys(own, f"table-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert worst_error(folder, oracle) < 1e-4


def test_a_table_may_be_one_tensor_without_the_constants_of_its_hash(own_copy):
    folder, oracle = own_copy
    stored = load_file(folder / "model.safetensors")
    changes = dict.fromkeys(name for name in stored if ".ple_embedding." in name)
    tables = {name: each for name, each in oracle.state_dict().items() if "ngram_embedding" in name}
    edit_tensors(folder, changes | tables)
    assert worst_error(folder, oracle) < 1e-4


def test_stored_constants_overrule_the_config(own_copy):
    folder, oracle = own_copy
    buffers = dict(oracle.get_submodule(TABLE).named_buffers(TABLE))
    for buffer in buffers.values():
        buffer.copy_(buffer.flip(0))
    edit_tensors(folder, buffers)
    assert worst_error(folder, oracle) < 1e-4


@pytest.mark.parametrize(
    "name, tensor, cause",
    [
        ("ngram_embedding.shard_4.weight", None, "missing.*shard_4"),
        ("ngram_embedding.shard_4.weight", torch.zeros(3, 5), "wrong shape.*shard_4"),
        ("ngram_embedding.weight_scale", torch.ones(1), "not used.*weight_scale"),
        ("ngram_heads_offsets", torch.full((6,), 600), "ngram_heads_offsets.*do not fit"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(own_copy, name, tensor, cause):
    folder, _ = own_copy
    edit_tensors(folder, {f"{TABLE}.{name}": tensor})
    with pytest.raises(StartupError, match=cause):
        start_worker(folder)


def test_a_huge_table_is_neither_read_nor_counted(own_copy):
    """The table is a hole of 240 GB in a sparse file, which reads as zeros."""
    folder, _ = own_copy
    small = start_worker(folder).declaration.manifest.weight_bytes
    stored = load_file(folder / "model.safetensors")
    edit_tensors(folder, dict.fromkeys(name for name in stored if ".ple_embedding." in name))
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["ngram_vocab_size_base"] = 10**9
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "alone.json").write_text(json.dumps(config))
    manifest = declare_without_weights(Settings(model=folder / "alone.json"), 0).manifest
    header, end = {}, 0
    for table in manifest.local(NgramTableSpec):
        for name, rows in table.shards:
            name = name.replace("model.", "model.language_model.")
            offsets = [end, end := end + 4 * rows * table.width]
            header[name] = {"dtype": "F32", "shape": [rows, table.width], "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "table.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    files = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
    files |= dict.fromkeys(header, "table.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    before = resident_bytes()
    worker = start_worker(folder)
    assert len(Replies(worker, PROMPTS[:1], SHORT).tokens[0]) == 14
    assert worker.declaration.manifest.weight_bytes == small
    assert end > 2e11 and resident_bytes() - before < 256 << 20
    (folder / "table.safetensors").unlink()


def test_the_real_config_has_the_published_table():
    path = outside_file("reference/configs/families/Qwen3.8-Flash-Next-NVFP4.json")
    settings = Settings(model=path, hf_overrides={"quantization_config": None})
    (table,) = declare_without_weights(settings, 0).manifest.local(NgramTableSpec)
    assert table.name.endswith(".layers.1.ple.ple_embedding") and table.width == 160
    assert [rows for _, rows in table.shards] == [2_500_012] * 128


def test_steps_do_not_overlap_and_dummy_weights_run(written):
    folder = written[0]
    want = Replies(start_worker(folder), params=SHORT)
    worker = start_worker(folder)
    worker.ops.asynchronous = True
    assert Replies(worker, params=SHORT).bits == want.bits
    assert all(Replies(start_worker(folder, load_format="dummy"), params=SHORT).tokens)


@pytest.mark.parametrize("layout", ["tp=1", full("tp=4 dcp=2")])
def test_the_mtp_layer_matches_transformers(written, layout):
    """Over a prompt in chunks, accepted and rejected drafts, and a prefix from the cache."""
    folder, _, predict = written
    settings = FP32 | parallel_settings(layout)
    with ranks_in_threads(folder, **settings) as (plain, *_):
        want = Replies(plain, PROMPTS[:1], SHORT)
    config = {"method": "mtp", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    logits, seen = [], []
    with ranks_in_threads(folder, speculative_config=config, **settings) as (worker, *_):
        watch_command(worker, ComputeDraftLogits, lambda _, rows: logits.append(rows.copy()))
        network = worker.driver.hooks[0].network
        guess = network.guess

        def watched(*arguments):
            logits.clear()
            drafts = guess(*arguments)
            seen.extend((list(each.tokens), draft, logits[:]) for each, draft in drafts.items())
            return drafts

        network.guess = watched
        force_drafts(worker, want.tokens, 0.7)
        cold, warm = (Replies(worker, PROMPTS[:1], SHORT) for _ in range(2))
    assert cold.bits == warm.bits == want.bits and warm.cached[0] >= 32
    assert 0 < cold.accepted < cold.drafted
    for tokens, draft, rows in (seen[0], seen[3], seen[-3]):
        assert rows
        for depth, row in enumerate(rows):
            assert row[0] == pytest.approx(predict(tokens, draft[:depth]).numpy(), abs=2e-4)


def test_as_a_draft_model_for_itself_it_is_always_right(written):
    folder = written[0]
    config = {"model": str(folder), "num_speculative_tokens": 5}
    worker = start_worker(folder, config | {"enable_adaptive_verification": False})
    got = Replies(worker, params=[SamplingParams(max_tokens=25, temperature=0)] * 4)
    assert got.accepted == got.drafted > 60


@pytest.mark.parametrize(
    "changes",
    [
        {"indexer_kv_heads": 2},
        {"indexer_compress_ratio": 7},
        {"indexer_budget": None},
        {"indexer_head_dim": 8},
        {"hc_count": 1},
        {"ple_layer_ids": [5]},
        {"ple_embed_dim": 31},
        {"ngram_size": 1},
        {"eos_token_id": None},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_field_that_does_not_fit_is_refused_by_name(tmp_path, changes):
    config = json.loads((CONFIGS / f"{NAME}.json").read_text())
    config["text_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"config.json: .*{next(iter(changes))}"):
        read_config(tmp_path)
