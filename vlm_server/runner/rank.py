"""This process's place in the world, and its process groups."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

from vlm_server.kernels.shard import Shard
from vlm_server.settings.mesh import Mesh


class Rank:
    def __init__(self, mesh: Mesh, index: int = 0, meeting_file: str = "") -> None:
        """Returns once every rank has come. They meet through a file, so no port is opened."""
        self.mesh, self.index = mesh, index
        if mesh.world > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group(
                "gloo", f"file://{meeting_file}", rank=index, world_size=mesh.world
            )
        self._groups = {degree: self._group(degree) for degree in sorted({mesh.text, mesh.vision})}

    def shard(self, degree: int, reduce_dtype: str | None) -> Shard:
        dtype = getattr(torch, reduce_dtype) if reduce_dtype else None
        return Shard(self.index % degree, degree, self._groups[degree], dtype)

    def spread(self, features: Tensor, encoder: int) -> None:
        """Overwrites `features` on every rank with the given encoder's."""
        if self.mesh.vision < self.mesh.world:
            dist.broadcast(features, src=encoder * self.mesh.vision)

    def _group(self, size: int) -> dist.ProcessGroup | None:
        """Every rank must create every group, also those that it is not in."""
        if size == 1:
            return None
        firsts = range(0, self.mesh.world - size + 1, size)
        groups = {first: dist.new_group(list(range(first, first + size))) for first in firsts}
        own: dist.ProcessGroup | None = groups.get(self.index // size * size)
        return own
