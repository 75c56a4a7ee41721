"""The Neuron back end, with stand-ins for the device and the kernels."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import adapters
import gemma4_models
import oracle
import trainium
from chats import CHATS
from live import run
from rig import GREEDY, Rig, deploy
from trainium import FEW_GRAPHS
from vlm_server import LLM, SamplingParams
from vlm_server.kernels.reference.backend import EagerGraph
from vlm_server.planning.nki import kernel_choices
from vlm_server.runner.prefill_packing import PrefillPacker
from vlm_server.types.step import Chunk

SOME = list(CHATS.values())


@pytest.mark.parametrize(
    ("tp_size", "dtype", "kv_cache_dtype", "tolerance"),
    [
        (2, "bfloat16", "auto", 0.12),
        pytest.param(1, "bfloat16", "fp8", 0.5, marks=pytest.mark.slow),
        pytest.param(1, "float32", "auto", 2e-4, marks=pytest.mark.slow),
    ],
)
def test_real_ranks_agree_with_transformers(
    sdk, wide, tmp_path, monkeypatch, capfd, tp_size, dtype, kv_cache_dtype, tolerance
):
    monkeypatch.setenv("TORCH_LOGS", "dynamo")
    settings = {
        "tensor_parallel_size": tp_size,
        "dtype": dtype,
        "kv_cache_dtype": kv_cache_dtype,
        "compiled_artifacts": str(tmp_path),
    }
    with LLM(wide, **FEW_GRAPHS, **settings) as llm:
        start = capfd.readouterr().err
        outputs = llm.chat(SOME, GREEDY, use_tqdm=False)
        assert "start tracing" in start
        assert "start tracing" not in capfd.readouterr().err
    for chat, output in zip(SOME, outputs, strict=True):
        assert oracle.gap(wide, chat, oracle.tokens_of(output)) < tolerance
    assert start.count("the NKI kernel") == (9 if dtype == "bfloat16" else 0)
    graphs = 9 + (tp_size > 1)  # with the broadcast of image features
    assert f"Graph {graphs} of {graphs} is ready" in start
    assert len(list(tmp_path.glob("manifests/*.json"))) == 1


@pytest.mark.slow
def test_split_encoders_run_the_same_graphs_whatever_views_each_gets(sdk, wide, tmp_path):
    tp_sizes = {"tensor_parallel_size": 4, "vision_tensor_parallel_size": 2}
    settings = FEW_GRAPHS | {"vision_buckets": [128, 256], "compiled_artifacts": str(tmp_path)}
    with LLM(wide, **settings, **tp_sizes) as llm:
        for chat in SOME:
            (output,) = llm.chat(chat, GREEDY, use_tqdm=False)
            assert oracle.gap(wide, chat, oracle.tokens_of(output)) < 0.12


@pytest.mark.slow
def test_an_adapter_beside_its_base_agrees_with_peft(sdk, wide, tmp_path):
    network, chat = adapters.write_adapter(wide, tmp_path / "adapter"), CHATS["one image"]
    settings = FEW_GRAPHS | {"compiled_artifacts": str(tmp_path)}
    with LLM(wide, lora_modules=[f"mine={tmp_path / 'adapter'}"], **settings) as llm:
        outputs = llm.chat([chat, chat], GREEDY, use_tqdm=False, lora_request=[None, "mine"])
    (base, adapted), given = map(oracle.tokens_of, outputs), oracle.inputs(wide, chat)
    assert adapters.gap(oracle.model(wide), given, base) < 0.12
    assert adapters.gap(network, given, adapted) < 0.12 < adapters.gap(network, given, base)


class OnlyCopies(TorchDispatchMode):
    """Allows only views and contiguous copies of device tensors outside graphs.

    Inside graphs, it refuses host tensors.
    """

    def __init__(self):
        super().__init__()
        self.on_device, self.in_graph, self.copies = [], False, 0

    def holds(self, tensor):
        return any(tensor.untyped_storage() is storage for storage in self.on_device)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x)]
        out, held = op(*args, **(kwargs or {})), list(map(self.holds, tensors))
        if self.in_graph:
            assert all(held), op
        elif op is torch.ops.aten.copy_.default and any(held):
            assert len({(x.shape, x.dtype, x.is_contiguous()) for x in tensors}) == 1
            assert tensors[0].is_contiguous()
            self.copies += 1
        else:
            assert op.is_view or op is torch.ops.aten.new_empty.default or not any(held), op
        if self.in_graph or any(held):
            made = torch.utils._pytree.tree_leaves(out)
            self.on_device += [x.untyped_storage() for x in made if torch.is_tensor(x)]
        return out


def test_nothing_between_graphs_would_be_compiled(sdk, wide, monkeypatch):
    watch = OnlyCopies()

    class Watched(EagerGraph):
        def _run(self, *inputs):
            watch.in_graph = True
            results = super()._run(*inputs)
            watch.in_graph = False
            return results

    def place(host, usual):
        watch.on_device.append((placed := usual(host)).untyped_storage())
        return placed

    ops = trainium.backends(deploy(wide, **FEW_GRAPHS))[0]
    ops.compile = lambda function, *examples: Watched(function, examples)
    ops.place = lambda host, usual=ops.place: place(host, usual)
    rig = Rig(wide, ops, **FEW_GRAPHS)
    sampling = SamplingParams(max_tokens=2, presence_penalty=1)
    with watch:
        assert all(rig.answers(*SOME[1:], sampling=sampling))
    assert watch.copies > 20


@pytest.mark.parametrize(
    ("rows", "pieces"),
    [(100, [100]), (200, [200]), (1100, [512, 512, 76]), (1600, [1600]), (2100, [2048, 52])],
)
def test_a_chunk_is_cut_where_that_saves_much_padding(sdk, wide, rows, pieces):
    deployment = deploy(wide, device="neuron", max_model_len=4096)
    packer = PrefillPacker(trainium.backends(deployment)[0], deployment.buckets, deployment.limits)
    chunk = Chunk(0, 0, np.zeros(rows), np.zeros((rows, 3)), (), [], [])
    assert [len(piece.token_ids) for (piece,) in packer.pack([chunk])] == pieces


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_dense", "gemma4_e"])
def test_states_windows_and_drafts_agree_with_transformers(sdk, tmp_path, family):
    model, chat = trainium.write_shallow(tmp_path, family), CHATS["one image"]
    settings = {"device": "neuron", "speculative_config": {"num_speculative_tokens": 2}}
    ops = trainium.backends(deploy(model, **settings))[0]
    ops.compile = lambda function, *examples: EagerGraph(function, examples)
    given = (oracle.inputs if family == "qwen3_5" else gemma4_models.inputs)(model, chat)
    assert oracle.gap_after(model, given, Rig(model, ops, **settings).answer(chat)) < 0.12


def test_the_plan_keeps_windows_and_clamps_from_the_kernels(sdk, tmp_path):
    model = gemma4_models.write_gemma4(tmp_path, "e")
    deployment = deploy(model, **FEW_GRAPHS | {"vision_buckets": [630]})
    reasons = defaultdict(set)
    for choice in kernel_choices(deployment):
        reasons[choice.graph, choice.op].add(choice.reason)
    assert reasons["prefill", "attention"] == {"", "it has a sliding window"}
    assert reasons["vision", "attention"] == reasons["decode", "attention"] == {""}
    assert reasons["vision", "qkv"] == reasons["vision", "mlp"]
    assert reasons["vision", "mlp"] == {"the layer clamps its inputs and outputs"}


def test_an_op_that_falls_back_to_the_cpu_stops_the_start(sdk, wide):
    ops = trainium.backends(deploy(wide, **FEW_GRAPHS))[0]
    with pytest.raises(RuntimeError, match="ran these on the CPU: aten::argmax"):
        ops.compile(lambda x: x.argmax(), torch.zeros(3))


def test_without_the_sdk_one_line_says_how_to_get_it(wide):
    refused = run("serve", wide, "--device", "neuron", "--port", 0)
    (line,) = refused.stderr.splitlines()
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "torch-neuronx" in line


@pytest.mark.slow
def test_profile_goes_through_neurons_profiler(sdk, wide, tmp_path):
    (config := tmp_path / "settings.json").write_text(json.dumps(FEW_GRAPHS))
    places = "--compiled-artifacts", tmp_path, "--output-dir", tmp_path / "out"
    done = run("profile", wide, "--phase", "decode", "--osl", 2, "--config", config, *places)
    assert "for Neuron Explorer" in done.stdout, done.stderr
    assert "Torch-Compiled Region" in done.stdout
    assert (tmp_path / "out/neuron/trace.json").exists()


@pytest.mark.slow
def test_a_quantized_checkpoint_traces_whole_and_agrees(sdk, wide, tmp_path):
    from quantized import write_quantized  # its libraries are slow to import

    given, dequantized = write_quantized(wide, tmp_path, "fp8 blocks")
    settings = FEW_GRAPHS | {"compiled_artifacts": str(tmp_path)}
    text_ops, _ = trainium.backends(deploy(given, **settings))
    with torch.inference_mode():
        answer = Rig(given, text_ops, **settings).answer(SOME[0])
    assert oracle.gap(dequantized, SOME[0], answer) < 0.12
