"""Count tokens a second on a GPU, with random weights at real models' shapes. Needs no network.

python benchmarks/gpu.py [--models dense-8b] [--layers 8] [--ranks 1] [--context 8000]

`stoker doctor` times each op of the same models.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from deployments import DEPLOYMENTS, IS_INTERPRETED, runnable
from tokenizers import Tokenizer, models

from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError

FEW_LAYERS = 8  # which hold every kind of layer, and fit a card of 32 GB
MOST_STREAMS = 8


def count_cards() -> int:
    """Exits if there is none. The interpreter stands for two."""
    if IS_INTERPRETED:
        return 2
    import torch

    from stoker.ops.triton.devices.gpu import check_gpus

    try:
        check_gpus(1)
    except StartupError as error:
        raise SystemExit(error) from None
    return torch.cuda.device_count()


def time_tokens(name: str, layers: int | None, args: argparse.Namespace) -> None:
    config_file, settings = runnable(name)
    settings |= {"async_scheduling": args.overlap, "language_model_only": True}
    ranks = min(args.ranks, settings.get("tensor_parallel_size", 1))
    if ranks == 1:
        settings |= {"tensor_parallel_size": 1, "decode_context_parallel_size": 1}
    config = json.loads(config_file.read_text())
    text = config.get("text_config", config)
    all_layers = text["num_hidden_layers"]
    text["num_hidden_layers"] = kept = min(all_layers, layers or all_layers)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Tokenizer(models.WordLevel({"?": 0}, "?")).save(f"{folder}/tokenizer.json")
        began = time.perf_counter()
        with LLM(folder, **settings) as llm:
            seconds = time.perf_counter() - began
            print(
                f"{name}, {kept} of {all_layers} layers, {ranks} rank(s): ready in {seconds:.0f} s"
            )
            streams = min(MOST_STREAMS, settings.get("max_num_seqs", MOST_STREAMS))
            print_rates(llm, streams, text["vocab_size"], args.context, args.reply)


def print_rates(llm: LLM, streams: int, vocab_size: int, context: int, reply: int) -> None:
    def seconds(prompts: list[list[int]], new_tokens: int) -> float:
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, top_p=0.95)
        began = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        if any(len(result.outputs[0].token_ids) < new_tokens for result in results):
            raise SystemExit("a request failed, so there is no rate to report")
        return time.perf_counter() - began

    prompts = [random.choices(range(vocab_size), k=context) for _ in range(streams)]
    seconds(prompts[:1], 2)  # the card's clocks rise
    rate = (streams - 1) * context / seconds(prompts[1:], 1)
    print(f"  prefill of {context} tokens: {rate:,.0f} tokens/s")
    for count in (1, streams):
        # The prompts are cached by now, and what is left of their prefill is in both times.
        before_decoding = seconds(prompts[:count], 1)
        rate = count * reply / (seconds(prompts[:count], 1 + reply) - before_decoding)
        print(f"  decode at {context} tokens, {count} stream(s): {rate:,.1f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=DEPLOYMENTS, default=list(DEPLOYMENTS))
    parser.add_argument("--ranks", type=int, help="the most for a model (default: one a card)")
    parser.add_argument("--layers", type=int, help=f"default: all, or {FEW_LAYERS} if too large")
    parser.add_argument("--context", type=int, default=40 if IS_INTERPRETED else 8000)
    parser.add_argument("--reply", type=int, default=4 if IS_INTERPRETED else 128)
    parser.add_argument("--no-async-scheduling", dest="overlap", action="store_false")
    args = parser.parse_args()
    args.ranks = min(count_cards(), args.ranks or 2)
    for name in args.models:
        try:
            time_tokens(name, args.layers, args)
        except StartupError as error:
            if args.layers or "of memory is free" not in str(error):
                raise SystemExit(f"{name}: {error}") from None
            print(f"{name}: {error}")
            time_tokens(name, FEW_LAYERS, args)


if __name__ == "__main__":
    main()
