"""Planning for models with recurrent or sliding layers, at their published sizes."""

from argparse import Namespace

import pytest

from gemma4_models import write_published_sizes
from qwen3_5_models import write_27b_configs
from rig import settings_for
from vlm_server.api.cli import plan as plan_command
from vlm_server.planning.deployment import Deployment
from vlm_server.settings import container, hardware
from vlm_server.tools.bench.cost_model import CostModel
from vlm_server.tools.plan import make_plan
from vlm_server.types.errors import StartError

KIB, GIB = 1 << 10, 1 << 30
STATE_BYTES = 48 * 4 * (48 * 128 * 128 + 3 * 10_240)  # of Qwen3.5-27B


@pytest.fixture(scope="module")
def qwen_27b(tmp_path_factory):
    return write_27b_configs(tmp_path_factory.mktemp("27B"))


@pytest.fixture(scope="module")
def gemma_31b(tmp_path_factory):
    return write_published_sizes(tmp_path_factory.mktemp("31B"))


@pytest.fixture(scope="module")
def gemma_e2b(tmp_path_factory):
    return write_published_sizes(tmp_path_factory.mktemp("E2B"), "E2B")


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr(container, "memory_bytes", lambda: 512 * GIB)
    monkeypatch.setattr(hardware, "gpus", lambda: [hardware.GpuInfo(80 * GIB, 9)] * 2)


def resolve(model, **settings):
    return Deployment.resolve(settings_for(model, **{"max_model_len": None} | settings), False)


def plan_of(model, **settings):
    return make_plan(settings_for(model, **{"max_model_len": None} | settings), [])


@pytest.mark.parametrize(("tp_size", "utilization"), [(4, 0.9), (8, None)])
def test_the_27b_on_trainium(qwen_27b, tp_size, utilization):
    settings = {"tensor_parallel_size": tp_size, "gpu_memory_utilization": utilization}
    plan = plan_of(qwen_27b, device="neuron", **settings)
    assert plan["refusal"] is None
    memory, (pages, states) = plan["ranks"][0]["bytes"], plan["caches"]
    assert memory["weights"] == pytest.approx(2 * (26.9e9 / tp_size + 0.46e9), rel=0.02)
    assert memory["total"] + 2 * GIB <= 24e9 * (utilization or 0.7)
    assert (pages["layers"], pages["page_bytes"]) == (16, 16 * 64 * KIB // 4)
    assert (states["layers"], states["page_bytes"]) == (48, STATE_BYTES // tp_size)
    assert memory["kv_cache"] == pages["bytes"] + states["bytes"]
    assert plan["capacity"]["snapshots"] == states["pages"] - 32 > 8


def test_the_command_shows_each_pool_and_the_snapshots(qwen_27b, capsys):
    settings = settings_for(qwen_27b, device="cuda", max_num_seqs=2, max_model_len=None)
    plan_command.run(settings, Namespace(image=[], gpu=None, json=False))
    shown = capsys.readouterr().out
    assert "recurrent state 48 41 1 153,216 6,284" in " ".join(shown.split())
    assert "Snapshots of the state that fit beside them: 39." in shown


@pytest.mark.parametrize("model", ["qwen_27b", "gemma_31b"])
def test_an_explicit_budget_is_used_and_never_exceeded(request, model):
    model, smaller = request.getfixturevalue(model), (0, 0)
    for budget in 5 * GIB, 12 * GIB, 100 * GIB:
        caches = plan_of(model, kv_cache_memory_bytes=budget)["caches"]
        unused = budget - sum(cache["pages"] * cache["page_bytes"] for cache in caches)
        assert 0 <= unused < sum(cache["page_bytes"] for cache in caches)
        assert all(cache["pages"] >= pages for cache, pages in zip(caches, smaller, strict=True))
        smaller = [cache["pages"] for cache in caches]
    with pytest.raises(StartError, match="a max_model_len of 32768 needs"):
        resolve(model, kv_cache_memory_bytes=2 * GIB)


def test_one_sequence_gets_spare_slots_only_for_a_prefix_cache(qwen_27b):
    def slots(**settings):
        return resolve(qwen_27b, max_num_seqs=1, **settings).limits.num_state_slots - 1

    assert slots(max_model_len=1024) > 8
    assert slots(max_model_len=262_144) > 8
    assert slots(enable_prefix_caching=False) == 1


def test_a_longer_context_costs_only_the_global_layers_pages(gemma_31b):
    def least(context):
        with pytest.raises(StartError, match="needs") as refusal:
            resolve(gemma_31b, max_model_len=context, kv_cache_memory_bytes=1)
        return int(str(refusal.value).split()[-1])

    assert least(262_144) - least(32_768) == (262_144 - 32_768) * 80 * KIB
    assert least(32_768) - 32_768 * 80 * KIB == (1024 + 1120 + 16) * 800 * KIB


def test_the_31b_with_the_settings_of_awss_profiling_tutorial(gemma_31b, tmp_path):
    neuron = {"num_batched_tokens_buckets": [2048], "num_seqs_buckets": [8]}
    neuron |= {"kv_segment_size_buckets": [2048], "block_table_align_tokens": 512}
    neuron |= {"on_device_sampling_config": {"all_greedy": True}}
    profiler = {"activities": ["device_profile"], "neuron_cores": [0], "output_dir": str(tmp_path)}
    plan = plan_of(
        gemma_31b,
        device="neuron",
        tensor_parallel_size=16,
        max_model_len=10_240,
        max_num_seqs=8,
        data_parallel_size=1,
        kv_cache_dtype="fp8_e4m3",
        max_num_batched_tokens=2048,
        optimization_level=1,
        async_scheduling=True,
        profiler_config={"profiler": "cuda", "delay_iterations": 5, "max_iterations": 10},
        additional_config={"neuron_config": neuron, "neuron_profiler": profiler},
    )
    assert plan["refusal"] is None
    assert plan["capacity"]["full_length_requests"] == 8
    # Each rank has one KV head of each kind: the global layers' 4 are replicated.
    assert [cache["page_bytes"] for cache in plan["caches"]] == [50 * 8 * KIB, 10 * 16 * KIB]
    decode = plan["graphs"]["Decode graphs, by rows x context"]
    assert decode == ["8x2048", "8x4096", "8x8192", "8x10240"]


@pytest.mark.parametrize(
    ("settings", "max_image_tokens", "max_prefill"),
    [
        ({}, 1120, 1120),
        ({"device": "neuron", "tensor_parallel_size": 16}, 1120, 2048),
        ({"max_num_batched_tokens": 320}, 280, 320),
        ({"prefill_buckets": [600], "max_num_batched_tokens": 2000}, 560, 600),
        ({"mm_processor_kwargs": {"max_soft_tokens": 140}}, 140, 512),
    ],
)
def test_a_prefill_graph_holds_any_two_way_image(
    gemma_31b, settings, max_image_tokens, max_prefill
):
    got = resolve(gemma_31b, **settings)
    assert got.architecture.geometry.view_patch_range[1] == 9 * max_image_tokens
    assert got.limits.max_num_batched_tokens >= got.buckets.prefill[-1] == max_prefill


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"max_num_batched_tokens": 279}, "--max-num-batched-tokens is 279"),
        ({"prefill_buckets": [128, 256]}, "--prefill-buckets is 256"),
    ],
)
def test_too_small_a_step_is_refused_only_for_two_way_images(gemma_31b, gemma_e2b, settings, flag):
    with pytest.raises(StartError, match=f"{flag}, but .* 280 tokens"):
        resolve(gemma_31b, **settings)
    resolve(gemma_e2b, **settings)


