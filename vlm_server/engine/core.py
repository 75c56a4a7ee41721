"""The engine's step."""

from collections.abc import Callable

from vlm_server.engine.scheduler import Scheduler
from vlm_server.settings.limits import Limits
from vlm_server.types.request import EngineOutput
from vlm_server.types.step import Collect, StepPlan


class Engine:
    def __init__(
        self,
        limits: Limits,
        launch: Callable[[StepPlan], Collect],
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.scheduler = Scheduler(limits, clock)
        self._launch = launch
        self._ahead: tuple[StepPlan, Collect] | None = None

    def step(self) -> list[EngineOutput]:
        """Schedule, run, record. Where it can, the next step is launched before this is read."""
        plan, collect = self._ahead or self._run(self.scheduler.schedule())
        following = self.scheduler.schedule_after(plan)
        self._ahead = self._run(following) if following else None
        return self.scheduler.record(plan, collect())

    def _run(self, plan: StepPlan) -> tuple[StepPlan, Collect]:
        return plan, self._launch(plan)
