"""Quantized checkpoints of each family: what a rank loads, what it answers, and what is planned."""

import json
import shutil
from collections import Counter
from pkgutil import resolve_name

import huggingface_hub
import pytest
import torch
import transformers as hf

import oracle
from chats import ONE_IMAGE
from checkpoints import edited
from gemma4_models import write_gemma4
from quantized import DECODER, FORMATS, write_quantized
from qwen2_vl_models import TEXT, write_model
from qwen3_5_models import write_qwen3_5
from rig import Rig, deploy, settings_for
from text_checkpoints import write_text_model
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.stored import tensor_names
from vlm_server.kernels.layers import FloatWeights
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.weights import WeightReader
from vlm_server.planning.deployment import Deployment
from vlm_server.tools.bench.cost_model import CostModel
from vlm_server.tools.plan import make_plan
from vlm_server.types.errors import StartError

FLOAT32, BFLOAT16 = 2e-4, 0.12
SMALL = {"num_hidden_layers": 1, "num_experts": 4}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
WITH_PART_OF_THE_TOWER = rf"{DECODER}|.*blocks\.[01]\.(attn|mlp).*weight|lm_head.weight"


class RecordingBackend(ReferenceBackend):
    """Lists each matrix that it packs as floats, and counts the widths of the quantized ones."""

    def __init__(self):
        super().__init__(torch.float32)
        self.matrices, self.widths = [], Counter()

    def pack_linear(self, weights, gated=False, weight_format="bf16"):
        layer = super().pack_linear(weights, gated)
        self.matrices.append(self._dequantized_rows(layer, slice(None)))
        self.widths.update([] if isinstance(weights, FloatWeights) else [weights.bits])
        return layer


def last_rank(folder, tp_size):
    deployment, ops = deploy(folder), RecordingBackend()
    config, files = deployment.architecture.decoder, deployment.checkpoint.weight_files()
    # With w8a16, the float copy's matrices are stacked as the quantized ones are.
    reader = WeightReader(files, ops, Shard(tp_size - 1, tp_size), "w8a16")
    resolve_name(config.model_class)(config, reader)
    assert not [name for name in reader.unread if "vis" not in name]
    return ops


