"""Runs the four steps of `verify`: smoke, serving, logits and components.

The server, the probe and transformers run one after another, so only one model is in memory.
"""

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

from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.opening import open_model, open_tokenizer_files
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.kernels.specs import ModelSpec
from vlm_server.llm.pipeline import Pipeline
from vlm_server.planning.deployment import Deployment
from vlm_server.settings import container
from vlm_server.settings.media import MediaLimits, ProcessorOptions
from vlm_server.settings.neuron import translate
from vlm_server.settings.settings import Settings
from vlm_server.tools.verify import (
    bf16_baseline,
    components,
    inputs,
    random_checkpoint,
    serving,
    transformers_model,
)
from vlm_server.tools.verify.cases import (
    Case,
    builtin_cases,
    image_file_case,
    layout_cases,
    long_case,
    video_case,
)
from vlm_server.tools.verify.logits import LogitChecker
from vlm_server.tools.verify.ranks import probe_on_ranks
from vlm_server.tools.verify.report import Check, Report, Step
from vlm_server.tools.verify.serving import ServedAnswer
from vlm_server.tools.verify.trace import ForcedAnswer, ProbeResult, Trace, reference_of
from vlm_server.tools.verify.transformers_model import ForcedInputs
from vlm_server.types.errors import StartError
from vlm_server.types.request import Prompt

MakeApp = Callable[[Pipeline, Settings], ASGIApp]
PAST_WINDOW_TOKENS = 80  # enough for a sliding layer to free several pages
TEMPLATE_TOKENS = 48  # the most that a chat template is expected to add to a text

log = logging.getLogger(__name__)


class Served(NamedTuple):
    deployment: Deployment
    cases: list[Case]  # those that were answered, and then those of which only the layout counts
    prompts: list[Prompt]
    single: list[ServedAnswer]  # the answers to requests that were sent one at a time
    others: dict[tuple[str, bool], list[ServedAnswer]]  # by (mode, is cached)


class StepFailed(Exception):
    """A step has failed in a way that leaves the later ones nothing to check."""


def verify(
    settings: Settings, make_app: MakeApp, images: Sequence[Path] = (), random_weights: bool = False
) -> Report:
    """Returns a report of the model's faults. Raises StartError if the arguments are invalid."""
    file_cases = list(map(image_file_case, images))
    if settings.language_model_only:  # transformers builds the whole model, so we do too
        no_media = {"limit_mm_per_prompt": MediaLimits(image=0, video=0)}
        settings = settings.model_copy(update=no_media | {"language_model_only": False})
    checkpoint, architecture = open_model(settings, weights=False)
    if checkpoint.merged or checkpoint.adapters:
        raise StartError("verify takes a whole model, not an adapter: give its base, or merge it")
    max_images = settings.limit_mm_per_prompt.image if architecture.vision else 0
    if images and not max_images:
        raise StartError("--image is given, but this model and these settings take no images")
    cases = builtin_cases(max_images) + file_cases
    layouts = layout_cases() if max_images else []
    geometry = architecture.geometry
    if geometry and "video" in geometry.markers and settings.limit_mm_per_prompt.video:
        # 39 frames last 3.9 s, which is not a multiple of the frame sampling interval, so an error
        # in the time between sampled frames changes the result.
        cases.append(video_case(39))
        layouts.append(video_case(57))
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()

    report = Report(settings.model, random_weights)
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(StepFailed):
        changes = _comparable_settings(settings)
        if random_weights:
            resolved = translate(settings)[0]
            tp_sizes = resolved.tensor_parallel_size, resolved.vision_tensor_parallel_size
            with _required_step(report, "smoke", "transformers builds it, shrunk"):
                random_checkpoint.write(checkpoint, architecture, *tp_sizes, Path(scratch))
            changes |= {"model": scratch, "tokenizer": None, "hf_overrides": {}}
            changes |= {"quantization": None} if settings.checkpoint_method else {}
            files = Checkpoint(Path(scratch), template=settings.chat_template)
        else:
            files = open_tokenizer_files(settings, checkpoint)
        if not files.chat_template():  # a base model
            if not random_weights:
                random_checkpoint.copy_small_files(files, Path(scratch))
            random_checkpoint.write_plain_template(architecture.geometry, Path(scratch))
            changes["tokenizer"], files = scratch, Checkpoint(Path(scratch))
        settings = settings.model_copy(update=changes)
        cases += _window_cases(architecture.decoder.spec(), settings, files)
        served = _serve(report, settings, make_app, cases, layouts)
        _compare(report, served, settings, files)
    return report


