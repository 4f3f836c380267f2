"""Turn experiment trackers and telemetry off, and have libraries use the HTTP clients whose requests are judged."""

from __future__ import annotations

import os
from typing import Any

from preflight._system.containment import stand_ins

_SETTINGS = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVC_NO_ANALYTICS": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    # Their compiled clients cannot be told to read only.
    "HF_HUB_DISABLE_XET": "1",
    "BOTO_DISABLE_CRT": "true",
}
_DATABASES = ("postgres", "mysql", "mssql")
_REMOVED = ("TRACKIO_SPACE_ID", "WANDB_SERVICE", "HF_HUB_ENABLE_HF_TRANSFER")


def turn_off(layer: str) -> None:
    """Set the environment, whatever the user had set. What a tracker still records goes into `layer`."""
    os.environ.update(_SETTINGS)
    os.environ["COMET_OFFLINE_DIRECTORY"] = os.path.join(layer, "comet")
    if os.environ.get("MLFLOW_TRACKING_URI", "").startswith(_DATABASES):  # whose reads cannot be told from its writes
        os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///" + os.path.join(layer, "mlflow.db")
    for name in _REMOVED:
        os.environ.pop(name, None)


def overrule_arguments() -> None:
    """An argument wins over the environment, so these are replaced too."""
    stand_ins.wrap_on_import("trackio", {"init": _with(space_id=None)})
    stand_ins.wrap_on_import("swanlab", {"init": _with(mode="disabled")})
    stand_ins.wrap_on_import("neptune", {"init_run": _with(mode="debug")})
    stand_ins.wrap_on_import("comet_ml", {"start": _with(online=False)})


def _with(**values: Any) -> stand_ins.Wrapper:
    def call(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs | {name: value for name, value in values.items() if name in kwargs})

    return call