@pytest.mark.parametrize(
    ("family", "name", "tp_size"),
    [
        ("qwen2", "gptq act-order", 4),
        ("qwen3_moe", "gptq 8", 2),
        ("qwen3_5_moe", "w8a16", 2),
        ("gemma4", "fp8 blocks", 2),
        ("gemma4", "w4a16", 2),
        ("qwen3_5_moe", "auto-round", 1),
    ],
)
def test_a_rank_loads_the_twins_weights_and_the_plan_knows_their_widths(
    qwen3, tmp_path, family, name, tp_size
):
    (source := tmp_path / "source").mkdir()
    if family == "gemma4":
        whole_groups = {"intermediate_size": 192, "moe_intermediate_size": 96}
        write_gemma4(source, "moe", whole_groups if name == "w4a16" else None, text_only=True)
    elif family == "qwen3_5_moe":
        sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
        text = HYBRID | {"num_experts": 4} | (sizes if name == "auto-round" else {})
        write_qwen3_5(source, moe=True, text=text, text_only=True)
    else:
        write_text_model(source, qwen3, family, **SMALL)
    pattern = rf"(?!.*router){DECODER}"
    given, dequantized = write_quantized(source, tmp_path, name, pattern)
    ours, theirs = last_rank(given, tp_size), last_rank(dequantized, tp_size)
    torch.testing.assert_close(ours.matrices, theirs.matrices, rtol=0, atol=0)

    for _ in "by the tensors' names", "by the config alone":
        deployment = Deployment.resolve(settings_for(given), weights=False)
        stored = (matrix.stored for matrix in deployment.text_spec(tp_size).matrices)
        assert Counter(each.bits for each in stored if each) == ours.widths
        (given / "model.safetensors").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def pair(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    return write_quantized(qwen, folder, "gptq act-order", WITH_PART_OF_THE_TOWER)


def test_answers_are_the_twins_even_if_vision_blocks_differ(pair, caplog):
    given, dequantized = pair
    answer = Rig(given, dtype="float32", quantization="gptq_marlin").answer(ONE_IMAGE)
    assert oracle.gap(dequantized, ONE_IMAGE, answer) < FLOAT32
    assert "unused" not in caplog.text


def test_answers_are_the_twins_on_the_cpu_kernels(pair):
    given, dequantized = pair
    assert oracle.gap(dequantized, ONE_IMAGE, Rig(given).answer(ONE_IMAGE)) < BFLOAT16


def test_plan_and_bench_count_the_stored_bytes(pair):
    ours, theirs = (make_plan(settings_for(folder), []) for folder in pair)
    assert (ours["checkpoint_format"], theirs["checkpoint_format"]) == ("gptq", None)
    deployment = deploy(pair[0])
    layers = deployment.vision_spec(1).layers
    assert [sum(bool(m.stored) for m in layer.matrices) for layer in layers] == [4, 4, 0]
    weights = [plan["ranks"][0]["bytes"]["weights"] for plan in (ours, theirs)]
    assert weights[0] < 0.8 * weights[1]
    read = [CostModel.of(deploy(folder), None).weight_bytes for folder in pair]
    assert 4.5 / 16 <= read[0] / read[1] <= 5 / 16  # in groups of 64, or of 32 where those are cut


def test_a_plan_for_trainium_gives_quantized_layers_no_nki_kernel(pair):
    kernels = make_plan(settings_for(pair[0], device="neuron"), [])["kernels"]
    in_decode = {each["op"]: each["reason"] for each in kernels if each["graph"] == "decode"}
    assert in_decode["qkv"] == in_decode["mlp"] == "its weights are quantized"


def test_a_methods_name_is_refused_for_a_float_checkpoint(qwen):
    with pytest.raises(StartError, match="quantization is awq, but the checkpoint is not"):
        deploy(qwen, quantization="awq")


def changed(name, **keys):
    return {"quantization_config": FORMATS[name].config | keys}


def with_weights(**keys):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4} | keys}
    return changed("w4a16", config_groups={"group_0": group})


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
        ({"text_config": {"quantization_config": {"quant_method": "mxfp4"}}}, "MXFP4"),
        (changed("w4a16", format="nvfp4-pack-quantized"), "NVFP4"),
        (changed("w4a16", format="marlin-24"), "marlin-24"),
        (changed("w4a16", transform_config={"config_groups": {}}), "transform_config"),
        (changed("awq", version="GEMV"), "gemv"),
        (changed("gptq", bits=3), "3-bit integers"),
        (changed("gptq", dynamic={"+:.*mlp": {"bits": 2}}), "2-bit integers"),
        (changed("gptq", group_size=16), "groups of 16"),
        (changed("gptq", checkpoint_format="marlin"), "marlin"),
        (changed("gptq", rotation="hadamard"), "rotation"),
        (changed("awq", rotation="hadamard"), "rotation"),
        (changed("gptq", rotation_config={"block_size": 32}), "rotation_config"),
        (changed("awq", spinquant_config={"r4": True}), "spinquant_config"),
        (changed("gptq", adapter={"name": "lora", "rank": 32}), "adapter"),
        (changed("gptq", pack_dtype="int16"), "int16"),
        (changed("gptq", format="gptq_p", checkpoint_format=None), "gptq_p"),
        (changed("awq", format="gemv_fast"), "gemv_fast"),
        (changed("awq", version="gemm", backend="llm-awq"), "llm-awq"),
        (changed("fp8 blocks", format="float8_e5m2"), "float8_e5m2"),
        (changed("fp8 blocks", expert_dtype="fp4"), "fp4"),
        (changed("w4a16", moe_sparsity_config={"method": "novice"}), "moe_sparsity_config"),
        (changed("w4a16", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (changed("w4a16", format="dense", quantization_status="frozen"), "not yet rounded"),
        (with_weights(type="codebook"), "codebook"),
        (with_weights(strategy="tensor_group", group_size=32), "tensor_group"),
        (changed("auto-round", data_type="mx_int", packing_format="auto_round"), "mx_int"),
        (changed("auto-round", packing_format="auto_round:mlx"), "auto_round:mlx"),
        (changed("auto-round", act_bits=8), "act_bits"),
        (changed("auto-round", extra_config={"a": {"bits": 2}}), "2-bit integers"),
        (changed("auto-round", extra_config={"a": {"data_type": "fp8"}}), "data type fp8"),
        (changed("auto-round awq", extra_config={"a": {"bits": 8}}), "AWQ with 8 bits"),
    ],
)
def test_other_formats_are_refused_by_their_config(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match=f"{named}.*not supported: use .*--quantization int4"):
        Checkpoint(tmp_path).quantization()


