"""Checkpoints as other programs arrange and name them, and checkpoints that change on disk."""

import json
import os
import random
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker import LLM
from stoker.contract.errors import RequestError, StartupError
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.weights.index import INDEX_FILE
from support.checkpoints.editing import copy_model, edit_json, edit_tensors
from support.checkpoints.mtp import write_with_mtp
from support.checkpoints.quantised import (
    FORMATS,
    UP_PROJ,
    quantise_folder,
    words,
    write_quantisable,
)
from support.checkpoints.tiny import qwen3_5, write_hybrid
from support.faults import actions, conditions
from support.faults.injection import IMPATIENT, serve_faulty
from support.http.server import complete
from support.images import IMAGE_MARKERS, image_prompt, noise_image
from support.worker.in_process import reply_scores

PROMPT = random.Random(0).choices(range(250), k=90)


def answers(folder, **settings):
    return reply_scores(folder, [[PROMPT[:20]]], dtype="float32", **settings)


def rename(folder, new_name):
    """`new_name` gives None for a tensor that is to be left out."""
    stored = load_file(folder / "model.safetensors")
    renamed = {new_name(name): tensor for name, tensor in stored.items() if new_name(name)}
    assert renamed.keys() != stored.keys()
    save_file(renamed, folder / "model.safetensors")


@pytest.mark.parametrize("overlay", ["a.safetensors", "z.safetensors"])
def test_the_index_picks_among_the_copies_of_a_tensor(tiny, tmp_path, overlay):
    folder, name = copy_model(tiny, tmp_path), f"{UP_PROJ}.weight"
    stored = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    save_file(stored | {name: -stored[name]}, folder / "main.safetensors")
    save_file({name: stored[name], "lm_head.weight": stored["lm_head.weight"]}, folder / overlay)
    files = dict.fromkeys(stored, "main.safetensors") | {name: overlay}
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}))
    assert answers(folder) == answers(tiny)
    del files["lm_head.weight"]
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}))
    with pytest.raises(StartupError, match=r"lm_head\.weight is in both .* index names neither"):
        answers(folder)


@pytest.mark.parametrize("old", ["", "model.layers.1."])
def test_the_prefix_of_torch_compile(tiny, tmp_path, old):
    folder = copy_model(tiny, tmp_path)
    rename(folder, lambda name: name.replace(old, old + "_orig_mod.", 1))
    assert answers(folder) == answers(tiny)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    return folder, write_hybrid(folder, "tiny-glm5-next")


def test_glm_under_the_names_that_transformers_uses_in_memory(glm, tmp_path):
    source, model = glm
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any("attn_hc" in name for name in load_file(tmp_path / "model.safetensors"))
    assert answers(tmp_path) == answers(source)


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_text_only_export_of_glm(glm, tmp_path, is_flat):
    folder = copy_model(glm[0], tmp_path, architectures=["Glm5NextForCausalLM"])
    if is_flat:
        text = json.loads((folder / "config.json").read_text())["text_config"]
        (folder / "config.json").write_text(json.dumps(text))
        edit_json(folder / "config.json", architectures=["Glm5NextForCausalLM"])
        rename(folder, lambda n: None if ".visual." in n else n.replace("language_model.", ""))
    assert answers(folder) == answers(glm[0])
    if not is_flat:  # its `model_type` is still that of a model with a tower
        with LLM(folder) as llm, pytest.raises(RequestError, match="Images are not supported"):
            llm.generate(image_prompt(IMAGE_MARKERS, noise_image(0, 112, 112)))


@pytest.mark.parametrize("kind, name", [("qwen3_5", "Qwen3_5"), ("qwen3_5_moe", "Qwen3_5Moe")])
def test_a_text_only_export_of_qwen_that_keeps_text_config(tmp_path, kind, name):
    write_hybrid(tmp_path, qwen3_5(kind, nested=True))
    want = answers(tmp_path)
    edit_json(tmp_path / "config.json", architectures=[f"{name}ForCausalLM"])
    assert answers(tmp_path) == want


def test_an_mtp_layer_in_a_file_that_no_index_names(tmp_path):
    write_with_mtp(tmp_path, "tiny-glm5-next")
    drafting = {"speculative_config": {"method": "mtp"}}
    want, stored = answers(tmp_path, **drafting), load_file(tmp_path / "model.safetensors")
    layer = {name: tensor for name, tensor in stored.items() if ".layers.4." in name}
    edit_tensors(tmp_path, dict.fromkeys(layer))
    with pytest.raises(StartupError, match="no multi-token prediction layer"):
        answers(tmp_path, **drafting)
    save_file(layer, tmp_path / "mtp.safetensors")
    assert answers(tmp_path, **drafting) == answers(tmp_path) == want


