"""Keeps one copy of the model serving: replaces its ranks when they fail, and resumes its choices.

Recovery is preemption. A choice's prompt, seed and tokens so far are all that the next worker
needs, so nothing is saved from the one that died.
"""

import itertools
import logging
import math
import selectors
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec.structs import replace

from stoker.contract.channel import StepShape
from stoker.contract.errors import EngineError
from stoker.contract.messages import (
    Abort,
    Capacity,
    GrammarVocab,
    Loading,
    Pixels,
    RankInfo,
    Ready,
    Reply,
    Report,
    Request,
    Scheduled,
    Start,
    Submit,
    ToWorker,
)
from stoker.contract.model_files import ModelFiles
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings
from stoker.engine.replicas.calls import PendingCall
from stoker.engine.replicas.isolation import Isolation
from stoker.engine.replicas.ranks import (
    ABSENT_SECONDS,
    DYING_SECONDS,
    FIRST_START_SECONDS,
    Death,
    Ranks,
)
from stoker.engine.request_state import RequestState

if TYPE_CHECKING:
    from stoker.engine.replicas.ray_cluster import Cluster

# Seconds before each restart in a row that has no result. After the last, recovery has failed.
BACKOFF = (0, 0, 0.5, 1, 2)
LOAD_SECONDS = 10  # of silence that a restart is allowed, beyond the timeout and the first's time
PROBE_ID = -1
REPORTED_CHUNKS = 32

Stage = Literal["loading", "probing", "serving", "dying", "resting", "failed"]
_IDLE = Scheduled(running=0, cache_usage=0.0)

log = logging.getLogger("stoker")


class Owner(Protocol):
    """What a replica needs from the engine."""

    @property
    def vocabulary(self) -> GrammarVocab: ...

    def loading(self, message: Capacity | Loading | Ready) -> None:
        """How the first start is going."""

    def absorb(self, report: Report) -> None:
        """The owner calls `remove` for each choice that ends, here and in `fail`."""

    def fail(self, choice: RequestState, error: EngineError) -> None: ...

    def restarted(self) -> None: ...


