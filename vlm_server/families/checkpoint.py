"""Finds a model's folder, and reads its configs, special tokens and chat template."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from vlm_server.families.overrides import with_overrides
from vlm_server.families.source import Source
from vlm_server.kernels.adapter_spec import AdapterSpec
from vlm_server.kernels.checkpoint_formats.config import (
    QuantizationConfig,
    read_quantization,
    unsupported,
)
from vlm_server.types.errors import StartError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Besides these, the hub is asked for each file at the top level whose name ends in config.json.
SMALL_FILES = {
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", INDEX),
}
# The configs of the modules that sentence-transformers runs after a model, which change embeddings.
EMBEDDING_MODULE = re.compile(r"\d+_(Pooling|Dense)/config\.json")
OLDER_TOKENIZER_FILES = {"vocab.json", "merges.txt", "tokenizer.model"}
STANDARD_TOKENS = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}  # LlamaTokenizer's defaults

Token = str | dict[str, Any]  # a token's text, or an object with `content` and flags


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    overrides: dict[str, Any] = field(default_factory=dict, hash=False)  # of config.json
    template: str | None = None  # replaces the folder's chat template
    merged: AdapterSpec | None = None  # an adapter that changes the weights as they are loaded
    adapters: tuple[AdapterSpec, ...] = ()  # those that run beside them, numbered from 1

    @classmethod
    def find(
        cls,
        model: str | Source,
        weights: bool = True,
        check: Callable[["Checkpoint"], object] = lambda checkpoint: checkpoint.quantization(),
    ) -> Self:
        """Opens `model` as a local folder, or else downloads it from the Hugging Face hub.

        Before weights are downloaded, `check` gets the other files, and may raise to refuse them.
        """
        source = Source(model) if isinstance(model, str) else model
        name, path = source.name, Path(source.name).expanduser()
        if _is_gguf(path):
            raise _gguf_refusal(name)
        if path.is_dir():
            return cls(path.absolute())
        if path.is_file():
            raise StartError(f"{name} is a file; give the folder that holds it and its config.json")
        from vlm_server.families.hub import download  # slow to import, and a folder needs none

        def stages(folder: Path, listed: set[str]) -> Iterator[list[str]]:
            suffixes = {Path(each).suffix for each in listed}
            if ".gguf" in suffixes and ".safetensors" not in suffixes:
                raise _gguf_refusal(name)
            yield _small_files(listed)
            if weights and ADAPTER_CONFIG in listed and not listed & {WEIGHTS, INDEX}:
                yield [ADAPTER_WEIGHTS]
            elif weights:
                names = [WEIGHTS] if WEIGHTS in listed else cls(folder)._shards() or [WEIGHTS]
                if not all((folder / each).is_file() for each in names):
                    check(cls(folder))
                yield names

        return cls(download(source, stages, is_whole=weights))

    @property
    def is_adapter(self) -> bool:
        return self.has(ADAPTER_CONFIG) and not (self.has(WEIGHTS) or self.has(INDEX))

    def quantization(self) -> QuantizationConfig | None:
        """Says how the weights are quantized. Raises StartError if they cannot be served."""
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
            saved = dict(json.loads(self.text(name)))
        except (ValueError, TypeError) as error:
            raise StartError(f"{self.folder / name} is not a JSON object: {error}") from error
        return with_overrides(saved, self.overrides) if name == "config.json" else saved

    def processor(self, kind: str, optional: bool = False) -> dict[str, Any]:
        """Reads the config of the `image` or the `video` processor.

        transformers 5 nests it in processor_config.json, and version 4 saves a separate file. One
        that was saved with a merged adapter wins over the base's.
        """
        if self.merged and (own := Checkpoint(self.merged.file.parent).processor(kind, True)):
            return own
        nested = self.json("processor_config.json", optional=True).get(f"{kind}_processor")
        separate = (
            "preprocessor_config.json" if kind == "image" else f"{kind}_preprocessor_config.json"
        )
        if not (nested or optional or self.has(separate)):
            raise StartError(
                f"{self.folder} has no {separate}, as when a fine-tune is saved without its "
                "processor. Copy the base model's there, or in Python call "
                "AutoProcessor.from_pretrained(BASE_MODEL).save_pretrained(FOLDER)"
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
        if self.template:
            return self.template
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
        if names := [WEIGHTS] if self.has(WEIGHTS) else self._shards():
            return [self.folder / name for name in names]
        raise StartError(f"{self.folder} has no {WEIGHTS}; no other format is loaded")

    def _shards(self) -> list[str]:
        return sorted(set(self.json(INDEX, optional=True).get("weight_map", {}).values()))


def _small_files(listed: set[str]) -> list[str]:
    wanted = SMALL_FILES if "tokenizer.json" in listed else SMALL_FILES | OLDER_TOKENIZER_FILES
    configs = (name for name in listed if re.fullmatch(r"[^/]*config\.json", name))
    return sorted({*(listed & wanted), *configs, *filter(EMBEDDING_MODULE.fullmatch, listed)})


def _is_gguf(path: Path) -> bool:
    """Goes by a folder's files, and by the name of a file or of a model on the hub."""
    if path.is_dir():
        return any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
    return re.search(r"[-_.]gguf\b", path.name, re.IGNORECASE) is not None


def _gguf_refusal(name: str) -> StartError:
    hint = "Its model card names the base model, whose name on the hub can be served"
    return StartError(f"{name}: {unsupported('is in GGUF')}. {hint}")
