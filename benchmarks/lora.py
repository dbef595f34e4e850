"""Measures what LoRA costs a batch of streams over HTTP, against a server without it.

python benchmarks/lora.py HuggingFaceTB/SmolLM2-360M-Instruct

The adapters are random, and are on every linear module of the layers. Both servers stay up, and the
three loads take turns, so that a change in the machine's speed reaches them alike.
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import numpy as np
from launch import launch
from safetensors.numpy import save_file

from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.weights.checkpoint import read_headers

LINEAR_WEIGHT = re.compile(r"(.*\.layers\..*_proj)\.weight")
TOKEN_IDS = 1000, 20000  # the range that prompts are drawn from


def write_adapters(model: str, parent: Path, count: int, rank: int) -> list[Path]:
    """Writes folders in PEFT's format. The deltas are small, so the activations stay usual."""
    files = resolve(Settings(model=model))
    shapes = {
        match[1]: tensor.shape
        for name, tensor in read_headers(files.folder, files.shards).items()
        if (match := LINEAR_WEIGHT.fullmatch(name))
    }
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "base_model_name_or_path": model}
    random = np.random.default_rng(0)
    folders = [parent / f"adapter-{index}" for index in range(count)]
    for folder in folders:
        tensors = {}
        for module, (outputs, inputs) in shapes.items():
            for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = 0.02 * random.standard_normal(shape, np.float32)
                tensors[f"base_model.model.{module}.lora_{side}.weight"] = values
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return folders


def rate(http: httpx2.Client, models: list[str], tokens_in: int, tokens_out: int) -> float:
    """Returns the tokens a second of one stream for each of `models`, with their prefills."""

    def stream(model: str) -> None:
        prompt = np.random.default_rng().integers(*TOKEN_IDS, tokens_in).tolist()
        body: dict[str, object] = {
            "model": model,
            "prompt": prompt,
            "max_tokens": tokens_out,
            "temperature": 0,
        }
        body |= {"ignore_eos": True, "stream": True}
        http.post("/v1/completions", json=body).raise_for_status()

    with ThreadPoolExecutor(len(models)) as threads:
        began = time.perf_counter()
        list(threads.map(stream, models))
        return len(models) * tokens_out / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens-in", type=int, default=64)
    parser.add_argument("--tokens-out", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quantization", default="auto")
    args = parser.parse_args()

    flags = ["--quantization", args.quantization, "--kv-cache-memory-bytes", str(1 << 30)]
    with tempfile.TemporaryDirectory() as parent:
        folders = write_adapters(args.model, Path(parent), args.adapters, args.rank)
        lora_flags = ["--enable-lora", "--max-loras", str(args.adapters)]
        lora_flags += ["--max-lora-rank", str(args.rank), "--lora-modules"]
        lora_flags += [f"{folder.name}={folder}" for folder in folders]
        with (
            launch(args.model, *flags) as (plain, _),
            launch(args.model, *flags, *lora_flags) as (adapted, _),
        ):
            base = [args.model] * args.streams
            mixed = [folders[stream % len(folders)].name for stream in range(args.streams)]
            loads = {
                "without --enable-lora": (plain, base),
                "with it, on the base": (adapted, base),
                f"{args.adapters} adapters of rank {args.rank}": (adapted, mixed),
            }
            for load in loads.values():  # This fills the slots.
                rate(*load, tokens_in=1, tokens_out=2)
            rounds = []
            for number in range(1, args.rounds + 1):
                rates = [rate(*load, args.tokens_in, args.tokens_out) for load in loads.values()]
                print(f"Round {number}:", *(f"{each:.1f}" for each in rates), flush=True)
                rounds.append(rates)

    print(f"{'':26}{'tokens/s':>10}{'ratio':>8}  each round's ratio")
    for index, name in enumerate(loads):
        median = statistics.median(rates[index] for rates in rounds)
        ratios = [rates[index] / rates[0] for rates in rounds]
        each = " ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{name:26}{median:10.1f}{statistics.median(ratios):8.2f}  {each}")


if __name__ == "__main__":
    main()
