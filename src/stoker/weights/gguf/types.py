"""The types that a GGUF's tensors may have, under ggml's numbers and names."""

from typing import NamedTuple


class TensorType(NamedTuple):
    """A row of a tensor is a whole number of blocks."""

    name: str
    block_weights: int
    block_bytes: int
    group: int = 0  # weights that share a scale; 0 for a type without scales


TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18, group=32),
    3: TensorType("Q4_1", 32, 20, group=32),
    6: TensorType("Q5_0", 32, 22, group=32),
    7: TensorType("Q5_1", 32, 24, group=32),
    8: TensorType("Q8_0", 32, 34, group=32),
    10: TensorType("Q2_K", 256, 84, group=16),
    11: TensorType("Q3_K", 256, 110, group=16),
    12: TensorType("Q4_K", 256, 144, group=32),
    13: TensorType("Q5_K", 256, 176, group=32),
    14: TensorType("Q6_K", 256, 210, group=16),
    20: TensorType("IQ4_NL", 32, 18, group=32),
    23: TensorType("IQ4_XS", 256, 136, group=32),
    24: TensorType("I8", 1, 1),
    25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),
    27: TensorType("I64", 1, 8),
    30: TensorType("BF16", 1, 2),
    39: TensorType("MXFP4", 32, 17, group=32),
    40: TensorType("NVFP4", 64, 36, group=16),
    43: TensorType("F8_E4M3", 1, 1, group=1),
}
BY_NAME = {each.name: each for each in TYPES.values()}
# Such a weight is multiplied by the tensor `.scale` beside it, which has a value for each expert.
TYPES_WITH_GLOBAL_SCALE = ("NVFP4", "F8_E4M3")

_REFUSED_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    28: "F64",
    29: "IQ1_M",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    41: "Q1_0",
    42: "Q2_0",
}
_IK_LLAMA_TYPES = range(97, 400)
_ADVICE = "take a file in Q2_K to Q6_K, IQ4_XS, IQ4_NL, Q4_0 to Q8_0, MXFP4, NVFP4 or floats"


def why_refused(number: int) -> str:
    """Describes a type that is not in `TYPES`, as the end of a sentence about a tensor."""
    if number in _REFUSED_TYPES:
        return f"is of type {_REFUSED_TYPES[number]}, which is not supported; {_ADVICE}"
    if number in _IK_LLAMA_TYPES:
        return f"is of type {number}, which only ik_llama.cpp reads; {_ADVICE}"
    return f"is of the unknown type {number}"
