"""What `stoker doctor` asks of its workers, and what they find."""

import msgspec


class DoctorRequest(msgspec.Struct, kw_only=True):
    """Makes a worker check its ops and collectives instead of serving."""

    rank: int | None = None  # if set, a lone worker checks this rank's share of the model
    proves_collectives: bool = True  # false after a crash, so that they are checked only once
    cases_done: dict[
        int, int
    ] = {}  # how many cases each rank skips, having run them before a crash


class Finding(msgspec.Struct, tag=True, kw_only=True):
    """The base of everything that a rank reports to `stoker doctor`."""

    rank: int


class GpuInfo(msgspec.Struct):
    name: str
    architecture: str
    memory_bytes: int


class BuildResult(msgspec.Struct):
    """The check of a build of the CPU kernels that has never run on hardware."""

    instruction_set: str
    refusal: str | None  # why the system does not allow it, in which case it was not checked
    fault: str | None


class Machine(Finding, kw_only=True):
    """The hardware and software that a rank runs on."""

    system: str
    processor: str
    cores: int  # the number of physical cores that this rank may use
    instruction_sets: list[str]  # the builds of the CPU kernels that run here, best first
    builds: list[BuildResult]
    memory_bytes: int
    free_memory_bytes: int
    gpus: list[GpuInfo]
    why_no_gpu: str | None  # set if there is a driver, but no GPU can be used
    driver: str | None
    libraries: dict[str, str]  # the version of each, by name


class Setup(Finding, kw_only=True):
    """The backend that is checked, and the one that it is compared with."""

    backend: str
    reference: str
    weights: str  # a description of the weights' formats
    cases: int  # the number of op checks that will run
    # An op's speed is given as a share of the peak that these two allow.
    bytes_per_second: float
    operations_per_second: float


class CollectiveBegun(Finding, kw_only=True):
    """Announces a check, so that the collective is blamed if the worker is lost during it."""

    collective: str


class CollectiveResult(Finding, kw_only=True):
    collective: str
    fault: str | None = None


class CaseBegun(Finding, kw_only=True):
    """Announces a check, so that the op is blamed if the worker is lost during it."""

    op: str
    case: str


class OpResult(Finding, kw_only=True):
    """The result of checking one op. The figures are None if it did not compile or finish."""

    op: str
    case: str  # its shapes, formats and rows
    fault: str | None = None
    error: float | None = None  # the relative error against the reference op
    tolerance: float | None = None
    seconds: float | None = None
    share_of_limit: float | None = None  # its speed as a share of the peak in `Setup`
    library_seconds: float | None = None  # the time of cuBLAS or hipBLAS, for a plain matmul
    variants: list[str] = []  # the variants of Triton kernels that it launched


class Finished(Finding, kw_only=True):
    """Says that the rank has run all its checks."""


AnyFinding = Machine | Setup | CollectiveBegun | CollectiveResult | CaseBegun | OpResult | Finished
