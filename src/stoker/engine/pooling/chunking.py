"""Embeds an input that is longer than the context in pieces, as `enable_chunked_processing` asks.

As in vLLM, the pieces are consecutive runs of the input's tokens, and its vector is the mean of
theirs, weighted by their lengths.
"""

import math
from array import array
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from stoker.contract.pooling import Pooled
from stoker.engine.pooling.results import values_of
from stoker.engine.prepare.prompts import Prompt


def split_into_pieces(prompts: Sequence[Prompt], piece_length: int) -> list[Prompt]:
    """Returns the pieces of all the prompts, in order. A prompt that fits is its own one piece."""
    pieces = []
    for prompt in prompts:
        assert prompt.pooling
        pieces.append(prompt._replace(tokens=prompt.tokens[:piece_length]))
        without_prefix = replace(prompt.pooling, first_pooled=0)
        for start in range(piece_length, len(prompt.tokens), piece_length):
            tokens = prompt.tokens[start : start + piece_length]
            pieces.append(prompt._replace(tokens=tokens, pooling=without_prefix))
    return pieces


def merge_pieces(
    prompts: Sequence[Prompt], piece_length: int, piece_results: Sequence[Pooled]
) -> list[Pooled]:
    """Returns a result for each prompt, given those of its pieces."""
    remaining = iter(piece_results)
    merged = []
    for prompt in prompts:
        assert prompt.pooling
        num_tokens = len(prompt.tokens)
        starts = range(0, num_tokens, piece_length)
        results = list(islice(remaining, len(starts)))
        if len(results) == 1:
            merged += results
            continue
        mean = [0.0] * results[0].shape[0]
        for start, result in zip(starts, results, strict=True):
            weight = min(piece_length, num_tokens - start) / num_tokens
            mean = [old + weight * new for old, new in zip(mean, values_of(result), strict=True)]
        if prompt.pooling.use_activation and (length := math.hypot(*mean)):
            mean = [value / length for value in mean]
        merged.append(Pooled(array("f", mean).tobytes(), results[0].shape))
    return merged
