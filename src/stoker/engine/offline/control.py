"""The methods of `LLM` and `AsyncLLM` for pauses, sleep and resets of the caches."""

from collections.abc import Iterable

from stoker.engine.engine import Engine
from stoker.engine.offline.arguments import known_arguments_only
from stoker.engine.offline.client import Client


class ControlMethods(Client):
    """Each `reset_connector` is vLLM's and changes nothing, since there is no KV connector."""

    @known_arguments_only
    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """Frees memory until `wake_up`. A request meanwhile raises `ValueError`.

        Level 0 only pauses. Level 1 frees the KV cache, and moves a GPU's weights to RAM. Level 2
        frees the weights too. `mode` is as for `pause_generation`.
        """
        self._run(lambda engine: engine.control.sleep(level, mode, may_queue=False))

    @known_arguments_only
    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Wakes "weights", "kv_cache", "scheduling" or all, and returns whether all are awake."""
        return self._run(lambda engine: engine.control.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._run(_is_sleeping)

    @known_arguments_only
    def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Stops generating until `resume_generation`. A request meanwhile raises `ValueError`.

        The requests of other threads are aborted, or may "wait" to finish first. With the mode
        "keep", they go on afterwards.
        """
        self._run(
            lambda engine: engine.control.pause(mode, clear_cache=clear_cache, may_queue=False)
        )

    def resume_generation(self) -> None:
        self._run(lambda engine: engine.control.resume())

    def is_paused(self) -> bool:
        return self._run(_is_paused)

    @known_arguments_only
    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empties the prefix cache of every replica, and returns whether all were emptied.

        Running requests prevent that, unless `reset_running_requests` has them computed again.
        """
        return self._run(_reset_prefix_cache, reset_running_requests)

    def reset_encoder_cache(self) -> None:
        """Forgets the features of images."""
        self._run(lambda engine: engine.control.reset_encoder_cache())

    def reset_mm_cache(self) -> None:
        """Does nothing, since no processed image is kept from one request to the next."""


class AsyncControlMethods(Client):
    """These are `LLM`'s methods, except that a pause in the mode "keep" queues new requests."""

    @known_arguments_only
    async def sleep(
        self, level: int = 1, mode: str = "abort", reset_connector: bool = True
    ) -> None:
        await self._run_async(lambda engine: engine.control.sleep(level, mode))

    @known_arguments_only
    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        return await self._run_async(lambda engine: engine.control.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return await self._run_async(_is_sleeping)

    @known_arguments_only
    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        clear_cache: bool = True,
        wait_for_inflight_requests: bool | None = None,  # the older way to say mode="wait"
    ) -> None:
        mode = "wait" if wait_for_inflight_requests else mode
        await self._run_async(lambda engine: engine.control.pause(mode, clear_cache=clear_cache))

    async def resume_generation(self) -> None:
        await self._run_async(lambda engine: engine.control.resume())

    async def is_paused(self) -> bool:
        return await self._run_async(_is_paused)

    @known_arguments_only
    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        return await self._run_async(_reset_prefix_cache, reset_running_requests)

    async def reset_encoder_cache(self) -> None:
        await self._run_async(lambda engine: engine.control.reset_encoder_cache())

    async def reset_mm_cache(self) -> None:
        """Does nothing, since no processed image is kept from one request to the next."""


async def _is_sleeping(engine: Engine) -> bool:
    return engine.control.is_sleeping


async def _is_paused(engine: Engine) -> bool:
    return engine.control.is_paused


async def _reset_prefix_cache(engine: Engine, reset_running_requests: bool) -> bool:
    return await engine.control.reset_prefix_cache(reset_running_requests=reset_running_requests)
