"""Runs transformers' model, and records the values that the family's taps point to."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

from vlm_server.encoders.geometry import Grid
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.reference import INPUT, OUTPUT, Reference, Tap
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.reader import CheckpointReader
from vlm_server.text_decoder.positions import MROPE_AXES
from vlm_server.tools.verify import trace
from vlm_server.tools.verify.inputs import Inputs
from vlm_server.tools.verify.trace import Array, Component, Trace

GEMMA_EXPERT = re.compile(r"(.*layers\.\d+)(?:\.moe)?\.experts\.(\d+)\.(gate|up|down)_proj\.weight")


class ForcedInputs(NamedTuple):
    """The processor's output for a prompt, and the answer that the model is fed after it."""

    inputs: Inputs
    answer: list[int]
    grids: list[Grid]  # the patch grid of each image, tile or frame group, from our preprocessing


class Hook(NamedTuple):
    component: Component
    root: nn.Module  # the module that the tap's path starts from
    tap: Tap
    rows: Callable[[Any], Array]  # turns the tapped value into the rows to compare


def auto_class(config: Any) -> Any:
    has_vision = hasattr(config, "vision_config")
    return hf.AutoModelForImageTextToText if has_vision else hf.AutoModelForCausalLM


def load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    config = hf.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if checkpoint.overrides:
        config = type(config).from_dict(checkpoint.json("config.json"))
    # Experts run eagerly, because transformers' default, a grouped matmul, refuses some sizes.
    ops = {"attn_implementation": "sdpa", "experts_implementation": "eager"}
    files = TensorFiles(checkpoint.weight_files())
    has_other_names = files.has_corrected_names or any(map(GEMMA_EXPERT.fullmatch, files.unread))
    if not (checkpoint.quantization() or has_other_names):
        return auto_class(config).from_pretrained(
            checkpoint.folder, config=config, dtype=dtype, **ops
        )
    # transformers needs another library for each format, and most need a GPU. So it gets the
    # floats that our readers find, which the tests compare with those libraries.
    tensors = CheckpointReader(files).dequantized()
    floats = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors}
    _fuse_gemma_experts(floats)
    for section in config, config.get_text_config():
        vars(section).pop("quantization_config", None)
    model_class = auto_class(config)._model_mapping[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=floats, dtype=dtype, **ops)


def _fuse_gemma_experts(tensors: dict[str, Tensor]) -> None:
    """Stacks Gemma 4's separate experts. transformers does that only for the other families."""
    layers: dict[str, dict[int, dict[str, Tensor]]] = {}
    for match in filter(None, map(GEMMA_EXPERT.fullmatch, list(tensors))):
        layer, index, kind = match.groups()
        layers.setdefault(layer, {}).setdefault(int(index), {})[kind] = tensors.pop(match[0])
    while layers:
        layer, by_index = layers.popitem()
        experts = [by_index[index] for index in sorted(by_index)]
        gate_ups = [torch.cat([expert["gate"], expert["up"]]) for expert in experts]
        tensors[f"{layer}.experts.gate_up_proj"] = torch.stack(gate_ups)
        tensors[f"{layer}.experts.down_proj"] = torch.stack([x["down"] for x in experts])


def router_weights(model: nn.Module) -> set[Tensor]:
    """Returns the weights of the expert routers, whose classes transformers names *Router."""
    routers = (module for module in model.modules() if type(module).__name__.endswith("Router"))
    return {weight for router in routers for weight in router.parameters()}


@torch.inference_mode()
def run(model: Any, reference: Reference, forced: ForcedInputs) -> Trace:
    """Runs the prompt and the answer in one pass. The components are in order of computation."""
    prompt, fed = forced.inputs["input_ids"], torch.tensor([forced.answer[:-1]], dtype=torch.long)
    # `input_ids` repeats the prompt's last id in place of the answer, and a hook below gives the
    # real ids to the embedding tables alone. Otherwise an image placeholder in the answer would
    # make the model look for another image.
    inputs = forced.inputs | {"input_ids": torch.cat([prompt, prompt[:, -1:].expand_as(fed)], 1)}
    if (types := inputs.get("mm_token_type_ids")) is not None:
        inputs["mm_token_type_ids"] = torch.cat([types, torch.zeros_like(fed)], 1)

    def with_answer(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([arguments[0][:, : prompt.shape[1]], fed], 1)

    hooks = list(_hooks(model, reference, inputs, forced))
    values: dict[Component, Array] = {}
    with contextlib.ExitStack() as stack:
        for module in model.get_decoder().modules():
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_pre_hook(with_answer))
        for hook in hooks:
            stack.enter_context(_register(hook, values))
        logits = model(**inputs, use_cache=False, logits_to_keep=len(forced.answer)).logits
    if missing := [hook.tap for hook in hooks if hook.component not in values]:
        raise LookupError(f"{missing[0].module}, which has {missing[0].name!r}, was never called")
    components = {hook.component: values[hook.component] for hook in hooks}
    return Trace(components, logits[0].float().numpy())


