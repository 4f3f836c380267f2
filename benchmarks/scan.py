"""The scan with every check on, as a share of one plain DataLoader epoch with as many workers."""

import statistics
import sys

from benchmarks.common import PAIRS, WORKLOADS, plain, report_of, say, spread

TARGETS = {"rows": 0.25, "tokens": 0.15, "photos": 0.70, "volumes": 0.15}

say("workload", "scan, s", "epoch, s", "floor, s", "floor / epoch", "scan / epoch", "target")
for name in sys.argv[1:] or WORKLOADS:
    runs = []
    for _ in range(PAIRS):
        report, base = report_of("run", WORKLOADS[name], "--full", "checks.workers=2"), plain("epoch", WORKLOADS[name])
        assert report["ok"] and report["complete"], report["findings"]
        runs.append((report["timings"]["scan_s"], base["epoch_s"], base["floor_s"]))
    medians = (f"{statistics.median(column):.2f}" for column in zip(*runs, strict=True))
    floor = statistics.median(floor / epoch for _, epoch, floor in runs)
    say(name, *medians, f"{floor:.2f}", spread([scan / epoch for scan, epoch, _ in runs]), TARGETS[name])
