"""`stoker doctor`: has the workers compare each op with its reference, and prints the findings."""

import argparse
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from stoker.args import flags
from stoker.args.parser import Parser
from stoker.cli.terminal import strip_control_characters
from stoker.contract.doctor import (
    AnyFinding,
    BuildResult,
    CollectiveResult,
    Machine,
    OpResult,
    Setup,
)
from stoker.contract.errors import StartupError, explained, size_text
from stoker.contract.settings import Settings

JSON_VERSION = 1
_SHORT_HELP = """model_tag config backend dtype quantization kv_cache_dtype max_num_seqs
    max_num_batched_tokens tensor_parallel_size enable_expert_parallel
    decode_context_parallel_size pipeline_parallel_size"""
_OP_ROW = (
    "{status:<6} {rank:>4}  {op:<16} {error:>8} {allowed:>8} {time:>10} {of_limit:>8} "
    "{library:>10}  {case}"
)
_OP_HEADING = _OP_ROW.format(
    status="",
    rank="rank",
    op="op",
    error="error",
    allowed="allowed",
    time="time",
    of_limit="of limit",
    library="library",
    case="case",
)


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker doctor MODEL [options]"
    parser.description = (
        "Compare each op that `stoker serve` would run, given the same flags, with its reference.\n"
        "MODEL may also be a config.json alone. No weights are downloaded."
    )
    add = parser.add_argument_group("doctor").add_argument
    flags.add_arguments(parser, shown=_SHORT_HELP.split())
    add("--rank", type=int, metavar="N", help="check only this rank's ops, on a single device")
    add("--json", action="store_true", help="print JSON once every check has run")


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # Only small files are fetched.
    logging.getLogger("stoker").setLevel(logging.WARNING)  # This hides the notes on unused flags.
    settings = flags.read_settings(args)
    if settings.backend == "torch":
        raise StartupError(
            "--backend torch is the reference itself, so there is nothing to compare"
        )
    if args.rank is not None and not 0 <= args.rank < settings.ranks:
        raise StartupError(f"--rank must be from 0 to {settings.ranks - 1}, not {args.rank}")
    # These imports are late so that `--help` is quick.
    from stoker.engine.adapters import read_model_or_base
    from stoker.engine.doctor import Doctor
    from stoker.models.resolve import resolve_without_weights

    (_, files), settings, _ = read_model_or_base(resolve_without_weights, settings)
    report = Report(settings)
    try:
        for finding in Doctor(settings, files, args.rank):
            for line in report.add(finding):
                if not args.json:
                    print(strip_control_characters(line), flush=True)
        report.is_complete = True
    except StartupError as error:
        report.error = explained(error)
        raise
    except KeyboardInterrupt:
        report.error = "interrupted"
        raise
    finally:
        if args.json:
            print(json.dumps(report.as_json(), indent=2))
        elif report.ops or report.collectives:
            print(strip_control_characters("\n".join(report.verdict())))
    return 1 if report.faults() else 0


