"""An HTTP request and its answer, whichever client they belong to, and which requests only read."""

from __future__ import annotations

import json
import re
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from preflight._system.containment.keeper.programs import READING_METHODS, SENDS_BY_GET

# These read, whatever their method.
_READING_PATHS = re.compile(
    r"/api/.*/paths-info(/.*)?"  # the Hub's listing of files
    r"|(/v1)?/token|.*/oauth2?/(v[0-9.]+/)?token|/latest/api/token|.*:generateAccessToken"  # a cloud's sign-in
    r"|.*/mlflow/.*/(search|get-latest-versions)"
)
_READING_AWS_ACTION = re.compile(r"(\w+\.|.*\bAction=)(Get|List|Describe|BatchGet|Query|Scan|AssumeRole)", re.S)
# ClearML names its calls so, and makes even those that write with GET.
_CLEARML_CALL = re.compile(r"(/api)?(/v2\.\d+)?/(auth|debug|server|tasks|models|projects|events|queues|users)\.(\w+)")
_GRAPHQL_MUTATION = re.compile(r"(^|\})\s*(mutation|subscription)\b", re.MULTILINE)


@dataclass(frozen=True)
class Request:
    method: str
    url: urllib.parse.SplitResult
    headers: Mapping[str, Any]  # with their names in lower case
    body: bytes  # empty unless it is in memory

    @classmethod
    def of(cls, method: str | bytes, url: Any, headers: Any, body: Any) -> Request:
        lowered = {_text(name).lower(): _text(value) for name, value in dict(headers or {}).items()}
        data = body.encode(errors="replace") if isinstance(body, str) else body if isinstance(body, bytes) else b""
        return cls(_text(method).upper(), urllib.parse.urlsplit(str(url)), lowered, data)

    @property
    def port(self) -> int:
        return self.url.port or (443 if self.url.scheme in ("https", "wss") else 80)

    @property
    def fields(self) -> dict[str, Any]:
        """The values of its query, and of a body that is a JSON object."""
        try:
            body = json.loads(self.body)
        except ValueError:
            body = None
        return dict(urllib.parse.parse_qsl(self.url.query)) | (body if isinstance(body, dict) else {})

    @property
    def only_reads(self) -> bool:
        if call := _CLEARML_CALL.fullmatch(self.url.path):
            return call[4].startswith(("get_", "login", "info"))
        if self.method in READING_METHODS:
            return "upgrade" not in self.headers and not SENDS_BY_GET.search(self.url.geturl())
        if self.url.path.endswith("/graphql"):
            return isinstance(query := self.fields.get("query"), str) and is_a_graphql_query(query)
        if str(self.url.hostname).endswith(".amazonaws.com") and self.url.path in ("", "/"):
            return bool(_READING_AWS_ACTION.match(self.headers.get("x-amz-target") or _text(self.body[:200])))
        return self.method in ("POST", "PUT") and bool(_READING_PATHS.fullmatch(self.url.path))


@dataclass(frozen=True)
class Answer:
    body: bytes = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    what: str = "an upload to"  # a service's name for the request that it stands in for, before the host

    @classmethod
    def of_json(cls, value: Any, status: int = 200, **details: Any) -> Answer:
        return cls(json.dumps(value).encode(), status, {"Content-Type": "application/json"}, **details)

    def on_the_wire(self) -> bytes:
        headers = self.headers | {"Content-Length": str(len(self.body)), "Connection": "close"}
        lines = [f"HTTP/1.1 {self.status} Held back", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + self.body


def is_a_graphql_query(document: str) -> bool:
    return not _GRAPHQL_MUTATION.search(document)


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
