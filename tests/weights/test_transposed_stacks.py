"""FP8 experts that are stacked as [experts, inputs, outputs]."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from stoker import SamplingParams
from stoker.contract.messages import Request, Submit
from stoker.manifest.records import MatrixSpec
from support.checkpoints import towers
from support.checkpoints.editing import edit_json, edit_tensors
from support.checkpoints.quantised import block_fp8
from support.checkpoints.tiny import write_hybrid
from support.marks import full
from support.worker.ranks import parallel_settings, ranks_in_threads

SIDE = 32
PROMPT = list(range(30))


def write_in_fp8(folder, name, channels):
    """Returns the folder of a twin that stores the same values as floats."""
    if name == "tiny-gpt-oss":
        write_hybrid(folder, name, intermediate_size=channels)
    else:
        write_hybrid(folder, name, moe_intermediate_size=channels)
        towers.transpose_experts(folder)
    twin = shutil.copytree(folder, folder.with_name("twin"))
    packed, unpacked = {}, {}
    for stack, tensor in load_file(folder / "model.safetensors").items():
        if stack.endswith(("experts.gate_up_proj", "experts.down_proj")):
            # The blocks' scales differ widely, so that taking the wrong one shows.
            tensor = tensor * torch.linspace(0.3, 2, tensor.shape[1])[:, None]
            tensor = tensor * torch.linspace(2, 0.3, tensor.shape[2])
            stored, decoded = zip(*(block_fp8(each, SIDE) for each in tensor), strict=True)
            packed[stack] = torch.stack([each["weight"] for each in stored])
            scales = [each["weight_scale_inv"] for each in stored]
            packed[f"{stack}_scale_inv"] = torch.stack(scales)
            unpacked[stack] = torch.stack(decoded)
    edit_tensors(folder, packed)
    edit_tensors(twin, unpacked)
    scheme = {"quant_method": "fp8", "weight_block_size": [SIDE, SIDE]}
    edit_json(folder / "config.json", quantization_config=scheme)
    return twin


def scores_and_expert_bytes(folder, layout):
    settings = {"dtype": "float32", "max_model_len": 64, **parallel_settings(layout)}
    with ranks_in_threads(folder, **settings) as (worker, *_):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        worker.handle(Submit(Request(0, PROMPT, len(PROMPT), params, 1, [])))
        _, scores = towers.run_to_the_end(worker)[0][0]
        matrices = worker.declaration.manifest.local(MatrixSpec)
    nbytes = sum(each.nbytes for each in matrices if each.role == "expert")
    return [score.logprob for score in scores], nbytes


@pytest.mark.parametrize("name", ["tiny-qwen3-vl-moe", "tiny-gpt-oss"])
@pytest.mark.parametrize("layout, channels", [("tp=1", 80), full("tp=2", 128), full("tp=2", 80)])
def test_square_blocks_stay_in_fp8(tmp_path, name, layout, channels):
    """With 80 channels, the second rank's inputs begin inside a block."""
    twin = write_in_fp8(tmp_path / "fp8", name, channels)
    got, packed_bytes = scores_and_expert_bytes(tmp_path / "fp8", layout)
    want, float_bytes = scores_and_expert_bytes(twin, layout)
    assert got == pytest.approx(want, abs=1e-4)
    assert packed_bytes < 0.5 * float_bytes
