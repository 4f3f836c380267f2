"""`preflight bench` beside a whole plain epoch, and the setting that `--tune` picks beside a full grid."""

import statistics
import sys

from benchmarks.common import PAIRS, WORKLOADS, plain, report_of, say, spread

say("workload", "reported / epoch's rate (target 0.85 to 1.15)", "tuned", "best", "tuned / best (target 0.90)")
for name in sys.argv[1:] or WORKLOADS:
    config, ratios, picks = WORKLOADS[name], [], []
    for _ in range(PAIRS):
        report, base = report_of("bench", config, "--tune"), plain("epoch", config)
        ratios.append(report["throughput"]["samples_per_s"] * base["epoch_s"] / base["count"])
        picked = report["recommended"] or {"num_workers": 2, "prefetch_factor": 2}
        picks.append(f"{picked['num_workers']}/{picked['prefetch_factor']}")
    rates = {setting: statistics.median(runs) for setting, runs in plain("grid", config, 1.5, PAIRS).items()}
    best = max(rates, key=rates.get)
    say(name, spread(ratios), ", ".join(picks), best, spread([rates.get(pick, 0) / rates[best] for pick in picks]))
