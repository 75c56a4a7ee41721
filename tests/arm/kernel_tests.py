"""Runs the kernels' tests for both ARM variants at once, under qemu. Arguments go to pytest."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qemu import ARM, PROCESSORS, on

ROOT = Path(__file__).resolve().parents[2]
FILES = "test_cpu_*.py", "test_recording.py", "test_recurrent.py", "test_sampling.py"
# These take many minutes under emulation. `-k ''` runs them too.
WITHOUT_SLOWEST = "not a_graph_in_slices and not (cached_attention_in_chunks and 48-)"


def run_tests(variant):
    tests = sorted(path for pattern in FILES for path in (ROOT / "tests/kernels").glob(pattern))
    env = on(PROCESSORS[variant])
    log = ARM / f"{variant}.log"
    print(f"Testing {variant}; the progress is in {log}", flush=True)
    options = "--quiet", f"--variant={variant}", "-k", WITHOUT_SLOWEST, *sys.argv[1:]
    command = ARM / "python", "-m", "pytest", *options, *tests
    with log.open("w") as file:
        status = subprocess.call(command, env=env, stdout=file, stderr=file)
    print(f"{variant}:\n{log.read_text()}", flush=True)
    return status


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        sys.exit(any(list(pool.map(run_tests, PROCESSORS))))
