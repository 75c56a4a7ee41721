"""The device that graphs are compiled for, and how."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Device = Literal["cpu", "cuda", "neuron"]


class TowerSetup(NamedTuple):
    dtype: str
    reduce_dtype: str | None = None
    nki_kernels: frozenset[str] = frozenset()  # those that are switched on, for Trainium


@dataclass(frozen=True)
class Target:
    device: Device = "cpu"
    cpu_kernels: str = "auto"
    eager: bool = False  # no CUDA graphs
    neuron_cores: int = 2  # physical ones in a rank's logical core
    compiler_flags: str = ""  # Neuron's
    cache: Path = Path()  # of Neuron's compiled graphs

    def environment(self, rank: int, world: int) -> dict[str, str]:
        """What a rank must set before it imports torch."""
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if self.device != "neuron":
            return loopback | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        return loopback | {
            "LOCAL_RANK": str(rank),
            "LOCAL_WORLD_SIZE": str(world),
            "NEURON_LOGICAL_NC_CONFIG": str(self.neuron_cores),
            "NEURON_CC_FLAGS": self.compiler_flags,
            "TORCH_NEURONX_NEFF_CACHE_DIR": str(self.cache / "neff"),
            "TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION": "1",
            "TORCH_NEURONX_DYNAMO_DISABLE_CPU_AUTOCOPY": "1",
        }
