"""`--quantization fp8` on a checkpoint of floats."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from stoker.ops.rows import Floats, decode
from stoker.weights.fp8_rounding import fp8_layout, round_to_fp8
from support.checkpoints.editing import edit_tensors
from support.checkpoints.microscaled import modelopt_fp8
from support.checkpoints.quantised import Format, quantise_folder, write_quantisable
from support.checkpoints.tiny import write_hybrid
from support.marks import full
from support.worker.in_process import assert_same_logprobs, start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads

BY_GROUP = Format({}, lambda weight: modelopt_fp8(weight, block=(1, 128)))


def is_projection(name):
    return "_proj" in name


@pytest.mark.parametrize("inputs", [40, 128, 300])
def test_weights_are_rounded_as_torch_rounds_them(monkeypatch, inputs):
    monkeypatch.setattr("stoker.weights.fp8_rounding._WEIGHTS_PER_RUN", 4000)
    monkeypatch.setattr("stoker.weights.fp8_rounding._WEIGHTS_PER_BAND", 1000)
    weight = torch.randn(70, inputs, generator=torch.Generator().manual_seed(0)) ** 5
    _, want = modelopt_fp8(weight, block=(1, 128))
    weight[3] = want[3] = 0
    layout = fp8_layout(inputs)
    runs = round_to_fp8(Floats(weight.numpy().view(np.uint8), "float32"), layout)
    np.testing.assert_array_equal(np.concatenate([decode(run, layout, None) for run in runs]), want)


@pytest.mark.parametrize("backend", ["native", full("torch")])
def test_projections_are_rounded_and_the_head_is_kept(tmp_path, backend):
    folder = write_quantisable(tmp_path / "floats", "qwen3_moe")
    worker = start_worker(folder, dtype="float32", quantization="fp8", backend=backend)
    assert_same_logprobs(worker, quantise_folder(folder, BY_GROUP, is_projection))


@pytest.mark.full
@pytest.mark.parametrize("layout", ["", "tp=2", "tp=2 ep"])
def test_transposed_experts_are_rounded_on_any_ranks(tmp_path, layout):
    """Every rank's share of the inputs is whole groups, so all layouts round alike."""
    folder = tmp_path / "floats"
    write_hybrid(folder, "tiny-gpt-oss", head_dim=32, intermediate_size=256, num_hidden_layers=2)
    twin = quantise_folder(shutil.copytree(folder, tmp_path / "copy"), BY_GROUP, is_projection)
    stacks = {
        name: torch.stack([BY_GROUP.pack(expert.T)[1].T for expert in stack])
        for name, stack in load_file(folder / "model.safetensors").items()
        if stack.dim() == 3
    }
    edit_tensors(twin, stacks)
    settings = {"dtype": "float32", "quantization": "fp8_per_block"} | parallel_settings(layout)
    with ranks_in_threads(folder, **settings) as ranks:
        assert_same_logprobs(ranks[0], twin)
