"""Every type decodes to the `gguf` package's values, and a view to what NumPy makes of those."""

import numpy as np
import pytest
import torch

from stoker.contract.errors import StartupError
from stoker.contract.model_files import TensorPlace
from stoker.manifest.records import Piece
from stoker.ops.rows import decode
from stoker.weights.dummy import random_like
from stoker.weights.gguf import tensors
from stoker.weights.gguf.views import View, concatenate
from stoker.weights.source import TensorSource
from support.gguf.writing import QUANTISED_TYPES, Blocks, random_blocks

SHAPE = 2, 12, 512
TILED_HEADS = np.arange(512).reshape(2, 4, 64).swapaxes(0, 1).reshape(-1)
# Each has a view's operations, the same in NumPy, and whether quantised rows stay packed.
CHANGES = {
    "none": (lambda v: v, lambda a: a, True),
    "half of an expert": (lambda v: v[1].split([4, 8])[1], lambda a: a[1, 4:], True),
    "half of each expert": (lambda v: v.narrow(1, 6, 6)[1], lambda a: a[1, 6:], True),
    "columns of an expert": (lambda v: v.narrow(2, 256, 64)[1], lambda a: a[1, :, 256:320], True),
    "pairs": (
        lambda v: v.reshape(-1, 3, 2, 512).swapaxes(1, 2).reshape(24, 512),
        lambda a: a.reshape(-1, 3, 2, 512).swapaxes(1, 2).reshape(24, 512),
        True,
    ),
    "interleaved": (
        lambda v: concatenate([v[1], v[0]]).regroup(2, 3),
        lambda a: a[::-1].reshape(2, 3, 4, 512).swapaxes(0, 1).reshape(24, 512),
        True,
    ),
    "heads of columns": (lambda v: v.regroup(2, 4, axis=-1), lambda a: a[..., TILED_HEADS], True),
    "columns twice": (
        lambda v: v.narrow(-1, 256, 256).narrow(-1, 32, 96)[0],
        lambda a: a[0, :, 288:384],
        True,
    ),
    "columns within groups": (lambda v: v.narrow(-1, 8, 64), lambda a: a[..., 8:72], False),
    "transposed": (lambda v: v.swapaxes(1, 2), lambda a: a.swapaxes(1, 2), False),
    "shifted": (lambda v: -(v[0] - 1), lambda a: -(a[0] - 1), False),
}


def stored_view(folder, type_name, shape, data, scales=None):
    """The tensor begins at an offset that is no page's."""
    (folder / "data").write_bytes(bytes(32) + data.tobytes())
    scale = None
    if scales is not None:
        (folder / "scales").write_bytes(scales.tobytes())
        scale = TensorPlace("scales", 0, scales.nbytes, "F32", scales.shape)
    return View.of("w", TensorPlace("data", 32, data.nbytes, type_name, shape), scale)


def as_loaded(stored):
    """Returns the values that a backend would be given, in two reads, and their layout."""
    shape = stored["w"].shape
    num_rows = int(np.prod(shape[:-1]))
    weight = TensorSource(stored).weight(Piece("w", shape, 0, num_rows), shape[-1])
    assert weight.expected["w"].matches(stored["w"])
    runs = [*weight.read(0, 3), *weight.read(3, num_rows - 3)]
    values = np.concatenate([decode(run, weight.layout, None) for run in runs])
    return values.reshape(shape), weight.layout


@pytest.mark.parametrize("type_name", QUANTISED_TYPES)
def test_a_type_decodes_to_the_values_of_the_gguf_package(tmp_path, type_name, monkeypatch):
    monkeypatch.setattr(tensors, "MAPPED_BYTES", 1)  # A read then has several runs.
    blocks = random_blocks(type_name, (40, 768))
    view = stored_view(tmp_path, type_name, (40, 768), blocks.data)
    stored = tensors.stored_tensors(tmp_path, {"w": view})
    values, layout = as_loaded(stored)
    np.testing.assert_array_equal(values, blocks.decoded())
    np.testing.assert_array_equal(stored["w"].array(), blocks.decoded())
    assert layout.size(48, 768) < 1.2 * blocks.data.nbytes * 48 / 40

    (tmp_path / "data").unlink()
    random_values, random_layout = as_loaded(random_like(stored))
    assert random_layout == layout
    assert 0 < np.abs(random_values).max() < 1


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("type_name", ["Q5_K", "NVFP4", "F8_E4M3", "BF16", "F16"])
def test_a_view_has_the_values_that_numpy_gives(tmp_path, type_name, change):
    change_view, change_array, stays_packed = CHANGES[change]
    scales = np.array([0.5, 4], np.float32) if type_name in ("NVFP4", "F8_E4M3") else None
    if type_name in QUANTISED_TYPES:
        blocks = random_blocks(type_name, SHAPE)
        data, values = blocks.data, blocks.decoded()
    else:
        dtype = {"F8_E4M3": torch.float8_e4m3fn, "BF16": torch.bfloat16, "F16": torch.float16}
        floats = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).to(dtype[type_name])
        data, values = floats.view(torch.uint8).numpy(), floats.float().numpy()
    if scales is not None:
        values = values * scales[:, None, None]
    view = change_view(stored_view(tmp_path, type_name, SHAPE, data, scales))
    stored = tensors.stored_tensors(tmp_path, {"w": view})
    loaded, layout = as_loaded(stored)
    np.testing.assert_array_equal(loaded, change_array(values))
    np.testing.assert_array_equal(stored["w"].array(), change_array(values))
    assert (layout is not None) == (stays_packed and not type_name.endswith("F16"))


def test_half_of_a_fused_expert_is_a_plain_run_of_the_file(tmp_path):
    """Otherwise each of a layer's 512 experts would take an index of all the layer's rows."""
    stack = View.of("w", TensorPlace("data", 64, 2 * 12 * 512 * 2, "BF16", SHAPE))
    _, ups = stack.split([6, 6], axis=1)
    tensor = tensors.stored_tensors(tmp_path, {"w": ups[1]})["w"]
    assert (tensor.path, tensor.offset) == (tmp_path / "data", 64 + (12 + 6) * 512 * 2)


def test_tensors_of_two_types_are_joined_as_floats(tmp_path):
    parts = [random_blocks(name, (4, 256)) for name in ("Q4_K", "Q6_K")]
    views = []
    for name, blocks in zip("ab", parts, strict=True):
        (tmp_path / name).write_bytes(blocks.data.tobytes())
        place = TensorPlace(name, 0, blocks.data.nbytes, blocks.type_name, (4, 256))
        views.append(View.of(name, place))
    values, _ = as_loaded(tensors.stored_tensors(tmp_path, {"w": concatenate(views)}))
    np.testing.assert_array_equal(values, np.concatenate([*map(Blocks.decoded, parts)]))


@pytest.mark.parametrize(
    "change",
    [
        lambda v: v[2],
        lambda v: v.split([1, 2]),
        lambda v: v.reshape(-1, 7),
        lambda v: v.regroup(5, 1, axis=1),
        lambda v: v.swapaxes(0, 3),
        lambda v: concatenate([v, v[0]]),
    ],
)
def test_a_shape_that_does_not_fit_is_the_files_fault(change):
    with pytest.raises(StartupError, match="the shape of 'w' does not fit the metadata"):
        change(View.of("w", TensorPlace("data", 0, 0, "F32", SHAPE)))
