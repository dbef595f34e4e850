"""A worker under `stoker doctor`: it checks one rank's collectives and ops, on random weights."""

from msgspec.structs import replace

from stoker.checks.cases.calls import Call
from stoker.checks.examination import Examination
from stoker.contract.channel import StepNote
from stoker.contract.doctor import (
    AnyFinding,
    CaseBegun,
    CollectiveBegun,
    CollectiveResult,
    Finished,
    Setup,
)
from stoker.contract.messages import Found, Start
from stoker.contract.settings import Settings
from stoker.models.resolve import draft_settings
from stoker.ops.backend import Backend
from stoker.parallel.control import ControlChannel
from stoker.parallel.proof import collectives, prove
from stoker.parallel.wiring import connect
from stoker.weights.dummy import random_like
from stoker.worker.doctor.inventory import describe_machine
from stoker.worker.front_link import FrontLink
from stoker.worker.model.checkpoint import Checkpoint, dummy_checkpoint
from stoker.worker.startup.backends import open_backend, resolve_backend
from stoker.worker.startup.checkpoint_info import read_checkpoint_info
from stoker.worker.startup.declaration import Declaration, declare, read_served_config
from stoker.worker.startup.dry_run import trace
from stoker.worker.startup.machine import thread_count


def run_doctor(front: FrontLink, start: Start, note: StepNote) -> None:
    """It never returns, because the front takes a rank that exits for one that has crashed."""
    with front.pulsing_while_paging():
        _check(front, start, note)
    note.resting[0] = 1
    front.inbox.receive(wait=True)


def declare_without_weights(settings: Settings, rank: int) -> Declaration:
    def open_draft() -> Checkpoint:
        return _random_checkpoint(draft_settings(settings))

    return declare(settings, _random_checkpoint(settings), rank, open_draft)


def _check(front: FrontLink, start: Start, note: StepNote) -> None:
    def report(finding: AnyFinding) -> None:
        front.send(Found(finding))

    request = start.doctor_request
    rank_info = start.rank_info
    assert request is not None
    rank = rank_info.rank if request.rank is None else request.rank
    control = ControlChannel(rank_info, start.settings.ranks if request.rank is None else 1, note)
    front.begin("looking at the machine")
    settings = resolve_backend(start.settings)
    settings = replace(settings, revision=start.files.commit or settings.revision)
    report(describe_machine(rank))

    front.begin("reading the checkpoint's headers")
    declaration = declare_without_weights(settings, rank)
    sharding = declaration.model.sharding
    ops = open_backend(settings, declaration.model, control, front)
    if control.size > 1 and request.proves_collectives:
        # The ranks meet first, or one that refuses the model would look like a failed collective.
        control.gather()
        for collective in collectives(sharding, connect(sharding, control, ops, front)):
            report(CollectiveBegun(rank=rank, collective=collective.name))
            prove(collective, control, ops, front)
            report(CollectiveResult(rank=rank, collective=collective.name))

    front.begin("making a dry run of the model's steps")
    calls = trace(ops, declaration)
    front.begin("compiling kernels and measuring the machine's limits")
    examination = _examination(
        ops, calls, settings, thread_count(num_local_ranks=rank_info.num_local_ranks)
    )
    examination.prepare()
    setup = Setup(
        rank=rank,
        backend=ops.description,
        reference=examination.reference,
        weights=declaration.weight_formats,
        cases=len(examination.cases),
        bytes_per_second=examination.timer.bandwidth,
        operations_per_second=examination.timer.arithmetic,
    )
    report(setup)
    for case in examination.cases[request.cases_done.get(rank, 0) :]:
        report(CaseBegun(rank=rank, op=case.call.op, case=case.description))
        report(examination.run(case, rank))
    report(Finished(rank=rank))


def _examination(ops: Backend, calls: list[Call], settings: Settings, threads: int) -> Examination:
    if settings.backend == "native":
        return Examination(ops, calls, settings, threads)
    from stoker.checks.triton import TritonExamination
    from stoker.ops.triton.backend import TritonOps

    assert isinstance(ops, TritonOps)
    return TritonExamination(ops, calls, settings, threads)


def _random_checkpoint(settings: Settings) -> Checkpoint:
    """The tensors have the checkpoint's formats if it has headers, or else the config's."""
    info = read_checkpoint_info(settings)
    config = read_served_config(settings, info.files)
    if info.tensors or settings.model_impl == "transformers":
        return Checkpoint.of(config, random_like(info.tensors or {}))
    return dummy_checkpoint(config, info.files)
