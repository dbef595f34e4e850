"""Measures tokens per second on a GPU, with random weights in real models' shapes.

python benchmarks/gpu.py [--models dense-8b] [--layers 8] [--ranks 1] [--context 8000]

It needs no network. `stoker doctor` times each op of the same models.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from deployments import DEPLOYMENTS, IS_INTERPRETED, runnable_config
from tokenizers import Tokenizer, models

from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError

FEW_LAYERS = 8  # enough to include every kind of layer, and few enough for a 32 GB GPU
MAX_STREAMS = 8


def count_gpus() -> int:
    """Exits if there is no GPU. Triton's interpreter counts as two."""
    if IS_INTERPRETED:
        return 2
    import torch

    from stoker.ops.triton.devices.gpu import check_gpus

    try:
        check_gpus(1)
    except StartupError as error:
        raise SystemExit(error) from None
    return torch.cuda.device_count()


def measure_model(name: str, max_layers: int | None, args: argparse.Namespace) -> None:
    """Starts the model with random weights and at most `max_layers`, and prints its rates."""
    config_file, settings = runnable_config(name)
    settings |= {"async_scheduling": args.async_scheduling, "language_model_only": True}
    num_ranks = min(args.ranks, settings.get("tensor_parallel_size", 1))
    if num_ranks == 1:
        settings |= {"tensor_parallel_size": 1, "decode_context_parallel_size": 1}
    config = json.loads(config_file.read_text())
    text_config = config.get("text_config", config)
    all_layers = text_config["num_hidden_layers"]
    num_layers = min(all_layers, max_layers or all_layers)
    text_config["num_hidden_layers"] = num_layers
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        # The prompts are token ids, so a tokenizer of one word will do.
        Tokenizer(models.WordLevel({"?": 0}, "?")).save(f"{folder}/tokenizer.json")
        start = time.perf_counter()
        with LLM(folder, **settings) as llm:
            print(
                f"{name}, {num_layers} of {all_layers} layers, {num_ranks} rank(s): "
                f"ready in {time.perf_counter() - start:.0f} s"
            )
            num_streams = min(MAX_STREAMS, settings.get("max_num_seqs", MAX_STREAMS))
            vocabulary = range(text_config["vocab_size"])
            prompts = [random.choices(vocabulary, k=args.context) for _ in range(num_streams)]
            print_rates(llm, prompts, output_len=args.reply)


def print_rates(llm: LLM, prompts: list[list[int]], output_len: int) -> None:
    prompt_len = len(prompts[0])
    time_generate(llm, prompts[:1], max_tokens=2)  # This brings the GPU's clocks up to speed.
    new_prompts = prompts[1:]
    rate = len(new_prompts) * prompt_len / time_generate(llm, new_prompts, max_tokens=1)
    print(f"  prefill of {prompt_len} tokens: {rate:,.0f} tokens/s")
    for num_streams in (1, len(prompts)):
        # The prompts are cached by now. What remains of their prefill is in both times.
        without_decode = time_generate(llm, prompts[:num_streams], max_tokens=1)
        with_decode = time_generate(llm, prompts[:num_streams], max_tokens=1 + output_len)
        rate = num_streams * output_len / (with_decode - without_decode)
        print(f"  decode at {prompt_len} tokens, {num_streams} stream(s): {rate:,.1f} tokens/s")


def time_generate(llm: LLM, prompts: list[list[int]], max_tokens: int) -> float:
    """Returns the seconds that it takes to generate `max_tokens` for every prompt."""
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, top_p=0.95)
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    if any(len(result.outputs[0].token_ids) < max_tokens for result in results):
        raise SystemExit("a request failed, so there is no rate to report")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=DEPLOYMENTS, default=list(DEPLOYMENTS))
    parser.add_argument("--ranks", type=int, help="the most per model (default: one per GPU)")
    parser.add_argument("--layers", type=int, help=f"default: all, or {FEW_LAYERS} if too large")
    parser.add_argument("--context", type=int, default=40 if IS_INTERPRETED else 8000)
    parser.add_argument("--reply", type=int, default=4 if IS_INTERPRETED else 128)
    parser.add_argument("--no-async-scheduling", dest="async_scheduling", action="store_false")
    args = parser.parse_args()
    args.ranks = min(count_gpus(), args.ranks or 2)
    for name in args.models:
        try:
            measure_model(name, args.layers, args)
        except StartupError as error:
            if args.layers or "of memory is free" not in str(error):
                raise SystemExit(f"{name}: {error}") from None
            print(f"{name}: {error}")
            measure_model(name, FEW_LAYERS, args)


if __name__ == "__main__":
    main()
