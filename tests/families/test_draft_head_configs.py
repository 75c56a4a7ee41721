"""How `speculative_config` finds a draft head, what it refuses, and what `plan` counts for it."""

import json

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import gemma4_models
from draft_heads import eagle3, mtp, write_eagle3
from mock_hub import NAME, mock_hub
from qwen3_5_models import write_qwen3_5
from rig import Rig, deploy, settings_for
from vlm_server.planning.deployment import Deployment
from vlm_server.planning.memory import rank_memory
from vlm_server.types.errors import StartError


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"method": "qwen3_next_mtp"}, "mtp"),
        ({"method": "qwen3_5_mtp", "enforce_eager": True}, "mtp"),
        ({"model": "some/head", "draft_tensor_parallel_size": 1}, "eagle3"),
        ({"model": "[ngram]"}, "ngram"),
    ],
)
def test_vllms_spellings(given, method):
    settings = settings_for("model", speculative_config=given | {"num_speculative_tokens": 2})
    assert settings.speculative_config.method == method


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"model": "google/gemma-4-31B-it-assistant"}, "assistant heads are not run"),
        ({"method": "medusa", "model": "some/head"}, "medusa is not run"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "mtp", "model": "some/head"}, "takes no model"),
        ({"method": "mtp"}, "only run with Qwen3.5"),
    ],
)
def test_other_methods_are_refused(qwen, given, cause):
    with pytest.raises(StartError, match=cause):
        deploy(qwen, speculative_config=given | {"num_speculative_tokens": 2})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layer": {"num_hidden_layers": 2}}, "has 2 layers"),
        ({"layer": {"vocab_size": 1000}}, "for a model whose hidden size and vocabulary"),
        ({"layer": {"sliding_window": 64}}, "sliding-window"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 5]}, "the model has 4"),
        ({"eagle_aux_hidden_state_layer_ids": [1] * 9}, "9 layers; up to 8"),
        ({"speculators_model_type": "dflash"}, "no EAGLE3 head"),
    ],
)
def test_other_heads_are_refused(qwen, tmp_path, options, cause):
    with pytest.raises(StartError, match=f"the draft head .*{cause}"):
        deploy(qwen, **eagle3(write_eagle3(tmp_path, qwen, **options)))


def test_what_does_not_suit_a_head_is_named(qwen, qwen3, tmp_path):
    with pytest.raises(StartError, match="other draft models are not run"):
        deploy(qwen, **eagle3(qwen3))
    with pytest.raises(StartError, match=r"no mtp\.\* tensors"):
        deploy(write_qwen3_5(tmp_path / "tuned"), **mtp())
    gemma = gemma4_models.write_gemma4(tmp_path / "gemma", "e")
    with pytest.raises(StartError, match="last layers skip a prompt"):
        deploy(gemma, **eagle3(write_eagle3(tmp_path / "head", gemma)))
    layer = {"num_attention_heads": 3, "num_key_value_heads": 3}
    head = write_eagle3(tmp_path / "head", qwen, layer=layer)
    with pytest.raises(StartError, match=r"these do: 1$"):
        deploy(qwen, tensor_parallel_size=2, **eagle3(head))
    (head / "model.safetensors").rename(head / "pytorch_model.bin")
    with pytest.raises(StartError, match="To convert it"):
        deploy(qwen, **eagle3(head))


def test_a_vocabulary_map_that_leads_outside_is_refused(qwen, tmp_path):
    file = write_eagle3(tmp_path, qwen) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"d2t": tensors["d2t"] + 1000}, file)
    with pytest.raises(ValueError, match="d2t"):
        Rig(qwen, **eagle3(tmp_path))


def test_specforges_layers_count_one_lower(qwen, tmp_path):
    head = write_eagle3(
        tmp_path, qwen, eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}
    )
    assert deploy(qwen, **eagle3(head)).architecture.draft.target_layers == (1, 2, 4)


def test_a_copy_of_the_models_embeddings_is_not_loaded(qwen, tmp_path):
    file = write_eagle3(tmp_path, qwen, nested=True) / "model.safetensors"
    assert deploy(qwen, **eagle3(tmp_path)).architecture.draft.has_embeddings
    table = load_file(qwen / "model.safetensors")["model.language_model.embed_tokens.weight"]
    save_file(load_file(file) | {"embed_tokens.weight": table}, file)
    assert not deploy(qwen, **eagle3(tmp_path)).architecture.draft.has_embeddings


def test_a_head_comes_from_the_hub(qwen, tmp_path, monkeypatch):
    head = write_eagle3(tmp_path / "head", qwen)
    with mock_hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        files = {file.name: file.read_bytes() for file in head.iterdir()}
        other = json.loads(files["config.json"]) | {"vocab_size": 5}
        hub.publish(files | {"config.json": json.dumps(other).encode()})
        hub.publish(files, "right")
        settings = eagle3(NAME) | {"download_dir": tmp_path / "cache"}
        with pytest.raises(StartError, match="vocabulary"):
            deploy(qwen, **settings)
        assert hub.fetched == ["config.json"]
        settings["speculative_config"]["revision"] = "right"
        (fetched,) = deploy(qwen, **settings).architecture.draft.weight_files
    assert load_file(fetched).keys() == load_file(head / "model.safetensors").keys()


def test_the_plan_counts_the_heads_weights_cache_and_graphs(qwen, tmp_path):
    head = write_eagle3(tmp_path, qwen, nested=True)
    plain, headed = deploy(qwen, max_num_seqs=4), deploy(qwen, max_num_seqs=4, **eagle3(head))
    matrices = (x for x in load_file(head / "model.safetensors").values() if x.dim() == 2)
    added = rank_memory(headed, 0).weights - rank_memory(plain, 0).weights
    assert added == pytest.approx(sum(x.nbytes for x in matrices), rel=0.03)
    assert sum(headed.pools.num_layers.values()) == sum(plain.pools.num_layers.values()) + 1
    assert headed.graphs(False)["Draft graphs, by rows x context"] == ["1x1024", "2x1024", "4x1024"]


@pytest.mark.parametrize(("device", "rows"), [("cpu", 8), ("cuda", 32)])
def test_an_accelerator_has_rows_for_a_full_batchs_drafts(qwen, tmp_path, device, rows):
    settings = eagle3(write_eagle3(tmp_path, qwen)) | {"device": device, "max_num_seqs": 8}
    deployment = Deployment.resolve(settings_for(qwen, **settings), weights=False)
    assert (deployment.buckets.decode[-1], deployment.draft_sizes[-1]) == (rows, 8)