def test_replicas_that_do_not_fit_are_told_that_each_is_whole(qwen_27b):
    with pytest.raises(StartError, match="replicas holds the whole model"):
        resolve(qwen_27b, device="cuda", data_parallel_size=2, gpu_memory_utilization=0.4)


def test_a_host_table_takes_no_memory_and_rules_out_async_scheduling(gemma_e2b):
    plan = plan_of(gemma_e2b, device="cuda")
    assert plan["host_table"] == {"rows": 262_144, "width": 35 * 256}
    assert plan["ranks"][0]["bytes"]["weights"] < 5e9  # the table alone has 4.7e9
    assert [cache["layers"] for cache in plan["caches"]] == [12, 3]
    assert plan["graphs"]["Tail graphs, by rows x context"]
    assert not resolve(gemma_e2b, device="cuda").limits.async_scheduling


def test_a_decode_step_reads_states_windows_and_shared_caches(qwen_27b, gemma_e2b):
    assert CostModel.of(resolve(qwen_27b), None).kv_bytes_at(9) == STATE_BYTES + 9 * 64 * KIB
    costs = CostModel.of(resolve(gemma_e2b), None)
    assert costs.kv_bytes_per_token == 12 * KIB + 3 * 2 * KIB
    assert costs.kv_bytes_at(5000) == 28 * 512 * KIB + 7 * 5000 * 2 * KIB
    # All the weights multiply a decoded token, and less than half of them a prompt's.
    assert costs.text_operations(0, 1) == pytest.approx(costs.weight_bytes, rel=0.001)
    assert costs.text_operations(0, 1, logit_rows=0) < costs.weight_bytes / 2
