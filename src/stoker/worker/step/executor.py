"""Carries each of rank 0's commands to the other ranks, and runs it on all of them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec

from stoker.contract.messages import Message
from stoker.parallel.control import ControlChannel
from stoker.worker.step.commands import ComputeLogits, CopyOut, ReceiveHidden, RunStep
from stoker.worker.step.model_runner import ModelRunner

C = TypeVar("C", bound=Message)


class _Route(NamedTuple):
    handler: Callable[[Any], Any]
    num_ranks: int  # The command goes to this many, counted from rank 0.


class Executor:
    """Every rank has one. A feature that needs work on all ranks registers its commands here."""

    def __init__(self, runner: ModelRunner, control: ControlChannel) -> None:
        self.runner = runner
        self.num_ranks = control.size
        self._control = control
        self._routes: dict[type[Message], _Route] = {}
        self.register(RunStep, runner.run)
        self.register(CopyOut, lambda command: runner.states.copy_out(command.copies))
        self.register(
            ReceiveHidden, lambda command: runner.receive_hidden(command.num_rows), first_stage=True
        )
        self.register(
            ComputeLogits, lambda command: runner.compute_logits(command.rows), first_stage=True
        )

    def register(
        self, kind: type[C], handler: Callable[[C], object], *, first_stage: bool = False
    ) -> None:
        """With `first_stage`, only the ranks that hold the embedding and the head get it."""
        num_ranks = self.runner.model.sharding.tensor.size if first_stage else self._control.size
        self._routes[kind] = _Route(handler, num_ranks)

    def execute(self, command: Message) -> Any:
        """Rank 0 calls this. It returns this rank's result, and does not wait for the others."""
        self.broadcast(command)
        return self._routes[type(command)].handler(command)

    def broadcast(self, command: Message) -> None:
        """Sends the command to the other ranks, and leaves rank 0's part to the caller."""
        self._control.broadcast(command, self._routes[type(command)].num_ranks)

    def follow(self) -> NoReturn:
        """Runs rank 0's commands for ever, which is all that the other ranks do."""
        decoder = msgspec.msgpack.Decoder(functools.reduce(operator.or_, self._routes))
        ops = self.runner.ops
        # After a fault on this rank's GPU, rank 0 would wait in a collective and send nothing more.
        check_for_faults = ops.check_queue if ops.asynchronous else None
        while True:
            command = self._control.receive(decoder, check_for_faults)
            self._routes[type(command)].handler(command)
