"""The worker without its socket: check, load, warm up, then step."""

import time
from collections.abc import Callable
from pathlib import Path

from stoker.contract.errors import StartupError
from stoker.contract.messages import Abort, Loading, Planned, Report, Request, Submit
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Dtype, Settings
from stoker.models.assemble import language_model, vision_tower
from stoker.models.config import read_config
from stoker.ops.interface import Ops
from stoker.schedule.scheduler import Chunk, Plan, Scheduler
from stoker.schedule.sequence import Sequence
from stoker.weights.checkpoint import read_headers
from stoker.worker.machine import free_memory, thread_count
from stoker.worker.precision import blueprint
from stoker.worker.runner import Runner
from stoker.worker.sizing import choose_sizes
from stoker.worker.states import States


class Worker:
    def __init__(
        self, settings: Settings, folder: Path, tell: Callable[[Planned | Loading], object]
    ) -> None:
        config = read_config(folder, settings.max_model_len)
        plan = blueprint(settings, config, read_headers(folder))
        model = language_model(plan, config)
        tower = vision_tower(plan, config, wanted=not settings.language_model_only)
        plan.check()
        pages, max_model_len, slots = choose_sizes(settings, config, plan, free_memory())
        self.ops = ops = _open_backend(settings.backend, plan.dtype)
        tell(
            Planned(
                dtype=plan.description,
                backend=ops.description,
                vocab_size=config.vocab_size,
                max_model_len=max_model_len,
                model_limit=config.context_limit,
                weight_bytes=plan.weight_bytes,
                cache_bytes=pages * plan.page_bytes,
                pages=pages,
                slots=slots,
                state_bytes=4 * plan.state_floats,
            )
        )
        rows = settings.max_num_batched_tokens
        plan.build(ops, rows, pages, slots, lambda done: tell(Loading(done, plan.weight_bytes)))
        self.runner = Runner(ops, model, tower, settings, max_model_len)
        self.states = States(plan)
        self.scheduler = Scheduler(settings, pages, slots, plan.snapshot_pages)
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
        for slot, pages in plan.restores:
            self.states.restore(slot, pages)
        for chunk in plan.chunks:
            if chunk.start == 0:
                self.states.clear(chunk.sequence.slot)
        outputs = self.runner.run(plan.chunks) if plan.chunks else []
        for slot, pages in plan.saves:
            self.states.save(slot, pages)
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
        self.states.clear(sequence.slot)
        self.runner.run([Chunk(sequence, 0, 1)])


def _open_backend(name: str, dtype: Dtype) -> Ops:
    if name == "native":
        from stoker.ops.native import NativeOps

        return NativeOps(dtype, thread_count())
    try:
        from stoker.ops.torch import TorchOps
    except ModuleNotFoundError as error:
        raise StartupError(f"--backend torch needs {error.name}: pip install torch") from None
    return TorchOps(dtype, thread_count())
