"""False alarms on the libraries' architectures, on the CPU and on the simulated GPU."""

import contextlib
import io
import sys
import warnings

import torch

import preflight
from benchmarks.common import say
from benchmarks.models import ARCHITECTURES

warnings.simplefilter("ignore")
alarms = 0
say("architecture", "cpu", "cuda, simulated", "estimate, MiB")
for name in sys.argv[1:] or ARCHITECTURES:
    torch.manual_seed(0)
    (model, loader, step), cells = ARCHITECTURES[name](), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for options in ({}, {"device": "cuda", "simulate": "always"}):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            report = preflight.check(
                model.train(), loader, step=step, optimizer=optimizer, raise_on_error=False, **options
            )
        result = report.to_dict()
        loud = [f"{f.code}: {f.message}" for f in report.findings if f.severity != "info" and f.code != "input-bound"]
        loud += ["incomplete"] * (not report.complete)
        alarms += bool(loud)
        left_out = [entry["check"] for entry in result["skipped"] if entry["check"].startswith(("step", "device"))]
        cells.append("; ".join((loud or ["clean"]) + [f"{check} skipped" for check in left_out]))
    say(name, *cells, f"{result['memory']['peak_bytes'] / 2**20:,.0f}" if result["memory"] else "none")
sys.exit(bool(alarms))