def symmetric_gptq(folder, bits, stored_zero, modules):
    """Packs these modules, and returns the weights that they then stand for."""
    middle, packed, decoded = 2 ** (bits - 1), {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if re.search(modules, name) and name.endswith("proj.weight"):
            groups = weight.T.unflatten(0, (-1, 32))
            scales = (groups.abs().amax(1, keepdim=True) / (middle - 1)).half()
            levels = (groups / scales).round()
            decoded[name] = (levels * scales).flatten(0, 1).T.contiguous()
            module, scales = name.removesuffix("weight"), scales[:, 0].contiguous()
            packed[module + "qweight"] = words(levels.flatten(0, 1).T + middle, bits).T.contiguous()
            packed[module + "qzeros"] = words(torch.full(scales.shape, stored_zero), bits)
            packed |= {module + "scales": scales, name: None}
    edit_tensors(folder, packed)
    return decoded


@pytest.mark.parametrize("bits, stored_zero", [(4, 7), (4, 8), (8, 127), (8, 128)])
@pytest.mark.parametrize("stated", ["sym", "dynamic", "dynamic, the reverse"])
def test_symmetric_gptq_takes_the_middle_level_for_its_zero(tmp_path, bits, stored_zero, stated):
    """With `dynamic`, the attention is asymmetric, and its stored zeros have to count."""
    folder, form = write_quantisable(tmp_path / "packed", "llama"), FORMATS["gptq"]
    scheme = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": True}
    asymmetric = {"bits": 4, "group_size": 64, "sym": False}
    if stated == "sym":
        twin = shutil.copytree(folder, tmp_path / "twin")
    else:
        twin = quantise_folder(folder, form, lambda name: "self_attn" in name)
    if stated == "dynamic":
        scheme |= asymmetric | {"dynamic": {r"+:.*\.mlp\..*": dict(scheme)}}
    elif stated != "sym":
        scheme["dynamic"] = {".*self_attn.*": asymmetric}
    edit_tensors(twin, symmetric_gptq(folder, bits, stored_zero, "mlp"))
    edit_json(folder / "config.json", quantization_config=scheme)
    got, want = ([score.logprob for score in answers(each)] for each in (folder, twin))
    assert got == pytest.approx(want, abs=2e-4)


@pytest.mark.parametrize("targets", [["Linear"], ["re:.*nothing"], None])
def test_a_lost_zero_point_is_refused_when_the_targets_do_not_decide(tmp_path, targets):
    folder = write_quantisable(tmp_path / "packed", "llama")
    quantise_folder(folder, FORMATS["int4 with zeros"], lambda name: "mlp" in name)
    groups = {
        name: FORMATS[name].config["config_groups"]["group_0"] | {"targets": targets}
        for name in ("int4", "int4 with zeros")
    }
    config = FORMATS["int4"].config | {"config_groups": groups}
    edit_json(folder / "config.json", quantization_config=config)
    assert len(answers(folder)) == 6
    edit_tensors(folder, {f"{UP_PROJ}.weight_zero_point": None})
    with pytest.raises(StartupError, match=f"missing: {UP_PROJ}.weight_zero_point$"):
        answers(folder)


def test_awq_under_the_field_names_of_its_own_library(tmp_path):
    folder = write_quantisable(tmp_path / "packed", "llama")
    quantise_folder(folder, FORMATS["awq"], lambda name: "mlp" in name)
    want, older = answers(folder), {"quant_method": "awq", "q_group_size": 32, "w_bit": 4}
    edit_json(folder / "config.json", quantization_config=older)
    assert answers(folder) == want


@pytest.mark.parametrize("of_draft", [False, True])
@pytest.mark.parametrize("change", ["one weight", "all weights, keeping the time", "removed"])
def test_changed_weights_are_noticed(tiny, tmp_path, change, of_draft):
    folder = copy_model(tiny, tmp_path)
    model, draft = map(str, (tiny, folder) if of_draft else (folder, tiny))
    files = resolve(Settings(model=model, speculative_config={"model": draft}))
    files.check_unchanged()
    path = folder / "model.safetensors"
    before, stored = path.stat(), load_file(path)
    if change == "removed":
        path.unlink()
    elif change == "one weight":
        stored[f"{UP_PROJ}.weight"][3, 3] += 1
        edit_tensors(folder, stored)
    else:
        edit_tensors(folder, {name: -tensor for name, tensor in stored.items()})
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(StartupError, match=f"{path} (has changed|is missing)"):
        files.check_unchanged()


def test_a_restart_keeps_the_config_and_never_goes_on_with_other_weights(tiny, tmp_path):
    folder, orders = copy_model(tiny, tmp_path), tmp_path / "orders"
    orders.mkdir()
    body = {"prompt": "Once", "max_tokens": 20, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with serve_faulty(folder, orders, command=IMPATIENT) as server:
        want = complete(server, body)
        edit_json(folder / "config.json", rms_norm_eps=0.5)
        server.faults.on_step(
            actions.kill, when=partial(conditions.decoding_at, position=10), once=True
        )
        assert complete(server, body) == want and "Worker crash" in server.log

        edit_tensors(folder, {f"{UP_PROJ}.weight": torch.zeros(72, 48)})
        server.faults.on_step(
            actions.kill, when=partial(conditions.decoding_at, position=10), once=True
        )
        assert "has changed since the server started" in complete(server, body)["message"]
