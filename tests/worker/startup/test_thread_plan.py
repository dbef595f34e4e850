"""Where the threads and the memory go, on made-up machines."""

import errno
import os
from functools import partial

import pytest

from stoker.ops.builds import load_kernels
from stoker.ops.native import NativeOps
from stoker.worker.startup.machine import claim_cores
from stoker.worker.startup.thread_plan import open_native, plan_threads
from support.machines import GIB, Cores, Machine, write_files, write_free_memory

TWO_SOCKETS = Cores(8, node=0, smt=True), Cores(8, node=1, smt=True)
# Intel's laptops have favoured, ordinary, efficient and low-power cores.
LAPTOP = (
    Cores(2, smt=True, clock=4800),
    Cores(4, smt=True, clock=4500),
    Cores(8, clock=3800, is_atom=True),
    Cores(2, cache=1, clock=2500, is_atom=True),
)


@pytest.fixture
def make_machine(tmp_path, monkeypatch):
    return partial(Machine, tmp_path, monkeypatch)


def plan_for(machine, rank=0, ranks=1):
    return plan_threads(claim_cores(rank, ranks, machine.root), machine.root)


def outline(plan):
    return [(each.threads, each.node, each.speed) for each in plan.clusters], plan.nodes


def open_ops(plan):
    return open_native("float32", plan, squeeze=True)


def refuse(*arguments):
    raise OSError(errno.EPERM, "Operation not permitted")


def test_64_cores_are_grouped_by_node_and_l3_cache(make_machine):
    runs = [Cores(8, node, cache, smt=True) for cache in range(4) for node in range(2)]
    plan = plan_for(make_machine(*runs))
    assert plan.threads == 64
    assert outline(plan) == ([(8, 0, 1)] * 4 + [(8, 1, 1)] * 4, [0, 1])
    assert plan.clusters[1].cpus == {*range(16, 24), *range(80, 88)}


@pytest.mark.parametrize("interleaves", [True, False])
def test_threads_are_pinned_to_their_nodes(make_machine, monkeypatch, interleaves):
    monkeypatch.setattr(load_kernels(), "interleave", lambda memory, nodes: interleaves)
    machine = make_machine(*TWO_SOCKETS)
    ops = open_ops(plan_for(machine))
    first, second = {*range(8), *range(16, 24)}, {*range(8, 16), *range(24, 32)}
    assert list(machine.pinned.values()) == [first] * 7 + [second] * 8
    assert machine.allowed == first | second  # Threads that start later may still run anywhere.
    assert ops.machine_use == (
        "16 on 16 cores (32 CPUs) in 2 NUMA nodes; pinned to 2 groups of cores; "
        "weights are divided among the nodes, and the KV cache is "
        + ("interleaved" if interleaves else "not interleaved, since mbind is refused")
    )


@pytest.mark.parametrize(
    "runs",
    [
        [Cores(1)],
        [Cores(1, node=0), Cores(1, node=1)],
        [Cores(1), Cores(1, capacity=200)],
        [Cores(12, smt=True)],
        [Cores(1, cache=cache) for cache in range(6)],
        [Cores(2, clock=5800), Cores(6, clock=5400)],
    ],
    ids=["one core", "two nodes", "a slow core", "one cache", "a cache each", "favoured cores"],
)
def test_small_or_uniform_machines_are_left_to_the_os(make_machine, runs):
    machine = make_machine(*runs)
    plan = plan_for(machine)
    assert plan.threads == sum(run.count for run in runs) and outline(plan) == ([], [])
    ops = open_ops(plan)
    assert type(ops) is NativeOps and not machine.pinned and ops.machine_use.endswith("not pinned")


def test_slower_cores_get_less_work_and_the_slowest_none(make_machine):
    plan = plan_for(make_machine(*LAPTOP))
    assert outline(plan) == ([(6, 0, 1), (8, 0, 0.5)], [])
    assert open_ops(plan).machine_use == (
        "14 on 16 cores (22 CPUs); pinned to 2 groups of cores, "
        "with less work for 8 slower cores, leaving out 2 slow cores"
    )


@pytest.mark.parametrize(
    "small, want",
    [
        (Cores(4, capacity=414), [(4, 0, 1)]),
        (Cores(4, capacity=760), [(4, 0, 1), (4, 0, 0.75)]),
        (Cores(4, is_atom=True), [(4, 0, 1), (4, 0, 0.625)]),
    ],
)
def test_the_fastest_cores_come_first(make_machine, small, want):
    plan = plan_for(make_machine(small, Cores(4)))
    assert outline(plan) == (want, []) and plan.clusters[0].cpus == {4, 5, 6, 7}


