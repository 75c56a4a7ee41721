"""Unpacks an aarch64 Python and its packages on an x86 Debian machine, to be run by qemu.

It needs no root, and installs nothing outside its folder.
"""

import argparse
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEBIAN_PACKAGES = "python3", "libstdc++6"
# Every wheel tag that Debian 12's glibc 2.36 can run. pip does not infer the older ones.
PLATFORMS = [f"manylinux_2_{minor}_aarch64" for minor in range(36, 16, -1)]
PLATFORMS += ["manylinux2014_aarch64"]
# Prefixes of requirements in the `dev` extra. The `>` leaves out pytest-xdist.
TEST_PACKAGES = "pytest>", "psutil", "transformers"
# pip would choose torch's dependencies for this machine, and so take CUDA's libraries.
TORCH_NEEDS = "filelock", "fsspec", "networkx", "sympy"
# `-0` makes this script `sys.executable`, so that child processes are emulated too.
PYTHON = """#!/bin/sh
export PYTHONHOME="{folder}/root/usr" PYTHONPATH="{folder}/packages:{project}"
exec qemu-aarch64 -L "{folder}/root" -0 "$0" "{folder}/root/usr/bin/python3" "$@"
"""
SERVER = """#!/bin/sh
exec "{folder}/python" -m vlm_server.api.cli.main "$@"
"""


def unpack_python(folder):
    state = folder / "apt"
    for name in "lists/partial", "archives/partial":
        (state / name).mkdir(parents=True, exist_ok=True)
    # An empty status file says that no package is installed. apt puts its locks beside that file.
    (status := state / "status").touch()
    options = {"APT::Architecture": "arm64", "APT::Architectures": "arm64"}
    options |= {"Dir::State": state, "Dir::Cache": state, "Dir::State::status": status}
    apt = ["apt-get", "--quiet=2", *(f"--option={key}={value}" for key, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    download = "install", "--download-only", "--no-install-recommends", *DEBIAN_PACKAGES
    subprocess.run([*apt, *download], check=True)
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, folder / "root"], check=True)
    # Bytecode is the same on every processor, and compiling it under emulation is slow.
    subprocess.run([sys.executable, "-m", "compileall", "-qq", folder / "root/usr/lib"])


def requirements():
    """Lists what the build, the `cpu` image and the tests need, except torch."""
    tables = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = tables["project"]["optional-dependencies"]
    wanted = [*tables["build-system"]["requires"], *tables["project"]["dependencies"]]
    wanted += [*extras["client"], *extras["pdf"], *extras["video"]]
    wanted += [each for each in extras["dev"] if each.startswith(TEST_PACKAGES)]
    return [*TORCH_NEEDS, *(each for each in wanted if not each.startswith("torch"))]


def install_packages(folder, torch):
    version = (folder / "root/usr/bin/python3").readlink().name.removeprefix("python")
    target = "--target", folder / "packages", "--python-version", version, "--only-binary=:all:"
    platforms = (f"--platform={name}" for name in PLATFORMS)
    command = sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", *target, *platforms
    subprocess.run([*command, *requirements()], check=True)
    subprocess.run([*command, "--no-deps", f"torch=={torch}"], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--torch", required=True, help="torch's version")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    unpack_python(folder)
    install_packages(folder, arguments.torch)
    for name, script in ("vlm-server", SERVER), ("python", PYTHON):
        (folder / name).write_text(script.format(folder=folder, project=ROOT))
        (folder / name).chmod(0o755)


if __name__ == "__main__":
    main()
