"""What the settings come to on each device, with a stand-in for NVIDIA's driver."""

import ctypes
import json
import subprocess
import sysconfig

import pytest
import torch

from live import run
from neuron_configs import nxdi
from rig import settings_for
from vlm_server.planning.deployment import Deployment
from vlm_server.planning.memory import rank_memory
from vlm_server.planning.memory_fit import RUNTIME_BYTES
from vlm_server.settings import hardware
from vlm_server.settings.hardware import GpuInfo
from vlm_server.types.errors import StartError

DRIVER = """
#include <stdio.h>
int init_error;
int cuInit(unsigned flags) { return init_error; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetName(char *name, int size, int id) { snprintf(name, size, "X%d", id); return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = 7 + index; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)device << 33; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which - 66; return 0; }
"""
H100 = GpuInfo(80 << 30, 9)


@pytest.fixture
def machine(monkeypatch):
    def give(*gpus, torch_cuda=12, trainium=False):
        monkeypatch.setattr(hardware, "gpus", lambda: list(gpus))
        monkeypatch.setattr(hardware, "_torch_cuda_version", lambda: torch_cuda)
        monkeypatch.setattr(hardware, "_driver_cuda_version", lambda: 12)
        monkeypatch.setattr(hardware, "_has_trainium", lambda: trainium)

    return give


def resolve(model, weights=True, **settings):
    return Deployment.resolve(settings_for(model, **{"device": "auto"} | settings), weights)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    library = tmp_path / "libcuda.so"
    command = "c++", "-xc", "-shared", "-fPIC", "-o", library, "-"
    subprocess.run(command, input=DRIVER.encode(), check=True)
    loaded = ctypes.CDLL(library)
    monkeypatch.setattr(hardware, "_driver", lambda: loaded)
    return loaded


def test_the_driver_is_asked_for_each_gpu(driver):
    assert hardware.gpus() == [GpuInfo(56 << 30, 9, "X7"), GpuInfo(64 << 30, 9, "X8")]


def test_a_driver_that_is_older_than_torchs_cuda_is_refused(driver, monkeypatch):
    built_for = torch.version.cuda
    assert hardware._torch_cuda_version() == (built_for and int(float(built_for)))
    monkeypatch.setattr(hardware, "_torch_cuda_version", lambda: 12)
    hardware.require("cuda", 1)
    monkeypatch.setattr(hardware, "_torch_cuda_version", lambda: 13)
    with pytest.raises(StartError, match="built for CUDA 13, but NVIDIA's driver supports CUDA 12"):
        hardware.require("cuda", 1)


@pytest.mark.parametrize(("error", "is_named"), [(803, True), (hardware.NO_DEVICE, False)])
def test_a_driver_that_fails_is_named(driver, caplog, error, is_named):
    ctypes.c_int.in_dll(driver, "init_error").value = error
    assert hardware.best_device() == "cpu"
    assert (f"CUDA error {error}" in caplog.text) == is_named


def test_what_triton_needs_is_looked_for_before_the_model(machine, tmp_path, monkeypatch):
    def refusal():
        with pytest.raises(StartError) as refused:
            resolve(tmp_path / "no model", device="cuda")
        return str(refused.value)

    machine(H100)
    for variable in "CC", "CPATH", "C_INCLUDE_PATH":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert "install gcc, or set CC" in refusal()
    monkeypatch.setenv("CC", "my-cc")
    assert "CC is 'my-cc'" in refusal()
    (tmp_path / "my-cc").touch(0o755)
    assert f"Python.h, which is not in {tmp_path}" in refusal()
    (tmp_path / "Python.h").touch()
    hardware.require("cuda", 1)


