"""Decides where a rank's threads run and where its memory lies, and opens the CPU backend so.

A thread is pinned to a group of like cores, and never to one core, so that the OS can still move it
out of another process's way. A rank that uses only part of its cores takes an equal part of every
NUMA node. So servers that know nothing of each other never crowd onto the same few cores.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from stoker.contract.settings import Dtype
from stoker.ops.native import NativeOps
from stoker.ops.threads import Cluster, PinningError
from stoker.system.sysfs import allowed_nodes, memory_policy, nodes_with_cpus_and_memory
from stoker.worker.startup.machine import FEW_CORES, physical_cores
from stoker.worker.startup.topology import Core, describe_cores

# Fewer threads would lose more by meeting across nodes than they gain from the nodes' memory.
MIN_THREADS_PER_NODE = 4
# Some virtual machines claim an L3 cache for each core, which says nothing of which are near.
MIN_CORES_PER_CACHE = 3


class ThreadPlan(NamedTuple):
    threads: int
    cores: list[Core]  # all that the rank may use
    clusters: list[Cluster]  # empty if the OS is left to place the threads
    nodes: list[int]  # in which the memory is placed; empty if that is left to the OS
    has_memory_policy: bool = False  # whether the user has chosen the nodes, as with numactl


def plan_threads(threads: int, root: Path = Path("/")) -> ThreadPlan:
    cores = describe_cores(physical_cores(root), root)
    if min(threads, len(cores)) <= FEW_CORES:
        return ThreadPlan(threads, cores, [], [])
    useful = [core for core in cores if core.is_useful]
    clusters = _like_cores(useful) if threads == len(useful) else _part_of_each_node(threads, cores)
    if len(clusters) == 1 and len(clusters[0].cpus) == sum(len(core.cpus) for core in cores):
        clusters = []
    whole_nodes = nodes_with_cpus_and_memory(root)
    if len(whole_nodes) < 2:
        return ThreadPlan(threads, cores, clusters, [])
    if memory_policy(root) not in ("default", "local"):
        return ThreadPlan(threads, cores, clusters, [], has_memory_policy=True)
    occupied = {each.node for each in clusters or cores}
    nodes = sorted(occupied & whole_nodes & allowed_nodes(root))
    # To divide memory among nodes takes pinned threads, and at least two nodes that can hold it.
    can_place = len(occupied) == 1 or (bool(clusters) and len(nodes) > 1)
    return ThreadPlan(threads, cores, clusters, nodes if can_place else [])


def _like_cores(cores: list[Core]) -> list[Cluster]:
    """Gives each core a thread. Within a node the fastest come first, since small jobs use them."""
    knows_caches = len(cores) >= MIN_CORES_PER_CACHE * len({core.cache for core in cores})
    groups: defaultdict[tuple[int, float, str], list[Core]] = defaultdict(list)
    for core in sorted(cores, key=lambda core: (core.node, -core.speed)):
        groups[core.node, core.speed, core.cache if knows_caches else ""].append(core)
    return [
        Cluster(len(group), _cpus(group), node, speed) for (node, speed, _), group in groups.items()
    ]


def _part_of_each_node(threads: int, cores: list[Core]) -> list[Cluster]:
    """Divides the threads among the nodes in proportion to their cores."""
    nodes = sorted({core.node for core in cores})
    if threads < MIN_THREADS_PER_NODE * len(nodes):
        return []
    clusters = []
    num_cores = num_placed = 0
    for node in nodes:
        group = [core for core in cores if core.node == node]
        num_cores += len(group)
        if count := round(threads * num_cores / len(cores)) - num_placed:
            clusters.append(Cluster(count, _cpus(group), node))
            num_placed += count
    return clusters


def _cpus(cores: list[Core]) -> frozenset[int]:
    return frozenset(cpu for core in cores for cpu in core.cpus)


def open_native(dtype: Dtype, plan: ThreadPlan, *, squeeze: bool) -> NativeOps:
    """Carries out as much of the plan as the system allows, and says so in `machine_use`."""
    words = [_describe_cores(plan)]
    ops: NativeOps | None = None
    if plan.clusters or plan.nodes:
        from stoker.ops.placement import PlacedOps

        try:
            ops = PlacedOps(dtype, plan.threads, plan.clusters, plan.nodes, squeeze=squeeze)
        except PinningError as error:
            words.append(f"not pinned, since the system refuses that ({error})")
        else:
            words += _describe_pinning(plan), _describe_memory(plan, ops.interleaves)
    ops = ops or NativeOps(dtype, plan.threads, squeeze=squeeze)
    ops.machine_use = "; ".join(filter(None, words))
    return ops


def _describe_cores(plan: ThreadPlan) -> str:
    text = f"{plan.threads} on {_count(len(plan.cores), 'core')}"
    if (num_cpus := len(_cpus(plan.cores))) > len(plan.cores):
        text += f" ({num_cpus} CPUs)"
    if (num_nodes := len({core.node for core in plan.cores})) > 1:
        text += f" in {num_nodes} NUMA nodes"
    return text if plan.clusters else f"{text}, not pinned"


def _describe_pinning(plan: ThreadPlan) -> str:
    if not plan.clusters:
        return ""
    text = f"pinned to {_count(len(plan.clusters), 'group')} of cores"
    if num_slow := sum(cluster.threads for cluster in plan.clusters if cluster.speed < 1):
        text += f", with less work for {_count(num_slow, 'slower core')}"
    pinned = {cpu for cluster in plan.clusters for cpu in cluster.cpus}
    if num_idle := sum(not core.is_useful and core.cpus[0] not in pinned for core in plan.cores):
        text += f", leaving out {_count(num_idle, 'slow core')}"
    return text


def _describe_memory(plan: ThreadPlan, interleaves: bool) -> str:
    if plan.has_memory_policy:
        return "memory follows the process's NUMA policy"
    if len(plan.nodes) <= 1:
        return f"memory is in node {plan.nodes[0]}" if plan.nodes else ""
    cache = "is interleaved" if interleaves else "is not interleaved, since mbind is refused"
    return f"weights are divided among the nodes, and the KV cache {cache}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
