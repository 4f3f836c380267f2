"""A bug in one rule or one stage of preflight's costs that rule or stage, and the go."""

import importlib
from xml.etree import ElementTree

import pytest
from support import RARE, Samples, check_model, features, loader, only, outcomes, rarely
from torch import nn

import preflight
from preflight._engine import pipeline
from preflight._report import junit
from preflight._rules import catalogue
from preflight._stages import evidence


def planted_bug(*_):
    raise ZeroDivisionError("a planted bug")


def rule(code):
    return importlib.import_module(catalogue.module_of(code)).RULE


def own_failure():
    return pytest.warns(UserWarning, match="(?s)preflight itself failed.*a planted bug")


def check_data_with_nan():
    """Call the hook so that it would raise on no-go. Without a model, NaN is a warning."""
    return preflight.check(None, loader(rarely(lambda i: (features(i) / 0, 0)), num_workers=0))


def check_bad_labels():
    return check_model(data=rarely(lambda i: (features(i), 3)))


def test_a_rule_that_raises_loses_itself_alone(monkeypatch):
    whole = check_data_with_nan()
    monkeypatch.setitem(rule("sample-range").checks, evidence.Collated, [planted_bug])
    with own_failure():
        report = check_data_with_nan()

    assert (whole.verdict, report.verdict, report.complete) == ("go", "inconclusive", False)
    assert outcomes(report) == outcomes(whole) | {"sample-range": "crashed"}
    assert report.findings == whole.findings and report.bad_samples() == RARE
    suite = ElementTree.fromstring(junit.document(report, "job.yaml"))
    assert "a planted bug" in suite.find(".//testcase[@name='sample-range']/error").get("message")


def test_the_last_resort_reports_a_failure_whose_own_rule_raises(monkeypatch):
    monkeypatch.setitem(rule("input-shape").explainers, evidence.StepFailed, [planted_bug])
    with own_failure():
        report = check_model(nn.Linear(7, 3), Samples(count=32))

    assert (report.verdict, outcomes(report)["input-shape"]) == ("no-go", "crashed")
    assert "RuntimeError" in only(report, "forward-error").message


def test_a_stage_that_raises_does_not_end_the_later_ones(monkeypatch):
    monkeypatch.setattr(pipeline, "record_profile", planted_bug)
    with own_failure():
        report = check_bad_labels()

    assert (report.verdict, report.complete, report.bad_samples()) == ("no-go", False, RARE)
    assert outcomes(report)["index-range"] == "failed" and "profile: preflight itself failed" in str(report)


def test_the_rules_of_a_stage_that_raises_have_not_passed(monkeypatch):
    monkeypatch.setattr(pipeline, "check_model", planted_bug)
    with own_failure():
        report = check_bad_labels()

    assert report.verdict == "inconclusive"
    assert (outcomes(report)["sample-shape"], outcomes(report)["index-range"]) == ("passed", "skipped")


def test_a_failure_before_any_stage_warns_and_lets_training_go_on(monkeypatch):
    monkeypatch.setattr("preflight._session.in_process.choose_device", planted_bug)
    with own_failure():
        report = preflight.check(None, loader())

    assert (report.verdict, report.ok, report.complete) == ("inconclusive", False, False)
    assert set(outcomes(report).values()) == {"skipped"}
