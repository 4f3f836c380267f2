"""The budget is tested by what starts after it, which a busy machine does not change, and not by the clock."""

import time

import pytest
import torch
from support import Net, Samples, check_data, check_model, loader, only, row, skipped

from preflight._core import budget
from preflight._core.settings import Checks, Settings

pytestmark = pytest.mark.heavy


class Starts:
    """Notes when each read or step starts, in whichever process."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def note(self):
        with self._path.open("a") as file:
            print(time.monotonic(), file=file)

    def times(self):
        return list(map(float, self._path.read_text().split()))


def outcomes(report):
    return {entry["code"]: entry["outcome"] for entry in report.to_dict()["rules"]}


def coverage(report):
    return report.to_dict()["coverage"]["train"]


@pytest.fixture
def starts(tmp_path):
    return Starts(tmp_path / "starts")


@pytest.mark.parametrize("shape", [(8,), (2**16,)], ids=["small samples", "samples too large to keep"])
def test_slow_reads_lose_depth_and_keep_the_core(shape):
    def read(index):
        time.sleep(0.2)
        return torch.randn(shape), index % 3

    model = Net(fc=torch.nn.Linear(shape[0], 3))
    report = check_model(model, loader(Samples(read, 10_000)), budget_s=3, deadline_s=600)
    assert report.ok and not report.complete and coverage(report)["stepped"], str(report)
    assert outcomes(report)["batch-mixing"] == outcomes(report)["unused-parameters"] == "passed"


@pytest.mark.filterwarnings("ignore:preflight's check was inconclusive")
def test_no_step_starts_after_the_deadline_and_the_check_is_inconclusive(starts):
    def forward(net, x):
        starts.note()
        time.sleep(3)
        return net.fc(x)

    report = check_model(Net(forward), deadline_s=8)
    assert max(starts.times()) < starts.times()[0] + 8
    assert report.verdict == "inconclusive" and "deadline_s" in str(report), str(report)
    assert outcomes(report)["batch-mixing"] == outcomes(report)["unused-parameters"] == "skipped"


@pytest.mark.filterwarnings("ignore:preflight's check was inconclusive")
def test_a_rule_that_the_deadline_cuts_short_is_skipped_and_has_not_crashed():
    def slow_when_probed(net, x):
        time.sleep(0 if torch.is_grad_enabled() else 12)
        return net.fc(x)

    report = check_model(Net(slow_when_probed), deadline_s=12)
    assert report.verdict == "inconclusive" and outcomes(report)["batch-mixing"] == "skipped", str(report)
    assert "deadline" in skipped(report)["batch-mixing"]


def test_a_tiny_budget_gives_the_same_outcomes_as_the_default():
    report, usual = check_model(budget_s=0.001, deadline_s=600), check_model()
    assert report.ok and coverage(report)["scanned"] and coverage(report)["stepped"], str(report)
    assert outcomes(report) == outcomes(usual)


def test_a_failure_that_is_seen_is_reported_however_late():
    only(check_model(Net(lambda net, x: 1 / 0), budget_s=0.001), "forward-error")


def test_full_lifts_every_share_and_probe_and_a_larger_budget_raises_them():
    def running(settings):
        return budget.running(budget.start_clock(*budget.seconds_of(settings)))

    limits = vars(budget).values()
    with running(Settings(full=True)):
        shares = [limit.of(budget.current().depth) for limit in limits if isinstance(limit, budget.Share)]
        probes = [limit.start() for limit in limits if isinstance(limit, budget.Probe)]
    assert shares and probes and {deadline.left for deadline in shares + probes} == {float("inf")}
    with running(Settings(checks=Checks(budget_s=600))):
        assert budget.LONG_PROBE.start().left > 5 * budget.LONG_PROBE.seconds


def slow_at_90(index):
    time.sleep(2 if index == 90 else 0)
    return row(index)


def test_a_read_that_outlasts_the_loaders_timeout_is_an_error():
    finding = only(check_data(Samples(slow_at_90), timeout=1), "sample-hang")
    assert finding.samples == [90] and "timeout" in finding.message and "hang_s" not in finding.fix


def test_a_slow_read_within_the_loaders_timeout_is_none():
    assert check_data(Samples(slow_at_90), {"budget_s": 5}, timeout=30).ok
