"""How an mmproj's metadata becomes a tower's settings, and its tensors those of transformers."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.models.fields import Json
from stoker.models.gguf.family import Names, renamed, stored_views
from stoker.weights.gguf.container import REQUIRED, Gguf
from stoker.weights.gguf.views import Views

_Count = Annotated[int, msgspec.Meta(gt=0, le=1 << 31)]
_BLOCK_TENSOR = re.compile(r"v\.blk\.(0|[1-9][0-9]{0,5})\.(.+)")
_AUDIO_PREFIXES = ("a.", "mm.a.")  # The same file may hold an encoder of sound.


class GgufTower:
    """Keys of the metadata are given without the `clip.vision.` before them."""

    # For each `general.architecture` that has this tower, its `architectures` entry and model type.
    models: ClassVar[Mapping[str, tuple[str, str]]]
    # Where most models of an architecture see no images, those that do have this token.
    required_token: ClassVar[str | None] = None

    names: ClassVar[Names]  # outside the blocks
    block_prefix: ClassVar[str]  # A block's index follows it.
    block_names: ClassVar[Names]

    def __init__(self, gguf: Gguf) -> None:
        self.gguf = gguf

    def field(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        return self.gguf.get(f"clip.vision.{key}", kind, default)

    def count(self, key: str, default: Any = REQUIRED) -> int:
        count: int = self.field(key, _Count, default)
        return count

    def holds(self, name: str) -> bool:
        return name in self.gguf.tensors

    def size(self, name: str, axis: int = 0) -> int:
        """Returns the length of a tensor's axis."""
        shape = self.gguf.tensors[name].shape if self.holds(name) else ()
        if not -len(shape) <= axis < len(shape):
            raise StartupError(f"it lacks the tensor {name}")
        return shape[axis]

    @property
    def num_blocks(self) -> int:
        count = self.count("block_count")
        if count > len(self.gguf.tensors):
            raise StartupError(f"it states {count} blocks, but has too few tensors")
        return count

    @property
    def width(self) -> int:
        return self.count("embedding_length")

    @property
    def head_dim(self) -> int:
        num_heads = self.count("attention.head_count")
        if self.width % (2 * num_heads):  # RoPE takes a head's values in pairs.
            raise StartupError(f"its width of {self.width} does not divide into {num_heads} heads")
        return self.width // num_heads

    @property
    def patch_size(self) -> int:
        return self.count("patch_size")

    @property
    def merge_size(self) -> int:
        return self.count("spatial_merge_size", 2)

    @property
    def norm_eps(self) -> float:
        eps: float = self.field("attention.layer_norm_epsilon", float, 1e-6)
        return eps

    @property
    def swaps_mlp(self) -> bool:
        """Older files call the MLP's first layer `ffn_down`, and its last `ffn_up`."""
        return self.size("v.blk.0.ffn_up.weight", -1) != self.width

    def check_model(self, model: Gguf) -> None:
        """Refuses a language model that this tower cannot belong to."""
        architecture = model.get("general.architecture", str)
        if architecture not in self.models:
            raise StartupError(f"its tower is not one for a {short_repr(architecture)} model")
        outputs = self.count("projection_dim")
        hidden_size = model.get(f"{architecture}.embedding_length", int)
        if outputs != hidden_size:
            raise StartupError(f"it is for a model that is {outputs} wide, and not {hidden_size}")
        tokens = model.get("tokenizer.ggml.tokens", list[str], []) if self.required_token else []
        if tokens and self.required_token not in tokens:
            raise StartupError(f"the model has no token {self.required_token} for its images")

    def config(self, architecture: str, text: Json) -> Json:
        """Returns config.json, of which `text` is the language model's part."""
        name, model_type = self.models[architecture]
        return {
            "architectures": [name],
            "model_type": model_type,
            "text_config": text,
            "vision_config": self.vision_config(),
        }

    def vision_config(self) -> Json:
        up = "ffn_down" if self.swaps_mlp else "ffn_up"
        return {
            "hidden_size": self.width,
            "intermediate_size": self.size(f"v.blk.0.{up}.weight"),  # Some files state it wrongly.
            "num_hidden_layers": self.num_blocks,
            "num_attention_heads": self.count("attention.head_count"),
            "patch_size": self.patch_size,
        }

    def image_settings(self) -> Json:
        """Returns preprocessor_config.json. What the file leaves out is as it was published."""
        return {name: self.field(name, list[float]) for name in ("image_mean", "image_std")}

    def tensors(self) -> Views:
        outside: Views = {}
        blocks: dict[int, Views] = defaultdict(dict)
        for name, view in stored_views(self.gguf).items():
            if match := _BLOCK_TENSOR.fullmatch(name):
                blocks[int(match[1])][match[2]] = view
            elif not name.startswith(_AUDIO_PREFIXES):
                outside[name] = view
        names = self.block_names if blocks else {}
        if blocks and self.swaps_mlp:
            names = names | {"ffn_up": names["ffn_down"], "ffn_down": names["ffn_up"]}
        try:
            self.restore(outside)
            for tensors in blocks.values():
                self.restore_block(tensors)
        except KeyError as error:
            raise StartupError(f"it lacks a tensor {error.args[0]}") from None
        result = dict(renamed(outside, self.names))
        for index, tensors in blocks.items():
            prefix = f"{self.block_prefix}{index}."
            result |= {prefix + name: view for name, view in renamed(tensors, names)}
        return result

    def restore(self, tensors: Views) -> None:
        """Undoes, in place, what the converter did to the tensors outside the blocks."""

    def restore_block(self, tensors: Views) -> None:
        """Undoes, in place, what the converter did to a block. The names lack their `v.blk.N.`."""
