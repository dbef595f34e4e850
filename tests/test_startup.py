"""Whatever rules out serving is said in one line, before any weight loads."""

import argparse
import codecs
import json
import os
import re
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from stoker import LLM, SamplingParams
from stoker.cli.args.parser import amount
from stoker.cli.serve import _bind
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.models.config import read_config
from stoker.models.decoder import Decoder
from stoker.weights.blueprint import Blueprint
from stoker.weights.checkpoint import read_headers
from stoker.worker.startup.machine import free_memory, thread_count
from stoker.worker.startup.sizing import choose_sizes
from support import TEMPLATE, copy_model, edit_tensors, serve, write_model

PAGE_BYTES = 16 * 2 * 2 * 2 * 16 * 2  # tokens, layers, keys and values, heads, padded width, bf16


def refusal(*words):
    command = [sys.executable, "-m", "stoker", "serve", "--port", "0", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode in (1, 2)
    (line,) = (done.stdout + done.stderr).splitlines()
    return line


@pytest.mark.parametrize(
    "changes, cause",
    [
        (
            {"architectures": ["MambaForCausalLM"]},
            "MambaForCausalLM.*not supported.*LlamaForCausalLM",
        ),
        (
            {"architectures": ["MistralForCausalLM"], "sliding_window": 64},
            "sliding window.*-len 64",
        ),
        (
            {
                "architectures": ["Qwen3ForCausalLM"],
                "use_sliding_window": True,
                "max_window_layers": 1,
            },
            "sliding window",
        ),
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
def test_a_config_that_cannot_be_served(tiny, tmp_path, changes, cause):
    assert re.search(cause, refusal(copy_model(tiny, tmp_path, **changes)))


def test_a_context_inside_the_sliding_window_is_served(tiny, tmp_path):
    folder = copy_model(tiny, tmp_path, architectures=["MistralForCausalLM"], sliding_window=64)
    with LLM(folder, max_model_len=64) as llm:
        (result,) = llm.generate("a", SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 63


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
def test_a_damaged_shard_is_named(tmp_path, damage, cause):
    write_model(tmp_path, save={"max_shard_size": "60KB"})
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(damage(shard.read_bytes())) if damage else shard.unlink()
    line = refusal(tmp_path)
    assert shard.name in line and cause in line


def with_tensors(tiny, tmp_path, tensors, **config):
    folder = copy_model(tiny, tmp_path, **config)
    edit_tensors(folder, tensors)
    return folder


@pytest.mark.parametrize(
    "name, tensor",
    [
        ("model.layers.0.mlp.up_proj.weight_scale", torch.ones(1)),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(48)),
        ("model.layers.0.mlp.up_proj.weight", torch.ones(72, 48, dtype=torch.int8)),
        ("lm_head.weight", None),
    ],
)
def test_every_tensor_is_accounted_for(tiny, tmp_path, name, tensor):
    assert name in refusal(with_tensors(tiny, tmp_path, {name: tensor}))


def test_known_leftovers_are_skipped(tiny, tmp_path):
    leftover = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    with LLM(with_tensors(tiny, tmp_path, leftover)) as llm:
        assert llm.generate("a")[0].finished


@pytest.mark.parametrize("stored", ["table", "head", "both", "both, differing"])
def test_a_tied_head_is_shared_unless_the_stored_one_differs(tiny, tmp_path, stored):
    table = load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]
    head = table.clone()
    head[-1, -1] += "differing" in stored
    tensors = {"lm_head.weight": None if stored == "table" else head}
    tensors["model.embed_tokens.weight"] = None if stored == "head" else table
    folder = with_tensors(tiny, tmp_path, tensors, tie_word_embeddings=True)
    plan = Blueprint(read_headers(folder), "float32")
    model = Decoder(plan, read_config(folder))
    plan.check()
    assert (model.vocabulary.head is model.vocabulary.table) == ("differing" not in stored)


def test_rope_scaling_added_to_a_newer_config_keeps_its_base(tiny, tmp_path):
    added = {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 2}}
    rope = read_config(copy_model(tiny, tmp_path, **added)).rope
    assert (rope.rope_type, rope.rope_theta) == ("yarn", 1e6)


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_read_as_windows_saves_them(tiny, tmp_path, llm, encoding):
    folder = copy_model(tiny, tmp_path)
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
        path.write_bytes(("\n" + text + "\n\n").replace("\n", "\r\n").encode(encoding))
    (folder / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + TEMPLATE.encode() + b"\r\n")
    talk, greedy = [{"role": "user", "content": "é"}], SamplingParams(temperature=0)
    with LLM(folder, dtype="Float32") as other:
        assert other.chat(talk, greedy)[0].outputs == llm.chat(talk, greedy)[0].outputs


def test_a_config_edited_by_hand_reads_like_a_clean_one(tiny, tmp_path):
    edited = {"hidden_act": "SiLU", "max_position_embeddings": 32768.0, "hidden_size": "48"}
    assert read_config(copy_model(tiny, tmp_path, **edited, head_dim=None)) == read_config(tiny)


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
        (["--kv-cache-memory-bytes", "1"], f"--kv-cache-memory-bytes {PAGE_BYTES}"),
        (["--kv-cache-memory-bytes", "900T"], "is free beside the weights"),
        (
            ["--kv-cache-memory-bytes", 10 * PAGE_BYTES, "--max-model-len", "161"],
            "--max-model-len 160",
        ),
        (["--generation-config", "/no/such/folder"], "generation_config.json"),
    ],
)
def test_a_bad_flag(tiny, flags, cause):
    assert cause in refusal(tiny, *flags)


