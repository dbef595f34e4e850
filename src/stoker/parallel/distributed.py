"""Collectives and the pipeline's hops over torch.distributed: Gloo on CPUs, NCCL on GPUs."""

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
    def __init__(self, control: ControlChannel, ops: Backend) -> None:
        self.rank, self.size = control.rank_info.rank, control.size
        self._ops, self._waiting = ops, control.waiting
        self._on_gpu = torch.as_tensor(sample := ops.buffer((1,))).is_cuda
        if not isinstance(sample, torch.Tensor):
            torch.set_num_threads(1)  # the cores are the kernels'
        dist.init_process_group(
            "nccl" if self._on_gpu else "gloo",
            store=open_store(control),
            rank=self.rank,
            world_size=self.size,
            timeout=FOREVER,
        )

    def connect(self, group: Group) -> None:
        handle, _ = dist.new_subgroups(group.size, timeout=FOREVER)  # type: ignore[no-untyped-call]

        def exchange(wire: torch.dtype, out: Array, x: Array, scatter: bool, summed: bool) -> None:
            tensors = torch.as_tensor(out), torch.as_tensor(x)
            run = partial(self._exchange, handle, group.size, wire, *tensors, scatter, summed)
            self._ops.host_call(run, len(x))

        group.exchange = partial(exchange, torch.float32)
        if self._ops.rounds_operands:
            group.low_precision = Group(group.rank, group.size)
            group.low_precision.exchange = partial(exchange, getattr(torch, self._ops.dtype))

    def ring(self, width: int) -> "Ring":
        """Each hop is a group of its own, so that under NCCL a send never waits behind another."""
        after, before = (self.rank + width) % self.size, (self.rank - width) % self.size
        hops = [
            dist.new_group([rank, (rank + width) % self.size], FOREVER) for rank in range(self.size)
        ]
        return Ring(
            partial(dist.isend, dst=after, group=hops[self.rank]),
            partial(self._wait, partial(dist.recv, src=before, group=hops[before])),
            self.size // width,
        )

    def _wait(self, call: Callable[..., object], *arguments: Any) -> None:
        self._waiting[0] = 1
        call(*arguments)
        self._waiting[0] = 0

    def _exchange(
        self,
        handle: Any,
        size: int,
        wire: torch.dtype,
        out: torch.Tensor,
        x: torch.Tensor,
        scatter: bool,
        summed: bool,
        rows: int,
    ) -> None:
        out, x = out[:rows], x[:rows]
        if self._on_gpu and summed and not scatter:  # NCCL's order of addition is its own
            self._wait(partial(dist.all_reduce, group=handle), total := x.contiguous())
            out.copy_(total)
            return
        own = x.view(rows, size, -1).transpose(0, 1) if scatter else x
        sent = own.to(wire, memory_format=torch.contiguous_format).contiguous()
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
    """Hands hidden states to the next stage. The last stage's go back to the first."""

    def __init__(
        self,
        send: Callable[[torch.Tensor], Any],
        receive: Callable[[torch.Tensor], object],
        stages: int,
    ) -> None:
        self._send, self._receive, self._stages = send, receive, stages
        self._under_way: deque[Any] = deque()

    def send(self, x: Array) -> None:
        """Does not wait for the next stage, and `x` may be overwritten at once."""
        if len(self._under_way) == self._stages:  # no more steps than that are ever in flight
            self._under_way.popleft().wait()
        self._under_way.append(self._send(torch.as_tensor(x).clone()))

    def receive(self, out: Array) -> None:
        self._receive(torch.as_tensor(out))
