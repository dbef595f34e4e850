"""Compiles and prints the kernel variants that none of the benchmarked deployments launches."""

from triton.backends.compiler import GPUTarget

from stoker.ops.backend import Draw
from stoker.ops.interface import (
    GELU,
    Adapters,
    Batch,
    Glu,
    ScanConstants,
    Selection,
    kv_bytes_per_token,
    row_bytes,
    scan_state_floats,
)
from stoker.ops.layouts import AdapterShape, Layout, MatrixShape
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

# Mamba-2 and short convolutions, on one sequence that is long enough to run in chunks.
x, steps, per_head = ops.buffer((32, 128)), ops.buffer((32, 2)), ops.buffer((2,))
indices = ops.buffer((32,), "int32")
batch = Batch(indices, indices, indices[:2], ops.buffer((1, 2), "int32"), indices[:1])
constants = ScanConstants(per_head, per_head, per_head, min_step=0.0, max_step=1.0)
states = ops.buffer((1, scan_state_floats(heads=2, head_dim=64, state_size=128)))
ops.selective_scan(x, ops.buffer((32, 384)), steps, constants, 128, states, batch)
ops.gated_norm(x, x, ops.buffer((128,)), groups=1, eps=1e-5, mean_squares=steps)
ops.multiply(x, x)

# MLA with RoPE, on one decode of two heads.
latents, rotary_keys = (
    ops.row_cache(ops.buffer((1, 16 * row_bytes(width, "bfloat16")), "uint8"), width)
    for width in (128, 32)
)
ids, table = ops.buffer((1,), "int32"), ops.buffer((1, 1), "int32")
batch = Batch(ids, ids, ops.buffer((2,), "int32"), table, ids)
ops.latent_attention(out, out, latents, ops.buffer((1, 64)), rotary_keys, batch, scale=0.1)

# Indexed attention on that decode, and a gated residual of two streams.
pools = ops.row_cache(ops.buffer((1, 4 * row_bytes(128, "bfloat16")), "uint8"), 128, pool=4)
half, weight = out[:, :128], ops.buffer((256,))
ops.average_keys(pools, half, out[:, :64], weight[:128], 1e-6, ops.buffer((1, 192)), batch)
pages = ops.buffer((1, 16 * kv_bytes_per_token(1, 128, "bfloat16")), "uint8")
selection = Selection(ops.buffer((1, 11), "int32"), table)
ops.indexed_attention(out, out, ops.kv_cache(pages, 1, 128), selection, batch, scale=0.1)
ops.norm_streams(out, out, weight, count=2, eps=1e-6)
ops.gate_streams(half, out, out, zeros=half)
ops.add_to_streams(out, half, out[:, :2])
ops.match_streams(out, out, half)

# An encoder: attention in a window, pooling, and a product that ends in the exact GELU.
ops.encoder_attention(x, x, x, x, indices[:3], head_dim=32, scale=0.1, window=64)
ops.mean_rows(half, x, ops.buffer((1, 2), "int32"))
part = Part(Layout.plain("bfloat16"), outputs=256, rows=[])
ops.linear(out, out, ops.matrix(MatrixShape(256, 256), [[part]]), glu=GELU)

# LoRA on that product and on an embedding.
square = ops.matrix(MatrixShape(256, 256), [[part]])
shape = AdapterShape(2, 16, inputs=256, modules=((range(256),),), dtype="bfloat16")
adapters = Adapters(ops.adapter_weights(shape), ids)
ops.linear(out, out, square, adapters=adapters)
ops.embed(out, ids, square, scale=1.0, adapters=adapters)

# --logprobs-mode processed_logprobs
ops.process_logits(out, out, [Draw(0.8, 0, 0.9, 0, 0)], ids)

for variant in device.variants:
    variant.compile(hardware)
    print(variant)
