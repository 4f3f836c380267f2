"""Run the checks so that every rank ends with the same report, or the same exception."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable

from preflight._errors import ConfigError
from preflight._journal import Entry, Journal
from preflight._ranks.group import Group, RankLost
from preflight._report.finding import Finding
from preflight._report.ledger import Ledger
from preflight._rules import ranks
from preflight._settings import Checks


def together(group: Group, checks: Checks, journal: Journal, work: Callable[[Journal], None]) -> None:
    if group.size == 1:
        work(journal)
        return
    ledger = Ledger(checks)

    def note(entry: Entry) -> None:
        ledger.take(entry)
        journal.send(entry)

    both, refusal = Journal(note), None
    try:
        try:
            work(both)
        except ConfigError as error:
            refusal = str(error)
        except RankLost:
            raise
        except Exception:
            both.failed(traceback.format_exc())
        own = ledger.report().findings if group.has_own_data else []
        ends = group.exchange("end", (own, ledger.is_complete, ledger.own_failure, refusal), everyone=False, last=True)
        for rank, (findings, complete, failure, refused) in list(enumerate(ends))[1:]:
            _adopt(findings, rank, ledger, both)
            refusal = refusal or refused
            if failure:
                both.failed(f"On rank {rank}:\n{failure}")
            elif group.has_own_data and not complete:
                both.stop(f"rank {rank} did not read all of its data", early=False)
        verdict = (ledger.report(), ledger.own_failure, refusal) if group.rank == 0 else None
        report, failure, refusal = group.exchange("verdict", verdict, last=True)[0]
        journal.settle(report, failure, group.rank)
        # A launcher ends all the ranks as soon as one exits with an error, so none may exit before all have this.
        group.exchange("settled", None, last=True)
        group.leave()
    except RankLost as lost:
        journal.finding(ranks.lost(str(lost)))
        journal.stop("a rank was lost")
    if refusal:
        raise ConfigError(refusal)


def _adopt(findings: list[Finding], rank: int, ledger: Ledger, journal: Journal) -> None:
    def identity(finding: Finding) -> tuple[object, ...]:
        return (
            finding.code,
            finding.split,
            finding.field,
            finding.module,
            finding.source,
            finding.samples,
            finding.files,
        )

    known = [identity(finding) for finding in ledger.report().findings]
    for finding in findings:
        if identity(finding) not in known:
            journal.finding(dataclasses.replace(finding, message=f"On rank {rank}: {finding.message}"))
