"""What the native sampler promises beyond the conformance suite."""

import math

import numpy as np

from stoker.ops.backend import Draw
from stoker.ops.native import NativeOps


def test_a_token_that_weighs_less_than_a_floats_rounding_keeps_its_place_in_a_draw():
    width = 5001
    tokens = list(range(1, width, 125))
    logits = np.full((len(tokens), width), -18, np.float32)
    logits[:, 0] = 0
    weight = math.exp(-18)
    mass = 1 + (width - 1) * weight
    draws = [Draw(1, 0, 1, 0, (1 + (token - 0.5) * weight) / mass) for token in tokens]
    assert NativeOps("float32", 2).sample(logits, draws).tolist() == tokens
