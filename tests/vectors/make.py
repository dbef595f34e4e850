"""Writes vectors.safetensors: random packed weights, and what each format's library makes of them.

These libraries do not install beside the other test dependencies, so their answers are stored.

    pip install --no-deps --target OLD autoawq==0.2.7.post3 auto-gptq==0.7.1 \\
        compressed-tensors==0.12.2
    python tests/vectors/make.py OLD
"""

import runpy
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

ROWS, INPUTS, GROUP = 32, 96, 32


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def scales(*shape):
    return (torch.rand(shape) + 0.1).half()


def shuffled_groups():
    return (torch.randperm(INPUTS) // GROUP).int()


def awq(old):
    stored = {"qweight": words(INPUTS, ROWS // 8), "qzeros": words(INPUTS // GROUP, ROWS // 8)}
    stored["scales"] = scales(INPUTS // GROUP, ROWS)
    decode = runpy.run_path(old / "awq/utils/packing_utils.py")["dequantize_gemm"]
    return stored, decode(stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, GROUP).T


def gptq(old, bits, group, reordered):
    library = runpy.run_path(old / "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py")
    if reordered:
        library = runpy.run_path(old / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
    layer = library["QuantLinear"](bits, group, INPUTS, ROWS, False)
    layer.qweight, layer.qzeros = words(*layer.qweight.shape), words(*layer.qzeros.shape)
    layer.scales = scales(*layer.scales.shape)
    if reordered:  # this class, unlike the other and GPTQModel's, does not wrap a zero of all ones
        layer.g_idx, layer.qzeros = shuffled_groups(), layer.qzeros & ~0x11111111
    stored = dict(layer.state_dict())
    return stored, layer.float()(torch.eye(INPUTS)).T


def act_order(old):
    sys.path.insert(0, str(old))
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    args = QuantizationArgs(num_bits=4, group_size=GROUP, actorder="group")
    stored = {"weight_packed": words(ROWS, INPUTS // 8), "weight_g_idx": shuffled_groups()}
    stored["weight_shape"] = torch.tensor([ROWS, INPUTS])
    stored["weight_scale"] = scales(ROWS, INPUTS // GROUP).float()
    return stored, PackedQuantizationCompressor().decompress_weight(stored, args)


def main(old):
    torch.manual_seed(0)
    cases = {
        "awq": awq(old),
        "gptq4": gptq(old, 4, GROUP, False),
        "gptq4 by channel": gptq(old, 4, -1, False),
        "gptq4 reordered": gptq(old, 4, GROUP, True),
        "gptq8": gptq(old, 8, GROUP, False),
        "gptq8 reordered": gptq(old, 8, GROUP, True),
        "compressed reordered": act_order(old),
    }
    tensors = {
        f"{case}.{name}": tensor.contiguous()
        for case, (stored, decoded) in cases.items()
        for name, tensor in (stored | {"decoded": decoded}).items()
    }
    save_file(tensors, Path(__file__).with_name("vectors.safetensors"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
