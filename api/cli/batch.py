"""vlm-server batch"""

import argparse
import contextlib
import resource
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from vlm_server.api.cli import asking
from vlm_server.api.cli.flags import flag
from vlm_server.settings.settings import Settings
from vlm_server.tools.batch.inputs import Item, read_folder, read_lines
from vlm_server.tools.batch.results import Results
from vlm_server.types.errors import StartError

MAX_CONCURRENCY = 1000  # the client's connections
QUIET_SECONDS = 10  # between lines of progress in a log


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (FOLDER --prompt TEXT | FILE.jsonl) [flags]"
    add = parser.add_argument
    about = "Pictures, PDFs and clips at any depth, or requests in OpenAI's batch format."
    add("input", type=Path, metavar="FOLDER, FILE", help=about)
    add("--prompt", "-p", metavar="TEXT", help="What to ask about each file in the folder.")
    about = "The results, from which a run resumes. Default: NAME.results.jsonl, in this folder."
    add("--output", "-o", type=Path, metavar="FILE", help=about)
    add("--retry-errors", action="store_true", help="Send again what has an error record.")
    about = "The most requests under way. Default: twice --max-num-seqs."
    add("--max-concurrency", type=int, metavar="N", help=about)
    asking.add_flags(parser, "the answers for a folder")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    asking.check(arguments)
    if (concurrency := arguments.max_concurrency) is None:
        concurrency = min(2 * settings.max_num_seqs, MAX_CONCURRENCY)
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise StartError(f"--max-concurrency must be from 1 to {MAX_CONCURRENCY}")
    with asking.failures_as_one_line():
        items = _folder(arguments) if arguments.input.is_dir() else _lines(arguments)
        name = arguments.input.resolve().name.removesuffix(".jsonl")
        output = arguments.output or Path(f"{name}.results.jsonl")
        with contextlib.closing(Results(output)) as results:
            total = results.resume(items(), arguments.retry_errors)
            if done := len(results.records):
                _tell(f"{output} already has {done:,} of {total:,}.")
            try:
                if done < total:
                    _answer(settings, arguments, items(), results, total, concurrency)
            finally:
                _summarise(results, total)


def _folder(arguments: argparse.Namespace) -> Callable[[], Iterable[Item]]:
    if arguments.prompt is None:
        raise StartError("a folder needs a --prompt")
    asked = {"prompt": arguments.prompt, "options": asking.options(arguments)}
    items, others = read_folder(arguments.input, asked)
    if not items:
        raise StartError(f"{arguments.input} holds no picture, PDF or clip")
    if others:
        _tell(f"Passing over other files and linked folders: {len(others):,}, such as {others[0]}")
    return lambda: items


def _lines(arguments: argparse.Namespace) -> Callable[[], Iterable[Item]]:
    """They are read again for each pass, since pictures can make them larger than memory."""
    path = arguments.input
    if not path.is_file():
        raise StartError(f"{path} is not a folder or a regular file")
    if given := ["prompt"] * (arguments.prompt is not None) + list(asking.options(arguments)):
        raise StartError(f"{flag(given[0])} is for a folder; in a file, each request has its own")
    if all(item.fault for item in read_lines(path)):
        faults = (f": {item.fault.message}" for item in read_lines(path) if item.fault)
        raise StartError(f"{path} has no request in OpenAI's batch format{next(faults, '')}")
    return lambda: read_lines(path)


def _answer(
    settings: Settings,
    arguments: argparse.Namespace,
    items: Iterable[Item],
    results: Results,
    total: int,
    concurrency: int,
) -> None:
    import asyncio

    from tqdm import tqdm

    from vlm_server.api.cli.batch_sender import Sender
    from vlm_server.api.client.asynchronous import AsyncClient

    async def send(client: AsyncClient) -> None:
        async with client:
            model, sender = await client.model_name(), Sender(client, concurrency)
            if earlier := {record.model for record in results.records.values()} - {model, None}:
                _tell(f"The earlier answers are by {earlier.pop()}, and this model is {model}.")
            pause = 0.1 if sys.stderr.isatty() else QUIET_SECONDS
            with tqdm(total=total, initial=len(results.records), mininterval=pause) as bar:
                rest = (item for item in items if item.custom_id not in results.records)
                failed = sum(bool(record.failure) for record in results.records.values())
                async with contextlib.aclosing(sender.outcomes(rest)) as outcomes:
                    async for item, response, fault in outcomes:
                        results.add(item, response, fault)
                        if fault:
                            bar.set_postfix_str(f"{(failed := failed + 1):,} failed", refresh=False)
                        bar.update()

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket for each end
    with asking.server(settings, arguments) as keywords:
        asyncio.run(send(AsyncClient(**keywords)))


def _summarise(results: Results, total: int) -> None:
    failed = [record for record in results.records.values() if record.failure]
    _tell(
        f"{results.path}: {len(results.records) - len(failed):,} answered, {len(failed):,} failed."
    )
    if failed:
        _tell(f"The first failure is {failed[0].custom_id!r}: {failed[0].failure}")
        _tell("A mended input is sent again by itself; for any other cause, add --retry-errors.")
    if left := total - len(results.records):
        _tell(f"{left:,} are left. The same command goes on from here.")


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
