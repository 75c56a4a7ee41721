"""Control groups' limits, from made-up trees."""

import os

import pytest

from rig import deploy, kv_bytes
from vlm_server.planning import memory_fit
from vlm_server.planning.memory import rank_memory
from vlm_server.settings import container
from vlm_server.types.errors import StartError

V1 = "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/"


def tree(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 5000, "cpu.max": "50000 100000"}),
        ("0::/pod/a", {"pod/memory.max": 5000, "pod/a/memory.max": "max", "pod/a/cpu.max": "9 10"}),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 5000,
                "cpu/cpu.cfs_quota_us": 9,
                "cpu/cpu.cfs_period_us": 9,
            },
        ),
    ],
)
def test_the_lowest_limit_on_the_way_up_counts(tmp_path, groups, files):
    root = tree(tmp_path, groups, files)
    assert (container.memory_bytes(root), container.cores(root)) == (5000, 1)


def test_without_limits_the_machines_count(tmp_path):
    files = {"memory/memory.limit_in_bytes": 2**63, "cpu.max": "max 100000"}
    root = tree(tmp_path, V1, files | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 9})
    assert (
        1 << 28 < container.memory_bytes(root) == container.memory_bytes(tmp_path / "none") < 2**50
    )
    assert container.cores(root) == len(os.sched_getaffinity(0))


def test_the_usual_pool_shrinks_to_fit_but_keeps_one_context(qwen, monkeypatch):
    def pages(memory):
        monkeypatch.setattr(container, "memory_bytes", lambda: memory_fit.RANK_BYTES + memory)
        return deploy(qwen).limits.usable_pages

    context = kv_bytes(qwen, 1024)
    assert pages(1000 * context) == 32 * 64
    activations = rank_memory(deploy(qwen), 0).activations
    assert 5 * 64 < pages(activations + 12 * context) < 10 * 64
    with pytest.raises(StartError, match=r"too little memory.*max_model_len"):
        pages(context)
