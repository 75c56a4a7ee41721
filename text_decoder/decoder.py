"""The interface between the runner and a family's decoder."""

from abc import ABC, abstractmethod

from torch import Tensor

from vlm_server.kernels.batches import SamplingTensors
from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.batch import Batch
from vlm_server.text_decoder.config import DecoderConfig


class Decoder(ABC):
    """One tensor-parallel rank's part of a language model. A subclass reads its own weights."""

    def __init__(self, config: DecoderConfig, weights: WeightReader) -> None:
        self.config, self.ops, self.shard = config, weights.backend, weights.shard
        self.vocab_slice = self.shard.split(config.vocab_size)

    @abstractmethod
    def forward(self, caches: list[Tensor], batch: Batch, *features: Tensor) -> Tensor:
        """Computes the hidden states of a batch, and writes to each layer's KV cache.

        `features` are the vision encoder's feature maps: [rows, hidden_size], and zero in the
        rows of text. A graph that takes no images passes none.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Computes the logits of the whole vocabulary from some rows of `forward`'s result."""

    def next_tokens(self, hidden: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        return self.ops.sample(self.logits(hidden), sampling)
