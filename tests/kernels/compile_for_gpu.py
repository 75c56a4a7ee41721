"""Compiles the kernels at real models' sizes for a compute capability, such as 90, with no GPU.

It prints each variant's shared memory, registers and spills as JSON. It is a program of its own,
because Triton either interprets or compiles.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from vlm_server.kernels.batches import PagedBatch, SamplingControls, SamplingTensors, StateBatch
from vlm_server.kernels.cuda.backend import CudaBackend
from vlm_server.kernels.layers import DeltaRule, Experts, Linear, Mlp, Norm


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return blank(*shape, dtype=torch.int32)


def floats(*shape):
    return blank(*shape, dtype=torch.float32)


def layer(inputs, outputs, bias=False):
    return Linear(blank(outputs, inputs), blank(outputs) if bias else None, inputs, outputs)


def quantized(ops, kind, inputs, outputs):
    plain = layer(inputs, outputs)
    if kind == "floats":
        return plain
    if kind == "--quantization int8":
        groups = outputs, inputs // 64
        return plain._replace(weight=blank(*groups, 64, dtype=torch.int8), scales=blank(*groups))
    bits, group_size = 4 if "int4" in kind else 8, 64 if inputs % 128 or "--" in kind else 128
    dtype = torch.float8_e4m3fn if kind == "fp8" and ops.has_fp8 else torch.uint8
    return plain._replace(
        weight=blank(outputs, inputs * bits // 8, dtype=dtype),
        bits=bits,
        group_size=group_size,
        group_scales=floats(outputs, inputs // group_size),
        zero_points=None if kind == "fp8" else blank(outputs, inputs // group_size),
        input_order=indices(inputs) if "act-order" in kind else None,
        input_scales=floats(inputs) if "--" in kind else None,
        hadamard="--" in kind,
    )


def paged_batch(rows, sequences, max_query_len):
    tensors = indices(rows), indices(sequences, 2048), indices(sequences + 1), indices(rows, 2)
    return PagedBatch(*tensors, max_query_len=max_query_len)


def call_every_op(ops):
    """Calls the ops as Qwen3-VL-8B does."""
    gated = Mlp(Norm(blank(4096), None, 1e-6), layer(4096, 24576), layer(12288, 4096), "gated_silu")
    norms = (Norm(blank(128), None, 1e-6),) * 2
    for rows, sequences, max_query_len, kv_dtype in (
        (1, 1, 1, ops.dtype),
        (2048, 32, 2048, ops.dtype),
        (32, 32, 4, torch.float8_e4m3fn),
    ):
        cache = ops.new_kv_cache(4096, 8, 16, 128, kv_dtype)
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
    """Calls the ops that differ in Qwen3.5-27B, and in Gemma 4 31B."""
    for rows, heads, kv_heads, dim, rotary_dim, dtype in (
        (32, 24, 4, 256, 64, torch.bfloat16),
        (2048, 24, 4, 256, 64, torch.bfloat16),
        (2048, 32, 16, 256, 256, torch.bfloat16),
        (32, 32, 4, 512, 512, torch.bfloat16),
        (2048, 32, 4, 512, 512, torch.bfloat16),
        (2048, 32, 4, 512, 512, torch.float32),
    ):
        cache = ops.new_kv_cache(4096, kv_heads, 16, dim, dtype)
        paged = paged_batch(rows, 32, 1 if rows == 32 else rows)
        qkv = blank(rows, (heads + 2 * kv_heads) * dim, dtype=dtype)
        norms = (Norm(floats(dim), None, 1e-6),) * (2 if rotary_dim < dim else 3)
        queries = ops.rotate_and_cache(qkv, norms, floats(rows, rotary_dim), cache, paged.slots)
        ops.paged_attention(queries, cache, paged, 1.0)
    norm = Norm(floats(5376), None, 1e-6)
    geglu = Mlp(norm, layer(5376, 43008), layer(21504, 5376), "gated_gelu_tanh")
    for rows in 1, 2048:
        ops.mlp(blank(rows, 5376), geglu)


def call_with_the_largest_tiles(ops):
    """Calls the attention kernels at the sizes that take the most shared memory."""
    for head_dim, dtype in (32, torch.float32), (64, torch.float32), (128, ops.dtype):
        ops.packed_attention(blank(1024, 48 * head_dim, dtype=dtype), 16, None, indices(1024, 2))
    for kv_dtype in torch.float32, torch.float8_e4m3fn:
        cache = ops.new_kv_cache(64, 2, 16, 512, kv_dtype)
        ops.paged_attention(floats(512, 16 * 512), cache, paged_batch(512, 32, 512), 1.0)


def call_with_quantized_weights(ops):
    """Calls the 8B's last projection with each format, and each size of tile."""
    for kind, sizes in {
        "int4 act-order": (1, 16, 2048),
        "--quantization int4": (32,),
        "--quantization int8": (1, 64),
        "int8": (2048,),
        "fp8": (1, 16, 2048),
    }.items():
        for rows in sizes:
            down = quantized(ops, kind, 12288, 4096)
            ops.linear(blank(rows, 12288), down, None, blank(rows, 4096))


