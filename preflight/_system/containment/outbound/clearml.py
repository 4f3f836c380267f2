"""Let ClearML read datasets, models and other tasks, though the script's own task is offline."""

from __future__ import annotations

import sys
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.patch import patched

_READS = {
    "clearml.datasets.dataset": ("Dataset.get", "Dataset.get_local_copy", "Dataset.get_mutable_local_copy"),
    "clearml.task": ("Task.get_task", "Task.get_tasks"),
    "clearml.model": ("InputModel.__init__", "Model.query_models", "BaseModel.get_weights", "BaseModel.get_local_copy"),
}


def install() -> None:
    for module, names in _READS.items():
        stand_ins.wrap_on_import(module, dict.fromkeys(names, _online))
    stand_ins.wrap_on_import("clearml.task", {"Task.set_offline": lambda *_, **__: None})


def _online(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make one call online, and unknown to the script's task. A request that writes is held back like any other."""
    session = sys.modules["clearml.backend_api.session.session"].Session
    interface = sys.modules["clearml.backend_interface.base"].InterfaceBase
    task = sys.modules["clearml.task"].Task
    is_of_own_task = any(str(value).startswith("offline-") for value in (*args[1:], *kwargs.values()))
    if not session._offline_mode or is_of_own_task:
        return real(*args, **kwargs)
    online = [(session, "_offline_mode", False), (interface, "_offline_mode", False)]
    with patched([*online, (task, "current_task", classmethod(lambda _: None))]):
        session._make_all_sessions_go_online()
        return real(*args, **kwargs)
