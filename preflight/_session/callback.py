"""What the two callbacks share."""

from __future__ import annotations

import traceback
from collections.abc import Callable

from preflight._core.errors import ConfigError
from preflight._core.settings import Checks
from preflight._engine.report_builder import ReportBuilder
from preflight._report.report import PreflightError, Report
from preflight._session.in_process import warn_of_own_failure
from preflight._session.switch import is_turned_off, turned_off_report
from preflight._system.python_random import random_kept


@random_kept()
def report_of(check: Callable[[], Report], is_strict: bool) -> Report:
    """Never raises for a failure of preflight's own, such as a release of the framework that it does not know."""
    if is_turned_off():
        return turned_off_report()
    try:
        return check()
    except (ConfigError, PreflightError):
        raise
    except Exception:
        builder = ReportBuilder(Checks(strict=is_strict))
        builder.failed(trace := traceback.format_exc())
        warn_of_own_failure(trace)
        return builder.report()
