"""Keeps one copy of the model serving: replaces its workers after a crash, and resumes requests.

Recovery works like preemption. A request's prompt, seed and tokens so far are all that the next
worker needs, so nothing has to be saved from the one that died.
"""

import itertools
import logging
import math
import selectors
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec.structs import replace

from stoker.contract.channel import StepShape
from stoker.contract.errors import EngineError
from stoker.contract.messages import (
    Abort,
    CallResult,
    Capacity,
    GrammarVocab,
    Loading,
    Pixels,
    RankInfo,
    Ready,
    Report,
    Scheduled,
    Start,
    Submit,
    ToWorker,
)
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.engine.replicas.calls import PendingCall
from stoker.engine.replicas.crash_report import crash_report
from stoker.engine.replicas.isolation import Isolation, probe_request
from stoker.engine.replicas.ranks import (
    EXIT_TIMEOUT_SECONDS,
    FIRST_START_SECONDS,
    FRONT_PAUSE_SECONDS,
    Crash,
    Ranks,
)
from stoker.engine.replicas.sent_adapters import SentAdapters
from stoker.engine.replicas.standby import Standby
from stoker.engine.request_state import RequestState

if TYPE_CHECKING:
    from stoker.engine.replicas.ray_cluster import Cluster
    from stoker.lora.adapter import Adapter

# The seconds to wait before each restart in a row that does not help. After the last, it gives up.
BACKOFF = (0, 0, 0.5, 1, 2)
# A restart may be silent for the step timeout, plus the time that the first start took, plus this.
LOAD_SECONDS = 10

ReplicaStatus = Literal[
    "loading",  # the workers are starting
    "probing",  # they run a harmless request, because a user's was blamed for the last crash
    "restoring",  # they go to sleep, as the others have
    "serving",
    "exiting",  # they have been killed, and may still hold their memory
    "backing_off",  # there are no workers until the next restart
    "failed",  # the replica has been given up or closed
]
_RUNNING_STATUSES = ("loading", "probing", "restoring", "serving")
_IDLE_STATS = Scheduled(running=0, cache_usage=0.0)

log = logging.getLogger("stoker")


class RequestBlamed(NamedTuple):
    """A request crashes the worker even when it runs alone, so the engine must end it."""

    state: RequestState
    error: EngineError


class WorkerRestarted:
    """The replica has begun to start new workers."""


