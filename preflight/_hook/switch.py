"""PREFLIGHT=0."""

from __future__ import annotations

import os

from preflight._report.ledger import Ledger
from preflight._report.report import Report
from preflight._settings import Checks


def is_turned_off() -> bool:
    return os.environ.get("PREFLIGHT", "").strip().lower() in ("0", "false", "no", "off")


def turned_off_report() -> Report:
    return empty_report("PREFLIGHT=0 turns it off")


def empty_report(reason: str) -> Report:
    ledger = Ledger(Checks())
    ledger.skip("all", reason)
    ledger.stop(reason)
    return ledger.report()