def _hooks(
    model: Any, reference: Reference, inputs: Inputs, forced: ForcedInputs
) -> Iterator[Hook]:
    decoder, grids = model.get_decoder(), forced.grids
    if grids:
        kind = "video" if "pixel_values_videos" in inputs else "image"
        order = partial(reference.tower_rows, grids=grids)
        for tap in reference.vision_taps():
            rows = partial(_sampled, order=order)
            yield Hook(trace.tap_component(tap), model.get_encoder(kind), tap, rows)
        # The feature maps are read where the decoder receives them. The first is in its embeddings.
        first, *others = trace.feature_components(reference)
        is_media = inputs["input_ids"] == getattr(model.config, f"{kind}_token_id")
        embeddings = Tap(first.name, "", "inputs_embeds")
        yield Hook(first, decoder, embeddings, lambda x: _sampled(x[is_media]))
        for component, tap in zip(others, reference.extra_feature_taps(), strict=True):
            yield Hook(component, decoder, tap, _sampled)
    yield Hook(trace.POSITIONS, decoder, reference.positions_tap(), _position_rows)
    if mask := reference.window_mask_tap():
        counts = partial(_key_counts, num_tokens=inputs["input_ids"].shape[1])
        yield Hook(trace.WINDOW_MASK, decoder, mask, counts)
    for tap in reference.decoder_taps():
        if grids or not tap.needs_media:
            rows = partial(_sampled, order=_last(len(forced.answer)) if tap.is_tail else None)
            yield Hook(trace.tap_component(tap), decoder, tap, rows)


def _register(hook: Hook, values: dict[Component, Array]) -> Any:
    """Makes the module store its tapped value in `values`. Returns torch's removable handle."""
    tap, module = hook.tap, hook.root.get_submodule(hook.tap.module)

    def store(value: Any) -> None:
        value = value if tap.item is None else value[tap.item]
        if tap.is_rotary:  # transformers holds each angle twice; we hold cosines, then sines
            value = torch.cat([table.chunk(2, -1)[0] for table in value], -1)
        values[hook.component] = hook.rows(value[0] if isinstance(value, tuple) else value)

    def before(_: nn.Module, positional: Any, keywords: Any) -> None:
        names = list(inspect.signature(module.forward).parameters)
        arguments = dict(zip(names, positional, strict=False)) | keywords
        if (name := names[0] if tap.value == INPUT else tap.value) not in arguments:
            raise LookupError(f"{type(module).__name__} got no argument {name!r}")
        store(arguments[name])

    if tap.value == OUTPUT:
        return module.register_forward_hook(lambda _, __, result: store(result))
    return module.register_forward_pre_hook(before, with_kwargs=True)


def _sampled(x: Tensor, order: Callable[[Array], Array] | None = None) -> Array:
    rows = order(x.float().numpy()) if order else x.float().flatten(0, -2).numpy()
    return rows[trace.sampled_rows(len(rows))]


def _last(count: int) -> Callable[[Array], Array]:
    """Returns a function that takes the last rows of [1, tokens, width]."""
    return lambda x: x[0, -count:]


def _position_rows(ids: Tensor) -> Array:
    """Returns position ids as [tokens, MROPE_AXES]. 1-D positions are repeated on every axis."""
    return ids.flatten(0, -2).expand(MROPE_AXES, -1).T.numpy()


def _key_counts(mask: Tensor | None, num_tokens: int) -> Array:
    """Counts each token's keys in a mask of [1, 1, tokens, tokens]. None is a causal mask."""
    counts = torch.arange(1, num_tokens + 1) if mask is None else mask[0, 0].sum(1)
    return counts[:, None].numpy()
