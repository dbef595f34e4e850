"""What the front process and the worker say to each other."""

import copy
import time
from typing import Any, Literal

import msgspec

from stoker.contract.doctor import AnyFinding, DoctorRequest
from stoker.contract.model_files import ModelFiles
from stoker.contract.params import SamplingParams
from stoker.contract.settings import Settings

FinishReason = Literal["stop", "length", "abort", "error"]


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class RankInfo(msgspec.Struct):
    """Which rank a worker is, and how it finds the others."""

    rank: int = 0
    address: str | tuple[str, int] = ""  # where rank 0 listens: a Unix socket, or a host and port
    key: bytes = b""
    local_rank: int = 0  # among the ranks that share this machine's cores, memory and devices
    num_local_ranks: int = 1
    starting: int = 1  # of those, how many start together and so divide the free memory
    most_pages: int | None = None  # what the first start got

    @property
    def on_one_machine(self) -> bool:
        return isinstance(self.address, str)

    @property
    def device(self) -> int:
        """Ray shows a rank only its own."""
        return self.local_rank if self.on_one_machine else 0


class Start(Message):
    """The front's first message."""

    settings: Settings
    files: ModelFiles
    lanes: dict[int, int] = {}  # by request id, where not 0; a step holds one lane's requests only
    rank_info: RankInfo = msgspec.field(default_factory=RankInfo)
    checkup: DoctorRequest | None = None


class ImageTile(msgspec.Struct, array_like=True):
    """One input of the vision tower, already resized, and the run of prompt tokens that it fills.

    An image that its model cuts into tiles makes a picture of each tile.
    """

    start: int  # the position of its first placeholder token
    tokens: int
    height: int
    width: int
    pixels: bytes  # [height, width, RGB], not normalised
    digest: bytes  # of the size and the pixels
    compressed: bool = False  # `pixels` has been through zlib


class Thinking(msgspec.Struct, array_like=True):
    """How to tell a reply's reasoning from its answer, by its text."""

    opened: bool  # the prompt ends inside reasoning; otherwise the reply may begin with `start`
    start: bytes
    end: bytes
    budget: int | None  # tokens
    closing: list[int]  # forced once the budget is spent
    call_start: bytes = b""  # if a call ends reasoning, `ToolFormat.call_start_pattern`


class ConstraintSpec(msgspec.Struct, array_like=True):
    """A request with this may be sent only after the `GrammarVocab`."""

    grammar: str | None  # binds the answer, never the reasoning
    thinking: Thinking | None
    prepared: Any = None  # the worker keeps a future of the compiled form here
    slow: bool = False  # the grammar took long to compile when it was vetted


class GrammarVocab(Message):
    texts: list[bytes]  # one for each logit
    special_tokens: list[int]  # no text in a grammar matches these
    end_tokens: list[int]


class Request(msgspec.Struct, array_like=True):
    """One choice to generate. It holds all that is needed to produce the same tokens again."""

    id: int
    tokens: list[int]  # the prompt, then any output made already
    prompt_length: int
    params: SamplingParams  # with `max_tokens` set to fit the context
    seed: int
    stop_tokens: list[int]  # end-of-sequence ids included, unless they are ignored
    cache_salt: bytes = b""
    image_tiles: list[ImageTile] = []  # in prompt order
    constraint: ConstraintSpec | None = None
    bad_words: list[list[int]] = []  # runs of tokens that the output may not hold
    priority: int = 0  # lower goes first, under that policy


class Pixels(Message):
    """The pixels of the next `Submit`'s pictures that have this digest, and come without any.

    Encoding a message copies it, so a prompt's pictures travel one at a time.
    """

    digest: bytes
    data: bytes
    compressed: bool


class Submit(Message):
    """A request, and the id, seed and output so far of each further choice of the same prompt."""

    request: Request
    siblings: list[tuple[int, int, list[int]]] = []

    def requests(self) -> list[Request]:
        first = self.request
        prompt = first.tokens[: first.prompt_length]
        params = copy.copy(first.params)
        params.prompt_logprobs = None  # only the first choice scores the prompt
        return [first] + [
            msgspec.structs.replace(
                first, id=each, seed=seed, tokens=prompt + made if made else prompt, params=params
            )
            for each, seed, made in self.siblings
        ]


class Abort(Message):
    ids: list[int]


class Call(Message):
    """The base of the messages that the worker answers, between two steps, with one `Reply`."""

    call_id: int


class ResetPrefixCache(Call):
    """Empties the prefix cache. The result is false if running requests hold pages."""


class Reply(Message):
    """The worker's answer to the `Call` that has this id."""

    call_id: int
    result: Any = None
    error: str | None = None  # why the call failed, if it did


class Phase(Message):
    """Every rank says what it is doing during a start, as in `Progress.begin`."""

    activity: str
    advice: str = ""


class Found(Message):
    """Sent only for a `DoctorRequest`."""

    finding: AnyFinding


class Capacity(Message):
    """The checkpoint and the settings are sound. Loading starts now."""

    dtype: str  # a description of the weights' formats, for the log
    cache_dtype: str  # as --kv-cache-dtype names it, but never "auto"
    backend: str  # a description, for the log
    vocab_size: int
    max_model_len: int
    model_limit: int  # the length that the model itself supports
    weight_bytes: int
    cache_bytes: int
    pages: int
    slots: int  # the most requests that can run at once
    state_bytes: int  # of recurrent state, for each of them
    checks_kernels: bool = False  # against their twins, while the weights load
    why_no_gpu: str | None = None  # if the backend `auto` has passed over one


class Loading(Message):
    done: int  # bytes
    total: int


class Ready(Message):
    """The weights are loaded and a first step has run."""

    seconds: dict[str, float]  # that each phase took
    pages: int  # as planned, unless a GPU has been measured since


class Scheduled(Message):
    """Sent before a step that changes the batch, since a prefill's `Report` may be seconds away."""

    running: int
    cache_usage: float  # from 0 to 1


class Working(Message):
    """A long step is still moving."""


class Failed(Message):
    """The worker's last words."""

    reason: str
    crashed: bool = False  # otherwise the model, the settings or the machine rule out serving
    when: float = msgspec.field(default_factory=time.time)


class Score(msgspec.Struct, array_like=True):
    """A token's log-probability under the unmodified logits, and the best alternatives."""

    logprob: float
    rank: int
    best: list[tuple[int, float]]  # or else the tokens that `logprob_token_ids` lists
    ranks: list[int] = []  # of listed tokens


class StepOutput(msgspec.Struct, array_like=True):
    """What one request gained in one step."""

    id: int
    tokens: list[int] = []
    scores: list[Score] = []
    prompt_scores: list[Score] = []  # continuing from the prompt's second token
    finish_reason: FinishReason | None = None
    dead_end: bool = False  # the error is the request's own: its constraints allow no token
    fault: str = ""  # the error is this exception; with neither, the logits were broken
    drafted: int = 0  # tokens that were guessed; all but the last of `tokens` were among them


class Report(Message):
    """Sent after every step, and after an abort that leaves nothing to run."""

    outputs: list[StepOutput]
    admitted: list[
        tuple[int, int]
    ]  # each request that ran for the first time, and its cached tokens
    tokens: int
    seconds: float
    preemptions: int
    running: int
    cache_usage: float  # from 0 to 1


AnyCall = ResetPrefixCache  # the union of the concrete calls
ToWorker = Start | GrammarVocab | Pixels | Submit | Abort | AnyCall
ToFront = Phase | Found | Capacity | Loading | Ready | Scheduled | Working | Failed | Report | Reply
