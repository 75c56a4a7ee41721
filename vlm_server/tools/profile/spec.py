"""The run spec: everything needed to repeat a profile."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from vlm_server.settings.keys import StrictModel, first_validation_error
from vlm_server.settings.profiler_keys import ThreadCount
from vlm_server.settings.profiling import MAX_PROFILED_STEPS, Phase
from vlm_server.settings.settings import Settings
from vlm_server.tools.server_process import ADDRESS_AND_TLS, ONE_ENGINE, without_replicas
from vlm_server.types.errors import StartError

SCHEMA_VERSION = 1
# Prefixes of the environment variables that change what is compiled or where it runs.
VARIABLES = "NEURON_", "TORCH_NEURONX_", "XLA_", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"
# Settings left out of a spec. The profiler sets them itself, for a private server with one engine.
NOT_KEPT = {*ADDRESS_AND_TLS, *ONE_ENGINE, "profiler_config"}


class Sizes(StrictModel):
    isl: PositiveInt
    osl: int = Field(gt=0, le=MAX_PROFILED_STEPS)
    conc: int = Field(gt=0, le=4096)
    nprompts: int = Field(gt=0, le=4096)
    steady_state_bs: PositiveInt | None = None
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    seed: NonNegativeInt = 0


class RunSpec(StrictModel):
    schema_version: Literal[1]
    run_name: str
    phase: Phase
    recipe: str
    serve_config: dict[str, Any]
    model_env: dict[str, str]
    workload: Sizes
    balance_threads: tuple[ThreadCount, ...] = ()

    @classmethod
    def of(
        cls,
        name: str,
        phase: Phase,
        settings: Settings,
        balance_threads: Sequence[int] = (),
        **sizes: Any,
    ) -> Self:
        """Builds a spec from flags. Other phases than decode ask for one output token."""
        given = without_replicas(settings).model_dump(
            mode="json", exclude_unset=True, exclude=NOT_KEPT
        )
        given["model"] = settings.model
        for key in given.keys() & {"model", "tokenizer", "download_dir"}:
            given[key] = given[key] and _absolute(given[key])
        if settings.generation_config not in ("auto", "vllm"):
            given["generation_config"] = _absolute(settings.generation_config)
        for module in given.get("lora_modules", ()):
            module["path"] = _absolute(module["path"])
        if sizes["conc"] > settings.max_num_seqs:
            given.setdefault("max_num_seqs", sizes["conc"])
        sizes |= {"steady_state_bs": sizes["conc"]} if phase == "decode" else {"osl": 1}
        thread_counts = sorted({*balance_threads})
        # An op that runs once in a step or a request needs a call for each number of threads.
        rounds = 1 if phase == "decode" else max(1, len(thread_counts))
        if phase == "decode":
            sizes["osl"] = max(sizes["osl"], len(thread_counts))
        sizes |= {"nprompts": rounds * sizes["conc"]}
        sizes |= {} if phase == "vision" else {"image_size": None}
        variables = {key: value for key, value in os.environ.items() if key.startswith(VARIABLES)}
        fields: dict[str, Any] = {"run_name": name, "phase": phase, "recipe": f"{phase}_isolation"}
        fields |= {"serve_config": given, "model_env": variables, "workload": sizes}
        fields |= {"balance_threads": thread_counts}
        return cls._checked({"schema_version": SCHEMA_VERSION} | fields, "")

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            fields = json.loads(file.expanduser().read_bytes())
        except UnicodeDecodeError:
            raise StartError(f"the run spec {file} is not UTF-8; save it as UTF-8") from None
        except (OSError, ValueError) as error:
            raise StartError(f"cannot read the run spec {file}: {error}") from None
        if isinstance(fields, dict) and fields.get("schema_version") not in (None, SCHEMA_VERSION):
            theirs = fields["schema_version"]
            raise StartError(f"{file} has schema_version {theirs!r}; this release reads version 1")
        return cls._checked(fields, f"{file}: ")

    @classmethod
    def _checked(cls, fields: Any, source: str) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise StartError(
                source + ": ".join(filter(None, first_validation_error(error)))
            ) from None

    def environment(self) -> dict[str, str]:
        """Returns this process's environment with the spec's variables applied.

        Inherited VLM_SERVER_* variables and those matching VARIABLES are removed first.
        """
        ours = ("VLM_SERVER_", *VARIABLES)
        return {k: v for k, v in os.environ.items() if not k.startswith(ours)} | self.model_env

    @field_validator("model_env")
    @classmethod
    def _only_for_the_model(cls, variables: dict[str, str]) -> dict[str, str]:
        if others := [name for name in variables if not name.startswith(VARIABLES)]:
            raise ValueError(f"{others[0]!r} is not a variable that a run spec may set")
        return variables


def _absolute(name: str) -> str:
    """Resolves a folder, so that the spec runs from anywhere. A name on the hub stays as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.exists() else name
