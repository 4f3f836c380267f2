"""The exceptions that callers can catch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from preflight._core.report import Report
    from preflight._core.settings import Script


class ConfigError(ValueError):
    """The config, or an argument, is wrong. The message lists every mistake."""


class PreflightError(RuntimeError):
    """The verdict is no-go or, under `strict`, inconclusive. `report` says why."""

    def __init__(self, report: Report) -> None:
        # The report is the only argument, so that the error survives being pickled between processes.
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        doubt = self.report._notes.doubt
        lines = [f"preflight: inconclusive: {doubt}" if doubt else "preflight: no-go"]
        for finding in self.report.findings:
            if finding.severity != "info":
                where = f" Samples: {', '.join(map(str, finding.samples[:10]))}." if finding.samples else ""
                lines.append(f"{finding.severity} {finding.code}: {finding.message}{where}")
        return "\n".join(lines)


class Restart(BaseException):
    """A script executes itself, or another of this Python. That is run in its process, with what it has imported."""

    def __init__(self, script: Script) -> None:
        self.script = script


class BatchUnavailable(Exception):
    """The batch could not be tried, so nothing follows about its samples."""