def _comparable_settings(settings: Settings) -> dict[str, object]:
    """Returns the changes to the settings with which the server does what transformers does."""
    return {
        "api_key": None,
        "default_chat_template_kwargs": {},
        "generation_config": "vllm",  # ignores the checkpoint's sampling defaults
        "override_generation_config": {},
        "weight_cache_bytes": 0,  # the reading and packing of weights are checked too
        # Videos use the checkpoint's defaults, since transformers lacks many of our video options.
        "mm_processor_kwargs": _for_images_only(settings.mm_processor_kwargs),
    }


def _window_cases(spec: ModelSpec, settings: Settings, files: Checkpoint) -> list[Case]:
    """Returns a prompt that is longer than the decoder's attention windows, if it has any."""
    windows = (layer.attention.window or 0 for layer in spec.layers if layer.attention)
    if not (window := max(windows, default=0)):
        return []
    num_tokens = window + PAST_WINDOW_TOKENS
    if isinstance(context := translate(settings)[0].max_model_len, int):
        num_tokens = min(num_tokens, context - serving.ANSWER_TOKENS - TEMPLATE_TOKENS)
    if num_tokens <= window:
        log.warning("max_model_len is too short to check the attention window of %d", window)
        return []
    return [long_case(load_tokenizer(files), num_tokens)]


def _for_images_only(options: ProcessorOptions) -> ProcessorOptions:
    given = options.model_dump(exclude_none=True, exclude={"videos_kwargs"})
    given |= given.pop("images_kwargs", {})
    given |= {"resized_width": None, "resized_height": None}  # transformers has no such keys
    return ProcessorOptions.model_validate({"images_kwargs": given})


def _serve(
    report: Report, settings: Settings, make_app: MakeApp, cases: list[Case], layouts: list[Case]
) -> Served:
    with _required_step(report, "smoke", "loads and compiles"):
        pipeline = Pipeline(settings)
    report.checks.append(Check("smoke", "loads and compiles", True))
    with contextlib.closing(pipeline), asyncio.Runner() as loop:
        deployment, mesh = pipeline.deployment, pipeline.deployment.mesh
        report.setup = {"device": deployment.target.device, "degree": mesh.text_tp_size}
        report.setup["vision_degree"] = (
            mesh.vision_tp_size if deployment.architecture.vision else None
        )
        _check_host_memory(deployment)
        prompts = [
            loop.run(serving.prompt_of(pipeline, case, must_fit=index < len(cases)))
            for index, case in enumerate(cases + layouts)
        ]
        log.info("Answering %d prompts alone, batched and streamed", len(cases))
        with _required_step(report, "smoke", "generates"):
            single = loop.run(serving.single(pipeline, cases))
            if not all(np.isfinite(answer.logprobs).all() for answer in single):
                raise ValueError("a log-probability is not a number")
        report.checks.append(Check("smoke", "generates", True, note=repr(single[-1].text[:40])))
        with _required_step(report, "serving", "answers in every way"):
            others = loop.run(serving.other_modes(pipeline, make_app(pipeline, settings), cases))
    return Served(deployment, cases + layouts, prompts, single, others)


