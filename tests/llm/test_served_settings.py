"""vLLM's settings that change what is served, and fine-tunes as people save them."""

import json
import shutil

import pytest
import transformers as hf

import oracle
from chats import ONE_IMAGE, TEXT, user, video
from checkpoints import edited
from files import numbered_frame, video_file
from gemma4_models import write_gemma4
from live import serving
from rig import Prompts, Rig, deploy, settings_for
from vlm_server import SamplingParams
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.overrides import with_overrides
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.llm.sampling_defaults import SamplingDefaults
from vlm_server.planning.memory_fit import InsufficientMemory
from vlm_server.types.errors import RequestError, StartError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GENERATION = {"max_new_tokens": 7, "presence_penalty": 1.5, "frequency_penalty": 0.5}


@pytest.mark.parametrize(
    "overrides", [{"text_config": {"rope_parameters": YARN}}, {"rope_scaling": YARN}], ids=str
)
def test_yarn_from_hf_overrides_agrees_with_transformers(qwen, tmp_path, overrides):
    yarn = {f"text_config.rope_parameters.{key}": value for key, value in YARN.items()}
    folder = edited(shutil.copytree(qwen, tmp_path / "model"), "config.json", yarn)
    answer = Rig(qwen, dtype="float32", hf_overrides=overrides).answer(ONE_IMAGE)
    assert oracle.gap(folder, ONE_IMAGE, answer) < 2e-4 < 0.02 < oracle.gap(qwen, ONE_IMAGE, answer)


def test_overrides_reach_a_config_with_the_older_rope_keys():
    saved = {"rope_theta": 5, "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]}}
    got = with_overrides(saved, {"rope_parameters": {"type": "yarn", "factor": 2}, "rope_theta": 9})
    rope = {"mrope_section": [1, 2, 3], "rope_type": "yarn", "type": "yarn", "factor": 2}
    assert got == {"rope_theta": 9, "rope_parameters": rope | {"rope_theta": 9}}
    assert with_overrides({"a": 1, "b": 2}, {"text_config": {"b": 3}}) == {"a": 1, "b": 3}
    with pytest.raises(StartError, match="for each of"):
        with_overrides({"rope_parameters": {"full_attention": {}}}, {"rope_scaling": YARN})


@pytest.mark.parametrize("name", ["qwen", "smolvlm", "gemma4"])
def test_language_model_only_gives_the_same_text_without_the_tower(request, tmp_path, name):
    folder = write_gemma4(tmp_path) if name == "gemma4" else request.getfixturevalue(name)
    rig = Rig(folder, language_model_only=True)
    assert (rig.deployment.buckets.vision, rig.deployment.vision_spec(1).layers) == ((), ())
    assert rig.answer(TEXT) == Rig(folder).answer(TEXT)
    with pytest.raises(RequestError, match="--language-model-only"):
        rig.answer(ONE_IMAGE)


def test_language_model_only_warns_of_the_decoders_unused_tensors_alone(qwen, caplog):
    Rig(qwen, language_model_only=True)
    assert "unused" not in caplog.text
    Rig(qwen, language_model_only=True, hf_overrides={"text_config": {"num_hidden_layers": 3}})
    assert "unused: 'model.language_model.layers.3." in caplog.text
    assert "visual" not in caplog.text


@pytest.mark.parametrize(("mode", "size"), [(None, 1), ("data", 1), ("weights", 2)])
def test_the_encoders_tensor_parallel_mode(qwen, mode, size):
    mesh = deploy(qwen, tensor_parallel_size=2, mm_encoder_tp_mode=mode).mesh
    assert (mesh.world_size, mesh.vision_tp_size) == (2, size)


def test_an_automatic_context_is_the_longest_that_fits(qwen, monkeypatch):
    def context(**settings):
        return deploy(qwen, max_model_len="auto", **settings).limits.max_model_len

    long = {"hf_overrides": {"max_position_embeddings": 50_000}}
    assert (context(), context(**long)) == (4096, 50_000)
    page_bytes = sum(deploy(qwen).pools.page_bytes.values())
    for pages, tokens in (64, 1024), (1000, 15_360), (3124, 49_152):
        assert context(kv_cache_memory_bytes=pages * page_bytes, **long) == tokens
    monkeypatch.setattr("vlm_server.settings.container.memory_bytes", lambda: 1 << 30)
    endless = {"hf_overrides": {"max_position_embeddings": 10**7}}
    assert 1 << 27 < context(**endless) // 16 * page_bytes < 1 << 29
    monkeypatch.setattr("vlm_server.settings.container.memory_bytes", lambda: 1 << 20)
    with pytest.raises(InsufficientMemory):
        context()


@pytest.mark.parametrize(
    ("video_options", "processor", "frames"),
    [
        ({"num_frames": 4}, {}, 4),
        ({"num_frames": -1}, {}, 8),
        ({"num_frames": 6, "fps": 5}, {}, 6),
        ({"num_frames": 30, "fps": 1}, {}, 4),
        ({"num_frames": 4}, {"fps": 3}, 12),
    ],
)
def test_media_io_kwargs_choose_the_frames(qwen, video_options, processor, frames):
    prompts = Prompts(qwen, media_io_kwargs={"video": video_options}, mm_processor_kwargs=processor)
    (item,) = prompts.tokenize(
        [user(video(video_file(map(numbered_frame, range(40)))))]
    ).media_items
    assert 2 * len(item.layout.grids) == frames


def test_generation_tags_render_as_in_transformers(qwen):
    template = (
        "{% set x = 'out' %}{% for m in messages %}\n  {% generation %}\n{% set x = 'in' %}"
        "{{ loop.index }}{{ x }} {{ m.content }}<|im_end|>\n"
        "  {%- endgeneration %}\n{{ x }}{% endfor %}"
    )
    chat = [{"role": role, "content": "The river"} for role in ("user", "assistant", "user")]
    right = hf.AutoTokenizer.from_pretrained(qwen).apply_chat_template(chat, chat_template=template)
    assert Prompts(qwen, chat_template=template).tokenize(chat).token_ids == right["input_ids"]


def test_a_request_wins_over_the_default_template_variables(qwen):
    template = "{{ a }}{{ b }}{{ c }} {{ messages[0].content }}"
    defaults = {"a": 1, "b": 2, "c": 3}
    prompts = Prompts(qwen, chat_template=template, default_chat_template_kwargs=defaults)
    ids = prompts.tokenize([user("Hi")], template_variables={"b": 9, "c": None}).token_ids
    assert load_tokenizer(Checkpoint(qwen)).decode(ids) == "193 Hi"


def test_users_may_type_only_the_allowed_special_tokens(qwen):
    tokenizer = load_tokenizer(Checkpoint(qwen))
    start, end = map(tokenizer.token_to_id, ["<|vision_start|>", "<|vision_end|>"])
    chat = [user("a<|vision_start|>b<|vision_end|>")]
    ids = Prompts(qwen, allowed_special_tokens="<|vision_start|>").tokenize(chat).token_ids
    assert (ids.count(start), ids.count(end)) == (1, 0)
    assert start not in Prompts(qwen).tokenize(chat).token_ids
    for token, cause in ("<|image_pad|>", "stands for an image"), ("<|nothing|>", "has no token"):
        with pytest.raises(StartError, match=cause):
            Prompts(qwen, allowed_special_tokens=[token])


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("*processor_config.json", "AutoProcessor.from_pretrained"), ("tokenizer*", "--tokenizer")],
)
def test_a_folder_with_only_the_model_says_what_to_do(qwen, tmp_path, missing, advice):
    folder = shutil.copytree(qwen, tmp_path / "model", ignore=shutil.ignore_patterns(missing))
    with pytest.raises(StartError, match=advice):
        Prompts(folder)
    with pytest.raises(StartError, match="give the folder"):
        deploy(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("settings", "values", "lengths"),
    [
        ({}, {"max_tokens": 7, "presence_penalty": 1.5, "temperature": 0}, [7, 3, 50]),
        ({"generation_config": "vllm"}, {}, [None, 3, 50]),
        ({"generation_config": "."}, {"max_tokens": 9, "top_k": 2}, [9, 3, 9]),
        (
            {"override_generation_config": {"max_new_tokens": 5, "temperature": 0.5}},
            {"max_tokens": 5, "presence_penalty": 1.5, "temperature": 0.5},
            [5, 3, 5],
        ),
    ],
)
def test_the_source_of_sampling_defaults(tmp_path, monkeypatch, settings, values, lengths):
    (model := tmp_path / "model").mkdir()
    saved = {"max_new_tokens": 7, "presence_penalty": 1.5, "do_sample": False}
    (model / "generation_config.json").write_text(json.dumps(saved))
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 9, "top_k": 2}')
    monkeypatch.chdir(tmp_path)
    defaults = SamplingDefaults(settings_for(model, **settings), Checkpoint(model))
    assert defaults.values == values
    asked = (SamplingParams(max_tokens=most) for most in (None, 3, 50))
    assert [defaults.served(each).max_tokens for each in asked] == lengths


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"generation_config": "no/folder"}, "generation_config.json"),
        ({"override_generation_config": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"override_generation_config": {"top_p": 3}}, "top_p: must be from 0 to 1"),
    ],
)
def test_wrong_sampling_defaults_stop_the_start(qwen, settings, cause):
    with pytest.raises(StartError, match=cause):
        SamplingDefaults(settings_for(qwen, **settings), Checkpoint(qwen))


