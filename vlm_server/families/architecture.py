"""The record that a family's `describe` builds from a checkpoint's configs."""

from dataclasses import dataclass
from typing import NamedTuple

from vlm_server.encoders.config import VisionConfig
from vlm_server.encoders.geometry import Geometry
from vlm_server.families.quantization import StoredQuantization
from vlm_server.families.reference import Reference
from vlm_server.kernels.specs import ModelSpec
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.text_decoder.draft_config import DraftConfig


class Pooling(NamedTuple):
    """How a model that generates nothing is served: it gives one result for each prompt."""

    task: str | None  # "embed", "classify", or None if unknown, which embeds but gives no scores
    head: str = ""  # the module whose weights give a reranker's logit
    verdict_ids: tuple[int, int] | None = None  # its rows for "no" and "yes", if it is an LM head

    @property
    def is_reranker(self) -> bool:
        return self.task == "classify"


@dataclass(frozen=True)
class Architecture:
    decoder: DecoderConfig
    vision: VisionConfig | None = None  # a text model has no vision and no geometry
    geometry: Geometry | None = None
    reference: type[Reference] = Reference  # how `verify` compares this family with transformers
    # The import path of the ChatFormat in which the family writes reasoning and tool calls.
    # Reasoning and tool calls are each parsed only if their tag occurs in the chat template, so the
    # default also suits a family that has neither.
    chat_format: str = "vlm_server.chat_formats.qwen:FORMAT"
    quantization: StoredQuantization | None = None  # the registry sets it, from the checkpoint
    # Whether an answer's `bbox_2d` is in pixels of the resized image, and not in thousandths.
    boxes_in_pixels: bool = False
    pooling: Pooling | None = None  # set from the settings, not by a family
    mtp_head: DraftConfig | None = None  # the draft head that the family's checkpoints hold
    draft: DraftConfig | None = None  # the draft head that runs; set from the settings

    def layers_spec(self, tp_size: int) -> ModelSpec:
        """Describes one rank's layers, with any draft head's last, for the sizes of the caches."""
        spec = self.decoder.spec(tp_size)
        return spec.followed_by(self.draft.spec(tp_size)) if self.draft else spec

    @property
    def text_tp_sizes(self) -> list[int]:
        sizes = self.decoder.tp_sizes
        return [n for n in sizes if n in self.draft.layer.tp_sizes] if self.draft else sizes

    @property
    def vision_tp_sizes(self) -> list[int]:
        return self.vision.tp_sizes if self.vision else [1]
