"""The functions that callers use. Each imports what it needs when it is called, so that `import preflight` is instant."""

from __future__ import annotations

import os
import signal
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from preflight._errors import ConfigError
from preflight._report.report import Report


def run(
    config: str | os.PathLike[str] | Mapping[Any, Any], overrides: Sequence[str] = (), *, full: bool = False
) -> Report:
    """Check the job that a config file, or a mapping, describes, in a process of its own. Prints nothing.

    `overrides` and `full` are as on the command line. Raises ConfigError if the config is wrong.
    """
    from preflight._config.load import load
    from preflight._supervisor.child import IMPORTING_MAIN, Order
    from preflight._supervisor.supervise import supervise

    if os.environ.get(IMPORTING_MAIN):
        raise ConfigError('the config names a target in __main__, so call run under `if __name__ == "__main__":`')
    order = Order(load(config, [overrides] if isinstance(overrides, str) else overrides, full))
    if any(call.target.startswith(("__main__.", "__main__:")) for call in order.config.calls()):
        order.main_file = getattr(sys.modules["__main__"], "__file__", None)
        if order.main_file is None:
            raise ConfigError("another process cannot import a target from this __main__: use preflight.check instead")
    outcome = supervise(order)
    if outcome.interrupt == signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.interrupt:
        signal.raise_signal(outcome.interrupt)
    if outcome.own_failure:
        warnings.warn(f"preflight itself failed, so its report is incomplete:\n{outcome.own_failure}", stacklevel=2)
    return outcome.report
