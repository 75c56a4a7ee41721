"""Creates a rank's runner on its device, and imports only that device's packages."""

import itertools
import logging
from collections.abc import Callable
from functools import cache
from typing import NoReturn

import torch
from tqdm import tqdm

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.choice import choose_backend
from vlm_server.planning.deployment import Deployment
from vlm_server.planning.memory_fit import require_free_memory
from vlm_server.planning.nki import kernel_choices, nki_limits
from vlm_server.planning.placement import Placement, bind, place, requested_threads
from vlm_server.runner.rank import Rank
from vlm_server.runner.runner import Runner

log = logging.getLogger("vlm_server.engine")


MakeRunner = Callable[[Deployment, Rank, Backend, Backend], Runner]


def load(
    deployment: Deployment, index: int, rendezvous_file: str, make: MakeRunner = Runner
) -> Runner:
    placements = place(deployment.mesh.world_size, requested_threads())
    placement = placements[index]
    if deployment.target.device == "cpu":
        bind(placement)  # first, so that the weights and the threads start on the rank's nodes
    torch.set_num_threads(placement.threads)
    on_device = {"cpu": _on_cpu, "cuda": _on_cuda, "neuron": _on_neuron}[deployment.target.device]
    runner = on_device(deployment, index, rendezvous_file, make)
    if not index:
        # Only rank 0 logs, and only now, so that a failed start prints just its cause.
        for rank, each in enumerate(placements if deployment.target.device == "cpu" else ()):
            _log_placement(each, rank)
        _log_setup(deployment, runner)
    return runner


def _on_cpu(deployment: Deployment, index: int, rendezvous_file: str, make: MakeRunner) -> Runner:
    mesh = deployment.mesh
    rank = Rank(mesh, index, rendezvous_file, "gloo" if mesh.world_size > 1 else None)
    backend = cache(lambda dtype: choose_backend(dtype, deployment.target.cpu_kernels))
    runner = make(deployment, rank, *(backend(tower.dtype) for tower in deployment.towers))
    if all(backend.has_thread_pool for backend in runner.backends):
        torch.set_num_threads(1)  # torch's idle threads would spin on the kernels' cores
    return runner


def _on_cuda(deployment: Deployment, index: int, rendezvous_file: str, make: MakeRunner) -> Runner:
    from vlm_server.kernels.cuda.backend import CudaBackend
    from vlm_server.kernels.cuda.gpu import Gpu

    mesh, gpu = deployment.mesh, Gpu(index, deployment.target.eager)
    require_free_memory(deployment, index, gpu.free_bytes())
    rank = Rank(mesh, index, rendezvous_file, "nccl" if mesh.world_size > 1 else None)
    with _progress(deployment.graph_count(padded=False), index) as bar:
        dtypes = (getattr(torch, tower.dtype) for tower in deployment.towers)
        return make(deployment, rank, *(CudaBackend(dtype, gpu, bar.update) for dtype in dtypes))


def _on_neuron(
    deployment: Deployment, index: int, rendezvous_file: str, make: MakeRunner
) -> Runner:
    from torch_neuronx.utils import get_platform_target

    from vlm_server.kernels.neuron.backend import NeuronBackend
    from vlm_server.runner.manifest import Manifest

    # Joining a process group assigns the rank its NeuronCore, so even a single rank joins first.
    rank = Rank(deployment.mesh, index, rendezvous_file, "neuron")
    manifest = None if index else Manifest(deployment, get_platform_target())
    if manifest:
        for choice in kernel_choices(deployment):
            log.info("%s", choice)
        manifest.announce()
    total, numbers = deployment.graph_count(padded=True), itertools.count(1)
    with _progress(total, index) as bar:

        def on_graph() -> None:
            bar.update()
            if bar.disable and not index:
                log.info("Graph %d of %d is ready", next(numbers), total)

        limits = (nki_limits(deployment, tower) for tower in deployment.towers)
        runner = make(deployment, rank, *(NeuronBackend(each, on_graph) for each in limits))
    if manifest:
        manifest.save()
    return runner


def _progress(graphs: int, rank: int) -> "tqdm[NoReturn]":
    """Creates a progress bar that shows only on rank 0, and only on a terminal."""
    return tqdm(desc="Compiling", total=graphs, unit=" graphs", disable=True if rank else None)


def _log_placement(placement: Placement, rank: int) -> None:
    nodes = ", ".join(str(node.number) for node in placement.nodes)
    log.info("Rank %d: threads: %d, NUMA nodes: %s", rank, placement.threads, nodes)
    if placement.spans_nodes and not rank:
        log.info(
            "Rank 0 reads memory across NUMA nodes. It may be faster to give each node a rank, "
            "with --data-parallel-size for many users or --tensor-parallel-size for one"
        )


def _log_setup(deployment: Deployment, runner: Runner) -> None:
    mesh, limits, (text, vision) = deployment.mesh, deployment.limits, runner.backends
    decoder = mesh.text_tp_size, deployment.text.dtype, text.name
    log.info("Decoder: tensor-parallel size %d, %s, on %s", *decoder)
    if deployment.architecture.vision:
        facts = mesh.num_encoders, mesh.vision_tp_size, deployment.vision.dtype, vision.name
        log.info("Vision encoders: %d of tensor-parallel size %d, %s, on %s", *facts)
    for kind, shapes in deployment.graphs(text.pads_context).items():
        if shapes:
            log.info("%s: %s", kind, " ".join(shapes))
    log.info("KV cache: %d pages of %d tokens", limits.usable_pages, limits.page_size)
    if len(limits.cache_groups) > 1:
        pools = (f"{group.spec.name} {group.num_pages - 1}" for group in limits.cache_groups)
        log.info("Pages or slots in each pool: %s", ", ".join(pools))
