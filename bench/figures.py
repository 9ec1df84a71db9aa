"""A measured figure, what it is compared with, and what it has to reach."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Bounds on the ratio to the baseline or, where `absolute`, on the value itself."""

    floor: float | None = None
    goal: float | None = None
    lower_is_better: bool = False
    absolute: bool = False


@dataclass(frozen=True)
class Baseline:
    name: str
    value: float


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    baseline: Baseline | None = None
    target: Target = Target()
    charted: bool = False

    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline.value if self.baseline else None

    def reaches(self, bound: float | None) -> bool | None:
        """None if there is no bound, or if the baseline was not measured."""
        judged = self.value if self.target.absolute else self.ratio
        if bound is None or judged is None:
            return None
        return judged <= bound if self.target.lower_is_better else judged >= bound


def at_most(floor: float | None = None, goal: float | None = None) -> Target:
    return Target(floor, goal, lower_is_better=True)


def under(floor: float) -> Target:
    return Target(floor, lower_is_better=True, absolute=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
