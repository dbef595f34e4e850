"""Reads Kimi's tiktoken.model into the `tokenizers` library.

That file has a line for each token: its bytes in base64, and its rank, which is also its id. All
else about the tokenizer is in the repository's own code, which is never run. So this module states
what that code does, for the one class of tokenizer that is known.
"""

import base64
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_text
from stoker.tokenizer.token_bytes import spell_bytes

KIMI_CLASS = "TikTokenTokenizer"
MOST_ADDED_TOKENS = 258  # the ids after the file's own that Kimi's class keeps for added tokens


def kimi_words() -> str:
    """Returns Kimi's pattern for cutting text into words. Han characters join no other letters."""
    caseless = r"\p{Lm}\p{Lo}\p{M}"
    upper = rf"[\p{{Lu}}\p{{Lt}}{caseless}&&[^\p{{Han}}]]"
    lower = rf"[\p{{Ll}}{caseless}&&[^\p{{Han}}]]"
    lead = r"[^\r\n\p{L}\p{N}]?"
    contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    words = [f"{lead}{upper}*{lower}+{contraction}", f"{lead}{upper}+{lower}*{contraction}"]
    symbols = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
    spaces = [r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    return "|".join([r"[\p{Han}]+", *words, r"\p{N}{1,3}", symbols, *spaces])


def read_tiktoken(path: Path, config: dict[str, Any]) -> Tokenizer:
    """Returns the tokenizer without its added tokens. `config` is tokenizer_config.json."""
    if (name := config.get("tokenizer_class")) != KIMI_CLASS:
        raise StartupError(
            f"{path} does not say how text is cut into words, which is known only for the "
            f"tokenizer_class {KIMI_CLASS}, and not for {short_repr(name)}; add a tokenizer.json"
        )
    ranks = _read_ranks(path)
    # tiktoken joins the two neighbours that make the token of the lowest rank, however it is cut.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    # It also takes a word that is a token whole, which `ignore_merges` asks for.
    backend = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(kimi_words()), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def reserved_tokens(path: Path, num_ranks: int, listed: dict[int, str]) -> dict[int, str]:
    """Returns a placeholder for each id that lies between the ranks and the `listed` added tokens.

    The library numbers added tokens in a row, so without these the listed ones would move.
    """
    ids = range(num_ranks, num_ranks + MOST_ADDED_TOKENS)
    if not all(token_id in ids for token_id in listed) or len({*listed.values()}) < len(listed):
        raise StartupError(
            f"the added tokens of {path} must be distinct, with ids from {ids[0]} to {ids[-1]}"
        )
    unlisted = set(range(num_ranks, max(listed, default=0))) - listed.keys()
    return {token_id: f"<|reserved_token_{token_id}|>" for token_id in unlisted}


def _read_ranks(path: Path) -> dict[str, int]:
    """Returns each token's rank, by the token's spelling in byte-level BPE."""
    ranks = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if not line:
            continue
        try:
            token, rank = line.split()
            ranks[spell_bytes(base64.b64decode(token, validate=True))] = int(rank)
        except ValueError:
            raise StartupError(f"{path}, line {number}: not a token in base64 and a rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise StartupError(f"{path} must give its tokens the ranks from 0 up, one each")
    if not ranks.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise StartupError(f"{path} must have a token for each byte")
    return ranks
