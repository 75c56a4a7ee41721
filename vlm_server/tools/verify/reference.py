"""What transformers' model computes, component by component."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from vlm_server.encoders.config import VisionConfig
from vlm_server.planning.deployment import Deployment
from vlm_server.text_decoder.positions import MROPE_AXES
from vlm_server.tools.verify import trace
from vlm_server.tools.verify.inputs import Inputs, by_squares
from vlm_server.tools.verify.trace import Component, Trace, sampled_rows

Arguments = dict[Any, Any]  # a module's, by position and by keyword


def model_class(config: Any) -> Any:
    sees = hasattr(config, "vision_config")
    return hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM


def load_model(deployment: Deployment, dtype: torch.dtype) -> Any:
    folder = deployment.checkpoint.folder
    config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Its grouped product refuses experts of some widths.
    ops = {"attn_implementation": "sdpa", "experts_implementation": "eager"}
    return model_class(config).from_pretrained(folder, dtype=dtype, **ops)


def blocks_of(model: Any, vision: VisionConfig) -> Any:
    return model.get_submodule(vision.block_names.prefix.removesuffix(".{}"))


@torch.inference_mode()
def run(model: Any, deployment: Deployment, inputs: Inputs, answer: list[int]) -> Trace:
    """In one pass, with the answer appended. Components are in the order of their computing."""
    prompt, fed = inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.long)
    ids = torch.cat([prompt, fed], 1)
    # Only the embedding table sees the answer: the model would want a picture for a placeholder.
    inputs = inputs | {"input_ids": torch.cat([prompt, prompt[:, -1:].expand_as(fed)], 1)}
    if (types := inputs.get("mm_token_type_ids")) is not None:
        inputs["mm_token_type_ids"] = torch.cat([types, torch.zeros_like(fed)], 1)
    architecture = deployment.architecture
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_pre_hook(lambda *_: ids))
        recorder = Recorder(hooks)
        decoder = model.get_submodule(architecture.decoder.prefix)
        if architecture.vision and inputs.keys() & {"pixel_values", "pixel_values_videos"}:
            recorder.watch_tower(model, architecture.vision, inputs)
            recorder.watch_mergers(model, decoder, inputs)
        recorder.watch_decoder(decoder)
        logits = model(**inputs, use_cache=False, logits_to_keep=len(answer)).logits
    return Trace(recorder.seen, logits[0].float().numpy())


class Recorder:
    def __init__(self, hooks: contextlib.ExitStack) -> None:
        self.seen: dict[Component, trace.Array] = {}
        self._hooks = hooks
        self._additions = 0

    def watch_tower(self, model: Any, vision: VisionConfig, inputs: Inputs) -> None:
        def note(component: Component, x: Tensor) -> None:
            if x.dim() == 3:
                views = list(by_squares(x, vision.merge_size))
            else:
                grids: Any = inputs.get("image_grid_thw", inputs.get("video_grid_thw"))
                patches = grids[:, 1:].prod(1).repeat_interleave(grids[:, 0])  # by pair of frames
                views = list(x.split(patches.tolist()))
            self._note(component, torch.cat([view[sampled_rows(len(view))] for view in views]))

        def note_start(arguments: Arguments) -> None:
            note(trace.PATCH_EMBEDDING, _hidden(arguments))
            if angles := arguments.get("position_embeddings"):
                note(trace.VISION_ANGLES, _halves(*angles))

        blocks = blocks_of(model, vision)
        self._before(blocks[0], note_start)
        for index, block in enumerate(blocks):
            norm = block.get_submodule(vision.block_names.mlp_norm)
            self._watch_halves(block, norm, index, trace.block, note)

    def watch_mergers(self, model: Any, decoder: Any, inputs: Inputs) -> None:
        """Their features are read where the decoder gets them."""

        def note(arguments: Arguments) -> None:
            kind = "video" if "pixel_values_videos" in inputs else "image"
            is_image = inputs["input_ids"] == getattr(model.config, f"{kind}_token_id")
            additions = arguments.get("deepstack_visual_embeds") or []
            self._additions = len(additions)
            for index, x in enumerate([arguments["inputs_embeds"][is_image], *additions]):
                self._note(trace.merger(index), x)

        self._before(decoder, note)

    def watch_decoder(self, decoder: Any) -> None:
        def note_positions(arguments: Arguments) -> None:
            ids: Any = arguments.get("position_ids", arguments.get(1))
            self.seen[trace.POSITIONS] = ids.flatten(0, -2).expand(MROPE_AXES, -1).T.numpy()

        def note_start(arguments: Arguments) -> None:
            self._note(trace.ANGLES, _halves(*arguments["position_embeddings"]))
            self._note(trace.EMBEDDINGS, _hidden(arguments))

        def watch_addition(index: int, following: nn.Module) -> None:
            def note(arguments: Arguments) -> None:
                if index < self._additions:
                    self._note(trace.layer(index, "deepstack addition"), _hidden(arguments))

            self._before(following, note)

        layers = list(decoder.layers)
        self._before(decoder.rotary_emb, note_positions)
        self._before(layers[0], note_start)
        for index, layer in enumerate(layers):
            norm = layer.post_attention_layernorm
            self._watch_halves(layer, norm, index, trace.layer, self._note)
            watch_addition(index, [*layers, decoder.norm][index + 1])

    def _watch_halves(
        self,
        module: nn.Module,
        mlp_norm: nn.Module,
        index: int,
        component: Callable[[int, str], Component],
        note: Callable[[Component, Tensor], None],
    ) -> None:
        def note_result(_: nn.Module, __: Any, result: Any) -> None:
            note(component(index, "MLP"), result[0] if isinstance(result, tuple) else result)

        self._before(mlp_norm, lambda given: note(component(index, "attention"), _hidden(given)))
        self._hooks.enter_context(module.register_forward_hook(note_result))

    def _before(self, module: nn.Module, look: Callable[[Arguments], None]) -> None:
        def hook(_: nn.Module, positional: Any, keywords: Any) -> None:
            look(dict(enumerate(positional)) | keywords)

        self._hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _note(self, component: Component, x: Tensor) -> None:
        rows = x.flatten(0, -2)
        self.seen[component] = rows[sampled_rows(len(rows))].float().numpy()


def _hidden(arguments: Arguments) -> Any:
    return arguments.get("hidden_states", arguments.get(0))


def _halves(cos: Tensor, sin: Tensor) -> Tensor:
    """transformers holds each angle twice."""
    return torch.cat([cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]], -1)
