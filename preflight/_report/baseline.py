"""Set a report beside an earlier one. Each limit is wider than two checks of one job differ by."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preflight._core import debug
from preflight._core.errors import ConfigError
from preflight._core.finding import Finding
from preflight._core.words import duration, short_duration, size

_MOST_BYTES = 256 * 2**20
_SCALES_APART, _BATCHES_APART = 2.0, 4.0  # times, between the ranges of two scans and of two single batches
_TIMES_APART, _LEAST_SECONDS = 3.0, 60  # a busy machine measures twice the time of an idle one
_FIGURES_APART = 1.05
_SHARES_APART, _SIGMAS = 0.02, 4

Json = dict[str, Any]


@dataclass(frozen=True)
class _Figure:
    value: Any
    times: float | None = None  # by which two may differ. None where they must be equal
    slack: float = 0.0


def read(path: str) -> Json:
    try:
        if os.path.getsize(path) > _MOST_BYTES:
            raise ConfigError(f"baseline {path}: a report may be 256 MiB at most. Is this the right file?")
        report = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ConfigError(f"baseline {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"baseline {path}: not JSON ({error}). Write one with --json") from None
    findings = report.get("findings") if isinstance(report, dict) and "schema_version" in report else None
    if not isinstance(findings, list) or not all(isinstance(each, dict) for each in findings):
        raise ConfigError(f"baseline {path}: not a report of preflight's. Write one with --json")
    return dict(report)


def marked(finding: Finding, baseline: Json) -> Finding:
    """It is known if the baseline has it in the same place, with all of its samples. Lines may have moved."""

    def place(values: Json) -> tuple[Any, ...]:
        names = ("code", "severity", "split", "field", "module")
        return *map(values.get, names), str(values.get("source")).rpartition(":")[0], _kind_of(values)

    alike = [each for each in baseline["findings"] if place(each) == place(vars(finding))]
    before = {index for each in alike for index in each.get("samples") or ()}
    return dataclasses.replace(finding, known=bool(alike) and before.issuperset(finding.samples or ()))


def _kind_of(finding: Json) -> str | None:
    """One file may raise anything, so only its words tell one crash from another."""
    return str(finding.get("message")) if finding.get("code") == "script-error" else None


def changes(was: Json, now: Json) -> list[Json]:
    """List what both reports know, and that differs."""
    before, after = _figures(was), _figures(now)
    found = [(what, before[what].value, each.value) for what, each in after.items() if _differs(before.get(what), each)]
    for split in (was.get("profile") or {}).keys() & (now.get("profile") or {}).keys():
        with debug.suppress(KeyError, TypeError, ValueError):  # a report that was edited by hand
            found += _of_classes(split, was, now)
    return [{"what": what, "was": old, "now": new} for what, old, new in found]


def _differs(was: _Figure | None, now: _Figure) -> bool:
    if was is None or was.value is None or now.value is None:
        return False
    if now.times is None:
        return bool(was.value != now.value)
    if isinstance(now.value, list):  # a range, which may grow, shrink or move
        narrow, wide = sorted(high - low for low, high in (was.value, now.value))
        moved = abs(sum(was.value) - sum(now.value)) / 2
        return bool(wide > now.times * narrow or moved > wide * (1 - 1 / now.times))
    low, high = sorted(map(abs, (was.value, now.value)))
    return bool(high > now.times * low + now.slack)


def _figures(report: Json) -> dict[str, _Figure]:
    figures: dict[str, _Figure] = {}
    for part in (_of_data, _of_the_run, _of_the_cost):
        with debug.suppress(KeyError, TypeError, ValueError, AttributeError):  # a report that was edited by hand
            figures.update(part(report))
    return figures


def _of_data(report: Json) -> Iterator[tuple[str, _Figure]]:
    coverage = {name: each for name, each in (report.get("coverage") or {}).items() if each}
    yield from ((f"samples of {name}", _Figure(each["total"])) for name, each in coverage.items())
    for split, rows in (report.get("profile") or {}).items():
        commonest = {row["field"]: row for row in reversed(rows)}
        yield f"fields of {split}", _Figure(", ".join(sorted(commonest)))
        for name, row in commonest.items():
            field = f"field {name} of {split}" if name else f"the samples of {split}"
            shape = " × ".join(str(low) if low == high else "*" for low, high in row["shape"])
            yield f"type of {field}", _Figure(f"{row['type']}[{shape}]" if shape else row["type"])
            yield f"range of {field}", _Figure(None if row["min"] is None else [row["min"], row["max"]], _SCALES_APART)


def _of_the_run(report: Json) -> Iterator[tuple[str, _Figure]]:
    script = report.get("script") or {}
    is_whole = script.get("finished") and not script.get("cut_streams")
    yield "steps", _Figure(script["steps"] if is_whole else None)
    for name in ("parameters", "trained_parameters") if script.get("steps") else ():
        yield name.replace("_", " "), _Figure(script.get(name))
    if (shares := script.get("weights")) and script.get("steps"):
        yield "share of random weights", _Figure(round(shares.get("random", 0.0), 3), 1, _SHARES_APART)
    has_rates = is_whole and script.get("has_true_rates", True)
    for number, curve in enumerate(script.get("rates") or () if has_rates else ()):
        rates, of = [rate for _, rate in curve], f" of optimizer {number + 1}" * (number > 0)
        yield (
            f"learning rate{of}",
            _Figure(" to ".join(dict.fromkeys(f"{e:.2g}" for e in (rates[0], max(rates), rates[-1])))),
        )
    if loss := script.get("loss"):
        yield "loss", _Figure(loss["name"])
        yield from ((f"{name} of the loss", _Figure(loss[name], _BATCHES_APART)) for name in ("outputs", "targets"))


def _of_the_cost(report: Json) -> Iterator[tuple[str, _Figure]]:
    yield "peak memory", _Figure((report.get("memory") or {}).get("peak_bytes"), _FIGURES_APART)
    forecast = report.get("forecast") or {}
    if forecast and not forecast["measured"]:
        yield "time of a step", _Figure(forecast["step_s"]["expected"], _FIGURES_APART)
    total_s = (forecast.get("total_s") or {}).get("expected") or (report.get("script") or {}).get("projected_s")
    yield "time of the run", _Figure(total_s, _TIMES_APART, _LEAST_SECONDS)


def _of_classes(split: str, was: Json, now: Json) -> Iterator[tuple[str, Any, Any]]:
    """Yield, for each field of whole numbers, the class whose share has moved most."""
    before, after = ({row["field"]: row for row in reversed(each["profile"][split])} for each in (was, now))
    for name in before.keys() & after.keys():
        bars = [dict(map(tuple, rows[name].get("values") or ())) for rows in (before, after)]
        if (
            not all(bars)
            or not all("int" in rows[name]["type"] for rows in (before, after))
            or bars[0].keys() != bars[1].keys()
        ):
            continue
        totals = [sum(each.values()) for each in bars]
        shares = {value: [each[value] / total for each, total in zip(bars, totals, strict=True)] for value in bars[0]}
        value, (old, new) = max(shares.items(), key=lambda item: abs(item[1][0] - item[1][1]))
        # Another draw of the samples, as from a dataset of another size, moves each share by chance.
        if abs(old - new) > max(_SHARES_APART, _SIGMAS * math.sqrt(max(old, new) * sum(1 / total for total in totals))):
            yield f"share of {value:g} in field {name} of {split}", round(old, 3), round(new, 3)


def in_words(change: Json) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return "{:.4g} to {:.4g}".format(*value)
        if change["what"] == "peak memory":
            return size(value)
        if change["what"] == "time of the run":
            return duration(value)
        if change["what"] == "time of a step":
            return short_duration(value)
        return f"{value:,}" if isinstance(value, int) else f"{value:.3g}" if isinstance(value, float) else str(value)

    return f"{change['what']}: was {shown(change['was'])}, now {shown(change['now'])}"
