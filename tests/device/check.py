"""Checks this machine's accelerator, and writes a report to attach to a bug."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from vlm_server.settings import hardware
from vlm_server.types.errors import StartError

TESTS = Path(__file__).parents[1]
PACKAGES = "vlm-server", "torch", "triton", "torch-neuronx", "neuronx-cc", "nki", "transformers"
PYTEST = (
    sys.executable,
    "-m",
    "pytest",
    "-v",
    "-rsf",
    "--tb=short",
    "--capture=tee-sys",
    "--no-header",
)
BENCH = sys.executable, "-m", "vlm_server.api.cli.main", "bench"
TIMEOUT_SECONDS = 6 * 3600  # for a step, with Neuron's compiler


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "neuron", "cpu"],
        help="The device to check. Default: the one found.",
    )
    parser.add_argument(
        "--model", help="The model to benchmark. Default: a small one with random weights."
    )
    parser.add_argument("--report", type=Path, default="device-report.md")
    arguments, settings = parser.parse_known_args()  # other flags are the timed server's
    device = arguments.device or hardware.best_device()
    if device == "cpu" and not arguments.device:
        sys.exit('No accelerator was found. ARGS="--device cpu" runs the same checks on the CPU.')
    try:
        hardware.require(device, ranks=1)
    except StartError as error:
        sys.exit(str(error))
    os.environ |= {"VLM_SERVER_DEVICE": device, "TQDM_DISABLE": "1"}

    results, sections = {}, [machine(device)]
    with tempfile.TemporaryDirectory() as folder:
        for title, command in steps(device, arguments.model, Path(folder), settings):
            print(f"{title} ...", end=" ", flush=True)
            results[title], output = run(command)
            print(results[title])
            sections.append(f"## {title}\n\n```\n{output.strip()}\n```")
            summary = "\n".join(f"- {title}: {result}" for title, result in results.items())
            text = "\n\n".join([f"# vlm-server on {device}", summary, *sections])
            arguments.report.write_text(text + "\n")
    print(f"The report is in {arguments.report}")
    sys.exit(not all(result.startswith("passed") for result in results.values()))


def steps(device, model, folder, settings):
    if device == "cuda":
        yield "Kernels", [*PYTEST, TESTS / "kernels/test_cuda_ops.py"]
    yield "Parity, batching and tensor parallelism", [*PYTEST, TESTS / "device/on_device.py"]
    if not model:
        sys.path.append(str(TESTS / "support"))
        from checkpoints import write_small_8b

        model, settings = write_small_8b(folder), ["--max-model-len", 1024, *settings]
    yield "Speed with a picture", [*BENCH, model, *settings, "--num-prompts", 3]
    crowds = "--workload", "text", "--max-concurrency", 1, 32
    yield "Speed for 1 and 32 users", [*BENCH, model, *settings, *crowds]


def run(command):
    """Runs a command, and returns its verdict and its output."""
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            ended = subprocess.run(
                map(str, command), stdout=log, stderr=log, timeout=TIMEOUT_SECONDS
            )
            result = "FAILED" if ended.returncode else "passed"
        except subprocess.TimeoutExpired:
            result = "HUNG"
        log.seek(0)
        return f"{result} in {time.monotonic() - began:.0f} s", log.read()


def machine(device):
    installed = {
        each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()
    }
    lines = [f"{platform.platform()}, Python {platform.python_version()}"]
    lines += [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    if lister := shutil.which(
        {"cuda": "nvidia-smi", "neuron": "neuron-ls", "cpu": "lscpu"}[device]
    ):
        lines.append(run([lister])[1].strip())
    return "## Machine\n\n```\n{}\n```".format("\n".join(lines))


if __name__ == "__main__":
    main()
