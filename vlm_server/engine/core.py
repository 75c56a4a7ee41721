"""The engine's step: schedule, run, record."""

from collections.abc import Callable

from vlm_server.engine.scheduler import Scheduler
from vlm_server.settings.limits import Limits
from vlm_server.types.request import EngineOutput
from vlm_server.types.step import Collect, StepPlan


class Engine:
    """Runs the scheduler's step plans on a runner.

    `launch` starts a plan on the runner. `clock` times the steps, to size the prefill budget.
    """

    def __init__(
        self,
        limits: Limits,
        launch: Callable[[StepPlan], Collect],
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.scheduler = Scheduler(limits, clock)
        self._launch = launch
        self._in_flight: tuple[StepPlan, Collect] | None = None

    def step(self) -> list[EngineOutput]:
        """Runs one step. With async scheduling, the next is launched before this one is read."""
        plan, collect = self._in_flight or self._run(self.scheduler.schedule())
        next_plan = self.scheduler.schedule_async(plan)
        self._in_flight = self._run(next_plan) if next_plan else None
        return self.scheduler.record(plan, collect())

    def _run(self, plan: StepPlan) -> tuple[StepPlan, Collect]:
        return plan, self._launch(plan)
