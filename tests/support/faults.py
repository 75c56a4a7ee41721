"""Faults that a port could have. Each function plants one with `put`, which acts as `setattr`."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Resampling

from vlm_server.encoders import qwen2_5_vl
from vlm_server.encoders.qwen2_5_vl_geometry import Qwen25VLGeometry
from vlm_server.encoders.qwen3_vl_geometry import Qwen3VLGeometry
from vlm_server.engine.full_attention import FullAttentionManager
from vlm_server.engine.recurrent_state import RecurrentStateManager
from vlm_server.families import gemma4
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.text_decoder import qwen3_5_blocks, rotary
from vlm_server.text_decoder.blocks import MixtureOfExperts
from vlm_server.text_decoder.gemma4_config import ProportionalRope
from vlm_server.text_decoder.qwen3_vl import Qwen3VLDecoder

HERE = Path(__file__).parent


def plant(name, monkeypatch):
    """Plants a fault in this process and in the processes that it starts."""
    globals()[name](monkeypatch.setattr)
    for folder in HERE, HERE / "planted":
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PLANTED_FAULT", name)


def transposed_vision_weight(put):
    _transpose(put, "blocks.1.attn.proj.weight")


def transposed_decoder_weight(put):
    _transpose(put, "layers.17.self_attn.o_proj.weight")


def wrong_resize_filter(put):
    put(
        Qwen3VLGeometry,
        "views",
        lambda _, image, layout: [image.resize(layout.size, Resampling.LANCZOS)],
    )


def prefix_hits_on_the_wrong_pages(put):
    correct = FullAttentionManager.find_hits

    def find_hits(*arguments):
        hits = correct(*arguments)
        return hits[:1] * len(hits)

    put(FullAttentionManager, "find_hits", find_hits)


def swapped_rotary_axes(put):
    correct = rotary.frequency_axes
    put(rotary, "frequency_axes", lambda *arguments: -correct(*arguments) % 3)


def missing_deepstack_addition(put):
    correct = Qwen3VLDecoder.forward

    def forward(self, caches, batch, *features):
        return correct(self, caches, batch, *features[:2])

    put(Qwen3VLDecoder, "forward", forward)


def one_expert_too_few(put):
    correct = MixtureOfExperts.read

    def read(weights, name, norm, *, top_k, **sizes):
        return correct(weights, name, norm, top_k=top_k - ("layers.1." in name), **sizes)

    put(MixtureOfExperts, "read", read)


def full_attention_in_every_block(put):
    correct = qwen2_5_vl.sort_into_windows

    def one_window(grid, side):
        return correct(grid, side)._replace(lengths=[grid.patches])

    put(qwen2_5_vl, "sort_into_windows", one_window)


def interleaved_rotary_sections(put):
    correct = rotary.frequency_axes

    def frequency_axes(head_dim, mrope):
        return correct(head_dim, mrope._replace(interleaved=True))

    put(rotary, "frequency_axes", frequency_axes)


def time_step_ignores_the_frame_rate(put):
    """Assumes the 2 frames a second that were asked for, not the rate that sampling gave."""
    correct = Qwen25VLGeometry._time_positions

    def time_positions(self, video, times):
        asked = [number / 2 for number in range(len(times))]
        return correct(self, video._replace(sampled_seconds=len(times) / 2), asked)

    put(Qwen25VLGeometry, "_time_positions", time_positions)


def time_step_rounded_early(put):
    correct = Qwen25VLGeometry._time_positions

    def time_positions(self, video, times):
        right = correct(self, video, times)
        return tuple(right[1] * pair for pair in range(len(right)))

    put(Qwen25VLGeometry, "_time_positions", time_positions)


def qk_norms_without_their_offset(put):
    correct = qwen3_5_blocks.read_norm
    put(qwen3_5_blocks, "read_norm", lambda *given, offset=None: correct(*given, offset=0))


def state_not_cleared(put):
    """A new sequence starts from whatever its slot's last owner left there."""
    correct = RecurrentStateManager.admit

    def admit(self, sequence, hit):
        correct(self, sequence, hit)
        if not hit:
            self.held[sequence].current = self.held[sequence].own

    put(RecurrentStateManager, "admit", admit)


def convolution_forgets_between_prefill_chunks(put):
    correct, empty_slots = CpuBackend.causal_conv, torch.zeros(1024, dtype=torch.int32)

    def causal_conv(self, x, taps, history, states):
        if states.max_query_len != 1:
            states = states._replace(initial_slots=empty_slots[: states.initial_slots.shape[0]])
        return correct(self, x, taps, history, states)

    put(CpuBackend, "causal_conv", causal_conv)


def causal_images(put):
    correct = gemma4.decoder_config

    def decoder_config(*given):
        return replace(correct(*given), bidirectional_images=False)

    put(gemma4, "decoder_config", decoder_config)


def window_off_by_one(put):
    """Counts the window without the token itself."""
    correct = gemma4.decoder_config

    def decoder_config(*given):
        config = correct(*given)
        wider = (x._replace(window=x.window and x.window + 1) for x in config.layer_types)
        return replace(config, layer_types=tuple(wider))

    put(gemma4, "decoder_config", decoder_config)


def rotary_pairs_within_the_turned_part(put):
    """Pairs the channels of Gemma 4's global heads as Qwen3.5 does, and not across the head."""
    correct = ProportionalRope.frequencies
    put(ProportionalRope, "frequencies", lambda *given: np.trim_zeros(correct(*given)))


def _transpose(put, ending):
    correct = TensorFiles.read

    def read(self, name):
        return correct(self, name).T.contiguous() if name.endswith(ending) else correct(self, name)

    put(TensorFiles, "read", read)
