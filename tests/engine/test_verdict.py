"""The verdict is a function of the record alone, so any record can be tried."""

import dataclasses
import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from preflight._core.finding import SEVERITIES, Finding
from preflight._core.record import CheckRecord, Core, RunRecord, StopReason
from preflight._core.settings import Checks, Ignore
from preflight._engine.verdict import verdict

seeded = settings(derandomize=True, database=None, deadline=None)
parts = st.sets(st.sampled_from(Core))
runs = st.builds(RunRecord, st.sampled_from(StopReason), st.integers(0, 3))
findings = st.builds(
    Finding,
    code=st.sampled_from(["sample-error", "split-leak"]),
    severity=st.sampled_from(SEVERITIES),
    message=st.just("message"),
    fix=st.just("fix"),
)
checks = st.builds(
    Checks,
    strict=st.booleans(),
    fail_on=st.sampled_from(["error", "warning"]),
    ignore=st.sampled_from([(), (Ignore("split-leak"),)]),
)


@st.composite
def whole_records(draw):
    """Give a record of a check that did all of its plan, and found nothing."""
    planned, run = draw(parts), draw(st.none() | runs.filter(lambda run: run.stop.is_end))
    return CheckRecord(planned, set(planned), run, training_samples_read=draw(st.integers(1, 9)), has_read_all=True)


@seeded
@given(whole_records(), checks)
def test_a_whole_record_gives_go_and_can_be_stored(record, checks):
    assert verdict(pickle.loads(pickle.dumps(record)), checks) == ("go", None)


@seeded
@given(whole_records(), st.sampled_from(Core), st.lists(findings, max_size=2), checks)
def test_no_record_that_lacks_planned_core_work_gives_go(record, part, found, checks):
    record = dataclasses.replace(record, planned=record.planned | {part}, done=record.done - {part}, findings=found)
    word, doubt = verdict(record, checks)
    assert word != "go" and (word == "inconclusive") == bool(doubt)


@seeded
@given(whole_records(), runs, checks)
def test_a_script_gets_go_exactly_at_its_end(record, run, checks):
    word, _ = verdict(dataclasses.replace(record, run=run), checks)
    assert word == ("go" if run.stop in (StopReason.END, StopReason.MAX_STEPS) else "inconclusive")


@seeded
@given(whole_records(), st.sampled_from(["cut_short", "own_failure"]), checks)
def test_a_check_that_broke_off_is_inconclusive(record, how, checks):
    assert verdict(dataclasses.replace(record, **{how: "why"}), checks)[0] == "inconclusive"


@seeded
@given(whole_records(), parts, st.none() | runs, findings, checks)
def test_only_a_finding_gives_no_go_and_it_does_so_however_little_was_done(record, done, run, finding, checks):
    record = dataclasses.replace(record, done=done, run=run)
    counts = finding.severity in ("error", checks.fail_on) and not (checks.ignore and finding.code == "split-leak")
    assert verdict(record, checks)[0] != "no-go"
    assert (verdict(dataclasses.replace(record, findings=[finding]), checks)[0] == "no-go") == counts


@seeded
@given(whole_records(), st.booleans(), st.booleans(), checks)
def test_depth_changes_the_verdict_only_under_strict(record, has_read_all, has_stepped_all, checks):
    record = dataclasses.replace(record, has_read_all=has_read_all, has_stepped_all=has_stepped_all)
    assert (verdict(record, checks)[0] == "go") == (not checks.strict or (has_read_all and has_stepped_all))
