"""How a GGUF's metadata becomes a config.json, and its tensors those of a transformers model."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.pooling import SequencePooling
from stoker.models.fields import Json
from stoker.models.overrides import FULL_ATTENTION
from stoker.models.windowed import SLIDING_ATTENTION
from stoker.weights.gguf.container import REQUIRED, Gguf
from stoker.weights.gguf.types import TYPES_WITH_GLOBAL_SCALE
from stoker.weights.gguf.views import View, Views

# From GGUF's name of a module, or of a whole tensor, to transformers'. None drops the tensor. With
# "{expert}" in the new name, the tensor's first axis is cut into a module for each expert.
Names = dict[str, str | None]

EXPERT_NAMES: Names = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{expert}.gate_proj",
    "ffn_up_exps": "mlp.experts.{expert}.up_proj",
    "ffn_down_exps": "mlp.experts.{expert}.down_proj",
}
QK_NORM_NAMES: Names = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
SANDWICH_NORM_NAMES: Names = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
# These two have DeepSeek's names, which many families share.
SIGMOID_EXPERT_NAMES: Names = EXPERT_NAMES | {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}
APPENDED_MTP_NAMES: Names = {
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
}
# These are sentence-transformers' Dense modules, each with its usual folder.
DENSE_MODULES = {"dense_2": "2_Dense", "dense_3": "3_Dense"}

Pooling = SequencePooling | Literal["RANK"]  # The last is that of a reranker.
_POOLINGS: dict[int, Pooling | None] = {0: None, 1: "MEAN", 2: "CLS", 3: "LAST", 4: "RANK"}

EMBEDDING = "token_embd.weight"
MOST_EXPERTS = 1 << 12  # in one layer
# A model is declared before its tensors are checked, so these keep absurd sizes from costing time.
_Count = Annotated[int, msgspec.Meta(gt=0, le=1 << 31)]
_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]
_MOST_HEAD_DIM = 1 << 14
_LAYER_TENSOR = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")


class GgufFamily:
    """This describes Llama's decoder, and a family overrides what differs.

    Keys of the metadata are given without the architecture's name before them.
    """

    hf_class: ClassVar[str]  # for `architectures` in config.json
    model_type: ClassVar[str]
    # The converter gives these the same architecture, so an adapter for one of them may fit too.
    other_model_types: ClassVar[tuple[str, ...]] = ()
    # The converter has moved the two halves of each query and key head into neighbouring pairs.
    pairs_neighbours: ClassVar[bool] = False

    model_names: ClassVar[Names] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        **{module: f"{folder}.linear" for module, folder in DENSE_MODULES.items()},
    }
    layer_names: ClassVar[Names] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }

    def __init__(self, gguf: Gguf) -> None:
        self.gguf = gguf
        self.architecture: str = gguf.get("general.architecture", str)

    # The metadata.

    def has(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.gguf

    def field(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        return self.gguf.get(f"{self.architecture}.{key}", kind, default)

    def count(self, key: str, default: Any = REQUIRED) -> int:
        count: int = self.field(key, _Count, default)
        return count

    def number(self, key: str, default: Any = REQUIRED) -> float:
        number: float = self.field(key, float, default)
        if self.has(key) and not math.isfinite(number):
            raise StartupError(f"{self.architecture}.{key} is {number}")
        return number

    def per_layer(self, key: str, default: Any = REQUIRED) -> list[int]:
        """Returns a value for each block, whether the file has one for all or an array."""
        stated = self.field(key, _Size | list[_Size], default)
        if not isinstance(stated, list):
            return [stated] * self.num_blocks
        if len(stated) < self.num_layers:
            raise StartupError(
                f"{self.architecture}.{key} has {len(stated)} entries for {self.num_layers} layers"
            )
        return stated

    def holds(self, name: str) -> bool:
        return name in self.gguf.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self.gguf.tensors[name].shape if self.holds(name) else ()

    @property
    def num_blocks(self) -> int:
        """This counts MTP layers too."""
        count = self.count("block_count")
        if count > len(self.gguf.tensors):
            raise StartupError(
                f"it states {count} layers, but has {len(self.gguf.tensors)} tensors"
            )
        return count

    @property
    def num_layers(self) -> int:
        num_mtp_layers: int = self.field("nextn_predict_layers", _Size, 0)
        if num_mtp_layers >= self.num_blocks:
            raise StartupError("it has only MTP layers")
        return self.num_blocks - num_mtp_layers

    @property
    def hidden_size(self) -> int:
        size = self.count("embedding_length")
        if self.holds(EMBEDDING) and self.shape(EMBEDDING)[-1] != size:
            raise StartupError(f"the shape of {EMBEDDING} does not fit the metadata")
        return size

    @property
    def vocab_size(self) -> int:
        if len(self.shape(EMBEDDING)) != 2:
            raise StartupError(f"it lacks the matrix {EMBEDDING}")
        return self.shape(EMBEDDING)[0]

    @property
    def intermediate_size(self) -> int:
        """A model with experts in every layer need not state one."""
        if self.has("expert_count") and not self.has("feed_forward_length"):
            return self.expert_size
        return max(self.per_layer("feed_forward_length"))

    @property
    def num_heads(self) -> int:
        return max(self.per_layer("attention.head_count"))

    @property
    def num_kv_heads(self) -> int:
        return max(self.per_layer("attention.head_count_kv", self.num_heads))

    @property
    def head_dim(self) -> int:
        return self.head_width("attention.key_length", self.hidden_size // max(1, self.num_heads))

    def head_width(self, key: str, default: Any = REQUIRED) -> int:
        size = self.count(key, default)
        if not 0 < size <= _MOST_HEAD_DIM:
            raise StartupError(f"its heads cannot be {size} wide")
        return size

    @property
    def rotated_share(self) -> float:
        return self.share_of_head("rope.dimension_count")

    def share_of_head(self, key: str) -> float:
        """Returns a `partial_rotary_factor`, a shade high since its product is rounded down."""
        width = self.count(key, self.head_dim)
        return 1.0 if width == self.head_dim else math.nextafter(width / self.head_dim, math.inf)

    @property
    def original_context(self) -> int:
        return self.count("rope.scaling.original_context_length", self.count("context_length"))

    @property
    def num_experts(self) -> int:
        count: int = self.field("expert_count", Annotated[int, msgspec.Meta(gt=0, le=MOST_EXPERTS)])
        if (stack := self._expert_stack) and count != stack[0]:
            raise StartupError(f"it states {count} experts, but its tensors have {stack[0]}")
        return count

    @property
    def expert_size(self) -> int:
        """The width of an expert's MLP, which older files do not state."""
        stack = self._expert_stack
        return stack[-1] if stack else max(self.per_layer("expert_feed_forward_length"))

    @property
    def _expert_stack(self) -> tuple[int, ...]:
        """The shape of a layer's down projections: [experts, outputs, inputs], or () if none."""
        names = (f"blk.{index}.ffn_down_exps.weight" for index in range(self.num_blocks))
        return next((shape for shape in map(self.shape, names) if len(shape) == 3), ())

    def pooling_type(self, key: str = "pooling_type") -> Pooling | None:
        number = self.field(key, int, 0)
        if number not in _POOLINGS:
            raise StartupError(f"{self.architecture}.{key} {number} is not implemented")
        return _POOLINGS[number]

    # The config.

    def config(self) -> Json:
        return {
            "architectures": [self.hf_class],
            "model_type": self.model_type,
            "other_model_types": list(self.other_model_types),
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.count("context_length"),
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon", None),
            "tie_word_embeddings": not self.holds("output.weight"),
            "rope_parameters": self.rope_parameters(),
            "is_causal": self.field("attention.causal", bool, None),
        }

    def rope_parameters(self) -> Json:
        """Leaves out `partial_rotary_factor`, which a family adds if it has one."""
        rope: Json = {"rope_type": "default", "rope_theta": self.number("rope.freq_base", 10000.0)}
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 0.0))
        kind = self.field("rope.scaling.type", str, "linear")
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise StartupError(f"RoPE scaling of type {short_repr(kind)} is not implemented")
        if "rope_factors_long.weight" in self.gguf.vectors:
            rope |= self._longrope()
        elif kind == "yarn" and factor:
            rope |= self._yarn(factor)
        elif kind == "linear" and factor not in (0, 1):
            rope |= {"rope_type": "linear", "factor": factor}
        if divisors := self.gguf.vectors.get("rope_freqs.weight"):
            rope["divisors"] = divisors
        return rope

    def biases(self) -> Json:
        """Returns the fields that say where a Llama has biases, which only the tensors show."""
        has_qkv_bias = self.holds("blk.0.attn_q.bias") or self.holds("blk.0.attn_qkv.bias")
        return {"attention_bias": has_qkv_bias, "mlp_bias": self.holds("blk.0.ffn_down.bias")}

    def routing(self) -> Json:
        """Returns DeepSeek's fields for experts. An absent key means what it does to llama.cpp."""
        return {
            "n_routed_experts": self.num_experts,
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.expert_size,
            "n_group": self.field("expert_group_count", int, 0) or 1,
            "topk_group": self.field("expert_group_used_count", int, 0) or 1,
            "norm_topk_prob": self.field("expert_weights_norm", bool, False),
            "routed_scaling_factor": self.number("expert_weights_scale", 0.0) or 1.0,
        }

    def layer_types(self, period: int, *, full_first: bool = False) -> list[str]:
        """Returns which layers slide. Unless the file says, the last of each period is full."""
        slides = self.field("attention.sliding_window_pattern", _Size | list[bool], period)
        if not isinstance(slides, list):
            offset = 0 if full_first else 1
            slides = [not slides or (index + offset) % slides for index in range(self.num_layers)]
        if len(slides) < self.num_layers:
            raise StartupError("its sliding_window_pattern lacks entries for some layers")
        return [SLIDING_ATTENTION if each else FULL_ATTENTION for each in slides[: self.num_layers]]

    def _yarn(self, factor: float) -> Json:
        # The converter writes this for transformers' `attention_factor`, and also for the
        # `attn_factor` by which some configs damp YaRN. transformers and llama.cpp ignore that one.
        attention_factor = self.number("rope.scaling.yarn_attn_factor", 0.0)
        stated = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": self.original_context,
            "beta_fast": self.number("rope.scaling.yarn_beta_fast", None),
            "beta_slow": self.number("rope.scaling.yarn_beta_slow", None),
            "attention_factor": attention_factor if attention_factor >= 1 else None,
            "truncate": self.field("rope.scaling.yarn_truncate", bool, None),
        }
        return {name: value for name, value in stated.items() if value is not None}

    def _longrope(self) -> Json:
        return {
            "rope_type": "longrope",
            "original_max_position_embeddings": self.original_context,
            "long_factor": self.gguf.vectors["rope_factors_long.weight"],
            "short_factor": self.gguf.vectors.get("rope_factors_short.weight"),
            "attention_factor": self.number("rope.scaling.attn_factor", None),
        }

    # The tensors.

    def tensors(self) -> Views:
        """Returns the tensors under the names and in the form that transformers saves."""
        outside: Views = {}
        layers: dict[int, Views] = defaultdict(dict)
        for name, view in stored_views(self.gguf).items():
            if match := _LAYER_TENSOR.fullmatch(name):
                layers[int(match[1])][match[2]] = view
            else:
                outside[name] = view
        self.restore_model(outside)
        result = dict(renamed(outside, self.model_names))
        for index, tensors in layers.items():
            if index >= self.num_blocks:
                raise StartupError(f"it has a layer {index}, but states {self.num_blocks} layers")
            try:
                self.restore_layer(index, tensors)
            except KeyError as error:
                raise StartupError(f"it lacks the tensor blk.{index}.{error.args[0]}") from None
            prefix = self.layer_prefix(index)
            for name, view in renamed(tensors, self.names_of_layer(index)):
                result[prefix + name] = view
        return result

    def layer_prefix(self, index: int) -> str:
        return f"model.layers.{index}."

    def names_of_layer(self, index: int) -> Names:
        return self.layer_names

    def restore_model(self, tensors: Views) -> None:
        """Undoes, in place, what the converter did to the tensors outside the layers."""

    def restore_layer(self, index: int, tensors: Views) -> None:
        """Undoes, in place, what the converter did to a layer. The names lack their `blk.N.`."""
        names = self.names_of_layer(index)
        for suffix in ("weight", "bias"):
            if "attn_qkv" not in names and (fused := tensors.pop(f"attn_qkv.{suffix}", None)):
                for letter, part in zip("qkv", fused.split(self.qkv_rows(index)), strict=True):
                    tensors[f"attn_{letter}.{suffix}"] = part
            if self.pairs_neighbours:
                for name in {f"attn_q.{suffix}", f"attn_k.{suffix}"} & tensors.keys():
                    tensors[name] = unpaired(tensors[name], self.head_dim)
        if "ffn_gate_up_exps" not in names and (fused := tensors.get("ffn_gate_up_exps.weight")):
            del tensors["ffn_gate_up_exps.weight"]
            halves = fused.split([fused.shape[1 % len(fused.shape)] // 2] * 2, axis=1)
            tensors["ffn_gate_exps.weight"], tensors["ffn_up_exps.weight"] = halves

    def qkv_rows(self, index: int) -> list[int]:
        """Returns the rows of queries, keys and values in a layer's `attn_qkv`."""
        num_heads = self.per_layer("attention.head_count")[index]
        num_kv_heads = self.per_layer("attention.head_count_kv", num_heads)[index]
        value_dim = self.count("attention.value_length", self.head_dim)
        return [num_heads * self.head_dim, num_kv_heads * self.head_dim, num_kv_heads * value_dim]


def stored_views(gguf: Gguf) -> Views:
    """Returns the file's weights. Each has its global scale, and activations need no stored one."""
    places = {
        name: place
        for name, place in gguf.tensors.items()
        if name not in gguf.vectors and not name.endswith(".input_scale")
    }
    scales = {
        name: places.pop(name.removesuffix("weight") + "scale", None)
        for name, place in list(places.items())
        if name.endswith(".weight") and place.dtype in TYPES_WITH_GLOBAL_SCALE
    }
    for name, scale in scales.items():
        num_rows = math.prod(places[name].shape[:-1])
        if scale and (scale.dtype != "F32" or num_rows % math.prod(scale.shape)):
            raise StartupError(f"the scale of {short_repr(name)} does not fit it")
    return {name: View.of(name, place, scales.get(name)) for name, place in places.items()}


def renamed(tensors: Views, names: Names) -> Iterator[tuple[str, View]]:
    """A name that the table lacks stays, so that the check of the tensors reports it."""
    for name, view in tensors.items():
        module, _, suffix = name.rpartition(".")
        new_name = names.get(name, name)
        if name not in names and module in names:
            new_name = names[module] and f"{names[module]}.{suffix}"
        if new_name is None:
            continue
        if "{expert}" not in new_name or new_name == name:
            yield new_name, view
            continue
        if len(view.shape) < 2 or view.shape[0] > MOST_EXPERTS:
            raise StartupError(f"{short_repr(view.name)} is no stack of experts")
        for expert in range(view.shape[0]):
            yield new_name.replace("{expert}", str(expert)), view[expert]


def constant_like(view: View, value: float, *, size: int) -> View:
    """Returns a vector of one value, for a tensor that a file may leave out.

    Every view is made from a stored tensor, so this overwrites a weight of any one that is given.
    """
    first_row = view.reshape(-1, view.shape[-1])[0]
    return first_row.take([0] * size) * 0.0 + value


def add_absent_biases(tensors: Views, modules: Iterable[str]) -> None:
    """To llama.cpp each bias is optional, where a config states several together."""
    for module in modules:
        weight = tensors[f"{module}.weight"]
        if f"{module}.bias" not in tensors:
            tensors[f"{module}.bias"] = constant_like(weight, 0.0, size=weight.shape[0])


def unpaired(view: View, head_dim: int) -> View:
    """Moves each head's rows from neighbouring pairs back to the two halves that RoPE pairs."""
    rest = view.shape[1:]
    return view.reshape(-1, head_dim // 2, 2, *rest).swapaxes(1, 2).reshape(*view.shape)
