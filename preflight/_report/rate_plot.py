"""Where the lines and marks of the learning rate's plot go, in a box of 100 by 100 with the origin at the top left."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RatePlot:
    steps: int
    lowest: float
    highest: float
    curves: list[str]  # the points of each optimizer's line
    validations: list[float]
    checkpoints: list[float]


def rate_plot(script: dict[str, Any] | None) -> RatePlot | None:
    if not script or not script.get("rates") or not (steps := script["steps"]):
        return None
    rates = [rate for curve in script["rates"] for _, rate in curve]
    lowest, highest = min(0, *rates), max(0, *rates)

    def across(step: int) -> float:
        return round(100 * step / steps, 2)

    def point(step: int, rate: float) -> str:
        return f"{across(step)},{100 * (highest - rate) / (highest - lowest or 1):.2f}"

    curves = [" ".join(point(*each) for each in curve) for curve in script["rates"]]
    validations, checkpoints = (list(map(across, script[kind])) for kind in ("validations", "checkpoints"))
    return RatePlot(steps, lowest, highest, curves, validations, checkpoints)
