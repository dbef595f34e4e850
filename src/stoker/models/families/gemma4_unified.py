"""Gemma 4 Unified: Gemma 4's dense decoder, which takes an image's pixels with no encoder."""

from collections.abc import Mapping
from typing import ClassVar, Self

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.layers.norm import LayerNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.families.gemma4 import Gemma4Config
from stoker.models.fields import Count, CountOrZero, Json
from stoker.models.vision.encoder import VisionLinear, work_per_row
from stoker.models.vision.gemma4_inputs import (
    BudgetTiling,
    PatchSizes,
    PositionTable,
    TokenGrid,
    read_checked_processor,
)
from stoker.models.vision.gemma4_tower import MultimodalEmbedder
from stoker.models.vision.tiling import TextCodec, Tiling
from stoker.models.vision.tower import Patches, Sliced, Tower, VisionConfig, stated_vision_fields
from stoker.ops.interface import Array, Ops

EMBEDDER = "model.vision_embedder"
LAYER_NORM_EPS = 1e-5  # torch's default; `rms_norm_eps` is only that of the last norm


class Gemma4UnifiedConfig(Gemma4Config, kw_only=True):
    max_position_embeddings: Count = 262144
    hidden_size_per_layer_input: CountOrZero = 0

    default_sliding_window: ClassVar[int | None] = 1024
    # transformers holds the tensors under the first of these names, and can save them so.
    tensor_renames: ClassVar[Mapping[str, str]] = {
        "embed_vision.patch_": "vision_embedder.patch_",
        "embed_vision.pos_": "vision_embedder.pos_",
        "embed_vision.multimodal_embedder.": "embed_vision.",
    }

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        if "use_bidirectional_attention" not in raw:  # A stated null turns it off.
            self.use_bidirectional_attention = "vision"


class PixelEmbedderConfig(VisionConfig, kw_only=True):
    """Each token is one large patch."""

    # There are no blocks, so these mean nothing.
    hidden_size: Count = 1
    intermediate_size: Count = 1
    num_hidden_layers: Count = 1
    num_attention_heads: Count = 1

    mm_embed_dim: Count = 3840
    output_proj_dims: Count = 3840
    mm_posemb_size: Count = 1120  # in tokens, along each axis
    rms_norm_eps: float = 1e-6

    tensor_pattern: ClassVar[str] = r"model\.(vision_embedder|embed_vision)\..*"
    tiles_differ_in_size: ClassVar[bool] = True

    @staticmethod
    def is_present(files: ModelFiles) -> bool:
        return files.config.get("vision_config") is not None

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        fields = stated_vision_fields(files)
        sizes = msgspec.convert(fields, PatchSizes, strict=False)
        processor = read_checked_processor(files, sizes)
        fields |= processor.as_fields()
        fields["patch_size"] = sizes.token_side
        fields["merge_size"] = 1
        fields["max_tokens"] = processor.max_soft_tokens
        config = msgspec.convert(fields, cls, strict=False)
        if config.output_proj_dims != config.mm_embed_dim:
            raise StartupError("the vision embedder's output_proj_dims is not its mm_embed_dim")
        return config

    @classmethod
    def build_tiling(cls, files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        config = cls.read(files, text_hidden_size=0)
        grid = TokenGrid(token_side=config.patch_size, longest_side=config.mm_posemb_size)
        return BudgetTiling(files, tokenizer, grid)

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        return PixelEmbedder(builder, self, text_hidden_size)


class PixelEmbedder:
    """Computes embedder(norm(norm(projection(norm(pixels))) + position))."""

    def __init__(self, builder: ManifestBuilder, config: PixelEmbedderConfig, outputs: int) -> None:
        width = config.mm_embed_dim
        num_values = 3 * config.patch_size**2
        self.pixel_norm = LayerNorm(builder, f"{EMBEDDER}.patch_ln1", num_values, LAYER_NORM_EPS)
        dense = {f"{EMBEDDER}.patch_dense": width}
        self.projection = VisionLinear(builder, dense, num_values, bias=True)
        self.patch_norm = LayerNorm(builder, f"{EMBEDDER}.patch_ln2", width, LAYER_NORM_EPS)
        self.positions = PositionTable(
            builder, f"{EMBEDDER}.pos_embedding", shape=(config.mm_posemb_size, 2, width)
        )
        self.position_norm = LayerNorm(builder, f"{EMBEDDER}.pos_norm", width, LAYER_NORM_EPS)
        self.embedder = MultimodalEmbedder(builder, width, outputs, config.rms_norm_eps)
        builder.workspace("vision embedder", config.max_tokens * 4 * (num_values + 2 * width))

    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        x = ops.buffer((patches.num_tokens, self.projection.outputs))
        rows, columns = patches.coordinates()
        # The table has a column's vector and then a row's for each position.
        column_indices, row_indices = 2 * columns, 2 * rows + 1
        for part, _, work in patches.runs(len(x), work_per_row(self.projection)):
            pixels = patches.pixels(part, channels_last=True)
            y = self.projection(ops, self.pixel_norm(ops, pixels, out=pixels), out=x[part])
            self.patch_norm(ops, y, out=y)
            self.positions.add(ops, y, column_indices[part])
            self.positions.add(ops, y, row_indices[part])
            self.position_norm(ops, y, out=y)
            yield work
        return (yield from self.embedder(ops, patches, x))


ARCHITECTURES = [
    Architecture(
        "Gemma4UnifiedForCausalLM", "gemma4_unified_text", Gemma4UnifiedConfig.read, may_nest=True
    ),
    Architecture(
        "Gemma4UnifiedForConditionalGeneration",
        "gemma4_unified",
        Gemma4UnifiedConfig.read,
        may_nest=True,
        vision=PixelEmbedderConfig,
    ),
]
