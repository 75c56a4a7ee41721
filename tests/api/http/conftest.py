import shutil

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from live import serving
from rig import kv_bytes


@pytest.fixture(scope="session")
def poisoned(qwen, tmp_path_factory):
    """The same model, but the token "~" makes its numbers NaN, and its template can fail."""
    folder = shutil.copytree(qwen, tmp_path_factory.mktemp("poisoned") / "model")
    weights = load_file(qwen / "model.safetensors")
    (table,) = (weight for name, weight in weights.items() if "embed_tokens" in name)
    token_id = Tokenizer.from_file(str(qwen / "tokenizer.json")).token_to_id("~")
    table[token_id], weights["lm_head.weight"][token_id] = float("nan"), 0  # it is never the best
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    save_file(weights, folder / "model.safetensors")
    template = folder / "chat_template.jinja"
    template.write_text("{% set _ = 1 // divisor | default(1) %}" + template.read_text())
    return folder


@pytest.fixture(scope="session")
def tight(poisoned):
    """A server with a small queue, a small KV cache and a short client timeout."""
    flags = "--max-num-seqs 2 --max-num-queued-reqs 4 --max-queued-bytes 8000000 --client-timeout 3"
    pool = "--kv-cache-memory-bytes", kv_bytes(poisoned, 4096)
    with serving(poisoned, *flags.split(), *pool, "--allowed-media-domains", "127.0.0.1") as server:
        yield server
        server.wait_until_idle(30)
        assert "Traceback" not in server.log
