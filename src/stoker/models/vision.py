"""The vision towers of GLM-5.3-Flash and SmolVLM: from a picture to embeddings."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.contract.messages import ImageTile
from stoker.layers.basic import LayerNorm, Linear, RmsNorm, gate_up
from stoker.layers.encoder import SLICE_ROWS, Block, Encoder, slices
from stoker.models.config.common import VisionConfig
from stoker.models.config.vision import GlmVisionConfig, SiglipConfig
from stoker.ops.interface import Activation, Array, Ops
from stoker.weights.blueprint import Blueprint, upload

NORMALISED_AT_ONCE = 1 << 14  # values, so that their float64 temporaries stay in the CPU's cache
TowerLinear = partial(Linear, coarsest="dtype")  # a tower is small, and is not rounded


class Tower(ABC):
    def __init__(self, plan: Blueprint, config: VisionConfig, blocks: list[Block]) -> None:
        self.config = config
        patches = config.most_tokens * config.merge**2
        self.encoder = Encoder(
            plan, blocks, config.hidden_size, config.num_attention_heads, patches
        )

    @abstractmethod
    def encode(self, ops: Ops, tile: ImageTile) -> Array:
        """[picture.tokens, the language model's width]."""

    def sizes(self) -> list[int]:
        """Pictures of these many tokens meet every size of slice, and need the most memory."""
        return [self.config.most_tokens]

    def by_token(self, grid: NDArray[Any]) -> NDArray[Any]:
        """From [row, column, ...] of patches to [patch, ...], with a token's patches together."""
        side = self.config.merge
        squares = grid.reshape(len(grid) // side, side, -1, side, *grid.shape[2:])
        return squares.swapaxes(1, 2).reshape(-1, *grid.shape[2:])

    def patches(self, ops: Ops, tile: ImageTile, frames: int = 1) -> Iterator[tuple[slice, Array]]:
        """Slices of normalised patches, each ordered (channel, frame, y, x)."""
        size = self.config.patch_size
        pixels = np.frombuffer(tile.pixels, np.uint8)
        grid = pixels.reshape(tile.height // size, size, -1, size, 3).transpose(0, 2, 4, 1, 3)
        patches = self.by_token(grid).reshape(-1, 3, size * size)
        gains, offsets = np.array([self.config.gains, self.config.offsets])[..., None]
        values = np.empty((min(SLICE_ROWS, len(patches)), 3, frames, size * size), np.float32)
        run = max(1, NORMALISED_AT_ONCE // (3 * size * size))
        for part, rows in slices(len(patches)):
            for first in range(0, rows, run):
                normalised = patches[part][first : first + run] * gains + offsets
                values[first : first + len(normalised)] = normalised[:, :, None]
            yield part, upload(values[:rows].reshape(rows, -1), ops)


class GlmTower(Tower):
    ROOT = "model.visual"
    # Checkpoints state 1e-5. vLLM reports that each block's two norms were trained with this, and
    # that descriptions of images degrade without it.
    BLOCK_NORM_EPS = 1e-6

    def __init__(self, plan: Blueprint, config: GlmVisionConfig) -> None:
        root, width, out = self.ROOT, config.hidden_size, config.out_hidden_size
        names = [f"{root}.blocks.{index}" for index in range(config.num_hidden_layers)]
        super().__init__(plan, config, [self._block(plan, config, name) for name in names])
        self.frames, inner = config.temporal_patch_size, config.projection_intermediate_size
        pairs = width // config.num_attention_heads // 4  # for rows, and as many for columns
        self.frequencies = (config.rope_theta ** -(np.arange(pairs) / pairs)).astype(np.float32)
        patch = 3, self.frames, config.patch_size, config.patch_size
        self.embed = TowerLinear(plan, {f"{root}.patch_embed.proj": width}, patch, bias=True)
        self.norm = RmsNorm(plan, f"{root}.post_layernorm", width, config.rms_norm_eps)
        square = width, config.merge, config.merge
        self.merge = TowerLinear(plan, {f"{root}.downsample": out}, square, bias=True)
        merger, limit = f"{root}.merger", config.swiglu_limit
        self.project = TowerLinear(plan, {f"{merger}.proj": out}, out)
        self.merged_norm = LayerNorm(plan, f"{merger}.post_projection_norm", out, 1e-5)
        self.up = gate_up(plan, merger, out, inner, bias=False, limit=limit, coarsest="dtype")
        self.down = TowerLinear(plan, {f"{merger}.down_proj": out}, inner)
        self.merger_widths = width * config.merge**2, out, inner
        plan.reserved_bytes += SLICE_ROWS * 4 * sum(self.merger_widths)

    @staticmethod
    def _block(plan: Blueprint, config: GlmVisionConfig, name: str) -> Block:
        width, inner, bias = config.hidden_size, config.intermediate_size, config.attention_bias
        norm, limit = partial(RmsNorm, plan, eps=config.rms_norm_eps), config.swiglu_limit
        head_dim = width // config.num_attention_heads
        qkv = {f"{name}.attn.qkv": 3 * width}
        if plan.holds(f"{name}.attn.q_proj"):  # a quantiser splits it, and may leave it beside them
            qkv = {f"{name}.attn.{each}_proj": width for each in "qkv"}
            plan.skip(re.escape(name) + r"\.attn\.qkv\.(weight|bias)")
        return Block(
            norm(f"{name}.norm1", width, eps=GlmTower.BLOCK_NORM_EPS),
            TowerLinear(plan, qkv, width, bias=bias),
            [norm(f"{name}.attn.{each}_norm", head_dim) for each in "qk"],
            TowerLinear(plan, {f"{name}.attn.proj": width}, width, bias=bias),
            norm(f"{name}.norm2", width, eps=GlmTower.BLOCK_NORM_EPS),
            gate_up(plan, f"{name}.mlp", width, inner, bias=bias, limit=limit, coarsest="dtype"),
            None,
            TowerLinear(plan, {f"{name}.mlp.down_proj": width}, inner, bias=bias),
        )

    def sizes(self) -> list[int]:
        return [1 << power for power in range(SLICE_ROWS.bit_length())] + super().sizes()

    def encode(self, ops: Ops, tile: ImageTile) -> Array:
        size, width = self.config.patch_size, self.config.hidden_size
        grid = np.indices((tile.height // size, tile.width // size), np.float32)
        places = self.by_token(grid.transpose(1, 2, 0))
        angles = (places[..., None] * self.frequencies).reshape(len(places), -1)
        x = ops.buffer((len(places), width))
        for part, patches in self.patches(ops, tile, self.frames):
            self.embed(ops, x[part], patches)
        self.encoder(ops, x, upload(np.hstack([np.cos(angles), np.sin(angles)]), ops))

        squares = self.norm(ops, x, x).reshape(tile.tokens, -1, width)
        out = ops.buffer((tile.tokens, self.down.outputs))
        buffers = [ops.buffer((SLICE_ROWS, each)) for each in self.merger_widths]
        for part, rows in slices(tile.tokens):
            square, merged, hidden = (buffer[:rows] for buffer in buffers)
            square.reshape(rows, width, -1)[:] = squares[part].swapaxes(1, 2)
            self.project(ops, merged, self.merge(ops, out[part], square))
            ops.activate(self.merged_norm(ops, merged, merged), "gelu")
            self.down(ops, out[part], self.up(ops, hidden, merged))
        return out


class SiglipTower(Tower):
    """Every picture is one tile of the same size, with learned positions."""

    def __init__(self, plan: Blueprint, config: SiglipConfig, out: int) -> None:
        root, width = "model.vision_model", config.hidden_size
        names = [f"{root}.encoder.layers.{index}" for index in range(config.num_hidden_layers)]
        super().__init__(plan, config, [self._block(plan, config, name) for name in names])
        side, patch = config.image_size // config.patch_size, (3, *[config.patch_size] * 2)
        name = f"{root}.embeddings"
        self.embed = TowerLinear(plan, {f"{name}.patch_embedding": width}, patch, bias=True)
        self.positions = plan.tensor(
            {f"{name}.position_embedding.weight": (side * side, width)},
            lambda table: self.by_token(table.reshape(side, side, width)),
        )
        self.norm = LayerNorm(plan, f"{root}.post_layernorm", width, config.layer_norm_eps)
        connector = {"model.connector.modality_projection.proj": out}
        self.project = TowerLinear(plan, connector, width * config.merge**2)

    @staticmethod
    def _block(plan: Blueprint, config: SiglipConfig, name: str) -> Block:
        width, inner = config.hidden_size, config.intermediate_size
        linear, eps = partial(TowerLinear, plan, bias=True), config.layer_norm_eps
        activation: Activation = "gelu" if config.hidden_act.lower() == "gelu" else "gelu_tanh"
        return Block(
            LayerNorm(plan, f"{name}.layer_norm1", width, eps),
            linear({f"{name}.self_attn.{each}_proj": width for each in "qkv"}, width),
            [],
            linear({f"{name}.self_attn.out_proj": width}, width),
            LayerNorm(plan, f"{name}.layer_norm2", width, eps),
            linear({f"{name}.mlp.fc1": inner}, width),
            activation,
            linear({f"{name}.mlp.fc2": width}, inner),
        )

    def encode(self, ops: Ops, tile: ImageTile) -> Array:
        x = ops.buffer(self.positions.value.shape)
        x[:] = self.positions.value
        for part, patches in self.patches(ops, tile):
            self.embed(ops, x[part], patches, accumulate=True)
        self.encoder(ops, x)
        out = ops.buffer((tile.tokens, self.project.outputs))
        return self.project(ops, out, self.norm(ops, x, x).reshape(tile.tokens, -1))