class Report:
    """Gathers the findings. Workers that start again after a crash repeat some of them."""

    def __init__(self, settings: Settings) -> None:
        self.machines: dict[int, Machine] = {}  # by rank
        self.setups: dict[int, Setup] = {}  # by rank
        self.collectives: list[CollectiveResult] = []
        self.ops: list[OpResult] = []
        self.is_complete = False  # whether every check has run
        self.error: str | None = None  # why the checks ended early, if they did
        self._model = settings.model

    def add(self, finding: AnyFinding) -> list[str]:
        """Records a finding, and returns the lines to print for it."""
        match finding:
            case Machine() if finding.rank not in self.machines:
                # Ranks on identical machines are described only once.
                printed = [list(_machine_lines(each)) for each in self.machines.values()]
                self.machines[finding.rank] = finding
                lines = list(_machine_lines(finding))
                return [] if lines in printed else [*lines, ""]
            case Setup() if finding.rank not in self.setups:
                self.setups[finding.rank] = finding
                return list(_setup_lines(self._model, finding))
            case CollectiveResult():
                self.collectives.append(finding)
                return [f"{_status(finding):<7}rank {finding.rank}: {finding.collective}"]
            case OpResult():
                self.ops.append(finding)
                heading = ["", _OP_HEADING] if len(self.ops) == 1 else []
                return [*heading, _op_line(finding)]
        return []

    def faults(self) -> list[str]:
        """Returns a sentence for each check that failed."""
        faults = [result.fault for result in self._builds() if result.fault]
        faults += [result.fault for result in self.collectives if result.fault]
        for result in self.ops:
            if result.fault:
                op = f"{result.op} ({result.case})"
                faults.append(f"on rank {result.rank}, the op {op} {result.fault}")
        return faults

    def verdict(self) -> Iterator[str]:
        """Yields the closing lines of the printed report."""
        faults = self.faults()
        num_checks = len(self.ops) + len(self.collectives) + len(self._builds())
        yield ""
        if faults:
            yield f"{len(faults)} of {num_checks} checks failed:"
            yield from (f"  {fault}" for fault in faults)
        elif self.is_complete:
            yield f"All {num_checks} checks passed."
        else:
            yield f"The first {num_checks} checks passed, and the rest did not run."

    def as_json(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "model": self._model,
            "ok": self.is_complete and not self.faults(),
            "error": self.error,
            "machines": [_to_json(self.machines[rank]) for rank in sorted(self.machines)],
            "setups": [_to_json(self.setups[rank]) for rank in sorted(self.setups)],
            "collectives": [_to_json(each) | {"ok": not each.fault} for each in self.collectives],
            "ops": [_to_json(each) | {"ok": not each.fault} for each in self.ops],
        }

    def _builds(self) -> list[BuildResult]:
        """Returns the checks of builds that have run, on all the ranks."""
        results = [result for machine in self.machines.values() for result in machine.builds]
        return [result for result in results if not result.refusal]


def _to_json(finding: AnyFinding) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(finding)
    del fields["type"]  # msgspec's tag
    return fields


def _machine_lines(machine: Machine) -> Iterator[str]:
    yield f"System     {machine.system}"
    yield f"Processor  {machine.processor}, {machine.cores} core(s)"
    yield f"Kernels    {', '.join(machine.instruction_sets) or 'none for the CPU'}"
    for build in machine.builds:
        passed = f"the {build.instruction_set} kernels agree with the next best"
        yield f"           {build.refusal or build.fault or passed}"
    yield f"Memory     {size_text(machine.memory_bytes)}"
    for index, gpu in enumerate(machine.gpus):
        yield f"GPU {index:<7}{gpu.name} ({gpu.architecture}), {size_text(gpu.memory_bytes)}"
    if not machine.gpus:
        yield f"GPU        {machine.why_no_gpu or 'none'}"
    if machine.driver:
        yield f"Driver     {machine.driver}"
    libraries = [f"{name} {version}" for name, version in machine.libraries.items()]
    yield f"Libraries  {', '.join(libraries)}"


def _setup_lines(model: str, setup: Setup) -> Iterator[str]:
    yield f"Rank {setup.rank} of {model}: {setup.weights} weights on {setup.backend}"
    yield f"  {setup.cases} cases, against {setup.reference}"
    yield (
        f"  limits: {setup.bytes_per_second / 1e9:,.1f} GB/s, "
        f"{setup.operations_per_second / 1e9:,.1f} G operations/s"
    )


def _op_line(result: OpResult) -> str:
    def cell(value: float | None, template: str) -> str:
        return "-" if value is None else template.format(value)

    def microseconds(seconds: float | None) -> str:
        return cell(None if seconds is None else 1e6 * seconds, "{:,.0f} us")

    return _OP_ROW.format(
        status=_status(result),
        rank=result.rank,
        op=result.op,
        error=cell(result.error, "{:.1e}"),
        allowed=cell(result.tolerance, "{:.1e}"),
        time=microseconds(result.seconds),
        of_limit=cell(result.share_of_limit, "{:.2f}"),
        library=microseconds(result.library_seconds),
        case=result.case,
    )


def _status(result: CollectiveResult | OpResult) -> str:
    return "FAILED" if result.fault else "ok"
