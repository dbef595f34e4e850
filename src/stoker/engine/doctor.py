"""Runs the workers of `stoker doctor`, and starts them again past an op that crashes or hangs."""

import contextlib
import selectors
import time
from collections import Counter
from collections.abc import Generator, Iterator

from msgspec.structs import replace

from stoker.contract.doctor import (
    AnyFinding,
    CaseBegun,
    CollectiveBegun,
    CollectiveResult,
    DoctorRequest,
    Finished,
    OpResult,
)
from stoker.contract.errors import StartupError
from stoker.contract.messages import Found, RankInfo, Start
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.engine.replicas.fleet import find_cluster
from stoker.engine.replicas.ranks import (
    ABSENT_SECONDS,
    DYING_SECONDS,
    FIRST_START_SECONDS,
    Death,
    Ranks,
)

MOST_CRASHES = 5  # after these, the card or its driver is to blame rather than a few ops
TICK_SECONDS = 0.25


class Doctor:
    """Iterating gives the findings as they come. It raises `StartupError` if it cannot go on."""

    def __init__(self, settings: Settings, files: ModelFiles, rank: int | None) -> None:
        self._settings, self._files, self._rank = settings, files, rank
        self._layout = settings  # which says how many workers there are
        if rank is not None:
            ways = ("tensor", "decode_context", "pipeline")
            self._layout = replace(settings, **{f"{way}_parallel_size": 1 for way in ways})
        self._cluster = find_cluster(settings)
        self._patience = settings.step_timeout + FIRST_START_SECONDS
        self._proves_collectives = True
        self._cases_done: Counter[int] = Counter()
        self._under_way: dict[int, CaseBegun | CollectiveBegun] = {}  # by rank

    def __iter__(self) -> Iterator[AnyFinding]:
        for _ in range(MOST_CRASHES):
            death = yield from self._run_workers()
            if death is None:
                return
            yield from self._blame(death)
        raise StartupError(f"the other ops are left unchecked after {MOST_CRASHES} crashes")

    def _run_workers(self) -> Generator[AnyFinding, None, Death | None]:
        count, self._under_way = self._layout.ranks, {}
        checkup = DoctorRequest(
            rank=self._rank,
            proves_collectives=self._proves_collectives,
            cases_done=dict(self._cases_done),
        )
        rank_info = RankInfo(num_local_ranks=count, starting=count)
        with (
            selectors.DefaultSelector() as selector,
            contextlib.closing(Ranks(self._layout, selector, self._cluster)) as ranks,
        ):
            ranks.start(Start(self._settings, self._files, rank_info=rank_info, checkup=checkup))
            finished = 0
            for finding in self._listen(ranks, selector):
                self._note(finding)
                yield finding
                finished += isinstance(finding, Finished)
                if finished == count:
                    return None
            ranks.kill(round(self._patience, 1))
            deadline = time.monotonic() + DYING_SECONDS
            while (death := ranks.death()) is None:
                if time.monotonic() > deadline:
                    raise StartupError(f"a killed worker has not exited after {DYING_SECONDS} s")
            return death

    def _listen(self, ranks: Ranks, selector: selectors.BaseSelector) -> Iterator[AnyFinding]:
        """Ends once a rank is lost, or all have been silent for too long."""
        listened = time.monotonic()
        deadline = listened + self._patience
        while not ranks.lost and listened < deadline:
            selector.select(TICK_SECONDS)
            messages, now = ranks.receive(), time.monotonic()
            is_being_placed = self._cluster and not ranks.have_all_begun
            if messages or is_being_placed or now - listened > ABSENT_SECONDS:
                deadline = now + self._patience
            listened = now
            yield from (each.finding for each in messages if isinstance(each, Found))

    def _note(self, finding: AnyFinding) -> None:
        match finding:
            case CaseBegun() | CollectiveBegun():
                self._under_way[finding.rank] = finding
            case CollectiveResult():
                del self._under_way[finding.rank]
            case OpResult():
                del self._under_way[finding.rank]
                self._cases_done[finding.rank] += 1

    def _blame(self, death: Death) -> Iterator[AnyFinding]:
        """Fails what the lost ranks were checking. The next workers go on with the ops after it."""
        ranks = death.ranks if self._rank is None else [self._rank]
        blamed = [self._under_way[rank] for rank in ranks if rank in self._under_way]
        if not blamed:
            raise StartupError(death.failed_start)
        self._proves_collectives = False
        for begun in blamed:
            result: AnyFinding
            if isinstance(begun, CaseBegun):
                fault = f"did not finish: {death.refusal or death.cause}"
                result = OpResult(rank=begun.rank, op=begun.op, case=begun.case, fault=fault)
            else:
                fault = death.failed_start
                result = CollectiveResult(rank=begun.rank, collective=begun.collective, fault=fault)
            self._note(result)
            yield result
