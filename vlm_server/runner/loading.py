"""Sets a rank up on its device."""

import logging
from functools import cache

import torch

from vlm_server.families.deployment import Deployment
from vlm_server.kernels.choice import choose_backend
from vlm_server.runner.rank import Rank
from vlm_server.runner.runner import Runner

log = logging.getLogger("vlm_server.engine")


def load(deployment: Deployment, index: int, meeting_file: str) -> Runner:
    torch.set_num_threads(max(1, torch.get_num_threads() // deployment.mesh.world))
    runner = _on_cpu(deployment, index, meeting_file)
    if not index:
        _describe(deployment, runner)
    return runner


def _on_cpu(deployment: Deployment, index: int, meeting_file: str) -> Runner:
    mesh = deployment.mesh
    rank = Rank(mesh, index, meeting_file, "gloo" if mesh.world > 1 else None)
    backend = cache(lambda dtype: choose_backend(dtype, deployment.target.cpu_kernels))
    runner = Runner(
        deployment, rank, *(backend(t.dtype) for t in (deployment.text, deployment.vision))
    )
    if all(backend.has_own_threads for backend in runner.backends):
        torch.set_num_threads(1)  # torch's idle threads would spin on the kernels' cores
    return runner


def _describe(deployment: Deployment, runner: Runner) -> None:
    mesh, limits, (text, vision) = deployment.mesh, deployment.limits, runner.backends
    log.info("Decoder: degree %d, %s, on %s", mesh.text, deployment.text.dtype, text.name)
    if deployment.architecture.vision:
        facts = mesh.encoders, mesh.vision, deployment.vision.dtype, vision.name
        log.info("Vision encoders: %d of degree %d, %s, on %s", *facts)
    for kind, shapes in deployment.buckets.graphs(text.pads_context).items():
        if shapes:
            log.info("%s: %s", kind, " ".join(shapes))
    log.info("KV cache: %d pages of %d tokens", limits.pages - 1, limits.page_size)
