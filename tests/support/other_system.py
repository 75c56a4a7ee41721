"""A program that imitates macOS or Windows, runs commands there, and prints their outcomes.

Its arguments are a value of `sys.platform`, and a JSON list of command lines. The lines `LLM MODEL`
and `Client URL` use the Python classes.
"""

import contextlib
import importlib
import io
import json
import sys
from pathlib import Path

# These choose their own code by platform, so they are imported before it changes.
LIBRARIES = "asyncio aiohttp numpy openai pydantic_settings huggingface_hub.constants tqdm"
LINUX_ONLY = {
    "fcntl": "F_SETSIG",
    "mmap": "MADV_HUGEPAGE",
    "os": "sched_getaffinity sched_setaffinity memfd_create posix_fadvise",
    "resource": "prlimit",
    "socket": "TCP_USER_TIMEOUT TCP_KEEPIDLE",
}
UNIX_ONLY = {
    "mmap": "MAP_PRIVATE",
    "os": "sysconf geteuid pread preadv setpriority O_ASYNC",
    "select": "poll",
    "signal": "SIGKILL SIGHUP SIGQUIT SIGSTOP",
    "socket": "send_fds recv_fds",
}
KERNELS = Path(__file__).parents[2] / "kernels/cpu"
UNIX_MODULES = "fcntl", "resource", "readline"


def become(platform):
    for name in LIBRARIES.split():
        importlib.import_module(name)
    is_windows = platform == "win32"
    for module, names in [*LINUX_ONLY.items(), *(UNIX_ONLY.items() if is_windows else ())]:
        for name in names.split():
            delattr(importlib.import_module(module), name)
    sys.modules.update(dict.fromkeys(["uvloop", *(UNIX_MODULES if is_windows else ())]))
    for library in KERNELS.glob("*.so"):  # they are built only on Linux
        sys.modules[f"vlm_server.kernels.cpu.{library.name.partition('.')[0]}"] = None
    sys.platform = platform


def run(words):
    import vlm_server
    from vlm_server.api.cli.main import main
    from vlm_server.types.errors import StartError

    sys.argv[1:] = words
    try:
        if words[0] == "LLM":
            vlm_server.LLM(words[1])
        elif words[0] == "Client":
            print(vlm_server.Client(words[1]).ask("Well?", max_tokens=2))
        else:
            main()
    except SystemExit as leaving:
        return leaving.code or None
    except StartError as error:
        return str(error)


if __name__ == "__main__":
    platform, lines, outcomes = sys.argv[1], json.loads(sys.argv[2]), []
    if platform == "darwin" and any(words[0] == "plan" and "--json" in words for words in lines):
        importlib.import_module("torch")
    become(platform)
    for words in lines:
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as output:
            refusal = run(words)
        output.seek(0)
        outcomes.append([refusal, output.read()])
    print(json.dumps(outcomes))
