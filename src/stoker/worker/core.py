"""The worker without its socket: check, load, warm up, then step."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

from stoker.contract.errors import StartupError
from stoker.contract.messages import Abort, Loading, Planned, Report, Request, Submit
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Dtype, Settings
from stoker.models.config import read_config
from stoker.models.decoder import Decoder
from stoker.ops.interface import Ops
from stoker.schedule.scheduler import Chunk, Plan, Scheduler
from stoker.schedule.sequence import Sequence
from stoker.weights.blueprint import Blueprint
from stoker.weights.checkpoint import StoredTensor, read_headers
from stoker.worker.machine import free_memory, thread_count
from stoker.worker.runner import Runner
from stoker.worker.sizing import choose_sizes


class Worker:
    def __init__(
        self, settings: Settings, folder: Path, tell: Callable[[Planned | Loading], object]
    ) -> None:
        config, stored = read_config(folder, settings.max_model_len), read_headers(folder)
        plan = Blueprint(stored, _choose_dtype(settings, stored))
        model = Decoder(plan, config)
        plan.check()
        pages, max_model_len = choose_sizes(settings, config, plan, free_memory())
        ops = _open_backend(settings.backend, plan.dtype)
        tell(
            Planned(
                dtype=plan.dtype,
                backend=ops.description,
                vocab_size=config.vocab_size,
                max_model_len=max_model_len,
                model_limit=config.context_limit,
                weight_bytes=plan.weight_bytes,
                cache_bytes=pages * plan.page_bytes,
                pages=pages,
            )
        )
        rows = settings.max_num_batched_tokens
        plan.build(ops, rows, pages, lambda done: tell(Loading(done, plan.weight_bytes)))
        self.runner = Runner(ops, model, settings, max_model_len)
        self.scheduler = Scheduler(settings, pages)
        self._warm_up()

    def handle(self, message: Submit | Abort) -> None:
        if isinstance(message, Submit):
            for request in message.requests():
                self.scheduler.add(Sequence(request))
        else:
            for request_id in message.ids:
                self.scheduler.remove(request_id)

    def run(self, plan: Plan) -> Report:
        began = time.perf_counter()
        outputs = self.runner.run(plan.chunks) if plan.chunks else []
        for output in outputs:
            if output.finish_reason:
                self.scheduler.remove(output.id, spoiled=output.finish_reason == "error")
        return Report(
            outputs=outputs,
            admitted=plan.admitted,
            tokens=plan.tokens,
            seconds=time.perf_counter() - began,
            preemptions=plan.preemptions,
            running=len(self.scheduler.running),
            cache_usage=1 - self.scheduler.pool.available / self.scheduler.pool.size,
        )

    def _warm_up(self) -> None:
        """One token through every kernel, in a page that the pool still counts as empty."""
        sequence = Sequence(Request(0, [0], 1, SamplingParams(logprobs=1), 0, []))
        sequence.pages.append(0)
        self.runner.run([Chunk(sequence, 0, 1)])


def _choose_dtype(settings: Settings, stored: dict[str, StoredTensor]) -> Dtype:
    """`auto` keeps a 16-bit checkpoint exactly as it is, and rounds an fp32 one to bfloat16."""
    if settings.dtype != "auto":
        return cast(Dtype, settings.dtype)
    largest = max(stored.values(), key=lambda tensor: tensor.size, default=None)
    return "float16" if largest and largest.dtype == "F16" else "bfloat16"


def _open_backend(name: str, dtype: Dtype) -> Ops:
    if name == "native":
        from stoker.ops.native import NativeOps

        return NativeOps(dtype, thread_count())
    try:
        from stoker.ops.torch import TorchOps
    except ModuleNotFoundError as error:
        raise StartupError(f"--backend torch needs {error.name}: pip install torch") from None
    return TorchOps(dtype, thread_count())
