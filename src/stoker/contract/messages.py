"""The messages between the front process and a worker.

The front sends every rank one `Start`. The ranks send `Phase` as they start, and rank 0 also sends
`Capacity`, `Loading` and `Ready`. From then on the front talks only to rank 0. It sends `Submit`
and `Abort`, and gets a `Report` for each step. Before a step that changes the number of running
requests, it also gets `Scheduled`. It may send a `Call`, which gets one `CallResult`.
"""

import copy
import time
from typing import Any, Literal

import msgspec

from stoker.contract.doctor import AnyFinding, DoctorRequest
from stoker.contract.lora import AdapterConfig
from stoker.contract.model_files import ModelFiles
from stoker.contract.params import SamplingParams
from stoker.contract.pooling import Pooled, PoolingSpec
from stoker.contract.settings import Settings

FinishReason = Literal["stop", "length", "abort", "error"]
WeightsPlace = Literal["device", "host", "dropped"]  # On a CPU, the first two are the same.


class Message(msgspec.Struct, tag=True, array_like=True):
    """The base of all messages. The class name is sent as a tag, and then the fields in order."""


class RankInfo(msgspec.Struct):
    """Which rank a worker is, and how it finds the others."""

    rank: int = 0
    address: str | tuple[str, int] = ""  # where rank 0 listens: a Unix socket, or a host and port
    key: bytes = b""  # the secret with which the ranks of one replica recognise one another
    local_rank: int = 0  # its index among the ranks of all replicas on this machine
    num_local_ranks: int = 1
    starting: int = 1  # the number of local ranks that start together and divide the free memory
    most_pages: int | None = None  # the first start's number of pages, which caps later ones

    @property
    def on_one_machine(self) -> bool:
        return isinstance(self.address, str)

    @property
    def device(self) -> int:
        """The index of this rank's GPU. Under Ray it is 0, since a rank sees only its own GPU."""
        return self.local_rank if self.on_one_machine else 0


class Start(Message):
    """The front's first message, which tells a worker what to load."""

    settings: Settings
    files: ModelFiles
    # This maps the ids of requests that are suspected of a crash to their lanes. All others are in
    # lane 0, and a step never mixes lanes. See `engine/replicas/isolation.py`.
    lanes: dict[int, int] = {}
    rank_info: RankInfo = msgspec.field(default_factory=RankInfo)
    doctor_request: DoctorRequest | None = None  # set by `stoker doctor`


class ImageTile(msgspec.Struct, array_like=True):
    """One input of the vision tower, already resized, and the prompt tokens that it fills.

    A model that does not cut images into tiles has one tile for each image.
    """

    start: int  # the position of its first placeholder token
    tokens: int  # the number of placeholder tokens
    height: int
    width: int
    pixels: bytes  # [height, width, RGB], not normalised
    digest: bytes  # a hash of the size and the pixels
    compressed: bool = False  # whether `pixels` is compressed with zlib
    # Its placeholders come in this many runs of equal length, with one token of text between two.
    num_runs: int = 1

    @property
    def end(self) -> int:
        """The position after its last placeholder."""
        return self.start + self.tokens + self.num_runs - 1

    def placeholder_runs(self) -> list[range]:
        length = self.tokens // self.num_runs
        return [range(first, first + length) for first in range(self.start, self.end, length + 1)]


class Thinking(msgspec.Struct, array_like=True):
    """The markers by which the worker tells a reply's reasoning from its answer."""

    opened: bool  # whether the prompt ends inside reasoning; if not, `start` may still open it
    start: bytes
    end: bytes
    budget: int | None  # the most tokens of reasoning
    closing: list[int]  # the tokens that are forced once the budget is spent
    call_start: bytes = b""  # a regex for the start of a tool call, if that too ends reasoning


class ConstraintSpec(msgspec.Struct, array_like=True):
    """A request's grammar and thinking budget. The worker must have had a `GrammarVocab` first."""

    grammar: str | None  # llguidance's grammar for the answer, which never binds the reasoning
    thinking: Thinking | None
    prepared: Any = None  # never sent; the worker keeps a future of the compiled grammar here
    slow: bool = False  # whether the grammar was slow to compile when the front checked it


class GrammarVocab(Message):
    """The vocabulary for compiling grammars, sent once before the first request that has one."""

    texts: list[bytes]  # the bytes of each token, with an entry for every logit
    special_tokens: list[int]  # no text in a grammar matches these
    end_tokens: list[int]  # the EOS ids


