"""What goes wrong in a worker. Each action takes a `Context`, and keywords that JSON can hold.

The worker imports this module as it starts, so torch and Triton are imported only where needed.
"""

import builtins
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stoker.models.families.glm5_next import GlmTower
from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from stoker.ops.native import NativeOps
from stoker.parallel.group import Group
from stoker.worker.intake import Intake
from stoker.worker.sampling.constraints import ConstraintState
from support.faults import conditions
from support.faults.orders import Call, Order

FOR_EVER = 600  # seconds; longer than any test waits
_is_gpu_broken = False


class Context(NamedTuple):
    order_path: Path  # the file that ordered this action
    ops: Backend | None  # None as the process starts


def _patch(owner: object, name: str, replacement: object) -> None:
    """Unlike an assignment, this fails if Stoker has no such attribute."""
    getattr(owner, name)
    setattr(owner, name, replacement)


def _after_next_call(owner: object, name: str, change: Callable[[Any], Any]) -> None:
    """The next call of the method runs as usual, and then returns `change(result)`."""
    method = getattr(owner, name)

    def first_call(*arguments: Any) -> Any:
        setattr(owner, name, method)
        return change(method(*arguments))

    setattr(owner, name, first_call)


def _fail_next_call(owner: object, name: str, error: str, arguments: list[Any]) -> None:
    """`error` is the name of a built-in exception."""

    def fail(result: object) -> None:
        raise getattr(builtins, error)(*arguments)

    _after_next_call(owner, name, fail)


# Crashes


def send_signal(context: Context, *, name: str) -> None:
    os.kill(os.getpid(), signal.Signals[name])


def kill(context: Context) -> None:
    send_signal(context, name="SIGKILL")


def kill_now_and_in_a_later_decode(context: Context, *, at_least: int) -> None:
    """The next worker dies too, once it decodes that many sequences in one step."""
    condition = Call.of(partial(conditions.decoding, at_least=at_least))
    Order(Call.of(kill), condition, once=True).write(context.order_path)
    kill(context)


def segfault(context: Context) -> None:
    ctypes.string_at(8)


def exit_with(context: Context, *, status: int, after_seconds: float = 0) -> None:
    time.sleep(after_seconds)
    os._exit(status)


def raise_and_fail_to_clean_up(context: Context, *, message: str) -> None:
    try:
        raise RuntimeError(message)
    finally:
        raise OSError


# Delays


def sleep(context: Context, *, seconds: float) -> None:
    time.sleep(seconds)


def hang(context: Context) -> None:
    time.sleep(FOR_EVER)


def touch(context: Context, *, path: str) -> None:
    Path(path).touch()


def touch_and_hang(context: Context, *, path: str) -> None:
    touch(context, path=path)
    hang(context)


def spin(context: Context) -> None:
    while True:
        pass


def wait_until_cleared(context: Context) -> None:
    """Waits for `Faults.clear()`. In a step, the worker shows meanwhile that it is not hung."""
    while context.order_path.exists():
        if context.ops is not None:
            context.ops.pulse()
        time.sleep(0.01)


def compute_slowly(context: Context, *, seconds: int) -> None:
    """Launches a kernel every tenth of a second."""
    assert context.ops is not None
    buffer = context.ops.buffer((1, 16))
    for _ in range(10 * seconds):
        context.ops.clear(buffer)
        time.sleep(0.1)


def hang_while_loading(context: Context) -> None:
    _patch(NativeOps, "loaded", lambda ops: hang(context))


def load_slowly(context: Context, *, seconds: int) -> None:
    """Keeps filling memory, which is what reading from a slow disk looks like."""

    def loaded(ops: Any) -> None:
        filled = []
        for _ in range(10 * seconds):
            time.sleep(0.1)
            filled.append(b"x" * (1 << 20))

    _patch(NativeOps, "loaded", loaded)


# Errors in one request's own work


def fail_next_op(context: Context, *, op: str, error: str, arguments: list[Any]) -> None:
    _fail_next_call(context.ops, op, error, arguments)


def fail_next_token_mask(context: Context, *, error: str, arguments: list[Any]) -> None:
    _fail_next_call(ConstraintState, "allowed", error, arguments)


def fail_next_grammar(context: Context, *, error: str, arguments: list[Any]) -> None:
    _fail_next_call(Intake, "_prepare", error, arguments)


def fail_next_image_tile(context: Context, *, error: str, arguments: list[Any]) -> None:
    _fail_next_call(GlmTower, "encode", error, arguments)


def replace_next_sampled_token(context: Context, *, token: int) -> None:
    """Affects the step's first sequence."""

    def replace(tokens: Array) -> Array:
        tokens[0] = token
        return tokens

    _after_next_call(context.ops, "sample", replace)


# A GPU's ways, on the native backend


def behave_like_a_gpu(context: Context) -> None:
    """The worker overlaps its steps, and a fault shows only when the host asks after that step."""

    def check(is_broken: bool) -> None:
        if is_broken:
            raise RuntimeError("illegal memory access")

    def read(ops: Any, buffer: Array) -> Callable[[], Any]:
        values = buffer.tolist()
        was_broken = _is_gpu_broken

        def wait() -> Any:
            check(was_broken)
            return values

        return wait

    _patch(NativeOps, "asynchronous", True)
    _patch(NativeOps, "read", read)
    _patch(NativeOps, "check_queue", lambda ops: check(_is_gpu_broken))


def break_the_gpu(context: Context) -> None:
    """Needs `behave_like_a_gpu` at the start."""
    global _is_gpu_broken
    _is_gpu_broken = True


def break_one_gpu_and_hang_in_sampling(context: Context, *, broken_pid: int) -> None:
    if os.getpid() == broken_pid:
        break_the_gpu(context)
    _after_next_call(context.ops, "sample", lambda tokens: hang(context))


# Wrong kernels and collectives


def spoil_native_rope(context: Context) -> None:
    """`rope` turns by 1% too much, and `rope_angles` crashes."""
    rope = NativeOps.rope
    _patch(NativeOps, "rope", lambda ops, x, angles, *rest: rope(ops, x, angles * 1.01, *rest))
    _patch(NativeOps, "rope_angles", lambda *arguments: segfault(context))


def spoil_triton_rope_angles(context: Context) -> None:
    from stoker.ops.triton.devices.interpreter import Interpreter

    run = Interpreter.run

    def run_and_spoil(device: Any, kernel: Any, grid: Any, values: Any, *rest: Any) -> None:
        run(device, kernel, grid, values, *rest)
        if kernel.name == "rope_angles":
            values[0][0, 0] += 0.5

    _patch(Interpreter, "run", run_and_spoil)


def skip_collective_on_rank_1(context: Context, *, collective: str, hangs: bool) -> None:
    usual = getattr(Group, collective)

    def skip_on_rank_1(group: Group, *arrays: Any) -> Any:
        if group.rank == 0:
            return usual(group, *arrays)
        if hangs:
            hang(context)
        return None

    _patch(Group, collective, skip_on_rank_1)


def hang_in_torch_distributed(context: Context) -> None:
    """Every rank hangs inside the library, from the first all-reduce on."""
    all_reduce = Group.all_reduce

    def hanging_all_reduce(group: Group, x: Array) -> None:
        import torch.distributed

        _patch(torch.distributed, "all_gather", lambda *arguments, **keywords: hang(context))
        all_reduce(group, x)

    _patch(Group, "all_reduce", hanging_all_reduce)


# The process's surroundings


def hide_torch(context: Context) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]


def flood_stderr(context: Context, *, num_lines: int) -> None:
    os.write(2, b"chatter\n" * num_lines)
