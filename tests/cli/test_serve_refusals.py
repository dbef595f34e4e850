"""Whatever rules out serving is said in one line, before any weight loads."""

import re
import socket
import subprocess
import sys

import pytest
import torch

from stoker.cli.serve import _bind
from stoker.contract.errors import StartupError
from support.checkpoints.editing import copy_model, copy_with_tensors
from support.checkpoints.tiny import TINY_PAGE_BYTES, write_model
from support.http.server import serve
from support.marks import full
from support.worker.in_process import start_worker


def refusal(*words):
    command = [sys.executable, "-m", "stoker", "serve", "--port", "0", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode in (1, 2)
    (line,) = (done.stdout + done.stderr).splitlines()
    return line


def refusal_in_process(folder):
    with pytest.raises(StartupError) as caught:
        start_worker(folder)
    (line,) = str(caught.value).splitlines()
    return line


# Starting the command takes a second, so by default it is given only one fault of each kind.
either_way = pytest.mark.parametrize("refuse", [refusal_in_process, full(refusal)])


def test_the_command_passes_on_a_fault_of_the_config_of_a_shard_and_of_a_tensor(tiny, tmp_path):
    assert "gelu" in refusal(copy_model(tiny, tmp_path / "config", hidden_act="gelu"))
    folder = copy_with_tensors(tiny, tmp_path / "tensors", {"lm_head.weight": None})
    assert "missing: lm_head.weight" in refusal(folder)
    (folder / "model.safetensors").write_bytes(b"")
    assert re.search("model.safetensors.*truncated", refusal(folder))


@pytest.mark.parametrize(
    "changes, cause",
    [
        (
            {"architectures": ["MambaForCausalLM"]},
            "MambaForCausalLM.*not supported.*LlamaForCausalLM",
        ),
        ({"architectures": ["MistralForCausalLM"], "sliding_window": -1}, "sliding_window"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "multiple"),
        ({"num_hidden_layers": 3}, r"missing: model\.layers\.2\..* and 5 more"),
        ({"num_hidden_layers": 1}, r"not used.*model\.layers\.1\."),
        ({"intermediate_size": 80}, r"wrong shape.*\[72, 48\], expected \[80, 48\]"),
    ],
    ids=lambda value: str(value)[:30],
)
@either_way
def test_a_config_that_cannot_be_served(tiny, tmp_path, changes, cause, refuse):
    assert re.search(cause, refuse(copy_model(tiny, tmp_path, **changes)))


@pytest.mark.parametrize(
    "damage, cause",
    [
        (None, "is missing"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:8] + b"?" + data[9:], "damaged header"),
        (lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        (lambda data: b"version 1\noid sha256:0\n", "Git LFS"),
    ],
)
@either_way
def test_a_damaged_shard_is_named(tmp_path, damage, cause, refuse):
    write_model(tmp_path, save={"max_shard_size": "60KB"})
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(damage(shard.read_bytes())) if damage else shard.unlink()
    line = refuse(tmp_path)
    assert shard.name in line and cause in line


@pytest.mark.parametrize(
    "name, tensor",
    [
        ("model.layers.0.mlp.up_proj.weight_scale", torch.ones(1)),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(48)),
        ("model.layers.0.mlp.up_proj.weight", torch.ones(72, 48, dtype=torch.int8)),
        ("lm_head.weight", None),
    ],
)
@either_way
def test_every_tensor_is_accounted_for(tiny, tmp_path, name, tensor, refuse):
    assert name in refuse(copy_with_tensors(tiny, tmp_path, {name: tensor}))


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("config.json", '{\n"a": }', "config.json, line 2"),
        ("config.json", None, "config.json: No such file"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "not a valid tokenizer"),
        ("generation_config.json", '{"top_p": 7}', "generation_config.json: top_p"),
        ("chat_template.jinja", "\n{% if %}", "line 2"),
    ],
)
def test_a_broken_text_file_is_named(tiny, tmp_path, name, content, cause):
    path = copy_model(tiny, tmp_path) / name
    path.write_text(content) if content else path.unlink()
    assert cause in refusal(path.parent)


def test_a_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is already in use" in refusal(tiny, "--port", port)


def test_a_port_is_held_while_loading_and_free_straight_after_a_stop(tiny):
    with _bind("127.0.0.1", 0) as loading:
        port = loading.getsockname()[1]
        assert "already in use" in refusal(tiny, "--port", port)
    for _ in range(2):
        with serve(tiny, "--port", port) as server:
            assert server.http.get("/health", headers={"connection": "close"}).status_code == 200


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--dtype", "int3"], "--dtype must be one of"),
        (["--max-num-seqs", "0"], "--max-num-seqs must be"),
        (["--max-model-len", "lots"], "--max-model-len"),
        (["--max-model-len", "64K"], "65536 is more than the model's 32768"),
        (["--port", "70000"], "--port"),
        (["--kv-cache-memory-bytes", "1"], f"--kv-cache-memory-bytes {TINY_PAGE_BYTES}"),
        (["--kv-cache-memory-bytes", "900T"], "is free beside the weights"),
        (
            ["--kv-cache-memory-bytes", 10 * TINY_PAGE_BYTES, "--max-model-len", "161"],
            "--max-model-len 160",
        ),
        (["--generation-config", "/no/such/folder"], "generation_config.json"),
    ],
)
def test_a_bad_flag(tiny, flags, cause):
    assert cause in refusal(tiny, *flags)


def test_a_folder_that_is_not_there(tmp_path):
    assert "no folder" in refusal(tmp_path / "absent")