@pytest.mark.parametrize(
    ("layout", "status"), [("dense", "compressed"), ("pack-quantized", "decompressed")]
)
def test_floats_that_compressed_tensors_does_not_round_again_are_plain(tmp_path, layout, status):
    config = changed("w4a16", format=layout, quantization_status=status)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Checkpoint(tmp_path).quantization() is None


def test_keys_that_only_gptqs_own_file_has_count_too(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "rotation": "hadamard"}))
    (tmp_path / "config.json").write_text(json.dumps(changed("awq")))
    assert Checkpoint(tmp_path).quantization().method == "awq"
    (tmp_path / "config.json").write_text(json.dumps(changed("gptq")))
    with pytest.raises(StartError, match="rotation"):
        Checkpoint(tmp_path).quantization()


@pytest.mark.parametrize(("algorithm", "named"), [("FP8", "modelopt"), ("NVFP4", "NVFP4")])
def test_modelopt_is_refused_by_its_own_file(tmp_path, algorithm, named):
    config = {"quantization": {"quant_algo": algorithm}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match=f"is quantized with {named}"):
        Checkpoint(tmp_path).quantization()


def test_gguf_is_refused_by_its_name_or_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "HfApi", None)
    (tmp_path / "a.gguf").touch()
    for model in tmp_path, tmp_path / "a.gguf", "some/Model-GGUF", "some/Model-GGUF:Q4_K_M":
        with pytest.raises(StartError, match="is in GGUF"):
            Checkpoint.find(str(model))


@pytest.mark.parametrize("name", ["gptq", "w4a16", "w8a8"])
def test_a_quantized_head_is_used_even_if_the_config_ties_it(qwen3, tmp_path, name):
    source = write_text_model(tmp_path / "source", qwen3, "qwen2", **SMALL)
    given, _ = write_quantized(source, tmp_path, name, "lm_head.weight")
    edited(given, "config.json", {"tie_word_embeddings": True})
    assert not deploy(given).architecture.decoder.tie_word_embeddings


def test_without_weights_the_index_gives_the_older_names_of_qwen2_5_vl(tmp_path):
    tower = {"depth": 1, "fullatt_block_indexes": [0], "tokens_per_second": 2, "num_heads": 2}
    tower |= {"hidden_size": 160, "intermediate_size": 172, "out_hidden_size": TEXT["hidden_size"]}
    (source := tmp_path / "source").mkdir()
    write_model(source, hf.Qwen2_5_VLForConditionalGeneration, tower)
    given, _ = write_quantized(source, tmp_path, "gptq")
    expected, names = deploy(given).decoder_spec, tensor_names(Checkpoint(given))
    assert "model.layers.0.mlp.up_proj.qweight" in names
    (given / "model.safetensors").unlink()
    index = {"weight_map": dict.fromkeys(names, "model-1.safetensors")}
    (given / "model.safetensors.index.json").write_text(json.dumps(index))
    assert Deployment.resolve(settings_for(given), weights=False).decoder_spec == expected


def test_without_weights_the_configs_exceptions_are_followed(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "configs", ignore=shutil.ignore_patterns("model*"))
    ignore = ["re:.*self_attn", "model.language_model.layers.1.mlp.down_proj"]
    edited(folder, "config.json", changed("w4a16", ignore=ignore))
    spec = Deployment.resolve(settings_for(folder), weights=False).decoder_spec
    stored = [[m.role for m in each if m.stored] for each in (spec.others, spec.layers[1].matrices)]
    assert stored == [["head"], ["mlp_up"]]


def test_without_weights_auto_rounds_exceptions_are_followed(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "configs", ignore=shutil.ignore_patterns("model*"))
    extra = {r".*self_attn\..*": {"bits": 16, "data_type": "fp"}, "lm_head": {"bits": 8}}
    extra["model.language_model.layers.1.mlp.down_proj"] = {"bits": 8, "group_size": None}
    edited(folder, "config.json", changed("auto-round", extra_config=extra))
    spec = Deployment.resolve(settings_for(folder), weights=False).decoder_spec
    bits = {m.role: m.stored.bits for m in (*spec.others, *spec.layers[1].matrices) if m.stored}
    assert bits == {"head": 8, "mlp_up": 4, "mlp_down": 8}
