"""Opens the learned draft head that `speculative_config` names."""

from dataclasses import replace
from typing import TYPE_CHECKING

from vlm_server.families import eagle3, stored
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.source import Source
from vlm_server.text_decoder.draft_config import DraftConfig
from vlm_server.types.errors import StartError

if TYPE_CHECKING:  # a rank starts faster if it does not import pydantic
    from vlm_server.settings.settings import Settings

ADVICE = "Use the method ngram, or leave the setting out: it changes only the speed"
PICKLE_ADVICE = (
    "A pytorch_model.bin is a pickle, which is never loaded. To convert it, run in its folder: "
    'python -c "import torch, safetensors.torch as s; '
    "s.save_file(torch.load('pytorch_model.bin', 'cpu'), 'model.safetensors')\""
)


def open_draft_head(
    settings: "Settings", files: Checkpoint, model: Architecture, weights: bool
) -> DraftConfig | None:
    """Without `weights`, only the head's config is downloaded."""
    speculation = settings.speculative_config
    if not speculation or speculation.method == "ngram":
        return None
    if speculation.method == "mtp":
        return _mtp_head(files, model)
    assert speculation.model is not None
    source = Source.of(speculation.model, settings, speculation.revision)
    try:
        return _eagle3(source, files, model, weights)
    except (StartError, ValueError, LookupError, TypeError, AttributeError) as error:
        hint = f"\n{PICKLE_ADVICE}" if "has no model.safetensors" in str(error) else ""
        raise StartError(f"the draft head {source.name}: {error}{hint}") from error


def _mtp_head(files: Checkpoint, model: Architecture) -> DraftConfig:
    if not (head := model.mtp_head):
        raise StartError(f"the method mtp is only run with Qwen3.5 and its successors. {ADVICE}")
    names, prefix = stored.tensor_names(files), f"{head.layer.prefix}."
    if names and not any(name.startswith(prefix) for name in names):
        raise StartError(
            f"the checkpoint has no {prefix}* tensors, as when transformers has saved a fine-tune, "
            f"so the method mtp has no head. {ADVICE}"
        )
    return head


def _eagle3(source: Source, files: Checkpoint, model: Architecture, weights: bool) -> DraftConfig:
    if any(layer.is_tail for layer in model.decoder.spec().layers):
        raise ValueError(
            "a head reads a prompt's hidden states, but this model's last layers skip a prompt. "
            f"{ADVICE}"
        )

    def describe(head: Checkpoint) -> DraftConfig:
        if not eagle3.is_eagle3(head.json("config.json")):
            raise ValueError(f"it is no EAGLE3 head, and other draft models are not run. {ADVICE}")
        head.quantization()
        return eagle3.describe(head, model.decoder, files)

    config = describe(head := Checkpoint.find(source, weights, describe))
    return replace(config, weight_files=tuple(map(str, head.weight_files()))) if weights else config
