"""The result of `verify`. The field names are the keys of its JSON output."""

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
    yardstick_error: float | None = None  # the error of the bfloat16 baseline
    ratio: float | None = None  # our typical error divided by the baseline's
    most_ratio: float | None = None
    note: str = ""
    group: str = ""  # components of one group share a row of the printed table


@dataclass
class Report:
    model: str
    random_weights: bool
    setup: dict[str, Any] = field(default_factory=dict)
    yardstick: str | None = None  # the baseline's precision, such as "bfloat16+int8"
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
    """Replaces infinity and NaN, which JSON cannot hold, with None."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