def test_a_folder_that_is_not_there(tmp_path):
    assert "no folder" in refusal(tmp_path / "absent")


def test_with_no_length_given_one_that_fits_is_picked_and_said(tiny):
    with serve(tiny, "--kv-cache-memory-bytes", 10 * PAGE_BYTES) as server:
        assert "max_model_len is 160, the most that fits" in server.log
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 160
        reply = server.post("/v1/completions", prompt="a", max_tokens=999, ignore_eos=True, n=2)
        assert reply["usage"]["completion_tokens"] == 2 * 159


def test_the_default_cache_is_half_of_what_is_left(tiny):
    config, plan = read_config(tiny), Blueprint(read_headers(tiny), "bfloat16")
    Decoder(plan, config)

    def sizes(free, **settings):
        return choose_sizes(Settings(model="", **settings), config, plan, free)

    assert sizes(2**31).pages - sizes(2**30).pages == 2**29 // PAGE_BYTES
    tight = 2**30 - (2 * sizes(2**30).pages - 100) * PAGE_BYTES  # leaves 100 or 101 pages
    assert sizes(tight) == (50, 800, 128)
    assert sizes(tight, max_model_len=1200) == (75, 1200, 128)
    with pytest.raises(StartupError, match=r"use --max-model-len 16(00|16)$"):
        sizes(tight, max_model_len=2000)
    with pytest.raises(StartupError, match=r"only 1\.0 KiB of memory is free"):
        sizes(1024)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "1000\n",
            "sys/fs/cgroup/pod/memory.current": "700\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 150\ninactive_file 50\n",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/hidden\n2:cpu,cpuacct:/hidden\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_are_respected(tmp_path, files, monkeypatch):
    monkeypatch.delenv("STOKER_THREADS", raising=False)
    for name, content in (files | {"proc/meminfo": "MemAvailable:  8 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (free_memory(tmp_path), thread_count(tmp_path)) == (500, 1)
    (tmp_path / "proc/self/cgroup").unlink()
    assert free_memory(tmp_path) == 8192


def test_amounts():
    texts = ["4096", "32k", "32K", "1.5M", "2GB", "2GiB", "2 gib"]
    assert list(map(amount, texts)) == [4096, 32000, 32768, 3 << 19, 2 * 10**9, 2 << 30, 2 << 30]
    for text in ("1.5", "-1", "k"):
        with pytest.raises(argparse.ArgumentTypeError):
            amount(text)


def test_a_share_of_memory_is_a_ceiling():
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < free_memory(ceiling=0.001) <= physical / 1000 < free_memory(ceiling=1)
