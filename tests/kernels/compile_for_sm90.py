"""Compiles the kernels at real models' sizes, with no GPU. Prints each one's shared memory.

It is a program of its own, because Triton either interprets or compiles.
"""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from vlm_server.kernels.batches import PagedBatch, SamplingControls, SamplingTensors
from vlm_server.kernels.cuda.backend import CudaBackend
from vlm_server.kernels.layers import Linear, Mlp, Norm


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return blank(*shape, dtype=torch.int32)


def floats(*shape):
    return blank(*shape, dtype=torch.float32)


def layer(inputs, outputs, bias=False):
    return Linear(blank(outputs, inputs), blank(outputs) if bias else None, inputs, outputs)


def paged_batch(rows, sequences, max_query_len):
    tensors = indices(rows), indices(sequences, 2048), indices(sequences + 1), indices(rows, 2)
    return PagedBatch(*tensors, max_query_len=max_query_len)


def call_every_op(ops):
    """Calls the ops as Qwen3-VL-8B does."""
    gated = Mlp(Norm(blank(4096), None, 1e-6), layer(4096, 24576), layer(12288, 4096), "gated_silu")
    norms = (Norm(blank(128), None, 1e-6),) * 2
    for rows, sequences, max_query_len, kv_dtype in (
        (1, 1, 1, ops.dtype),
        (2048, 1, 2048, ops.dtype),
        (2048, 32, 2048, ops.dtype),
        (32, 32, 4, torch.float8_e4m3fn),
    ):
        cache = blank(4096, 2, 8, 16, 128, dtype=kv_dtype)
        paged = paged_batch(rows, sequences, max_query_len)
        x = ops.mlp(blank(rows, 4096), gated, blank(rows, 4096))
        qkv = ops.qkv(x, layer(4096, 6144), gated.norm)
        queries = ops.rotate_and_cache(qkv, norms, floats(rows, 128), cache, paged.slots)
        ops.paged_attention(queries, cache, paged, 128**-0.5)
    norm, up, down = (
        Norm(blank(1152), blank(1152), 1e-6),
        layer(1152, 4304, True),
        layer(4304, 1152),
    )
    for activation in "gelu", "gelu_tanh", "quick_gelu":
        ops.mlp(blank(4096, 1152), Mlp(norm, up, down, activation))
    ops.packed_attention(blank(4096, 3456), 16, floats(4096, 72), indices(4096, 2))
    controls = floats(1, len(SamplingControls()))
    seen = blank(1, 151_936, dtype=torch.uint8)
    ops.sample(blank(1, 151_936), SamplingTensors(controls, floats(1, 151_936), seen))


def call_with_wide_heads(ops):
    """Calls the ops that differ in Qwen3.5-27B, and in Gemma 4 31B's global layers."""
    for heads, dim, rotary_dim, num_norms, dtype in (
        (24, 256, 64, 2, torch.bfloat16),
        (32, 512, 512, 3, torch.bfloat16),
        (32, 512, 512, 3, torch.float32),
    ):
        cache, paged = blank(4096, 2, 4, 16, dim, dtype=dtype), paged_batch(2048, 32, 2048)
        qkv, rotations = blank(2048, (heads + 8) * dim, dtype=dtype), floats(2048, rotary_dim)
        norms = (Norm(floats(dim), None, 1e-6),) * num_norms
        queries = ops.rotate_and_cache(qkv, norms, rotations, cache, paged.slots)
        ops.paged_attention(queries, cache, paged, 1.0)
    norm = Norm(floats(5376), None, 1e-6)
    geglu = Mlp(norm, layer(5376, 43008), layer(21504, 5376), "gated_gelu_tanh")
    for rows in 1, 2048:
        ops.mlp(blank(rows, 5376), geglu)


def compile_all():
    compiled, launch = [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )

    def compile_only(kernel, *inputs, warmup, **options):
        compiled.append((kernel.fn, launch(kernel, *inputs, warmup=True, **options)))

    triton.JITFunction.run = compile_only
    ops = CudaBackend(torch.bfloat16, SimpleNamespace(device="meta"), list)
    call_every_op(ops)
    call_with_wide_heads(ops)
    return compiled


if __name__ == "__main__":
    shared = {}
    for function, kernel in compile_all():
        assert ".target sm_90" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        shared[name] = max(shared.get(name, 0), kernel.metadata.shared)
    print(json.dumps(shared))
