"""Reads tensors by name from a checkpoint's safetensors files, without interpreting them."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm_server.kernels.checkpoint_formats.names import usual_name


class TensorFiles:
    """Finds tensors by name, and keeps track of those that nobody has asked for."""

    def __init__(self, files: Iterable[Path]) -> None:
        paths = list(files)
        self.folder = Path(paths[0]).parent if paths else None  # where the configs are
        opened = [_open(path) for path in paths]
        # For each usual name: the file, and the name that the tensor has in it.
        self._files = {usual_name(x): (file, x) for file in opened for x in file.keys()}  # noqa: SIM118
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def has_corrected_names(self) -> bool:
        return any(name != stored for name, (_, stored) in self._files.items())

    def read(self, name: str) -> Tensor:
        """Returns a view of the mapped file, so only the parts that are used come from disk."""
        if name not in self._files:
            raise ValueError(f"the checkpoint has no tensor named {name}")
        self.unread.discard(name)
        file, stored = self._files[name]
        tensor: Tensor = file.get_tensor(stored)
        return tensor

    def read_optional(self, name: str) -> Tensor | None:
        return self.read(name) if name in self else None

    def unread_with(self, prefix: str) -> list[str]:
        """Lists the unread tensors whose names start with `prefix`."""
        start, end = (bisect_left(self._sorted, x) for x in (prefix, prefix + "\U0010ffff"))
        return [name for name in self._sorted[start:end] if name in self.unread]

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._files)


def _open(file: Path) -> safe_open:
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged or cut short: {error}") from error
