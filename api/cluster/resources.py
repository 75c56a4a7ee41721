"""Computes the Ray resources that each replica requests."""

from vlm_server.planning import sizing
from vlm_server.settings import devices
from vlm_server.settings.neuron import translate
from vlm_server.settings.settings import Settings
from vlm_server.settings.target import Device

RESOURCES: dict[Device, str] = {"neuron": "neuron_cores", "cuda": "GPU", "cpu": "CPU"}

Resources = dict[str, float]


def device_for(settings: Settings, nodes: list[Resources]) -> Device:
    """Chooses the device. On a cluster, `auto` follows the nodes' resources."""
    if settings.ray_address and settings.device == settings.cpu_kernels == "auto":
        offered = {name for node in nodes for name in node}
        return next((device for device, name in RESOURCES.items() if name in offered), "cpu")
    return devices.choose_device(settings)


def resources_for(settings: Settings, device: Device, nodes: list[Resources]) -> Resources:
    """Requests one device and one CPU for each rank. CPU replicas divide all cores equally."""
    ranks = sizing.world_size(translate(settings)[0])
    needs: Resources = {"CPU": ranks, RESOURCES[device]: ranks}
    while (
        device == "cpu"
        and capacity({"CPU": needs["CPU"] + 1}, nodes) >= settings.data_parallel_size
    ):
        needs["CPU"] += 1
    return needs


def threads_for(assigned: Resources, node: Resources, physical_cores: int) -> int:
    """Converts a replica's part of its node's CPUs, which Ray counts with SMT, into threads."""
    return max(1, int(min(assigned["CPU"], physical_cores * assigned["CPU"] / node["CPU"])))


def capacity(needs: Resources, nodes: list[Resources]) -> int:
    """Returns how many replicas fit on the nodes. A replica cannot span two nodes."""
    return sum(int(min(node.get(name, 0) // n for name, n in needs.items())) for node in nodes)
