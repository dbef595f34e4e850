"""Predicts how a step of the two large models would scale to many threads. It needs two cores.

Each model is cut to one layer of each kind, at its real widths and with random weights. Its real
steps run on one thread, with their tasks cut as they would be for more, and `scaling_model.py`
shares the measured costs out. Every op then counts as often as the whole model would run it.
docs/benchmarks.md states what the prediction assumes.

python benchmarks/scaling.py
python benchmarks/scaling.py --models qwen3-next-80b --shapes decode --ops 12
"""

import argparse
import gc
import json
import os
import random
import re
import socket
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scaling_model import Launch, Prediction, barrier_time, predict_typical
from scaling_ops import Op, OpLister

from stoker.contract.messages import Request
from stoker.contract.params import SamplingParams
from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.native import NativeOps
from stoker.ops.rows import Floats, Part
from stoker.schedule.cache.policy import Hit
from stoker.schedule.sequence import Sequence
from stoker.worker.loop import Worker

CONFIGS = Path(__file__).parent / "configs"
THREAD_COUNTS = [8, 16, 32, 64, 128]
MAX_TOKENS = 10_000  # far more than a run decodes
NOTABLE_SHARE = 0.02  # of a step
NUM_DRAFTS = 3
MTP = {"method": "mtp", "num_speculative_tokens": NUM_DRAFTS, "enable_adaptive_verification": False}


class Slice(NamedTuple):
    """Layer 0 is recurrent, and layer 1 has attention.

    The experts are in layer 0, since a prefill skips the MLP of a model's last layer.
    """

    changes: dict[str, Any]  # to the real config
    mixers: tuple[float, float]  # how many of the real model's each layer's mixer stands for
    mlps: tuple[float, float]


SLICES = {
    "qwen3-next-80b": Slice(
        {"full_attention_interval": 2, "mlp_only_layers": [1]}, mixers=(36, 12), mlps=(48, 0)
    ),
    "glm-5.3-flash": Slice(
        {
            "layer_types": ["linear_attention", "deepseek_sparse_attention"],
            "mlp_layer_types": ["sparse", "dense"],
            "n_routed_experts": 64,  # of 288, which would take 3.6 GB a layer
        },
        mixers=(34, 11),
        mlps=(42, 3),
    ),
}


class Shape(NamedTuple):
    num_sequences: int
    num_cached_tokens: int  # in each sequence
    is_prefill: bool = False
    has_mtp: bool = False


SHAPES = {
    "decode": Shape(1, 4096),
    "mtp": Shape(4, 100_000, has_mtp=True),
    "prefill": Shape(1, 4096, is_prefill=True),
}


class Step(NamedTuple):
    time: float  # in nanoseconds, like all times here
    launches: list[Launch]

    @property
    def python_time(self) -> float:
        return self.time - sum(time for time, _ in self.launches)


@dataclass
class Costs:
    """What the launches of one op take in a step of the whole model."""

    time: float = 0.0
    serial: float = 0.0
    barriers: float = 0.0
    nbytes: float = 0.0
    longest_job: tuple[float, int] = 0.0, 1  # its time, and its number of tasks


def start(model: str, *, has_mtp: bool) -> tuple[Worker, OpLister]:
    config = json.loads((CONFIGS / model / "config.json").read_text())
    text = config.get("text_config", config)
    text |= SLICES[model].changes | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    with TemporaryDirectory() as folder, mock.patch("stoker.worker.step.profile.Profile", OpLister):
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = Settings(
            model=folder,
            load_format="dummy",
            language_model_only=True,
            max_model_len=SHAPES["mtp"].num_cached_tokens + 2 * MAX_TOKENS,
            max_num_seqs=4,
            kv_cache_memory_bytes=2 << 30,
            enable_prefix_caching=False,
            enable_step_profile=True,
            speculative_config=MTP if has_mtp else {},
        )
        worker = Worker.alone(settings, Path(folder))
    assert isinstance(worker.profile, OpLister)
    return worker, worker.profile


