"""Compiles and prints the products of GGUF's types and the 4-bit floats, for one card.

Its arguments are the card, as `benchmarks/variants.py` names it, and then the layouts' names.
"""

import sys

from variants import CARDS, describe

from stoker.ops.layouts import MatrixShape
from stoker.ops.rows import Part
from stoker.ops.triton.backend import TritonOps
from stoker.ops.triton.dry_run import DryRunDevice
from support.kernels.layouts import layout_of

WIDTH, INNER, NUM_EXPERTS, TOP_K = 2048, 768, 128, 8  # as in Qwen3-30B-A3B

card, *names = sys.argv[1:]
device = DryRunDevice(CARDS[card])
ops = TritonOps("bfloat16", 1, device)


def matrix(name, shape):
    part = Part(layout_of(name, shape.inputs), shape.outputs, rows=[])
    return ops.matrix(shape, [[part]] * shape.experts)


for name in names:
    x, out = ops.buffer((2048, WIDTH)), ops.buffer((2048, WIDTH))
    table = matrix(name, MatrixShape(WIDTH, WIDTH))
    ops.embed(out, ops.buffer((2048,), "int32"), table, scale=1.0)
    ops.linear(out, x, table)  # a prefill
    ops.moe(  # a decode
        out[:1],
        x[:1],
        experts=ops.buffer((1, TOP_K), "int32"),
        weights=ops.buffer((1, TOP_K)),
        gate_up=matrix(name, MatrixShape(INNER, WIDTH, NUM_EXPERTS, gated=True)),
        down=matrix(name, MatrixShape(WIDTH, INNER, NUM_EXPERTS)),
        workspace=ops.buffer((1, TOP_K * (INNER + WIDTH))),
        scale=1.0,
        first=0,
    )

for variant in device.variants:
    if variant.kernel.name in ("multiply", "embed"):
        print(describe(CARDS[card], variant).line, flush=True)
