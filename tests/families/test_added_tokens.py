"""Tokens that are listed outside tokenizer.json, against transformers."""

import shutil

import pytest
import transformers as hf

from checkpoints import GONE, edited
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.types.errors import StartError

CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEXT = "the <a> river <b><c> <think> runs<|im_end|>"


def cases(first):
    """`first` is the first free id."""
    a, b = {"content": "<a>", "special": False}, {"content": "<b>", "special": True, "lstrip": True}
    think = {"content": "<think>", "rstrip": True, "normalized": False}
    return {
        "numbered": {CONFIG: {"added_tokens_decoder": {first + 1: b, first: a}}},
        "with a gap": {CONFIG: {"added_tokens_decoder": {first + 5: a}}},
        "other flags": {CONFIG: {"added_tokens_decoder": {first - 2: think}}},
        "additional": {CONFIG: {"additional_special_tokens": ["<b>", "<a>"]}},
        "extra": {CONFIG: {"extra_special_tokens": ["<c>"], "pad_token": "<a>"}},
        "extra by name": {CONFIG: {"extra_special_tokens": {"box_token": "<c>"}}},
        "named": {CONFIG: {"pad_token": "<a>", "box_token": "<c>", "bos_token": "<b>"}},
        "in the vocabulary": {CONFIG: {"bos_token": "the"}},
        "map": {MAP: {"eos_token": {"content": "<a>", "lstrip": True}}},
        "map's list": {MAP: {"additional_special_tokens": ["<c>", "<a>"]}},
        "older": {ADDED: {"<b>": first + 1, "<a>": first}, MAP: {"pad_token": "<b>"}},
        "outdated": {
            CONFIG: {"added_tokens_decoder": {first: a}},
            ADDED: {"<b>": first},
            MAP: {"eos_token": "<c>"},
        },
    }


@pytest.mark.parametrize("case", cases(0))
def test_tokens_get_the_ids_and_flags_that_transformers_gives(qwen3, tmp_path, case, caplog):
    folder = shutil.copytree(qwen3, tmp_path / "model")
    for file, changes in cases(load_tokenizer(Checkpoint(qwen3)).get_vocab_size())[case].items():
        edited(folder, file, changes)
    ours, right = load_tokenizer(Checkpoint(folder)), hf.AutoTokenizer.from_pretrained(folder)
    assert ours.encode(TEXT).ids == right.encode(TEXT)
    assert repr(ours.get_added_tokens_decoder()) == repr(right.added_tokens_decoder)
    assert Checkpoint(folder).named_tokens() == right.special_tokens_map
    assert ("do not get their listed ids" in caplog.text) == (case == "with a gap")


def test_llamas_tokens_need_not_be_named(llama, tmp_path):
    folder = edited(shutil.copytree(llama, tmp_path / "model"), CONFIG, {"bos_token": GONE})
    right = hf.AutoTokenizer.from_pretrained(folder)
    assert Checkpoint(folder).named_tokens()["bos_token"] == right.bos_token


def test_a_malformed_list_is_named(qwen3, tmp_path):
    folder = shutil.copytree(qwen3, tmp_path / "model")
    edited(folder, CONFIG, {"added_tokens_decoder": {"9": {"text": "<a>"}}})
    with pytest.raises(StartError, match=r"tokenizer_config\.json.* is malformed"):
        load_tokenizer(Checkpoint(folder))
