"""The replies of the routes that pause the engine and put it to sleep."""

from typing import Literal

from msgspec import Struct

from stoker.engine.control import WakeTag


class Asleep(Struct):
    status: Literal["sleeping"]
    level: int


class Woken(Struct):
    status: Literal["awake", "sleeping"]
    tags: list[WakeTag] | None


class IsSleeping(Struct):
    is_sleeping: bool


class PauseStatus(Struct):
    status: Literal["paused", "resumed"]


class IsPaused(Struct):
    is_paused: bool


class Aborted(Struct):
    status: Literal["aborted"]
    aborted: int


class CacheReset(Struct):
    success: bool
