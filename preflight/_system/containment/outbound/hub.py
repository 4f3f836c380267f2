"""Stand in for the Hugging Face Hub's repositories and commits. A repository that was only made up is empty."""

from __future__ import annotations

import functools
import inspect
import re
import types
import urllib.parse
from typing import Any

from preflight._core import debug
from preflight._system.containment import stand_ins
from preflight._system.containment.client import Keeper
from preflight._system.containment.holds import advice_to_open, hold
from preflight._system.containment.outbound.messages import Answer, Request

_COMMIT = "0" * 40
_UPLOADS = ("create_commit", "preupload_lfs_files", "upload_large_folder")
_FILE = re.compile(r"/(?:datasets/|spaces/)?(?P<repo>[^/]+/[^/]+)/resolve/.*")
_QUESTION = re.compile(r"/api/\w+/(?P<repo>[^/]+/[^/]+)(?P<topic>/.*)?")


class Hub:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._made_up: set[str] = set()
        self._uncommitted: set[str] = set()  # the repositories that lack what the script has pushed
        stand_ins.on_import("huggingface_hub.hf_api", self._patch)

    def answer(self, request: Request) -> Answer | None:
        if request.url.path.endswith("/api/validate-yaml"):
            return Answer.of_json({}, what="a model card's check by")
        file = _FILE.fullmatch(request.url.path)
        if file and file["repo"] in self._uncommitted and not file[0].endswith("/README.md"):  # each push looks for it
            hold(self._keeper, f"what the script reads back from {file['repo']}", is_missed=True)
        if file and file["repo"] in self._made_up:
            return Answer(status=404, headers={"X-Error-Code": "EntryNotFound"})
        if not (question := _QUESTION.fullmatch(request.url.path)) or question["repo"] not in self._made_up:
            return None
        if (question["topic"] or "").startswith(("/tree", "/paths-info", "/commits")):
            return Answer.of_json([])
        return Answer.of_json({"id": question["repo"], "sha": _COMMIT, "siblings": [], "branches": [], "tags": []})

    def _patch(self, module: types.ModuleType) -> None:
        self._module = module
        for name in ("create_repo", *_UPLOADS):
            if real := getattr(module.HfApi, name, None):
                setattr(module.HfApi, name, stand_ins.stand_in(real, functools.partial(self._call, name)))
                setattr(module, name, getattr(module.api, name))  # the module's functions are bound methods

    def _call(self, name: str, real: Any, /, api: Any, *args: Any, **kwargs: Any) -> Any:
        hub = Request.of("POST", api.endpoint, None, None)
        if self._keeper.ask("is_open", hub.url.hostname, hub.port):
            return real(api, *args, **kwargs)
        given = inspect.signature(real).bind(api, *args, **kwargs).arguments
        self._module.validate_hf_hub_args(lambda repo_id: None)(given["repo_id"])
        what = f"{'create_repo' if name == 'create_repo' else 'a commit to'} {given['repo_id']}"
        hold(self._keeper, what, advice_to_open(f"{hub.url.hostname}:{hub.port}"))
        if name == "create_repo":
            return self._repository(api, given)
        self._uncommitted.add(given["repo_id"])
        if name != "create_commit":
            return None
        return api.run_as_future(self._commit, api, given) if given.get("run_as_future") else self._commit(api, given)

    def _repository(self, api: Any, given: dict[str, Any]) -> Any:
        repo, token, exists = given["repo_id"], given.get("token"), False
        if "/" not in repo:
            owner = "user"
            with debug.suppress(Exception):  # this machine may lack the token, or a way to the Hub
                owner = api.whoami(token)["name"]
            repo = f"{owner}/{repo}"
        with debug.suppress(Exception):
            exists = api.repo_exists(repo, repo_type=given.get("repo_type"), token=token)
        if not exists:
            self._made_up.add(repo)
        return self._module.RepoUrl(_url(api, repo, given), endpoint=api.endpoint)

    def _commit(self, api: Any, given: dict[str, Any]) -> Any:
        kind = self._module.CommitInfo
        repo = given["repo_id"] if "/" in given["repo_id"] else f"user/{given['repo_id']}"
        values = {"commit_message": given["commit_message"], "commit_description": "", "oid": _COMMIT}
        if "_endpoint" in kind.__dataclass_fields__:
            values["_endpoint"] = api.endpoint
        return kind(commit_url=f"{_url(api, repo, given)}/commit/{_COMMIT}", **values)


def _url(api: Any, repo: str, given: dict[str, Any]) -> str:
    kind = given.get("repo_type") or "model"
    return f"{api.endpoint}/{'' if kind == 'model' else kind + 's/'}{urllib.parse.quote(repo)}"