def call_experts(ops):
    """Calls the experts of Qwen3-VL-30B-A3B, Qwen3.5-35B-A3B and Gemma 4 26B-A4B."""
    for kind, rows, count, hidden, inner in (
        ("floats", 1, 128, 2048, 768),
        ("floats", 2048, 128, 2048, 768),
        ("fp8", 1024, 256, 2048, 512),
        ("int4", 2048, 128, 2816, 704),
    ):
        up = quantized(ops, kind, hidden, count * 2 * inner)
        down, norm = quantized(ops, kind, inner, count * hidden), Norm(blank(hidden), None, 1e-6)
        gemma = ("gated_gelu_tanh", norm, floats(count)) if hidden == 2816 else ()
        experts = Experts(norm, layer(hidden, count), up, down, 8, True, *gemma)
        ops.experts(blank(rows, hidden), experts, blank(rows, hidden))


def call_recurrent_ops(ops):
    """Calls them as Qwen3.5-27B does."""
    rule = DeltaRule(16, floats(48), floats(48), Norm(blank(128), None, 1e-6))
    for rows, longest, dtype in (
        (32, 1, ops.dtype),
        (2048, 2048, ops.dtype),
        (64, 64, torch.float32),
    ):
        states = StateBatch(indices(33), indices(32), indices(160, 2), longest)
        x, zba = blank(rows, 10240, dtype=dtype), blank(rows, 48 * 130, dtype=dtype)
        qkv = ops.causal_conv(x, floats(4, 10240), floats(200, 3, 10240), states)
        ops.delta_rule(qkv, zba, rule, floats(200, 48, 128, 128), states)


CALLS = (
    call_every_op,
    call_with_wide_heads,
    call_with_the_largest_tiles,
    call_with_quantized_weights,
    call_experts,
    call_recurrent_ops,
)


def compile_all(capability, calls=CALLS):
    compiled, launch = {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )

    def compile_only(function, *inputs, warmup, **options):
        kernel = launch(function, *inputs, warmup=True, **options)
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        compiled[kernel] = f"{function.fn.__module__.rpartition('.')[2]}.{function.fn.__name__}"

    triton.JITFunction.run = compile_only
    ops = CudaBackend(torch.bfloat16, SimpleNamespace(device="meta"), lambda: None)
    ops.has_fp8 = capability >= 89
    for call in calls:
        call(ops)
    return compiled


def resources(kernel):
    """Returns a block's shared memory, and a thread's registers and bytes of spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return {"shared": kernel.metadata.shared, "registers": int(usage[1]), "spilled": int(usage[2])}


if __name__ == "__main__":
    for kernel, name in compile_all(int(sys.argv[1])).items():
        print(json.dumps({"name": name} | resources(kernel)))
