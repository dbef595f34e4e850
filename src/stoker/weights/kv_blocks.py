"""Block FP8 scales that a layer's keys and values share.

Some checkpoints were quantised while each rank of the training run held its keys and then its
values in one matrix, and were only then cut into k_proj and v_proj. If a rank's keys end inside a
block, that block's scale is stored with the keys, and also covers the first of the values. Such a
k_proj has more rows of scales than its own height calls for, which is how it is recognised.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.weights.checkpoint import StoredTensor


class SharedBlocks(NamedTuple):
    scale_names: tuple[str, str]  # of the keys and of the values
    num_own_blocks: int  # the rows of this module's own tensor of scales
    # For each of this module's outputs, its row of the two tensors of scales, one under the other.
    blocks: NDArray[np.int64]


def find_shared_blocks(
    stored: dict[str, StoredTensor], module: str, block: int
) -> SharedBlocks | None:
    """Returns None unless the module is such a k_proj or v_proj. A block has `block` outputs."""
    layer, _, projection = module.rpartition(".")
    if projection not in ("k_proj", "v_proj"):
        return None
    weights = f"{layer}.k_proj.weight", f"{layer}.v_proj.weight"
    scales = f"{weights[0]}_scale_inv", f"{weights[1]}_scale_inv"
    if not all(name in stored and len(stored[name].shape) == 2 for name in (*weights, *scales)):
        return None
    key_rows, value_rows = (stored[name].shape[0] for name in weights)
    key_blocks, value_blocks = (stored[name].shape[0] for name in scales)
    if key_blocks == -(-key_rows // block):
        return None

    for num_ranks in range(2, key_blocks + 1):
        if key_rows % num_ranks or value_rows % num_ranks:
            continue
        keys = key_rows // num_ranks  # These four are counted in one rank.
        values = value_rows // num_ranks
        with_keys = -(-keys // block)
        with_values = -(-(keys + values) // block) - with_keys
        if (num_ranks * with_keys, num_ranks * with_values) != (key_blocks, value_blocks):
            continue
        rank = np.arange(num_ranks)[:, None]
        is_keys = projection == "k_proj"
        place = (np.arange(keys) if is_keys else keys + np.arange(values)) // block
        among_keys = rank * with_keys + place
        among_values = key_blocks + rank * with_values + place - with_keys
        blocks = np.where(place < with_keys, among_keys, among_values).reshape(-1)
        return SharedBlocks(scales, key_blocks if is_keys else value_blocks, blocks)
    return None
