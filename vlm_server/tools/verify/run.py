"""The four steps. The server, the probe and transformers take turns, so one model is in memory."""

import asyncio
import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from starlette.types import ASGIApp

from vlm_server.families import registry
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.llm.pipeline import Pipeline
from vlm_server.planning.deployment import Deployment
from vlm_server.settings import container
from vlm_server.settings.media import ProcessorOptions
from vlm_server.settings.neuron import translate
from vlm_server.settings.settings import Settings
from vlm_server.tools.verify import bf16_baseline, components, inputs, reference, serving, shrunk
from vlm_server.tools.verify.cases import Case, clip_case, layout_cases, own_cases, users_case
from vlm_server.tools.verify.logits import Judge
from vlm_server.tools.verify.ranks import probe_on_ranks
from vlm_server.tools.verify.report import Check, Report, Step
from vlm_server.tools.verify.serving import ServedAnswer
from vlm_server.tools.verify.trace import ForcedAnswer, ProbeResult, Trace
from vlm_server.types.errors import StartError
from vlm_server.types.request import Prompt

MakeApp = Callable[[Pipeline, Settings], ASGIApp]

log = logging.getLogger(__name__)


class Served(NamedTuple):
    deployment: Deployment
    cases: list[Case]  # first those that have answers
    prompts: list[Prompt]
    alone: list[ServedAnswer]
    others: dict[tuple[str, bool], list[ServedAnswer]]


class CannotGoOn(Exception):
    """A step has failed in a way that leaves the later ones nothing to check."""


def verify(
    settings: Settings, make_app: MakeApp, images: Sequence[Path] = (), random_weights: bool = False
) -> Report:
    """Raises StartError for what is wrong with the request, and reports what is with the model."""
    users_cases = list(map(users_case, images))
    checkpoint = Checkpoint.find(settings.model, weights=False)
    architecture = registry.describe(checkpoint)
    most_pictures = settings.limit_mm_per_prompt.image if architecture.vision else 0
    if images and not most_pictures:
        raise StartError("--image is given, but this model and these settings take no images")
    cases = own_cases(most_pictures) + users_cases
    layouts = layout_cases() if most_pictures else []
    geometry = architecture.geometry
    if geometry and "video" in geometry.markers and settings.limit_mm_per_prompt.video:
        cases.append(clip_case(22))
        layouts.append(clip_case(57))
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()

    report = Report(settings.model, random_weights)
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(CannotGoOn):
        changes: dict[str, object] = {"api_key": None}
        # The clips get the checkpoint's own values, for which transformers is a reference.
        changes["mm_processor_kwargs"] = _for_images_only(settings.mm_processor_kwargs)
        if random_weights:
            degree = translate(settings)[0].vision_tensor_parallel_size
            with _needed(report, "smoke", "transformers builds it, shrunk"):
                shrunk.write(checkpoint, architecture.geometry, degree, Path(scratch))
            changes |= {"model": scratch, "tokenizer": None}
            files = Checkpoint(Path(scratch))
        else:
            files = Checkpoint.find(settings.tokenizer, False) if settings.tokenizer else checkpoint
        if not files.chat_template():  # a base model
            if not random_weights:
                shrunk.copy_small_files(files, Path(scratch))
            shrunk.write_plain_template(architecture.geometry, Path(scratch))
            changes["tokenizer"], files = scratch, Checkpoint(Path(scratch))
        settings = settings.model_copy(update=changes)
        served = _serve(report, settings, make_app, cases, layouts)
        _compare(report, served, settings, files)
    return report


def _for_images_only(options: ProcessorOptions) -> ProcessorOptions:
    given = options.model_dump(exclude_none=True, exclude={"videos_kwargs"})
    given |= given.pop("images_kwargs", {})
    given |= {"resized_width": None, "resized_height": None}  # transformers has no such keys
    return ProcessorOptions.model_validate({"images_kwargs": given})


