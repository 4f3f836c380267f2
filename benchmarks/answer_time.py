"""The whole command on the large cases, as a share of one epoch of training."""

import time

from benchmarks.common import HERE, plain, report_of, say

say("case", "preflight, s", "epoch, s", "ratio", "target")
for case in sorted(HERE.glob("cases/scale-*")):
    started = time.perf_counter()
    report = report_of("run", case / "preflight.yaml")
    seconds, epoch_s = time.perf_counter() - started, plain("training", case / "preflight.yaml")["epoch_s"]
    assert not report["ok"]
    say(case.name, f"{seconds:.1f}", f"{epoch_s:.0f}", f"1/{epoch_s / seconds:.0f}", "1/20")
