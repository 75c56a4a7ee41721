"""A prompt's token ids and pixels, as transformers' processor makes them and as we do."""

from typing import Any

import numpy as np
import torch
from transformers.video_utils import VideoMetadata

from vlm_server.encoders import patches
from vlm_server.encoders.config import VisionConfig
from vlm_server.encoders.geometry import Grid
from vlm_server.encoders.options import for_kind
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.reference import Reference
from vlm_server.families.tokenizer import transformers_tokenizer
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.settings import Settings
from vlm_server.tools.verify import trace
from vlm_server.tools.verify.cases import VIDEO_FPS, Case
from vlm_server.tools.verify.processors import open_processor
from vlm_server.tools.verify.trace import Array, Component
from vlm_server.types.request import Prompt

Inputs = dict[str, Any]


class InputBuilder:
    """Turns a case into the keyword arguments of transformers' model."""

    def __init__(
        self, deployment: Deployment, tokenizer_files: Checkpoint, settings: Settings
    ) -> None:
        self._reference = trace.reference_of(deployment.architecture, deployment.checkpoint)
        self._tokenizer = transformers_tokenizer(tokenizer_files)
        options = settings.mm_processor_kwargs.model_dump(exclude_none=True)
        self._options = for_kind(options, "images_kwargs")
        geometry = deployment.architecture.geometry
        self._max_patches = geometry.view_patch_range[1] if geometry else 0

    def build(self, case: Case) -> Inputs:
        if not case.files:
            ids = self._tokenizer.encode(self._text(case, []), add_special_tokens=False)
            return {"input_ids": torch.tensor([ids])}
        with open_processor(self._reference, self._tokenizer, bool(case.frames)) as processor:
            arguments = (self._for_video if case.frames else self._for_images)(processor, case)
            inputs = processor(**arguments, add_special_tokens=False, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    def _text(self, case: Case, media: list[dict[str, str]]) -> str:
        parts = [*media, {"type": "text", "text": case.text}]
        turn = {"role": "user", "content": parts if self._reference.vision else case.text}
        text = self._tokenizer.apply_chat_template(
            [turn], tokenize=False, add_generation_prompt=True
        )
        return str(text)

    def _for_images(self, processor: Any, case: Case) -> dict[str, Any]:
        options = self._options | case.options.model_dump(exclude_none=True)
        images = processor.image_processor
        known = images.valid_kwargs.__annotations__.keys()
        passed = (options.keys() & known) - {"min_pixels", "max_pixels"}
        arguments = {key: options[key] for key in passed}
        if "max_pixels" in known:
            arguments["size"] = _area_bounds(options, images, self._max_patches)
        elif side := options.get("longest_edge"):
            arguments["size"] = {"longest_edge": side}
        text = self._text(case, [{"type": "image"}] * len(case.files))
        return arguments | {"text": text, "images": case.pictures()}

    def _for_video(self, processor: Any, case: Case) -> dict[str, Any]:
        text = self._text(case, [{"type": "video"}])
        if processor.video_token not in text:  # some chat templates ignore video parts
            text = self._text(case, [{"type": "text", "text": processor.video_token}])
        count = len(case.frames)
        return {
            "text": text,
            "videos": [np.array(case.frames)],
            "video_metadata": [VideoMetadata(count, VIDEO_FPS, duration=count / VIDEO_FPS)],
            "do_sample_frames": True,
            "do_resize": True,
        }


def _area_bounds(options: dict[str, Any], images: Any, max_patches: int) -> dict[str, int]:
    """Returns the `size` argument of an image processor, capped at the server's patch limit.

    In these processors, `shortest_edge` and `longest_edge` are the least and most pixels in total.
    """
    least = options.get("min_pixels", options.get("shortest_edge")) or images.size["shortest_edge"]
    most = options.get("max_pixels", options.get("longest_edge"))
    most = most or max(least, images.size["longest_edge"])
    most = min(most, max_patches * images.patch_size**2)
    return {"shortest_edge": min(least, most), "longest_edge": most}


def grids_of(prompt: Prompt) -> list[Grid]:
    return [span.grid for span in prompt.spans]


def theirs(inputs: Inputs, reference: Reference, grids: list[Grid]) -> dict[Component, Array]:
    """Returns the token ids and pixels of transformers' processor, in our layout."""
    components = {trace.TOKEN_IDS: inputs["input_ids"].T.numpy()}
    if (pixels := inputs.get("pixel_values", inputs.get("pixel_values_videos"))) is not None:
        components[trace.PIXELS] = reference.pixel_rows(pixels.numpy(), grids)
    return components


def ours(prompt: Prompt, vision: VisionConfig | None) -> dict[Component, Array]:
    """Returns the token ids and normalized pixels that our model is given."""
    components: dict[Component, Array] = {trace.TOKEN_IDS: prompt.token_ids[:, None]}
    if vision and prompt.spans:
        pixels = np.concatenate([prompt.patches[span.digest] for span in prompt.spans])
        components[trace.PIXELS] = np.empty((len(pixels), vision.values_per_patch), np.float32)
        patches.normalize(pixels, vision, components[trace.PIXELS])
    return components
