"""Finds a model's folder, and reads its configs, special tokens and chat template."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vlm_server.kernels.checkpoint_formats.config import (
    QuantizationConfig,
    read_quantization,
    unsupported,
)
from vlm_server.types.errors import StartError

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
STANDARD_TOKENS = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}  # LlamaTokenizer's defaults

Token = str | dict[str, Any]  # a token's text, or an object with `content` and flags


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def find(cls, model: str, weights: bool = True) -> Self:
        """Opens `model` as a local folder, or else downloads it from the Hugging Face hub.

        A format that cannot be served is refused before its weights are downloaded.
        """
        folder = Path(model).expanduser()
        if _is_gguf(folder):
            raise StartError(f"{model}: {unsupported('is in GGUF')}")
        if folder.is_dir():
            return cls(folder.absolute())
        checkpoint = cls(_download(model, SMALL_FILES))
        if not weights or checkpoint._has_weights():
            return checkpoint
        checkpoint.quantization()
        return cls(_download(model, [*SMALL_FILES, "model*.safetensors"]))

    def quantization(self) -> QuantizationConfig | None:
        """Says how the weights are quantised. Raises StartError if they cannot be served."""
        try:
            return read_quantization(self.folder)
        except (OSError, ValueError, TypeError) as error:
            raise StartError(f"{self.folder}: {error}") from error

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartError(f"cannot read the model's {name}: {error}") from error

    def json(self, name: str, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(name):
            return {}
        try:
            return dict(json.loads(self.text(name)))
        except (ValueError, TypeError) as error:
            raise StartError(f"{self.folder / name} is not a JSON object: {error}") from error

    def processor(self, kind: str, optional: bool = False) -> dict[str, Any]:
        """Reads the config of the `image` or the `video` processor.

        transformers 5 nests it in processor_config.json, and version 4 saves a separate file.
        """
        nested = self.json("processor_config.json", optional=True).get(f"{kind}_processor")
        separate = (
            "preprocessor_config.json" if kind == "image" else f"{kind}_preprocessor_config.json"
        )
        return nested or self.json(separate, optional)

    def named_tokens(self) -> dict[str, str]:
        """Maps the names of special tokens, such as `eos_token`, to their text."""
        named, _ = self.special_tokens()
        return {name: t if isinstance(t, str) else t["content"] for name, t in named.items()}

    def special_tokens(self) -> tuple[dict[str, Token], list[Token]]:
        """Returns the named and the unnamed special tokens, each in transformers' order."""
        config = self.json("tokenizer_config.json", optional=True)
        is_older = "added_tokens_decoder" not in config
        older = self.json("special_tokens_map.json", optional=True) if is_older else {}
        is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
        given = dict.fromkeys(STANDARD_TOKENS) | (LLAMA_TOKENS if is_llama else {}) | config | older
        named = {name: token for name, token in given.items() if name.endswith("_token")}
        unnamed: list[Token] = []
        listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
        for extra in listed, older.get("extra_special_tokens"):
            if isinstance(extra, dict):
                named |= extra
            else:
                unnamed += extra or ()
        tokens = {name: token for name, token in named.items() if isinstance(token, str | dict)}
        return tokens, unnamed or older.get("additional_special_tokens") or []

    def chat_template(self) -> str | None:
        if self.has("chat_template.jinja"):
            return self.text("chat_template.jinja")
        for name in ("chat_template.json", "tokenizer_config.json"):
            template = self.json(name, optional=True).get("chat_template")
            if isinstance(template, list):  # a list of named templates
                template = {one["name"]: one["template"] for one in template}.get("default")
            if isinstance(template, str):
                return template
        return None

    def weight_files(self) -> list[Path]:
        if self.has("model.safetensors"):
            return [self.folder / "model.safetensors"]
        if index := self.json("model.safetensors.index.json", optional=True):
            return [self.folder / name for name in sorted(set(index["weight_map"].values()))]
        raise StartError(f"{self.folder} has no model.safetensors; no other format is loaded")

    def _has_weights(self) -> bool:
        try:
            return all(file.is_file() for file in self.weight_files())
        except StartError:
            return False


def _is_gguf(path: Path) -> bool:
    """Goes by a folder's files, and by the name of a file or of a model on the hub."""
    if path.is_dir():
        return any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
    return re.search(r"[-_.]gguf\b", path.name, re.IGNORECASE) is not None


def _download(model: str, patterns: list[str]) -> Path:
    import huggingface_hub  # slow to import, and a local folder does not need it

    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub's client has no common base class for its errors
        cause = str(error).strip().partition("\n")[0]
        raise StartError(f"{model} is no folder, and the hub did not give it: {cause}") from error
