"""The engine's step."""

from collections.abc import Callable

from vlm_server.engine.scheduler import Scheduler
from vlm_server.settings.limits import Limits
from vlm_server.types.request import Progress, Sampled
from vlm_server.types.step import StepPlan


class Engine:
    def __init__(
        self,
        limits: Limits,
        run: Callable[[StepPlan], list[list[Sampled]]],
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.scheduler = Scheduler(limits, clock)
        self.run = run

    def step(self) -> list[Progress]:
        plan = self.scheduler.schedule()
        results = self.run(plan)
        return self.scheduler.record(plan, results)