def _serve(
    report: Report, settings: Settings, make_app: MakeApp, cases: list[Case], layouts: list[Case]
) -> Served:
    with _needed(report, "smoke", "loads and compiles"):
        pipeline = Pipeline(settings)
    report.checks.append(Check("smoke", "loads and compiles", True))
    with contextlib.closing(pipeline), asyncio.Runner() as loop:
        deployment, mesh = pipeline.deployment, pipeline.deployment.mesh
        report.setup = {"device": deployment.target.device, "degree": mesh.text_tp_size}
        report.setup["vision_degree"] = (
            mesh.vision_tp_size if deployment.architecture.vision else None
        )
        _check_room(deployment)
        prompts = [
            loop.run(serving.prompt_of(pipeline, case, runs=index < len(cases)))
            for index, case in enumerate(cases + layouts)
        ]
        log.info("Answering %d prompts alone, batched and streamed", len(cases))
        with _needed(report, "smoke", "generates"):
            alone = loop.run(serving.alone(pipeline, cases))
            if not all(np.isfinite(reply.logprobs).all() for reply in alone):
                raise ValueError("a log-probability is not a number")
        report.checks.append(Check("smoke", "generates", True, note=repr(alone[-1].text[:40])))
        with _needed(report, "serving", "answers in every way"):
            others = loop.run(serving.other_ways(pipeline, make_app(pipeline, settings), cases))
    return Served(deployment, cases + layouts, prompts, alone, others)


def _compare(report: Report, served: Served, settings: Settings, files: Checkpoint) -> None:
    deployment, vision = served.deployment, served.deployment.architecture.vision
    forced_answers = list(map(_script, served.prompts, served.alone))
    log.info("Feeding the answers through graphs that show their components")
    with _needed(report, "logits", "the probe runs"):
        probed = probe_on_ranks(deployment, forced_answers)
    report.setup["back_end"], report.yardstick = (
        probed.back_end,
        bf16_baseline.precision(deployment),
    )
    with _needed(report, "logits", "transformers runs"):
        processor = inputs.Processor(deployment, files, translate(settings)[0])
        given = list(map(processor.inputs, served.cases))
        fed = [(own, script.answer) for own, script in zip(given, forced_answers, strict=False)]
        log.info("Running transformers in float32")
        model = reference.load_model(deployment, torch.float32)
        right = [reference.run(model, deployment, *script) for script in fed]
        del model
        rough = None
        if report.yardstick:
            log.info("Running transformers in %s", report.yardstick)
            rough = bf16_baseline.run(deployment, probed.rounds_vision, fed)

    judge = Judge(_logits(right), _logits(rough) if rough else None, served.alone)
    report.checks += _agreements(judge, served, probed)
    report.checks += [*judge.logits(_logits(probed.traces)), judge.as_served(), judge.draws()]
    names = [case.name for case in served.cases]
    ours = [inputs.ours(prompt, vision) for prompt in served.prompts]
    report.checks += components.judge(names, ours, [inputs.theirs(own, vision) for own in given])
    sides = ([one.components for one in side] for side in (probed.traces, right, rough or ()))
    report.checks += components.judge(names, *sides)


def _script(prompt: Prompt, reply: ServedAnswer) -> ForcedAnswer:
    return ForcedAnswer(prompt, np.asarray(reply.ids)[:, 0].tolist())


def _agreements(judge: Judge, served: Served, probed: ProbeResult) -> Iterator[Check]:
    mesh, limits = served.deployment.mesh, served.deployment.limits
    exactly = probed.on_cpu_kernels and mesh.text_tp_size == mesh.vision_tp_size == 1
    lengths = (len(prompt.token_ids) for prompt in served.prompts[: len(served.alone)])
    fills_a_page = max(lengths) > limits.page_size
    for (way, cached), replies in served.others.items():
        name, hits = f"{way}, cached" if cached else way, sum(r.cached_tokens for r in replies)
        if bool(hits) != (cached and fills_a_page):
            yield Check("serving", name, False, note=f"{hits} tokens came from the prefix cache")
        else:
            yield judge.agreement(name, replies, exactly)


def _logits(traces: list[Trace]) -> np.ndarray:
    return np.concatenate([one.logits for one in traces])


def _check_room(deployment: Deployment) -> None:
    """A checkpoint is taken to have two bytes a weight."""
    needed = 2 * sum(file.stat().st_size for file in deployment.checkpoint.weight_files())
    if needed > (memory := container.memory_bytes()):
        raise StartError(
            f"transformers needs {needed / 2**30:.1f} GiB for this model in float32, and there "
            f"are {memory / 2**30:.1f}; --random-weights checks its architecture in less"
        )


@contextlib.contextmanager
def _needed(report: Report, step: Step, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a port at fault may raise anything, and so may transformers
        cause = str(error).strip().partition("\n")[0][:400] or type(error).__name__
        report.checks.append(Check(step, name, False, note=cause))
        raise CannotGoOn from error
