"""Threads and NUMA nodes, on made-up sysfs trees of real machines."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest

from chats import TEXT
from live import serving
from vlm_server.planning.placement import place, requested_threads
from vlm_server.settings import container, topology


def smt(first, count, offset):
    """Lists cores whose second thread is numbered `offset` higher, as on x86 servers."""
    return [f"{cpu},{cpu + offset}" for cpu in range(first, first + count)]


def plain(first, count):
    return [str(cpu) for cpu in range(first, first + count)]


# For each node in order: its socket, and each core's `thread_siblings_list`.
XEON = [(0, smt(0, 32, 64)), (1, smt(32, 32, 64))]
XEON_WITH_CXL = [*XEON, (0, []), (1, [])]
XEON_SNC = [(n % 2, smt(16 * n, 16, 64)) for n in range(4)]  # the sockets' nodes alternate
EPYC_NPS4 = [(0, smt(16 * n, 16, 64)) for n in range(4)]
GRAVITON = [(0, plain(0, 64))]
HYBRID = [(0, [f"{cpu}-{cpu + 1}" for cpu in range(0, 16, 2)] + plain(16, 16))]
TWO_CPUS = sorted(os.sched_getaffinity(0))[:2]
needs_two_cpus = pytest.mark.skipif(len(TWO_CPUS) < 2, reason="needs two CPUs")


def write_sysfs(root, nodes):
    """Writes the tree, and returns all its CPUs."""
    files, cpus = {}, set()
    for number, (socket, cores) in enumerate(nodes):
        files[f"node/node{number}/cpulist"] = ",".join(cores)
        for core in cores:
            for cpu in map(int, core.replace("-", ",").split(",")):
                files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = core
                files[f"cpu/cpu{cpu}/topology/physical_package_id"] = socket
                cpus.add(cpu)
    for name, text in files.items():
        (path := root / "sys/devices/system" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return cpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def become(nodes, cpuset=None, quota=None):
        cpus = write_sysfs(tmp_path, nodes)
        if quota:
            (tmp_path / "proc/self").mkdir(parents=True)
            (tmp_path / "proc/self/cgroup").write_text("0::/\n")
            (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
            (tmp_path / "sys/fs/cgroup/cpu.max").write_text(f"{quota}00000 100000\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpuset or cpus))
        monkeypatch.setattr(topology, "usable_nodes", partial(topology.usable_nodes, tmp_path))
        monkeypatch.setattr(container, "cores", partial(container.cores, tmp_path))

    return become


def shares(count, total_threads=None):
    placements = place(count, total_threads)
    return [(each.threads, *(node.number for node in each.nodes)) for each in placements]


@pytest.mark.parametrize(
    ("nodes", "limits", "expected"),  # for each rank: its threads, and then its nodes
    [
        (XEON, {}, [(64, 0, 1)]),
        (XEON, {}, [(32, 0), (32, 1)]),
        (XEON, {}, [(21, 0), (21, 0, 1), (22, 1)]),
        (XEON, {}, [(16, 0), (16, 0), (16, 1), (16, 1)]),
        (XEON_WITH_CXL, {}, [(32, 0), (32, 1)]),
        (XEON_SNC, {}, [(32, 0, 2), (32, 1, 3)]),
        (EPYC_NPS4, {}, [(32, 0, 1), (32, 2, 3)]),
        (EPYC_NPS4, {}, [(16, 0), (16, 1), (16, 2), (16, 3)]),
        (GRAVITON, {}, [(64, 0)]),
        (GRAVITON, {}, [(32, 0), (32, 0)]),
        (HYBRID, {}, [(24, 0)]),
        (XEON, {"quota": 8}, [(4, 0), (4, 1)]),
        (XEON, {"quota": 1}, [(1, 0), (1, 1)]),
        (XEON, {"cpuset": [*range(32, 36), *range(96, 100)]}, [(4, 1)]),
        (XEON, {"cpuset": range(8)}, [(8, 0)]),  # one thread of each core
        (XEON, {"cpuset": range(2, 64)}, [(30, 0), (31, 1)]),  # two cores are the system's
        (XEON, {"cpuset": range(18, 34)}, [(8, 0), (8, 0, 1)]),  # 14 cores and 2
        (XEON, {"cpuset": [0, 64]}, [(1, 0), (1, 0), (1, 0)]),
        ([], {"cpuset": range(6)}, [(3, 0), (3, 0)]),  # a sandbox without sysfs
    ],
)
def test_ranks_divide_the_physical_cores_along_the_nodes(machine, nodes, limits, expected):
    machine(nodes, **limits)
    assert shares(len(expected)) == expected


def test_no_number_of_ranks_oversubscribes_the_machine_or_a_node(machine):
    machine(EPYC_NPS4)
    for count in 3, 5, 6, 8, 12:
        found = shares(count)
        assert 48 <= sum(threads for threads, *_ in found) <= 64
        for node in range(4):
            assert sum(threads for threads, *nodes in found if nodes == [node]) <= 16


def test_a_rank_may_run_on_both_threads_of_its_nodes_allowed_cores(machine):
    machine(XEON, cpuset=set(range(128)) - {32})
    assert place(2)[1].cpus == {*range(33, 64), *range(96, 128)}


def test_only_threads_that_outgrow_a_node_span_nodes(machine):
    machine(XEON)
    assert place(1)[0].spans_nodes
    assert not place(1, 32)[0].spans_nodes
    assert not place(2, 128)[0].spans_nodes


def test_requested_threads_override_cores_and_quota_up_to_the_logical_cpus(machine):
    machine(XEON, quota=8)
    assert shares(2, 96) == [(48, 0), (48, 1)]
    assert shares(1, 999) == [(128, 0, 1)]


@pytest.mark.parametrize(("text", "threads"), [("8", 8), (" 8 ", 8), ("4,2", 4), ("", None)])
def test_omp_num_threads_is_read_as_openmp_reads_it(monkeypatch, text, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert requested_threads() == threads


@pytest.mark.parametrize(("nodes", "several"), [(XEON, True), ([*HYBRID, (0, [])], False)])
def test_only_nodes_with_cpus_count_as_several(tmp_path, nodes, several):
    write_sysfs(tmp_path, nodes)
    assert topology.has_several_nodes(tmp_path) == several


@pytest.fixture
def on_two_nodes(tmp_path):
    """An environment in which Python sees two of this machine's CPUs as a node each."""
    write_sysfs(tmp_path, [(n, [str(cpu)]) for n, cpu in enumerate(TWO_CPUS)])
    (tmp_path / "sitecustomize.py").write_text(
        "from pathlib import Path\n"
        "from vlm_server.settings import topology\n"
        f"topology.usable_nodes.__defaults__ = (Path({str(tmp_path)!r}),)\n"
    )
    paths = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": ":".join(paths)}


