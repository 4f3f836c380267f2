"""Whether script cases of every family get the same verdict and findings on an idle machine and on a busy one."""

import contextlib
import os
import statistics
import subprocess
import sys
import time

from benchmarks.common import HERE, report_of, say

EACH_FAMILY = {"cuda": 1, "fresh": 2, "job": 7, "late": 3, "lm": 4, "loop": 7, "wild": 6}
SAME = ("code", "severity", "split", "field", "module", "source", "samples", "step")
BUSY_FOR_EACH_CORE = 1.5  # processes. With one, the check's own process often has a core to itself


def spread_over(family: str, count: int) -> list:
    cases = sorted(HERE.glob(f"cases/{family}-*"))
    return [cases[number * len(cases) // count] for number in range(count)]


def answer(case) -> tuple[float, tuple]:
    """`input-bound` is left out: it is a timing."""
    started = time.perf_counter()
    report = report_of("run", case / "preflight.yaml")
    findings = [[each.get(key) for key in SAME] for each in report["findings"] if each["code"] != "input-bound"]
    return time.perf_counter() - started, (report["verdict"], sorted(findings, key=str))


cases = [case for family, count in EACH_FAMILY.items() for case in spread_over(family, count)]
idle = [answer(case) for case in cases]
with contextlib.ExitStack() as stack:
    for _ in range(round(BUSY_FOR_EACH_CORE * os.cpu_count())):
        # In a session of its own, as the check is, since Linux may share the cores out by session.
        process = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
        stack.enter_context(process)
        stack.callback(process.kill)
    busy = [answer(case) for case in cases]

say("case", "idle, s", "busy, s", "verdict and findings")
for case, (idle_s, first), (busy_s, second) in zip(cases, idle, busy, strict=True):
    say(case.name, f"{idle_s:.1f}", f"{busy_s:.1f}", "the same" if first == second else f"{first}, then {second}")
same = sum(first == second for (_, first), (_, second) in zip(idle, busy, strict=True))
slower = statistics.median(busy_s / idle_s for (idle_s, _), (busy_s, _) in zip(idle, busy, strict=True))
print(f"{same} of {len(cases)} are the same, where the median case takes {slower:.1f} times as long")
sys.exit(same < len(cases))
