"""A quantised GGUF in every place that takes a model, against its decoded safetensors twin."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest

from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.lora.base import why_another_base
from stoker.models.gguf.registry import known_families
from stoker.models.registry import read_config
from stoker.models.resolve import resolve
from stoker.worker.doctor.run import declare_without_weights
from stoker.worker.lora.names import ModuleNames
from stoker.worker.model.checkpoint import open_checkpoint
from stoker.worker.startup.declaration import declare
from support.checkpoints.editing import copy_model
from support.commands import plan_facts, stoker
from support.gguf import tiny
from support.gguf.twins import assert_twins, logprobs, logprobs_of
from support.gguf.writing import write_gguf
from support.marks import full
from support.worker.in_process import Replies, start_worker
from support.worker.ranks import ranks_in_threads

# This bounds the median error in nats. The integer kernels round activations to 8 bits.
ROUNDED_ACTIVATIONS = 0.025


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return tiny.write_granite_moe(tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="module")
def stored():
    return tiny.llama_tensors()[0]


def find(path, **settings):
    return resolve(Settings(model=str(path), **settings), needs_tokenizer=False)


@pytest.mark.parametrize("model", ["llama", "moe"])
def test_a_file_gives_its_twins_answers(request, model):
    path, twin = request.getfixturevalue(model)
    assert_twins(path, twin, backend="torch")
    assert np.median(np.abs(logprobs(path) - logprobs(twin))) < ROUNDED_ACTIVATIONS


@pytest.mark.parametrize("model", ["llama", full("moe")])
def test_two_ranks_give_the_answers_of_one(request, model):
    path, _ = request.getfixturevalue(model)
    alone = logprobs(path)
    with ranks_in_threads(path, tensor_parallel_size=2, dtype="float32") as (worker, _):
        assert np.median(np.abs(logprobs_of(worker) - alone)) < 1e-3


def test_splits_give_the_bits_of_the_whole_file(llama, stored, tmp_path):
    write_gguf(tmp_path / "m.gguf", "llama", tiny.METADATA, stored, split_max_tensors=5)
    np.testing.assert_array_equal(logprobs(tmp_path), logprobs(llama[0]))


def test_rope_freqs_stand_for_llama_3s_scaling(llama, stored, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    twin = copy_model(llama[1], tmp_path / "twin", rope_scaling=scaling)
    scaled = np.array(read_config(twin).rope.frequencies())
    divisors = np.array(read_config(llama[1]).rope.frequencies()) / scaled
    tensors = stored | {"rope_freqs.weight": divisors.astype(np.float32)}
    path = write_gguf(tmp_path / "m.gguf", "llama", tiny.METADATA, tensors)
    assert divisors.max() == pytest.approx(8)
    np.testing.assert_allclose(read_config(find(path)).rope.frequencies(), scaled, rtol=1e-6)


@pytest.mark.parametrize(("stated", "amplitude"), [(1.5, 1.5), (0.878, 1 + 0.1 * np.log(4))])
def test_yarns_stated_factor_counts_only_if_it_is_transformers_own(
    stored, tmp_path, stated, amplitude
):
    yarn = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": stated}
    metadata = tiny.METADATA | {f"rope.scaling.{key}": value for key, value in yarn.items()}
    path = write_gguf(tmp_path / "m.gguf", "llama", metadata, stored)
    assert read_config(find(path)).rope.amplitude() == pytest.approx(amplitude)


def test_overrides_apply_and_no_file_beside_it_is_read(llama, tmp_path):
    path = tmp_path / "m.gguf"
    path.symlink_to(llama[0])
    for name in ("config.json", "generation_config.json", "modules.json"):
        (tmp_path / name).write_text("another model's")
    files = find(path, hf_overrides={"rope_theta": 50.0, "max_position_embeddings": 99})
    assert (read_config(files).rope.rope_theta, read_config(files).context_limit) == (50, 99)
    assert files.generation_config() == {}


def test_a_config_from_elsewhere_replaces_the_metadata(llama, tmp_path):
    path, twin = llama
    changes = {"model_type": "mistral", "sliding_window": 20}
    windowed = copy_model(twin, tmp_path / "windowed", **changes)
    config = copy_model(windowed, tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    (config / "generation_config.json").write_text(json.dumps({"top_k": 3}))
    found = logprobs(path, hf_config_path=str(config), backend="torch")
    np.testing.assert_allclose(found, logprobs(windowed, backend="torch"), atol=2e-4)
    assert find(path, hf_config_path=str(config)).generation_config() == {"top_k": 3}
    assert find(twin, hf_config_path=str(windowed)).config["sliding_window"] == 20


def test_an_adapter_for_mistral_may_serve_on_a_file_that_says_llama(llama, tmp_path):
    path, twin = llama
    mistral, qwen = (
        str(copy_model(twin, tmp_path / name, model_type=name)) for name in ("mistral", "qwen2")
    )
    assert why_another_base(mistral, find(path).config, None) is None
    with_tower = {"model_type": "mistral3", "text_config": find(path).config}
    assert why_another_base(mistral, with_tower, None) is None
    assert "another base" in why_another_base(qwen, find(path).config, None)
    assert "another base" in why_another_base(mistral, find(twin).config, None)


def test_an_adapter_may_name_the_tower_that_a_file_was_parted_from(llama):
    def is_ignored(model, module):
        return ModuleNames(start_worker(model).declaration.model, max_rank=8).is_unused(module)

    in_tower = "model.vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"
    assert is_ignored(llama[0], in_tower)
    assert not is_ignored(llama[0], "model.layers.1.self_attn.q_proj")
    assert not is_ignored(llama[1], in_tower)


@pytest.mark.parametrize(
    ("architecture", "stated", "absent"),
    [("llama", ["q", "k", "v"], ["output"]), ("qwen2", [], ["q", "k", "v"])],
)
def test_a_bias_that_llama_cpp_does_without_is_zero(stored, tmp_path, architecture, stated, absent):
    def biases(modules, value):
        sizes = {each: len(stored[f"blk.0.attn_{each}.weight"].data) for each in modules}
        return {f"blk.0.attn_{each}.bias": np.full(sizes[each], value, "f4") for each in modules}

    tensors = stored | biases(stated, 0.5)
    lacking = write_gguf(tmp_path / "lacking.gguf", architecture, tiny.METADATA, tensors)
    whole = tensors | biases(absent, 0)
    whole = write_gguf(tmp_path / "whole.gguf", architecture, tiny.METADATA, whole)
    np.testing.assert_array_equal(logprobs(lacking), logprobs(whole))


def test_the_experts_tensors_give_their_width_and_check_their_number(stored, tmp_path):
    stack = np.zeros((4, tiny.HIDDEN, 32), np.float32)
    tensors = stored | {"blk.0.ffn_down_exps.weight": stack}
    metadata = tiny.METADATA | {"expert_count": 4, "expert_used_count": 2}
    del metadata["feed_forward_length"]
    path = write_gguf(tmp_path / "m.gguf", "qwen3moe", metadata, tensors)
    assert find(path).config["moe_intermediate_size"] == 32
    path = write_gguf(tmp_path / "n.gguf", "qwen3moe", metadata | {"expert_count": 4096}, tensors)
    with pytest.raises(StartupError, match="states 4096 experts, but its tensors have 4"):
        find(path)


def test_rope_freqs_must_cover_the_head(stored, tmp_path):
    tensors = stored | {"rope_freqs.weight": np.ones(3, np.float32)}
    with pytest.raises(StartupError, match="rope_freqs needs 32 entries, not 3"):
        find(write_gguf(tmp_path / "m.gguf", "llama", tiny.METADATA, tensors))


def test_a_gguf_drafts_for_another_model(llama):
    path, twin = llama
    config = {"method": "draft_model", "model": str(path), "num_speculative_tokens": 3}
    asked = [[5, 6, 7]], [SamplingParams(temperature=0, max_tokens=12)]
    drafted = Replies(start_worker(twin, config), *asked)
    assert drafted.tokens == Replies(start_worker(twin), *asked).tokens
    assert drafted.accepted > 0


def test_plan_doctor_and_random_weights_have_the_files_formats(llama):
    path, twin = llama
    settings = Settings(model=str(path), backend="native")
    files = find(path)
    loaded = declare(settings, open_checkpoint(read_config(files), files), 0)
    assert "int6" in loaded.weight_formats
    assert declare_without_weights(settings, 0).weight_formats == loaded.weight_formats
    assert np.isfinite(logprobs(path, load_format="dummy")).all()
    planned = plan_facts(path, f"--tokenizer {twin}")
    assert planned["weight_bytes_per_rank"] < plan_facts(twin)["weight_bytes_per_rank"] / 2


def test_the_python_api_takes_a_file_as_vllms_users_name_it(llama):
    path, twin = llama
    flags = {"tokenizer": str(twin), "load_format": "gguf", "quantization": "gguf"}
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    with LLM(model=str(path), max_model_len=256, **flags) as llm:
        (result,) = llm.generate("Hello", params, use_tqdm=False)
        expected = Replies(start_worker(path), [result.prompt_token_ids], [params]).tokens
        assert [result.outputs[0].token_ids] == expected


def test_the_front_reads_a_file_without_numpy_and_other_models_import_none_of_this(llama):
    program = (
        "import sys\n"
        "from stoker.contract.settings import Settings\n"
        "from stoker.models.resolve import resolve\n"
        "resolve(Settings(model=sys.argv[2]))\n"
        "assert not [name for name in sys.modules if 'gguf' in name]\n"
        "assert resolve(Settings(model=sys.argv[1]), needs_tokenizer=False).gguf\n"
        "assert not {'numpy', 'gguf'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-c", program, *llama], check=True)


@pytest.mark.parametrize(
    ("architecture", "metadata", "dropped", "message"),
    [
        ("falcon", {}, "", "the architecture 'falcon' is not supported in a GGUF; these are: "),
        ("clip", {}, "", "is a vision tower"),
        ("llama", {"general.type": "adapter"}, "", "is a LoRA adapter"),
        ("llama", {"prism.hadamard.version": 1}, "", "its weights are rotated"),
        ("llama", {"expert_count": 8}, "", "Mixtral"),
        ("llama", {"block_count": 2**31}, "", "states 2147483648 layers, but has 12 tensors"),
        ("llama", {"embedding_length": 2**30}, "", "token_embd.weight does not fit the metadata"),
        ("llama", {"attention.key_length": 2**30}, "", "heads cannot be 1073741824 wide"),
        ("llama", {"attention.head_count": "many"}, "", "llama.attention.head_count: Expected"),
        ("llama", {"rope.freq_base": float("nan")}, "", "llama.rope.freq_base is nan"),
        ("llama", {}, "token_embd.weight", "lacks the matrix token_embd.weight"),
        ("llama", {}, "blk.0.ffn_up.weight", "match the model's config; missing: .*0.mlp.up_proj"),
    ],
)
def test_a_file_that_is_no_servable_model_is_refused_before_loading(
    stored, tmp_path, architecture, metadata, dropped, message
):
    tensors = {name: each for name, each in stored.items() if name != dropped}
    path = write_gguf(tmp_path / "m.gguf", architecture, tiny.METADATA | metadata, tensors)
    with pytest.raises(StartupError, match=message):
        start_worker(path)


@pytest.mark.parametrize("rounds", [60, full(3000)])
def test_any_metadata_gives_a_model_or_one_line(stored, tmp_path, rounds):
    chance = random.Random(0)
    keys = [*tiny.METADATA, "attention.key_length", "attention.sliding_window", "expert_count"]
    keys += ["rope.dimension_count", "rope.scaling.factor", "rope.scaling.type"]
    keys += ["nextn_predict_layers", "attention.sliding_window_pattern", "attention.scale"]
    values = [0, 1, 3, 64, 2**20, 2**31, -1, 0.5, 1e30, float("inf"), "yarn", True, [2], [0, 0]]
    architectures = [name for name, _ in known_families()]
    for number in range(rounds):
        changes = {key: chance.choice(values) for key in chance.sample(keys, chance.randint(1, 3))}
        metadata = tiny.METADATA | {"expert_count": 0, "expert_used_count": 1} | changes
        path = tmp_path / f"{number}.gguf"
        write_gguf(path, chance.choice(architectures), metadata, stored)
        try:
            files = find(path)
            checkpoint = open_checkpoint(read_config(files), files)
            declare(Settings(model="", backend="native"), checkpoint, 0).model.check()
        except StartupError as error:
            assert len(str(error).splitlines()) == 1
        path.unlink()


@pytest.mark.full
@pytest.mark.parametrize("command", ["serve", "plan", "doctor"])
def test_each_command_gives_a_truncated_file_one_line(llama, tmp_path, command):
    path = tmp_path / "m.gguf"
    path.write_bytes(llama[0].read_bytes()[:-999])
    flags = ["--port", "0"] if command == "serve" else []
    (line,) = stoker(command, path, *flags, status=1).stderr.splitlines()
    assert f"{path} is truncated" in line
