"""The device that graphs are compiled for, and its compiler options."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Device = Literal["cpu", "cuda", "neuron"]
# How long a rank waits for another to compile a graph that both need, before it compiles it too.
COMPILE_LOCK_SECONDS = 24 * 3600


class TowerSetup(NamedTuple):
    """The data types and kernels of the decoder, or of the vision encoder."""

    dtype: str
    reduce_dtype: str | None = None
    nki_kernels: frozenset[str] = frozenset()  # the NKI kernels that are enabled on Trainium


# With binding on, importing torch confines the main thread to one core. Every thread and process
# that it starts afterwards inherits that core.
NO_OPENMP_BINDING = {"OMP_PROC_BIND": "false"}


@dataclass(frozen=True)
class Target:
    device: Device = "cpu"
    cpu_kernels: str = "auto"
    eager: bool = False  # run without CUDA graphs
    neuron_cores: int = 2  # physical NeuronCores in a rank's logical core
    compiler_flags: str = ""  # for Neuron's compiler
    cache: Path = Path()  # the folder that caches Neuron's compiled graphs, or the CPU's weights
    weight_cache_bytes: int = 0  # the bound on the CPU's cache of packed weights; 0 turns it off

    def environment(self, rank: int, world: int) -> dict[str, str]:
        """Returns the environment variables that a rank must set before it imports torch."""
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if self.device != "neuron":
            return loopback | NO_OPENMP_BINDING | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        return loopback | {
            "LOCAL_RANK": str(rank),
            "LOCAL_WORLD_SIZE": str(world),
            "NEURON_LOGICAL_NC_CONFIG": str(self.neuron_cores),
            "NEURON_CC_FLAGS": self.compiler_flags,
            "TORCH_NEURONX_NEFF_CACHE_DIR": str(self.cache / "neff"),
            "TORCH_NEURONX_NEFF_CACHE_LOCK_TIMEOUT": str(COMPILE_LOCK_SECONDS),
            "TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION": "1",
            "TORCH_NEURONX_DYNAMO_DISABLE_CPU_AUTOCOPY": "1",
        }
