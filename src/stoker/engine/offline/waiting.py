"""Waits for requests on the engine's thread, with a progress bar."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stoker.engine.engine import Engine
from stoker.engine.request_state import RequestState

# A callable makes the bar, as `partial(tqdm, leave=False)` does.
UseTqdm = bool | Callable[..., Any]


def progress_bar(use_tqdm: UseTqdm, total: int, description: str) -> Any:
    if callable(use_tqdm):
        return use_tqdm(total=total, desc=description)
    from tqdm import tqdm  # importing it at the top would delay the start of the workers

    return tqdm(total=total, desc=description, disable=not use_tqdm)


async def let_others_run(engine: Engine) -> None:
    """Lets a long job be cancelled here, and the engine be polled."""
    import asyncio  # importing it at the top would delay the start of the workers

    await asyncio.sleep(0)
    engine.raise_if_failed()


async def until_finished(
    engine: Engine, states: Sequence[RequestState], use_tqdm: UseTqdm = False, description: str = ""
) -> None:
    """Returns when all have ended, and aborts them if it is cancelled. It takes over `notify`."""
    import asyncio

    unfinished = {state.request.id for state in states} & engine.live.keys()
    some_finished = asyncio.Event()

    def notify(request_id: int) -> None:
        if request_id not in engine.live:
            unfinished.discard(request_id)
            some_finished.set()

    bar = None
    try:
        for state in states:
            state.notify = partial(notify, state.request.id)
        bar = progress_bar(use_tqdm, len(states), description) if use_tqdm else None
        num_shown = 0
        while unfinished:
            await some_finished.wait()
            some_finished.clear()
            if bar is not None:
                num_finished = len(states) - len(unfinished)
                bar.update(num_finished - num_shown)
                num_shown = num_finished
    finally:
        engine.abort(states)
        if bar is not None:
            bar.close()
    engine.raise_if_failed()
