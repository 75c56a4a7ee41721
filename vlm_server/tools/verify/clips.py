"""A clip's token ids and pixels, as transformers' processors make them."""

from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.models.smolvlm import processing_smolvlm
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from vlm_server.encoders.smolvlm_video import number_to_words
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.tools.verify.cases import CLIP_FPS, Case


class WithPillow(BaseVideoProcessor):
    """Replaces the three steps of a video processor that call torchvision."""

    def convert_to_rgb(self, video: Any) -> Any:  # type: ignore[override]
        return video

    def resize(self, image: Tensor, size: Any, resample: Any = None, **_: Any) -> Tensor:  # type: ignore[override]
        frames = image.flatten(0, -4).permute(0, 2, 3, 1).numpy()
        resized = [Image.fromarray(x).resize((size.width, size.height), resample) for x in frames]
        stacked = torch.from_numpy(np.array(resized)).permute(0, 3, 1, 2)
        return stacked.reshape(*image.shape[:-2], size.height, size.width)

    def normalize(self, image: Tensor, mean: Any, std: Any, **_: Any) -> Tensor:  # type: ignore[override]
        mean, std = (torch.as_tensor(x).view(-1, 1, 1) for x in (mean, std))
        return (image - mean) / std  # type: ignore[no-any-return]


class QwenVideos(Qwen3VLVideoProcessor, WithPillow):  # type: ignore[misc]
    pass


class SmolVideos(SmolVLMVideoProcessor, WithPillow):  # type: ignore[misc]
    pass


class Unchecked:
    """transformers' check of a processor's parts needs torchvision."""

    def check_argument_for_proper_class(self, *_: Any) -> None:
        pass


class QwenProcessor(Unchecked, Qwen3VLProcessor):
    pass


class SmolProcessor(Unchecked, processing_smolvlm.SmolVLMProcessor):
    pass


def clip_inputs(checkpoint: Checkpoint, images: Any, tokenizer: Any, case: Case) -> dict[str, Any]:
    """`images` is the checkpoint's image processor."""
    saved = checkpoint.processor("video", optional=True)
    is_qwen = hasattr(images, "merge_size")
    # Without a config of its own, a Qwen3-VL clip has the published models' budget.
    fallback = {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}} if is_qwen else {}
    saved = saved or checkpoint.processor("image") | fallback
    if is_qwen:
        videos: Any = QwenVideos.from_dict(saved)
        if videos.num_frames:  # transformers refuses both together
            videos.fps = None
        processor: Any = QwenProcessor(images, tokenizer, videos)  # type: ignore[no-untyped-call]
        return _called(processor, {"type": "video"}, case)
    own = checkpoint.json("processor_config.json", optional=True)
    length = {key: own[key] for key in own.keys() & {"image_seq_len"}}
    has_marker = "<video>" in tokenizer.chat_template
    part = {"type": "video"} if has_marker else {"type": "text", "text": "<video>"}
    with mock.patch.object(
        processing_smolvlm, "num2words", number_to_words
    ):  # which is no dependency
        videos = SmolVideos.from_dict(saved)
        processor = SmolProcessor(images, tokenizer, videos, **length)
        return _called(processor, part, case)


def _called(processor: Any, part: dict[str, str], case: Case) -> dict[str, Any]:
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": [part, {"type": "text", "text": case.text}]}],
        tokenize=False,
        add_generation_prompt=True,
    )
    count = len(case.frames)
    inputs = processor(
        text=text,
        videos=[np.array(case.frames)],
        video_metadata=[VideoMetadata(count, CLIP_FPS, duration=count / CLIP_FPS)],
        do_sample_frames=True,
        do_resize=True,
        add_special_tokens=False,
        return_tensors="pt",
    )
    return {name: value for name, value in inputs.items() if name != "attention_mask"}
