"""Refuses, in one line, what needs an operating system other than this one."""

import sys

from vlm_server.types.errors import StartError

USE_DOCKER = "use the `cpu` Docker image (docs/docker.md)"


def require_linux(task: str = "running a model") -> None:
    """Guards ranks and workers, which rely on Linux's signals, /proc and resource limits."""
    if sys.platform != "linux":
        raise StartError(f"{task} needs Linux: {USE_DOCKER}")


def refuse_windows(task: str) -> None:
    if sys.platform == "win32":
        raise StartError(f"{task} needs Linux or macOS: {USE_DOCKER}")
