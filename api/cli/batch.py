"""The `vlm-server batch` command."""

import argparse
import contextlib
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from vlm_server.api.cli import client_commands
from vlm_server.api.cli.client_commands import print_stderr
from vlm_server.api.cli.flags import flag
from vlm_server.settings.settings import Settings
from vlm_server.tools.batch import media_files
from vlm_server.tools.batch.inputs import CHAT, EMBEDDINGS, Item, Json, read_lines
from vlm_server.tools.batch.models import Model
from vlm_server.tools.batch.pages import PageRanges
from vlm_server.tools.batch.results import Results, ResultsError
from vlm_server.tools.batch.schemas import field_names
from vlm_server.tools.batch.table import Table
from vlm_server.tools.batch.watcher import InputWatcher
from vlm_server.types.errors import StartError

MAX_CONCURRENCY = 1000  # the size of the openai client's connection pool
# Each request takes a socket. The hard limit is not used, because on macOS it is infinite.
OPEN_FILES = 4 * MAX_CONCURRENCY
LOG_INTERVAL_SECONDS = 10  # between progress updates when stderr is not a terminal


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (PATH ... --prompt TEXT | PATH ... --embed | FILE.jsonl) [flags]"
    add = parser.add_argument
    about = "Images, PDFs, videos and folders of them, or one JSONL file in OpenAI's batch format."
    add("inputs", type=Path, nargs="+", metavar="PATH", help=about)
    add("--prompt", "-p", metavar="TEXT", help="Prompt to send with each file or page.")
    about = (
        "Get an embedding of each file or page instead of an answer. --system is the instruction."
    )
    add("--embed", action="store_true", default=None, help=about)
    add("--dimensions", type=int, metavar="N", help="Number of values in each embedding.")
    about = "Send each page of a PDF or TIFF as a request of its own."
    add("--per-page", action="store_true", default=None, help=about)
    about = "Also write a CSV file, with a row for each input and a column for each schema field."
    add("--table", type=Path, metavar="FILE", help=about)
    about = "Write the table with decimal commas and semicolons, as Excel expects in many regions."
    add("--decimal-comma", action="store_true", help=about)
    about = "Results file. An interrupted run resumes from it. Default: ./NAME.results.jsonl."
    add("--output", "-o", type=Path, metavar="FILE", help=about)
    add("--retry-errors", action="store_true", help="Resend the requests that failed earlier.")
    about = "Resend the requests that reached a token limit, and discard their partial answers."
    add("--retry-cut-off", action="store_true", help=about)
    about = "Resume even if the results file holds answers from another model."
    add("--allow-mixed-models", action="store_true", help=about)
    about = "Maximum number of requests in flight. Default: twice --max-num-seqs."
    add("--max-concurrency", type=int, metavar="N", help=about)
    client_commands.add_flags(parser, "request options, for media files")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    client_commands.check(arguments)
    if arguments.embed and settings.runner == "auto":
        settings = settings.model_copy(update={"runner": "pooling"})
    if (concurrency := arguments.max_concurrency) is None:
        concurrency = min(2 * settings.max_num_seqs, MAX_CONCURRENCY)
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise StartError(f"--max-concurrency must be from 1 to {MAX_CONCURRENCY}")
    with client_commands.failures_as_one_line():
        inputs = arguments.inputs
        is_jsonl = not (inputs[1:] or inputs[0].is_dir() or media_files.is_media(inputs[0]))
        output = arguments.output or _default_output(inputs)
        table = _table(arguments, output)
        watcher = InputWatcher(inputs, is_jsonl)
        items = _jsonl_items(arguments) if is_jsonl else _media_items(arguments)
        with contextlib.closing(Results(output)) as results:
            total = results.resume(items(), arguments.retry_errors, arguments.retry_cut_off)
            model = _local_model(settings, arguments, results)
            if done := len(results.records):
                print_stderr(f"{output} already has {done:,} of {total:,}.")
            try:
                # With --url, connect even if nothing is left to send, to check that the earlier
                # answers came from the server's model.
                if done < total or (model is None and results.has_earlier_answers):
                    rest = watcher.checked(i for i in items() if i.custom_id not in results.records)
                    _send_all(settings, arguments, model, rest, results, total, concurrency)
                results.check_stored()
                watcher.check()
            except BaseException as error:
                if table and results.records and not isinstance(error, ResultsError):
                    _write_partial(table.partial, watcher.checked(items()), results)
                raise
            else:
                if table:
                    table.write(watcher.checked(items()), results)
                    print_stderr(f"{table.path} has a row for each of the {total:,} inputs.")
            finally:
                if not isinstance(sys.exception(), ResultsError):  # the counts would be wrong
                    _summarise(results, total)


def _default_output(inputs: list[Path]) -> Path:
    named = media_files.common_folder(inputs) if inputs[1:] else inputs[0]
    return Path(f"{named.resolve().name.removesuffix('.jsonl')}.results.jsonl")


def _table(arguments: argparse.Namespace, output: Path) -> Table | None:
    if arguments.table is None:
        if arguments.decimal_comma:
            raise StartError("--decimal-comma is for --table")
        return None
    table = Table(arguments.table, field_names(arguments.schema or {}), arguments.decimal_comma)
    table.check_path(output)
    return table


def _write_partial(table: Table, items: Iterator[Item], results: Results) -> None:
    """Writes the rows so far. A failure here must not hide the one that ended the run."""
    with contextlib.suppress(OSError, StartError):
        results.check_stored()
        table.write(items, results)
        print_stderr(f"{table.path} has the answers so far.")


