"""The server's shared state, which every route's handler is given."""

import time
from typing import TYPE_CHECKING

from stoker.api.web.admission import AdmissionControl, overload_error
from stoker.api.web.event_stream import KeepAliveTimer
from stoker.api.web.options import ServerOptions
from stoker.contract.errors import RequestError, short_repr
from stoker.engine.engine import Engine

if TYPE_CHECKING:
    from stoker.lora.adapter import Adapter

_MOST_NAMES_LISTED = 32


class Service:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.engine = engine
        self.options = options
        self.model_names = options.served_model_name  # A request may use any of these.
        self.model_name = self.model_names[0]  # Replies use this one.
        self.admission = AdmissionControl(options.max_num_queued_reqs, engine.capacity.cache_bytes)
        self.keep_alive_timer = KeepAliveTimer()
        self.created = int(time.time())

    def check_load(self, num_choices: int = 1, *, is_prepared: bool = False) -> None:
        """Raises a 429 if this many more choices would exceed `--max-num-queued-reqs`.

        It raises a 503 while the engine is paused or asleep.

        A route checks before it prepares a request, so that a refusal is cheap. It checks again
        once it knows the number of choices. Requests that are still preparing do not count then,
        so that finished work is not thrown away for theirs.
        """
        self.engine.check_accepting()
        load = len(self.engine.live)
        if not is_prepared:
            load += self.admission.num_others_preparing()
        limit = self.options.max_num_queued_reqs
        if load and load + num_choices > limit:  # An idle server takes any one request.
            raise overload_error(load, limit)

    def check_model(self, name: str | None) -> "Adapter | None":
        """Returns the LoRA adapter that a request's `model` names, or None for the model itself.

        It raises a 404 if nothing of that name is served here.
        """
        if not name or name in self.model_names:
            return None
        adapters = self.engine.adapters.by_name
        if isinstance(name, str) and (adapter := adapters.get(name)):
            return adapter
        names = [*self.model_names, *adapters]
        more = " and more" if len(names) > _MOST_NAMES_LISTED else ""
        raise RequestError(
            f"The model {short_repr(name, 200)} does not exist. "
            f"Served here: {', '.join(names[:_MOST_NAMES_LISTED])}{more}.",
            "model",
            status=404,
        )

    def name_of(self, adapter: "Adapter | None") -> str:
        """Returns the `model` of a reply, given what `check_model` returned for its request."""
        return adapter.name if adapter else self.model_name
