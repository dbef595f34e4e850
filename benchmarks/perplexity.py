"""Perplexity on a text, measured as llama.cpp's `llama-perplexity` measures it.

The text is cut into chunks of 512 tokens, and the second half of each is scored.

python benchmarks/perplexity.py MODEL wikitext-2-valid.txt --chunks 40 --quantization int4
"""

import argparse
import math
import statistics
from pathlib import Path

from stoker import LLM, SamplingParams
from stoker.contract.files import read_text
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.tokenizer.tokenizer import Tokenizer

CHUNK = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=40)
    for flag in ("--dtype", "--quantization", "--kv-cache-dtype"):
        parser.add_argument(flag, default="auto")
    args = parser.parse_args()

    folder = resolve(Settings(model=args.model)).folder
    tokens = Tokenizer(folder).encode(read_text(args.text), add_special_tokens=False)
    starts = range(0, len(tokens) - CHUNK + 1, CHUNK)[: args.chunks]
    chunks = [tokens[start : start + CHUNK] for start in starts]
    formats = {name: getattr(args, name) for name in ("dtype", "quantization", "kv_cache_dtype")}
    with LLM(folder, enable_prefix_caching=False, **formats) as llm:
        results = llm.generate(chunks, SamplingParams(max_tokens=0, prompt_logprobs=0))
    logprobs = [
        table[token].logprob
        for chunk, result in zip(chunks, results, strict=True)
        for token, table in [*zip(chunk, result.prompt_logprobs or (), strict=True)][
            CHUNK // 2 + 1 :
        ]
        if table
    ]
    print(f"perplexity {math.exp(-statistics.fmean(logprobs)):.4f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
