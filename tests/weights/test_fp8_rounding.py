"""`--quantization fp8` on a checkpoint of floats."""

import numpy as np
import pytest
import torch

from stoker.manifest.records import MatrixSpec
from stoker.ops.rows import Floats, decode
from stoker.weights.fp8_rounding import fp8_layout, round_to_fp8
from support.checkpoints.microscaled import modelopt_fp8
from support.checkpoints.quantised import Format, quantise_folder, write_quantisable
from support.checkpoints.tiny import write_hybrid
from support.marks import full
from support.worker.in_process import assert_same_logprobs, start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads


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
    by_group = Format({}, lambda weight: modelopt_fp8(weight, block=(1, 128)))
    assert_same_logprobs(worker, quantise_folder(folder, by_group, lambda name: "_proj" in name))


@pytest.mark.full
@pytest.mark.parametrize("layout", ["", "tp=2", "tp=2 ep"])
def test_transposed_experts_are_rounded_on_any_ranks(tmp_path, layout):
    write_hybrid(tmp_path, "tiny-gpt-oss", hidden_size=64, intermediate_size=64)
    settings = parallel_settings(layout)
    with ranks_in_threads(tmp_path, quantization="fp8_per_block", **settings) as ranks:
        assert_same_logprobs(ranks[0], tmp_path, tolerance=0.5)
        matrices = ranks[0].declaration.manifest.local(MatrixSpec)
    held = sum(each.nbytes for each in matrices if each.role == "expert")
    assert 1 < held * len(ranks) / (3 * 6 * 3 * 64 * 64) < 1.2
