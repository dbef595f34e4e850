"""Gives SmolLM2-360M's rates over HTTP as shares of this machine's physical limits.

    python benchmarks/shares.py --text PROSE.txt

The workloads are those of `race.py`, and the limits are those of `roofline.cpp`. Limits drift on a
shared host, so they are read before the first round and after each. Rates and limits are medians.
Weights count as Stoker holds them, which is in 12 bits for bf16 and packed for int4.
"""

import argparse
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from race import WORKLOADS, Row, exit_on_sigterm, serving

from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.ops.native import NativeOps
from stoker.worker.loop import Worker

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUANTIZATIONS = {"bf16": "auto", "int4": "int4"}
COLUMNS = ("decode", "depth", "prefill")

DEEP_CACHE_BYTES = 246e6  # the KV cache that a token reads in the `depth` workload
# These are the operations for each token of the `prefill` workload.
MATRIX_OPERATIONS = 630e6
ATTENTION_OPERATIONS = 123e6


class Limits(NamedTuple):
    """Each is for one second. A peak is 0 if `roofline.cpp` does not know this processor."""

    read_bytes: float
    float_operations: float  # in bf16 where the processor has it, and otherwise in fp32
    int8_operations: float


def build_roofline(folder: Path) -> Path:
    program = folder / "roofline"
    source = Path(__file__).with_name("roofline.cpp")
    subprocess.run(["c++", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
    return program


def read_limits(roofline: Path) -> Limits:
    report = subprocess.check_output([roofline, "--huge-pages"], text=True)

    def best(pattern: str) -> float:
        return 1e9 * max(map(float, re.findall(pattern, report)), default=0)

    return Limits(
        read_bytes=best(r"([\d.]+) GB/s"),
        float_operations=best(r"(?:fp32|bf16)\D+(\d+) G/s"),
        int8_operations=best(r"int8\D+(\d+) G/s"),
    )


def held_weight_bytes(quantization: str) -> int:
    """A token reads all of them, since the model's embedding is also its head."""
    settings = Settings(model=MODEL, quantization=quantization, max_model_len=16)
    ops = Worker.alone(settings, resolve(settings)).ops
    assert isinstance(ops, NativeOps), "the limits are a CPU's"
    return ops.packed_bytes


def shares(rates: Row, limits: Limits, weight_bytes: int, *, is_int4: bool) -> Row:
    """Returns each rate times the least seconds that the limits allow for one of its tokens."""
    least_seconds = {
        "decode": weight_bytes / limits.read_bytes,
        "depth": (weight_bytes + DEEP_CACHE_BYTES) / limits.read_bytes,
        "prefill": float("nan"),
    }
    if limits.float_operations:
        matrix_peak = limits.int8_operations if is_int4 else limits.float_operations
        least_seconds["prefill"] = (
            MATRIX_OPERATIONS / matrix_peak + ATTENTION_OPERATIONS / limits.float_operations
        )
    return {column: rates[column] * least_seconds[column] for column in COLUMNS}


def race(quantization: str, text: str, num_rounds: int, roofline: Path) -> tuple[Row, list[Limits]]:
    """Returns the median rates, and the readings round them."""
    command = [sys.executable, "-m", "stoker", "serve", MODEL, "--served-model-name", "m"]
    command += ["--quantization", quantization, "--max-model-len", "8192"]
    command += ["--kv-cache-memory-bytes", "1G", "--host", "127.0.0.1", "--port"]
    rates: dict[str, list[float]] = {column: [] for column in COLUMNS}
    with serving(shlex.join(command) + " {port}", text) as server:
        readings = [read_limits(roofline)]
        for _ in range(num_rounds):
            for column in COLUMNS:
                rates[column].append(WORKLOADS[column](server.client))
            readings.append(read_limits(roofline))
    return {column: statistics.median(each) for column, each in rates.items()}, readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="30,000 words of prose or more")
    parser.add_argument("--weights", nargs="+", choices=QUANTIZATIONS, default=list(QUANTIZATIONS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    exit_on_sigterm()
    text = args.text.read_text(encoding="utf-8")

    print(f"| SmolLM2-360M | {' | '.join(COLUMNS)} | GB/s | Float G/s | int8 G/s |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        roofline = build_roofline(Path(folder))
        for name in args.weights:
            rates, readings = race(QUANTIZATIONS[name], text, args.rounds, roofline)
            limits = Limits(*map(statistics.median, zip(*readings, strict=True)))
            weight_bytes = held_weight_bytes(QUANTIZATIONS[name])
            own = shares(rates, limits, weight_bytes, is_int4=name == "int4")
            bandwidths = sorted(each.read_bytes / 1e9 for each in readings)
            cells = [
                f"{name} ({weight_bytes / 1e6:.0f} MB)",
                *(f"{own[column]:.2f} ({rates[column]:.1f} tokens/s)" for column in COLUMNS),
                f"{limits.read_bytes / 1e9:.1f} ({bandwidths[0]:.1f} to {bandwidths[-1]:.1f})",
                f"{limits.float_operations / 1e9:.0f}",
                f"{limits.int8_operations / 1e9:.0f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
