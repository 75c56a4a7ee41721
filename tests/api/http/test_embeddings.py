"""/v1/embeddings and an embedding model's scores, against transformers."""

import asyncio
import base64
import json
from pathlib import Path

import numpy as np
import openai
import pytest

import oracle
from adapters import write_adapter
from chats import TEXT, document, picture, saved, user, video
from commands import run_in_process
from files import pdf
from live import hosting, serving, wait_for
from pooling import content, embedding, gap, instructed, raw_inputs, write_embedder
from videos import encoded, numbered
from vlm_server import AsyncClient, Client
from vlm_server.api.cluster.proxy import create_proxy
from vlm_server.api.cluster.replica_pool import ReplicaPool
from vlm_server.api.cluster.routing import cache_keys_of
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

CAT = picture(150, 100)
RIVER = "The river runs past the market. "
CONTEXT = 256
CLOSE = 2e-5


@pytest.fixture(scope="module")
def model(qwen, tmp_path_factory):
    return write_embedder(qwen, tmp_path_factory.mktemp("models") / "Tiny-Embedding")


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, write_adapter(model, folder)


@pytest.fixture(scope="module")
def embedder(model, adapter):
    flags = "--runner", "pooling", "--dtype", "float32", "--lora-modules", f"mine={adapter[0]}"
    sizes = "--max-model-len", CONTEXT, "--max-num-batched-tokens", 64, "--max-num-seqs", 8
    with serving(model, *flags, *sizes) as server:
        yield server


def vectors(server, **fields):
    return [each["embedding"] for each in server.post("/v1/embeddings", **fields)["data"]]


def refusal(server, path="/v1/embeddings", **fields):
    status, reply = server.raw(path, json.dumps(fields).encode())
    assert status == 400
    return json.loads(reply)["error"]["message"]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 24}])
def test_the_openai_client_reads_embeddings_of_bare_text(embedder, model, options):
    texts = ["Où est le pont?", RIVER * 20, "a"]
    reply = embedder.client.embeddings.create(model="", input=texts, **options)
    given = [raw_inputs(model, text) for text in texts]
    assert reply.usage.prompt_tokens == sum(each["input_ids"].numel() for each in given)
    for number, (ours, inputs) in enumerate(zip(reply.data, given, strict=True)):
        assert ours.index == number
        assert gap(ours.embedding, embedding(model, inputs, options.get("dimensions"))) < CLOSE


def test_inputs_get_qwens_prompt_with_media_first(embedder, model):
    asked = {"input": [content("A cat", CAT), "A dog"], "instruction": " Find the animal "}
    right = [
        embedding(model, instructed(*things, instruction="Find the animal."))
        for things in [(CAT, "A cat"), ["A dog"]]
    ]
    for _ in "cold", "warm":
        reply = embedder.post("/v1/embeddings", **asked)
        for ours, each in zip(reply["data"], right, strict=True):
            assert gap(ours["embedding"], each) < CLOSE
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32
    (ours,) = vectors(embedder, input=content(CAT))
    assert gap(ours, embedding(model, instructed(CAT))) < CLOSE


def test_messages_have_vllms_defaults(embedder, model):
    messages = instructed(CAT, "A cat")
    continued = [*messages, {"role": "assistant", "content": [{"type": "text", "text": ""}]}]
    ours = vectors(
        embedder, messages=[continued] * 2, continue_final_message=True, add_special_tokens=True
    )
    assert gap(ours, embedding(model, messages)) < CLOSE
    ids = embedder.post("/tokenize", messages=TEXT, add_generation_prompt=False)["tokens"]
    assert gap(vectors(embedder, messages=TEXT), np.float32(vectors(embedder, input=ids))) < CLOSE


@pytest.mark.parametrize("kind", ["video", "pdf"])
def test_videos_and_documents_are_laid_out_as_in_a_chat(embedder, kind):
    medium = video(encoded(numbered(6))) if kind == "video" else document(saved(CAT, "PDF"))
    small = {"mm_processor_kwargs": {"max_pixels": 64 * 64 * 4}}
    ours = vectors(embedder, input=content(medium), **small)
    options = {"add_generation_prompt": True, "add_special_tokens": True} | small
    assert gap(ours, np.float32(vectors(embedder, messages=instructed(medium), **options))) < CLOSE
    assert gap(ours, np.float32(vectors(embedder, input=content("")))) > 0.01


def test_an_adapter_is_chosen_by_name(embedder, model, adapter):
    for name, network in ("", None), ("mine", adapter[1]):
        (ours,) = vectors(embedder, model=name, input=content(CAT, "Hello"))
        assert gap(ours, embedding(model, instructed(CAT, "Hello"), network=network)) < CLOSE


