"""Time the Triton backend on a GPU, at the two real models' shapes. It needs no network.

python benchmarks/gpu.py [--models qwen3-next-80b] [--only kernels] [--layers 8] [--ranks 1]

`kernels` times each op of one rank, as a share of the bandwidth and of the bf16 rate that this card
reaches in torch. `tokens` serves random weights, and counts tokens a second.
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import msgspec
import torch
from deployments import DEPLOYMENTS, deployment
from gpu_ops import Timed, recorded_step
from tokenizers import Tokenizer, models

from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError
from stoker.ops.triton.card import Card, check_cards

FLUSH_BYTES = 512 << 20  # more than any card's last cache
REPEATS = 9
EVENT: Any = torch.cuda.Event


def stopwatch(card: Card) -> Callable[[Callable[[], object]], float]:
    """The median seconds of something's graph, with nothing of it in the card's caches."""
    flush = torch.zeros(FLUSH_BYTES // 4, device=card.where)

    def seconds(run: Callable[[], object]) -> float:
        replay, times = card.graph(run), []
        for _ in range(REPEATS):
            start, end = (EVENT(enable_timing=True) for _ in range(2))
            flush.sum()  # a write would leave lines for the timed kernel to evict
            start.record()
            replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return float(statistics.median(times))

    return seconds


def print_kernels(timed: list[Timed], seconds: list[float], bandwidth: float, rate: float) -> None:
    print(f"  {'op':58}{'µs':>10}{'of bandwidth':>14}{'of peak':>9}")
    for (label, _, moved, operations), each in zip(timed, seconds, strict=True):
        shares = f"{moved / each / bandwidth:14.2f}{operations / each / rate:9.2f}"
        print(f"  {label:58}{1e6 * each:10.1f}{shares}")


def time_kernels(name: str) -> None:
    card = Card(0, 1)
    seconds = stopwatch(card)
    block = torch.zeros(1 << 28, device=card.where)
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device=card.where)
    bandwidth, rate = (
        block.nbytes / seconds(block.sum),
        2 * 8192**3 / seconds(lambda: square @ square),
    )
    print(f"{card.name}: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.0f} TFLOP/s in bf16")
    settings = deployment(name)
    step, depth = recorded_step(settings, card), (settings.max_model_len or 0) // 2
    for title, spans in {
        "1 decode": [(depth, 1)],
        f"{settings.max_num_seqs} decodes": [(depth, 1)] * settings.max_num_seqs,
        f"{settings.max_num_batched_tokens} prompt tokens": [
            (4096, settings.max_num_batched_tokens)
        ],
    }.items():
        print(f"\n{name}, one rank of two: {title} at position {spans[0][0]}")
        timed = step(spans)
        print_kernels(timed, [seconds(each.run) for each in timed], bandwidth, rate)


def time_tokens(name: str, ranks: int, layers: int | None, overlap: bool) -> None:
    alone = {"decode_context_parallel_size": 1} if ranks == 1 else {}
    settings = deployment(name, tensor_parallel_size=ranks, async_scheduling=overlap, **alone)
    given: dict[str, Any] = msgspec.structs.asdict(settings)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(given.pop("model"), Path(temporary, name)))
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text["num_hidden_layers"] = layers or text["num_hidden_layers"]
        (folder / "config.json").write_text(json.dumps(config))
        Tokenizer(models.WordLevel({"?": 0}, "?")).save(str(folder / "tokenizer.json"))
        began = time.perf_counter()
        with LLM(folder, **given | {"language_model_only": True}) as llm:
            started, kept = time.perf_counter() - began, text["num_hidden_layers"]
            print(f"\n{name}, {kept} layers, {ranks} rank(s): ready in {started:.0f} s")
            print_rates(llm, settings.max_num_seqs, text["vocab_size"])


def print_rates(
    llm: LLM, streams: int, vocabulary: int, prompt: int = 8192, reply: int = 256
) -> None:
    def seconds(count: int, prompt_tokens: int, new_tokens: int) -> float:
        prompts = [random.choices(range(vocabulary), k=prompt_tokens) for _ in range(count)]
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, top_p=0.95)
        began = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - began

    seconds(1, prompt, 2)
    print(f"  prefill of {prompt} tokens: {prompt / seconds(1, prompt, 1):.0f} tokens/s")
    for count in (1, streams):
        decoding = seconds(count, 4, 1 + reply) - seconds(count, 4, 1)
        print(f"  decode in {count} stream(s): {count * reply / decoding:.1f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=DEPLOYMENTS, default=list(DEPLOYMENTS))
    parser.add_argument("--only", choices=("kernels", "tokens"))
    parser.add_argument("--ranks", type=int, default=max(1, min(2, torch.cuda.device_count())))
    parser.add_argument("--layers", type=int, help="default: all, or else 8 if those do not fit")
    parser.add_argument("--no-async-scheduling", dest="overlap", action="store_false")
    args = parser.parse_args()
    try:
        check_cards(args.ranks)
    except StartupError as error:
        parser.exit(1, f"{error}\n")
    for name in args.models:
        if args.only != "tokens":  # in a process of its own, which gives the card back
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                process.submit(time_kernels, name).result()
        if args.only != "kernels":
            try:
                time_tokens(name, args.ranks, args.layers, args.overlap)
            except StartupError as error:
                print(f"\n{name}: {error}")
                time_tokens(name, args.ranks, 8, args.overlap)


if __name__ == "__main__":
    main()
