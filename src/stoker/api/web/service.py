"""What every route needs: the engine, and the server's settings."""

import time

from stoker.api.web.intake import Intake, overloaded
from stoker.api.web.keepalive import Silences
from stoker.api.web.options import ServerOptions
from stoker.contract.errors import RequestError, short_repr
from stoker.engine.engine import Engine


class Service:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.engine = engine
        self.options = options
        self.names = options.served_model_name
        self.intake = Intake(options.max_num_queued_reqs, engine.capacity.cache_bytes)
        self.silences = Silences()
        self.created = int(time.time())

    def check_room(self, choices: int = 1, *, prepared: bool = False) -> None:
        """Routes ask before they prepare a request, so that a refusal is cheap.

        Jobs ask again for all their choices. By then the work is `prepared`, so it does not give
        way to the requests that have begun theirs since.
        """
        others = 0 if prepared else self.intake.others_preparing()
        load, limit = len(self.engine.live) + others, self.options.max_num_queued_reqs
        if load and load + choices > limit:  # an idle server takes any one request
            raise overloaded(load, limit)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            raise RequestError(
                f"The model {short_repr(name, 200)} does not exist. "
                f"Served here: {', '.join(self.names)}.",
                "model",
                status=404,
            )
