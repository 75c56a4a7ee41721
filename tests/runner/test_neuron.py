"""The Neuron back end, with stand-ins for the device and the kernels."""

import json
from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.activations import ACT2FN

import oracle
import trainium
from chats import CHATS
from gemma4_models import write_gemma4
from live import run
from ragged import attend_row_by_row, causal, ragged_batch
from rig import GREEDY, Rig, deploy
from trainium import FEW_GRAPHS
from vlm_server import LLM, SamplingParams
from vlm_server.kernels.layers import FloatWeights, Mlp, Norm
from vlm_server.kernels.reference.backend import EagerGraph, ReferenceBackend
from vlm_server.planning.nki import kernel_choices

SOME = list(CHATS.values())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return trainium.write_wide_qwen(tmp_path_factory.mktemp("wide"))


@pytest.fixture
def sdk(monkeypatch):
    return trainium.use_fake_sdk(monkeypatch)


@pytest.mark.parametrize(
    ("tp_size", "dtype", "tolerance"),
    [(2, "bfloat16", 0.12), pytest.param(1, "float32", 2e-4, marks=pytest.mark.slow)],
)
def test_real_ranks_agree_with_transformers(
    sdk, wide, tmp_path, monkeypatch, capfd, tp_size, dtype, tolerance
):
    monkeypatch.setenv("TORCH_LOGS", "dynamo")
    settings = {
        "tensor_parallel_size": tp_size,
        "dtype": dtype,
        "compiled_artifacts": str(tmp_path),
    }
    with LLM(wide, **FEW_GRAPHS, **settings) as llm:
        start = capfd.readouterr().err
        outputs = llm.chat(SOME, GREEDY, use_tqdm=False)
        assert "start tracing" in start
        assert "start tracing" not in capfd.readouterr().err
    for chat, output in zip(SOME, outputs, strict=True):
        assert oracle.gap(wide, chat, oracle.tokens_of(output)) < tolerance
    assert start.count("the NKI kernel") == (8 if dtype == "bfloat16" else 0)
    assert "decode attention at 2x512: the reference op, since " in start
    assert "Graph 7 of 7 is ready" in start
    assert len(list(tmp_path.glob("manifests/*.json"))) == 1


@pytest.mark.slow
def test_split_encoders_run_the_same_graphs_whatever_views_each_gets(sdk, wide, tmp_path):
    tp_sizes = {"tensor_parallel_size": 4, "vision_tensor_parallel_size": 2}
    settings = FEW_GRAPHS | {"vision_buckets": [128, 256], "compiled_artifacts": str(tmp_path)}
    with LLM(wide, **settings, **tp_sizes) as llm:
        for chat in SOME:
            (output,) = llm.chat(chat, GREEDY, use_tqdm=False)
            assert oracle.gap(wide, chat, oracle.tokens_of(output)) < 0.12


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


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu"])
def test_the_mlp_kernel_applies_the_layers_activation(sdk, wide, activation):
    ops = trainium.backends(deploy(wide, **FEW_GRAPHS))[0]
    identity = ops.pack_linear(FloatWeights(torch.eye(256)))
    norm = Norm(torch.full([256], 2.0).bfloat16(), None, 0)
    x = torch.tensor([[1.0, -1.0] * 128] * 2).bfloat16()
    got = ops.mlp(x, Mlp(norm, identity, identity, activation))
    name = activation.replace("gelu_tanh", "gelu_pytorch_tanh")
    assert torch.equal(got, ACT2FN[name](2 * x.float()).bfloat16())


def with_kernels(op, *inputs):
    """Returns an op's result, and the number of NKI kernels that it called."""
    with torch.profiler.profile() as profile:
        result = op(*inputs)
    return result, sum(event.name == "nki::result" for event in profile.events())


@pytest.mark.parametrize("clamps", [None, torch.tensor([-1, 0.5, -0.25, 0.5])])
def test_geglu_with_a_float32_norm_takes_the_kernels_unless_it_clamps(sdk, wide, clamps):
    torch.manual_seed(0)
    up, down = (FloatWeights(torch.randn(n, 256).bfloat16() / 16) for n in (512, 256))
    x, norm = torch.randn(2, 256).bfloat16(), Norm(1 + torch.randn(256) / 4, None, 1e-6)

    def both_ops(ops):
        first, second = ops.pack_linear(up, gated=True), ops.pack_linear(down)
        mlp = Mlp(norm, first._replace(clamps=clamps), second, "gated_gelu_tanh")
        qkv = ops.qkv(x.to(ops.dtype), second._replace(clamps=clamps), norm)
        return torch.cat([qkv, ops.mlp(x.to(ops.dtype), mlp)]).float()

    got, count = with_kernels(both_ops, trainium.backends(deploy(wide, **FEW_GRAPHS))[0])
    assert count == (2 if clamps is None else 0)
    torch.testing.assert_close(got, both_ops(ReferenceBackend(torch.float32)), atol=0.03, rtol=0)


def test_a_vision_bucket_is_padded_for_the_attention_kernel(sdk, wide):
    torch.manual_seed(0)
    ops, qkv = trainium.backends(deploy(wide, **FEW_GRAPHS))[0], torch.randn(135, 96).bfloat16()
    bounds = torch.tensor([(0, 99)] * 99 + [(99, 135)] * 36, dtype=torch.int32)
    got, count = with_kernels(ops.packed_attention, qkv, 2, None, bounds)
    right = ReferenceBackend(torch.float32).packed_attention(qkv.float(), 2, None, bounds)
    assert count == 1
    torch.testing.assert_close(got.float(), right, atol=0.02, rtol=0)


def test_the_plan_keeps_windows_and_clamps_from_the_kernels(sdk, tmp_path):
    model = write_gemma4(tmp_path, "e")
    deployment = deploy(model, **FEW_GRAPHS | {"vision_buckets": [630]})
    reasons = defaultdict(set)
    for choice in kernel_choices(deployment):
        reasons[choice.graph, choice.op].add(choice.reason)
    assert reasons["prefill", "attention"] == {"", "it has a sliding window"}
    assert reasons["vision", "attention"] == {""}
    assert reasons["vision", "qkv"] == reasons["vision", "mlp"]
    assert reasons["vision", "mlp"] == {"the layer clamps its inputs and outputs"}


@pytest.mark.parametrize("is_causal", [True, False])
def test_only_a_causal_batch_takes_the_attention_kernel(sdk, wide, is_causal):
    ops = trainium.backends(deploy(wide, **FEW_GRAPHS))[0]
    bounds = causal(40, 140) if is_causal else [(n, n + 50) for n in range(100)]
    paged = ragged_batch([bounds], padding=28, is_causal=is_causal)
    queries, cache = torch.randn(128, 64).bfloat16(), torch.randn(12, 2, 1, 16, 32).bfloat16()
    got, count = with_kernels(ops.paged_attention, queries, cache, paged, 0.25)
    assert count == is_causal
    right = attend_row_by_row(queries, cache, paged, 0.25)
    torch.testing.assert_close(got[:100].float(), right, atol=0.02, rtol=0)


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
def test_a_quantised_checkpoint_traces_whole_and_agrees(sdk, wide, tmp_path):
    from quantized import write_quantized  # its libraries are slow to import

    given, twin = write_quantized(wide, tmp_path, "fp8 blocks")
    settings = FEW_GRAPHS | {"compiled_artifacts": str(tmp_path)}
    text_ops, _ = trainium.backends(deploy(given, **settings))
    with torch.inference_mode():
        answer = Rig(given, text_ops, **settings).answer(SOME[0])
    assert oracle.gap(twin, SOME[0], answer) < 0.12
