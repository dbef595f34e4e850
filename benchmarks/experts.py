"""Measures a model whose routed experts are in EXL3, in int4 or in FP8, and all else in bf16.

The model gives only its shapes: the weights are random. The formats take turns step by step.

python benchmarks/experts.py tests/configs/slice-glm5-next.json
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from steps import Shape, make_chunks, time_step

from stoker.contract.settings import Settings
from stoker.worker.loop import Worker

FP8 = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
INT4 = {"num_bits": 4, "group_size": 32}


def compressed_experts(weights: dict[str, Any]) -> dict[str, Any]:
    group = {"targets": [r"re:.*[.]experts[.].*"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"experts": group}}


FORMATS = {
    "exl3": {"quant_method": "exl3", "bits": 4, "scope": "routed_experts_only"},
    "int4": compressed_experts(INT4),
    "fp8": compressed_experts(FP8),
}


def start_worker(config: dict[str, Any], scheme: dict[str, Any]) -> Worker:
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
        settings = Settings(model=folder, load_format="dummy", max_model_len=1024)
        return Worker.alone(settings, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a config.json, or a folder that has one")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["exl3", "int4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1], help="in a step; 1 decodes")
    parser.add_argument("--rounds", type=int, default=30, help="each is three steps of a format")
    args = parser.parse_args()

    path = args.model / "config.json" if args.model.is_dir() else args.model
    config = json.loads(path.read_text())
    workers = {name: start_worker(config, FORMATS[name]) for name in args.formats}
    for tokens in args.tokens:
        shape = Shape(num_sequences=1, num_cached_tokens=0, num_new_tokens=tokens)
        chunks = make_chunks(workers[args.formats[0]], shape)
        times: dict[str, list[float]] = {name: [] for name in workers}
        for _, (name, worker) in itertools.product(range(args.rounds), workers.items()):
            times[name] += time_step(worker, chunks, seconds=0)
        for name, seconds in times.items():
            print(f"{name}, {tokens} in a step: {tokens / statistics.median(seconds):.1f} tokens/s")


if __name__ == "__main__":
    main()
