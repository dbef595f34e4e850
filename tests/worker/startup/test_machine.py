"""The memory and the cores that a process may use, read from made-up /proc and /sys folders."""

import os

import pytest

from stoker.worker.startup import machine
from stoker.worker.startup.machine import free_memory, physical_cores, thread_count

KIB = 1024


def write_root(root, files):
    for name, content in ({"proc/meminfo": "MemAvailable:  9000 kB\n"} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


@pytest.mark.parametrize(
    "most, high, parents_high, free",
    [("max", "900", "max", 800), ("700", "900", "max", 600), ("700", "max", "500", 400)],
)
def test_the_lowest_of_a_cgroups_limits_counts(tmp_path, most, high, parents_high, free):
    files = {"box/memory.max": most, "box/memory.high": high, "memory.high": parents_high}
    files |= {"box/memory.current": "100", "memory.current": "100"}
    files = {f"sys/fs/cgroup/pod/{name}": content for name, content in files.items()}
    assert free_memory(write_root(tmp_path, files | {"proc/self/cgroup": "0::/pod/box"})) == free


@pytest.mark.parametrize(
    "listed, mounted",
    [("cpuacct,cpu", "cpu,cpuacct"), ("cpu,cpuacct", "cpu"), ("cpu", "cpu,cpuacct")],
)
def test_a_quota_is_found_under_any_name_of_its_mount(tmp_path, monkeypatch, listed, mounted):
    monkeypatch.delenv("STOKER_THREADS", raising=False)
    monkeypatch.setattr(machine, "physical_cores", lambda root: [[cpu] for cpu in range(64)])
    files = {"proc/self/cgroup": f"5:cpuset:/\n4:{listed}:/docker/hidden"}
    assert thread_count(write_root(tmp_path, files)) == 64
    files[f"sys/fs/cgroup/{mounted}/cpu.cfs_quota_us"] = "350000"
    files[f"sys/fs/cgroup/{mounted}/cpu.cfs_period_us"] = "100000"
    assert thread_count(write_root(tmp_path, files)) == 3


@pytest.mark.parametrize(
    "cpuset, policy, nodes",
    [
        ("0-3", "default", None),
        ("0-3", "prefer:1", None),
        ("0-3", "interleave:0-1", None),
        ("0,2-3", "default", [0, 2, 3]),
        ("0-3", "bind:1", [1]),
        ("0-1", "bind=static:1-2", [1]),
    ],
)
def test_a_process_that_is_bound_to_numa_nodes_has_only_their_memory(
    tmp_path, cpuset, policy, nodes
):
    files = {"proc/self/status": f"Mems_allowed:\t0000000f\nMems_allowed_list:\t{cpuset}"}
    files["proc/self/numa_maps"] = f"55d0c0a00000 {policy} file=/usr/bin/python3 mapped=1 N0=1"
    for node in range(4):
        sizes = {"MemTotal": 4000, "MemFree": 100 << node, "Inactive(file)": 50, "Active(anon)": 9}
        lines = [f"Node {node} {name}:   {size} kB" for name, size in sizes.items()]
        files[f"sys/devices/system/node/node{node}/meminfo"] = "\n".join(lines)
    want = sum((100 << node) + 50 for node in nodes) if nodes else 9000
    assert free_memory(write_root(tmp_path, files)) == want * KIB
    if nodes:
        assert free_memory(tmp_path, ceiling=1 / 32) == 125 * len(nodes) * KIB


def test_a_numa_nodes_cores_stay_together(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}")
    assert physical_cores(tmp_path) == [[0, 4], [2, 6], [1, 5], [3, 7]]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "1000\n",
            "sys/fs/cgroup/pod/memory.current": "700\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 150\ninactive_file 50\n",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/hidden\n2:cpu,cpuacct:/hidden\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_are_respected(tmp_path, files, monkeypatch):
    monkeypatch.delenv("STOKER_THREADS", raising=False)
    for name, content in (files | {"proc/meminfo": "MemAvailable:  8 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (free_memory(tmp_path), thread_count(tmp_path)) == (500, 1)
    (tmp_path / "proc/self/cgroup").unlink()
    assert free_memory(tmp_path) == 8192


def test_a_share_of_memory_is_a_ceiling():
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < free_memory(ceiling=0.001) <= physical / 1000 < free_memory(ceiling=1)
