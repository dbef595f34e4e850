"""Applies the scales that a checkpoint has calibrated for an FP8 cache."""

import math

from stoker.contract.errors import StartupError
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import CacheSpec, ScaleRun, TensorSpec
from stoker.ops.interface import Array, Ops

# Where, within an attention layer, quantisers store the scale of the keys or of the values.
_SCALE_NAMES = (
    "{kind}_scale",
    "{kind}_proj.{kind}_scale",
    "qkv_proj.{kind}_scale",
    "attn.{kind}_scale",
    "kv_scale",
)


class CacheScales:
    """The cache holds keys and values divided by their scales, which keeps them in FP8's range.

    Attention is linear in both. So multiplying the queries by the keys' scale, and the result by
    the values', undoes the division, and no attention kernel has to know of it.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        cache: CacheSpec,
        names: tuple[str, str],  # of the keys' scale and of the values'
        kv_head_of_query: list[int],  # for each of this rank's query heads
        written_heads: range,  # the KV heads that this layer writes on this rank, if any
    ) -> None:
        def declare(name: str, width: int, *heads: tuple[list[int], bool]) -> Handle[TensorSpec]:
            shape = builder.checkpoint.shape(name)
            is_per_head = math.prod(shape) > 1
            runs = [
                ScaleRun(head if is_per_head else 0, width, is_inverse)
                for some_heads, is_inverse in heads
                for head in some_heads
            ]
            spec = TensorSpec(name=name, parts=((name, shape),), scale_runs=tuple(runs))
            return builder.register(Handle(spec))

        keys, values = names
        read = kv_head_of_query, False
        written = list(written_heads), True
        self._queries_and_keys = declare(keys, cache.width, read, written)
        self._values = declare(values, cache.value_width, written) if written_heads else None
        self._result = declare(values, cache.value_width, read)

    def scale_inputs(self, ops: Ops, queries_and_keys: Array, values: Array) -> None:
        """This comes after any norm. RoPE may come before or after it."""
        ops.rescale(queries_and_keys, self._queries_and_keys.value)
        if self._values:
            ops.rescale(values, self._values.value)

    def scale_result(self, ops: Ops, attended: Array) -> None:
        ops.rescale(attended, self._result.value)


def find_cache_scales(
    builder: ManifestBuilder, cache: CacheSpec, num_kv_heads: int
) -> tuple[str, str] | None:
    """Returns the names of the keys' scale and of the values', if the cache is FP8 and has them.

    Each is one number, or one for each KV head. As in vLLM, a lone scale serves both.
    """
    checkpoint = builder.checkpoint
    # ModelOpt's affine cache calibrates what is left once a bias is taken off. Whole keys and
    # values would saturate under those scales.
    is_affine = any(f"{cache.name}.{kind}_proj.{kind}_bias" in checkpoint for kind in "kv")
    if not cache.fp8 or is_affine:
        return None

    def find(kind: str) -> list[str]:
        names = (f"{cache.name}.{each.format(kind=kind)}" for each in _SCALE_NAMES)
        return [name for name in names if name in checkpoint][:1]

    found = find("k") + find("v")
    for name in found:
        if (count := math.prod(checkpoint.shape(name))) not in (1, num_kv_heads):
            raise StartupError(
                f"{name} has {count} scales, and not 1 or one for each of {num_kv_heads} KV heads"
            )
    return (found[0], found[-1]) if found else None
