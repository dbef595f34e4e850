"""Qwen2.5-VL: Qwen2 with M-RoPE in sections, behind a tower whose blocks mostly have windows."""

from typing import ClassVar, Self

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.layers.mlp import gate_up_modules
from stoker.layers.norm import RmsNorm
from stoker.layers.rope import RopeConfig
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.families.qwen2 import Qwen2Config
from stoker.models.fields import AllowedValues, Count, CountOrZero, Json, read_field
from stoker.models.model import Model
from stoker.models.overrides import ROPE_OBJECTS
from stoker.models.vision.encoder import Encoder, EncoderBlock, VisionLinear, embed_patches
from stoker.models.vision.qwen import NORM_EPS, Merger, QwenVisionConfig, find_root
from stoker.models.vision.tower import Patches, Sliced, Tower
from stoker.ops.interface import SWIGLU, Array, Ops


class Qwen25VlConfig(Qwen2Config, kw_only=True):
    num_key_value_heads: Count = 8
    rms_norm_eps: float = 1e-5

    default_rope_theta: ClassVar[float] = 1e6

    def slides_by_default(self, raw: Json, index: int) -> bool:
        return bool(index >= read_field(raw, "max_window_layers", int, default=80))

    def read_rope(self, raw: Json) -> RopeConfig:
        """The published files call unscaled frequencies "mrope"."""
        for name in ROPE_OBJECTS:
            rope = raw.get(name)
            if isinstance(rope, dict) and (rope.get("rope_type") or rope.get("type")) == "mrope":
                raw = raw | {name: rope | {"rope_type": "default"}}
        return super().read_rope(raw)

    def build(self, builder: ManifestBuilder) -> Model:
        if self.vision is None:  # A text-only export may have kept the tower's tensors.
            builder.skip(WindowedVisionConfig.tensor_pattern)
        return super().build(builder)


class WindowedVisionConfig(QwenVisionConfig, kw_only=True):
    hidden_size: Count = 3584
    intermediate_size: Count = 3420
    num_hidden_layers: Count = 32
    patch_size: Count = 14
    window_size: Count = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)  # the blocks without windows
    mrope_section: tuple[CountOrZero, ...] = (16, 24, 24)

    allowed_values: ClassVar[AllowedValues] = {"hidden_act": ("silu", "swish")}
    mrope_interleaved: ClassVar[bool] = False
    published_max_pixels: ClassVar[int] = 3584 * 3584

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        config = super().read(files, text_hidden_size)
        if not config.window_tokens:
            raise StartupError("the vision tower's window_size is less than one token's side")
        return config

    @property
    def window_tokens(self) -> int:
        return self.window_size // self.token_side

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        return WindowedTower(builder, find_root(builder), self)


class WindowedTower:
    """Its patches come window by window, and the merger puts the tokens back in reading order."""

    def __init__(self, builder: ManifestBuilder, name: str, config: WindowedVisionConfig) -> None:
        self._config = config
        self.patch_embedding = config.build_patch_embedding(builder, name, bias=False)
        blocks = [
            self._block(builder, f"{name}.blocks.{index}", index)
            for index in range(config.num_hidden_layers)
        ]
        self.encoder = Encoder(builder, config, blocks)
        self.merger = Merger(
            builder,
            config,
            norm=RmsNorm(builder, f"{name}.merger.ln_q", config.hidden_size, NORM_EPS),
            up_module=f"{name}.merger.mlp.0",
            down_module=f"{name}.merger.mlp.2",
        )

    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        config = self._config
        x = ops.buffer((patches.num_patches, config.hidden_size))
        num_frames = config.temporal_patch_size
        yield from embed_patches(ops, patches, self.patch_embedding, out=x, num_frames=num_frames)
        angles = patches.rope_angles(config.rope_theta, config.head_dim)
        yield from self.encoder(ops, patches, x, angles)
        out = ops.buffer((patches.num_tokens, config.out_hidden_size))
        yield from self.merger(ops, patches, x, out=out)
        return out

    def _block(self, builder: ManifestBuilder, name: str, index: int) -> EncoderBlock:
        width = self._config.hidden_size
        inner = self._config.intermediate_size
        gate_up, spans = gate_up_modules(builder, f"{name}.mlp", inner, channels=range(inner))
        return EncoderBlock(
            attention_norm=RmsNorm(builder, f"{name}.norm1", width, NORM_EPS),
            qkv_proj=VisionLinear(builder, {f"{name}.attn.qkv": 3 * width}, width, bias=True),
            o_proj=VisionLinear(builder, {f"{name}.attn.proj": width}, width, bias=True),
            mlp_norm=RmsNorm(builder, f"{name}.norm2", width, NORM_EPS),
            up_proj=VisionLinear(builder, gate_up, width, spans=spans, bias=True, glu=SWIGLU),
            down_proj=VisionLinear(builder, {f"{name}.mlp.down_proj": width}, inner, bias=True),
            windowed=index not in self._config.fullatt_block_indexes,
        )


ARCHITECTURES = [
    Architecture(
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
        Qwen25VlConfig.read,
        may_nest=True,
        vision=WindowedVisionConfig,
        tokenizer_class="Qwen2Tokenizer",
    )
]