class Replica:
    """Nothing here waits. Call `poll` when the selector wakes, and a few times a second."""

    def __init__(
        self,
        settings: Settings,
        owner: Owner,
        selector: selectors.BaseSelector,
        cluster: "Cluster | None",
        rank_info: Callable[["Replica"], RankInfo],
    ) -> None:
        """Starts the processes, which then wait for `load`."""
        self.live: dict[int, RequestState] = {}  # oldest first
        self.calls: dict[int, PendingCall] = {}  # by id, until this replica has replied
        self._owed_replies: set[int] = set()  # ids of the calls that the current worker was sent
        self.stats: Scheduled | Report = _IDLE  # the newest word of the batch and the cache
        self.num_pages = 0  # in its cache, known once it has been ready
        self.status: Stage = "loading"
        self.has_served = False  # a first start that fails is not tried again
        self.failure: str | None = None
        self._settings, self._owner, self._selector = settings, owner, selector
        self._cluster, self._seat = cluster, rank_info
        self._ranks = Ranks(settings, selector, cluster)
        self._isolation = Isolation()
        self._began = self._listened = time.monotonic()  # the latest start, and poll
        self.load_seconds: float = FIRST_START_SECONDS  # of silence, beyond the step timeout
        self._deadline = math.inf  # for the next message, or else for the end of this stage
        self._fruitless = 0  # restarts since the last that got anywhere
        self._probe_first = self._vocabulary_sent = False

    def load(self, files: ModelFiles, load_seconds: float | None = None) -> None:
        """`load_seconds` is the silence that another replica's start has shown to be enough."""
        self._files, self.load_seconds = files, load_seconds or self.load_seconds
        self._start()

    def submit(self, choices: list[RequestState]) -> None:
        """They may have tokens already. During a restart, they wait."""
        self.live |= {choice.request.id: choice for choice in choices}
        if self.status == "serving":
            self._resume(choices)

    def remove(self, ids: Iterable[int], *, abort: bool) -> None:
        """Passes over ids that are not here. `abort` is for those that the worker has not ended."""
        held = [each for each in ids if self.live.pop(each, None)]
        if held and abort and self.status == "serving":
            self._send(Abort(held))

    def send_call(self, call: PendingCall) -> None:
        """Sends the call to the worker, or holds it until a worker that is starting is ready."""
        call_id = call.message.call_id
        self.calls[call_id] = call
        call.future.add_done_callback(lambda _: self.calls.pop(call_id, None))
        if self.status == "serving":
            self._send_call(call)

    def poll(self) -> None:
        if self.status in ("loading", "probing", "serving"):
            self._listen()
        if self.status == "dying":
            if death := self._ranks.death():
                self._ranks.close()
                self._recover(death)
            elif time.monotonic() > self._deadline:
                self._give_up(f"a killed worker has not exited after {DYING_SECONDS} s")
        if self.status == "resting" and time.monotonic() >= self._deadline:
            self._restart()

    def close(self) -> None:
        self.status, self.failure = "failed", self.failure or "it was shut down"
        self._ranks.close()

    @property
    def _patience(self) -> float:
        if self.status != "loading":
            return self._settings.step_timeout
        if self._cluster and not self.has_served and not self._ranks.have_all_begun:
            return math.inf  # placing the ranks and downloading to a node have limits of their own
        return self._settings.step_timeout + self.load_seconds

    def _listen(self) -> None:
        messages = self._ranks.receive()
        for message in messages:
            self._hear(message)
        now = time.monotonic()
        if messages:
            owed = self.live or self.status != "serving" or isinstance(messages[-1], Scheduled)
            self._deadline = now + self._patience if owed or self._owed_replies else math.inf
        elif now - self._listened > ABSENT_SECONDS:  # Ctrl-Z or `docker pause` stopped us both
            self._deadline = max(self._deadline, now + self._patience)
        self._listened = now
        if self._ranks.lost or now > self._deadline:
            self._ranks.kill(round(self._patience, 1))
            self.status, self.stats, self._deadline = "dying", _IDLE, now + DYING_SECONDS

    def _hear(self, message: Any) -> None:
        match message:
            case Report() if self.status == "probing":
                if any(output.finish_reason for output in message.outputs):
                    self._serve()
            case Scheduled() if self.status == "serving":
                self.stats = message
            case Report():
                self.stats = message
                self._fruitless *= not message.outputs
                self._owner.absorb(message)
            case Reply():
                self._owed_replies.discard(message.call_id)
                if call := self.calls.pop(message.call_id, None):
                    call.add_reply(self, message)
            case Capacity() | Loading() | Ready() if not self.has_served:
                self._owner.loading(message)
        if isinstance(message, Ready):
            self.num_pages = message.pages
        if isinstance(
            message, Capacity
        ):  # the next worker must take every prompt that this one did
            self._settings = replace(self._settings, max_model_len=message.max_model_len)
        elif isinstance(message, Ready) and self._probe_first:
            self.status = "probing"
            self._ranks.send(Submit(_probe(self._settings.max_model_len or 1)))
        elif isinstance(message, Ready):
            self._serve()

    def _serve(self) -> None:
        seconds = time.monotonic() - self._began
        if self.has_served:
            log.info("Restarted in %.1f s; resuming %d request(s)", seconds, len(self.live))
        else:
            self.load_seconds = LOAD_SECONDS + seconds
        self.status, self.has_served = "serving", True
        self._probe_first = self._vocabulary_sent = False
        self._fruitless *= bool(self.live)
        for call in self.calls.values():
            self._send_call(call)
        # Streams that were under way go first.
        self._resume(sorted(self.live.values(), key=lambda choice: choice.started_at is None))

    def _resume(self, choices: list[RequestState]) -> None:
        if not self._vocabulary_sent and any(choice.request.constraint for choice in choices):
            self._send(self._owner.vocabulary)
            self._vocabulary_sent = True
        for choice in choices:
            choice.rewind()
        groups = itertools.groupby(choices, key=lambda choice: id(choice.prompt))
        self._send(*(message for _, group in groups for message in _submission(*group)))

    def _send_call(self, call: PendingCall) -> None:
        self._owed_replies.add(call.message.call_id)
        self._send(call.message)

    def _send(self, *messages: ToWorker) -> None:
        """The worker answers every message, so a silence counts even if the client then leaves."""
        if messages:
            self._ranks.send(*messages)
            self._deadline = min(self._deadline, time.monotonic() + self._patience)

    def _recover(self, death: Death) -> None:
        cause = death.cause
        if not self.has_served:
            self._give_up(death.failed_start)
            return
        for call_id in self._owed_replies:
            if call := self.calls.get(call_id):
                call.record_crash(self, cause)
        self._owed_replies.clear()
        suspects = [each for each, _, _ in death.step if each in self.live]
        culprit = self._isolation.crashed(death.step, set(self.live))
        if culprit is not None:
            outcome = f"request {culprit} does this even alone, so it fails; restarting"
        elif apart := len(self._isolation.lanes):
            outcome = f"restarting, with {apart} suspect request(s) kept in separate steps"
        else:
            outcome = "restarting"
        # A crash with suspects narrows the search, so there cannot be an endless run of those.
        self._rest(cause, death.step, outcome, fruitless=not suspects)
        if culprit is not None:
            self._probe_first = True
            error = EngineError(f"This request crashed the model's worker repeatedly: {cause}.")
            self._owner.fail(self.live[culprit], error)

    def _rest(self, cause: str, step: StepShape, outcome: str, *, fruitless: bool) -> None:
        hopeless = fruitless and self._fruitless == len(BACKOFF)
        log.error("%s", _report(cause, step, "giving up" if hopeless else outcome))
        if hopeless:
            self._give_up(f"{len(BACKOFF)} restarts did not help; in the last, {cause}")
            return
        self.status = "resting"
        self._deadline = time.monotonic() + (BACKOFF[self._fruitless] if fruitless else 0)
        self._fruitless += fruitless

    def _restart(self) -> None:
        self._owner.restarted()
        self._began = time.monotonic()
        try:
            self._ranks = Ranks(self._settings, self._selector, self._cluster)
        except OSError as error:  # out of memory, processes or descriptors
            self._rest(f"no process could start: {error}", [], "trying again", fruitless=True)
            return
        self._start()

    def _start(self) -> None:
        lanes = self._isolation.lanes
        self._ranks.start(Start(self._settings, self._files, lanes, self._seat(self)))
        self.status = "loading"
        self._deadline = time.monotonic() + self._patience

    def _give_up(self, reason: str) -> None:
        """The choices stay in `live`, for the owner to end or to give to another replica."""
        self.status, self.failure = "failed", reason


