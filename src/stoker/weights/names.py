"""Other names under which checkpoints store a tensor, and the one name that the models ask for."""

from typing import TypeVar

from stoker.contract.errors import StartupError

T = TypeVar("T")

# Each is a part of a stored name, and what stands in its place.
_RENAMINGS = {
    # torch.compile wraps a model, or each of its layers, in a module of this name.
    "_orig_mod.": "",
    # transformers renames these parts of GLM as it loads, and can save them so.
    ".self_attn.forget_gate.": ".self_attn.",
    ".attn_hc.": ".hc_attn_",
    ".ffn_hc.": ".hc_ffn_",
}


def with_usual_names(tensors: dict[str, T]) -> dict[str, T]:
    every_name = "\n".join(tensors)  # one search of this is far quicker than one of each name
    if not any(old in every_name for old in _RENAMINGS):
        return tensors
    renamed: dict[str, T] = {}
    for stored_name, tensor in tensors.items():
        name = stored_name
        for old, new in _RENAMINGS.items():
            name = name.replace(old, new)
        if name in renamed:
            raise StartupError(f"{name} is stored under two names, one of which is {stored_name}")
        renamed[name] = tensor
    return renamed
