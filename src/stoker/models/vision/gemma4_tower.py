"""Gemma 4's vision tower, whose blocks are like its language model's, with RoPE along both axes."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.layers.linear import Span, split_columns
from stoker.layers.norm import RmsNorm, WeightlessRmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.fields import GELU_TANH_NAMES, Count, Json, check_allowed, read_field
from stoker.models.overrides import rope_parameters
from stoker.models.vision.attention import Heads, TileAttention
from stoker.models.vision.encoder import VisionLinear, mean_of_each_token, work_per_row
from stoker.models.vision.gemma4_inputs import (
    BudgetTiling,
    PatchSizes,
    PositionTable,
    TokenGrid,
    read_checked_processor,
)
from stoker.models.vision.tiling import TextCodec, Tiling
from stoker.models.vision.tower import (
    MAX_RUN_ROWS,
    Patches,
    Sliced,
    Tower,
    VisionConfig,
    stated_vision_fields,
)
from stoker.ops.interface import Array, Ops

TOWER = "model.vision_tower"


class Gemma4VisionConfig(VisionConfig, kw_only=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    rms_norm_eps: float = 1e-6
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] = 100.0
    position_embedding_size: Count = 10240  # in patches, along each axis
    use_clipped_linears: bool = False
    standardize: bool = False

    tensor_pattern: ClassVar[str] = r"model\.(vision_tower|embed_vision)\..*"
    tiles_differ_in_size: ClassVar[bool] = True

    @staticmethod
    def is_present(files: ModelFiles) -> bool:
        return files.config.get("vision_config") is not None

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        fields = stated_vision_fields(files)
        for name in ("rope_parameters", "rope_scaling"):
            read_field(fields, name, Json | None)
        fields |= rope_parameters(fields)
        check_allowed(
            fields, {"hidden_activation": GELU_TANH_NAMES, "rope_type": ("axial", "default")}
        )
        sizes = msgspec.convert(fields, PatchSizes, strict=False)
        processor = read_checked_processor(files, sizes)
        # The tower itself maps the processor's range of 0 to 1 to the range of -1 to 1.
        normalisation = processor.as_fields()
        fields["gains"] = [2 * gain for gain in normalisation["gains"]]
        fields["offsets"] = [2 * offset - 1 for offset in normalisation["offsets"]]
        fields["patch_size"] = sizes.patch_size
        fields["merge_size"] = sizes.pooling_kernel_size
        fields["max_tokens"] = processor.max_soft_tokens
        config = msgspec.convert(fields, cls, strict=False)
        if config.head_dim % 4:
            raise StartupError("the vision tower's head_dim must be a multiple of 4")
        if config.num_attention_heads % config.num_key_value_heads:
            raise StartupError(
                "the vision tower's num_attention_heads must be a multiple of num_key_value_heads"
            )
        return config

    @classmethod
    def build_tiling(cls, files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        config = cls.read(files, text_hidden_size=0)
        grid = TokenGrid(
            token_side=config.token_side,
            longest_side=config.position_embedding_size // config.merge_size,
        )
        return BudgetTiling(files, tokenizer, grid)

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        return Gemma4Tower(builder, self, text_hidden_size)


class Gemma4Tower:
    """It averages each token's square of patches, and normalises and projects that."""

    def __init__(self, builder: ManifestBuilder, config: Gemma4VisionConfig, outputs: int) -> None:
        width = config.hidden_size
        self._config = config
        self._heads = Heads(config.num_attention_heads, config.head_dim, builder.dtype)
        embedder = f"{TOWER}.patch_embedder"
        self.patch_embedding = VisionLinear(
            builder, {f"{embedder}.input_proj": width}, 3 * config.patch_size**2
        )
        self.positions = PositionTable(
            builder,
            f"{embedder}.position_embedding_table",
            shape=(2, config.position_embedding_size, width),
        )
        self.blocks = [
            _Block(builder, f"{TOWER}.encoder.layers.{index}", config)
            for index in range(config.num_hidden_layers)
        ]
        self._pooled_scale = builder.constant("pooled scale", [width**0.5])
        if config.standardize:
            self._centres = builder.tensor({f"{TOWER}.std_bias": (width,)})
            self._scales = builder.tensor({f"{TOWER}.std_scale": (width,)})
        self.embedder = MultimodalEmbedder(builder, width, outputs, config.rms_norm_eps)

        # A patch has its hidden state, its queries and its angles, and its keys and values.
        patch_bytes = 4 * (width + self._heads.width + config.head_dim) + self._heads.kv_bytes
        run_bytes = 4 * MAX_RUN_ROWS * sum(_RunBuffers.widths(config))
        builder.workspace("vision encoder", config.max_patches * patch_bytes + run_bytes)

    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        config = self._config
        x = yield from self._embed(ops, patches)
        angles = patches.rope_angles(config.rope_theta, config.head_dim)
        attention = TileAttention(ops, patches, self._heads, angles)
        buffers = _RunBuffers(ops, config, min(MAX_RUN_ROWS, len(x)))
        for block in self.blocks:
            yield from block(ops, patches, x, attention, buffers)

        pooled = mean_of_each_token(ops, patches, x)
        ops.rescale(pooled, self._pooled_scale.value)
        if config.standardize:
            ops.rescale(pooled, self._scales.value, self._centres.value)
        return (yield from self.embedder(ops, patches, pooled))

    def _embed(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        x = ops.buffer((patches.num_patches, self._config.hidden_size))
        rows, columns = patches.coordinates()
        row_indices = rows + self._config.position_embedding_size  # The columns' vectors are first.
        for part, _, work in patches.runs(len(x), work_per_row(self.patch_embedding)):
            self.patch_embedding(ops, patches.pixels(part, channels_last=True), out=x[part])
            self.positions.add(ops, x[part], columns[part])
            self.positions.add(ops, x[part], row_indices[part])
            yield work
        return x


class MultimodalEmbedder:
    """Normalises a tower's result, and projects it to the language model's width."""

    def __init__(self, builder: ManifestBuilder, inputs: int, outputs: int, eps: float) -> None:
        self.norm = WeightlessRmsNorm(builder, inputs, eps)
        module = "model.embed_vision.embedding_projection"
        self.projection = VisionLinear(builder, {module: outputs}, inputs)

    def __call__(self, ops: Ops, patches: Patches, x: Array) -> Sliced[Array]:
        """It overwrites `x`, which has a row for each token."""
        self.norm(ops, x, out=x)
        out = ops.buffer((len(x), self.projection.outputs))
        for run in patches.runs(len(x), work_per_row(self.projection)):
            self.projection(ops, x[run.part], out=out[run.part])
            yield run.work
        return out


class _RunBuffers:
    """Memory for one run of patches, which all blocks use in turn."""

    def __init__(self, ops: Ops, config: Gemma4VisionConfig, num_rows: int) -> None:
        buffers = (ops.buffer((num_rows, width)) for width in self.widths(config))
        self.narrow, self.qkv, self.gate, self.up, self.clipped = buffers

    @staticmethod
    def widths(config: Gemma4VisionConfig) -> tuple[int, ...]:
        width = config.hidden_size
        inner = config.intermediate_size
        heads_width = config.num_attention_heads * config.head_dim
        return width, 3 * heads_width, inner, inner, max(width, heads_width, inner)


class _ClippedLinear:
    """The E models store bounds on each projection's inputs and outputs, so none can be fused."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        config: Gemma4VisionConfig,
        *,
        inputs: int,
        outputs: int,
        order: Sequence[range] = (),  # the stored outputs to compute; by default all, in order
    ) -> None:
        module = f"{name}.linear"
        spans = [Span(module, run.start, len(run)) for run in order]
        self.linear = VisionLinear(builder, {module: outputs}, inputs, spans=spans)
        self._is_clipped = config.use_clipped_linears
        if self._is_clipped:
            self._input_bounds, self._output_bounds = (
                builder.tensor({f"{name}.{side}_min": (), f"{name}.{side}_max": ()}, flat=True)
                for side in ("input", "output")
            )

    def __call__(self, ops: Ops, x: Array, buffers: _RunBuffers, *, out: Array) -> Array:
        if not self._is_clipped:
            return self.linear(ops, x, out=out)
        clipped = buffers.clipped[: len(x), : x.shape[1]]
        ops.clamp(clipped, x, self._input_bounds.value)
        ops.clamp(out, self.linear(ops, clipped, out=out), self._output_bounds.value)
        return out


class _Block:
    """Computes x += norm(attention(norm(x))), and then x += norm(mlp(norm(x)))."""

    def __init__(self, builder: ManifestBuilder, name: str, config: Gemma4VisionConfig) -> None:
        width = config.hidden_size
        inner = config.intermediate_size
        eps = config.rms_norm_eps
        head_dim = config.head_dim
        num_heads = config.num_attention_heads
        self._heads_width = num_heads * head_dim

        # A stored head has the pairs of the patch's column in its first half, and those of its row
        # in its second. The kernels pair columns across the whole head, with the row's pairs first.
        quarter = head_dim // 4
        rotary_order = [range(index * quarter, (index + 1) * quarter) for index in (2, 0, 3, 1)]

        def of_heads(module: str, stored_heads: int, order: list[range]) -> _ClippedLinear:
            """A head that several queries share is repeated for each of them."""
            firsts = [head * stored_heads // num_heads * head_dim for head in range(num_heads)]
            runs = [range(first + run.start, first + run.stop) for first in firsts for run in order]
            return projection(f"self_attn.{module}", width, stored_heads * head_dim, runs)

        def projection(
            module: str, inputs: int, outputs: int, order: Sequence[range] = ()
        ) -> _ClippedLinear:
            return _ClippedLinear(
                builder, f"{name}.{module}", config, inputs=inputs, outputs=outputs, order=order
            )

        self.attention_norm = RmsNorm(builder, f"{name}.input_layernorm", width, eps)
        self.q_proj = of_heads("q_proj", num_heads, rotary_order)
        self.k_proj = of_heads("k_proj", config.num_key_value_heads, rotary_order)
        self.v_proj = of_heads("v_proj", config.num_key_value_heads, [range(head_dim)])
        self.qk_norms = [
            RmsNorm(builder, f"{name}.self_attn.{each}_norm", head_dim, eps, rows=rotary_order)
            for each in "qk"
        ]
        self.v_norm = WeightlessRmsNorm(builder, head_dim, eps)
        self.o_proj = projection("self_attn.o_proj", self._heads_width, width)
        self.post_attention_norm = RmsNorm(builder, f"{name}.post_attention_layernorm", width, eps)

        self.mlp_norm = RmsNorm(builder, f"{name}.pre_feedforward_layernorm", width, eps)
        self.gate_proj = projection("mlp.gate_proj", width, inner)
        self.up_proj = projection("mlp.up_proj", width, inner)
        self.down_proj = projection("mlp.down_proj", inner, width)
        self.post_mlp_norm = RmsNorm(builder, f"{name}.post_feedforward_layernorm", width, eps)

    def __call__(
        self, ops: Ops, patches: Patches, x: Array, attention: TileAttention, buffers: _RunBuffers
    ) -> Sliced[None]:
        for part, rows, work in patches.runs(len(x), 3 * work_per_row(self.q_proj.linear)):
            normed = self.attention_norm(ops, x[part], out=buffers.narrow[:rows])
            q, k, v = split_columns(buffers.qkv[:rows], self._heads_width, self._heads_width)
            self.q_proj(ops, normed, buffers, out=q)
            self.k_proj(ops, normed, buffers, out=k)
            self.v_norm(ops, self.v_proj(ops, normed, buffers, out=v), out=v)
            attention.store(buffers.qkv[:rows], part, self.qk_norms)
            yield work

        row_work = work_per_row(self.o_proj.linear) + 3 * work_per_row(self.up_proj.linear)
        for part, rows, work in patches.runs(len(x), row_work):
            attended = buffers.qkv[:rows, : self._heads_width]
            yield from attention.attend(attended, part, scale=1.0)
            y = self.o_proj(ops, attended, buffers, out=buffers.narrow[:rows])
            ops.add(x[part], self.post_attention_norm(ops, y, out=y))

            normed = self.mlp_norm(ops, x[part], out=y)
            hidden = self.up_proj(ops, normed, buffers, out=buffers.up[:rows])
            gate = self.gate_proj(ops, normed, buffers, out=buffers.gate[:rows])
            ops.activate(hidden, "gelu_tanh", gate)
            self.down_proj(ops, hidden, buffers, out=y)
            ops.add(x[part], self.post_mlp_norm(ops, y, out=y))
            yield work
