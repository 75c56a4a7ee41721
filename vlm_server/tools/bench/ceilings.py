"""The limits of the device that a model runs on. Measuring them imports torch."""

from vlm_server.families.deployment import Deployment
from vlm_server.settings import hardware


def ceilings_of(deployment: Deployment) -> tuple[float, float] | None:
    """Bytes and operations a second, over all that the decoder runs on. Trainium's are unknown."""
    device, ranks = deployment.target.device, deployment.mesh.text
    if device == "cuda":
        hardware.require(device, ranks)
        from vlm_server.kernels.cuda.ceilings import measure_gpu_ceilings

        bandwidth, arithmetic = measure_gpu_ceilings()
        return bandwidth * ranks, arithmetic * ranks
    from vlm_server.kernels.cpu.ceilings import measure_ceilings

    return measure_ceilings() if device == "cpu" else None
