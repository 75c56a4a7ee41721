"""Turns a request's prediction and its PDFs' text layers into tokens to draft from."""

import asyncio
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Executor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.media.isolation import call_with_file
from vlm_server.prompt.media.pdf_text import read_text
from vlm_server.prompt.text import SLICE_CHARACTERS
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.prompt.workers import WorkerPool
from vlm_server.types.request import DraftText

MAX_TOKENS = 1 << 16  # of a request's draft text; the rest is left out
MAX_CHARACTERS = 4 * MAX_TOKENS
MAX_SECONDS = 3  # for all of a request's PDFs; then the worker is ended, and there is no text
REMEMBERED_DOCUMENTS = 64
# PDFium replaces a hyphen that ends a line, with the line break, by U+FFFE or U+0002.
REPLACEMENTS = str.maketrans(
    {"\ufffe": "", "\x02": "", "\N{SOFT HYPHEN}": "", "\r": "", "\N{NO-BREAK SPACE}": " "}
    | dict(zip("\ufb00\ufb01\ufb02\ufb03\ufb04", ["ff", "fi", "fl", "ffi", "ffl"], strict=True))
)
LINE_BREAK = re.compile(r" ?(?<!\n)\n(?!\n)")

Tokens = NDArray[np.int32]


class DraftTexts:
    """Remembers recent text layers, so that a chat's later turns do not wait for them again."""

    def __init__(
        self, tokenizer: GuardedTokenizer, vocab_size: int, workers: WorkerPool, threads: Executor
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._workers, self._threads = workers, threads
        self._layers = OrderedDict[tuple[bytes, str | None], Tokens]()  # least recently used first
        self._lock = threading.Lock()

    async def read(self, prompt: TokenizedPrompt, budget: RequestBudget) -> DraftText | None:
        documents = dict(item.document for item in prompt.media_items if item.document)
        if not (documents or prompt.prediction):
            return None
        prediction = np.empty(0, np.int32)
        if prompt.prediction:
            # Special tokens are safe here, and an earlier answer may have them, as docling's do.
            text = prompt.prediction[:MAX_CHARACTERS]
            prediction = await asyncio.to_thread(self._encode, text, has_special_tokens=True)
        parts = [prediction]
        if documents:
            # The last document comes first, because a chat is most likely about that one.
            work = partial(
                self._read_layers, reversed(documents.items()), prompt.cache_salt, budget
            )
            parts += await asyncio.get_running_loop().run_in_executor(self._threads, work)
        token_ids = np.concatenate(parts)[:MAX_TOKENS]
        return DraftText(token_ids, len(prediction)) if len(token_ids) else None

    def _read_layers(
        self, documents: Iterable[tuple[bytes, memoryview]], salt: str | None, budget: RequestBudget
    ) -> list[Tokens]:
        layers, deadline = list[Tokens](), time.monotonic() + MAX_SECONDS

        def check() -> None:
            budget.raise_if_cancelled()
            if time.monotonic() > deadline:
                raise TimeoutError

        for digest, data in documents:
            if sum(map(len, layers)) >= MAX_TOKENS or time.monotonic() > deadline:
                break
            if (layer := self._layers.get((digest, salt))) is None:
                try:
                    call = partial(self._workers.call, check)
                    text = call_with_file(call, read_text, data, MAX_CHARACTERS)
                except Exception:  # whatever went wrong, the answer is the same without drafts
                    budget.raise_if_cancelled()
                    text = ""
                layer = self._encode(as_model_output(text))
            layers.append(layer)
            with self._lock:
                self._layers[digest, salt] = layer
                self._layers.move_to_end((digest, salt))
                if len(self._layers) > REMEMBERED_DOCUMENTS:
                    self._layers.popitem(last=False)
        return layers

    def _encode(self, text: str, has_special_tokens: bool = False) -> Tokens:
        """Tokenizes in slices, which bounds the memory. A cut spoils only a token or two."""
        token_ids: list[int] = []
        for start in range(0, len(text), SLICE_CHARACTERS):
            piece = text[start : start + SLICE_CHARACTERS].encode(errors="replace").decode()
            if has_special_tokens:  # after the cut, which would otherwise spell out a secret alias
                piece = self._tokenizer.trust(piece)
            token_ids += (n for n in self._tokenizer.encode(piece, "") if n < self._vocab_size)
            if len(token_ids) >= MAX_TOKENS:
                break
        return np.array(token_ids[:MAX_TOKENS], np.int32)


def as_model_output(layer: str) -> str:
    """Returns a text layer twice, as models write it: with its lines joined, and line by line."""
    if not (lines := layer.translate(REPLACEMENTS).strip()):
        return ""
    return f"{LINE_BREAK.sub(' ', lines)}\n\n{lines}"
