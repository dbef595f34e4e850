"""The Ray actor that runs one rank on a cluster's node, and reports on it to the front."""

import select
import socket
from typing import Any

import msgspec
import ray

from stoker.contract.channel import StepShape
from stoker.contract.errors import StartupError
from stoker.contract.messages import Failed, Start, ToFront, ToWorker
from stoker.engine.process import WorkerProcess
from stoker.models.resolve import on_this_node

NEWS_SECONDS = 0.5  # the longest between two reports


class News(msgspec.Struct):
    """What the front would see of a worker on its own machine."""

    messages: list[ToFront] = []
    last_words: Failed | None = None
    cause_of_death: str | None = None  # once it is lost
    stopped: bool = False
    passivity: int = 0
    step: StepShape = []


class Agent:
    """The worker is a child of this process, so it ends when Ray ends the actor."""

    def __init__(self) -> None:
        self._process = WorkerProcess()

    def whereabouts(self) -> tuple[str, int]:
        """This node's address, and a port that is free there."""
        host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        with socket.create_server((host, 0)) as probe:
            return host, probe.getsockname()[1]

    def send(self, data: bytes) -> None:
        messages: list[Any] = msgspec.msgpack.decode(data, type=list[ToWorker])
        if isinstance(start := messages[0], Start):
            try:
                start.files = on_this_node(start.files)
            except StartupError as error:
                self._process.last_words = Failed(f"on {self.whereabouts()[0]}, {error}")
                return
        self._process.send(*messages)

    def news(self) -> bytes:
        process = self._process
        select.select([process], [], [], NEWS_SECONDS)
        news = News(process.receive(), stopped=process.stopped, passivity=process.passivity)
        if process.lost:
            process.has_exited(NEWS_SECONDS)
            news.last_words, news.cause_of_death = process.last_words, process.cause_of_death()
        news.step = process.step()
        return msgspec.msgpack.encode(news)

    def end(self) -> None:
        """Returns once the worker's memory is free."""
        self._process.kill()
        self._process.has_exited(60)
