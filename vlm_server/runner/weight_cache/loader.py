"""Gives a rank its weight readers, and saves what they have packed."""

import logging
import time
from collections.abc import Callable

from vlm_server.kernels.adapters import AdapterSet
from vlm_server.kernels.backend import Backend
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.specs import WeightFormat
from vlm_server.kernels.weights import WeightReader
from vlm_server.planning.deployment import Deployment
from vlm_server.runner.weight_cache.file import Contents
from vlm_server.runner.weight_cache.folder import CacheFolder
from vlm_server.runner.weight_cache.key import cache_key
from vlm_server.runner.weight_cache.reader import CachingReader, Ledger
from vlm_server.text_decoder.config import LM_HEAD

# Weights that are smaller, or that were packed faster than a disk reads, are not worth a file.
MIN_BYTES = 32 << 20
DISK_BYTES_PER_SECOND = 2e9
PROGRESS_SECONDS = 3

log = logging.getLogger("vlm_server.engine")


class WeightLoader:
    def __init__(self, deployment: Deployment, is_first_rank: bool) -> None:
        """Rank 0 logs progress and checks adapters, because only it always reads both towers."""
        self._deployment, self._is_first_rank = deployment, is_first_rank
        self._readers: list[WeightReader] = []
        self._saves: list[Callable[[], None]] = []
        self._num_tensors = 0
        self._logged_at = time.monotonic()

    @property
    def unread(self) -> set[str]:
        """The stored tensors that no reader has loaded, outside a tower that is left out."""
        model, config = (
            self._deployment.architecture,
            self._deployment.checkpoint.json("config.json"),
        )
        if model.vision or not config.get("vision_config"):
            return self._all_unread
        decoder = f"{model.decoder.prefix}.", f"{LM_HEAD}."
        return {name for name in self._all_unread if name.startswith(decoder)}

    @property
    def _all_unread(self) -> set[str]:
        return set.intersection(*(reader.unread for reader in self._readers))

    def reader(
        self, tower: str, ops: Backend, shard: Shard, weight_format: WeightFormat
    ) -> WeightReader:
        checkpoint, buckets, adapters = self._deployment.checkpoint, self._deployment.buckets, None
        if checkpoint.adapters:
            num_rows = 1 if tower == "vision" else max(*buckets.prefill, *buckets.decode)
            adapters = AdapterSet(checkpoint.adapters, ops, num_rows)
        files, merged = checkpoint.weight_files(), checkpoint.merged
        arguments = files, ops, shard, weight_format, merged, adapters
        if isinstance(ops, CpuBackend):
            ledger = Ledger({}, self._log_progress)
            self._connect(ledger, f"{tower}-{shard.tp_rank}", ops.name)
            reader: WeightReader = CachingReader(ledger, *arguments)
        else:
            reader = WeightReader(*arguments)
        self._num_tensors = len(reader.unread)
        self._readers.append(reader)
        return reader

    def finish(self) -> None:
        """Writes a file for each reader that had to pack, if loading it will be quicker."""
        if self._deployment.checkpoint.adapters and self._is_first_rank:
            self._check_adapters()
        self._readers.clear()  # they refer back to this object, and keep the checkpoint mapped
        while self._saves:
            self._saves.pop(0)()

    def _check_adapters(self) -> None:
        """Refuses an update of a module that is used, but not as a linear layer of its own."""
        handled = {name.rpartition(".")[0] for name in self._all_unread}
        handled = handled.union(*(each.adapters.applied for each in self._readers if each.adapters))
        for adapter in self._deployment.checkpoint.adapters:
            if missed := adapter.updates.keys() - handled:
                raise ValueError(
                    f"the adapter {adapter.name} changes {min(missed)}, so it cannot share its "
                    f"base. Serve it alone, which merges it: vlm-server serve {adapter.file.parent}"
                )

    def _connect(self, ledger: Ledger, name: str, kernels: str) -> None:
        """Fills the ledger from its cache file, and arranges for `finish` to write that file."""
        target = self._deployment.target
        if not target.weight_cache_bytes or not (key := self._current_key(kernels)):
            return
        folder = CacheFolder(target.cache, target.weight_cache_bytes, key)
        ledger.cached = folder.load(name)

        def save() -> None:
            if ledger.loaded.keys() <= ledger.cached.keys():
                return
            contents = Contents(ledger.loaded)
            is_slow = ledger.packing_seconds > contents.size / DISK_BYTES_PER_SECOND
            is_worthwhile = bool(ledger.cached) or (is_slow and contents.size >= MIN_BYTES)
            # The key has changed if the checkpoint was written to while it was being packed.
            if is_worthwhile and self._current_key(kernels) == key:
                folder.save(name, contents)

        self._saves.append(save)

    def _current_key(self, kernels: str) -> str | None:
        try:
            return cache_key(self._deployment, kernels)
        except OSError:  # the reader reports a weight file that is missing
            return None

    def _log_progress(self) -> None:
        if self._is_first_rank and time.monotonic() - self._logged_at >= PROGRESS_SECONDS:
            done = self._num_tensors - len(self._all_unread)
            log.info("Packing weights: %d of %d tensors", done, self._num_tensors)
            self._logged_at = time.monotonic()
