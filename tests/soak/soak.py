"""Mixed traffic on a tiny model with a small KV pool. It fails on any fault, hang or leak."""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp
from aiohttp import web

sys.path.append(str(Path(__file__).parents[1] / "support"))
import probe
import traffic

import checkpoints
from live import serving
from rig import kv_bytes

USERS, BATCH, CAPACITY = 20, 8, 50
PAGES = traffic.CONTEXT // 16  # a single context
POPULAR_SEEDS = 500
BURST_SECONDS = 30
HANG_SECONDS = 120
WARM_UP = 0.25  # of the time
REQUESTS_PER_MINUTE = 500
GROWTH = 0.05


class Soak:
    def __init__(self, seed):
        self.seed, self.origin = seed, None
        self.counts, self.faults = Counter(), []
        self.answers = defaultdict(Counter)  # by the case's seed

    async def run(self, model, seconds):
        flags = ["--max-model-len", traffic.CONTEXT, "--allowed-media-domains", "127.0.0.1"]
        crowded = ["--max-num-seqs", BATCH, "--max-num-queued-reqs", CAPACITY]
        crowded += ["--kv-cache-memory-bytes", kv_bytes(model, traffic.CONTEXT)]
        async with self._origin():
            with serving(model, *flags, *crowded) as server:
                await self._soak(server, seconds)
            with serving(model, *flags, "--max-num-seqs", 1, "--no-enable-prefix-caching") as alone:
                await self._compare(alone)

    def expect(self, condition, fault):
        if not condition:
            self.faults.append(fault)
            print(f"FAULT: {fault}", flush=True)

    async def _soak(self, server, seconds):
        usage = []
        await self._start_workers(server)
        with probe.probing(server.address) as probes:
            for phase, share in ("warm-up", WARM_UP), ("end", 1 - WARM_UP):
                await self._load(server, phase, time.monotonic() + share * seconds)
                server.wait_until_idle(HANG_SECONDS)
                usage.append(await _resource_use(server))
                print(f"At the {phase}: {usage[-1]}", flush=True)
        for name, before in usage[0].items():
            after = usage[1][name]
            self.expect(after <= before * (1 + GROWTH), f"{name} grew from {before} to {after}")
        free, cached = (server.metric(f"vlm_server:kv_pages_{kind}") for kind in ("free", "cached"))
        preemptions = server.metric("vllm:num_preemptions_total")
        sent = self.counts.total()
        print(f"{sent} requests: {dict(self.counts.most_common())}")
        print(
            f"Pages: {free:.0f} free, {cached:.0f} cached of {PAGES}; {preemptions:.0f} preemptions"
        )
        print(f"/health, {probe.summary(probes)}", flush=True)
        self.expect(free + cached == PAGES, "pages are missing")
        self.expect(preemptions and self.counts["overloaded"], "the load was too light")
        taken = sent - self.counts["overloaded"] - self.counts["left"]
        self.expect(taken >= REQUESTS_PER_MINUTE * seconds / 60, f"only {taken} requests got in")
        self.expect({status for status, _ in probes} == {200}, "/health failed")
        self.expect(not server.total("vlm_server:error_responses_total", status="500"), "a 500")
        noise = [line for line in server.log.splitlines() if " INFO " not in line]
        self.expect(not noise, "the log has:\n" + "\n".join(noise[:40]))

    async def _start_workers(self, server):
        """A second worker of a kind starts only when two are needed at once, which may be late."""
        cases = [traffic.make(seed, self.origin) for seed in range(POPULAR_SEEDS)]
        async with _session(server) as session:
            for kind in "pdf", "grammar":
                case = next(case for case in cases if case.kind == kind)
                await asyncio.gather(*(_ask(session, case) for _ in range(BATCH)))

    async def _load(self, server, phase, until):
        async def user(rng):
            while time.monotonic() < until:
                await self._visit(session, rng, *self._draw(rng))
                await asyncio.sleep(rng.expovariate(1.5))

        async def bursts(rng):
            while time.monotonic() < until:
                crowd = await asyncio.to_thread(
                    lambda: [self._draw(rng) for _ in range(10 * CAPACITY)]
                )
                await asyncio.gather(*(self._visit(session, rng, *each) for each in crowd))
                await asyncio.sleep(min(BURST_SECONDS, until - time.monotonic()))

        first, *others = (random.Random(f"{self.seed} {phase} {n}") for n in range(1 + USERS))
        async with _session(server) as session:
            await asyncio.gather(bursts(first), *map(user, others))

    def _draw(self, rng):
        """A seed, its case, and the time after which its client leaves, if it does."""
        seed = rng.randrange(POPULAR_SEEDS) if rng.random() < 0.5 else rng.getrandbits(60)
        leave_after = rng.expovariate(15) if rng.random() < 0.15 else None
        return seed, traffic.make(seed, self.origin), leave_after

    async def _visit(self, session, rng, seed, case, leave_after):
        lag = rng.random() if rng.random() < 0.03 else 0
        try:
            async with asyncio.timeout(leave_after or HANG_SECONDS):
                status, answer = await _ask(session, case, lag)
        except TimeoutError:
            self.counts["left"] += 1
            self.expect(leave_after, f"case {seed} hung")
        except (aiohttp.ClientError, ValueError) as error:
            self.counts["broken"] += 1
            self.expect(False, f"case {seed}: {error!r}")
        else:
            self.counts["overloaded" if status == 503 else case.kind] += 1
            self.expect(status in (case.status, 503), f"case {seed}: {status} {answer}")
            if status == 200 and case.is_repeatable:
                self.answers[seed][answer] += 1

    async def _compare(self, alone):
        """Compares the answers with those of a server with no batching and no prefix cache."""

        async def compare_some():
            for seed, answers in cases:
                _, right = await _ask(session, traffic.make(seed, self.origin))
                self.expect(answers.keys() == {right}, f"case {seed}: {answers}, alone {right}")

        cases = iter(self.answers.items())
        async with _session(alone) as session:
            await asyncio.gather(*(compare_some() for _ in range(3)))
        total = sum(answers.total() for answers in self.answers.values())
        print(f"{total} answers were compared with their {len(self.answers)} cases alone")

    @contextlib.asynccontextmanager
    async def _origin(self):
        async def give(request):
            await asyncio.sleep(0.02)
            name = request.path[1:]
            return (
                web.Response(body=traffic.linked(int(name)))
                if name.isdigit()
                else web.Response(status=404)
            )

        await (runner := web.ServerRunner(web.Server(give))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.origin = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield
        await runner.cleanup()


def _session(server):
    # It lets go of an idle connection well before the server does.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    return aiohttp.ClientSession(server.url, connector=connector)


async def _ask(session, case, lag=0):
    """Returns the status, and each choice's text and finish reason or else the error's message."""
    async with session.post(case.path, data=case.body) as reply:
        await asyncio.sleep(lag)
        text = (await reply.read()).decode()
    if reply.status == 503 and not ("Retry-After" in reply.headers and "overloaded" in text):
        raise ValueError(text)
    if reply.status != 200:
        return reply.status, json.loads(text)["error"]["message"]
    chunks = [text]
    if reply.content_type == "text/event-stream":
        *chunks, last = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
        if last != "[DONE]" or "error" in json.loads(chunks[-1]):
            raise ValueError(f"the stream ends in {text[-300:]}")
    texts = defaultdict(str)
    for choice in (choice for chunk in chunks for choice in json.loads(chunk)["choices"]):
        said = choice.get("delta") or choice.get("message") or {"content": choice["text"]}
        texts[choice["index"]] += said["content"] + (choice["finish_reason"] or "")
    return 200, tuple(sorted(texts.items()))


async def _resource_use(server):
    await asyncio.sleep(2)  # for connections to close
    everyone = [server.process, *server.process.children()]
    groups = {"front end": [server.process], "engine": server.ranks, "all": everyone}
    usage = {
        f"{name} MiB": sum(p.memory_info().rss for p in group) >> 20
        for name, group in groups.items()
    }
    return usage | {"open files": sum(process.num_fds() for process in everyone)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    soak = Soak(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(soak.run(checkpoints.write_qwen(Path(folder)), 60 * arguments.minutes))
    sys.exit(f"{len(soak.faults)} faults" if soak.faults else print("No fault"))


if __name__ == "__main__":
    main()