class Request(msgspec.Struct, array_like=True):
    """One sequence to generate, with all that is needed to produce the same tokens again."""

    id: int
    tokens: list[int]  # the prompt, then any output made already
    prompt_length: int
    params: SamplingParams  # with `max_tokens` set to fit the context
    seed: int
    stop_tokens: list[int]  # including the EOS ids, unless they are ignored
    cache_salt: bytes = b""
    image_tiles: list[ImageTile] = []  # in prompt order
    constraint: ConstraintSpec | None = None
    bad_words: list[list[int]] = []  # token sequences that the output may not contain
    priority: int = 0  # lower goes first, if the scheduling policy is "priority"
    needs_raw_logprobs: bool = False  # whatever --logprobs-mode says
    pooling: PoolingSpec | None = None  # It then gets a `Pooled` result, and no tokens.
    adapter: bytes = b""  # the digest of its LoRA adapter, which the worker must have been sent
    is_streamed: bool = True  # whether the front needs each token at once


class AdapterPart(Message):
    """The next part of the safetensors file of the next `AddAdapter`."""

    data: bytes


class AddAdapter(Message):
    """Gives rank 0 a LoRA adapter to hold, whose tensors came in the parts before it."""

    digest: bytes
    config: AdapterConfig
    evicted: list[bytes]  # the digests of adapters to let go of, which no request needs


class Pixels(Message):
    """The pixels for the tiles with this digest in the next `Submit`, which is sent without any.

    Encoding a message copies it, so a prompt's tiles are sent one at a time.
    """

    digest: bytes
    data: bytes
    compressed: bool


class Submit(Message):
    """Adds the requests for one prompt's `n` choices, while sending the prompt only once."""

    request: Request
    siblings: list[tuple[int, int, list[int]]] = []  # each other one's id, seed and output so far

    def requests(self) -> list[Request]:
        """Returns a whole request for each choice."""
        first = self.request
        prompt = first.tokens[: first.prompt_length]
        params = copy.copy(first.params)
        params.prompt_logprobs = None  # only the first choice scores the prompt
        requests = [first]
        for request_id, seed, output in self.siblings:
            tokens = prompt + output if output else prompt  # siblings share one list if they can
            requests.append(
                msgspec.structs.replace(
                    first, id=request_id, seed=seed, tokens=tokens, params=params
                )
            )
        return requests


class Abort(Message):
    """Ends these requests. The worker ignores the ids of any that have ended already."""

    ids: list[int]


class Call(Message):
    """The base of the messages that the worker answers between two steps, with a `CallResult`."""

    call_id: int


class ResetPrefixCache(Call):
    """Empties the prefix cache. The result is false if running requests hold pages."""


class CheckAdapter(Call):
    """Checks a held adapter against the model. The result is its fault or "", and any warnings."""

    digest: bytes
    other_base: str  # the base that its config names, if that does not seem to be this model


class ResetEncoderCache(Call):
    """Forgets the features of images. A request that still needs some has them encoded again."""


class Barrier(Call):
    """Does nothing. Its result follows the reports of all that the worker did before it."""


class SetMemory(Call):
    """Puts a worker that has no requests to sleep, or wakes it. Repeating it changes nothing."""

    weights: WeightsPlace
    has_cache: bool


class MaxSim(Call):
    """Scores pairs of a query's and a document's token embeddings. The result has a float each."""

    pairs: list[tuple[Pooled, Pooled]]


class DescribeWeights(Call):
    """Its result is the model's `Catalog`, encoded."""


class UseWeights(Call):
    """Loads an update's weights and empties the caches. The worker must hold no request.

    A worker that cannot read them refuses, and changes nothing. Without `may_refuse`, it ends.
    """

    files: ModelFiles
    may_refuse: bool = True


class CallResult(Message):
    """The worker's answer to the `Call` that has this id."""

    call_id: int
    result: Any = None
    error: str | None = None  # why the call failed, if it did


class Phase(Message):
    """Says what a rank has begun to do during its start. See `Progress.begin`."""

    activity: str
    advice: str = ""


class Found(Message):
    """Carries one finding of a worker that was started with a `DoctorRequest`."""

    finding: AnyFinding