class Replica:
    """One data-parallel copy of the model.

    No method blocks. Call `receive` and then `supervise` whenever the selector wakes, and a few
    times a second besides.
    """

    def __init__(
        self,
        *,
        settings: Settings,
        selector: selectors.BaseSelector,
        cluster: "Cluster | None",
        standby: Standby,
        get_rank_info: Callable[["Replica"], RankInfo],
        get_grammar_vocab: Callable[[], GrammarVocab],
    ) -> None:
        """Starts the processes, which then wait for `load`.

        `get_rank_info` is called at each start, and returns the `RankInfo` of rank 0.
        """
        self.status: ReplicaStatus = "loading"
        self.has_served = False  # a first start that fails is not tried again
        self.failure: str | None = None  # why the status is "failed"
        self.live: dict[int, RequestState] = {}  # the unfinished requests by id, oldest first
        self.calls: dict[int, PendingCall] = {}  # the unanswered calls by id
        self.stats: Scheduled | Report = _IDLE_STATS  # the latest batch size and cache usage
        self.num_pages = 0  # the size of the KV cache, known once a worker has been ready
        self.load_seconds: float = FIRST_START_SECONDS  # the extra timeout during a start

        self._settings = settings
        self._selector = selector
        self._cluster = cluster
        self._standby = standby
        self._get_rank_info = get_rank_info
        self._get_grammar_vocab = get_grammar_vocab

        # These describe the current workers.
        self._ranks = Ranks(settings, selector, cluster)
        self._started_at = time.monotonic()
        self._has_grammar_vocab = False
        self._owed_replies: set[int] = set()  # ids of the calls sent, including cancelled ones

        # A running worker must send a message by the deadline. Without one, the status ends then.
        self._deadline = math.inf
        self._supervised_at = time.monotonic()
        self._newest_message: Any = None  # of those received since then

        self._isolation = Isolation()
        self._num_failed_restarts = 0  # since a worker last did useful work
        self._needs_probe = False

    # Sending to the worker

    def use_settings(self, settings: Settings) -> None:
        self._settings = settings

    def load(self, files: ModelFiles, load_seconds: float | None = None) -> None:
        """Has the workers load the model. `load_seconds` may be taken from another replica."""
        self.files = files
        self.load_seconds = load_seconds or self.load_seconds
        self._send_start()

    def submit(self, states: list[RequestState]) -> None:
        """Sends requests, which may have output already. During a restart they are held back."""
        self.live |= {state.request.id: state for state in states}
        if self._takes_requests:
            self._send_requests(states)

    def withdraw_requests(self) -> None:
        """Aborts the live requests in the worker alone, so that they can be resumed later."""
        if self.live and self.status == "serving":
            self._send(Abort(list(self.live)))

    def resume_requests(self) -> None:
        """Sends every live request. Those that had been scheduled go ahead of those that waited."""
        if self._takes_requests:
            states = sorted(self.live.values(), key=lambda state: state.started_at is None)
            self._send_requests(states)

    def remove(self, request_ids: Iterable[int], *, abort_in_worker: bool) -> None:
        """Forgets finished requests. The ids of other replicas' requests are ignored."""
        removed = [request_id for request_id in request_ids if self.live.pop(request_id, None)]
        if removed and abort_in_worker and self._takes_requests:
            self._send(Abort(removed))

    def send_call(self, call: PendingCall) -> None:
        """Sends the call to the worker, or holds it until a worker that is starting is ready."""
        call_id = call.message.call_id
        self.calls[call_id] = call
        call.future.add_done_callback(lambda _: self.calls.pop(call_id, None))
        if self.status == "serving":
            self._send_call(call)

    def poll_weight_cache(self) -> bool:
        return self.status == "serving" and self._ranks.poll_weight_cache()

    def close(self) -> None:
        self._give_up(self.failure or "it was shut down")
        self._ranks.close()

    @property
    def _takes_requests(self) -> bool:
        return self.status == "serving" and not self._standby.holds_requests

    @property
    def _has_requests_to_run(self) -> bool:
        return bool(self.live) and not self._standby.holds_requests

    def _send_start(self) -> None:
        start = Start(
            settings=self._settings,
            files=self.files,
            lanes=self._isolation.lanes,
            rank_info=self._get_rank_info(self),
        )
        self._ranks.start(start)
        self._adapters = SentAdapters(self._settings.max_cpu_loras or self._settings.max_loras)
        self.status = "loading"
        self._deadline = time.monotonic() + self._timeout

    def _send_requests(self, states: list[RequestState]) -> None:
        if not self._has_grammar_vocab and any(state.request.constraint for state in states):
            self._send(self._get_grammar_vocab())
            self._has_grammar_vocab = True
        self._send_adapters(state.prompt.adapter for state in states)
        for state in states:
            state.discard_partial_prompt_scores()
        messages: list[ToWorker] = []
        for _, siblings in itertools.groupby(states, key=lambda state: id(state.prompt)):
            messages += _submit_messages(list(siblings))
        self._send(*messages)

    def _send_call(self, call: PendingCall) -> None:
        self._owed_replies.add(call.message.call_id)
        self._send_adapters([call.adapter])
        self._send(call.message)

    def _send_adapters(self, needed: "Iterable[Adapter | None]") -> None:
        in_use = itertools.chain(
            (state.prompt.adapter for state in self.live.values()),
            (call.adapter for call in self.calls.values()),
        )
        for message in self._adapters.messages_for(needed, in_use):
            self._send(message)  # Under Ray, all that is sent at once is also copied at once.

    def _send(self, *messages: ToWorker) -> None:
        """Starts the timeout too, so that a hang is noticed even if the client then leaves."""
        if messages:
            self._ranks.send(*messages)
            self._deadline = min(self._deadline, time.monotonic() + self._timeout)

    # Receiving from the worker

    def receive(self) -> list[Report | Capacity | Loading | Ready]:
        """Reads the workers' messages, and returns those that concern the engine.

        They are the reports of steps, and the progress of this replica's first start. The engine
        calls `remove` for each request that a report ends.
        """
        if self.status not in _RUNNING_STATUSES:
            return []
        for_engine: list[Report | Capacity | Loading | Ready] = []
        for message in self._ranks.receive():
            self._newest_message = message
            match message:
                case Report() if self.status == "probing":
                    if any(output.finish_reason for output in message.outputs):
                        self._restore()
                case Report():
                    self.stats = message
                    if message.outputs:
                        self._num_failed_restarts = 0
                    for_engine.append(message)
                case Scheduled() if self.status == "serving":
                    self.stats = message
                case CallResult() if self.status == "restoring":
                    self._track_restoring(message)
                case CallResult():
                    self._owed_replies.discard(message.call_id)
                    if call := self.calls.pop(message.call_id, None):
                        call.add_reply(self, message)
                case Capacity() | Loading() | Ready():
                    if not self.has_served:
                        for_engine.append(message)
                    self._track_start(message)
        return for_engine

    def _track_start(self, message: Capacity | Loading | Ready) -> None:
        if isinstance(message, Capacity):
            # A later worker must accept every prompt that this one did.
            self._settings = replace(self._settings, max_model_len=message.max_model_len)
        elif isinstance(message, Ready):
            self.num_pages = message.pages
            if self._needs_probe:
                self.status = "probing"
                self._ranks.send(Submit(probe_request(self._settings.max_model_len or 1)))
            else:
                self._restore()

    def _restore(self) -> None:
        """Puts a worker that has become ready to sleep, if the engine is asleep."""
        if self._standby.sleep_call:
            self.status = "restoring"
            self._send(self._standby.sleep_call)
        else:
            self._begin_serving()

    def _track_restoring(self, reply: CallResult) -> None:
        if reply.error is None:
            self._begin_serving()
        else:
            self._give_up(f"a new worker could not go to sleep: {reply.error}")

    def _begin_serving(self) -> None:
        """Sends a worker that has become ready all the calls and requests that wait for it."""
        seconds = time.monotonic() - self._started_at
        if self.has_served:
            log.info("Restarted in %.1f s; resuming %d request(s)", seconds, len(self.live))
        else:
            self.load_seconds = LOAD_SECONDS + seconds
        self.status = "serving"
        self.has_served = True
        self._needs_probe = False
        self._has_grammar_vocab = False
        if not self._has_requests_to_run:  # Then being ready is all that a restart can achieve.
            self._num_failed_restarts = 0
        for call in self.calls.values():
            self._send_call(call)
        self.resume_requests()

    # Replacing workers that have died or hung

    def supervise(self) -> list[RequestBlamed | WorkerRestarted]:
        """Moves recovery on as far as it can without waiting, and returns what happened."""
        events: list[RequestBlamed | WorkerRestarted] = []
        if self.status in _RUNNING_STATUSES:
            self._kill_if_lost_or_hung()
        if self.status == "exiting":
            if crash := self._ranks.poll_crash():
                self._ranks.close()
                if blamed := self._handle_crash(crash):
                    events.append(blamed)
            elif time.monotonic() > self._deadline:
                self._give_up(f"a killed worker has not exited after {EXIT_TIMEOUT_SECONDS} s")
        is_needed = self.calls or not self._standby.defers_restarts
        if self.status == "backing_off" and time.monotonic() >= self._deadline and is_needed:
            events.append(WorkerRestarted())
            self._restart()
        return events

    @property
    def _timeout(self) -> float:
        """The seconds of silence after which busy workers count as hung."""
        if self.status not in ("loading", "restoring"):
            return self._settings.step_timeout
        if self._cluster and not self.has_served and not self._ranks.have_all_begun:
            return math.inf  # placing the ranks and downloading to a node have limits of their own
        return self._settings.step_timeout + self.load_seconds

    def _kill_if_lost_or_hung(self) -> None:
        now = time.monotonic()
        if self._newest_message is not None:
            is_busy = (
                self._has_requests_to_run
                or self._owed_replies
                or self.status != "serving"
                or isinstance(self._newest_message, Scheduled)  # the step's report is still to come
            )
            self._deadline = now + self._timeout if is_busy else math.inf
        elif now - self._supervised_at > FRONT_PAUSE_SECONDS:
            # Ctrl-Z or `docker pause` suspends the workers along with the front, and is not a hang.
            self._deadline = max(self._deadline, now + self._timeout)
        self._supervised_at = now
        self._newest_message = None
        if self._ranks.is_any_lost or now > self._deadline:
            self._ranks.kill(self._timeout)
            self.status = "exiting"
            self.stats = _IDLE_STATS
            self._deadline = now + EXIT_TIMEOUT_SECONDS

    def _handle_crash(self, crash: Crash) -> RequestBlamed | None:
        """Schedules a restart or gives up. Returns the request at fault, once that is clear."""
        if not self.has_served:
            self._give_up(crash.startup_error)
            return None
        for call_id in self._owed_replies:
            if call := self.calls.get(call_id):
                call.record_crash(self, crash.cause)
        self._owed_replies.clear()

        # Unreported tokens are lost in a crash. A request that lost some each time would meet its
        # fault in decoding again and again, where a prefill takes it past that position.
        for request_id, _, _ in crash.step:
            if state := self.live.get(request_id):
                state.request.is_streamed = True

        culprit = self._isolation.record_crash(crash.step, set(self.live))
        if culprit is not None:
            next_action = f"request {culprit} does this even alone, so it fails; restarting"
        elif num_apart := len(self._isolation.lanes):
            next_action = f"restarting, with {num_apart} suspect request(s) kept in separate steps"
        else:
            next_action = "restarting"
        # A crash in a step with live requests narrows the search for a culprit. There cannot be an
        # endless run of those, so they do not count towards giving up.
        has_suspects = any(request_id in self.live for request_id, _, _ in crash.step)
        self._schedule_restart(crash.cause, crash.step, next_action, back_off=not has_suspects)
        if culprit is None:
            return None
        self._needs_probe = True
        error = EngineError(f"This request crashed the model's worker repeatedly: {crash.cause}.")
        return RequestBlamed(self.live[culprit], error)

    def _schedule_restart(
        self, cause: str, step: StepShape, next_action: str, *, back_off: bool
    ) -> None:
        """Logs the crash. With `back_off` the restart uses up one entry of `BACKOFF`."""
        if back_off and self._num_failed_restarts == len(BACKOFF):
            log.error("%s", crash_report(cause, step, "giving up"))
            self._give_up(f"{len(BACKOFF)} restarts did not help; in the last, {cause}")
            return
        log.error("%s", crash_report(cause, step, next_action))
        self.status = "backing_off"
        self._deadline = time.monotonic()
        if back_off:
            self._deadline += BACKOFF[self._num_failed_restarts]
            self._num_failed_restarts += 1

    def _restart(self) -> None:
        self._started_at = time.monotonic()
        try:
            self._ranks = Ranks(self._settings, self._selector, self._cluster)
        except OSError as error:  # the machine is out of memory, processes or descriptors
            cause = f"no process could start: {error}"
            self._schedule_restart(cause, step=[], next_action="trying again", back_off=True)
            return
        self._send_start()

    def _give_up(self, reason: str) -> None:
        """Leaves the requests in `live`, to be moved to another replica or ended."""
        self.status = "failed"
        self.failure = reason


def _submit_messages(states: list[RequestState]) -> list[ToWorker]:
    """Returns the messages for the requests of one prompt, in which the prompt is sent once."""
    first, *others = states
    tiles = first.request.image_tiles
    pixels = {tile.digest: Pixels(tile.digest, tile.pixels, tile.compressed) for tile in tiles}
    request = replace(
        first.request,
        tokens=first.request.tokens + first.tokens,
        image_tiles=[replace(tile, pixels=b"") for tile in tiles],
    )
    siblings = [(state.request.id, state.request.seed, list(state.tokens)) for state in others]
    return [*pixels.values(), Submit(request, siblings)]
