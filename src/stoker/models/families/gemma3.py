"""Gemma 3: sandwich norms, windows in five layers of six, and a SigLIP tower for images."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Self

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention, QkNorm
from stoker.layers.mlp import Mlp
from stoker.layers.norm import RmsNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.records import MatrixSpec, Piece
from stoker.models.config import Architecture
from stoker.models.fields import (
    GELU_TANH_NAMES,
    AllowedValues,
    Count,
    Json,
    Positive,
    check_allowed,
    read_field,
    without_nulls,
)
from stoker.models.model import DecoderLayer, Hyperparameters
from stoker.models.post_norm import SandwichNormLayer
from stoker.models.vision.encoder import mean_of_each_token
from stoker.models.vision.siglip import Siglip, SiglipConfig
from stoker.models.vision.tiling import (
    Resampling,
    ResizableImage,
    Size,
    TextCodec,
    Tiling,
    read_processor,
    stated_token,
    token_id,
)
from stoker.models.vision.tower import Normalisation, Patches, Sliced, Tower, stated_vision_fields
from stoker.models.windowed import SLIDING_ATTENTION, RopeByLayerTypeConfig
from stoker.ops.interface import Array, Glu, Ops
from stoker.ops.layouts import MatrixShape

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma3Config(RopeByLayerTypeConfig, kw_only=True):
    # The published files of the larger models leave out most of these.
    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6  # Every layer with a multiple of this as its number is full.
    rope_local_base_freq: Positive = 10000.0
    final_logit_softcapping: Positive | None = None
    # Gemma 2 had this cap. transformers reads it for Gemma 3 too, but never applies it.
    attn_logit_softcapping: Positive | None = None

    default_rope_theta: ClassVar[float] = 1e6
    default_sliding_window: ClassVar[int | None] = 4096
    hidden_acts: ClassVar[tuple[str, ...]] = GELU_TANH_NAMES
    allowed_values: ClassVar[AllowedValues] = {
        "hidden_activation": GELU_TANH_NAMES,
        "use_bidirectional_attention": (False,),
    }
    # The published checkpoints have the layout of transformers 4.50, which has changed twice since.
    tensor_renames: ClassVar[Mapping[str, str]] = {
        "model.language_model.model.": "model.language_model.",
        "language_model.model.": "model.language_model.",
        "language_model.lm_head.": "lm_head.",
        "model.vision_tower.": "vision_tower.",
        "vision_tower.vision_model.": "vision_tower.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    }

    def slides_by_default(self, raw: Json, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def default_rope(self, raw: Json, layer_type: str) -> Json:
        return {"rope_theta": self.rope_local_base_freq} if layer_type == SLIDING_ATTENTION else {}

    @property
    def context_limit(self) -> int:
        """The stated limit already includes the linear scaling of the full layers."""
        if self.rope.rope_type == "linear":
            return self.max_position_embeddings
        return super().context_limit

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(
            one_plus_weight=True,
            embedding_scale=self.hidden_size**0.5,
            logits_soft_cap=self.final_logit_softcapping,
        )

    def build_layer(
        self, builder: ManifestBuilder, name: str, index: int, rope: RotaryEmbedding
    ) -> DecoderLayer:
        mixer = self.build_mixer(builder, name, index, rope)
        mlp = self.build_mlp(builder, name, index)
        return SandwichNormLayer(builder, name, self.hparams, mixer=mixer, mlp=mlp)

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope,
            softmax_scale=self.query_pre_attn_scalar**-0.5,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps, one_plus_weight=True),
            window=self.window(index),
            look_ahead=self.images_see_ahead,
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        name = f"{layer}.mlp"
        return Mlp(builder, name, self.hidden_size, self.intermediate_size, glu=Glu("gelu_tanh"))


class Gemma3WithImagesConfig(Gemma3Config, kw_only=True):
    def complete(self, raw: Json) -> None:
        super().complete(raw)
        self.final_logit_softcapping = None  # transformers caps only a text-only model's logits.

    @property
    def images_see_ahead(self) -> bool:
        return True


class Extent(msgspec.Struct):
    height: Count
    width: Count


class Processor(Normalisation):
    size: Extent | None = None  # by default the tower's
    image_seq_length: Count | None = None  # in tokens; by default the model's
    resample: Resampling = 2


class Gemma3VisionConfig(SiglipConfig, kw_only=True):
    hidden_size: Count = 768
    num_attention_heads: Count = 12
    patch_size: Count = 16

    tensor_pattern: ClassVar[str] = r"(vision_tower|multi_modal_projector)\..*"

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        check_allowed(files.image_settings(), {"do_pan_and_scan": (False,), "do_resize": (True,)})
        processor = read_processor(files, Processor)
        num_tokens = read_field(without_nulls(files.config), "mm_tokens_per_image", Count, 256)
        fields = stated_vision_fields(files) | processor.as_fields()
        fields |= {"max_tokens": num_tokens, "merge_size": 1}
        config = msgspec.convert(fields, cls, strict=False)

        patches_per_side = config.image_size // config.patch_size
        config.merge_size = patches_per_side // math.isqrt(num_tokens)
        if config.max_patches != patches_per_side**2:
            raise StartupError(
                f"mm_tokens_per_image {num_tokens} does not divide the vision tower's "
                f"{patches_per_side} by {patches_per_side} patches into equal squares"
            )
        config.check()
        if processor.size not in (None, Extent(config.image_size, config.image_size)):
            raise StartupError("the processor's size is not the vision tower's image_size")
        if processor.image_seq_length not in (None, num_tokens):
            raise StartupError("the processor's image_seq_length is not mm_tokens_per_image")
        return config

    @classmethod
    def build_tiling(cls, files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        return SquareTiling(files, tokenizer)

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        return Gemma3Tower(builder, self, text_hidden_size)


class Gemma3Tower:
    """It averages each token's square of patches, and normalises and projects that."""

    def __init__(self, builder: ManifestBuilder, config: SiglipConfig, outputs: int) -> None:
        width = config.hidden_size
        self.siglip = Siglip(builder, "vision_tower", config)
        builder.skip(r"vision_tower\.head\..*")  # SigLIP's own pooling, if it was saved
        norm = "multi_modal_projector.mm_soft_emb_norm"
        self.norm = RmsNorm(builder, norm, width, config.layer_norm_eps, one_plus_weight=True)
        weight = "multi_modal_projector.mm_input_projection_weight"
        self.projection = builder.matrix(
            MatrixSpec(
                name=weight,
                shape=MatrixShape(outputs, width),
                pieces=(Piece(weight, (width, outputs), first=0, rows=width, transposed=True),),
                min_precision="dtype",
                role="vision",
            )
        )

    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        x = yield from self.siglip(ops, patches)
        x = mean_of_each_token(ops, patches, x)
        self.norm(ops, x, out=x)
        out = ops.buffer((len(x), self.projection.spec.shape.outputs))
        for run in patches.runs(len(x), self.projection.spec.multiply_adds):
            ops.linear(out[run.part], x[run.part], self.projection.value)
            yield run.work
        return out


