"""Writes a checkpoint of a published model's size with random weights. It can only show speed."""

import argparse
import itertools
import json
import random
import shutil
import string
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

sys.path.append(str(Path(__file__).parents[1] / "support"))

from checkpoints import edited, write_qwen, write_small_8b
from gemma4_models import PUBLISHED, write_published_sizes
from qwen3_5_models import write_27b_configs, write_qwen3_5

INDEX = "model.safetensors.index.json"
SHARD_BYTES, WRITERS = 1 << 30, 4
RUN = 1 << 22  # values that are copied from one place in the noise
CLAMP = 8.0

QWEN3_VL = {"vocab_size": 151_936, "head_dim": 128, "max_position_embeddings": 262_144}
QWEN3_VL["rope_parameters"] = {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16}
TOWER |= {"deepstack_visual_indexes": [8, 16, 24], "num_position_embeddings": 2304}
TOWER_2B = TOWER | {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24}
TOWER_2B["deepstack_visual_indexes"] = [5, 11, 17]
EXPERTS = {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def _qwen3_vl(folder, sizes, tower=TOWER, experts=None, tied=False):
    write_qwen(folder, tied=tied, moe=bool(experts))
    names = "hidden_size", "intermediate_size", "num_hidden_layers"
    names += "num_attention_heads", "num_key_value_heads"
    text = QWEN3_VL | dict(zip(names, sizes, strict=True)) | (experts or {})
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= text
    config["vision_config"] |= tower | {"out_hidden_size": text["hidden_size"]}
    (folder / "config.json").write_text(json.dumps(config))
    pixels = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    edited(folder, "preprocessor_config.json", {"size": pixels})


def _qwen3_5_27b(folder):
    small = json.loads((write_qwen3_5(folder) / "config.json").read_text())
    token_ids = {key: value for key, value in small.items() if key.endswith("_token_id")}
    edited(write_27b_configs(folder), "config.json", token_ids)


def _small(folder):
    edited(write_small_8b(folder), "preprocessor_config.json", {"size.longest_edge": 1024**2})


# Each writes a model's configs, and a small tokenizer.
SIZES = {
    "small": _small,
    "qwen3-vl-2b": partial(_qwen3_vl, sizes=(2048, 6144, 28, 16, 8), tower=TOWER_2B, tied=True),
    "qwen3-vl-8b": partial(_qwen3_vl, sizes=(4096, 12_288, 36, 32, 8)),
    "qwen3-vl-30b-a3b": partial(_qwen3_vl, sizes=(2048, 6144, 48, 32, 4), experts=EXPERTS),
    "qwen3.5-27b": _qwen3_5_27b,
    **{f"gemma-4-{name.lower()}": partial(write_published_sizes, name=name) for name in PUBLISHED},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    folder, began = arguments.folder, time.monotonic()
    if (folder / INDEX).exists():
        return
    if folder.exists():
        sys.exit(f"{folder} exists, and holds no finished checkpoint")
    unfinished = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    SIZES[arguments.size](unfinished)
    fill(unfinished)
    unfinished.rename(folder)
    print(f"Wrote {folder} in {time.monotonic() - began:.0f} s")


def fill(folder):
    """Writes the weights that the folder's config describes, and gives each token id a text."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    config = hf.AutoConfig.from_pretrained(folder)
    _extend_tokenizer(folder, config.get_text_config().vocab_size)
    shapes = tensor_shapes(config)
    ends = list(itertools.accumulate(2 * shape.numel() for shape in shapes.values()))
    if ends[-1] > (free := shutil.disk_usage(folder).free):
        sys.exit(f"The weights take {ends[-1] / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
    print(f"Writing {ends[-1] / 1e9:.1f} GB of random weights", flush=True)
    files = {
        name: f"model-{end // SHARD_BYTES:05}.safetensors"
        for name, end in zip(shapes, ends, strict=True)
    }
    noise = torch.randn(2 * RUN, generator=torch.Generator().manual_seed(0)).bfloat16()

    def write(file):
        names = (name for name in shapes if files[name] == file)
        tensors = {name: _random(name, shapes[name], noise) for name in names}
        save_file(tensors, folder / file, {"format": "pt"})

    with ThreadPoolExecutor(WRITERS) as writers:
        list(writers.map(write, set(files.values())))
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def tensor_shapes(config):
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(config)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    return shapes


def _random(name, shape, noise):
    """Draws a tensor that keeps activations finite. Copying noise is far faster than drawing it."""
    if name.endswith(("_min", "_max")):
        return torch.full(shape, CLAMP if name.endswith("max") else -CLAMP, dtype=noise.dtype)
    if len(shape) < 2:
        return torch.full(shape, 0 if name.endswith(("bias", "A_log")) else 1, dtype=noise.dtype)
    tensor, rng = torch.empty(shape, dtype=noise.dtype), random.Random(name)
    inputs = shape[-1] if len(shape) == 3 else shape[1:].numel()  # 3: stacked experts
    for run in tensor.view(-1).split(RUN):
        torch.mul(noise.narrow(0, rng.randrange(RUN), len(run)), inputs**-0.5, out=run)
    return tensor


def _extend_tokenizer(folder, vocab_size):
    """Adds words up to the head's size. A token without text sends no chunk for `bench` to time."""
    tokenizer = json.loads((file := folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    words = ("Ġ" + "".join(each) for each in itertools.product(string.ascii_uppercase, repeat=4))
    vocab |= zip(words, range(len(vocab), vocab_size), strict=False)
    file.write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    main()
