"""Give compiled libraries, which open files for themselves, the paths at which a view really has them."""

from __future__ import annotations

import contextlib
import functools
import os
import posix
import urllib.parse
from collections.abc import Callable
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.containment.file_calls import GENUINE, find
from preflight._system.containment.places import SHARED_MEMORY
from preflight._system.containment.view import View

# SQLite opens for writing even to read. A database above this size is taken for a dataset, and is not copied.
_LARGEST_COPIED_DATABASE = 2**28

# Takes the view, the path, and the call's later arguments by position and by name. Gives the path to use.
Translate = Callable[[View, str, tuple[Any, ...], dict[str, Any]], str]


def install(view: View) -> None:
    def path_at(position: int, keyword: str, translate: Translate) -> stand_ins.Wrapper:
        return _translating(view, position, keyword, translate)

    has_shm = os.path.isdir(SHARED_MEMORY)
    libraries: dict[str, dict[str, stand_ins.Wrapper]] = {
        "torch.serialization": {"save": path_at(1, "f", _overwritten), "load": path_at(0, "f", _read)},
        "torch.jit": {"load": path_at(0, "f", _read), "RecursiveScriptModule.save": path_at(1, "f", _overwritten)},
        "torch.utils.cpp_extension": {"_get_build_directory": functools.partial(_build_folder, view)},
        "torch.profiler.profiler": {"_KinetoProfile.export_chrome_trace": path_at(1, "path", _overwritten)},
        "torchvision.io.image": {
            "write_file": path_at(0, "filename", _overwritten),
            "read_file": path_at(0, "path", _read),
        },
        "torch._C": {"ScriptFunction.save": path_at(1, "filename", _overwritten)},
        "torch.export": {"save": path_at(1, "f", _overwritten), "load": path_at(0, "f", _read)},
        "safetensors": {
            "serialize_file": path_at(1, "filename", _overwritten),
            "safe_open": path_at(0, "filename", _read),
        },
        "tokenizers": {
            "Tokenizer.save": path_at(1, "path", _overwritten),
            "Tokenizer.from_file": path_at(0, "path", _read),
        },
        "cv2": {
            **dict.fromkeys(("imwrite", "VideoWriter"), path_at(0, "filename", _overwritten)),
            "imread": path_at(0, "filename", _read),
        },
        "soundfile": {"SoundFile.__init__": path_at(1, "file", _by_mode)},
        "h5py": {"File.__init__": path_at(1, "name", _by_mode)},
        "pyarrow": {
            **dict.fromkeys(("memory_map", "OSFile"), path_at(0, "path", _by_mode)),
            "output_stream": path_at(0, "source", _overwritten),
            "input_stream": path_at(0, "source", _read),
        },
        "pyarrow.ipc": dict.fromkeys(("new_file", "new_stream"), path_at(0, "sink", _overwritten)),
        "pyarrow.csv": {"write_csv": path_at(1, "output_file", _overwritten)},
        "pyarrow.feather": {"write_feather": path_at(1, "dest", _overwritten)},
        "pyarrow.parquet": {
            "ParquetWriter.__init__": path_at(1, "where", _overwritten),
            "ParquetFile.__init__": path_at(1, "source", _read),
            "read_table": path_at(0, "source", _read),
        },
        "sqlite3": {"connect": functools.partial(_connect, path_at(0, "database", _database))},
        "_posixshmem": {"shm_open": _open_shared_memory, "shm_unlink": _remove_shared_memory} if has_shm else {},
        "socket": dict.fromkeys(("socket.bind", "socket.connect"), functools.partial(_at_a_socket, view)),
        "wandb.sdk.lib.service.service_connection": {
            "ServiceConnection.api_request_async": functools.partial(_by_wandbs_helper, view)
        },
        "lmdb": {"open": _without_lock},
    }
    for module, wrappers in libraries.items():
        stand_ins.wrap_on_import(module, wrappers)


