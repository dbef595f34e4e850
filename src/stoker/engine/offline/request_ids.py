"""Finds the engine's requests by the ids that the callers of `AsyncLLM` gave them."""

from collections.abc import Iterable, Sequence

from stoker.engine.engine import Engine
from stoker.engine.request_state import RequestState


class RequestIds:
    """As in vLLM, several requests may share an id. Only the engine's thread may use this."""

    def __init__(self) -> None:
        self._caller_id_of: dict[int, str] = {}  # by the engine's id

    def add(self, engine: Engine, request_id: str, states: Sequence[RequestState]) -> None:
        if len(self._caller_id_of) > 2 * len(engine.live):  # most of them have ended
            entries = self._caller_id_of.items()
            self._caller_id_of = {key: value for key, value in entries if key in engine.live}
        self._caller_id_of |= {state.request.id: request_id for state in states}

    def find(self, engine: Engine, request_ids: Iterable[str]) -> list[RequestState]:
        """Returns the unfinished requests that have one of these ids."""
        wanted = set(request_ids)
        return [
            state for key, state in engine.live.items() if self._caller_id_of.get(key) in wanted
        ]
