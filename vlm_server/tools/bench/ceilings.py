"""Measures the peak memory bandwidth and arithmetic rate of the model's device."""

from vlm_server.planning.deployment import Deployment
from vlm_server.planning.placement import place, requested_threads
from vlm_server.settings import hardware


def ceilings_of(deployment: Deployment) -> tuple[float, float] | None:
    """Returns bytes and operations per second over the decoder's ranks, or None on Trainium."""
    device, ranks = deployment.target.device, deployment.mesh.text_tp_size
    if device == "cuda":
        hardware.require(device, ranks)
        from vlm_server.kernels.cuda.ceilings import measure_gpu_ceilings

        bandwidth, arithmetic = measure_gpu_ceilings()
        return bandwidth * ranks, arithmetic * ranks
    if device == "neuron":
        return None
    import torch

    from vlm_server.kernels.cpu.ceilings import measure_ceilings

    torch.set_num_threads(place(1, requested_threads())[0].threads)  # all the ranks' threads
    return measure_ceilings()
