"""Writes a small checkpoint with random weights, of the architecture that some configs describe."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vlm_server.encoders.geometry import Geometry
from vlm_server.families.checkpoint import SMALL_FILES, Checkpoint
from vlm_server.tools.verify.reference import model_class

Json = dict[str, Any]
LAYERS, BLOCKS, TOWER_HEADS = 4, 2, 4
WIDTH, MLP_WIDTH, EXPERT_WIDTH = 256, 512, 64
OWN_VOCABULARY = 2048  # so that the top 1,000 are not all
TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
TABLES = "embed_tokens", "pos_embed", "position_embedding"
# A router must be decided, as a trained one is, or rounding would swap experts that matter.
GAINS = {"lm_head.weight": 2, ".gate.weight": 3}


def write(source: Checkpoint, geometry: Geometry | None, vision_degree: int, folder: Path) -> None:
    """The config is edited as it was published, so that the family still reads that dialect."""
    copy_small_files(source, folder)
    config, full = source.json("config.json"), hf.AutoConfig.from_pretrained(source.folder)
    text = config.get("text_config", config)
    additions = len(config.get("vision_config", {}).get("deepstack_visual_indexes", ()))
    text |= _decoder_sizes(full.get_text_config(), max(LAYERS, additions + 1))
    if tower := config.get("vision_config"):
        tower |= _tower_sizes(full.vision_config, text["hidden_size"], additions, vision_degree)
    if not any(map(source.has, TOKENIZER_FILES)):
        _write_tokenizer(config, geometry, folder)
    (folder / "config.json").write_text(json.dumps(config))

    shrunk = hf.AutoConfig.from_pretrained(folder)
    model = model_class(shrunk).from_config(shrunk, dtype=torch.bfloat16)
    _randomise(model)
    model.save_pretrained(folder / "weights")  # with configs of its own, which are not wanted
    for file in (folder / "weights").glob("model*"):
        file.rename(folder / file.name)


def copy_small_files(source: Checkpoint, folder: Path) -> None:
    for file in (file for pattern in SMALL_FILES for file in source.folder.glob(pattern)):
        if not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)


def write_plain_template(geometry: Geometry | None, folder: Path) -> None:
    markers = geometry.markers if geometry else {}
    (folder / "chat_template.jinja").write_text(
        "{% for turn in messages %}{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for part in turn.content %}{% if part.type == 'text' %}{{ part.text }}"
        f"{{% elif part.type == 'video' %}}({markers.get('video', '')})"
        f"{{% else %}}({markers.get('image', '')})"
        "{% endif %}{% endfor %}{% endif %}{% endfor %}"
    )


def _decoder_sizes(config: Any, layers: int) -> Json:
    """Heads and experts stay as they are, so the same degrees are valid."""
    heads, layers = config.num_attention_heads, min(layers, config.num_hidden_layers)
    unit = math.lcm(heads, 32)
    most = {"hidden_size": math.ceil(WIDTH / unit) * unit, "intermediate_size": MLP_WIDTH}
    sizes = _at_most(config, most | {"moe_intermediate_size": EXPERT_WIDTH})
    if kinds := getattr(config, "layer_types", None):
        sizes["layer_types"] = kinds[:layers]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return sizes | {"num_hidden_layers": layers, "head_dim": head_dim}


def _tower_sizes(config: Any, output_width: int, additions: int, degree: int) -> Json:
    """Fewer heads of the same size."""
    key = "num_heads" if hasattr(config, "num_heads") else "num_attention_heads"
    heads, blocks = getattr(config, key), max(BLOCKS, additions + 1)
    fewer = next((n for n in range(TOWER_HEADS, heads) if heads % n == n % degree == 0), heads)
    sizes = {key: fewer, "hidden_size": config.hidden_size // heads * fewer}
    most = {"depth": blocks, "num_hidden_layers": blocks, "intermediate_size": MLP_WIDTH}
    sizes |= _at_most(config, most | {"out_hidden_size": output_width})
    return sizes | ({"deepstack_visual_indexes": list(range(additions))} if additions else {})


def _at_most(config: Any, most: dict[str, int]) -> Json:
    own = config.to_dict()
    return {key: min(own[key], size) for key, size in most.items() if key in own}


def _write_tokenizer(config: Json, geometry: Geometry | None, folder: Path) -> None:
    """Bytes, and the tokens that pictures are written with. The config's ids are made to match."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    placeholders = geometry.placeholders if geometry else ()
    markup = (
        geometry.layout(1024, 1024).markup + "".join(geometry.markers.values()) if geometry else ""
    )
    tokenizer.add_special_tokens([*placeholders, *re.findall("<[^<>]+>", markup)])
    for name in "added_tokens", "special_tokens_map", "chat_template", "generation_config":
        (folder / f"{name}.json").unlink(missing_ok=True)  # they speak of other tokens
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    write_plain_template(geometry, folder)

    text = config.get("text_config", config)
    for own in config, text:
        own |= {key: OWN_VOCABULARY - 1 for key in own if key.endswith("_token_id")}
    text |= {"vocab_size": OWN_VOCABULARY, "pad_token_id": None}
    ids = map(tokenizer.token_to_id, placeholders)
    config |= zip(("image_token_id", "video_token_id"), ids, strict=False)


@torch.no_grad()
def _randomise(model: Any) -> None:
    """Large enough for every part to move the logits, which transformers' own start is not."""
    rng = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        inputs = weight.shape[-1] if weight.dim() == 3 else weight[0].numel()  # 3: stacked experts
        is_small = weight.dim() == 1 or any(table in name for table in TABLES)
        mean = float(weight.dim() == 1 and name.endswith("weight"))
        gain = next((gain for end, gain in GAINS.items() if name.endswith(end)), 1)
        size = 0.25 if is_small else gain / math.sqrt(inputs)
        weight.copy_(mean + size * torch.randn(weight.shape, generator=rng))
