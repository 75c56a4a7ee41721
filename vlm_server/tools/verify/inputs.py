"""A prompt's token ids and pixels, as transformers makes them and as we do."""

from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from vlm_server.encoders import patches
from vlm_server.encoders.config import VisionConfig
from vlm_server.encoders.options import for_kind
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import transformers_tokenizer
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.settings import Settings
from vlm_server.tools.verify import trace
from vlm_server.tools.verify.cases import Case
from vlm_server.tools.verify.clips import clip_inputs
from vlm_server.tools.verify.trace import Array, Component
from vlm_server.types.request import Prompt

Inputs = dict[str, Any]


class Processor:
    """With transformers' PIL back end; torchvision's resize gives other pixels."""

    def __init__(
        self, deployment: Deployment, tokenizer_files: Checkpoint, settings: Settings
    ) -> None:
        self._checkpoint, self._vision = deployment.checkpoint, deployment.architecture.vision
        self._tokenizer = transformers_tokenizer(tokenizer_files)
        options = settings.mm_processor_kwargs.model_dump(exclude_none=True)
        self._options = for_kind(options, "images_kwargs")
        if geometry := deployment.architecture.geometry:
            _, self._most_patches = geometry.view_patch_range
            self._images = _image_processor(self._checkpoint)

    def inputs(self, case: Case) -> Inputs:
        if case.frames:
            return clip_inputs(self._checkpoint, self._images, self._tokenizer, case)
        parts = [*({"type": "image"} for _ in case.files), {"type": "text", "text": case.text}]
        text = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": parts if self._vision else case.text}],
            tokenize=False,
            add_generation_prompt=True,
        )
        if not case.files:
            return {"input_ids": self._ids(text)}
        options = self._options | case.options.model_dump(exclude_none=True)
        make = self._whole_images if hasattr(self._images, "merge_size") else self._tiles
        return make(text, case.pictures(), options)

    def _ids(self, text: str) -> Tensor:
        return torch.tensor([self._tokenizer.encode(text, add_special_tokens=False)])

    def _whole_images(self, text: str, pictures: list[Any], options: dict[str, Any]) -> Inputs:
        """As Qwen's processors do, which cannot be loaded without torchvision."""
        images = self._images
        least = options.get("min_pixels", options.get("shortest_edge"))
        least = least or images.size["shortest_edge"]
        most = options.get("max_pixels", options.get("longest_edge"))
        most = most or max(least, images.size["longest_edge"])
        most = min(most, self._most_patches * images.patch_size**2)
        size = {"shortest_edge": min(least, most), "longest_edge": most}
        inputs = dict(images(pictures, size=size, do_resize=True, return_tensors="pt"))
        image_id = hf.AutoConfig.from_pretrained(self._checkpoint.folder).image_token_id
        counts = iter(inputs["image_grid_thw"].prod(1) // images.merge_size**2)
        (ids,) = self._ids(text)
        times = torch.tensor([next(counts) if one == image_id else 1 for one in ids])
        ids = ids.repeat_interleave(times)[None]
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == image_id).long()}

    def _tiles(self, text: str, pictures: list[Any], options: dict[str, Any]) -> Inputs:
        saved = self._checkpoint.json("processor_config.json", optional=True)
        own = {key: saved[key] for key in saved.keys() & {"image_seq_len"}}
        given = {key: options[key] for key in options.keys() & {"do_image_splitting", "do_resize"}}
        if side := options.get("longest_edge"):
            given["size"] = {"longest_edge": side}
        inputs = hf.Idefics3Processor(self._images, self._tokenizer, **own)(
            text=text, images=pictures, add_special_tokens=False, return_tensors="pt", **given
        )
        return {name: value for name, value in inputs.items() if name != "attention_mask"}


def _image_processor(checkpoint: Checkpoint) -> Any:
    saved = checkpoint.processor("image")
    if "merge_size" in saved and "image_processor_type" not in saved:  # MoE types have no default
        return hf.Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
    return hf.AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil")


def theirs(inputs: Inputs, vision: VisionConfig | None) -> dict[Component, Array]:
    seen = {trace.TOKEN_IDS: inputs["input_ids"].T.numpy()}
    pixels = inputs.get("pixel_values", inputs.get("pixel_values_videos"))
    if vision and pixels is not None:
        if pixels.dim() > 2:  # tiles
            side = vision.patch_size
            cut = torch.nn.functional.unfold(pixels.flatten(0, -4), side, stride=side)
            pixels = by_squares(cut.transpose(1, 2), vision.merge_size).flatten(0, 1)
        seen[trace.PIXELS] = pixels.numpy()
    return seen


def ours(prompt: Prompt, vision: VisionConfig | None) -> dict[Component, Array]:
    seen: dict[Component, Array] = {trace.TOKEN_IDS: prompt.token_ids[:, None]}
    if vision and prompt.spans:
        cut = np.concatenate([prompt.patches[span.digest] for span in prompt.spans])
        seen[trace.PIXELS] = np.empty((len(cut), vision.values_per_patch), np.float32)
        patches.normalize(cut, vision, seen[trace.PIXELS])
    return seen


def by_squares(x: Tensor, merge_size: int) -> Tensor:
    """[tiles, patches, width], from row by row to our order: a token's patches together."""
    squares = round(x.shape[1] ** 0.5) // merge_size
    return torch.unflatten(x, 1, (squares, merge_size) * 2).transpose(2, 3).flatten(1, 4)
