"""Chooses the device, and decides which settings apply to it."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from vlm_server.settings import hardware
from vlm_server.settings.neuron import compiler_flags
from vlm_server.settings.neuron_keys import NxdiTower
from vlm_server.settings.settings import Settings
from vlm_server.settings.target import Device, Target, TowerSetup
from vlm_server.types.errors import StartError

NKI_SWITCHES = {
    "qkv": "qkv_kernel_enabled",
    "mlp": "mlp_kernel_enabled",
    "attention": "attn_kernel_enabled",
    "decode_attention": "attn_block_tkg_nki_kernel_enabled",  # the vision encoder has no such key
}
CORE_KEYS = "logical_nc_config", "logical_neuron_cores"
# Setting one of these logs a "no effect" warning, unless SUPPORTED lists it for the device.
IGNORED = (
    *("compiled_artifacts", "enforce_eager", "gpu_memory_utilization", "optimization_level"),
    *("async_scheduling", "ray_address", "data_parallel_size"),
)
SUPPORTED = {
    "cpu": (),
    "cuda": ("gpu_memory_utilization", "enforce_eager", "async_scheduling"),
    "neuron": (
        *("gpu_memory_utilization", "compiled_artifacts", "optimization_level", "activities"),
        "async_scheduling",
        *NKI_SWITCHES.values(),
        *CORE_KEYS,
    ),
}
# Settings that a device does not support. They are reset to their defaults there.
UNSUPPORTED = {
    "cpu": (),
    "cuda": ("cpu_kernels",),
    "neuron": ("quantization", "cpu_kernels"),
}


def choose_device(settings: Settings) -> Device:
    if settings.device != "auto":
        return settings.device
    return hardware.best_device() if settings.cpu_kernels == "auto" else "cpu"


def for_device(settings: Settings, device: Device, unused: list[str]) -> tuple[Settings, list[str]]:
    """Resets the settings that a device does not support, and names all that have no effect."""
    defaults = {
        name: Settings.model_fields[name].default for name in (*IGNORED, *UNSUPPORTED[device])
    }
    given = [name for name in defaults if getattr(settings, name) not in (None, defaults[name])]
    ignored = [
        name for name in (*given, *unused) if name.rpartition(".")[2] not in SUPPORTED[device]
    ]
    reset = {name: defaults[name] for name in UNSUPPORTED[device]}
    return settings.model_copy(update=reset), ignored


def target(settings: Settings, device: Device) -> Target:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vlm-server")
    if device != "neuron":
        plain = Target(device, settings.cpu_kernels, settings.enforce_eager)
        with contextlib.suppress(RuntimeError):  # a user without a home folder gets no cache
            cache = (caches / "weights").expanduser().absolute()
            return replace(plain, cache=cache, weight_cache_bytes=settings.weight_cache_bytes)
        return plain
    cache = Path(settings.compiled_artifacts or caches / "neuron").expanduser().absolute()
    return Target(
        device, neuron_cores=_cores(settings), compiler_flags=compiler_flags(settings), cache=cache
    )


def towers(settings: Settings) -> tuple[TowerSetup, TowerSetup]:
    """Returns the set-up of the decoder, and that of the vision encoder."""
    nxdi = settings.additional_config.override_neuron_config
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    vision_dtype = dtype if settings.vision_dtype == "auto" else settings.vision_dtype
    return (
        TowerSetup(dtype, settings.reduce_dtype, _switched_on(nxdi, nxdi.text_neuron_config)),
        TowerSetup(
            vision_dtype, settings.vision_reduce_dtype, _switched_on(nxdi.vision_neuron_config)
        ),
    )


def _switched_on(*groups: NxdiTower) -> frozenset[str]:
    """Returns the NKI kernels that none of these groups of keys switches off."""
    return frozenset(
        kernel
        for kernel, key in NKI_SWITCHES.items()
        if all(getattr(group, key, False) is not False for group in groups)
    )


def _cores(settings: Settings) -> int:
    nxdi = settings.additional_config.override_neuron_config
    groups = nxdi, nxdi.text_neuron_config, nxdi.vision_neuron_config
    given = {str(value) for group in groups for key in CORE_KEYS if (value := getattr(group, key))}
    given = given or {os.environ.get("NEURON_LOGICAL_NC_CONFIG") or "2"}
    if given not in ({"1"}, {"2"}):
        listed = " and ".join(sorted(given))
        raise StartError(f"logical_nc_config is {listed}, but must be 1 or 2, for both towers")
    return int(given.pop())
