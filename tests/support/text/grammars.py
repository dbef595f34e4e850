"""Tries texts against a grammar, with a vocabulary of single bytes."""

import numpy as np

from stoker.contract.messages import GrammarVocab
from stoker.worker.sampling.constraints import GrammarCompiler

END = 256
LEXICON = GrammarCompiler(
    GrammarVocab([bytes([byte]) for byte in range(END)] + [b"end"], [END], [END])
)


def allowed(matcher):
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.unpackbits(bits, count=END + 1, bitorder="little")


def admits(matcher, text):
    """Whether the masks let a model write this text, a byte at a time, and then stop."""
    matcher = matcher.deep_copy()
    for token in [*text.encode(), END]:
        if not allowed(matcher)[token] or matcher.is_error():
            return False
        matcher.consume_token(token)
    return True
