"""A stand-in for AWS's package. Its device is the CPU, and its compiler runs what Dynamo traced."""

import os

import torch
import torch.distributed as dist

from vlm_server.kernels import neuron

neuron.DEVICE = "cpu"
ON_THE_HOST = ("sort", "argsort", "argmax", "argmin", "multinomial", "nonzero")
_fallen_back = []


def lower(graph, inputs):
    """Compiles a traced graph. Tests replace this function to inspect the graphs."""
    return graph


@torch._dynamo.register_backend(name="neuron")
def _compile(graph, inputs):
    assert all(torch.is_tensor(x) and x.is_contiguous() and x.itemsize < 8 for x in inputs)
    names = (getattr(node.target, "__name__", node.target) for node in graph.graph.nodes)
    _fallen_back.extend(f"aten::{name}" for name in names if name in ON_THE_HOST)
    run, size = lower(graph, inputs), sum(x.numel() for x in inputs)
    if "all_reduce" not in graph.code or dist.get_backend() != "neuron":
        return run

    def with_the_whole_world(*inputs):
        dist.all_reduce(sizes := torch.tensor([size]))
        assert sizes == size * dist.get_world_size()
        return run(*inputs)

    return with_the_whole_world


def _process_group(store, rank, size, timeout):
    assert os.environ["TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION"] == "1"
    if not dist.is_initialized():
        assert (os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]) == (str(rank), str(size))
    return dist.ProcessGroupGloo(store, rank, size, timeout)


dist.Backend.register_backend("neuron", _process_group, devices=["cpu"])


def wrap_nki(kernel):
    """Returns the kernel's launchers, indexed by the number of cores."""
    return {1: kernel.on(1), 2: kernel.on(2)}


def synchronize():
    pass


def get_fallback_ops():
    return _fallen_back


def clear_op_tracking():
    _fallen_back.clear()
