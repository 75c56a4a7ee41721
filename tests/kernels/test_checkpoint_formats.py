"""Each format's reader gives the weights that the format's library does, in every slice."""

import json

import pytest
import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import save_file

from quantized import FORMATS
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.reader import CheckpointReader, ExpertsSlice
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.shard import Shard, TensorSlice

OPS = ReferenceBackend(torch.float32)
OUTPUTS, INPUTS = 40, 256
ALL = TensorSlice(0, OUTPUTS, OUTPUTS)
ONE = torch.ones(1)


def reader_of(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    return CheckpointReader(TensorFiles([folder / "model.safetensors"]))


def modules(**formats):
    """Returns the tensors of a random module in each format, and each module's floats."""
    torch.manual_seed(0)
    tensors, floats = {}, {}
    for module, name in formats.items():
        stored, floats[module] = FORMATS[name].quantize(torch.randn(OUTPUTS, INPUTS))
        tensors |= {f"{module}.{kind}": x for kind, x in stored.items()}
    return tensors, floats


def floats_of(weights):
    assert weights.group_size % 32 == 0
    assert weights.values.shape[1] == weights.group_size * weights.scales.shape[1]
    return OPS.linear(torch.eye(weights.inputs), OPS.pack_linear(weights)).T


@pytest.mark.parametrize("name", FORMATS)
def test_every_slice_has_the_librarys_weights_exactly(tmp_path, name):
    tensors, floats = modules(q=name, k=name)
    reader = reader_of(tmp_path, FORMATS[name].config, tensors)
    assert all(torch.equal(x, floats[key[0]]) for key, x in reader.dequantized())
    for shard in Shard(), Shard(1, 2), Shard(3, 8), Shard(1, 3), Shard(2, 3), Shard(29, 30):
        part = shard.split(OUTPUTS)
        rows = [F.pad(x, (0, 0, 0, 32))[part.start :][: part.length] for x in floats.values()]
        stacked = reader.outputs([("q", part), ("k", part)], with_bias=False)
        assert torch.equal(floats_of(stacked), torch.cat(rows))
        part = shard.split(INPUTS)
        columns = F.pad(floats["q"], (0, 32))[:, part.start :][:, : part.length]
        assert torch.equal(floats_of(reader.inputs("q", part, None)), columns)


@pytest.mark.parametrize(
    ("name", "part", "expected"),
    [
        ("gptq", (0, 256), (4, 64, 256, False)),
        ("gptq 8", (32, 128), (8, 32, 128, False)),  # it starts in the middle of a group
        ("gptq", (16, 112), (4, 64, 128, True)),
        ("gptq act-order", (0, 256), (4, 64, 256, True)),
        ("w8a8", (16, 100), (8, 128, 128, False)),
    ],
)
def test_a_slice_keeps_its_width_and_takes_few_columns(tmp_path, name, part, expected):
    reader = reader_of(tmp_path, FORMATS[name].config, modules(q=name)[0])
    weights = reader.inputs("q", TensorSlice(*part, INPUTS), None)
    is_reordered = weights.input_order is not None
    assert (weights.bits, weights.group_size, weights.values.shape[1], is_reordered) == expected


def test_layers_with_different_groups_are_stacked(tmp_path):
    tensors, floats = modules(q="w4a16 asymmetric", k="w4a16")
    reader = reader_of(tmp_path, FORMATS["w4a16"].config, tensors)
    stacked = reader.outputs([("q", ALL), ("k", ALL)], with_bias=False)
    assert torch.equal(floats_of(stacked), torch.cat([*floats.values()]))


def test_compressed_tensors_follows_g_idx(tmp_path):
    (tensors, floats), order = modules(q="w4a16"), torch.randperm(INPUTS)
    steps = floats["q"] / tensors["q.weight_scale"].repeat_interleave(32, 1)
    tensors["q.weight_g_idx"] = (order // 32).int()
    weights = reader_of(tmp_path, FORMATS["w4a16"].config, tensors).outputs([("q", ALL)], False)
    expected = steps.round() * tensors["q.weight_scale"][:, order // 32]
    assert torch.equal(floats_of(weights), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_weights_of_a_byte_each_follow_g_idx(tmp_path, dtype):
    values = torch.randint(-8, 8, (OUTPUTS, INPUTS)).to(dtype)
    scales, groups = torch.rand(OUTPUTS, INPUTS // 32), torch.randperm(INPUTS) // 32
    tensors = {"q.weight": values, "q.weight_scale": scales, "q.weight_g_idx": groups.int()}
    weights = reader_of(tmp_path, FORMATS["w8a8"].config, tensors).outputs([("q", ALL)], False)
    assert torch.equal(floats_of(weights), values.float() * scales[:, groups])


@pytest.mark.parametrize("name", ["gptq", "gptq 8"])
def test_gptq_with_one_output(tmp_path, name):
    stored, floats = FORMATS[name].quantize(torch.randn(1, INPUTS))
    reader = reader_of(tmp_path, FORMATS[name].config, {f"q.{k}": x for k, x in stored.items()})
    assert torch.equal(reader.matrix("q").dequantized(), floats)


@pytest.mark.parametrize(
    ("bits", "sym", "stored", "meant"),
    [(4, True, 7, 8), (4, True, 8, 8), (8, True, 127, 128), (8, True, 128, 128), (4, False, 8, 9)],
)
def test_symmetric_gptq_is_centred_whichever_way_it_stores_zeros(
    tmp_path, bits, sym, stored, meant
):
    def packed(x):
        return pack_to_int32((x - (1 << bits - 1)).to(torch.int8), bits)

    values = torch.randint(1 << bits, (OUTPUTS, INPUTS))
    tensors = {"q.qweight": packed(values).T, "q.scales": torch.ones(2, OUTPUTS)}
    tensors["q.qzeros"] = packed(torch.full((2, OUTPUTS), stored))
    config = {"quant_method": "gptq", "bits": bits, "group_size": 128, "sym": sym}
    ours = reader_of(tmp_path, config, tensors).matrix("q").dequantized()
    assert torch.equal(ours, (values - meant).float())


def test_fp8_whose_scales_divide(tmp_path):
    values = torch.randn(OUTPUTS, INPUTS).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(1, 9, (OUTPUTS,))
    config = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
    reader = reader_of(tmp_path, config, {"q.weight": values, "q.weight_scale_inv": scales})
    assert torch.equal(reader.matrix("q").dequantized(), values.float() / scales[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_fp8_blocks_are_128_by_128_if_the_config_does_not_say(tmp_path, dtype):
    values = torch.randn(192, 192).to(torch.float8_e4m3fn)
    scales = torch.tensor([[0.5, 2], [4, 8]])
    tensors = {"q.weight": values, "q.weight_scale_inv": scales.to(dtype)}
    ours = reader_of(tmp_path, {"quant_method": "fp8"}, tensors).matrix("q").dequantized()
    assert torch.equal(ours, values.float() * scales.kron(torch.ones(128, 128))[:192, :192])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["fp8 blocks", "fp8 tensors"])
def test_fused_experts(tmp_path, name, transposed):
    tensors, floats = {}, []
    for tensor, shape in ("e.gate_up_proj", (3, 2 * 80, 128)), ("e.down_proj", (3, 128, 80)):
        stored, meant = FORMATS[name].quantize(torch.randn(shape))
        for kind, x in stored.items():
            tensors[tensor + kind.removeprefix("weight")] = (
                x.mT if transposed and x.dim() > 1 else x
            )
        floats.append(meant)
    block = [64, 32] if transposed else [32, 64]  # a block of the tensor as it is stored
    reader = reader_of(tmp_path, FORMATS[name].config | {"weight_block_size": block}, tensors)
    whole = dict(reader.dequantized())
    assert torch.equal(whole["e.down_proj"], floats[1].mT if transposed else floats[1])
    part = ExpertsSlice(128, Shard(1, 2).split(80), 64)
    up, down = reader.fused_experts("e.gate_up_proj", "e.down_proj", 3, part)
    halves = floats[0].unflatten(1, (2, 80)).transpose(0, 1)[:, :, 40:]
    assert torch.equal(floats_of(up), F.pad(halves, (0, 0, 0, 24)).flatten(0, 2))
    assert torch.equal(floats_of(down), F.pad(floats[1][..., 40:], (0, 24)).flatten(0, 1))


@pytest.mark.parametrize("has_shapes", [False, True])
@pytest.mark.parametrize("name", ["w4a16", "w4a16 asymmetric", "w8a16"])
def test_fused_experts_that_are_packed(tmp_path, name, has_shapes):
    tensors, floats = {}, {}
    for tensor, shape in ("e.gate_up_proj", (3, 2 * 64, 192)), ("e.down_proj", (3, 192, 64)):
        stored, floats[tensor] = FORMATS[name].quantize(torch.randn(shape))
        del stored["weight_shape"]
        stored |= {"weight_shape": torch.tensor(shape)} if has_shapes else {}
        tensors |= {tensor + kind.removeprefix("weight"): x for kind, x in stored.items()}
    reader = reader_of(tmp_path, FORMATS[name].config, tensors)
    torch.testing.assert_close(dict(reader.dequantized()), floats, rtol=0, atol=0)
    up, down = reader.fused_experts(*floats, 3, ExpertsSlice(192, Shard(1, 2).split(64), 32))
    halves = floats["e.gate_up_proj"].unflatten(1, (2, 64)).transpose(0, 1)[:, :, 32:]
    assert torch.equal(floats_of(up), halves.flatten(0, 2))
    assert torch.equal(floats_of(down), floats["e.down_proj"][..., 32:].flatten(0, 1))
    with pytest.raises(ValueError, match="but the config implies"):
        reader.fused_experts(*floats, 4, ExpertsSlice(192, Shard().split(64), 64))


@pytest.mark.parametrize(
    ("q", "k", "changes", "message"),
    [
        ("gptq", "gptq 8", {}, "q is stored as int4 and k as int8"),
        ("w8a8", None, {"k.weight": torch.ones(OUTPUTS, INPUTS)}, "as int8 and k as floats"),
        ("gptq", "gptq act-order", {}, "q and k order their inputs differently"),
        ("gptq", "gptq", {"k.g_idx": torch.full((INPUTS,), 4)}, "the g_idx of k"),
        ("gptq", "gptq", {"k.qzeros": torch.ones(4, 4).int()}, "k has 40 values in 4 words"),
        ("w8a8", "w8a8", {"k.weight_scale": torch.ones(7, 1)}, "k.weight has 7 scales"),
        ("w8a8", None, {"k.weight": torch.ones(OUTPUTS, INPUTS).char()}, "lacks its scales"),
        ("fp8 blocks", "w8a8", {}, "k.weight is torch.int8"),
        ("w4a16", "w4a16", {"k.weight_global_scale": ONE}, "k.weight_global_scale beside"),
        ("gptq", "gptq", {"k.spinquant_r1_size": ONE}, "k.spinquant_r1_size beside gptq"),
        ("awq", "awq", {"k.lora_A.weight": ONE}, "k.lora_A.weight beside awq"),
        ("fp8 blocks", "fp8 blocks", {"k.weight_scale": ONE}, "k.weight_scale beside fp8"),
        ("fp8 blocks", "fp8 blocks", {"k.weight": torch.ones(OUTPUTS, INPUTS)}, "beside float"),
        ("w4a16 asymmetric", "w4a16", {}, "implies k.weight_zero_point"),
        ("w8a8 asymmetric", "w8a8", {}, "implies k.weight_zero_point"),
        ("w4a16", "gptq", {}, "k has a qweight, but no quantization_config describes it"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, q, k, changes, message):
    tensors, _ = modules(q=q, **{"k": k} if k else {})
    reader = reader_of(tmp_path, FORMATS[q].config, tensors | changes)
    with pytest.raises(ValueError, match=message):
        reader.outputs([("q", ALL), ("k", ALL)], with_bias=False)


@pytest.mark.parametrize(("name", "kind"), [("awq", "qzeros"), ("gptq act-order", "g_idx")])
def test_a_tensor_that_the_config_implies_is_needed(tmp_path, name, kind):
    tensors, _ = modules(q=name)
    del tensors[f"q.{kind}"]
    with pytest.raises(ValueError, match=f"implies q.{kind}"):
        reader_of(tmp_path, FORMATS[name].config, tensors).matrix("q")


def test_only_the_asymmetric_group_of_a_mixed_checkpoint_needs_zero_points(tmp_path):
    configs = {name: FORMATS[name].config for name in ("w4a16 asymmetric", "w8a8")}
    groups = {name: next(iter(each["config_groups"].values())) for name, each in configs.items()}
    groups["w4a16 asymmetric"] = groups["w4a16 asymmetric"] | {"targets": ["q"]}
    config = configs["w8a8"] | {"format": "mixed-precision", "config_groups": groups}
    tensors, floats = modules(q="w4a16", k="w8a8")
    reader = reader_of(tmp_path, config, tensors)
    assert torch.equal(reader.matrix("k").dequantized(), floats["k"])
    with pytest.raises(ValueError, match=r"implies q\.weight_zero_point"):
        reader.matrix("q")


def test_tensors_that_do_not_change_the_weights_are_allowed(tmp_path):
    tensors, floats = modules(q="w8a8", q_norm="w8a8")
    kinds = "bias", "input_scale", "input_zero_point", "output_scale", "output_zero_point"
    tensors |= {f"q.{kind}": torch.ones(1) for kind in kinds}
    ours = reader_of(tmp_path, FORMATS["w8a8"].config, tensors).matrix("q").dequantized()
    assert torch.equal(ours, floats["q"])


def test_scales_beside_fused_experts_in_floats_are_refused(tmp_path):
    tensors = {"e.gate_up_proj": torch.ones(2, 64, 96), "e.down_proj": torch.ones(2, 96, 32)}
    tensors["e.down_proj_scale_inv"] = torch.ones(2)
    reader = reader_of(tmp_path, FORMATS["fp8 tensors"].config, tensors)
    with pytest.raises(ValueError, match="down_proj_scale_inv beside float weights"):
        reader.fused_experts(*list(tensors)[:2], 2, ExpertsSlice(96, Shard().split(32), 32))


def test_awqs_scaled_activations_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"mlp\.act_fn\.scales"):
        reader_of(tmp_path, FORMATS["awq"].config, {"mlp.act_fn.scales": ONE})


def test_gptq_where_it_cannot_be_used_is_named(tmp_path):
    reader = reader_of(tmp_path, FORMATS["gptq"].config, modules(**{"m.embed_tokens": "gptq"})[0])
    with pytest.raises(ValueError, match="an embedding table in GPTQ"):
        reader.matrix("m.embed_tokens")
    with pytest.raises(ValueError, match="takes it only as floats"):
        reader.tensor("m.embed_tokens.weight")
