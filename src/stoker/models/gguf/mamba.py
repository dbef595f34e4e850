"""Mamba-2's tensors in a GGUF."""

from stoker.models.gguf.family import Names
from stoker.models.gguf.hybrid import convolution_weight, restore_decay_rates
from stoker.weights.gguf.views import Views

_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def mamba_names(mixer: str) -> Names:
    return {stored: f"{mixer}.{name}" for stored, name in _NAMES.items()}


def restore_mamba(tensors: Views) -> None:
    """The converter makes D a column, and gives the norm a row for each group of heads."""
    restore_decay_rates(tensors)
    tensors["ssm_conv1d.weight"] = convolution_weight(tensors["ssm_conv1d.weight"])
    for name in ("ssm_d", "ssm_norm.weight"):
        tensors[name] = tensors[name].reshape(-1)
