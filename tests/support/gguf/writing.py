"""Writes GGUF files with the `gguf` package, which needs none of llama.cpp's other files."""

from typing import NamedTuple

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
QUANTISED_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
)


class Blocks(NamedTuple):
    """A tensor in its stored form."""

    type_name: str
    data: np.ndarray  # bytes, of which the last axis is a row

    def decoded(self):
        return gguf.dequantize(self.data, Type[self.type_name])


def random_blocks(type_name, shape, seed=0, largest=None):
    """Any bytes are valid levels, so these are drawn again until each block's weights are sane.

    `largest` bounds the weights' size. Without it, they are only finite.
    """
    random = np.random.default_rng(seed)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
    count = int(np.prod(shape)) // block_weights
    kept = np.empty((0, block_bytes), np.uint8)
    while len(kept) < min(count, 64):
        drawn = random.integers(0, 256, (2048, block_bytes), np.uint8)
        if type_name == "MXFP4":
            drawn[:, 0] = np.minimum(drawn[:, 0], 254)
        if type_name == "NVFP4":  # Its scales have no sign.
            drawn[:, :4] &= 0x1F if largest else 0x7F
        with np.errstate(all="ignore"):
            sizes = np.abs(Blocks(type_name, drawn).decoded()).max(axis=1)
        is_sane = (sizes <= largest) & (sizes > largest / 8) if largest else np.isfinite(sizes)
        kept = np.concatenate([kept, drawn[is_sane]])
    return Blocks(type_name, kept[random.integers(len(kept), size=count)].reshape(*shape[:-1], -1))


def write_gguf(path, architecture, metadata, tensors, **writer_options):
    """Keys of `metadata` get the architecture's name, unless they are general or the tokenizer's.

    A tensor is an array or `Blocks`.
    """
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in metadata.items():
        is_whole = key.startswith(("general.", "tokenizer.", "split.", "clip.", "prism."))
        name = key if is_whole else f"{architecture}.{key}"
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int and value >= 0:
            writer.add_uint32(name, value)
        else:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, Blocks):
            writer.add_tensor(name, tensor.data, raw_dtype=Type[tensor.type_name])
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
