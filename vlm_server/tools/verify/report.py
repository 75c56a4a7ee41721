"""The findings."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1
Step = Literal["smoke", "serving", "logits", "components"]


@dataclass(frozen=True)
class Check:
    step: Step
    name: str
    passed: bool
    error: float | None = None
    tolerance: float | None = None
    yardstick_error: float | None = None
    ratio: float | None = None  # of our typical error to the yardstick's
    most_ratio: float | None = None
    note: str = ""
    group: str = ""  # of components


@dataclass
class Report:
    model: str
    random_weights: bool
    setup: dict[str, Any] = field(default_factory=dict)
    yardstick: str | None = None
    checks: list[Check] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def first_divergence(self) -> str | None:
        failed = (check for check in self.checks if not check.passed)
        return next((check.name for check in failed if check.step == "components"), None)

    def json(self) -> dict[str, Any]:
        verdict = {"passed": self.passed, "first_divergence": self.first_divergence}
        facts = asdict(self, dict_factory=lambda items: {key: _finite(x) for key, x in items})
        return {"version": FORMAT_VERSION} | verdict | facts


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
