"""What a check has found."""

import json
from dataclasses import asdict, dataclass, field, replace
from math import isfinite
from typing import Literal, TypedDict

Direction = Literal["forward", "backward"]

TOLERANCES = {"fp64": 1e-10, "fp32": 1e-5}


@dataclass(frozen=True)
class Difference:
    what: str
    module: str | None = None
    direction: Direction | None = None

    def __str__(self) -> str:
        place = ", in ".join(filter(None, [self.module, self.direction]))
        return f"{place}: {self.what}" if place else self.what


class PathStatus(TypedDict):
    on: bool
    reason: str | None
    """Why it is off; or, if it is on, where it isn't."""


@dataclass(frozen=True)
class Verdict:
    """It is true if all agrees, so a test can `assert plait.check(...)`. It prints as the command's report."""

    errors: dict[str, float]
    """The largest relative error of each thing compared. The check ends at the first difference."""
    first_difference: str | None = None
    module: str | None = None
    """The stock name of the module where the difference begins."""
    direction: Direction | None = None
    remarks: list[str] = field(default_factory=list)
    images: bool = False
    """Whether pictures were in the batches."""
    fast_paths: dict[str, PathStatus] = field(default_factory=dict)
    """This and the rest come only from a check on the device."""
    stock_errors: dict[str, float] = field(default_factory=dict)
    """Beside each of `errors`, that of the stock model in the run's precision."""
    limits: dict[str, float] = field(default_factory=dict)
    worst_tensor: str | None = None
    """The tensor whose gradient comes nearest to its limit, and stands for all in `errors`."""
    device: str | None = None
    precision: str | None = None

    @property
    def ok(self) -> bool:
        return self.first_difference is None

    @property
    def worst_error(self) -> float:
        """It is infinite after a crash, and for numbers that aren't finite."""
        return max(self.errors.values(), default=float("inf"))

    def followed_by(self, later: "Verdict") -> "Verdict":
        """Join the verdicts of two runs, of which the first has agreed."""
        errors = self.errors | {what: max(error, self.errors.get(what, 0)) for what, error in later.errors.items()}
        remarks = list(dict.fromkeys(self.remarks + later.remarks))
        return replace(later, errors=errors, remarks=remarks, images=self.images or later.images)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        table = [f"  {what:10} {error:.1e}" for what, error in self.errors.items()]
        agrees = f"OK: these are the numbers of one process, within {self.worst_error:.1e}."
        if self.device:
            table = [*self._table_of_paths(), *self._table_of_limits()]
            agrees = f"OK: on {self.device} these are the stock model's numbers, up to rounding in {self.precision}."
        return "\n".join([*self.remarks, *table, agrees if self.ok else f"DIFFERENT: {self.first_difference}"])

    def _table_of_paths(self) -> list[str]:
        width = max(map(len, self.fast_paths), default=0)
        return [
            f"  {name:{width}} {'on' if status['on'] else 'off':4} {status['reason'] or ''}".rstrip()
            for name, status in self.fast_paths.items()
        ]

    def _table_of_limits(self) -> list[str]:
        lines = ["", f"  {'':10} {'error':8} {'stock':8} limit"] if self.errors else []
        for what, error in self.errors.items():
            tensor = self.worst_tensor if what == "gradients" else ""
            lines.append(
                f"  {what:10} {error:<8.1e} {self.stock_errors[what]:<8.1e} {self.limits[what]:<8.1e} {tensor}"
            )
        return [line.rstrip() for line in lines]


def as_json_line(verdict: Verdict) -> str:
    rest = asdict(verdict)
    rest["errors"] = {what: _finite(error) for what, error in verdict.errors.items()}
    return json.dumps({"ok": verdict.ok, "worst_error": _finite(verdict.worst_error), **rest})


def _finite(error: float) -> float | None:
    return error if isfinite(error) else None


class Crash(Exception):
    """Carries the verdict of a rank that has failed, past those that still wait for it."""
