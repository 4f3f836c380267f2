"""Ten times the rows: the scan's time, and preflight's own memory beyond the dataset's."""

import statistics
import subprocess
import sys

from benchmarks.common import HERE, PAIRS, WORKLOADS, report_of, say

COUNTS = (500_000, 5_000_000)
# The peak of the process that holds the records, less what it held once the dataset was built.
MEMORY = """
import resource, sys, torch, preflight
from benchmarks.workloads.workloads import Rows
loader = torch.utils.data.DataLoader(Rows(int(sys.argv[1])), 64, shuffle=True, num_workers=2)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert preflight.check(None, loader, budget_s=1e6).complete
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""

seconds, held = [], []
say("rows", "scan, s", "own memory, MiB")
for count in COUNTS:
    reports = [report_of("run", WORKLOADS["rows"], "--full", f"dataset.count={count}") for _ in range(PAIRS)]
    seconds.append(statistics.median(report["timings"]["scan_s"] for report in reports))
    output = subprocess.check_output(
        [sys.executable, "-c", MEMORY, str(count)], cwd=HERE.parent, stderr=subprocess.DEVNULL
    )
    held.append(int(output.splitlines()[-1]))
    say(f"{count:,}", f"{seconds[-1]:.2f}", held[-1] // 2**20)
print(f"time grows {seconds[1] / seconds[0]:.1f}-fold (target 12)")
print(f"memory grows {(held[1] - held[0]) / (COUNTS[1] - COUNTS[0]):.0f} bytes a sample (target 100)")
