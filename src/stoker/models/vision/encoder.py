"""The transformer inside a vision tower, and the patch embedding in front of it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from stoker.layers.linear import Linear, split_columns
from stoker.layers.norm import LayerNorm, RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.vision.attention import Heads, TileAttention
from stoker.models.vision.tower import MAX_RUN_ROWS, Patches, Sliced, VisionConfig
from stoker.ops.interface import Activation, Array, Ops

VisionLinear = partial(Linear, min_precision="dtype", role="vision")  # A tower is never rounded.


def work_per_row(*linears: Linear) -> int:
    """Returns the multiply-adds that these layers spend on one row."""
    return sum(each.matrix.spec.multiply_adds for each in linears)


def embed_patches(
    ops: Ops,
    patches: Patches,
    projection: Linear,
    *,
    out: Array,  # [patches, hidden_size]
    num_frames: int = 1,  # A tower that also takes video sees a still image as equal frames.
    accumulate: bool = False,
) -> Sliced[None]:
    for run in patches.runs(patches.num_patches, work_per_row(projection)):
        pixels = patches.pixels(run.part, num_frames)
        projection(ops, pixels, out=out[run.part], accumulate=accumulate)
        yield run.work


def mean_of_each_token(ops: Ops, patches: Patches, x: Array) -> Array:
    """Turns [patches, width] into [tokens, width], by averaging each token's patches."""
    means = ops.buffer((patches.num_tokens, x.shape[1]))
    ops.read_streams(means, x.reshape(patches.num_tokens, -1))
    return means


class EncoderBlock(NamedTuple):
    attention_norm: RmsNorm | LayerNorm
    qkv_proj: Linear
    o_proj: Linear
    mlp_norm: RmsNorm | LayerNorm
    up_proj: Linear
    down_proj: Linear
    activation: Activation | None = None  # None if `up_proj` is gated
    # With this, the halves of `up_proj`'s result are a gate and an up projection, to be joined.
    gate_activation: Activation | None = None
    qk_norms: Sequence[RmsNorm] = ()  # of each head's query and key
    windowed: bool = False  # A patch attends only to the patches of its own window.


class Encoder:
    """A stack of pre-norm blocks. It holds memory only while a tile is encoded."""

    def __init__(
        self, builder: ManifestBuilder, config: VisionConfig, blocks: Sequence[EncoderBlock]
    ) -> None:
        width = config.hidden_size
        num_heads = config.num_attention_heads
        self.blocks = blocks
        self._heads = Heads(num_heads, width // num_heads, builder.dtype)
        self._run_widths = width, 3 * width, blocks[0].up_proj.outputs
        # Each patch has three fp32 rows: its hidden state, its queries and its angles.
        nbytes = config.max_patches * (3 * 4 * width + self._heads.kv_bytes)
        builder.workspace("vision encoder", nbytes + MAX_RUN_ROWS * 4 * sum(self._run_widths))

    def __call__(
        self,
        ops: Ops,
        patches: Patches,
        x: Array,
        angles: Array | None = None,
        *,
        taps: Mapping[int, Callable[[], Sliced[None]]] = {},
    ) -> Sliced[None]:
        """Runs every block on [patches, hidden_size], in place.

        `taps` maps a block's index to work that reads `x` as that block leaves it.
        """
        attention = TileAttention(ops, patches, self._heads, angles)
        scale = self._heads.head_dim**-0.5
        most_rows = min(MAX_RUN_ROWS, len(x))
        narrow, qkv, wide = (ops.buffer((most_rows, each)) for each in self._run_widths)

        for index, block in enumerate(self.blocks):
            for part, rows, work in patches.runs(len(x), work_per_row(block.qkv_proj)):
                normed = block.attention_norm(ops, x[part], out=narrow[:rows])
                block.qkv_proj(ops, normed, out=qkv[:rows])
                attention.store(qkv[:rows], part, block.qk_norms, windowed=block.windowed)
                yield work

            row_work = work_per_row(block.o_proj, block.up_proj, block.down_proj)
            for part, rows, work in patches.runs(len(x), row_work):
                yield from attention.attend(narrow[:rows], part, scale, windowed=block.windowed)
                block.o_proj(ops, narrow[:rows], out=x[part], accumulate=True)
                normed = block.mlp_norm(ops, x[part], out=narrow[:rows])
                hidden = block.up_proj(ops, normed, out=wide[:rows])
                if block.activation:
                    ops.activate(hidden, block.activation)
                elif block.gate_activation:
                    gate, hidden = split_columns(hidden, hidden.shape[1] // 2)
                    ops.activate(hidden, block.gate_activation, gate)
                block.down_proj(ops, hidden, out=x[part], accumulate=True)
                yield work

            if index in taps:
                yield from taps[index]()
