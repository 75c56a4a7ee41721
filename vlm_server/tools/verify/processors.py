"""Builds transformers' processors without torchvision, which is not a dependency."""

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING
from transformers.video_processing_utils import BaseVideoProcessor

from vlm_server.families.reference import Reference

TORCHVISION_MODULES = (
    "torchvision",
    "torchvision.transforms",
    "torchvision.transforms.v2",
    "torchvision.transforms.v2.functional",
)


def resize_with_pillow(video: Tensor, size: Sequence[int], interpolation: Any, **_: Any) -> Tensor:
    """Does the work of torchvision's `resize`. `size` is the height and the width."""
    frames = video.flatten(0, -4).permute(0, 2, 3, 1).numpy()
    resized = [Image.fromarray(x).resize((size[1], size[0]), interpolation) for x in frames]
    stacked = torch.from_numpy(np.array(resized)).permute(0, 3, 1, 2)
    return stacked.reshape(*video.shape[:-2], *size)


class PillowVideoProcessor(BaseVideoProcessor):
    """Replaces the three steps of a video processor that call torchvision."""

    def convert_to_rgb(self, video: Any) -> Any:  # type: ignore[override]
        return video

    def resize(self, image: Tensor, size: Any, resample: Any = None, **_: Any) -> Tensor:  # type: ignore[override]
        return resize_with_pillow(image, (size.height, size.width), resample)

    def normalize(self, image: Tensor, mean: Any, std: Any, **_: Any) -> Tensor:  # type: ignore[override]
        mean, std = (torch.as_tensor(x).view(-1, 1, 1) for x in (mean, std))
        return (image - mean) / std  # type: ignore[no-any-return]


class SkipsClassCheck:
    """Turns off a processor's check of its parts' classes, which needs torchvision."""

    def check_argument_for_proper_class(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def open_processor(reference: Reference, tokenizer: Any, for_video: bool) -> Iterator[Any]:
    """Yields the checkpoint's processor. It works only inside the `with` block."""
    checkpoint, model_type = reference.checkpoint, reference.processor_type(for_video)
    base: Any = PROCESSOR_MAPPING[CONFIG_MAPPING[model_type]]
    arguments = {
        "image_processor": _image_processor(reference),
        "tokenizer": tokenizer,
        "video_processor": None,
        "feature_extractor": None,  # for audio
    }
    if for_video:
        config = reference.video_processor_config()
        arguments["video_processor"] = video_processor_class(model_type).from_dict(config)
    arguments = checkpoint.json("processor_config.json", optional=True) | arguments
    accepted = arguments.keys() & inspect.signature(base).parameters.keys()
    with contextlib.ExitStack() as patches:
        for name, value in reference.processor_imports.items():
            module = sys.modules[base.__module__]
            patches.enter_context(mock.patch.object(module, name, value, create=True))
        unchecked = type(base.__name__, (SkipsClassCheck, base), {})
        yield unchecked(**{name: arguments[name] for name in accepted})


@cache
def video_processor_class(model_type: str) -> Any:
    """Returns a model type's video processor class, changed to resize with Pillow."""
    # transformers empties its table of video processors if torchvision is missing. A model type's
    # class is in its own package, or else in the package of the image processor that it reuses.
    for owner in CONFIG_MAPPING[model_type], _image_processor_class(model_type):
        package = owner.__module__.rpartition(".")[0]
        name = f"{package}.video_processing_{package.rpartition('.')[2]}"
        if spec := importlib.util.find_spec(name):
            module = _load_with_pillow(spec)
            base = getattr(module, module.__all__[0])
            return type(base.__name__, (base, PillowVideoProcessor), {})
    raise LookupError(f"transformers has no video processor for {model_type!r}")


def _load_with_pillow(spec: Any) -> ModuleType:
    """Imports a video processor's module, and makes its `tvF.resize` use Pillow."""
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    functional = {"tvF": SimpleNamespace(resize=resize_with_pillow, InterpolationMode=int)}
    vars(module).update(functional)  # its annotations may use the name without importing it
    with _torchvision_importable():
        spec.loader.exec_module(module)
    vars(module).update(functional)
    return module


def _image_processor(reference: Reference) -> Any:
    """Loads the PIL image processor. torchvision's resize would give other pixels than ours."""
    checkpoint = reference.checkpoint
    if "image_processor_type" in checkpoint.processor("image"):
        return AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil")
    model_type = reference.processor_type(for_video=False)
    return _image_processor_class(model_type).from_pretrained(checkpoint.folder)


def _image_processor_class(model_type: str) -> Any:
    by_back_end: Any = IMAGE_PROCESSOR_MAPPING[CONFIG_MAPPING[model_type]]
    return by_back_end["pil"]


@contextlib.contextmanager
def _torchvision_importable() -> Iterator[None]:
    """Supplies empty modules, for a video processor that imports torchvision unconditionally."""
    missing = () if importlib.util.find_spec("torchvision") else TORCHVISION_MODULES
    sys.modules.update({name: ModuleType(name) for name in missing})
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]
