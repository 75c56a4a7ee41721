"""Inspects a checkpoint's safetensors files without torch, and compares them with its config."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vlm_server.families.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, Checkpoint
from vlm_server.kernels.checkpoint_formats.names import usual_name
from vlm_server.text_decoder.config import LM_HEAD
from vlm_server.types.errors import StartError

if TYPE_CHECKING:
    from vlm_server.families.architecture import Architecture

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's limit
CHUNK_BYTES = 1 << 18
SAMPLE_BYTES = 4096
VALUE_TENSORS = "weight", "weight_packed", "qweight"  # a module's matrix is in one of these

log = logging.getLogger(__name__)


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    file: Path
    offset: int
    size: int  # in bytes

    def chunks(self, chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
        with self.file.open("rb", buffering=0) as file:
            file.seek(self.offset)
            for done in range(0, self.size, chunk_bytes):
                yield file.read(min(chunk_bytes, self.size - done))

    def equals(self, other: "StoredTensor") -> bool:
        if (self.dtype, self.shape, self.size) != (other.dtype, other.shape, other.size):
            return False
        return all(a == b for a, b in zip(self.chunks(), other.chunks(), strict=True))


def reconcile_with_weights(model: "Architecture", checkpoint: Checkpoint) -> "Architecture":
    """Turns `tie_word_embeddings` off if the stored LM head differs from the embeddings.

    It also warns of weight files that are not read, and of tensors that are in several files.
    """
    if not (stored := _stored_tensors(checkpoint)):
        return model
    files = set(checkpoint.folder.glob("*.safetensors")) - set(checkpoint.weight_files())
    if others := sorted(file.name for file in files):
        log.warning("These files are not part of the model, and are not read: %s", others)
    if repeated := [name for name, n in Counter(each.name for each in stored).items() if n > 1]:
        log.warning(
            "%d tensors are in several files, and only the last copy is read, such as %r",
            len(repeated),
            repeated[0],
        )
    tensors = {tensor.name: tensor for tensor in stored}
    head, table = (
        next(filter(None, (tensors.get(f"{module}.{kind}") for kind in VALUE_TENSORS)), None)
        for module in (LM_HEAD, model.decoder.embeddings)
    )
    if model.decoder.tie_word_embeddings and head and table and not head.equals(table):
        log.warning(
            "tie_word_embeddings is set, but %s has values of its own: they are used", LM_HEAD
        )
        return replace(model, decoder=replace(model.decoder, tie_word_embeddings=False))
    return model


def fingerprint(checkpoint: Checkpoint) -> str | None:
    """Hashes the first bytes of every tensor. Returns None if the weights cannot be read."""
    digest, tensors = hashlib.sha256(), sorted(_stored_tensors(checkpoint))
    if checkpoint.is_adapter:  # its config names its base, and scales its updates
        digest.update(json.dumps(checkpoint.json(ADAPTER_CONFIG), sort_keys=True).encode())
    for tensor in tensors:
        digest.update(tensor.name.encode() + next(tensor.chunks(SAMPLE_BYTES), b""))
    return digest.hexdigest()[:16] if tensors else None


def tensor_names(checkpoint: Checkpoint) -> set[str]:
    """Lists the stored tensors. If the weights are absent or damaged, it goes by their index."""
    if stored := _stored_tensors(checkpoint):
        return {tensor.name for tensor in stored}
    index = checkpoint.json(INDEX, optional=True)
    return set(map(usual_name, index.get("weight_map") or ()))


def _stored_tensors(checkpoint: Checkpoint) -> list[StoredTensor]:
    """Lists the tensors of all weight files, or none if a file is absent or damaged.

    That is no error here, because `plan` needs no weights and the loader reports both cases.
    """
    try:
        if checkpoint.is_adapter:
            return list(read_header(checkpoint.folder / ADAPTER_WEIGHTS))
        return [tensor for file in checkpoint.weight_files() for tensor in read_header(file)]
    except (StartError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


def read_header(path: Path) -> Iterator[StoredTensor]:
    """Parses a header, since safetensors gives no offsets and needs torch to read bfloat16."""
    with path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > MAX_HEADER_BYTES:
            raise ValueError("not a safetensors file")
        header = json.loads(file.read(length))
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            offset = 8 + length + start
            dtype, shape = entry["dtype"], entry["shape"]
            yield StoredTensor(usual_name(name), dtype, shape, path, offset, end - start)
