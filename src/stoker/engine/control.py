"""Pauses the engine and puts it to sleep, as a trainer does between two batches of rollouts.

A worker knows nothing of pauses. The requests that a pause keeps are taken out of the workers and
sent again later, as after a crash, so a worker that dies meanwhile loses nothing. Only sleep's
memory is the workers' own state, and the fleet's `Standby` gives that to any new worker.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, get_args

from stoker.contract.errors import EngineError, RequestError, short_repr
from stoker.contract.messages import (
    Barrier,
    ResetEncoderCache,
    ResetPrefixCache,
    SetMemory,
    WeightsPlace,
)
from stoker.contract.params import number
from stoker.engine.request_state import RequestState

if TYPE_CHECKING:
    from stoker.engine.engine import Engine

PauseMode = Literal["abort", "wait", "keep"]  # what becomes of the requests in flight
WakeTag = Literal["weights", "kv_cache", "scheduling"]

_WAIT_SECONDS = 0.01  # between two looks at the requests that the mode "wait" lets finish
_PAUSED = "Generation is paused, so this request was not taken. Resume it, and then try again."
_ASLEEP = "The engine is asleep, so this request was not taken. Wake it up, and then try again."

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("stoker")


def _in_turn(
    method: Callable[Concatenate["Control", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Control", P], Coroutine[Any, Any, T]]:
    """Runs the method after earlier ones, and to its end even if its caller stops waiting."""

    @functools.wraps(method)
    async def shielded(self: "Control", /, *args: P.args, **kwargs: P.kwargs) -> T:
        async def locked() -> T:
            async with self._turn:
                self._engine.raise_if_failed()
                return await method(self, *args, **kwargs)

        return await asyncio.shield(locked())

    return shielded


class Control:
    """Only the event loop that polls the engine may use this."""

    def __init__(self, engine: "Engine") -> None:
        self.is_paused = False  # As in vLLM, a sleeping engine is paused too.
        self.sleep_level: int | None = None  # None while awake
        self._engine = engine
        self._turn = asyncio.Lock()
        self._sleeping_tags: set[str] = set()  # those of "weights" and "kv_cache" that are asleep
        self._weights_place: WeightsPlace = "device"
        self._has_cache = True

    @property
    def is_sleeping(self) -> bool:
        return self.sleep_level is not None

    def abort(self, states: Iterable[RequestState]) -> None:
        """Ends live requests whose clients still wait, and so get what they have so far."""
        states = list(states)
        for state in states:
            state.interrupt()
        self._engine.abort(states)

    @_in_turn
    async def pause(
        self, mode: str = "abort", *, clear_cache: bool = True, may_queue: bool = True
    ) -> None:
        """Returns once no step runs. New requests are refused, or queued in the mode "keep".

        A caller that would itself block on a queued request passes `may_queue=False`.
        """
        _check_mode(mode)
        if not self._sleeping_tags:
            self._engine.refusal = None if mode == "keep" and may_queue else _PAUSED
        await self._stop_requests(mode, clear_cache=clear_cache)

    @_in_turn
    async def resume(self) -> None:
        if self._sleeping_tags:
            asleep = " and ".join(sorted(self._sleeping_tags, reverse=True))
            raise RequestError(
                f"The engine cannot resume while it is asleep. Wake up its {asleep} first.",
                status=409,
            )
        self._resume()

    @_in_turn
    async def sleep(self, level: int = 1, mode: str = "abort", *, may_queue: bool = True) -> None:
        """Level 0 only pauses. Level 1 frees the cache and a GPU's weights, and 2 all weights."""
        level = number("level", level, int, 0, 2)
        _check_mode(mode)
        if level == 2 and self._engine.settings.model_impl == "transformers":
            raise RequestError("--model-impl transformers cannot sleep at level 2.", "level")
        queues_requests = may_queue and level == 0 and mode == "keep" and not self._sleeping_tags
        self._engine.refusal = None if queues_requests else _ASLEEP
        try:
            await self._stop_requests(mode, clear_cache=level > 0)
            if level > 0:
                is_dropped = level == 2 or self._weights_place == "dropped"
                await self._set_memory("dropped" if is_dropped else "host", has_cache=False)
                self._sleeping_tags = {"weights", "kv_cache"}
        finally:  # After a failure it is asleep at level 0 at least, since it takes no requests.
            self.sleep_level = self.sleep_level or 0
        self.sleep_level = max(level, self.sleep_level)
        log.info("Asleep at level %d", self.sleep_level)

    @_in_turn
    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Wakes these parts, or all. Requests go on, and it returns true, once all are awake."""
        still_asleep = self._sleeping_tags - _read_tags(tags)
        if not still_asleep:
            await self._set_memory("device", has_cache=True)
        else:
            # Dropped weights are loaded only at the last wake-up. A trainer sends new ones before
            # that, and may already have overwritten the files of the old ones.
            is_back = "weights" not in still_asleep and self._weights_place == "host"
            place = "device" if is_back else self._weights_place
            await self._set_memory(place, has_cache="kv_cache" not in still_asleep)
        self._sleeping_tags = still_asleep
        if not still_asleep:
            self._resume()
        return not still_asleep

    @_in_turn
    async def reset_prefix_cache(self, *, reset_running_requests: bool = False) -> bool:
        """Returns false if running requests hold pages, unless they are to be computed again."""
        if not self._has_cache:  # Sleep has emptied it.
            return True
        with self._requests_held() if reset_running_requests else contextlib.nullcontext():
            return all(await self._engine.call(ResetPrefixCache))

    async def reset_encoder_cache(self) -> None:
        await self._engine.call(ResetEncoderCache)

    @_in_turn
    async def exclusively(self, work: Callable[[], Awaitable[T]]) -> T:
        """Awaits `work`, whose calls find no request in any worker."""
        with self._requests_held():
            # A call that one replica refuses fails at once, while another may still owe tokens.
            await self._engine.call(Barrier)
            return await work()

    @contextlib.contextmanager
    def _requests_held(self) -> Iterator[None]:
        self._engine.fleet.hold_requests()
        try:
            yield
        finally:
            if not self.is_paused:
                self._engine.fleet.release_requests()

    async def _stop_requests(self, mode: str, *, clear_cache: bool) -> None:
        engine = self._engine
        self.is_paused = True
        if mode == "abort":
            self.abort(engine.live.values())
        elif mode == "wait" and not self._sleeping_tags:
            engine.fleet.release_requests()  # An earlier pause may have kept some.
            while engine.live:
                await asyncio.sleep(_WAIT_SECONDS)
        engine.fleet.hold_requests()
        # The answer follows every report that has tokens of the held requests.
        await engine.call(ResetPrefixCache if clear_cache else Barrier)

    def _resume(self) -> None:
        if self.is_sleeping:
            log.info("Awake")
        self.is_paused = False
        self.sleep_level = None
        self._engine.refusal = None
        self._engine.fleet.release_requests()

    async def _set_memory(self, weights: WeightsPlace, *, has_cache: bool) -> None:
        """Brings every replica to this state. If one cannot get there, all go back."""
        earlier = self._weights_place, self._has_cache
        if (weights, has_cache) == earlier:
            return
        try:
            await self._send_memory(weights, has_cache)
        except EngineError:
            await self._send_memory(*earlier)
            raise

    async def _send_memory(self, weights: WeightsPlace, has_cache: bool) -> None:
        engine = self._engine
        self._weights_place = weights
        self._has_cache = has_cache
        is_whole = weights == "device" and has_cache
        standby = engine.fleet.standby
        standby.sleep_call = None if is_whole else SetMemory(0, weights, has_cache)
        # A trainer has the GPU meanwhile, so a worker that started now might not fit.
        is_on_gpu = engine.capacity.backend.startswith("triton")
        standby.defers_restarts = is_on_gpu and not is_whole
        await engine.call(lambda call_id: SetMemory(call_id, weights, has_cache))


def _check_mode(mode: object) -> None:
    if mode not in get_args(PauseMode):
        raise RequestError(f"mode must be abort, wait or keep, not {short_repr(mode)}.", "mode")


def _read_tags(tags: Iterable[str] | None) -> set[str]:
    known = get_args(WakeTag)
    if tags is None:
        return set(known)
    listed = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    for tag in listed:
        if tag not in known:
            raise RequestError(
                f"tags may hold weights, kv_cache and scheduling, not {short_repr(tag)}.", "tags"
            )
    return set(listed or known)
