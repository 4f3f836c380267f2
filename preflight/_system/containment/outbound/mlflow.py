"""Stand in for what a script makes on an MLflow server. What was there before is read from the server itself."""

from __future__ import annotations

import functools
import os
import re
import time
import uuid
from collections import defaultdict
from typing import Any

from preflight._system.containment.client import Keeper
from preflight._system.containment.holds import hold
from preflight._system.containment.outbound.messages import Answer, Request

_CALL = re.compile(r".*/api/\d\.\d/mlflow(?P<call>[-/].*)")
_RUN, _MODEL = "preflight", "m-preflight"  # begin the ids that are made up, so that any process knows them
_EXPERIMENT = "999999999999"
_LOGGING = {"/runs/log-metric": "metrics", "/runs/log-parameter": "params", "/runs/set-tag": "tags"}
_CONNECTING_S = 5.0


class Mlflow:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._folder = os.path.join(keeper.scratch, "mlflow")  # for the artifacts of made-up runs and models
        self._experiments: dict[str, str] = {}  # their names, by id
        self._logged: defaultdict[str, defaultdict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))  # by run

    def answer(self, request: Request) -> Answer | None:
        if not (found := _CALL.fullmatch(request.url.path)):
            return None
        call, fields = found["call"], request.fields
        value = self._read(call, fields) if request.only_reads else self._written(call, fields)
        if value is not None:
            return Answer.of_json(value, what="logging to MLflow at")
        if _can_be_reached(f"{request.url.scheme}://{request.url.netloc}/health"):
            return None
        # The job's machine may have a way there. Its client would try again for minutes.
        if not call.startswith("/experiments/"):
            hold(self._keeper, f"a read from {request.url.hostname}, which cannot be reached", is_missed=True)
        if call == "/experiments/get":
            self._experiments[fields.get("experiment_id", "0")] = _RUN
            return Answer.of_json(self._read(call, {"experiment_name": _RUN}))
        return Answer.of_json({"error_code": "RESOURCE_DOES_NOT_EXIST"}, 404)

    def _read(self, call: str, fields: dict[str, Any]) -> dict[str, Any] | None:
        if call in ("/runs/search", "/model-versions/search") and any(
            each["metrics"] for each in self._logged.values()
        ):
            hold(self._keeper, "the runs that the script searches MLflow for", is_missed=True)
        if call.startswith("/experiments/get"):
            for made_up, name in self._experiments.items():
                if fields.get("experiment_id") == made_up or fields.get("experiment_name") == name:
                    return {"experiment": {"experiment_id": made_up, "name": name, "lifecycle_stage": "active"}}
        if call.startswith(f"/logged-models/{_MODEL}"):
            return self._model(call.split("/")[2])
        if str(run := fields.get("run_id") or fields.get("run_uuid")).startswith(_RUN):
            logged = self._logged[str(run)]
            if call == "/metrics/get-history":
                return {"metrics": [each for each in logged["metrics"] if each["key"] == fields.get("metric_key")]}
            latest = {kind: list({each["key"]: each for each in items}.values()) for kind, items in logged.items()}
            return {"run": {"info": self._run_info(str(run), fields), "data": latest}} if call == "/runs/get" else {}
        return {} if self._experiments.keys() & set(fields.get("experiment_ids", ())) else None

    def _written(self, call: str, fields: dict[str, Any]) -> dict[str, Any]:
        if kind := _LOGGING.get(call):
            entry = {name: fields[name] for name in ("key", "value", "step", "timestamp") if name in fields}
            self._logged[fields.get("run_id", "")][kind].append(entry)
        for kind in _LOGGING.values() if call == "/runs/log-batch" else ():
            self._logged[fields.get("run_id", "")][kind].extend(fields.get(kind, ()))
        if call == "/experiments/create":
            self._experiments[made_up := f"{_EXPERIMENT}{len(self._experiments)}"] = fields.get("name", "")
            return {"experiment_id": made_up}
        if call == "/runs/create":
            return {"run": {"info": self._run_info(_RUN + uuid.uuid4().hex[len(_RUN) :], fields)}}
        if call == "/runs/update":
            return {"run_info": self._run_info(fields.get("run_id", _RUN), fields)}
        if call.startswith("/logged-models"):
            return self._model([*call.split("/")[2:], _MODEL + uuid.uuid4().hex][0])
        if call == "/model-versions/create":
            return {"model_version": {"name": fields.get("name"), "version": "1", "status": "READY"}}
        return {"registered_model": {"name": fields.get("name")}} if call == "/registered-models/create" else {}

    def _run_info(self, run: str, fields: dict[str, Any]) -> dict[str, Any]:
        names = {"run_id": run, "run_uuid": run, "run_name": fields.get("run_name") or _RUN}
        state = {"status": "RUNNING", "lifecycle_stage": "active", "start_time": int(time.time() * 1000)}
        experiment = fields.get("experiment_id") or next(reversed(self._experiments), "0")
        return names | state | {"experiment_id": experiment, "artifact_uri": os.path.join(self._folder, run)}

    def _model(self, model: str) -> dict[str, Any]:
        info = {"model_id": model, "name": "model", "experiment_id": "0", "status": "LOGGED_MODEL_READY"}
        return {"model": {"info": info | {"artifact_uri": os.path.join(self._folder, model)}}}


@functools.cache
def _can_be_reached(url: str) -> bool:
    import ssl
    import urllib.error
    import urllib.request

    try:
        urllib.request.urlopen(url, timeout=_CONNECTING_S).close()
    except (
        OSError,
        ValueError,
    ) as error:  # a server that refuses the request, or whose certificate is unknown, is there
        return isinstance(error, urllib.error.HTTPError) or isinstance(getattr(error, "reason", None), ssl.SSLError)
    return True
