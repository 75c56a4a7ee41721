"""vlm-server batch"""

import argparse
import contextlib
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from vlm_server.api.cli import client_commands
from vlm_server.api.cli.flags import flag
from vlm_server.settings.settings import Settings
from vlm_server.tools.batch.inputs import Item, Watch, read_folder, read_lines
from vlm_server.tools.batch.models import Model
from vlm_server.tools.batch.results import Results, ResultsError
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
    about = "Send again what was cut off at a token limit, and drop those answers."
    add("--retry-cut-off", action="store_true", help=about)
    about = "Go on from results that another model gave."
    add("--allow-mixed-models", action="store_true", help=about)
    about = "The most requests under way. Default: twice --max-num-seqs."
    add("--max-concurrency", type=int, metavar="N", help=about)
    client_commands.add_flags(parser, "the answers for a folder")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    client_commands.check(arguments)
    if (concurrency := arguments.max_concurrency) is None:
        concurrency = min(2 * settings.max_num_seqs, MAX_CONCURRENCY)
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise StartError(f"--max-concurrency must be from 1 to {MAX_CONCURRENCY}")
    with client_commands.failures_as_one_line():
        watch = Watch(arguments.input)
        items = _folder(arguments) if arguments.input.is_dir() else _lines(arguments)
        name = arguments.input.resolve().name.removesuffix(".jsonl")
        output = arguments.output or Path(f"{name}.results.jsonl")
        with contextlib.closing(Results(output)) as results:
            total = results.resume(items(), arguments.retry_errors, arguments.retry_cut_off)
            model = _local_model(settings, arguments, results)
            if done := len(results.records):
                _tell(f"{output} already has {done:,} of {total:,}.")
            try:
                # Only the server can say whether the earlier answers are its model's.
                if done < total or (model is None and results.has_earlier_answers):
                    rest = watch.checked(i for i in items() if i.custom_id not in results.records)
                    _answer(settings, arguments, model, rest, results, total, concurrency)
                results.check_stored()
                watch.check()
            finally:
                if not isinstance(sys.exception(), ResultsError):  # the counts would mislead
                    _summarise(results, total)


def _local_model(
    settings: Settings, arguments: argparse.Namespace, results: Results
) -> Model | None:
    """Checked against the results before it is loaded. None with --url."""
    if arguments.url is not None:
        return None
    model = Model.local(settings.model, settings.served_model_name)
    if not arguments.allow_mixed_models:
        results.check_model(model)
    return model


def _folder(arguments: argparse.Namespace) -> Callable[[], Iterable[Item]]:
    if arguments.prompt is None:
        raise StartError("a folder needs a --prompt")
    asked = {"prompt": arguments.prompt, "options": client_commands.options(arguments)}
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
    if given := ["prompt"] * (arguments.prompt is not None) + list(
        client_commands.options(arguments)
    ):
        raise StartError(f"{flag(given[0])} is for a folder; in a file, each request has its own")
    if all(item.fault for item in read_lines(path)):
        faults = (f": {item.fault.message}" for item in read_lines(path) if item.fault)
        raise StartError(f"{path} has no request in OpenAI's batch format{next(faults, '')}")
    return lambda: read_lines(path)


def _answer(
    settings: Settings,
    arguments: argparse.Namespace,
    local_model: Model | None,
    items: Iterator[Item],
    results: Results,
    total: int,
    concurrency: int,
) -> None:
    import asyncio

    import openai
    from tqdm import tqdm

    from vlm_server.api.cli.batch_sender import Sender
    from vlm_server.api.client.asynchronous import AsyncClient

    async def send(client: AsyncClient) -> None:
        async with client:
            sender = Sender(client, concurrency)
            model = local_model or await sender.model()
            if not arguments.allow_mixed_models:
                results.check_model(model)
            pause = 0.1 if sys.stderr.isatty() else QUIET_SECONDS
            with tqdm(total=total, initial=len(results.records), mininterval=pause) as bar:
                failed = sum(bool(record.failure) for record in results.records.values())
                async with contextlib.aclosing(sender.outcomes(items)) as outcomes:
                    async for item, response, fault in outcomes:
                        results.add(item, response, fault, model)
                        if fault:
                            bar.set_postfix_str(f"{(failed := failed + 1):,} failed", refresh=False)
                        bar.update()
            if local_model is None:  # a proxy can switch models without failing a request
                with contextlib.suppress(openai.APIError):
                    await sender.model()

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket for each end
    with client_commands.server(settings, arguments) as keywords:
        asyncio.run(send(AsyncClient(**keywords)))


def _summarise(results: Results, total: int) -> None:
    failed = [record for record in results.records.values() if record.failure]
    cut_off = [record for record in results.records.values() if record.is_cut_off]
    counts = [f"{len(results.records) - len(failed) - len(cut_off):,} answered"]
    counts += [f"{len(cut_off):,} cut off"] if cut_off else []
    _tell(f"{results.path}: {', '.join(counts)}, {len(failed):,} failed.")
    if cut_off:
        _tell(f"The first that was cut off at a token limit is {cut_off[0].custom_id!r}.")
        _tell("To send those again, raise the limit and add --retry-cut-off.")
    if failed:
        _tell(f"The first failure is {failed[0].custom_id!r}: {failed[0].failure}")
        _tell("A mended input is sent again by itself; for any other cause, add --retry-errors.")
    if left := total - len(results.records):
        _tell(f"{left:,} are left. The same command goes on from here.")


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