def add_sequence(worker: Worker, request_id: int, num_cached: int, num_new: int) -> Sequence:
    """Admits a sequence as if its first tokens had been computed, with random keys and values."""
    vocabulary = range(worker.declaration.model.config.vocab_size)
    tokens = random.choices(vocabulary, k=num_cached + num_new)
    params = SamplingParams(max_tokens=MAX_TOKENS)
    request = Request(
        id=request_id, tokens=tokens, prompt_length=len(tokens), params=params, seed=request_id,
        stop_tokens=[], is_streamed=True,
    )  # fmt: skip
    sequence = Sequence(request)
    worker.scheduler.cache.admit(sequence, Hit(0, 0))
    worker.scheduler.running[sequence.id] = sequence
    sequence.num_computed_tokens = num_cached
    worker.executor.runner.states.clear(sequence.state_slot)
    bits = np.random.default_rng(request_id).bit_generator
    pages = np.array(sequence.page_tables[0][: num_cached // PAGE_TOKENS])
    for model in worker.declaration.models:
        for buffer in model.snapshot_buffers:  # These are all of the caches' pages, as bytes.
            for some in np.array_split(pages, 16):
                values = bits.random_raw(len(some) * buffer.shape[1] // 8).view(np.uint16)
                values = values & 0x80FF | 0x3E00  # bfloat16, from 1/8 to 1/2 of either sign
                buffer[some] = values.view(np.uint8).reshape(-1, buffer.shape[1])
    return sequence


@contextmanager
def steps_of(worker: Worker, shape: Shape) -> Iterator[Callable[[], object]]:
    """Yields a function that schedules and runs the next step."""
    num_new = 2 * worker.settings.token_budget if shape.is_prefill else 1
    sequences = [
        add_sequence(worker, index, shape.num_cached_tokens, num_new)
        for index in range(shape.num_sequences)
    ]

    states = worker.declaration.model.states

    def step() -> None:
        if shape.is_prefill:  # The same chunk of a longer prompt is computed again.
            sequences[0].num_computed_tokens = shape.num_cached_tokens
            states[sequences[0].state_slot] = 0
        worker.run(worker.schedule())

    for _ in range(1 + shape.has_mtp):  # The first step has no drafts.
        step()
    assert all(len(each.draft_tokens) == NUM_DRAFTS * shape.has_mtp for each in sequences)
    if shape.is_prefill or shape.has_mtp:
        yield step
    else:  # A server runs such steps without planning each, until the front sends it something.
        silent_front, other_end = socket.socketpair()
        with silent_front, other_end:
            assert worker.steady
            reports = worker.steady.run(silent_front.fileno(), lambda shape: None)
            yield lambda: next(reports)
    for sequence in sequences:
        worker.scheduler.finish(sequence.id)


def time_step(step: Callable[[], object]) -> float:
    began = time.perf_counter_ns()
    step()
    return time.perf_counter_ns() - began


def record_step(pool: Any, step: Callable[[], object], threads: int) -> Step:
    pool.start_recording(threads)
    return Step(time_step(step), pool.stop_recording())


def weights_of(ops: list[Op], cut: Slice) -> list[float]:
    """Returns how often the whole model runs each launch. One with no matrix goes with the last."""
    # With MTP, the last layer's MLP runs again. No other layer of the whole model does.
    seen: set[str] = set()

    def weight_of_matrix(name: str) -> float:
        found = re.search(r"model\.layers\.([01])\.(\w+)", name)
        if not found:  # It is the head's, the embedding's or the MTP layer's.
            return 1
        counts = cut.mlps if found[2] in ("mlp", "hc_ffn_fn") else cut.mixers
        return min(1, counts[int(found[1])]) if name in seen else counts[int(found[1])]

    weights: list[float] = []
    weight = 1.0
    for op, following in zip(ops, [*ops[1:], ops[-1]], strict=True):
        if op.matrix:
            weight = weight_of_matrix(op.matrix)
            seen.add(op.matrix)
        elif op.name == "rms_norm" and following.matrix:  # This norm begins a sublayer.
            weight = weight_of_matrix(following.matrix)
        elif op.name in ("gather", "embed", "sample"):
            weight = 1
        # Speculation also copies and replays the recurrent states, outside any layer.
        weights.append(cut.mixers[0] if op.name in ("copy", "convolve", "delta_rule") else weight)
    return weights


def predict_launches(steps: list[Step], threads: int, barrier: float) -> list[Prediction]:
    by_launch = zip(*(step.launches for step in steps), strict=True)
    return [predict_typical(repeats, threads, barrier) for repeats in by_launch]


def costs_by_op(
    ops: list[Op], weights: list[float], predictions: list[Prediction]
) -> dict[str, Costs]:
    by_op: defaultdict[str, Costs] = defaultdict(Costs)
    for op, weight, prediction in zip(ops, weights, predictions, strict=True):
        if not weight:
            continue
        costs = by_op[op.label]
        costs.time += weight * prediction.time
        costs.serial += weight * prediction.serial
        costs.barriers += weight * prediction.barriers
        costs.nbytes += weight * op.nbytes
        for num_tasks, job_time in prediction.jobs:
            costs.longest_job = max(costs.longest_job, (weight * job_time, num_tasks))
    return by_op


def total_time(by_op: dict[str, Costs], bandwidth: float = float("inf")) -> float:
    """No op reads faster than `bandwidth`, which is in GB/s, or bytes a nanosecond."""
    return sum(max(costs.time, costs.nbytes / bandwidth) for costs in by_op.values())


def second_core_slowdown(cores: list[int]) -> float:
    """Returns how many times slower a core multiplies, from its caches, while the other does too.

    It is 1 for cores of their own. A virtual machine's two may be threads of one physical core. The
    two share no work, data or thread pool, so no fault in the sharing of a step can hide in this.
    """
    side, seconds = 512, 0.05

    def rate_on(core: int, together: threading.Barrier) -> float:
        os.sched_setaffinity(0, {core})  # This pins only the calling thread.
        ops = NativeOps("bfloat16", 1)
        values = np.random.default_rng(0).standard_normal((side, side), np.float32)
        part = Part(Layout.plain(ops.dtype), side, [Floats(values.view(np.uint8), "float32")])
        matrix = ops.matrix(MatrixShape(side, side), [[part]])
        out = ops.buffer((side, side))
        ops.linear(out, values, matrix)
        together.wait()
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            ops.linear(out, values, matrix)
            count += 1
        return count / elapsed

    def total_rate(busy: list[int]) -> float:
        with ThreadPoolExecutor(len(busy)) as threads:
            return sum(threads.map(rate_on, busy, [threading.Barrier(len(busy))] * len(busy)))

    return max(1, sum(total_rate([core]) for core in cores) / total_rate(cores))


def time_on_two_cores(by_op: dict[str, Costs], slowdown: float, bandwidth: float) -> float:
    """Unlike a larger machine, this one can say what its cores cost each other."""
    return sum(
        max(costs.serial + (costs.time - costs.serial) * slowdown, costs.nbytes / bandwidth)
        for costs in by_op.values()
    )


def print_ops(one: dict[str, Costs], many: dict[str, Costs], threads: int, count: int) -> None:
    """Prints the ops that lose the most time against a perfect division."""
    work, step = total_time(one), total_time(many)
    print(f"  {f'What caps {threads} threads':58}{'of 1':>7}{f'of {threads}':>8}{'use':>6}  tasks")
    by_loss = sorted(many, key=lambda label: one[label].time / threads - many[label].time)
    for label in by_loss[:count]:
        alone, shared = one[label].time, many[label].time
        shares = f"{alone / work:7.1%}{shared / step:8.1%}{alone / shared / threads:6.2f}"
        print(f"  {label[:57]:58}{shares}{many[label].longest_job[1]:7}")
    for name, by_op in (("one thread's", one), (f"{threads} threads'", many)):
        few = [
            label
            for label, costs in many.items()
            if label != "Python"
            and costs.longest_job[1] < threads
            and by_op[label].time > NOTABLE_SHARE * total_time(by_op)
        ]
        listed = ", ".join(few) or "none"
        print(f"  Over {NOTABLE_SHARE:.0%} of {name} step, with fewer tasks than threads: {listed}")


def measure(
    worker: Worker, lister: OpLister, cut: Slice, shape: Shape, args: argparse.Namespace
) -> None:
    pool = lister.pool
    recorded: dict[int, list[Step]] = {n: [] for n in [*args.threads, args.explain] if n > 2}
    recorded |= {2: [], 1: []}  # The step on one thread is the last before the one on two cores.
    gains: list[float] = []
    barriers = []
    slowdowns = []
    bandwidths: list[float] = []
    with steps_of(worker, shape) as step:
        # A draft that happens to be right adds launches, and such steps are left out.
        ops = min((lister.list_launches(step) for _ in range(1 + shape.has_mtp)), key=len)
        step()
        end = time.monotonic() + args.seconds
        while min(map(len, recorded.values())) < args.rounds or time.monotonic() < end:
            for threads, steps in recorded.items():
                if len((result := record_step(pool, step, threads)).launches) == len(ops):
                    steps.append(result)
            gains.append(result.time / time_step(step))
            barriers.append(1e9 * pool.time_jobs(2000))
            slowdowns.append(second_core_slowdown(args.cores))
            if len(bandwidths) < args.rounds:
                bandwidths.append(lister.ops.read_bandwidth() / 1e9)
    barrier = 1e3 * args.barrier if args.barrier else statistics.median(barriers)
    python = statistics.median(each.python_time for each in recorded[1])
    predictions = {n: predict_launches(steps, n, barrier) for n, steps in recorded.items()}

    def step_costs(threads: int, weights: list[float]) -> dict[str, Costs]:
        return costs_by_op(ops, weights, predictions[threads]) | {"Python": Costs(python, python)}

    one, two = (step_costs(threads, [1] * len(ops)) for threads in (1, 2))
    slowdown, bandwidth, measured = map(statistics.median, (slowdowns, bandwidths, gains))
    plain = total_time(one) / total_time(two)
    limited = total_time(one) / time_on_two_cores(two, slowdown, bandwidth)
    print(f"  Two cores read {bandwidth:.0f} GB/s, and slow each other {slowdown:.2f} times.")
    print(f"  From one core to two, the slice gains {measured:.2f} by measurement. Predicted:")
    print(f"    {plain:.2f} ({plain / measured - 1:+.0%}) with the table's assumptions")
    print(f"    {limited:.2f} ({limited / measured - 1:+.0%}) with this bandwidth and slowdown")

    weights = weights_of(ops, cut)
    one = step_costs(1, weights)
    print(f"  The whole model would take {total_time(one) / 1e6:.0f} ms on one thread. Predicted:")
    names = "threads", "ms", "speed-up", "use", "serial", "barriers", "barrier µs", "needs GB/s"
    print("  " + "".join(f"{name:>11}" for name in names))
    for threads in args.threads:
        many = step_costs(threads, weights)
        step_time = total_time(many, args.bandwidth)
        speed_up = total_time(one) / step_time
        serial, in_barriers, nbytes = (
            sum(getattr(costs, field) for costs in many.values()) / step_time
            for field in ("serial", "barriers", "nbytes")
        )
        print(
            f"  {threads:11}{step_time / 1e6:11.2f}{speed_up:11.1f}{speed_up / threads:11.2f}"
            f"{serial:11.1%}{in_barriers:11.1%}{barrier_time(threads, barrier) / 1e3:11.2f}"
            f"{nbytes:11.0f}"
        )
    print_ops(one, step_costs(args.explain, weights), args.explain, args.ops)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--models", nargs="+", choices=SLICES, default=list(SLICES))
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--threads", nargs="+", type=int, default=THREAD_COUNTS)
    add("--explain", type=int, default=64, help="the threads at which to list the worst ops")
    add("--ops", type=int, default=6, help="how many to list")
    add("--rounds", type=int, default=3, help="the fewest times to record each step")
    add("--seconds", type=float, default=10, help="the least time to spend on each shape")
    add("--bandwidth", type=float, default=float("inf"), help="of the large machine, in GB/s")
    add("--barrier", type=float, help="µs between two of its threads; by default this machine's")
    args = parser.parse_args()

    args.cores = sorted(os.sched_getaffinity(0))[:2]
    if len(args.cores) < 2:
        parser.error("it needs two cores")
    print("These are PREDICTIONS from one core's task costs. Only the gain to two is measured.")
    for model in args.models:
        for has_mtp in (False, True):
            shapes = [name for name in args.shapes if SHAPES[name].has_mtp == has_mtp]
            if not shapes:
                continue
            os.sched_setaffinity(0, args.cores)
            worker, lister = start(model, has_mtp=has_mtp)
            for name in shapes:
                print(f"\n{model}, {name}, on {worker.ops.description}", flush=True)
                measure(worker, lister, SLICES[model], SHAPES[name], args)
            del worker, lister
            gc.collect()


if __name__ == "__main__":
    main()