def test_auto_takes_neuron_then_cuda_then_the_cpu(qwen, machine, caplog):
    machine(H100, trainium=True)
    assert resolve(qwen, weights=False).target.device == "neuron"
    machine(H100)
    assert resolve(qwen).target.device == "cuda"
    assert resolve(qwen, cpu_kernels="avx2").target.device == "cpu"
    machine()
    assert resolve(qwen).target.device == "cpu"
    assert not caplog.text
    machine(H100, torch_cuda=None)
    assert resolve(qwen).target.device == "cpu"
    assert "a build without CUDA" in caplog.text


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        ([], {}, "shows no GPU"),
        ([GpuInfo(16 << 30, 7)], {}, "before Ampere"),
        ([H100], {"tensor_parallel_size": 2}, "each of 2 ranks needs a GPU"),
        ([H100], {"gpu_memory_utilization": 0.02}, "gpu_memory_utilization allows 1.6"),
        ([H100], {"kv_cache_memory_bytes": 79 << 30}, "has 80.00 GiB; lower kv_cache_memory_bytes"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(qwen, machine, gpus, settings, message):
    machine(*gpus)
    with pytest.raises(StartError, match=message):
        resolve(qwen, device="cuda", **settings)


def test_trainium_without_its_sdk_does_not_become_the_cpu(qwen, machine):
    machine(trainium=True)
    with pytest.raises(StartError, match="torch-neuronx"):
        resolve(qwen)


def test_the_kv_cache_takes_what_the_share_of_the_smallest_gpu_leaves(qwen, machine):
    machine(H100, GpuInfo(8 << 30, 8))
    got = resolve(qwen, tensor_parallel_size=2, max_num_seqs=20_000, gpu_memory_utilization=0.5)
    held = rank_memory(got, 0)
    assert 0 <= (4 << 30) - RUNTIME_BYTES - sum(held) < held.kv_cache / got.limits.usable_pages
    assert resolve(qwen, max_num_seqs=2).limits.kv_cache_tokens == 2 * 1024


@pytest.mark.parametrize(
    ("device", "idle"),
    [
        ("cpu", "enforce_eager, optimization_level"),
        ("cuda", "optimization_level"),
        ("neuron", "enforce_eager, quantization"),
    ],
)
def test_each_device_names_the_settings_that_it_does_without(qwen, caplog, device, idle):
    trades = {"quantization": "int8", "kv_cache_dtype": "fp8"}
    got = resolve(qwen, False, device=device, enforce_eager=True, optimization_level=2, **trades)
    assert caplog.messages == [f"No effect on this device and model: {idle}"]
    assert (got.kv_dtype, bool(got.quantization)) == ("float8_e4m3fn", device != "neuron")
    assert got.limits.async_scheduling == (device != "cpu")


def test_a_setting_without_effect_is_named_also_when_it_is_zero_or_off(qwen, caplog):
    resolve(qwen, device="cpu", optimization_level=0, async_scheduling=False, enforce_eager=False)
    assert caplog.text.endswith(": optimization_level, async_scheduling\n")


def test_trainium_refuses_what_it_has_no_layout_for(qwen):
    with pytest.raises(StartError, match="powers of two, not 3"):
        resolve(qwen, False, device="neuron", world_size=3)
    with pytest.raises(StartError, match="1 or the world size, not 2"):
        resolve(qwen, False, device="neuron", world_size=4, tensor_parallel_size=2)
    with pytest.raises(StartError, match="logical_nc_config is 1 and 2"):
        resolve(qwen, False, device="neuron", additional_config=nxdi(text={"logical_nc_config": 1}))


def test_plan_gives_each_ops_kernel_without_the_sdk(qwen):
    config = json.dumps(nxdi(text={"attn_kernel_enabled": True}))
    shown = run("plan", qwen, "--device", "neuron", "--additional-config", config)
    assert "kernel_enabled" not in shown.stderr
    assert {
        "  prefill attention at 2048x2048 2048x4096 4096x4096: the NKI kernel",
        "  decode attention at 1x2048 1x4096: the NKI kernel",
        "  vision mlp at 1024 2048: the reference op, since it is switched off",
        "With each stage of the vision graphs, 16 graphs.",
    } <= set(shown.stdout.splitlines())
