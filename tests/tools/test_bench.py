import base64
import contextlib
import http.server
import io
import json
import signal
import subprocess
import sys
import threading
from functools import partial

import psutil
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import oracle
from chats import picture, user
from live import COMMAND, run, running, wait_for
from rig import deploy
from vlm_server.api.cli.main import main
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.settings import Settings
from vlm_server.tools.bench.ceilings import ceilings_of
from vlm_server.tools.bench.client import RequestResult
from vlm_server.tools.bench.cost_model import CostModel
from vlm_server.tools.bench.roofline import Roofline

USAGE = {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": 6}}


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


ANSWER = [chunk(role="assistant"), chunk(content="a b c"), chunk(content=" d e f"), chunk("length")]


def bench(*words):
    result = run("bench", *words, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def counts(result):
    return {name: spread["count"] for name, spread in result["latency"].items() if spread}


def cost_model_of(model, image_size=None, **settings):
    return CostModel.of(Deployment.resolve(Settings(model=model, **settings)), image_size)


@contextlib.contextmanager
def foreign_server(script=()):
    """Wants a key, and takes only OpenAI's fields. `script` answers the requests for 6 tokens."""
    bodies, script = [], list(script)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != "Bearer sesame":
                return self.send(401, json.dumps({"error": {"message": "wrong key"}}))
            return self.send(200, json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "ignore_eos" in body or body["stream_options"] != {"include_usage": True}:
                return self.send(400, "unknown field")
            bodies.append(body)
            events = script.pop(0) if script and body["max_tokens"] == 6 else [*ANSWER, USAGE]
            if isinstance(events, int):
                return self.send(events, "too\nbusy")
            lines = (f"data: {json.dumps(event)}\r\n\r\n: ping\r\n\r\n" for event in events)
            return self.send(200, "".join(lines) + "data: [DONE]\r\n\r\n")

        def send(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


def test_a_sweep_on_its_own_server(qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_SERVER_SSL_CERTFILE", __file__)  # these two are meant for `serve`
    monkeypatch.setenv("VLM_SERVER_API_KEY", "secret")
    words = "--workload", "multi-turn", "--image-size", "256x128", "--output-len", 5, "--seed", 1
    loads = "--max-concurrency", 1, 3, "--num-prompts", 3
    report = bench(qwen, *words, *loads, "--block-size", 32, "--plot", tmp_path / "sweep.png")
    assert (report["version"], report["settings"]["seed"]) == (1, 1)
    given = {"model": str(qwen), "block_size": 32, "weight_cache_bytes": 0}
    assert report["server_settings"] == given
    assert report["costs"]["image_operations"] == cost_model_of(qwen, (256, 128)).image_operations
    assert [result["load"]["max_concurrency"] for result in report["results"]] == [1, 3]
    for result in report["results"]:
        assert (result["completed"], result["failed"], result["tokens"]["output"]) == (9, 0, 45)
        assert (counts(result)["ttft"], counts(result)["followup_ttft"]) == (3, 6)
        # Each follow-up finds at least its picture's 32 tokens.
        assert result["tokens"]["cached"] >= 6 * 32
        assert result["output_tokens_per_second"] == pytest.approx(45 / result["seconds"])
        assert all(share > 0 for share in result["shares"].values())
    assert Image.open(tmp_path / "sweep.png").width > 1000


def test_a_crowd_hits_no_cache_and_is_counted_as_the_server_counts(server):
    words = "--workload", "crowd", "--input-len", 200, "--output-len", 3, "--image-size", "128x128"
    report = bench("--url", server.url, *words, "--request-rate", 50, 500, "--num-prompts", 4)
    assert (report["model"], report["ceilings"]) == ("tiny", None)
    for result in report["results"]:
        assert (counts(result)["ttft"], counts(result)["text_ttft"]) == (4, 3)
        assert result["tokens"] == {
            "prompt": pytest.approx(4 * 200 + 16, rel=0.2),
            "cached": 0,
            "output": 12,
        }


def test_a_seed_repeats_content_that_is_new_in_each_request():
    def sent():
        with foreign_server() as (url, bodies):
            words = "--workload", "multi-turn", "--image-size", "48x32", "--output-len", 6
            report = bench("--url", url, "--api-key", "sesame", *words, "--seed", 7)
        assert "sesame" not in json.dumps(report)
        assert {body["model"] for body in bodies} == {"theirs"}
        return [body["messages"] for body in bodies if body["max_tokens"] == 6]

    chats = sent()
    assert chats == sent()
    assert [len(chat) for chat in chats] == [1, 3, 5] * 4
    assert chats[2][:4] == [*chats[1], {"role": "assistant", "content": "a b c d e f"}]
    assert len({json.dumps(chat[-1]) for chat in chats}) == 12
    links = {chat[0]["content"][0]["image_url"]["url"] for chat in chats}
    files = [io.BytesIO(base64.b64decode(link.partition(",")[2])) for link in links]
    assert [Image.open(file).size for file in files] == [(48, 32)] * 4


def test_failures_are_named_and_left_out():
    error = {"error": {"message": "out of memory"}}
    script = [503, 503, [*ANSWER[:2], USAGE, error], [*ANSWER[:2], USAGE], ANSWER, ["text"]]
    with foreign_server(script) as (url, _):
        words = "--workload", "text", "--output-len", 6, "--num-prompts", 8
        result = run("bench", "theirs", "--url", f"{url}/v1/", *words)
    assert result.returncode == 1
    assert result.stderr.endswith("vlm-server: 6 failed: HTTP 503: too busy\n")
    for line in (
        "concurrency 1: 2 completed and 6 failed",
        "2 failed: HTTP 503: too busy",
        "1 failed: in the stream: out of memory",
        "1 failed: the stream ended before the answer did",
        "1 failed: the server sent no usage counts",
        "1 failed: a chunk is not in OpenAI's shape",
        "20 in (0 cached), 6 out",
    ):
        assert line in result.stdout


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_its_server_ends_with_it(qwen, number):
    # Not by `preexec_fn`: Python in a forked child can wait forever for a library's lost threads.
    words = COMMAND, "bench", qwen, "--workload", "text", "--num-prompts", "1000"
    process = psutil.Popen(["env", "--default-signal=INT", *words], stderr=subprocess.PIPE)
    try:
        if number == signal.SIGTERM:  # in the middle of the load; Ctrl-C comes while it starts
            wait_for(lambda: b"concurrency" in (said := process.stderr.read1()) or not said)
        wait_for(lambda: len(process.children(recursive=True)) >= 2 or process.poll())
        family = process.children(recursive=True)
    finally:
        process.send_signal(number)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    wait_for(lambda: not any(map(running, family)), 30)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("{qwen3}", "takes no images: use --workload text"),
        ("{qwen} --image-size 8000x1", "the image is refused"),
        ("{qwen} --image-size 100", "not a size such as"),
        ("{qwen} --request-rate 0", "not a finite rate"),
        ("{qwen} --request-rate 1 --max-concurrency 2", "not allowed with"),
        ("{qwen} --num-prompts 2 --max-concurrency 4", "cannot fill a concurrency of 4"),
        ("{qwen} --num-prompt 2", "did you mean '--num-prompts'"),
        ("{qwen} --port 1", "give a running server's --url"),
        ("{qwen} --plot figure.png", "pip install 'vlm-server[plot]'"),
        ("--url {url} --max-num-seqs 2", "is for a server that bench starts"),
        ("--url {url} --api-key other", "HTTP 401: wrong key"),
    ],
)
def test_bad_input_gets_one_line(qwen, qwen3, words, cause, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with foreign_server() as (url, _):
        words = words.format(qwen=qwen, qwen3=qwen3, url=url).split()
        monkeypatch.setattr(sys, "argv", ["vlm-server", "bench", *words])
        with pytest.raises(SystemExit) as ended:
            main()
    said = capsys.readouterr().err if ended.value.code == 2 else ended.value.code
    (line,) = said.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("counted", "arrivals", "seconds_per_token"),
    [(None, [2, 5], 3 / 3), ([0, 1, 6, 6], [2, 5], 3 / 5), ([1, 2, 5, 6], [1, 2, 5, 6], 5 / 5)],
)
def test_a_chunk_may_carry_several_tokens_or_none(counted, arrivals, seconds_per_token):
    reply = RequestResult()
    for index, now in enumerate([1, 2, 5, 6]):
        usage = counted and {"prompt_tokens": 20, "completion_tokens": counted[index]}
        reply.add_chunk(ANSWER[index] | {"usage": usage}, now)
    reply.add_chunk(USAGE, 9)
    assert (reply.arrivals, reply.seconds_per_token) == (arrivals, seconds_per_token)


@pytest.mark.parametrize("family", ["qwen", "smolvlm"])
@torch.no_grad()
def test_the_arithmetic_and_bytes_are_those_of_transformers(family, request):
    path = request.getfixturevalue(family)
    model = hf.AutoModelForImageTextToText.from_pretrained(path, attn_implementation="eager")
    inputs = oracle.inputs(path, [user(picture(300, 200), "What is this?")])
    with FlopCounterMode(display=False) as prefill:
        cache = model.float()(**inputs, logits_to_keep=1, use_cache=True).cache
    with FlopCounterMode(display=False) as step:
        model(torch.tensor([[5]]), cache=cache)

    cost_model, tokens = cost_model_of(path, (300, 200)), inputs["input_ids"].shape[1]
    text = model.config.text_config
    # transformers also multiplies the pairs that its mask then hides.
    hidden = tokens * (tokens - 1) // 2 * text.num_hidden_layers * text.num_attention_heads
    needed = prefill.get_total_flops() - hidden * 4 * text.head_dim
    assert cost_model.image_operations + cost_model.text_operations(0, tokens) == pytest.approx(
        needed, 1e-3
    )
    assert cost_model.text_operations(tokens, tokens + 1) == pytest.approx(
        step.get_total_flops(), 1e-3
    )

    linear = [m for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear)]
    assert cost_model.weight_bytes == 2 * sum(m.weight.numel() for m in [*linear, model.lm_head])
    assert cost_model_of(path, dtype="float32").weight_bytes == 2 * cost_model.weight_bytes
    cached = sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert cost_model.kv_bytes(tokens, tokens + 1) == 2 * cached


def test_a_decode_step_reads_only_the_chosen_experts(qwen_moe):
    config = hf.AutoConfig.from_pretrained(qwen_moe).text_config
    chosen = config.num_experts_per_tok / config.num_experts
    read = sum(
        weight.numel() * (chosen if ".experts." in name else 1)
        for name, weight in load_file(qwen_moe / "model.safetensors").items()
        if weight.ndim > 1 and "visual" not in name and "embed_tokens" not in name
    )
    assert chosen < 1
    assert cost_model_of(qwen_moe).weight_bytes == 2 * read


def test_ceilings_are_measured_on_the_cores_that_a_quota_pays_for(qwen, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("vlm_server.settings.container.cores", lambda: 1)
    monkeypatch.setattr("vlm_server.kernels.cpu.ceilings.measure_ceilings", torch.get_num_threads)
    assert ceilings_of(deploy(qwen)) == 1


def test_shares_are_ideal_times_over_real_ones(qwen):
    cost_model = cost_model_of(qwen, (64, 64))
    weights, kv = cost_model.weight_bytes, cost_model.kv_bytes_per_token
    first = cost_model.image_operations + cost_model.text_operations(0, 100)
    roofline = Roofline(cost_model, bytes_per_second=1e3, operations_per_second=1e9)

    def reply(sent, **more):
        times = {"sent": sent, "arrivals": [sent + 2, sent + 5, sent + 8]}
        return RequestResult(has_image=True, prompt_tokens=100, output_tokens=3, **times, **more)

    def run_of(steps):  # each answer's two steps read 101 and 102 tokens
        return pytest.approx((2 * first / 1e9 + (steps * weights + 2 * 203 * kv) / 1e3) / 20)

    assert roofline.shares([reply(0), reply(10)], 20) == {
        "ttft": pytest.approx(first / 1e9 / 2),
        "followup_ttft": None,
        "decode": pytest.approx((weights + 101.5 * kv) / 1e3 / 3),
        "throughput": run_of(steps=4),
    }
    assert roofline.shares([reply(0), reply(1)], 20)["throughput"] == run_of(steps=2)
    followup = roofline.shares([reply(0, turn=1, cached_tokens=96)], 20)["followup_ttft"]
    assert followup == pytest.approx(cost_model.text_operations(96, 100) / 1e9 / 2)
