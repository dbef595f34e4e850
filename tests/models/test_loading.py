"""Configs and checkpoints that are odd but sound load as the usual ones do."""

import codecs
import json

import pytest
import torch
from safetensors.torch import load_file

from stoker import LLM, SamplingParams
from stoker.contract.settings import Settings
from stoker.models.registry import read_config
from stoker.worker.startup.declaration import declare
from support.checkpoints.editing import copy_model, copy_with_tensors
from support.checkpoints.tiny import TEMPLATE
from support.worker.declaring import read_checkpoint


@pytest.mark.parametrize("max_model_len", [64, 150])
def test_a_context_inside_or_past_the_sliding_window_is_served(tiny, tmp_path, max_model_len):
    folder = copy_model(tiny, tmp_path, architectures=["MistralForCausalLM"], sliding_window=64)
    with LLM(folder, max_model_len=max_model_len) as llm:
        (result,) = llm.generate("a", SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == max_model_len - 1


def test_known_leftovers_are_skipped(tiny, tmp_path):
    leftover = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    with LLM(copy_with_tensors(tiny, tmp_path, leftover)) as llm:
        assert llm.generate("a")[0].finished


@pytest.mark.parametrize("stored", ["table", "head", "both", "both, differing"])
def test_a_tied_head_is_shared_unless_the_stored_one_differs(tiny, tmp_path, stored):
    table = load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]
    head = table.clone()
    head[-1, -1] += "differing" in stored
    tensors = {"lm_head.weight": None if stored == "table" else head}
    tensors["model.embed_tokens.weight"] = None if stored == "head" else table
    folder = copy_with_tensors(tiny, tmp_path, tensors, tie_word_embeddings=True)
    model = declare(Settings(model=""), read_checkpoint(folder), rank=0).model
    is_shared = model.head.linear.matrix is model.network.embedding.table.matrix
    assert is_shared == ("differing" not in stored)


def test_rope_scaling_added_to_a_newer_config_keeps_its_base(tiny, tmp_path):
    added = {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 2}}
    rope = read_config(copy_model(tiny, tmp_path, **added)).rope
    assert (rope.rope_type, rope.rope_theta) == ("yarn", 1e6)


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


def test_null_kv_heads_are_as_many_as_the_attention_heads(tiny, tmp_path):
    config = json.loads((tiny / "config.json").read_text())
    config |= {"architectures": ["MistralForCausalLM"], "num_key_value_heads": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_config(tmp_path).num_key_value_heads == config["num_attention_heads"]
