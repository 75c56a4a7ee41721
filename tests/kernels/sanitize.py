"""Runs the C++ kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer.

Arguments go to pytest. With `-m slow`, the variants that this processor lacks run emulated.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build/sanitize"
FLAGS = "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
TESTS = [f"kernels/test_cpu_{kind}.py" for kind in ("products", "attention", "ops", "tuning")]
TESTS += ["kernels/test_cpu_paged_attention.py"]
TESTS += ["kernels/test_sampling.py", "kernels/test_recording.py"]
TESTS += ["runner/test_same_bits.py", "runner/test_batches.py", "families/test_experts.py"]


def main():
    from vlm_server.kernels.cpu.library import runnable_variants

    os.chdir(ROOT)
    FOLDER.mkdir(parents=True, exist_ok=True)
    # First on the path, so that the tests' own emulated builds are sanitized too.
    compiler = FOLDER / "c++"
    compiler.write_text(f'#!/bin/sh\nexec "{shutil.which("c++")}" "$@" {FLAGS}\n')
    compiler.chmod(0o755)
    with mock.patch.dict(sys.modules, setuptools=mock.Mock()):
        build = runpy.run_path("setup.py")
    for variant in runnable_variants():
        print(f"Compiling {variant}", flush=True)
        flags = *build["COMMON"], *build["FLAGS_BY_VARIANT"][variant], "-shared", "-fPIC"
        source, target = build["NATIVE"] / "library.cpp", FOLDER / f"{variant}.so"
        subprocess.run([compiler, *flags, "-pthread", source, "-o", target], check=True)

    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = os.environ | {
        "PATH": f"{FOLDER}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch free little on their way out
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    command = [sys.executable, __file__]
    canary = subprocess.run([*command, "--canary"], env=env, capture_output=True, text=True)
    if "heap-buffer-overflow" not in canary.stderr:
        sys.exit(f"A read beyond a table went unnoticed:\n{canary.stderr}")
    print("A deliberate read beyond a table was caught", flush=True)
    sys.exit(subprocess.run([*command, "--tests", *sys.argv[1:]], env=env).returncode)


def instrument():
    """Moves every buffer to the heap: ASan has no red zones in mapped memory or the arena."""
    del os.environ["LD_PRELOAD"]
    import torch

    from vlm_server.kernels import memory

    memory.lazy_zeros = lambda *shape, dtype, huge_pages=False: torch.zeros(*shape, dtype=dtype)
    from vlm_server.kernels.cpu import library, packing, replay

    packing.SLAB_BYTES = 0
    library._path = lambda name: str(path) if (path := FOLDER / f"{name}.so").exists() else None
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


if __name__ == "__main__":
    if sys.argv[1:2] == ["--canary"]:
        instrument()
        read_beyond_a_table()
    elif sys.argv[1:2] == ["--tests"]:
        instrument()
        import pytest

        # A sanitizer writes its report and ends the process, so stderr must not be captured.
        sys.exit(
            pytest.main(["--capture=sys", *(f"tests/{name}" for name in TESTS), *sys.argv[2:]])
        )
    else:
        main()
