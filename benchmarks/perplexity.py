"""Measures perplexity on a text in the same way as llama.cpp's `llama-perplexity`.

The text is cut into chunks of 512 tokens, and the second half of each is scored.

python benchmarks/perplexity.py MODEL wikitext-2-valid.txt --chunks 40 --quantization int4
python benchmarks/perplexity.py model-Q4_K_M.gguf wikitext-2-valid.txt
"""

import argparse
import math
import statistics
from pathlib import Path

from stoker import LLM, SamplingParams
from stoker.contract.files import read_text
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.text.loading import open_text

CHUNK_TOKENS = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=40)
    for flag in ("--dtype", "--quantization", "--kv-cache-dtype"):
        parser.add_argument(flag, default="auto")
    args = parser.parse_args()

    settings = Settings(model=args.model, language_model_only=True)
    tokenizer, _, _ = open_text(resolve(settings), settings)
    tokens = tokenizer.encode(read_text(args.text), add_special_tokens=True)
    # If the tokenizer adds a BOS token, that replaces the first token of each chunk.
    bos = tokenizer.encode("", add_special_tokens=True)[:1]
    starts = range(0, len(tokens) - CHUNK_TOKENS + 1, CHUNK_TOKENS)[: args.chunks]
    chunks = [bos + tokens[start + len(bos) : start + CHUNK_TOKENS] for start in starts]
    formats = {name: getattr(args, name) for name in ("dtype", "quantization", "kv_cache_dtype")}
    with LLM(
        args.model, max_model_len=2 * CHUNK_TOKENS, enable_prefix_caching=False, **formats
    ) as llm:
        results = llm.generate(chunks, SamplingParams(max_tokens=0, prompt_logprobs=0))
    logprobs = []
    for chunk, result in zip(chunks, results, strict=True):
        scored = list(zip(chunk, result.prompt_logprobs or (), strict=True))
        # The first token of the second half is not scored, as in llama.cpp.
        for token, logprob_by_token in scored[CHUNK_TOKENS // 2 + 1 :]:
            if logprob_by_token:
                logprobs.append(logprob_by_token[token].logprob)
    print(f"perplexity {math.exp(-statistics.fmean(logprobs)):.4f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
