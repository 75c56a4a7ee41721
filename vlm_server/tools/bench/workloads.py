"""The benchmark's workloads and load levels."""

from typing import NamedTuple


class Workload(NamedTuple):
    input_len: int
    output_len: int
    image_size: tuple[int, int] | None = None
    image_every: int = 1  # one conversation in this many starts with an image
    turns: int = 1
    concurrency: int = 1  # the default, used when no load is given


class Load(NamedTuple):
    """A load level: either a fixed concurrency or a rate of new conversations per second."""

    num_prompts: int
    max_concurrency: int | None = None
    request_rate: float | None = None

    @property
    def label(self) -> str:
        if self.request_rate:
            return f"rate {self.request_rate:g}/s"
        return f"concurrency {self.max_concurrency}"


WORKLOADS = {
    "image": Workload(32, 32, (1024, 768)),
    "multi-turn": Workload(32, 32, (1024, 768), turns=3),
    "text": Workload(128, 128),
    "crowd": Workload(128, 128, (1024, 768), image_every=4, concurrency=8),
}
