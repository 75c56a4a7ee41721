"""How time and memory grow at ten times the prompt length, the image count and the users.

Without a model it takes a tiny one, in which the server's own overheads show most.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
import checkpoints
from chats import part, picture, user
from live import response, serving
from vlm_server.planning.costs import kv_bytes_per_token
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.settings import Settings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def long_prompt(tokens, rng):
    return [(COMPLETIONS, {"prompt": rng.choices(range(20, 200), k=tokens), "max_tokens": 1})]


def many_images(count, rng):
    parts = [part(picture(384, 384, rng.getrandbits(32))) for _ in range(count)]
    for each in parts:
        each["image_url"]["detail"] = "low"
    return [(CHAT, {"messages": [user(*parts)], "max_tokens": 1})]


def many_users(count, rng):
    return [(COMPLETIONS, long_prompt(32, rng)[0][1] | {"max_tokens": 32}) for _ in range(count)]


def measure(server, deployment, requests):
    """Returns G multiply-adds, CPU seconds, seconds, MiB of KV, and the growth of the peak MiB."""
    processes = [server.process, *server.ranks]
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak so far
    before, began = _cpu_seconds_and_peak_mib(processes), time.monotonic()
    usages = []
    for sock in [server.begin(path, ignore_eos=True, **fields) for path, fields in requests]:
        with sock:
            usages.append(json.loads(response(sock)[2])["usage"])
    seconds, after = time.monotonic() - began, _cpu_seconds_and_peak_mib(processes)
    model, costs = deployment.architecture, deployment.limits.costs
    work = sum(costs.of_tokens(0, usage["total_tokens"] - 1) for usage in usages)
    if image_tokens := usages[0]["prompt_tokens_details"]["image_tokens"]:
        images = len(requests[0][1]["messages"][0]["content"])
        work += images * costs.of_view(image_tokens // images * model.vision.merge_size**2)
    token_bytes = kv_bytes_per_token(model.decoder.spec(), deployment.kv_dtype)
    kv = sum(usage["total_tokens"] for usage in usages) * token_bytes / 2**20
    return work / 1e9, after[0] - before[0], seconds, kv, after[1] - before[1]


def _cpu_seconds_and_peak_mib(processes):
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    peak = sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024
    return sum(sum(process.cpu_times()[:2]) for process in processes), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--usual", type=int, nargs=3, default=[3000, 10, 50], metavar="N")
    arguments, rng = parser.parse_args(), random.Random(0)
    print("Columns: G multiply-adds, processor s, s, KV MiB, peak MiB more")
    with tempfile.TemporaryDirectory() as folder:
        text = {"max_position_embeddings": 32768}
        model = arguments.model or checkpoints.write_qwen(Path(folder), text=text)
        deployment = Deployment.resolve(Settings.read({"model": model}))
        for make, usual in zip(
            (long_prompt, many_images, many_users), arguments.usual, strict=True
        ):
            rows = {}
            for size in usual, 10 * usual:
                with serving(model) as server:
                    measure(server, deployment, make(1, rng))
                    rows[size] = measure(server, deployment, make(size, rng))
            rows["growth"] = [b / a if a else 0 for a, b in zip(*rows.values(), strict=True)]
            for name, row in rows.items():
                print(f"{make.__name__:12}{name:>7}", *(f"{x:9.2f}" for x in row), flush=True)


if __name__ == "__main__":
    main()