def _submission(first: RequestState, *others: RequestState) -> list[Pixels | Submit]:
    """The choices of one prompt share its messages, so that it and its pictures are sent once."""
    image_tiles = first.request.image_tiles
    pixels = {
        each.digest: Pixels(each.digest, each.pixels, each.compressed) for each in image_tiles
    }
    request = replace(
        first.request,
        tokens=first.request.tokens + first.tokens,
        image_tiles=[replace(each, pixels=b"") for each in image_tiles],
    )
    siblings = [(each.request.id, each.request.seed, list(each.tokens)) for each in others]
    return [*pixels.values(), Submit(request, siblings)]


def _probe(max_model_len: int) -> Request:
    """A harmless prefill and decode. If they crash too, no request was ever to blame."""
    length = max(1, min(8, max_model_len - 2))
    params = SamplingParams(max_tokens=min(2, max_model_len - length), allowed_token_ids=[0])
    return Request(PROBE_ID, [0] * length, length, params, 0, [])


def _report(cause: str, step: StepShape, outcome: str) -> str:
    """It holds counts and positions, and nothing of any prompt."""
    lines = [f"Worker crash: {cause}"]
    if step:
        requests = len({each for each, _, _ in step})  # one may be in several steps in flight
        lines += [f"step: {sum(size for *_, size in step)} token(s) of {requests} request(s)"]
        # Of many, the largest chunks and the deepest decodes say the most.
        telling = sorted(step, key=lambda chunk: (-chunk[2], -chunk[1]))
        lines += [
            f"  {'probe' if each == PROBE_ID else f'request {each}'}: "
            f"{tokens} token(s) at position {start}"
            for each, start, tokens in telling[:REPORTED_CHUNKS]
        ]
        if rest := telling[REPORTED_CHUNKS:]:
            lines += ["  others, as tokens@position: " + " ".join(f"{n}@{p}" for _, p, n in rest)]
    else:
        lines += ["step: none was running"]
    return "\n  ".join([*lines, f"next: {outcome}"])
