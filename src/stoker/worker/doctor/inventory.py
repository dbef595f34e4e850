"""Describes the machine for `stoker doctor`. It holds nothing that would name its owner."""

import os
import platform
import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from stoker.contract.doctor import BuildResult, GpuInfo, Machine
from stoker.contract.settings import version
from stoker.ops.builds import UNPROVEN, check_build, instruction_sets, why_refused
from stoker.worker.startup.backends import has_gpu_driver, why_no_gpu
from stoker.worker.startup.machine import free_memory, physical_cores

LIBRARIES = ("numpy", "torch", "triton")


def describe_machine(rank: int) -> Machine:
    machine = Machine(
        rank=rank,
        system=platform.platform(),
        processor=_processor(),
        cores=len(physical_cores()),
        instruction_sets=instruction_sets(),
        builds=[_try_build(name) for name in instruction_sets() if name in UNPROVEN],
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        free_memory_bytes=free_memory(),
        gpus=[],
        why_no_gpu=why_no_gpu(),
        driver=None,
        libraries={"stoker": version(), "python": platform.python_version()},
    )
    publishers = metadata.packages_distributions()  # ROCm's Triton is published under other names
    for name in LIBRARIES:
        if distributions := publishers.get(name):
            machine.libraries[name] = metadata.version(distributions[0])
    if has_gpu_driver() and find_spec("torch") and find_spec("triton"):
        _add_gpus(machine)
    return machine


def _try_build(name: str) -> BuildResult:
    refusal = why_refused(name)
    return BuildResult(name, refusal, fault=None if refusal else check_build(name))


def _processor() -> str:
    """Arm's kernels give no model name."""
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return named[1] if named else platform.machine()


def _add_gpus(machine: Machine) -> None:
    import torch

    from stoker.ops.triton.devices.gpu import driver_version

    machine.driver = driver_version()
    runtimes = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    machine.libraries |= {name: version for name, version in runtimes.items() if version}
    if not torch.cuda.is_available():
        return
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        machine.libraries["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        architecture = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        machine.gpus.append(GpuInfo(gpu.name, architecture, gpu.total_memory))