@needs_two_cpus
def test_binding_moves_the_threads_that_already_run(on_two_nodes):
    program = """
import os, threading
from vlm_server.planning.placement import bind, place
(thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
bind(place(2)[1])
print([list(os.sched_getaffinity(each)) for each in (0, thread.native_id)])
"""
    masks = subprocess.check_output([sys.executable, "-c", program], env=on_two_nodes)
    assert json.loads(masks) == [TWO_CPUS[1:]] * 2


@needs_two_cpus
@pytest.mark.slow
def test_every_thread_of_a_served_rank_is_on_its_node_whatever_openmp_is_told(qwen, on_two_nodes):
    with serving(qwen, "-tp", 2, env=on_two_nodes | {"OMP_PROC_BIND": "true"}) as server:
        assert server.text(TEXT)
        for rank, process in enumerate(sorted(server.ranks, key=lambda each: each.cmdline())):
            masks = {frozenset(os.sched_getaffinity(each.id)) for each in process.threads()}
            assert masks == {frozenset([TWO_CPUS[rank]])}
            assert f"Rank {rank}: threads: 1, NUMA nodes: {rank}\n" in server.log


@needs_two_cpus
@pytest.mark.slow
def test_a_command_that_imports_torch_keeps_its_cores_for_the_ranks_that_it_starts():
    program = """
import contextlib, os, sys
from vlm_server.api.cli.main import main
sys.argv[1:], before = ["--version"], os.sched_getaffinity(0)
with contextlib.suppress(SystemExit):
    main()
import torch
assert os.sched_getaffinity(0) == before
"""
    subprocess.check_call(
        [sys.executable, "-c", program], env=os.environ | {"OMP_PROC_BIND": "true"}
    )
