"""Mistakes that a port can make. Each takes a function like `setattr`, to plant itself with."""

import os
from pathlib import Path

from PIL.Image import Resampling

from vlm_server.encoders.qwen3_vl_geometry import Qwen3VLGeometry
from vlm_server.engine.page_pool import PagePool
from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder import decoder

HERE = Path(__file__).parent


def plant(name, monkeypatch):
    """In this process and in those that it starts."""
    globals()[name](monkeypatch.setattr)
    for folder in HERE, HERE / "planted":
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PLANTED_FAULT", name)


def transposed_vision_weight(put):
    _transpose(put, "blocks.1.attn.proj.weight")


def transposed_decoder_weight(put):
    _transpose(put, "layers.17.self_attn.o_proj.weight")


def swapped_rotary_axes(put):
    right = decoder.frequency_axes
    put(decoder, "frequency_axes", lambda *sizes: -right(*sizes) % 3)


def wrong_resize_filter(put):
    put(
        Qwen3VLGeometry,
        "views",
        lambda _, image, layout: [image.resize(layout.size, Resampling.LANCZOS)],
    )


def missing_deepstack_addition(put):
    right = decoder.Decoder.forward

    def forward(self, caches, batch, *additions):
        return right(self, caches, batch, *additions[:2])

    put(decoder.Decoder, "forward", forward)


def prefix_hits_on_the_wrong_pages(put):
    right = PagePool._hits
    put(PagePool, "_hits", lambda self, sequence: right(self, sequence)[::-1][1:])


def one_expert_too_few(put):
    right = WeightReader.experts

    def experts(self, norm, name, count, chosen, inner):
        return right(self, norm, name, count, chosen - ("layers.1." in name), inner)

    put(WeightReader, "experts", experts)


def _transpose(put, ending):
    right = WeightReader._read

    def read(self, name):
        return right(self, name).T.contiguous() if name.endswith(ending) else right(self, name)

    put(WeightReader, "_read", read)