def _translating(view: View, position: int, keyword: str, translate: Translate) -> stand_ins.Wrapper:
    def call(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = args[position] if position < len(args) else kwargs.get(keyword)
        if not isinstance(given, str | bytes | os.PathLike):
            return real(*args, **kwargs)
        path, is_doomed = os.fsdecode(given), False
        try:
            actual = translate(view, path, args[position + 1 :], kwargs)
        except OSError as error:
            # The library is left to fail in its own words, at a path where it fails for the same reason.
            is_deleted = isinstance(error, FileNotFoundError) and posix.access(os.path.dirname(path) or ".", os.F_OK)
            actual, is_doomed = view.files + os.path.abspath(path) if is_deleted else path, True
        if actual != path and position < len(args):
            args = (*args[:position], actual, *args[position + 1 :])
        elif actual != path:
            kwargs[keyword] = actual
        try:
            return real(*args, **kwargs)
        except Exception as error:
            if is_doomed:
                setattr(error, GENUINE, True)
            raise

    return call


def _read(view: View, path: str, *_: Any) -> str:
    if view.is_untouched():
        return path
    entry = find(view, path)
    # The script's own spelling is kept where it will do, since errors repeat it.
    if entry.status is None:
        return entry.actual if posix.access(path, os.F_OK) else path
    with contextlib.suppress(OSError):
        if os.path.samestat(posix.stat(path), entry.status):
            return path
    return entry.actual


def _overwritten(view: View, path: str, *_: Any) -> str:
    return view.to_write(find(view, path), with_content=False)


def _by_mode(view: View, path: str, later: tuple[Any, ...], named: dict[str, Any]) -> str:
    mode = later[0] if later else named.get("mode", "r")
    if mode in ("r", "rb", None):
        return _read(view, path)
    return view.to_write(find(view, path), with_content=mode not in ("w", "wb"))


def _database(view: View, path: str, later: tuple[Any, ...], named: dict[str, Any]) -> str:
    if path.startswith("file:") and named.get("uri"):
        address = urllib.parse.urlsplit(path)
        if "mode=memory" in address.query:
            return path
        translate = _read if "mode=ro" in address.query else _database
        actual = translate(view, urllib.parse.unquote(address.path), (), {})
        return f"file:{urllib.parse.quote(actual, safe='/:')}?{address.query}"
    if path in ("", ":memory:"):
        return path
    entry = find(view, path)
    if entry.status and entry.status.st_size > _LARGEST_COPIED_DATABASE:
        return entry.actual
    if (log := find(view, entry.path + "-wal")).status:
        view.to_write(log)
    return view.to_write(entry)


def _connect(translating: stand_ins.Wrapper, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Open an SQLite database. One that was too large to copy can only be read."""
    connection = translating(real, *args, **kwargs)
    file = urllib.parse.urlsplit(os.fsdecode(args[0] if args else kwargs["database"])).path
    if posix.access(file, os.F_OK) and posix.stat(file).st_size > _LARGEST_COPIED_DATABASE:
        connection.execute("pragma query_only = on")
    return connection


def _at_a_socket(view: View, real: Any, /, sock: Any, address: Any) -> Any:
    """Bind or connect. A socket that the script names by a path is a file like any other."""
    if isinstance(address, str) and address[:1] not in ("", "\0"):
        entry = find(view, address)
        actual = view.to_create(entry) if real.__name__ == "bind" and not entry.status else entry.actual
        address = address if actual == entry.path else actual
    return real(sock, address)


def _by_wandbs_helper(view: View, real: Any, /, connection: Any, request: Any) -> Any:
    if request.WhichOneof("request") == "download_file_request":
        request.download_file_request.path = _overwritten(view, request.download_file_request.path)
    return real(connection, request)


def _build_folder(view: View, real: Any, /, *args: Any, **kwargs: Any) -> str:
    """Give a compiler its own copy of what an extension's earlier build has left."""
    folder = find(view, real(*args, **kwargs))
    return folder.path if folder.is_kept else view.copy_all_up(folder)


def _open_shared_memory(real: Any, /, path: str, flags: int, mode: int = 0o777) -> int:
    return os.open(f"{SHARED_MEMORY}/{path}", flags, mode)


def _remove_shared_memory(real: Any, /, path: str) -> None:
    os.unlink(f"{SHARED_MEMORY}/{path}")


def _without_lock(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Open an LMDB. Even a reader would write to its lock file."""
    return real(*args, **(kwargs | {"lock": False} if kwargs.get("readonly") else kwargs))
