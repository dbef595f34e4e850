"""Frees a rank's memory while the engine sleeps, and takes it back afterwards."""

from collections.abc import Sequence

from stoker.contract.messages import Message, WeightsPlace
from stoker.manifest.records import ScratchSpec
from stoker.ops.backend import Restore
from stoker.ops.interface import Array
from stoker.parallel.control import ControlChannel
from stoker.worker.faults import is_out_of_memory
from stoker.worker.model.rank_model import RankModel
from stoker.worker.step.executor import Executor
from stoker.worker.step.rank_weights import NO_ROOM, RankWeights, first_fault


class MoveMemory(Message):
    offloads_weights: bool
    has_cache: bool


class RankMemory:
    """Every rank has one. Arrays and matrices stay the same objects, with no memory behind them."""

    def __init__(
        self,
        models: Sequence[RankModel],
        weights: RankWeights,
        executor: Executor,
        control: ControlChannel,
    ) -> None:
        self._models = models
        self._weights = weights
        self._executor = executor
        self._ops = executor.runner.ops
        self._control = control
        # Each of these is set for as long as its memory is away.
        self._restore_weights: Restore | None = None
        self._restore_cache: Restore | None = None
        executor.register(MoveMemory, self._move)

    def set(self, weights: WeightsPlace, *, has_cache: bool) -> str | None:
        """Rank 0 calls this, with no step in flight. Returns why it failed, if it did."""
        if weights == "dropped":
            self._weights.drop()
        elif weights == "device" and (reason := self._weights.load()):
            return f"the weights cannot be loaded again: {reason}"
        fault: str | None = self._executor.execute(MoveMemory(weights == "host", has_cache))
        return fault

    def drop_offloaded_weights(self) -> None:
        """Makes an update wait for the wake-up, since a trainer has the GPU's memory until then."""
        if self._restore_weights:
            self._weights.drop()

    def _move(self, command: MoveMemory) -> str | None:
        fault = None
        try:
            self._free(command)
            self._take_back(command)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fault = NO_ROOM
        return first_fault(self._control, fault)

    def _free(self, command: MoveMemory) -> None:
        if not command.has_cache and not self._restore_cache:
            self._restore_cache = self._ops.discard(self._working_buffers())
        if command.offloads_weights and not self._restore_weights:
            self._restore_weights = self._ops.offload(
                [
                    model.handles[spec].value
                    for model in self._models
                    for spec in model.manifest.weights
                ]
            )

    def _take_back(self, command: MoveMemory) -> None:
        if not command.offloads_weights and self._restore_weights:
            self._restore_weights()
            self._restore_weights = None
        if command.has_cache and self._restore_cache:
            self._restore_cache()
            self._restore_cache = None

    def _working_buffers(self) -> list[Array]:
        """Returns the KV cache, the recurrent states and the activations of every network."""
        buffers = []
        for model in self._models:
            buffers += [*model.cache_pages.values(), model.states]
            buffers += [model.handles[spec].value for spec in model.manifest.local(ScratchSpec)]
        return buffers