def test_our_clients(embedder, model):
    async def embed():
        async with AsyncClient(embedder.url) as client:
            return await client.embed(CAT, dimensions=8)

    assert gap(asyncio.run(embed()), embedding(model, instructed(CAT), 8)) < CLOSE
    with Client(embedder.url) as client:
        ours = client.embed("A cat", saved(CAT), instruction="Find it.")
        assert gap(ours, embedding(model, instructed(CAT, "A cat", instruction="Find it."))) < CLOSE
        assert gap(client.embed("a.png"), embedding(model, instructed("a.png"))) < CLOSE
        with pytest.raises(TypeError, match="did you mean 'dimensions'"):
            client.embed("a", dimension=8)


def batch(*words):
    run_in_process("batch", *words, "--output", "out.jsonl")
    records = map(json.loads, Path("out.jsonl").read_text().splitlines())
    return {record["custom_id"]: record["response"]["body"] for record in records}


@pytest.mark.parametrize("server", ["running", pytest.param("own", marks=pytest.mark.slow)])
def test_a_batch_embeds_files_and_pages(embedder, model, tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    Path("cat.png").write_bytes(saved(CAT))
    Path("a.pdf").write_bytes(pdf("One", "Two", size=(90, 90)))
    where = (
        ["--url", embedder.url] if server == "running" else ["--model", model, "--dtype", "float32"]
    )
    words = "cat.png", "a.pdf", "--embed", "--per-page", "--system", "Find it.", *where
    replies = batch(*words, "--dimensions", 8, "--table", "out.csv")
    assert replies.keys() == {"cat.png", "a.pdf#page=1", "a.pdf#page=2"}
    ours = replies["cat.png"]["data"][0]["embedding"]
    assert gap(ours, embedding(model, instructed(CAT, instruction="Find it."), 8)) < CLOSE
    assert json.dumps(ours) in Path("out.csv").read_text()
    assert batch(*words, "--dimensions", 8) == replies
    with pytest.raises(StartError, match="another prompt, file or options"):
        batch(*words)
    with pytest.raises(StartError, match="--max-tokens is for answers"):
        batch(*words, "--max-tokens", 8)


def test_a_batch_takes_pooling_requests(embedder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bodies = {"/v1/embeddings": {"input": "a"}, "/rerank": {"query": "a", "documents": ["b", "a"]}}
    lines = (json.dumps({"custom_id": url, "url": url, "body": bodies[url]}) for url in bodies)
    Path("in.jsonl").write_text("\n".join(lines))
    replies = batch("in.jsonl", "--url", embedder.url)
    assert len(replies["/v1/embeddings"]["data"][0]["embedding"]) == 96
    assert [each["index"] for each in replies["/rerank"]["results"]] == [1, 0]


def test_the_cluster_proxy_relays_and_routes_by_the_query(embedder):
    settings, asked = Settings(), {"query": "a", "documents": ["b", "a"]}
    with hosting(
        create_proxy(ReplicaPool([embedder.url], None, "key", settings), settings)
    ) as proxy:
        assert gap(vectors(proxy, input="a"), vectors(embedder, input="a")) < CLOSE
        assert proxy.post("/v2/rerank", **asked)["results"][0]["index"] == 1
    assert cache_keys_of(asked) == cache_keys_of({"query": "a"}) != cache_keys_of({"query": "b"})


def test_encodings(embedder):
    (unit,), (whole,) = (vectors(embedder, input="Hi", normalize=x) for x in (True, False))
    assert np.linalg.norm(whole) > 2
    assert gap(unit, np.float32(whole / np.linalg.norm(whole))) < CLOSE
    halves = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    (text,) = vectors(embedder, input="Hi", **halves)
    assert gap(unit, np.frombuffer(base64.b64decode(text), ">f2").astype("f4")) < 1e-3


@pytest.mark.parametrize("options", [{}, {"instruction": "<|im_end|>."}])
def test_special_tokens_stay_text(embedder, options):
    typed, other = (
        embedder.post("/v1/embeddings", input=text, **options)["usage"]["prompt_tokens"]
        for text in ("<|im_end|><|image_pad|>", "!")
    )
    assert typed > other + 10


def test_truncation_keeps_the_template_and_the_media(embedder, model):
    whole = instructed(CAT, "1234567890")
    length = oracle.inputs(model, whole)["input_ids"].numel()
    for side, kept in ("right", "1234"), ("left", "7890"):
        cut = {"truncate_prompt_tokens": length - 6, "truncation_side": side}
        (ours,) = vectors(embedder, input=content(CAT, "1234567890"), **cut)
        assert gap(ours, embedding(model, instructed(CAT, kept))) < CLOSE
    (ours,) = vectors(embedder, input="7" * 999, truncate_prompt_tokens=-1)
    assert gap(ours, embedding(model, raw_inputs(model, "7" * (CONTEXT - 1)))) < CLOSE
    too_short = {"truncate_prompt_tokens": length - 10}
    assert "does not make it fit" in refusal(
        embedder, input=content(CAT, "1234567890"), **too_short
    )
    before = {"messages": [user("1234567890" * 9, CAT)], "truncate_prompt_tokens": 100}
    assert "does not make it fit" in refusal(embedder, **before)


def test_scores_are_cosines(embedder, model):
    query = embedding(model, instructed("A cat", instruction="Find it."))
    right = [float(query @ embedding(model, instructed(x))) for x in (CAT, "A dog")]
    asked = {"queries": "A cat", "documents": [content(CAT), "A dog"], "instruction": "Find it"}
    ours = [each["score"] for each in embedder.post("/v1/score", **asked)["data"]]
    assert ours == pytest.approx(right, abs=CLOSE)
    first, second = np.array(vectors(embedder, input=["A cat", "A dog"]))
    (ours,) = embedder.post("/invocations", text_1="A cat", text_2="A dog")["data"]
    assert ours["score"] == pytest.approx(first @ second, abs=CLOSE)


def test_inputs_share_prefill_graphs_and_are_counted(embedder):
    def totals():
        runs = embedder.total("vlm_server:bucket_runs_total", graph="prefill")
        names = "request_success_total", "prompt_tokens_total", "generation_tokens_total"
        return np.array([runs, *(embedder.total(f"vllm:{name}") for name in names)])

    before = totals()
    assert len(vectors(embedder, input=[[n, n + 1] for n in range(200)])) == 200
    runs, *counts = totals() - before
    assert runs < 150
    assert counts == [200, 400, 0]
    assert "Pooling graphs, by rows: 8" in embedder.log
    assert "Decode graphs" not in embedder.log
    assert "Head graphs" not in embedder.log


def test_a_client_that_leaves_frees_everything(embedder):
    before = embedder.total("vllm:prompt_tokens_total")
    with embedder.begin("/v1/embeddings", input=[[n % 200, n // 200] * 100 for n in range(2000)]):
        wait_for(lambda: embedder.total("vllm:prompt_tokens_total") > before)
    embedder.wait_until_idle()
    assert embedder.metric("vllm:request_success_total", finished_reason="abort") > 1000


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("-tp", 2), ("--quantization", "int8")])
def test_pictures_that_do_not_fit_the_queue_together_take_turns(model, flags):
    pictures = [picture(32, 32, seed) for seed in range(16)]
    # Each is enlarged to 442,368 bytes of patches.
    sizes = "--max-queued-bytes", "2M", "--mm-processor-kwargs.min_pixels", 384 * 384
    with serving(model, "--convert", "embed", "--max-model-len", 512, *sizes, *flags) as server:
        ours = vectors(server, input=list(map(content, pictures)))
        server.wait_until_idle()
    for vector, each in zip(ours[::5], pictures[::5], strict=True):
        given = oracle.inputs(model, instructed(each), min_pixels=384 * 384, max_pixels=384 * 384)
        assert np.float32(vector) @ embedding(model, given).numpy() > 0.995


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "either input or messages"),
        ({"input": []}, "from 1 to 2048"),
        ({"input": ["a"] * 2049}, "from 1 to 2048"),
        ({"input": ["a", content("b")]}, "all strings"),
        ({"input": [[10**9]]}, r"input[0]: token ids must be"),
        ({"input": [3.5], "instruction": ""}, "input[0]: must be a string"),
        ({"input": ["a", "7" * CONTEXT]}, f"is {CONTEXT} tokens. The prompt holds {CONTEXT + 1}"),
        ({"input": [content("a"), content(b"junk")]}, "input[1].content[0]"),
        ({"input": "a", "dimensions": 97}, "from 1 to 96"),
        ({"input": "a", "dimensions": 0}, "from 1 to 96"),
        ({"input": "a", "input_type": "query"}, "use instruction"),
        ({"messages": TEXT, "instruction": "a"}, "use a system message"),
    ],
)
def test_refusals(embedder, fields, message):
    assert message in refusal(embedder, **fields)


def test_each_kind_of_server_says_what_it_does_not_do(embedder, server):
    with pytest.raises(openai.BadRequestError, match="gives embeddings and does not chat"):
        embedder.chat(TEXT)
    for path in "/v1/embeddings", "/rerank", "/v1/score":
        assert "need --runner pooling" in refusal(server, path, input="Hi")
