"""All that serving asks of CUDA's runtime: streams, copies and graph capture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Gpu:
    def __init__(self, index: int, eager: bool = False) -> None:
        self.device, self._eager = torch.device("cuda", index), eager
        torch.cuda.set_device(index)
        # The default stream cannot be captured. With one for all work, its order is the only one.
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """All captures share their memory, so nothing that `work` allocates may outlive it."""
        if self._eager:
            return work
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on polling during a capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def upload(self, placed: Tensor, host: Tensor) -> None:
        """torch keeps the pinned copy until the transfer is over, and the host does not wait."""
        placed.copy_(host.pin_memory(), non_blocking=True)

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        arrived = self._stream.record_event()

        def values() -> list[Any]:
            arrived.synchronize()
            return [copy.tolist() for copy in copies]

        return values
