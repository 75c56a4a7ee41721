import logging
import os
import platform
import subprocess
from functools import cache
from pathlib import Path

import pytest

import gpu  # noqa: F401  (it must come before Triton does)

# isort: split
import checkpoints
from live import serving
from tools import SCRIPT
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.kernels.cpu import library
from vlm_server.settings.hardware import best_device
from vlm_server.types.errors import StartError

ROOT = Path(__file__).parent.parent
RUNNABLE = library.runnable_variants()
MACROS = ["-D__AVX512F__", "-D__AVX512VNNI__", "-D__AVX512BF16__", "-D__AMX_BF16__"]
EMULATED = {
    "avx512": MACROS[:1],
    "avx512_vnni": MACROS[:2],
    "avx512_bf16": MACROS[:3],
    "amx": MACROS,
}
if platform.machine() != "x86_64":  # the emulation builds on x86's own CPUID and prefetches
    EMULATED = {}

if best_device() != "cpu":  # only `make check-device` tests on an accelerator
    os.environ.setdefault("VLM_SERVER_DEVICE", "cpu")


def pytest_addoption(parser):
    parser.addoption("--variant", help="run only the tests of this variant of the CPU kernels")


def pytest_collection_modifyitems(config, items):
    if variant := config.getoption("variant"):
        cases = (item for item in items if "variant" in item.fixturenames)
        items[:] = [item for item in cases if item.callspec.params["variant"] == variant]


@pytest.fixture(autouse=True)
def _restore_log_levels():
    """A command that runs in this process sets levels, which would hide a later test's lines."""
    levels = {log: log.level for log in map(logging.getLogger, ["vlm_server", "vlm_server.api"])}
    yield
    for log, level in levels.items():
        log.setLevel(level)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return checkpoints.write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def qwen_thinking(tmp_path_factory):
    return checkpoints.write_qwen(tmp_path_factory.mktemp("thinking"), thinking=True, tied=True)


@pytest.fixture(scope="session")
def qwen_moe(tmp_path_factory):
    return checkpoints.write_qwen(tmp_path_factory.mktemp("moe"), moe=True)


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return checkpoints.write_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return checkpoints.write_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return checkpoints.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def smollm():
    """Real weights of a text model. Not every mirror of the hub has them."""
    try:
        Checkpoint.find(checkpoints.SMOLLM)
    except StartError as error:
        pytest.skip(str(error))
    return checkpoints.SMOLLM


@pytest.fixture(params=["qwen", "qwen_thinking", "smolvlm"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def server(qwen):
    with serving(qwen, "--served-model-name", "tiny", "also-tiny", "--max-model-len", 1024) as one:
        yield one


@pytest.fixture(scope="session")
def emulate(tmp_path_factory):
    @cache
    def build(variant):
        path = tmp_path_factory.mktemp(variant) / "kernels.so"
        flags = ["-std=c++20", "-O1", "-w", "-ffp-contract=off", "-shared", "-fPIC", "-pthread"]
        flags += ["-fvisibility=hidden"]  # or the variants would share their tables of kernels
        stand_ins = f"-I{ROOT}/tests/kernels/emulation"
        source = ROOT / "kernels/cpu/native/library.cpp"
        flags += [f"-DSOURCE_DIGEST={library.source_digest(source.parent)}"]
        subprocess.run(
            ["c++", *flags, stand_ins, *EMULATED[variant], source, "-o", path], check=True
        )
        return str(path)

    return build


@pytest.fixture(
    params=[
        *RUNNABLE,
        *(pytest.param(name, marks=pytest.mark.slow) for name in EMULATED if name not in RUNNABLE),
    ]
)
def variant(request, emulate, monkeypatch):
    """Each set of kernels that this processor runs. The slow tests emulate the others."""
    if request.param not in RUNNABLE:
        monkeypatch.setattr(library, "_path", lambda _: emulate(request.param))
        monkeypatch.setattr(library, "FEATURES_BY_VARIANT", {request.param: ()})
        monkeypatch.setattr(library, "_may_use_amx", lambda: True)
    return request.param


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server whose every answer is tools.SCRIPT."""
    folder = checkpoints.write_qwen(
        tmp_path_factory.mktemp("scripted"), thinking=True, script=SCRIPT
    )
    with serving(folder, "--served-model-name", "tiny", "--tool-call-parser", "hermes") as one:
        yield one


@pytest.fixture(scope="session")
def thinker(qwen_thinking):
    with serving(qwen_thinking) as one:
        yield one
