"""Runs the C++ kernels' tests under sanitizers: `memory` (ASan and UBSan) or `threads` (TSan).

Further arguments go to pytest. With `-m slow`, the variants that this processor lacks run emulated.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]


class Sanitizer(NamedTuple):
    flags: str
    runtime: str
    report: str  # what it must say of the deliberate fault
    tests: tuple[str, ...]


THREAD_TESTS = (
    "kernels/test_cpu_threads.py",
    "kernels/test_cpu_paged_attention.py",
    "kernels/test_cpu_lora.py",
    "kernels/test_recurrent.py",
    "runner/test_threads.py",
    "families/test_experts.py",
)
SANITIZERS = {
    "memory": Sanitizer(
        "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
        "libasan.so",
        "heap-buffer-overflow",
        (
            *THREAD_TESTS,
            *(f"kernels/test_cpu_{kind}.py" for kind in ("products", "attention", "ops", "tuning")),
            *(f"kernels/test_cpu_{kind}.py" for kind in ("stored_weights", "elementwise")),
            *(f"kernels/test_{kind}.py" for kind in ("sampling", "recording")),
            "kernels/test_cpu_fused_products.py",
            "runner/test_same_bits.py",
            "runner/test_batches.py",
        ),
    ),
    "threads": Sanitizer("-fsanitize=thread", "libtsan.so", "data race", THREAD_TESTS),
}


def main(kind, *arguments):
    from vlm_server.kernels.cpu.library import runnable_variants

    os.chdir(ROOT)
    sanitizer, folder = SANITIZERS[kind], folder_of(kind)
    folder.mkdir(parents=True, exist_ok=True)
    # First on the path, so that the tests' own emulated builds are sanitized too.
    compiler = folder / "c++"
    compiler.write_text(f'#!/bin/sh\nexec "{shutil.which("c++")}" "$@" -O1 -g1 {sanitizer.flags}\n')
    compiler.chmod(0o755)
    with mock.patch.dict(sys.modules, setuptools=mock.Mock()):
        build = runpy.run_path("setup.py")
    for variant in runnable_variants():
        print(f"Compiling {variant}", flush=True)
        flags = *build["COMMON"], *build["FLAGS_BY_VARIANT"][variant], "-shared", "-fPIC"
        source, target = build["NATIVE"] / "library.cpp", folder / f"{variant}.so"
        subprocess.run([compiler, *flags, "-pthread", source, "-o", target], check=True)

    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in (sanitizer.runtime, "libstdc++.so")
    ]
    env = os.environ | {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch free little on their way out
        "UBSAN_OPTIONS": "print_stacktrace=1",
        # TSan cannot see how uninstrumented libraries synchronize, so it must not judge them.
        "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, __file__, kind]
    canary = subprocess.run([*command, "--canary"], env=env, capture_output=True, text=True)
    if sanitizer.report not in canary.stderr or "native/" not in canary.stderr:
        sys.exit(f"A deliberate {sanitizer.report} went unnoticed:\n{canary.stderr}")
    print(f"A deliberate {sanitizer.report} was caught", flush=True)
    sys.exit(subprocess.run([*command, "--tests", *arguments], env=env).returncode)


def folder_of(kind):
    return ROOT / "build/sanitize" / kind


def instrument(kind):
    """Moves every buffer to the heap: ASan has no red zones in mapped memory or the arena."""
    del os.environ["LD_PRELOAD"]
    import torch

    from vlm_server.kernels import memory

    memory.lazy_zeros = lambda *shape, dtype, huge_pages=False: torch.zeros(*shape, dtype=dtype)
    from vlm_server.kernels.cpu import layout, library, replay

    layout.SLAB_BYTES, folder = 0, folder_of(kind)
    library._path = lambda name: str(path) if (path := folder / f"{name}.so").exists() else None
    bind = replay.NativeGraph._bind

    def bind_apart(graph, *arguments):
        results, recording = bind(graph, *arguments), graph._recording
        apart = vars(graph).setdefault("apart", {})
        for record, column, base, _ in graph._pointers.T:
            if base == -1:
                buffer = recording.calls[record].fields[column - replay.FIRST_FIELD].buffer
                if buffer not in apart:
                    apart[buffer] = torch.zeros(recording.sizes[buffer], dtype=torch.uint8)
                graph._records[record, column] = apart[buffer].data_ptr()
        return results

    replay.NativeGraph._bind = bind_apart


def read_beyond_a_table():
    import torch

    from vlm_server.kernels.cpu.backend import CpuBackend
    from vlm_server.kernels.cpu.library import runnable_variants
    from vlm_server.kernels.layers import FloatWeights

    ops = CpuBackend(runnable_variants()[0], 1)
    table = ops.pack_linear(FloatWeights(torch.ones(32, 32).bfloat16()))
    inputs = torch.tensor([[32]], dtype=torch.int32), torch.ones(1, 1)
    ops.compile(lambda ids, shares: ops.embed(table, ids, shares, None), *inputs)(*inputs)


def store_two_rows_in_one_slot():
    import torch

    from vlm_server.kernels.cpu.backend import CpuBackend
    from vlm_server.kernels.cpu.library import runnable_variants

    ops = CpuBackend(runnable_variants()[0], 2)
    cache, slots = ops.new_kv_cache(1, 1, 16, 64, ops.dtype), torch.ones(32, dtype=torch.int32)
    inputs = torch.ones(32, 3 * 64), None, torch.ones(32, 64), cache, slots
    graph = ops.compile(ops.rotate_and_cache, *inputs)
    for _ in range(1000):  # until the second thread is awake in time to take a row
        graph(*inputs)


if __name__ == "__main__":
    kind, *arguments = sys.argv[1:]
    if arguments[:1] == ["--canary"]:
        instrument(kind)
        read_beyond_a_table() if kind == "memory" else store_two_rows_in_one_slot()
    elif arguments[:1] == ["--tests"]:
        instrument(kind)
        import pytest

        tests = (f"tests/{name}" for name in SANITIZERS[kind].tests)
        # A sanitizer writes its report and ends the process, so stderr must not be captured.
        sys.exit(pytest.main(["--capture=sys", *tests, *arguments[1:]]))
    else:
        main(kind, *arguments)
