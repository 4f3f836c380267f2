"""The words for what a script's real run will be."""

from __future__ import annotations

import itertools
import os
from typing import Any

from preflight._core.budget import OUT_OF_TIME
from preflight._core.words import counted, duration, listed, size


def steps_in_words(script: dict[str, Any], is_hollow: bool = False) -> str:
    steps, real, planned = script["steps"], script["real_steps"], script.get("planned_steps")
    words = f"{steps:,} of {planned:,} steps" if script.get("stopped") and planned else counted(steps, "step")
    if steps:
        kind = "hollow" if is_hollow else "real"
        words += f", all {kind}" if real >= steps else f", {real:,} of them {kind}"
    if script.get("at_max_steps"):
        return f"{words}, to checks.max_steps"
    return f"{words}, and not to the stream's end" if script.get("cut_streams") else words


def rows(script: dict[str, Any]) -> list[tuple[str, list[str]]]:
    if "contained_by" not in script:  # its process was lost
        return []
    courses = [_course(curve, script) for curve in script["rates"]]
    entries = {"stopped": _stop(script), "run": _run(script), "weights": _weights(script.get("weights") or {})}
    entries |= {"loss": _loss(script.get("loss")), "rate": courses, "writes": _writes(script)}
    if count := script.get("kept_files"):
        entries["kept"] = [f"{counted(count, 'new file')} in the folders of checks.keep"]
    if script["jumped_batches"] or script["jumped_steps"]:
        batches = counted(script["jumped_batches"], "batch", "batches")
        where = f"({batches}) in the middle of epochs" if script["jumped_batches"] else "of its own counter"
        entries["jumped"] = [
            f"{script['jumped_steps']:,} steps {where}, to reach the end: "
            "what the script does only at those steps was not run. A larger checks.budget_s jumps less"
        ]
    if script.get("cut_streams"):
        entries["cut"] = ["a stream was ended early, to reach what follows its loop: the real run makes more steps"]
    if passed_over := script.get("passed_over"):
        entries["went on"] = [f"past {', '.join(passed_over)}"]
    if ranks := script.get("ranks"):
        compared = f"; {script['real_ranks']} real ones ran too, to be compared" if script.get("real_ranks") else ""
        entries["ranks"] = [f"one process stood for all {ranks:,}{compared}"]
    if step := script.get("cut_at"):
        entries["resume"] = [f"cut off after the checkpoint of step {step:,}, and started again"]
        if unrestored := script.get("not_restored"):
            entries["resume"].append(f"not restored: {', '.join(unrestored)}")
    if script["held_uploads"]:
        entries["held"] = [f"held back: {listed(script['held_uploads'], 8)}"]
    return [(label, lines) for label, lines in entries.items() if lines]


def _stop(script: dict[str, Any]) -> list[str]:
    """Say why a script was stopped short of its end, and what to set."""
    if not (reason := script.get("stopped")):
        return []
    lines = [f"at step {script['steps']:,}: {reason}"]
    if reason.startswith(OUT_OF_TIME):
        lines.append("raise checks.deadline_s, which is 150 s by default")
        if script["steps"] and not script.get("planned_steps"):
            lines[-1] += ". If it trains until it is stopped, set checks.max_steps to the step that counts as its end"
    elif "not be verified" in reason or "did not repeat" in reason:
        lines.append("to make the steps up to there real, set checks.real_steps above it, and raise checks.deadline_s")
    return lines


def _run(script: dict[str, Any]) -> list[str]:
    if not script["steps"]:
        return []
    epochs, each = script["epochs"], script["epoch_steps"]
    parts = [
        f"{counted(epochs, 'epoch')}{'' if script['finished'] else ' begun,'} of {counted(each, 'step')}"
        if epochs and each
        else counted(script["steps"], "step")
    ]
    if len(script["rates"]) > 1:
        parts[0] += ", counting those of each optimizer"
    if total := script["parameters"]:
        trained = script["trained_parameters"]
        parts.append(f"{_many(total)} parameters, {'all' if trained == total else _many(trained)} trained")
    if count := script["validation_count"]:
        parts.append(counted(count, "validation"))
    lines = [" · ".join(parts) + ("" if script["finished"] else ", so far")]
    if script["projected_s"] is not None:
        lines.append(f"about {duration(script['projected_s'])} of steps and validation at this machine's speed")
    return lines


def _weights(shares: dict[str, float]) -> list[str]:
    def percent(share: float) -> str:
        return "under 1%" if share < 0.005 else "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"

    parts = [f"{percent(share)} {'' if name == 'random' else 'loaded from '}{name}" for name, share in shares.items()]
    return [listed(parts, 4)] if parts else []


def _loss(given: dict[str, Any] | None) -> list[str]:
    if not given:
        return []
    ranges = [
        f"{name} from {_figure(given[name][0])} to {_figure(given[name][1])}"
        for name in ("outputs", "targets")
        if given[name]
    ]
    scores = {"the first loss is": given["first"], "a constant guess has": given["constant_guess"]}
    parts = [f"{given['name']} of {', '.join(ranges)}" if ranges else given["name"]]
    return ["; ".join([*parts, *(f"{words} {value or 0:.3g}" for words, value in scores.items() if value is not None)])]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def _course(curve: list[list[float]], script: dict[str, Any]) -> str:
    rates = [rate for _, rate in curve]
    turns = dict.fromkeys(rate for rate in rates if rate in (max(rates), min(rates)))
    points = [point for point, _ in itertools.groupby(f"{rate:.2g}" for rate in (rates[0], *turns, rates[-1]))]
    if not script.get("has_true_rates", True):
        return " to ".join(points) + ", in the steps that ran: a jump leaves a scheduler behind"
    if not script["finished"]:
        return " to ".join(points) + ", so far"
    return f"{points[0]} throughout" if len(points) == 1 else " to ".join(points)


def _writes(script: dict[str, Any]) -> list[str]:
    if not (count := script["written_files"]):
        return ["not contained: they were real"] if script["contained_by"] == "allow" else []
    paths = [write["path"] for write in script["writes"]]
    is_one_kind = len({os.path.isabs(path) for path in paths}) == 1
    folder = os.path.commonpath(paths) if count > 1 and is_one_kind else ""
    where = f"under {os.path.join(folder, '')}" if folder else listed(paths, 3, count)
    saves = f", after {counted(script['checkpoint_count'], 'save')}" if script["checkpoint_count"] > 1 else ""
    saves += "" if script["finished"] else ", so far"
    return [f"{counted(count, 'file')}, {size(script['written_bytes'])}{saves}: {where} (none was kept)"]


def _many(count: int) -> str:
    for unit, letter in ((1e9, "B"), (1e6, "M")):
        if count >= unit:
            return f"{count / unit:.1f} {letter}"
    return f"{count:,}"