@pytest.mark.slow
def test_a_server_follows_its_seed_its_generation_config_and_its_log_level(qwen, tmp_path):
    folder = edited(shutil.copytree(qwen, tmp_path / "model"), "generation_config.json", GENERATION)
    same_seed = SamplingDefaults(settings_for(folder, seed=3), Checkpoint(folder))
    seeds = [same_seed.seeded(SamplingParams()).seed for _ in range(2)]
    with serving(folder, "--seed", 3, "--uvicorn-log-level", "warning") as server:

        def answer(**fields):
            body = {"messages": TEXT, "ignore_eos": True, "temperature": 1, "top_k": 0} | fields
            reply = server.post("/v1/chat/completions", **body)
            assert reply["usage"]["completion_tokens"] == 7
            return reply["choices"][0]["message"]["content"]

        first, second = answer(), answer()
        assert first != second
        assert [first, second] == [answer(seed=seed) for seed in seeds]
        favoured = {"temperature": 0, "logit_bias": dict.fromkeys(range(40, 60), 100)}
        explicit = {"presence_penalty": 1.5, "frequency_penalty": 0.5}
        assert answer(**favoured) == answer(**favoured, **explicit)
        assert answer(**favoured) != answer(**favoured, **dict.fromkeys(explicit, 0))
        message = server.post("/v1/messages", messages=TEXT, ignore_eos=True)
        assert (message["usage"]["output_tokens"], message["stop_reason"]) == (7, "max_tokens")
        assert "chatcmpl-" not in server.log
