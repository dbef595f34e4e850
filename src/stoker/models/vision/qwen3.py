"""The tower of Qwen3-VL, Qwen3.5 and their successors: a ViT for images of any size.

Each patch gets a learned position, interpolated from a square table, and RoPE by its row and
column. Qwen3-VL also merges the patches after some earlier blocks, which is called deepstack.
"""

import math
import re
from functools import partial
from typing import ClassVar

from stoker.layers.norm import LayerNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.fields import AllowedValues, Count, CountOrZero
from stoker.models.vision.encoder import Encoder, EncoderBlock, VisionLinear, embed_patches
from stoker.models.vision.qwen import NORM_EPS, Merger, QwenVisionConfig, find_root
from stoker.models.vision.tower import Patches, Sliced, Tower
from stoker.ops.interface import Activation, Array, Ops

ACTIVATIONS: dict[str, Activation] = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
}


class Qwen3VisionConfig(QwenVisionConfig, kw_only=True):
    """These are Qwen3.5's defaults. A family gets the tower and M-RoPE by naming this class."""

    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    num_hidden_layers: Count = 27
    patch_size: Count = 16
    hidden_act: str = "gelu_pytorch_tanh"
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[CountOrZero, ...] = ()
    mrope_section: tuple[CountOrZero, ...] = (11, 11, 10)

    allowed_values: ClassVar[AllowedValues] = {
        "hidden_act": tuple(ACTIVATIONS),
        "deepstack_visual_indexes": ([],),
    }
    mrope_interleaved: ClassVar[bool] = True
    published_max_pixels: ClassVar[int] = 4096 * 4096

    @property
    def deepstack_blocks(self) -> list[int]:
        blocks = range(self.num_hidden_layers)
        return [index for index in blocks if index in self.deepstack_visual_indexes]

    @property
    def embeddings_per_token(self) -> int:
        return 1 + len(self.deepstack_blocks)

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        return Qwen3Tower(builder, find_root(builder), self)


class Qwen3Tower:
    """A token's features are its embedding, and then one for each deepstack block."""

    def __init__(self, builder: ManifestBuilder, name: str, config: Qwen3VisionConfig) -> None:
        self._config = config
        width = config.hidden_size
        self.patch_embedding = config.build_patch_embedding(builder, name, bias=True)
        table_shape = config.num_position_embeddings, width
        self.position_embedding = builder.tensor({f"{name}.pos_embed.weight": table_shape})
        blocks = [f"{name}.blocks.{index}" for index in range(config.num_hidden_layers)]
        self.encoder = Encoder(builder, config, [self._block(builder, each) for each in blocks])
        self.merger = self._merger(builder, f"{name}.merger", norm_width=width)

        self.deepstack_mergers: dict[int, Merger] = {}  # by the block whose output each one reads
        square_width = width * config.merge_size**2
        for number, block in enumerate(config.deepstack_visual_indexes):
            merger = f"{name}.deepstack_merger_list.{number}"
            if block < len(blocks) and block not in self.deepstack_mergers:
                self.deepstack_mergers[block] = self._merger(builder, merger, square_width)
            else:
                builder.skip(re.escape(merger) + r"\..*")

    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        config = self._config
        x = ops.buffer((patches.num_patches, config.hidden_size))
        num_frames = config.temporal_patch_size
        yield from embed_patches(ops, patches, self.patch_embedding, out=x, num_frames=num_frames)
        table_side = math.isqrt(config.num_position_embeddings)
        for run in patches.runs(len(x), 4 * config.hidden_size):
            table = self.position_embedding.value
            patches.add_interpolated(x[run.part], run.part, table, table_side)
            yield run.work

        width = config.out_hidden_size
        out = ops.buffer((patches.num_tokens, config.embeddings_per_token * width))
        taps = {}
        for level, block in enumerate(config.deepstack_blocks, 1):
            columns = out[:, level * width : (level + 1) * width]
            taps[block] = partial(self.deepstack_mergers[block], ops, patches, x, out=columns)
        angles = patches.rope_angles(config.rope_theta, config.head_dim)
        yield from self.encoder(ops, patches, x, angles, taps=taps)
        yield from self.merger(ops, patches, x, out=out[:, :width])
        return out

    def _block(self, builder: ManifestBuilder, name: str) -> EncoderBlock:
        width = self._config.hidden_size
        inner = self._config.intermediate_size
        return EncoderBlock(
            attention_norm=LayerNorm(builder, f"{name}.norm1", width, NORM_EPS),
            qkv_proj=VisionLinear(builder, {f"{name}.attn.qkv": 3 * width}, width, bias=True),
            o_proj=VisionLinear(builder, {f"{name}.attn.proj": width}, width, bias=True),
            mlp_norm=LayerNorm(builder, f"{name}.norm2", width, NORM_EPS),
            up_proj=VisionLinear(builder, {f"{name}.mlp.linear_fc1": inner}, width, bias=True),
            down_proj=VisionLinear(builder, {f"{name}.mlp.linear_fc2": width}, inner, bias=True),
            activation=ACTIVATIONS[self._config.hidden_act.strip().lower()],
        )

    def _merger(self, builder: ManifestBuilder, name: str, norm_width: int) -> Merger:
        return Merger(
            builder,
            self._config,
            norm=LayerNorm(builder, f"{name}.norm", norm_width, NORM_EPS),
            up_module=f"{name}.linear_fc1",
            down_module=f"{name}.linear_fc2",
        )
