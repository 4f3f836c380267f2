"""PREFLIGHT=0."""

from __future__ import annotations

import dataclasses
import os

from preflight._core.settings import Checks
from preflight._engine.report_builder import ReportBuilder
from preflight._report.report import Report


def is_turned_off() -> bool:
    return os.environ.get("PREFLIGHT", "").strip().lower() in ("0", "false", "no", "off")


def turned_off_report() -> Report:
    """Return an empty report that is `ok`: whoever turns the check off wants training to go on."""
    reason = "PREFLIGHT=0 turns it off"
    builder = ReportBuilder(Checks())
    builder.skip("all", reason)
    builder.stop(reason)
    report = builder.report()
    return dataclasses.replace(report, ok=True, _notes=dataclasses.replace(report._notes, doubt=None))
