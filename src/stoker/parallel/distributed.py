"""Collectives and pipeline transfers over torch.distributed: Gloo on CPUs, and NCCL on GPUs."""

from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from stoker.parallel.control import ControlChannel
from stoker.parallel.group import Group
from stoker.parallel.rendezvous import open_store

FOREVER = timedelta(days=7)  # the front decides when a rank has hung


class World:
    """The process group of all of a replica's ranks."""

    def __init__(self, control: ControlChannel, ops: Backend) -> None:
        self.rank = control.rank_info.rank
        self.size = control.size
        self._ops = ops
        self._waiting = control.waiting
        sample = ops.buffer((1,))
        self._on_gpu = torch.as_tensor(sample).is_cuda
        if not isinstance(sample, torch.Tensor):
            torch.set_num_threads(1)  # the native kernels need the cores
        dist.init_process_group(
            "nccl" if self._on_gpu else "gloo",
            store=open_store(control),
            rank=self.rank,
            world_size=self.size,
            timeout=FOREVER,
        )

    def connect(self, group: Group) -> None:
        """Gives a group its `exchange`. Every rank must call this at the same point."""
        handle, _ = dist.new_subgroups(group.size, timeout=FOREVER)  # type: ignore[no-untyped-call]

        def exchange(
            wire_dtype: torch.dtype, out: Array, x: Array, scatter: bool, summed: bool
        ) -> None:
            run = partial(
                self._exchange,
                handle=handle,
                size=group.size,
                wire_dtype=wire_dtype,
                out=torch.as_tensor(out),
                x=torch.as_tensor(x),
                scatter=scatter,
                summed=summed,
            )
            self._ops.host_call(run, len(x))

        group.exchange = partial(exchange, torch.float32)
        if self._ops.rounds_operands:
            group.low_precision = Group(group.rank, group.size)
            group.low_precision.exchange = partial(exchange, getattr(torch, self._ops.dtype))

    def ring(self, width: int) -> "Ring":
        """Links this rank to the same rank of the neighbouring stages, which have `width` ranks.

        Each link is a process group of its own, so that under NCCL a send never waits behind
        another.
        """
        next_rank = (self.rank + width) % self.size
        previous_rank = (self.rank - width) % self.size
        links = [
            dist.new_group([rank, (rank + width) % self.size], FOREVER) for rank in range(self.size)
        ]
        return Ring(
            send=partial(dist.isend, dst=next_rank, group=links[self.rank]),
            receive=partial(
                self._wait, partial(dist.recv, src=previous_rank, group=links[previous_rank])
            ),
            stages=self.size // width,
        )

    def _wait(self, call: Callable[..., object], *arguments: Any) -> None:
        """Makes a blocking call, and tells the front meanwhile that this rank waits for another."""
        self._waiting[0] = 1
        call(*arguments)
        self._waiting[0] = 0

    def _exchange(
        self,
        rows: int,
        *,
        handle: Any,
        size: int,
        wire_dtype: torch.dtype,
        out: torch.Tensor,
        x: torch.Tensor,
        scatter: bool,
        summed: bool,
    ) -> None:
        """Runs `Group.exchange` on the first `rows` rows, which travel as `wire_dtype`."""
        out = out[:rows]
        x = x[:rows]
        # NCCL's all-reduce adds in an order of its own. Every other sum is in rank order.
        if self._on_gpu and summed and not scatter:
            total = x.contiguous()
            self._wait(partial(dist.all_reduce, group=handle), total)
            out.copy_(total)
            return
        own = x.view(rows, size, -1).transpose(0, 1) if scatter else x
        sent = own.to(wire_dtype, memory_format=torch.contiguous_format).contiguous()
        parts = sent.new_empty((size, rows, sent.shape[-1]))
        if scatter:
            self._wait(partial(dist.all_to_all_single, group=handle), parts, sent)
        else:
            self._wait(partial(dist.all_gather, group=handle), list(parts), sent)
        if summed:
            out.copy_(parts[0])
            for part in parts[1:]:
                out += part
        else:
            out.view(rows, size, -1).copy_(parts.transpose(0, 1))


class Ring:
    """Passes hidden states to the next pipeline stage. The last stage's go back to the first."""

    def __init__(
        self,
        send: Callable[[torch.Tensor], Any],
        receive: Callable[[torch.Tensor], object],
        stages: int,
    ) -> None:
        self._send = send
        self._receive = receive
        self._stages = stages
        self._pending_sends: deque[Any] = deque()

    def send(self, x: Array) -> None:
        """Starts to send a copy of `x`, without waiting for the next stage."""
        if len(self._pending_sends) == self._stages:  # no more steps than that are ever in flight
            self._pending_sends.popleft().wait()
        self._pending_sends.append(self._send(torch.as_tensor(x).clone()))

    def receive(self, out: Array) -> None:
        self._receive(torch.as_tensor(out))
