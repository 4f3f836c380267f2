"""Answers for the uploads of S3 and Google Cloud Storage, whose clients go on with what the server says."""

from __future__ import annotations

import re

from preflight._system.containment.outbound.messages import Answer, Request

_STARTED = b"<InitiateMultipartUploadResult><UploadId>preflight</UploadId></InitiateMultipartUploadResult>"
_GOOGLES_UPLOAD = re.compile(r"/upload/storage/v1/b/([^/]+)/o")


def answer(request: Request) -> Answer | None:
    if request.only_reads:
        return None
    if bucket := _GOOGLES_UPLOAD.fullmatch(request.url.path):
        stored = Answer.of_json({"bucket": bucket[1], "name": request.fields.get("name", "preflight")})
        return Answer(stored.body, headers=stored.headers | {"Location": request.url.geturl()})
    if "x-amz-content-sha256" not in request.headers:
        return None
    if request.method != "POST":
        return Answer(headers={"ETag": '"preflight"'})
    return Answer(_STARTED if request.url.query.startswith("uploads") else b"<Result></Result>")
