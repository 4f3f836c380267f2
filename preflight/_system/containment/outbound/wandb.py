"""Turn the runs and sweeps of Weights & Biases off, and let its artifacts and its API be read."""

from __future__ import annotations

import errno
import inspect
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.containment.client import Keeper
from preflight._system.containment.holds import HeldBack, hold
from preflight._system.containment.outbound.messages import is_a_graphql_query

_SWEEP = "preflight"
_READING_REQUESTS = ("read_", "features_", "download_", "auth_")


class Wandb:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._sweep_values: dict[str, Any] = {}
        self._is_in_a_sweep = self._has_logged_an_artifact = False
        wrap = stand_ins.wrap_on_import
        wrap("wandb", {"init": self._init, "sweep": self._sweep, "agent": self._agent})
        # Its compiled helper makes the requests, so they are judged on their way there.
        wrap("wandb.sdk.lib.service.service_process", {"ServiceProcess.__init__": self._start_helper})
        wrap(
            "wandb.sdk.lib.service.service_connection",
            {
                "ServiceConnection.api_request_async": self._request,
                "ServiceConnection.api_publish": lambda *_: None,
                "ServiceConnection.inform_init": self._refuse,
                "ServiceConnection.init_sync": self._refuse,
                "ServiceConnection.init_sweep_scheduler": self._refuse,
            },
        )

    def _init(self, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        wandb: Any = sys.modules["wandb"]
        given = inspect.signature(real).bind(*args, **kwargs).arguments
        if (given.get("mode") or "online") != "disabled":
            hold(self._keeper, "wandb.init")
        run = real(**given | {"mode": "disabled"})
        if self._is_in_a_sweep:
            run.config.update(self._sweep_values, allow_val_change=True)
        owners = [given.get(name) or os.environ.get(f"WANDB_{name.upper()}") for name in ("entity", "project")]

        def use_artifact(artifact_or_name: Any, type: str | None = None, *_: Any, **__: Any) -> Any:
            if not isinstance(artifact_or_name, str):
                return artifact_or_name
            if self._has_logged_an_artifact:
                hold(self._keeper, "the wandb artifact that the script may be reading back", is_missed=True)
            overrides = {name: value for name, value in zip(("entity", "project"), owners, strict=True) if value}
            return wandb.Api(overrides).artifact(artifact_or_name, type)

        def log_artifact(*args: Any, log: Any = run.log_artifact, **kwargs: Any) -> Any:
            self._has_logged_an_artifact = True
            return log(*args, **kwargs)

        run.log_artifact = wandb.log_artifact = log_artifact
        run.use_artifact = wandb.use_artifact = use_artifact
        run.use_model = wandb.use_model = lambda name: _single_file(use_artifact(name).download())
        return run

    def _sweep(self, real: Any, /, sweep: Any, *args: Any, **kwargs: Any) -> str:
        hold(self._keeper, "wandb.sweep")
        self._sweep_values = _first_values(sweep() if callable(sweep) else sweep)
        return _SWEEP

    def _agent(
        self, real: Any, /, sweep_id: str, function: Callable[[], Any] | None = None, *_: Any, **__: Any
    ) -> None:
        """Run one trial. That of a sweep which is on the server has no values, and may miss them."""
        hold(self._keeper, "wandb.agent", "Check the function of one trial instead", is_missed=sweep_id != _SWEEP)
        self._is_in_a_sweep = True
        try:
            if function is not None:
                function()
        finally:
            self._is_in_a_sweep = False

    def _start_helper(self, real: Any, /, service: Any, *, process: Any, **kwargs: Any) -> None:
        real(service, process=process, **kwargs)
        if hasattr(sys.modules["wandb.sdk.lib.service.service_connection"].ServiceConnection, "api_request_async"):
            self._keeper.ask("trust", process.pid)

    def _request(self, real: Any, /, connection: Any, request: Any) -> Any:
        kind = request.WhichOneof("request") or ""
        is_query = kind == "graphql_request" and is_a_graphql_query(request.graphql_request.query)
        return real(connection, request) if is_query or kind.startswith(_READING_REQUESTS) else self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> None:
        raise HeldBack(errno.EACCES, str(hold(self._keeper, "a change on the wandb server", is_missed=True)))


def _first_values(sweep: dict[str, Any]) -> dict[str, Any]:
    """Return one point of a sweep's space."""
    values: dict[str, Any] = {}
    for name, space in sweep.get("parameters", {}).items():
        if "parameters" in space:
            values[name] = _first_values(space)
        elif "value" in space or "values" in space:
            values[name] = space["value"] if "value" in space else space["values"][0]
        elif str(space.get("distribution")).endswith("log_uniform"):  # its bounds are logarithms
            values[name] = math.exp(space["min"])
        else:
            values[name] = space.get("min", space.get("mu", 0.0))
    return values


def _single_file(folder: str) -> str:
    names = os.listdir(folder)
    return os.path.join(folder, names[0]) if len(names) == 1 else folder
