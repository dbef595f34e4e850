"""Writes made-up /sys and /proc folders, for machines that the tests do not run on."""

import os
from typing import NamedTuple

GIB = 1 << 30


class Cores(NamedTuple):
    """A run of like cores. Those with the same `node` and `cache` share an L3 cache."""

    count: int
    node: int = 0
    cache: int = 0
    smt: bool = False
    capacity: int = 1024
    clock: int | None = None  # in MHz
    is_atom: bool = False


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def write_free_memory(root, node, free_bytes, total_bytes=64 * GIB):
    sizes = {"MemTotal": total_bytes, "MemFree": free_bytes}
    lines = [f"Node {node} {name}: {size >> 10} kB" for name, size in sizes.items()]
    write_files(root, {f"sys/devices/system/node/node{node}/meminfo": "\n".join(lines)})


class Machine:
    """This process believes that it may use all the CPUs, until it is confined to some.

    As on Linux, each core's second CPU is numbered after all the first ones.
    """

    def __init__(self, root, monkeypatch, *runs):
        self.root = root
        self.pinned = {}  # from a thread's id to the CPUs that it was given
        cores = [run for run in runs for _ in range(run.count)]
        self.allowed = set()
        for number, core in enumerate(cores):
            cpus = [number, number + len(cores)] if core.smt else [number]
            self.allowed.update(cpus)
            for cpu in cpus:
                self._write_cpu(cpu, cpus, core)
        for node in {core.node for core in cores}:
            write_free_memory(root, node, 60 * GIB)
            cpus = ",".join(str(number) for number, core in enumerate(cores) if core.node == node)
            write_files(root, {f"sys/devices/system/node/node{node}/cpulist": cpus})
        if atoms := [str(number) for number, core in enumerate(cores) if core.is_atom]:
            write_files(root, {"sys/devices/cpu_atom/cpus": ",".join(atoms)})
        self.set_policy("default")
        monkeypatch.delenv("STOKER_THREADS", raising=False)
        monkeypatch.setattr(os, "sched_getaffinity", lambda thread: set(self.allowed))
        monkeypatch.setattr(os, "sched_setaffinity", self._set_affinity)

    def set_policy(self, policy):
        line = f"55d0c0a00000 {policy} file=/usr/bin/python3 mapped=1 N0=1"
        write_files(self.root, {"proc/self/numa_maps": line})

    def set_quota(self, cpus):
        files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{int(cpus * 1000)} 1000"}
        write_files(self.root, files)

    def _set_affinity(self, thread, cpus):
        if thread:
            self.pinned[thread] = set(cpus)
        else:
            self.allowed = set(cpus)

    def _write_cpu(self, cpu, siblings, core):
        files = {
            f"node{core.node}": "",
            "topology/thread_siblings_list": ",".join(map(str, siblings)),
            "cache/index3/shared_cpu_list": f"{core.node}-{core.cache}",  # It serves as a name.
            "cpu_capacity": core.capacity,
        }
        if core.clock:
            files["cpufreq/cpuinfo_max_freq"] = 1000 * core.clock
        write_files(self.root / f"sys/devices/system/cpu/cpu{cpu}", files)
