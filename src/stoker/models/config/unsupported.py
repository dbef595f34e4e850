"""Fields that change a model's answers in transformers or in vLLM, and are not implemented.

A field that only adds or removes tensors, such as `layer_scale`, needs no entry: the check of the
checkpoint's tensors refuses it.
"""

from typing import Any

from stoker.contract.errors import StartupError, short_repr

# For each field, the values that ask for what Stoker computes. Null always does.
Allowed = dict[str, tuple[Any, ...]]

_EVERY_FAMILY: Allowed = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "per_layer_config": ({},),
}
_GATED_DELTA_NET: Allowed = {
    "attn_output_gate": (True,),
    "linear_allow_neg_eigval": (False,),
    "output_gate_type": ("silu", "swish", "sigmoid"),
}
_BY_MODEL_TYPE: dict[str, Allowed] = {
    "mistral": {"llama_4_scaling": ()},
    "qwen3": {"qk_norm": (True,)},
    "qwen3_next": _GATED_DELTA_NET,
    "qwen3_5_text": _GATED_DELTA_NET,
    "qwen3_5_moe_text": _GATED_DELTA_NET,
    "granitemoe": {"layer_rope_theta": ()},
    "glm5_next_text": {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "mhc": (True,)},
}
# These stand inside the RoPE settings.
ROPE: Allowed = {"use_fope": (False,), "llama_4_scaling_beta": (0,)}
# This stands at the top level, even where the language model's config is nested.
WEIGHTS: Allowed = {"transformers_weights": ("model.safetensors", "model.safetensors.index.json")}
# These stand in the settings of GLM's image processor.
GLM_IMAGES: Allowed = {"do_resize": (True,), "patch_expand_factor": (1,)}


def check_language_model(fields: dict[str, Any], model_type: str) -> None:
    check_fields(fields, _EVERY_FAMILY | _BY_MODEL_TYPE.get(model_type, {}))


def check_fields(fields: dict[str, Any], allowed: Allowed) -> None:
    for name, values in allowed.items():
        given = fields.get(name)
        value = given.strip().lower() if isinstance(given, str) else given
        if value not in (None, "", *values):
            choices = f", only {' or '.join(map(str, values))}" if values else ""
            raise StartupError(f"{name} {short_repr(given)} is not implemented{choices}")
