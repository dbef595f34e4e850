"""Finds each core's NUMA node, L3 cache and speed."""

from pathlib import Path
from typing import NamedTuple

from stoker.system.sysfs import numbers, read

# Speeds are rounded to eighths, so that cores of one kind get the same figure.
SPEED_STEPS = 8
# The favoured cores of a processor may clock about a tenth higher than their equals.
SAME_SPEED = 0.85
# At the same clock, an Intel efficiency core does about this share of a performance core's vector
# arithmetic. It is an estimate from the widths of their units, and stealing absorbs its error.
ATOM_SPEED = 0.65
# One task on a slower core takes longer than waiting for a fast core to do two.
MIN_USEFUL_SPEED = 0.5


class Core(NamedTuple):
    cpus: list[int]  # its hardware threads
    node: int
    cache: str  # names its L3 cache; empty if that is unknown
    speed: float  # 1 for the fastest that the process may use

    @property
    def is_useful(self) -> bool:
        return self.speed >= MIN_USEFUL_SPEED


def cpu_folder(root: Path, cpu: int) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def node_of(root: Path, cpu: int) -> int:
    links = cpu_folder(root, cpu).glob("node[0-9]*")
    return next((int(link.name.removeprefix("node")) for link in links), 0)


def describe_cores(cores: list[list[int]], root: Path) -> list[Core]:
    """`cores` has the CPUs of each core."""
    speeds = _speeds([cpus[0] for cpus in cores], root)
    return [
        Core(cpus, node_of(root, cpus[0]), _cache_of(root, cpus[0]), speed)
        for cpus, speed in zip(cores, speeds, strict=True)
    ]


def _cache_of(root: Path, cpu: int) -> str:
    return read(cpu_folder(root, cpu) / "cache/index3/shared_cpu_list")


def _speeds(cpus: list[int], root: Path) -> list[float]:
    """Arm states each core's capacity. On x86 the highest clock and the kind of core must do."""
    atoms = numbers(read(root / "sys/devices/cpu_atom/cpus"))
    figures = _figures(cpus, root, "cpu_capacity")
    if atoms or len(set(figures)) == 1:
        clocks = _figures(cpus, root, "cpufreq/cpuinfo_max_freq")
        figures = [
            clock * (ATOM_SPEED if cpu in atoms else 1)
            for cpu, clock in zip(cpus, clocks, strict=True)
        ]
    best = max(figures)
    return [
        1 if figure >= SAME_SPEED * best else round(SPEED_STEPS * figure / best) / SPEED_STEPS
        for figure in figures
    ]


def _figures(cpus: list[int], root: Path, name: str) -> list[float]:
    """Returns a file's number for each CPU. If any lacks it, they all count as equal."""
    figures: list[float] = []
    for cpu in cpus:
        text = read(cpu_folder(root, cpu) / name)
        if not text.isdecimal() or not int(text):
            return [1] * len(cpus)
        figures.append(int(text))
    return figures
