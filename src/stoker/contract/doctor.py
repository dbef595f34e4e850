"""What `stoker doctor` asks of its workers, and what they find."""

import msgspec


class DoctorRequest(msgspec.Struct, kw_only=True):
    """A worker that is started with this checks its ops, and serves nothing."""

    rank: int | None = None  # if set, one worker stands in for this rank, and meets no other
    proves_collectives: bool = True
    cases_done: dict[int, int] = {}  # by rank, before a crash


class Finding(msgspec.Struct, tag=True, kw_only=True):
    rank: int


class GpuInfo(msgspec.Struct):
    name: str
    architecture: str
    memory_bytes: int


class Machine(Finding, kw_only=True):
    system: str
    processor: str
    cores: int  # the physical ones that this rank may use
    instruction_sets: list[str]  # the builds of the CPU kernels that run here, best first
    memory_bytes: int
    free_memory_bytes: int
    cards: list[GpuInfo]
    why_no_gpu: str | None  # if there is a driver, and yet no card can be used
    driver: str | None
    libraries: dict[str, str]  # versions


class Setup(Finding, kw_only=True):
    """What the ops run on, and what they are held to."""

    backend: str
    reference: str
    weights: str  # their formats
    cases: int
    bytes_per_second: float  # the limits that an op's time is set against
    operations_per_second: float


class CollectiveBegun(Finding, kw_only=True):
    """If the worker is lost before the result comes, this collective is to blame."""

    collective: str


class CollectiveResult(Finding, kw_only=True):
    collective: str
    fault: str | None = None


class CaseBegun(Finding, kw_only=True):
    """If the worker is lost before the result comes, this op is to blame."""

    op: str
    case: str


class OpResult(Finding, kw_only=True):
    """The figures are None if the op did not compile, crashed or hung."""

    op: str
    case: str  # its shapes, formats and rows
    fault: str | None = None
    error: float | None = None  # relative to the twin's results
    tolerance: float | None = None
    seconds: float | None = None
    share_of_limit: float | None = None
    library_seconds: float | None = None  # cuBLAS's or hipBLAS's, for a plain product
    variants: list[str] = []  # of Triton kernels


class Finished(Finding, kw_only=True):
    pass


AnyFinding = Machine | Setup | CollectiveBegun | CollectiveResult | CaseBegun | OpResult | Finished