def _compare(report: Report, served: Served, settings: Settings, files: Checkpoint) -> None:
    deployment, architecture = served.deployment, served.deployment.architecture
    reference = reference_of(architecture, deployment.checkpoint)
    forced_answers = list(map(_forced_answer, served.cases, served.prompts, served.single))
    log.info("Feeding the answers through graphs that show their components")
    with _required_step(report, "logits", "the probe runs"):
        probed = probe_on_ranks(deployment, forced_answers)
    report.setup["back_end"] = probed.back_end
    report.yardstick = bf16_baseline.precision(deployment)
    with _required_step(report, "logits", "transformers runs"):
        builder = inputs.InputBuilder(deployment, files, translate(settings)[0])
        built = list(map(builder.build, served.cases))
        grids = list(map(inputs.grids_of, served.prompts))
        theirs = [
            inputs.theirs(one, reference, views) for one, views in zip(built, grids, strict=True)
        ]
        fed = list(map(ForcedInputs, built, (forced.answer for forced in forced_answers), grids))
        log.info("Running transformers in float32")
        model = transformers_model.load(deployment.checkpoint, torch.float32)
        expected = [transformers_model.run(model, reference, case) for case in fed]
        del model
        baseline = []
        if report.yardstick:
            log.info("Running transformers in %s", report.yardstick)
            baseline = bf16_baseline.run(deployment, probed, fed)

    baseline_logits = _logits(baseline) if baseline else None
    checker = LogitChecker(_logits(expected), baseline_logits, served.single)
    report.checks += _agreements(checker, served, probed)
    report.checks += [*checker.logits(_logits(probed.traces)), checker.as_served(), checker.draws()]
    names = [case.name for case in served.cases]
    ours = [inputs.ours(prompt, architecture.vision) for prompt in served.prompts]
    report.checks += components.judge(names, ours, theirs)
    sides = ([one.components for one in side] for side in (probed.traces, expected, baseline))
    report.checks += components.judge(names, *sides)


def _forced_answer(case: Case, prompt: Prompt, answer: ServedAnswer) -> ForcedAnswer:
    return ForcedAnswer(prompt, np.asarray(answer.ids)[:, 0].tolist(), case.in_small_chunks)


def _agreements(checker: LogitChecker, served: Served, probed: ProbeResult) -> Iterator[Check]:
    mesh, limits = served.deployment.mesh, served.deployment.limits
    exactly = probed.on_cpu_kernels and mesh.text_tp_size == mesh.vision_tp_size == 1
    lengths = (len(prompt.token_ids) for prompt in served.prompts[: len(served.single)])
    fills_a_page = max(lengths) > limits.page_size
    for (mode, cached), answers in served.others.items():
        name, hits = f"{mode}, cached" if cached else mode, sum(r.cached_tokens for r in answers)
        if bool(hits) != (cached and fills_a_page):
            yield Check("serving", name, False, note=f"{hits} tokens came from the prefix cache")
        else:
            yield checker.agreement(name, answers, exactly)


def _logits(traces: list[Trace]) -> np.ndarray:
    return np.concatenate([one.logits for one in traces])


def _check_host_memory(deployment: Deployment) -> None:
    """Refuses a model that does not fit in float32. It assumes that stored floats have 16 bits."""
    needed = 2 * sum(file.stat().st_size for file in deployment.checkpoint.weight_files())
    for matrix in *deployment.text_spec(1).matrices, *deployment.vision_spec(1).matrices:
        if matrix.stored:
            count = matrix.num_experts * matrix.outputs * matrix.inputs
            needed += count * (16 - matrix.stored.bits) // 4
    if needed > (memory := container.memory_bytes()):
        raise StartError(
            f"transformers needs {needed / 2**30:.1f} GiB for this model in float32, and there "
            f"are {memory / 2**30:.1f}; --random-weights checks its architecture in less"
        )


@contextlib.contextmanager
def _required_step(report: Report, step: Step, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a faulty model implementation, or transformers, may raise anything
        cause = str(error).strip().partition("\n")[0][:400] or type(error).__name__
        report.checks.append(Check(step, name, False, note=cause))
        raise StepFailed from error
