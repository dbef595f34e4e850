"""The worker's side of fault injection: reads the test's orders, and carries them out."""

import itertools
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.layers.interface import ForwardBatch
from stoker.models.encoder import Encoder
from stoker.models.model import Model
from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from support.faults import actions, conditions
from support.faults.orders import AT_START, FOLDER_VARIABLE, HOLD, ON_STEP, Order

Callback = Callable[[Backend, conditions.Step], None]


def call_before_each_step(callback: Callback) -> None:
    """Has every model call `callback(ops, step)`. Nothing else here knows how a model runs.

    A forward pass runs once, to be recorded, so the callback has to be a host call in it.
    """
    for model_class in (Model, Encoder):
        _call_before_each_step_of(model_class, callback)


def _call_before_each_step_of(model_class: Any, callback: Callback) -> None:
    embed = model_class.embed
    forward = model_class.forward

    def keep_tokens_and_embed(model: Any, ops: Backend, tokens: Array) -> None:
        model.step_tokens = tokens
        embed(model, ops, tokens)

    def call_back_and_forward(model: Any, ops: Backend, x: Array, batch: ForwardBatch) -> None:
        rows = batch.sequences

        def call_back(num_rows: int) -> None:
            step = conditions.Step(
                lambda: model.step_tokens, rows.positions, rows.query_starts, num_rows
            )
            callback(ops, step)

        ops.host_call(call_back, len(x))
        forward(model, ops, x, batch)

    model_class.embed = keep_tokens_and_embed
    model_class.forward = call_back_and_forward


def install() -> None:
    folder = Path(os.environ[FOLDER_VARIABLE])
    step_numbers = itertools.count()

    def before_step(ops: Backend, step: conditions.Step) -> None:
        if next(step_numbers) == 0:  # the warm-up
            return
        while (folder / HOLD).exists():
            ops.pulse()
            time.sleep(0.005)
        _carry_out(folder / ON_STEP, ops, step)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    call_before_each_step(before_step)
    _carry_out(folder / AT_START, ops=None, step=None)


def _carry_out(path: Path, ops: Backend | None, step: conditions.Step | None) -> None:
    order = Order.read(path)
    if order is None or (order.pids is not None and os.getpid() not in order.pids):
        return
    if order.condition and not order.condition.find_in(conditions)(step):
        return
    if order.once:
        path.unlink()
    order.action.find_in(actions)(actions.Context(path, ops))
