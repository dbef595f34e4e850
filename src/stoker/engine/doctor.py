"""Runs the workers of `stoker doctor`, and restarts them after an op that crashes or hangs."""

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
    EXIT_TIMEOUT_SECONDS,
    FIRST_START_SECONDS,
    FRONT_PAUSE_SECONDS,
    Crash,
    Ranks,
)

MAX_CRASHES = 5  # after so many, the GPU or its driver is a likelier cause than a few ops
TICK_SECONDS = 0.25  # the longest time between two checks of the deadline


class Doctor:
    """Yields the workers' findings as they come, and raises `StartupError` if it cannot go on."""

    def __init__(self, settings: Settings, files: ModelFiles, rank: int | None) -> None:
        """If `rank` is given, a single worker checks that rank's share of the model."""
        self._settings = settings
        self._files = files
        self._only_rank = rank
        self._launch_settings = settings  # decides how many workers are started
        if rank is not None:
            self._launch_settings = replace(
                settings,
                tensor_parallel_size=1,
                decode_context_parallel_size=1,
                pipeline_parallel_size=1,
            )
        self._cluster = find_cluster(settings)
        self._timeout = settings.step_timeout + FIRST_START_SECONDS
        self._proves_collectives = True
        self._num_cases_done: Counter[int] = Counter()  # by rank
        self._in_progress: dict[int, CaseBegun | CollectiveBegun] = {}  # by rank

    def __iter__(self) -> Iterator[AnyFinding]:
        for _ in range(MAX_CRASHES):
            crash = yield from self._run_workers()
            if crash is None:
                return
            yield from self._fail_interrupted_checks(crash)
        raise StartupError(f"the other ops are left unchecked after {MAX_CRASHES} crashes")

    def _run_workers(self) -> Generator[AnyFinding, None, Crash | None]:
        """Yields the findings of one set of workers, and returns their crash if they had one."""
        num_ranks = self._launch_settings.ranks
        self._in_progress = {}
        start = Start(
            settings=self._settings,
            files=self._files,
            rank_info=RankInfo(num_local_ranks=num_ranks, starting=num_ranks),
            doctor_request=DoctorRequest(
                rank=self._only_rank,
                proves_collectives=self._proves_collectives,
                cases_done=dict(self._num_cases_done),
            ),
        )
        with (
            selectors.DefaultSelector() as selector,
            contextlib.closing(Ranks(self._launch_settings, selector, self._cluster)) as ranks,
        ):
            ranks.start(start)
            num_finished = 0
            for finding in self._receive_findings(ranks, selector):
                self._track(finding)
                yield finding
                if isinstance(finding, Finished):
                    num_finished += 1
                if num_finished == num_ranks:
                    return None
            ranks.kill(self._timeout)
            deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
            while (crash := ranks.poll_crash()) is None:
                if time.monotonic() > deadline:
                    raise StartupError(
                        f"a killed worker has not exited after {EXIT_TIMEOUT_SECONDS} s"
                    )
            return crash

    def _receive_findings(
        self, ranks: Ranks, selector: selectors.BaseSelector
    ) -> Iterator[AnyFinding]:
        """Yields findings until a rank is lost, or all have been silent for too long."""
        polled_at = time.monotonic()
        deadline = polled_at + self._timeout
        while not ranks.is_any_lost and polled_at < deadline:
            selector.select(TICK_SECONDS)
            messages = ranks.receive()
            now = time.monotonic()
            is_being_placed = self._cluster and not ranks.have_all_begun
            front_was_paused = now - polled_at > FRONT_PAUSE_SECONDS
            if messages or is_being_placed or front_was_paused:
                deadline = now + self._timeout
            polled_at = now
            yield from (message.finding for message in messages if isinstance(message, Found))

    def _track(self, finding: AnyFinding) -> None:
        match finding:
            case CaseBegun() | CollectiveBegun():
                self._in_progress[finding.rank] = finding
            case CollectiveResult():
                del self._in_progress[finding.rank]
            case OpResult():
                del self._in_progress[finding.rank]
                self._num_cases_done[finding.rank] += 1

    def _fail_interrupted_checks(self, crash: Crash) -> Iterator[AnyFinding]:
        """Yields a failure for what each lost rank was checking, which the next workers skip."""
        ranks = crash.ranks if self._only_rank is None else [self._only_rank]
        interrupted = [self._in_progress[rank] for rank in ranks if rank in self._in_progress]
        if not interrupted:
            raise StartupError(crash.startup_error)
        self._proves_collectives = False
        for check in interrupted:
            result: AnyFinding
            if isinstance(check, CaseBegun):
                fault = f"did not finish: {crash.refusal or crash.cause}"
                result = OpResult(rank=check.rank, op=check.op, case=check.case, fault=fault)
            else:
                fault = crash.startup_error
                result = CollectiveResult(rank=check.rank, collective=check.collective, fault=fault)
            self._track(result)
            yield result