def _local_model(
    settings: Settings, arguments: argparse.Namespace, results: Results
) -> Model | None:
    """Identifies the local model and checks it against earlier results. It is None with --url."""
    if arguments.url is not None:
        return None
    model = Model.local(
        settings.model, settings.served_model_name, settings.revision, settings.lora_modules
    )
    if not arguments.allow_mixed_models:
        results.check_model(model)
    return model


def _media_items(arguments: argparse.Namespace) -> Callable[[], Iterable[Item]]:
    """Returns a function that lists the requests for media files and folders of them."""
    inputs = arguments.inputs
    if missing := [path for path in inputs if not path.exists()]:
        raise StartError(f"{missing[0]} is not a folder or a regular file")
    if arguments.prompt is None and not arguments.embed:
        raise StartError("a folder or a media file needs a --prompt, or --embed")
    paths, others = media_files.find_media(inputs)
    if not paths:
        name = "the input" if inputs[1:] else inputs[0]
        raise StartError(f"{name} has no images, PDFs or videos")
    body = {"prompt": arguments.prompt or "", "options": _options(arguments)}
    route = EMBEDDINGS if arguments.embed else CHAT
    items = media_files.file_items(paths, media_files.common_folder(inputs), body, route)
    if arguments.per_page or arguments.pages:
        ranges = arguments.pages or PageRanges()
        items = list(media_files.with_pages(items, ranges, bool(arguments.per_page)))
    if others:
        print_stderr(
            f"Skipping other files and linked folders: {len(others):,}, such as {others[0]}"
        )
    return lambda: items


def _options(arguments: argparse.Namespace) -> Json:
    """Returns the options of `Client.ask` or `Client.embed` that were given as flags."""
    if not arguments.embed:
        if arguments.dimensions is not None:
            raise StartError("--dimensions is for --embed")
        return client_commands.options(arguments)
    for name in client_commands.REQUEST_FLAGS:
        if name not in ("system", "detail", "pages") and getattr(arguments, name) is not None:
            raise StartError(f"{flag(name)} is for answers, not for --embed")
    if arguments.dimensions is not None and arguments.dimensions < 1:
        raise StartError("--dimensions must be at least 1")
    given = {
        "instruction": arguments.system,
        "dimensions": arguments.dimensions,
        "detail": arguments.detail,
    }
    return {name: value for name, value in given.items() if value is not None}


def _jsonl_items(arguments: argparse.Namespace) -> Callable[[], Iterable[Item]]:
    """Returns a function that reads the requests of a JSONL file.

    The file is read again on each pass, because inline images can make it larger than memory.
    """
    (path,) = arguments.inputs
    if not path.is_file():
        raise StartError(f"{path} is not a folder or a regular file")
    for name in "prompt", "per_page", "embed", "dimensions", *client_commands.REQUEST_FLAGS:
        if getattr(arguments, name) is not None:
            cause = f"{path} is read as JSONL, where each request sets its own options"
            raise StartError(f"{flag(name)} is for a folder or a media file; {cause}")
    if all(item.error for item in read_lines(path)):
        errors = (f": {item.error.message}" for item in read_lines(path) if item.error)
        raise StartError(f"{path} has no request in OpenAI's batch format{next(errors, '')}")
    return lambda: read_lines(path)


def _send_all(
    settings: Settings,
    arguments: argparse.Namespace,
    local_model: Model | None,
    items: Iterator[Item],
    results: Results,
    total: int,
    concurrency: int,
) -> None:
    """Sends the items, and appends each outcome to the results file."""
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
            pause = 0.1 if sys.stderr.isatty() else LOG_INTERVAL_SECONDS
            with tqdm(total=total, initial=len(results.records), mininterval=pause) as bar:
                failed = sum(bool(record.failure) for record in results.records.values())
                async with contextlib.aclosing(sender.outcomes(items)) as outcomes:
                    async for item, response, error in outcomes:
                        results.add(item, response, error, model)
                        if error:
                            bar.set_postfix_str(f"{(failed := failed + 1):,} failed", refresh=False)
                        bar.update()
            # Check the server's model again: a proxy can switch it without failing a request.
            if local_model is None:
                with contextlib.suppress(openai.APIError):
                    await sender.model()

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
    with client_commands.server(settings, arguments) as keywords:
        asyncio.run(send(AsyncClient(**keywords)))


def _summarise(results: Results, total: int) -> None:
    failed = [record for record in results.records.values() if record.failure]
    cut_off = [record for record in results.records.values() if record.is_cut_off]
    counts = [f"{len(results.records) - len(failed) - len(cut_off):,} answered"]
    counts += [f"{len(cut_off):,} cut off"] if cut_off else []
    print_stderr(f"{results.path}: {', '.join(counts)}, {len(failed):,} failed.")
    if cut_off:
        print_stderr(f"The first that was cut off at a token limit is {cut_off[0].custom_id!r}.")
        print_stderr("To send those again, raise the limit and add --retry-cut-off.")
    if failed:
        print_stderr(f"The first failure is {failed[0].custom_id!r}: {failed[0].failure}")
        print_stderr(
            "A rerun resends the failed inputs that changed. For the others, add --retry-errors."
        )
    if any(client_commands.is_overflow(record.failure or "") for record in failed):
        print_stderr("For inputs that are too long, try --per-page, --pages or --detail low.")
    if left := total - len(results.records):
        print_stderr(f"{left:,} are left. Run the same command to resume.")
