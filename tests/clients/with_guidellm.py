import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from live import TIMEOUT_SECONDS

REQUESTS = 4
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # It stops at the first poll that finds nothing, and on a busy machine loses its last result.
    "GUIDELLM__MP_POLL_INTERVAL": "2",
}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_128_tokens_in_and_512_out(server, models, tmp_path, route):
    before, report = server.metric("vllm:generation_tokens_total"), tmp_path / "report.json"
    options = {
        "backend": f"kind=openai_http,target={server.url},request_format={route}",
        "tokenizer": f"kind=huggingface_auto,model={models / 'random'}",
        "data": "kind=synthetic_text,prompt_tokens=128,output_tokens=512",
        "profile": "kind=concurrent,streams=2",
        "constraint": f"kind=max_requests,count={REQUESTS}",
        "output": f"kind=json,path={report}",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(
        [Path(sys.executable).with_name("guidellm"), "run", "--disable-progress", *flags],
        env=os.environ | ENVIRONMENT,
        cwd=tmp_path,
        timeout=TIMEOUT_SECONDS,
        check=True,
    )
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [one["output_tokens"] for one in requests["successful"]] == [512] * REQUESTS
    # A chat's template adds a few.
    assert all(128 <= one["prompt_tokens"] < 144 for one in requests["successful"])
    assert server.metric("vllm:generation_tokens_total") - before == 512 * REQUESTS
