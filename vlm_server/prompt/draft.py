"""A prompt that is counted and accepted, before any of its pixels are decoded."""

import hashlib
from dataclasses import dataclass

import numpy as np

from vlm_server.encoders.patches import cut
from vlm_server.families.architecture import Architecture
from vlm_server.prompt.figures import Figure
from vlm_server.prompt.media.failures import refusing
from vlm_server.text_decoder.positions import prompt_positions
from vlm_server.types.request import Prompt, Span


@dataclass(frozen=True)
class Draft:
    token_ids: list[int]
    cache_salt: str | None = None
    figures: tuple[Figure, ...] = ()
    offsets: tuple[int, ...] = ()  # of each view among the tokens

    def finish(self, model: Architecture) -> Prompt:
        """The slow part: decodes, resizes and names each view."""
        salt = hashlib.sha256((self.cache_salt or "").encode(errors="surrogatepass")).digest()
        spans, patches_by_digest, offsets = [], {}, iter(self.offsets)
        for figure in self.figures:
            assert model.vision
            with refusing(figure.param, f"the {figure.kind}"):
                for frames, grid in zip(figure.views(), figure.layout.grids, strict=True):
                    patches = cut(frames, grid, model.vision.patch_size)
                    digest = hashlib.sha256(salt + repr(grid).encode())
                    digest.update(patches.data)
                    spans.append(Span(next(offsets), grid, digest.digest()))
                    patches_by_digest[digest.digest()] = patches
        planar = spans if model.decoder.mrope_sections else ()
        planes = ((span.offset, *span.grid.merged) for span in planar)
        positions = prompt_positions(len(self.token_ids), planes)
        token_ids = np.array(self.token_ids, np.int32)
        return Prompt(token_ids, positions, tuple(spans), salt, patches_by_digest)
