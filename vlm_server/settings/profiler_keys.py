"""The keys of `profiler_config` and of AWS's `neuron_profiler`."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from vlm_server.settings.keys import first_validation_error
from vlm_server.settings.profiling import (
    MAX_BALANCE_THREADS,
    MAX_PROFILED_STEPS,
    Phase,
    ProfilerConfig,
)
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

Activity = Literal["device_profile", "system_profile", "host_memory", "cpu_util", "all"]
Group = TypeVar("Group", bound=BaseModel)


ThreadCount = Annotated[int, Field(ge=1, le=MAX_BALANCE_THREADS)]


class ProfilerKeys(BaseModel, extra="allow"):
    profiler: Literal["torch", "cuda"] | None = None  # ignored: the device decides the profiler
    torch_profiler_dir: str = ""
    delay_iterations: NonNegativeInt = 0
    max_iterations: int = Field(0, ge=0, le=MAX_PROFILED_STEPS)
    phase: Phase | None = None
    batch_size: PositiveInt | None = None
    balance_threads: tuple[ThreadCount, ...] = ()


class NeuronProfilerKeys(BaseModel, extra="allow"):
    activities: list[Activity] = Field(["device_profile", "system_profile"], min_length=1)
    output_dir: str = ""


def read_profiling(settings: Settings) -> tuple[ProfilerConfig, list[str]]:
    """Returns the profiler's configuration, and the given keys that have no effect."""
    aws_keys = settings.additional_config.neuron_profiler
    if settings.profiler_config is None:
        return ProfilerConfig(Path()), ["neuron_profiler"] if aws_keys else []
    keys = _read(ProfilerKeys, "profiler_config", settings.profiler_config)
    aws = _read(NeuronProfilerKeys, "neuron_profiler", aws_keys or {})
    folder = Path(keys.torch_profiler_dir or aws.output_dir or "traces").expanduser().absolute()
    steps = keys.delay_iterations, keys.max_iterations or MAX_PROFILED_STEPS
    unused = [f"profiler_config.{key}" for key in keys.model_extra or ()]
    unused += [f"neuron_profiler.{key}" for key in aws.model_extra or ()]
    unused += ["neuron_profiler.activities"] if "activities" in aws.model_fields_set else []
    config = ProfilerConfig(
        folder, *steps, keys.phase, keys.batch_size, tuple(aws.activities), keys.balance_threads
    )
    return config, unused


def _read(group: type[Group], name: str, given: dict[str, Any]) -> Group:
    try:
        return group.model_validate(given)
    except ValidationError as error:
        raise StartError("{}.{}: {}".format(name, *first_validation_error(error))) from None