class SquareTiling:
    """It stretches every image over one square tile. It is an `OpenerTiling`."""

    margin = "\n\n"

    def __init__(self, files: ModelFiles, tokenizer: TextCodec) -> None:
        self._config = Gemma3VisionConfig.read(files, text_hidden_size=0)
        self._resample = read_processor(files, Processor).resample
        opener = token_id(tokenizer, "<start_of_image>", 255999)
        closer = token_id(tokenizer, "<end_of_image>", 256000)
        feature = token_id(tokenizer, "<image_soft_token>", 262144)
        self.token = stated_token(files, "boi_token_id", "boi_token_index", default=opener)
        self._closer = stated_token(files, "eoi_token_id", "eoi_token_index", default=closer)
        self.feature_token = stated_token(
            files, "image_token_id", "image_token_index", default=feature
        )
        self.marker = tokenizer.piece(self.token)

    def expand(self, size: Size) -> list[int]:
        return [self.token, *[self.feature_token] * self._config.max_tokens, self._closer]

    def tiles(self, image: ResizableImage) -> list["Image"]:
        side, covered = self._config.image_size, self._config.covered_side
        return [image.resized((side, side), self._resample).crop((0, 0, covered, covered))]


ARCHITECTURES = [
    Architecture("Gemma3ForCausalLM", "gemma3_text", Gemma3Config.read, may_nest=True),
    Architecture(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        Gemma3WithImagesConfig.read,
        may_nest=True,
        vision=Gemma3VisionConfig,
    ),
]
