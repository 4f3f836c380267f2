"""Advice is written in a config's words. This puts it into those of `check`, for a user who has no config."""

from __future__ import annotations

import dataclasses
import re
from typing import TYPE_CHECKING

from preflight._core.settings import Checks

if TYPE_CHECKING:
    from preflight._report.report import Report

_CHECK = "|".join(field.name for field in dataclasses.fields(Checks))
_WORDS = (
    (r"\bno val_dataset\b", "no val_loader"),
    (r"\bchecks\.backward is false\b", "backward=False"),
    (r"\bchecks\.simulate: (\w+)", r'simulate="\1"'),
    (rf"\bchecks\.({_CHECK})\b", r"the argument \1"),
    (r"\bmachine\.(world_size|start_method|\w+_gib)\b", r'machine["\1"]'),
    (r"\bprecision: ([\w-]+)", r'precision="\1"'),
    (r"\bdrop_last: true\b", "drop_last=True"),
    (r"\bnum_workers: (\d+)", r"num_workers=\1"),
    (r" \(--full\)", ""),
    (r"--full reads all", "a larger budget_s reads more"),
    (r"(?<!\S)--full\b", "a larger budget_s"),
    (r"`preflight bench --tune`", "`preflight.bench(loader, tune=True)`"),
    (r"`preflight run`(?: on this config)?", "`preflight.check`"),
    (r"\bthe config's folder\b", "the working directory"),
    (r"\bthat the config gives it\b", "that it is given"),
)
# Where a text quotes an exception, that comes last.
_QUOTED = re.compile(r"\b\w*(?:Error|Exception): ")


def translated(text: str) -> str:
    """Rewords preflight's own part of a text."""
    end = quoted.start() if (quoted := _QUOTED.search(text)) else len(text)
    own = text[:end]
    for pattern, words in _WORDS:
        own = re.sub(pattern, words, own)
    return own + text[end:]


def worded_for(report: Report, text: str) -> str:
    """Returns a format's own sentence in the words of whoever asked for the report."""
    return translated(text) if report._notes.from_hook else text


def for_hook(report: Report) -> Report:
    """Rewords the fixes, the effects and the reasons for skipping. A message is left alone: it quotes the user."""
    findings = [
        dataclasses.replace(each, fix=translated(each.fix), effect=each.effect and translated(each.effect))
        for each in report.findings
    ]
    skipped = [entry | {"reason": translated(entry["reason"])} for entry in report._sections["skipped"]]
    rules = [entry | {"reason": entry["reason"] and translated(entry["reason"])} for entry in report._sections["rules"]]
    doubt = report._notes.doubt
    notes = dataclasses.replace(report._notes, from_hook=True, doubt=doubt and translated(doubt))
    sections = report._sections | {"skipped": skipped, "rules": rules}
    return dataclasses.replace(report, findings=findings, _sections=sections, _notes=notes)
