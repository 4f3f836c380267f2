"""The whole command beside that of an earlier commit: on examples/train.py, mended, and on the late faults."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.common import HERE, report_of, say

COMMIT = "ec22672"  # the last whose plan went by the clock
FAULT, MENDED = "(len(train.dataset) // train.batch_size)", "len(train)"


def ratio_for(name: str, config: Path, verdicts: tuple[str, ...], earlier: Path) -> float:
    seconds = []
    for tree in (earlier, HERE.parent):
        started = time.perf_counter()
        report = report_of("run", config, tree=tree)
        seconds.append(time.perf_counter() - started)
        assert report["verdict"] in verdicts, report
    say(name, *(f"{each:.1f}" for each in seconds), f"{seconds[1] / seconds[0]:.2f}")
    return seconds[1] / seconds[0]


with tempfile.TemporaryDirectory() as folder:
    earlier, job = Path(folder, "earlier"), Path(folder, "job")
    earlier.mkdir(), job.mkdir()
    archive = subprocess.check_output(["git", "archive", COMMIT, "preflight"], cwd=HERE.parent)
    subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
    report_of("run", HERE.parent / "configs" / "healthy.yaml", tree=earlier)  # which compiles its modules
    (job / "train.py").write_text((HERE.parent / "examples" / "train.py").read_text().replace(FAULT, MENDED))
    (job / "preflight.yaml").write_text("script: train.py")
    say("job", f"{COMMIT}, s", "now, s", "ratio")
    ratio_for("examples/train.py, mended", job / "preflight.yaml", ("go",), earlier)
    cases = sorted(HERE.glob("cases/late-*"))
    ratios = [ratio_for(case.name, case / "preflight.yaml", ("go", "no-go"), earlier) for case in cases]
    say("the median late case", "", "", f"{statistics.median(ratios):.2f}")
