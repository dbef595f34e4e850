"""What the Triton backend holds of a quantised matrix, and what it uploads to make that."""

import numpy as np
import pytest
import torch

from stoker.ops.layouts import MatrixShape
from stoker.ops.rows import Part, take_inputs
from stoker.ops.triton.matmul import levels as repacking
from support.kernels.layouts import LAYOUTS, layout_of, packed, scattered_levels
from support.kernels.triton_backend import triton_ops

pytestmark = pytest.mark.gpu


def tensors(matrix):
    return [each for bank in matrix.banks for each in bank if isinstance(each, torch.Tensor)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_matrix_takes_the_bytes_that_its_layout_says(name):
    matrix = packed(triton_ops("bfloat16"), name, MatrixShape(16, 768, experts=2, gated=True))
    held = sum(each.nbytes for each in tensors(matrix))
    assert 0.99 <= held / (2 * layout_of(name, 768).size(32, 768)) <= 1


@pytest.mark.parametrize("name", ["Q3_K", "Q8_0"])
def test_repacking_in_several_runs_changes_nothing(monkeypatch, name):
    ops, shape = triton_ops("bfloat16"), MatrixShape(23, 256)
    at_once = tensors(packed(ops, name, shape))
    monkeypatch.setattr(repacking, "REPACKED", 3 * 256)
    assert all(map(torch.equal, tensors(packed(ops, name, shape)), at_once))


def test_a_rank_uploads_only_its_own_rows_and_inputs(monkeypatch):
    ops, layout = triton_ops("bfloat16"), LAYOUTS["Q4_0"]
    whole = scattered_levels("Q4_0", 64, 1024)
    swapped_nibbles = 4 * (np.arange(1024) ^ 1)
    rows = whole._replace(
        row_bits=whole.row_bits[:16], scales=whole.scales[:16], input_bits=swapped_nibbles
    )
    own = take_inputs(rows, layout, np.arange(256, 512), 256)
    upload, uploaded = ops.device.upload, []
    monkeypatch.setattr(ops.device, "upload", lambda out, x: uploaded.append(x) or upload(out, x))
    ops.matrix(MatrixShape(16, 256), [[Part(layout, 16, [own])]])
    assert sum(each.nbytes for each in uploaded if each.dtype == np.uint8) == 16 * 256 // 2
