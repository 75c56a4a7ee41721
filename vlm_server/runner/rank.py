"""This process's place in the world, and its process groups."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from vlm_server.kernels.shard import Shard
from vlm_server.settings.mesh import Mesh

# A rank may wait for another that compiles. It is the front end that notices a hang.
PATIENCE = timedelta(days=1)


class Rank:
    def __init__(
        self, mesh: Mesh, index: int = 0, rendezvous_file: str = "", collectives: str | None = None
    ) -> None:
        """Returns once every rank has come. They meet through a file, so no port is opened."""
        self.mesh, self.index = mesh, index
        if collectives:
            meeting = f"file://{rendezvous_file}"
            dist.init_process_group(collectives, meeting, PATIENCE, mesh.world_size, index)
        self._groups = {
            degree: self._group(degree)
            for degree in sorted({mesh.text_tp_size, mesh.vision_tp_size})
        }
        # On Neuron a graph with a collective is one program for the world, which all must run.
        self.encodes_in_lockstep = (
            collectives == "neuron" and 1 < mesh.vision_tp_size < mesh.world_size
        )
        # And it would compile a broadcast for each size of image.
        through_host = collectives == "neuron" and mesh.vision_tp_size < mesh.world_size
        self._hosts = dist.new_group(timeout=PATIENCE, backend="gloo") if through_host else None

    def shard(self, degree: int, reduce_dtype: str | None) -> Shard:
        dtype = getattr(torch, reduce_dtype) if reduce_dtype else None
        return Shard(self.index % degree, degree, self._groups[degree], dtype)

    def spread(self, features: Tensor, encoder: int) -> None:
        """Overwrites `features` on every rank with the given encoder's."""
        source = encoder * self.mesh.vision_tp_size
        if self._hosts:
            on_host = features.cpu()
            dist.broadcast(on_host, source, self._hosts)
            features.copy_(on_host)
        elif self.mesh.vision_tp_size < self.mesh.world_size:
            dist.broadcast(features, source)

    def _group(self, size: int) -> dist.ProcessGroup | None:
        """Every rank must create every group, also those that it is not in."""
        if size == 1:
            return None
        firsts = range(0, self.mesh.world_size - size + 1, size)
        groups = {n: dist.new_group(list(range(n, n + size)), PATIENCE) for n in firsts}
        own: dist.ProcessGroup | None = groups.get(self.index // size * size)
        return own
