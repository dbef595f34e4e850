"""Compiles and prints the kernel variants that none of the benchmarked deployments launches."""

from triton.backends.compiler import GPUTarget

from stoker.ops.interface import Glu
from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.rows import Part
from stoker.ops.triton.backend import TritonOps
from stoker.ops.triton.dry_run import DryRunDevice
from stoker.ops.triton.kernel import Hardware

hardware = Hardware(GPUTarget("cuda", 120, 32), processors=188, shared_bytes=99 << 10)
device = DryRunDevice(hardware)
ops = TritonOps("bfloat16", 1, device)

out = ops.buffer((1, 256))
ops.add(out, ops.buffer((1, 256)))
ops.rescale(out, ops.buffer((256,)), ops.buffer((256,)))
ops.clamp(out, out, ops.buffer((2,)))
ops.soft_cap(out, 30.0)
ops.scale_by_position(out, ops.buffer((1,), "int32"), 0.1, 8192)
ops.rope(out, ops.buffer((1, 64)), head_dim=64)
for inputs in (256, 1024):  # the wider product is split, and so ends in a kernel of its own
    part = Part(Layout.plain("bfloat16"), outputs=256, rows=[])
    matrix = ops.matrix(MatrixShape(256, inputs, gated=True), [[part]])
    ops.linear(out, ops.buffer((1, inputs)), matrix, glu=Glu("gelu_tanh", 7.0))

for variant in device.variants:
    variant.compile(hardware)
    print(variant)