class Capacity(Message):
    """Says what the worker can serve. It is sent after the checks and before the weights load."""

    dtype: str  # a description of the weights' formats, for the log
    cache_dtype: str  # as --kv-cache-dtype names it, but never "auto"
    backend: str  # a description, for the log
    vocab_size: int
    max_model_len: int
    model_limit: int  # the length that the model itself supports
    weight_bytes: int
    cache_bytes: int
    pages: int  # the number of pages in the KV cache
    slots: int  # the most requests that can run at once
    state_bytes: int  # the recurrent state of one running request
    is_cached: bool = False  # whether the weight cache has the model's weights
    paged_bytes: int = 0  # of the weights, those that are read from the disk as they are needed
    checks_kernels: bool = False  # whether this start compares the kernels with their references
    why_no_gpu: str | None = None  # why the backend `auto` did not use a GPU that is present
    default_max_model_len: int = 0  # It is below `model_limit` if a longer context changes RoPE.
    max_image_tokens: int | None = None  # the token budget, if an image has to fit into one step
    why_no_images: str | None = None  # why an optional vision tower's tensors were left out
    output_bytes_per_token: int = 0  # what features, such as routed experts, add to a reply
    float_dtype: str = ""  # of the weights that are not quantised
    why_slower_kernels: str | None = None  # why the best build of the CPU kernels is not used
    machine_use: str | None = None  # where the CPU backend's threads and memory are, for the log


class Loading(Message):
    """Gives the progress of loading the weights, in bytes."""

    done: int
    total: int


class Ready(Message):
    """Says that the weights are loaded and a first step has run."""

    seconds: dict[str, float]  # the duration of each phase of the start, by name
    pages: int  # as in `Capacity`, unless measuring the GPU's free memory has changed it


class WeightCacheNews(Message):
    """Says what the weight cache has done. It may come at any time, and from any rank."""

    text: str  # for the log
    is_warning: bool = False
    writers: int = 0  # 1 as a write begins in the background, and -1 as it ends


class Scheduled(Message):
    """Announces a step that changes the batch, since a prefill's `Report` may be seconds away."""

    running: int  # the number of running requests
    cache_usage: float  # from 0 to 1


class Working(Message):
    """A heartbeat, which shows that a long step or start is still making progress."""


class Failed(Message):
    """Says why the worker is about to exit."""

    reason: str
    crashed: bool = False  # false for a `StartupError`, whose reason is meant for the user
    when: float = msgspec.field(default_factory=time.time)  # shows which rank failed first


class Score(msgspec.Struct, array_like=True):
    """A token's logprob and those of its top alternatives, or what --logprobs-mode asks for."""

    logprob: float
    rank: int  # 1 for the most likely token
    best: list[tuple[int, float]]  # ids and logprobs of the top tokens, or of `logprob_token_ids`
    ranks: list[int] = []  # the ranks of `best`, given only for `logprob_token_ids`


class RoutingLayout(msgspec.Struct, array_like=True):
    """One token's routed experts are [num_layers, top_k] unsigned integers."""

    num_layers: int
    top_k: int
    item_bytes: int

    @property
    def dtype(self) -> str:
        """NumPy's name for the type."""
        return "|u1" if self.item_bytes == 1 else "<u2"

    @property
    def row_bytes(self) -> int:
        return self.num_layers * self.top_k * self.item_bytes


class RoutedExperts(msgspec.Struct, array_like=True):
    """The experts of a request's next tokens, up to the one before its newest."""

    layout: RoutingLayout
    data: bytes


class StepOutput(msgspec.Struct, array_like=True):
    """What one request gained in one step."""

    id: int
    tokens: list[int] = []
    scores: list[Score] = []  # one for each token, if logprobs were asked for
    prompt_scores: list[Score] = []  # the next of the prompt's, which begin at its second token
    finish_reason: FinishReason | None = None
    # The next two explain the finish reason "error". With neither, the logits were not finite.
    dead_end: bool = False  # whether the request's own constraints allow no token
    fault: str = ""  # the exception that the request's own work raised
    drafted: int = 0  # the number of draft tokens; all of `tokens` but the last are accepted ones
    routed_experts: RoutedExperts | None = None
    pooled: Pooled | None = None  # the result of a pooling request, which ends with it


class Report(Message):
    """Gives the results of one step. It also follows a tower's slice, and a turn with no work."""

    outputs: list[StepOutput]
    admitted: list[tuple[int, int]]  # the id and cached tokens of each request in its first step
    tokens: int  # the number of tokens that the step computed
    seconds: float
    preemptions: int
    running: int  # the number of running requests after the step
    cache_usage: float  # from 0 to 1
    # Decoding steps that nobody streams may share a report. Each has added to every output.
    steps: int = 1


# This is the union of the concrete calls.
AnyCall = (
    Barrier
    | CheckAdapter
    | DescribeWeights
    | MaxSim
    | ResetEncoderCache
    | ResetPrefixCache
    | SetMemory
    | UseWeights
)
ToWorker = Start | GrammarVocab | Pixels | AdapterPart | AddAdapter | Submit | Abort | AnyCall
ToFront = (
    Phase
    | Found
    | Capacity
    | Loading
    | Ready
    | Scheduled
    | Working
    | Failed
    | Report
    | CallResult
    | WeightCacheNews
)
