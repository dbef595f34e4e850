"""SigLIP, a vision transformer for square tiles of one size, with learned positions."""

from stoker.contract.errors import StartupError, short_repr
from stoker.layers.norm import LayerNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.fields import Count
from stoker.models.vision.encoder import Encoder, EncoderBlock, VisionLinear, embed_patches
from stoker.models.vision.tower import Patches, Sliced, VisionConfig
from stoker.ops.interface import Array, Ops


class SiglipConfig(VisionConfig, kw_only=True):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    patch_size: Count = 32
    image_size: Count = 224
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"

    @property
    def covered_side(self) -> int:
        """The pixels of a tile's side that lie in whole patches: 378 of SmolVLM-2B's 384."""
        return self.image_size - self.image_size % self.patch_size

    def check(self) -> None:
        if self.hidden_act.lower() not in ("gelu_pytorch_tanh", "gelu"):
            activation = short_repr(self.hidden_act)
            raise StartupError(f"the vision tower's {activation} is not implemented")
        side = self.covered_side
        if not side or side % self.token_side or self.hidden_size % self.num_attention_heads:
            raise StartupError(
                "the vision tower's image_size or hidden_size does not divide evenly"
            )


class Siglip:
    def __init__(self, builder: ManifestBuilder, name: str, config: SiglipConfig) -> None:
        width = config.hidden_size
        side = config.image_size // config.patch_size
        layers = [f"{name}.encoder.layers.{index}" for index in range(config.num_hidden_layers)]
        self.encoder = Encoder(builder, config, [_block(builder, each, config) for each in layers])
        self.patch_embedding = VisionLinear(
            builder,
            {f"{name}.embeddings.patch_embedding": width},
            (3, config.patch_size, config.patch_size),
            bias=True,
        )
        self.position_embedding = builder.tensor(
            {f"{name}.embeddings.position_embedding.weight": (side * side, width)},
            rows=_in_token_order(side, config.merge_size),
        )
        self.norm = LayerNorm(builder, f"{name}.post_layernorm", width, config.layer_norm_eps)

    def __call__(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        """Returns [patches, hidden_size]."""
        x = ops.buffer(self.position_embedding.value.shape)
        x[:] = self.position_embedding.value
        yield from embed_patches(ops, patches, self.patch_embedding, out=x, accumulate=True)
        yield from self.encoder(ops, patches, x)
        return self.norm(ops, x, out=x)


def _block(builder: ManifestBuilder, name: str, config: SiglipConfig) -> EncoderBlock:
    width = config.hidden_size
    inner = config.intermediate_size
    qkv = {f"{name}.self_attn.{each}_proj": width for each in "qkv"}
    return EncoderBlock(
        attention_norm=LayerNorm(builder, f"{name}.layer_norm1", width, config.layer_norm_eps),
        qkv_proj=VisionLinear(builder, qkv, width, bias=True),
        o_proj=VisionLinear(builder, {f"{name}.self_attn.out_proj": width}, width, bias=True),
        mlp_norm=LayerNorm(builder, f"{name}.layer_norm2", width, config.layer_norm_eps),
        up_proj=VisionLinear(builder, {f"{name}.mlp.fc1": inner}, width, bias=True),
        down_proj=VisionLinear(builder, {f"{name}.mlp.fc2": width}, inner, bias=True),
        activation="gelu" if config.hidden_act.lower() == "gelu" else "gelu_tanh",
    )


def _in_token_order(side: int, merge_size: int) -> list[range]:
    """Returns the rows of a table of side * side patches, with each token's patches together."""
    return [
        range(row * side + left, row * side + left + merge_size)
        for top in range(0, side, merge_size)
        for left in range(0, side, merge_size)
        for row in range(top, top + merge_size)
    ]
