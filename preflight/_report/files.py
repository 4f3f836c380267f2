"""Report files: refused before the work if they cannot be written, and then written whole or not at all."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from preflight._core.errors import ConfigError


def require_writable(path: Path, flag: str) -> None:
    try:
        if path.is_dir():
            raise ConfigError(f"{flag} {path}: this is a folder; give a file name")
        if path.exists() and not os.access(path, os.W_OK):
            raise ConfigError(f"{flag} {path}: the file is read-only")
        if not _is_device(path):
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ConfigError(f"{flag} {path}: cannot write there ({error.strerror})") from None


def write_whole(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if _is_device(path):
        path.write_bytes(data)
        return
    path = path.resolve()
    draft = path.with_name(f".preflight-{os.getpid()}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _is_device(path: Path) -> bool:
    """/dev/stdout or a named pipe must be written to, not replaced."""
    return path.exists() and not path.is_file()
