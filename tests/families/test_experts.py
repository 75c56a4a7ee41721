"""Qwen3-VL-MoE against transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from chats import CHATS, ONE_IMAGE
from checkpoints import edited, write_qwen
from rig import GREEDY, Rig, deploy
from vlm_server import LLM
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.layers import Experts, FloatWeights, Norm
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.planning.memory import rank_memory
from vlm_server.types.errors import StartError


@pytest.fixture(scope="module")
def all_chosen(tmp_path_factory):
    """A model in which every token uses every expert, for the bfloat16 tests.

    Rounding swaps experts that nearly tie, in transformers too, so top-k routing has no error
    bound in bfloat16. Other tests check the routing in float32, and on the op alone.
    """
    return write_qwen(tmp_path_factory.mktemp("all"), moe=True, text={"num_experts_per_tok": 12})


def test_the_reference_agrees_for_few_rows_and_for_many(qwen_moe):
    rig = Rig(qwen_moe, dtype="float32")
    answers = [rig.answer(chat) for chat in CHATS.values()]
    assert oracle.largest_gap(qwen_moe, CHATS.values(), answers) < 2e-4


def test_the_kernels_give_the_same_bits_in_any_batch(qwen_moe, variant):
    alone = Rig(qwen_moe, cpu_kernels=variant)
    answers = Rig(qwen_moe, cpu_kernels=variant, max_num_batched_tokens=40).answers(*CHATS.values())
    assert answers == [alone.answer(chat) for chat in CHATS.values()]


def test_the_kernels_agree(all_chosen, variant):
    answers = Rig(all_chosen, cpu_kernels=variant).answers(*CHATS.values())
    assert oracle.largest_gap(all_chosen, CHATS.values(), answers) < 0.12


def test_two_ranks_split_every_expert(all_chosen):
    with LLM(all_chosen, max_model_len=1024, tensor_parallel_size=2) as llm:
        outputs = llm.chat(list(CHATS.values()), GREEDY, use_tqdm=False)
    assert oracle.largest_gap(all_chosen, CHATS.values(), map(oracle.tokens_of, outputs)) < 0.12


def test_experts_may_be_stored_either_way_round_also_when_square(tmp_path):
    qwen_moe = write_qwen(tmp_path / "saved", moe=True, text={"moe_intermediate_size": 48})
    weights = load_file(qwen_moe / "model.safetensors")
    turned = {name: x.mT.contiguous() for name, x in weights.items() if ".experts." in name}
    assert len(turned) == 8
    save_file(weights | turned, shutil.copytree(qwen_moe, tmp_path / "m") / "model.safetensors")
    assert Rig(tmp_path / "m").answer(ONE_IMAGE) == Rig(qwen_moe).answer(ONE_IMAGE)


@pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w8a16"])
@pytest.mark.parametrize(("rows", "renormalize"), [(1, True), (30, True), (30, False)])
def test_an_expert_that_nobody_chose_is_not_read(variant, weight_format, rows, renormalize):
    torch.manual_seed(0)
    x, router = torch.randn(rows, 64).abs(), torch.randn(6, 64).bfloat16() / 8
    up, down = torch.randn(2, 6, 96, 64) / 8, torch.randn(6, 64, 96) / 10
    router[2] = -1

    def result(ops):
        tables = [(up.flatten(0, 2), True), (down.flatten(0, 1), False)]
        packed = (
            ops.pack_table(FloatWeights(table.bfloat16()), gated, weight_format)
            for table, gated in tables
        )
        layer = Experts(
            Norm(torch.ones(64), None, 1e-6), ops.pack_linear(FloatWeights(router)), *packed, 3
        )
        layer = layer._replace(renormalize=renormalize)
        return ops.compile(lambda x: ops.experts(x, layer, x), x)(x)

    right = result(ReferenceBackend(torch.float32))
    up[:, 2] = down[2] = torch.nan
    torch.testing.assert_close(result(CpuBackend(variant, 2)), right, atol=0.03, rtol=0)


def test_memory_counts_every_expert_and_work_the_chosen(qwen, qwen_moe):
    dense, sparse = deploy(qwen), deploy(qwen_moe)
    more_weights = rank_memory(sparse, 0).weights - rank_memory(dense, 0).weights
    assert more_weights == 2 * 4 * 96 * (12 + 3 * (12 * 64 - 200))
    assert sparse.limits.costs.token - dense.limits.costs.token == 4 * 96 * (
        12 + 3 * (4 * 44 - 200)
    )


def test_some_layers_may_have_a_dense_mlp(tmp_path):
    mixed = write_qwen(tmp_path, moe=True, text={"decoder_sparse_step": 2, "mlp_only_layers": [3]})
    assert deploy(mixed).architecture.decoder.moe_layers == (1,)
    assert oracle.gap(mixed, ONE_IMAGE, Rig(mixed, dtype="float32").answer(ONE_IMAGE)) < 2e-4


def test_choosing_more_experts_than_there_are_is_refused(qwen_moe, tmp_path):
    folder = shutil.copytree(qwen_moe, tmp_path / "m")
    with pytest.raises(StartError, match="num_experts_per_tok is 13"):
        deploy(edited(folder, "config.json", {"text_config.num_experts_per_tok": 13}))
