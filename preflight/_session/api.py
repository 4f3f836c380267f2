"""The functions that callers use. Each imports what it needs when called, so that `import preflight` is instant."""

from __future__ import annotations

import functools
import os
import signal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from preflight._core.errors import ConfigError
from preflight._core.settings import BenchOptions
from preflight._report.report import Report
from preflight._session.switch import is_turned_off, turned_off_report
from preflight._system.python_random import random_kept


@random_kept()
def run(
    config: str | os.PathLike[str] | Mapping[Any, Any], overrides: Sequence[str] = (), *, full: bool = False
) -> Report:
    """Check the job that a config file, or a mapping, describes, in a process of its own. Prints nothing.

    `overrides` and `full` are as on the command line. Raises ConfigError if the config is wrong.
    """
    from preflight._session.child import IMPORTING_MAIN, RunRequest
    from preflight._session.supervise import supervise
    from preflight._sources.config.load import load

    if os.environ.get(IMPORTING_MAIN):
        raise ConfigError('the config names a target in __main__, so call run under `if __name__ == "__main__":`')
    request = RunRequest(load(config, [overrides] if isinstance(overrides, str) else overrides, full))
    if any(call.target.startswith(("__main__.", "__main__:")) for call in request.config.calls()):
        request.main_file = getattr(sys.modules["__main__"], "__file__", None)
        if request.main_file is None:
            raise ConfigError("another process cannot import a target from this __main__: use preflight.check instead")
    result = supervise(request)
    if result.interrupt == signal.SIGINT:
        raise KeyboardInterrupt
    if result.interrupt:
        signal.raise_signal(result.interrupt)
    if result.own_failure:
        warnings.warn(f"preflight itself failed, so its report is incomplete:\n{result.own_failure}", stacklevel=3)
    return result.report


@random_kept()
def check(
    model: Any,
    loader: Any,
    *,
    loss: Any = None,
    optimizer: Any = None,
    step: Callable[[Any, Any], Any] | None = None,
    inputs: Any = None,
    targets: Any = None,
    val_loader: Any = None,
    val_loss: Any = None,
    val_step: Callable[[Any, Any], Any] | None = None,
    device: Any = None,
    precision: str = "fp32",
    output_dir: str | os.PathLike[str] | None = None,
    raise_on_error: bool = True,
    **checks: Any,
) -> Report:
    """Check a script's own objects, print the report, and leave them as they were. `model` may be None.

    The arguments mean what the config's keys do; `checks` takes the keys of that section, `seed` and `machine`.
    Raises PreflightError on no-go, unless `raise_on_error` is false. PREFLIGHT=0 in the environment turns it off.
    """
    if is_turned_off():
        return turned_off_report()
    from preflight._session.in_process import check_in_process
    from preflight._sources.live.arguments import job_of

    given = {"loss": loss, "optimizer": optimizer, "step": step, "inputs": inputs, "targets": targets}
    given |= {"val_loader": val_loader, "val_loss": val_loss, "val_step": val_step}
    given |= {"device": device, "precision": precision}
    return check_in_process(job_of(model, loader, given | {"output_dir": output_dir} | checks), raise_on_error)


@random_kept()
def bench(
    loader: Any, *, model: Any = None, tune: bool = False, min_samples_per_s: float | None = None, **options: Any
) -> Report:
    """Time a loader, print the report, and leave it as it was. With `model`, time a step beside it.

    `options` are those of `check`. Under `min_samples_per_s` the report is not `ok`; nothing is raised.
    """
    from preflight._engine.bench import run_bench
    from preflight._session.in_process import check_in_process
    from preflight._sources.live.arguments import job_of

    if min_samples_per_s is not None and not (isinstance(min_samples_per_s, int | float) and min_samples_per_s >= 0):
        raise ConfigError(f"min_samples_per_s must be a number, 0 or more; got {min_samples_per_s!r}")
    stages = functools.partial(run_bench, options=BenchOptions(tune, min_samples_per_s))
    return check_in_process(job_of(model, loader, options), False, stages)
