"""`stoker plan`, against `serve`, real checkpoints and the log of a real deployment."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from stoker.contract.errors import StartupError, size_text
from stoker.planner import command as plan
from stoker.weights.inferred import InferredQuantisation
from support.checkpoints.editing import copy_model, edit_tensors
from support.checkpoints.quantised import write_sparse_shards
from support.checkpoints.real_layout import exl3, int4, pack_experts
from support.checkpoints.tiny import write_hybrid, write_tokenizer
from support.commands import plan_facts, stoker
from support.files import CONFIGS, SMOL, downloaded, outside_file
from support.http.server import serve
from support.processes import children

GLM = "reference/configs/glm-5.3-flash-exl3-4bpw"
LINE_A = "-tp 2 --enable-expert-parallel --kv-cache-dtype fp8_ds_mla --device-memory 95GiB"
GIB = 2**30


def test_the_real_deployments_weights_from_its_config_alone():
    words = ["plan", outside_file(f"{GLM}.config.json"), *LINE_A.split()]
    found = json.loads(stoker(*words, "--json").stdout)
    assert found["weight_bytes_per_rank"] == pytest.approx(80.58 * GIB, rel=0.05)
    assert found["fits"] and "routed experts are 4-bit exl3" in found["assumed"]
    shown = stoker(*words).stdout
    assert f"{found['weight_bytes_per_rank'] / GIB:.2f} GiB" in shown and "assuming" in shown


@pytest.mark.full
def test_the_real_headers_give_what_was_assumed(tmp_path):
    shutil.copyfile(outside_file(f"{GLM}.config.json"), tmp_path / "config.json")
    assumed = plan_facts(tmp_path, LINE_A)
    write_sparse_shards(tmp_path, json.loads(outside_file(f"{GLM}.tensors.json").read_text()))
    write_tokenizer(tmp_path)
    read = plan_facts(tmp_path, LINE_A)
    assert assumed["assumed"] and not read["assumed"] and read["ranks"] == assumed["ranks"]


@pytest.mark.parametrize(
    "name, pack",
    [pytest.param("small-glm5-next", exl3, marks=pytest.mark.full), ("small-qwen3-next", int4)],
)
def test_a_packed_hybrid_is_planned_as_it_is_served(tmp_path, name, pack):
    write_hybrid(folder := tmp_path / "model", name, dtype=torch.bfloat16)
    pack_experts(folder, pack)
    line = "--kv-cache-memory-bytes 8M --max-num-seqs 3 --kv-cache-dtype fp8"
    found = plan_facts(folder, line)
    (rank,) = found["ranks"]
    with serve(folder, *line.split()) as server:
        assert f", {size_text(rank['weights'])} of {found['formats']} weights" in server.log
        assert f"{size_text(rank['cache'])} for {found['cache_tokens']} tokens" in server.log
        assert f"State: {size_text(rank['state'] / 3)} for each of 3 " in server.log

    shutil.copyfile(folder / "config.json", tmp_path / "alone.json")
    for layout in ("", "-tp 2 -ep", "-pp 2"):
        read, assumed = (
            plan_facts(each, layout)["ranks"] for each in (folder, tmp_path / "alone.json")
        )
        weights = [rank["weights"] for rank in read]
        assert [rank["weights"] for rank in assumed] == pytest.approx(weights, rel=0.02)

    # One expert may be stored in another format than the rest, and one may be incomplete.
    stored, plain = (
        load_file(each / "model.safetensors") for each in (folder, folder / "unpacked")
    )
    name = max(name for name in plain if ".experts." in name)
    packed = dict.fromkeys(each for each in stored if each.startswith(name.removesuffix("weight")))
    edit_tensors(folder, packed | {name: plain[name]})
    assert plan_facts(folder, line)["weight_bytes_per_rank"] > rank["weights"] + plain[name].numel()
    edit_tensors(folder, {name: None})
    with pytest.raises(StartupError, match=f"missing: {name}"):
        plan_facts(folder)


@pytest.mark.full
@pytest.mark.parametrize("line", ["", "--quantization int4"])
def test_the_worker_takes_the_memory_that_was_planned(tiny, line):
    def resident(model):
        with serve(model, "--kv-cache-memory-bytes", "1M", *line.split()) as server:
            status = Path(f"/proc/{children(server.process.pid)[0]}/status").read_text()
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", status)[1])

    model = downloaded("HuggingFaceTB/SmolLM2-360M-Instruct")
    planned, used = (
        plan_facts(model, line)["ranks"][0]["resident_weights"],
        resident(model) - resident(tiny),
    )
    print(f"planned {size_text(planned)}, used {size_text(used)}")
    assert planned == pytest.approx(used, rel=0.05)


@pytest.mark.parametrize(
    "line, wanted",
    [
        ("--device-memory 2.5GiB --max-model-len 32k", ["--max-model-len", "fp8", "-size 2"]),
        ("--device-memory 2GiB --kv-cache-memory-bytes 2G", ["(without --kv-cache-memory-bytes)"]),
        ("--device-memory 1.1GiB --max-model-len 32k", ["--quantization int"]),
    ],
)
def test_every_suggested_setting_fits(tmp_path, line, wanted):
    config = {"model_type": "llama", "vocab_size": 1024, "max_position_embeddings": 2**16}
    config |= {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 10}
    (path := tmp_path / "any.json").write_text(json.dumps(config | {"num_attention_heads": 8}))
    found = plan_facts(path, line)
    assert not found["fits"] and found["full_length_requests"] == 0
    assert all(word in " ".join(found["settings_that_fit"]) for word in wanted)
    for words in found["settings_that_fit"]:
        again = line.partition(" --kv")[0] if "without" in words else f"{line} {words}"
        assert plan_facts(path, again)["fits"]
        if longest := re.search(r"--max-model-len (\d+)", words):
            assert not plan_facts(path, f"{again} --max-model-len {int(longest[1]) + 16}")["fits"]


def test_the_total_has_bfloat16_as_the_cpu_holds_it(tmp_path):
    config = {"model_type": "llama", "vocab_size": 1024, "hidden_size": 1024}
    config |= {"intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 8}
    (path := tmp_path / "any.json").write_text(json.dumps(config))
    stored = 2 * 1024 * (2 * 1024 + 4 * (4 * 1024 + 3 * 4096))
    draft = f"-sc.model {path}"  # it has no weights to download
    for line, count, bits in (("", 1, 12), (draft, 2, 12), ("--device-memory 8G", 1, 16)):
        found = plan_facts(path, f"--kv-cache-memory-bytes 8M {line}")
        (rank,), shown = found["ranks"], "\n".join(plan._lines(found))
        logged, resident = found["weight_bytes_per_rank"], found["resident_weight_bytes_per_rank"]
        assert logged == pytest.approx(count * stored, rel=0.001)
        assert resident == pytest.approx(logged * bits / 16, rel=0.02)
        assert rank["total"] == resident + rank["cache"] + rank["workspace"]
        assert re.search(f"^0 +{size_text(resident)} ", shown, re.MULTILINE)
        assert (f"{size_text(logged)} at 16 bits" in shown) == (bits == 12)


def test_the_decode_ceiling_counts_what_a_token_reads(tmp_path):
    config = {"model_type": "qwen3_moe", "vocab_size": 4096, "hidden_size": 1024, "head_dim": 128}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 8}
    config |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    (path := tmp_path / "moe.json").write_text(json.dumps(config))
    read = 2 * 1024 * (4096 + 2 * (4 * 1024 + 16 + 2 * 3 * 512))  # no table, and two experts
    for layout, share in (("", 1), ("-pp 2", 1), ("-tp 2", 0.5), ("-tp 2 -ep", 0.5)):
        found = plan_facts(path, f"--device-memory 8GB --memory-bandwidth 1.5TB/s {layout}")
        assert found["decode_tokens_per_second"] == pytest.approx(1.5e12 / (read * share), rel=0.01)


@pytest.mark.parametrize(
    "stated, packed",
    [
        ({"quant_method": "awq", "modules_to_not_convert": ["self_attn"]}, ["up"]),
        ({"quant_method": "gptq", "dynamic": {"-:.*mlp.*": {}}}, ["q"]),
        ({"quant_method": "fp8", "ignored_layers": ["model.language_model.layers.1.mlp"]}, ["q"]),
        ({"quant_method": "exl3", "bits": 3.5}, ["q", "up", "head"]),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, ["up"]),
        ({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*.1.mlp*"]}}, ["q"]),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "backbone.layers.1.self_attn": {"quant_algo": "FP8"},
                    "lm_head": {"quant_algo": "NVFP4"},
                },
            },
            ["q", "head"],
        ),
        (
            {
                "quant_method": "auto-round",
                "extra_config": {"q_pro.*": {"bits": 16}, "lm_head": {}},
            },
            ["up", "head"],
        ),
    ],
)
def test_which_modules_are_assumed_to_be_packed(stated, packed):
    layer, assumed = "model.layers.1.", InferredQuantisation({"quantization_config": stated})
    names = {"q": f"{layer}self_attn.q_proj", "up": f"{layer}mlp.up_proj", "head": "lm_head"}
    names |= {"router": f"{layer}mlp.gate", "tower": "model.visual.blocks.0.mlp.up_proj"}
    tensors = {k: assumed.quantised_tensors(f"{n}.weight", (128, 128)) for k, n in names.items()}
    assert [key for key, found in tensors.items() if found] == packed


@pytest.mark.full
def test_a_hub_model_is_planned_from_its_headers_without_its_weights(tmp_path):
    here = plan_facts(downloaded(SMOL))
    found = json.loads(stoker("plan", SMOL, "--download-dir", tmp_path, "--json").stdout)
    assert not found["assumed"] and found["weight_bytes_per_rank"] == here["weight_bytes_per_rank"]
    words = ["plan", SMOL, "-sc.model", SMOL, "--download-dir", tmp_path, "--json"]
    drafting = json.loads(stoker(*words).stdout)
    assert drafting["weight_bytes_per_rank"] == 2 * here["weight_bytes_per_rank"]
    files = tmp_path.glob("*/blobs/*")
    tokenizer = downloaded(SMOL) / "tokenizer.json"  # which the plan checks
    assert sum(path.stat().st_size for path in files) - tokenizer.stat().st_size < 2**20


def test_mistakes_name_the_users_file(tmp_path):
    text = (CONFIGS / "tiny-qwen3-next.json").read_text()
    (path := tmp_path / "mine.json").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert plan_facts(path)["fits"]
    with pytest.raises(StartupError, match="these sizes work"):
        plan_facts(path, "-tp 7")
    with pytest.raises(StartupError, match=f"^{path}: .*hidden_size"):
        plan_facts(path, "--hf-overrides.hidden_size wide")
    (tmp_path / "config.json").write_text(text)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(StartupError, match=r"draft_model: .* Git LFS pointer"):
        plan_facts(path, f"-sc.model {tmp_path}")
    path.write_text(text.replace(",", "", 1))
    assert re.search(r"mine.json, line \d+: not valid", stoker("plan", path, status=1).stderr)
    assert "add a unit" in stoker("plan", path, "--device-memory", 95, status=2).stderr


@pytest.mark.parametrize(
    "line, cause",
    [
        ("--tool-call-parser hermez", "hermez"),
        ("--reasoning-parser deep", "deep"),
        ("--chat-template /no/such.jinja", "/no/such.jinja"),
        ("--chat-template '{% if %}'", "--chat-template, line 1"),
        ("--generation-config /no/such/folder", "generation_config.json"),
        ("--override-generation-config.top_p 7", "top_p"),
        ("--tokenizer /no/such/folder", "no folder"),
        ("--allowed-local-media-path /no/such/folder", "is not a folder"),
        ("--ssl-certfile /no/such.pem", "--ssl-certfile"),
        ("--port 70000", "--port"),
        ("--backend torch --enable-step-profile", "needs --backend native"),
    ],
)
def test_a_flag_that_serve_refuses_is_refused_even_for_a_config_alone(tiny, line, cause):
    for model in (tiny, CONFIGS / "tiny-glm5-next.json"):
        with pytest.raises(StartupError, match=cause):
            plan_facts(model, line)


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "not a valid tokenizer"),
        ("generation_config.json", '{"top_p": 7}', "generation_config.json: top_p"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id"),
        ("chat_template.jinja", "\n{% if %}", "line 2"),
    ],
)
def test_a_file_that_serve_refuses_is_refused_unless_the_config_is_alone(
    tiny, tmp_path, name, content, cause
):
    folder = copy_model(tiny, tmp_path)
    (folder / name).write_text(content) if content else (folder / name).unlink()
    with pytest.raises(StartupError, match=cause):
        plan_facts(folder)
    alone = shutil.copyfile(folder / "config.json", folder / "alone.json")
    assert plan_facts(alone, "--tool-call-parser hermes --chat-template '{{ messages }}'")["fits"]