@pytest.mark.parametrize("threads, each", [(2, []), (7, []), (8, [4, 4]), (33, [16, 17])])
def test_a_stated_number_of_threads_is_spread_evenly(make_machine, monkeypatch, threads, each):
    """So two such servers on one machine do not choose the same cores."""
    machine = make_machine(*TWO_SOCKETS)
    monkeypatch.setenv("STOKER_THREADS", str(threads))
    plan = plan_for(machine)
    assert [cluster.threads for cluster in plan.clusters] == each
    assert all(len(cluster.cpus) == 16 for cluster in plan.clusters)
    assert plan.threads == threads and plan.nodes == ([0, 1] if each else [])


@pytest.mark.parametrize(
    "quota, ranks, threads",
    [(1, 1, 1), (2, 1, 2), (4, 1, 4), (8, 1, 7), (8.5, 1, 8), (16, 1, 15), (17, 1, 16), (16, 2, 7)],
)
def test_a_large_quota_leaves_room_for_the_front(make_machine, quota, ranks, threads):
    machine = make_machine(*TWO_SOCKETS)
    machine.set_quota(quota)
    assert plan_for(machine, ranks=ranks).threads == threads


def test_a_quota_that_cannot_be_passed_takes_no_thread(make_machine):
    machine = make_machine(Cores(16))
    machine.set_quota(16)
    assert plan_for(machine).threads == 16


@pytest.mark.parametrize("rank", [0, 1])
def test_two_ranks_get_a_node_each(make_machine, rank):
    plan = plan_for(make_machine(*TWO_SOCKETS), rank, ranks=2)
    assert outline(plan) == ([], [rank])
    assert open_ops(plan).machine_use.endswith(f"memory is in node {rank}")


def test_taskset_is_obeyed(make_machine):
    machine = make_machine(*TWO_SOCKETS)
    machine.allowed = set(range(2, 12))
    plan = plan_for(machine)
    assert [each.cpus for each in plan.clusters] == [set(range(2, 8)), set(range(8, 12))]


@pytest.mark.parametrize("policy", ["interleave:0-1", "bind:1", "prefer (many):0"])
def test_numactl_is_obeyed(make_machine, policy):
    machine = make_machine(*TWO_SOCKETS)
    machine.set_policy(policy)
    ops = open_ops(plan_for(machine))
    assert ops.page_cache is None and not ops.interleaves and len(machine.pinned) == 15
    assert ops.machine_use.endswith("memory follows the process's NUMA policy")


def test_a_node_without_cpus_does_not_make_two_sockets(make_machine):
    machine = make_machine(Cores(8))
    write_free_memory(machine.root, 1, 60 * GIB)
    assert outline(plan_for(machine)) == ([], [])


@pytest.mark.parametrize(
    "rank, ranks, nodes", [(0, 1, [0, 2]), (0, 2, []), (1, 4, []), (2, 4, [2])]
)
@pytest.mark.parametrize("cause", ["no memory", "cpuset"])
def test_memory_is_placed_only_in_nodes_that_can_hold_it(make_machine, cause, rank, ranks, nodes):
    machine = make_machine(*(Cores(4, node) for node in range(4)))
    if cause == "cpuset":
        write_files(machine.root, {"proc/self/status": "Mems_allowed_list:\t0,2"})
    else:
        for node in 1, 3:
            write_free_memory(machine.root, node, 0, total_bytes=0)
    assert plan_for(machine, rank, ranks).nodes == nodes


def test_nothing_is_placed_where_pinning_is_refused(make_machine, monkeypatch):
    machine = make_machine(*TWO_SOCKETS)
    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    ops = open_ops(plan_for(machine))
    assert type(ops) is NativeOps and ops.threads == 16
    assert ops.machine_use.endswith("since the system refuses that (Operation not permitted)")
    assert claim_cores(1, 2, machine.root) == 8


def test_a_system_without_affinities_or_sysfs(tmp_path, monkeypatch):
    monkeypatch.delenv("STOKER_THREADS", raising=False)
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(os, "sched_setaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    assert claim_cores(0, 1, tmp_path) == 10 and claim_cores(1, 2, tmp_path) == 5
    assert outline(plan_threads(10, tmp_path)) == ([], [])
