"""Send `open` and the file functions of `os` through a view. `shutil`, `pathlib` and `glob` are built on them."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import glob
import io
import os
import pathlib
import posix
import stat
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.containment.view import Entry, View

# Set on an error that the script would have had without containment too.
GENUINE = "_preflight_is_genuine"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_UNNAMED = getattr(os, "O_TMPFILE", 0)  # only Linux has it
_LONGEST_PATH = 1024  # on macOS


def find(view: View, path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
    """Look up whatever `os` takes for a path: text, bytes, a path object or a descriptor."""
    if isinstance(path, int):
        posix.fstat(path)
        return view.find(_path_of(path), follow=False)
    if not (text := os.fsdecode(path)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if text[0] != "/":
        start = posix.getcwd() if dir_fd is None else _path_of(dir_fd)
        text = f"{start}/{text}"
    entry = view.find(text, follow or text[-1] == "/")
    if text[-1] == "/" and entry.status and not (entry.is_folder or entry.is_link):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    return entry


def install(view: View, temporary_folder: str) -> None:
    calls = _Calls(view)
    wrappers: dict[str, stand_ins.Wrapper] = {
        "open": calls.open_descriptor,
        "access": calls.access,
        "listdir": calls.listdir,
        "scandir": calls.scandir,
        "readlink": calls.readlink,
        "rmdir": functools.partial(calls.remove, as_folder=True),
        "truncate": calls.truncate,
        "link": calls.link,
        "symlink": calls.symlink,
        **dict.fromkeys(("stat", "statvfs", "chdir", "getxattr", "listxattr"), calls.read),
        "lstat": functools.partial(calls.read, follow=False),
        **dict.fromkeys(("getcwd", "getcwdb"), calls.getcwd),
        **dict.fromkeys(("mkdir", "mkfifo", "mknod"), calls.create),
        **dict.fromkeys(("remove", "unlink"), calls.remove),
        **dict.fromkeys(("rename", "replace"), calls.rename),
        **dict.fromkeys(("chmod", "chown", "utime", "setxattr", "removexattr"), calls.alter),
        "chflags": calls.alter,
        "lchown": functools.partial(calls.alter, follow=False),
        "fchmod": lambda _, fd, mode: os.chmod(fd, mode),
        "fchown": lambda _, fd, uid, gid: os.chown(fd, uid, gid),
    }
    originals = {getattr(posix, name): call for name, call in wrappers.items() if hasattr(posix, name)}
    pairs = [(original, stand_ins.stand_in(original, call)) for original, call in originals.items()]
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([replacement for original, replacement in pairs if original in able])
    pairs.append((io.open, stand_ins.stand_in(io.open, calls.open_file)))
    stand_ins.replace_everywhere(pairs)
    _replace_in_classes(pairs)
    _move_temporary_files(temporary_folder)


def _replace_in_classes(pairs: list[tuple[Any, Any]]) -> None:
    """Replace the functions that some versions of the standard library keep in classes, and NumPy in a table."""
    by_identity = {id(original): replacement for original, replacement in pairs}
    for owner in (*vars(pathlib).values(), *vars(glob).values(), *vars(tempfile).values()):
        for name, value in list(vars(owner).items()) if isinstance(owner, type) else ():
            if replacement := by_identity.get(id(getattr(value, "__func__", value))):
                setattr(owner, name, replacement)
            elif isinstance(value, types.FunctionType) and value.__defaults__:
                value.__defaults__ = tuple(by_identity.get(id(each), each) for each in value.__defaults__)
    if openers := getattr(sys.modules.get("numpy.lib._datasource"), "_file_openers", None):
        openers._file_openers[None] = open


def _move_temporary_files(folder: str) -> None:
    """Have `tempfile` make its files where compiled code can use them too, and leave `gettempdir` as it is."""
    usual = tempfile.gettempdir()

    def choose(original: Any, *args: Any) -> Any:
        prefix, suffix, parent, kind = original(*args)
        return prefix, suffix, _like(parent, folder) if os.fsdecode(parent) == usual else parent, kind

    stand_ins.wrap_on_import("tempfile", {"_sanitize_params": choose})


class _Naming:
    """Makes an error name the paths that the script gave."""

    def __init__(self, *paths: Any) -> None:
        self._paths = paths

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        if isinstance(error, OSError):
            for attribute, path in zip(("filename", "filename2"), self._paths, strict=False):
                setattr(error, attribute, path if isinstance(path, int) else os.fspath(path))
            setattr(error, GENUINE, error.errno not in (errno.EBUSY, errno.EXDEV))


class _Calls:
    """Each method takes the real function, and then that function's arguments under their own names."""

    def __init__(self, view: View) -> None:
        self._view = view

    def open_file(self, real: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # With an opener, the file's `name` is still the script's. One of the script's own goes through `os.open`.
        if not isinstance(file, int) and kwargs.get("opener") is None and len(args) < 6:
            kwargs["opener"] = self._opener
        return real(file, mode, *args, **kwargs)

    def _opener(self, path: Any, flags: int) -> int:
        return self.open_descriptor(posix.open, path, flags, 0o666)

    def open_descriptor(self, real: Any, /, path: Any, flags: int, mode: int = 0o777, dir_fd: int | None = None) -> int:
        view = self._view
        with _Naming(path):
            if not flags & _WRITING and view.is_untouched():
                return int(real(path, flags, mode, dir_fd=dir_fd))
            is_exclusive = flags & _EXCLUSIVE == _EXCLUSIVE
            entry = find(view, path, dir_fd, follow=not (is_exclusive or flags & os.O_NOFOLLOW))
            if is_exclusive:
                actual = view.to_create(entry)
            elif _UNNAMED and flags & _UNNAMED == _UNNAMED:
                actual = view.to_alter(entry)
            elif flags & _WRITING and (entry.status or flags & os.O_CREAT):
                actual = view.to_write(entry, with_content=not flags & os.O_TRUNC)
            else:
                actual = entry.actual
            return int(real(actual, flags, mode))

    def read(self, real: Any, /, path: Any = ".", *args: Any, follow: bool = True, **kwargs: Any) -> Any:
        with _Naming(path := "." if path is None else path):
            if isinstance(path, int) or self._view.is_untouched():
                return real(path, *args, **kwargs)
            entry = find(self._view, path, kwargs.pop("dir_fd", None), kwargs.get("follow_symlinks", follow))
            return real(entry.actual, *args, **kwargs)

    def access(self, real: Any, /, path: Any, mode: int, **kwargs: Any) -> bool:
        try:
            return bool(self.read(real, path, mode, **kwargs))
        except OSError:
            return False

    def readlink(self, real: Any, /, path: Any, **kwargs: Any) -> Any:
        return _like(path, os.fsdecode(self.read(real, path, follow=False, **kwargs)))

    def getcwd(self, real: Any, /) -> Any:
        return _like(actual := real(), self._view.as_known(os.fsdecode(actual)))

    def listdir(self, real: Any, /, path: Any = None) -> list[Any]:
        with _Naming(path := "." if path is None else path):
            return [_like(path, name) for name in self._view.names_in(find(self._view, path))]

    def scandir(self, real: Any, /, path: Any = None) -> Any:
        with _Naming(path := "." if path is None else path):
            folder = find(self._view, path)
            if folder.status and not folder.has_copy:
                with contextlib.suppress(FileNotFoundError):  # the way there is through the layer
                    if os.path.samestat(posix.stat(path), folder.status):
                        return real(path)
            return _Listing(path, folder.path, self._view.names_in(folder))

    def create(self, real: Any, /, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        with _Naming(path):
            real(self._view.to_create(find(self._view, path, dir_fd, follow=False)), *args, **kwargs)

    def alter(self, real: Any, /, path: Any, *args: Any, follow: bool = True, **kwargs: Any) -> None:
        with _Naming(path):
            if isinstance(path, int) and not _is_named_file(path):
                real(path, *args, **kwargs)
                return
            entry = find(self._view, path, kwargs.pop("dir_fd", None), kwargs.get("follow_symlinks", follow))
            real(self._view.to_alter(entry), *args, **kwargs)

    def truncate(self, real: Any, /, path: Any, length: int) -> None:
        with _Naming(path):
            real(path if isinstance(path, int) else self._view.to_write(find(self._view, path)), length)

    def remove(self, real: Any, /, path: Any, *, dir_fd: int | None = None, as_folder: bool = False) -> None:
        with _Naming(path):
            self._view.remove(find(self._view, path, dir_fd, follow=False), as_folder)

    def rename(self, real: Any, /, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        view = self._view
        with _Naming(src, dst):
            view.rename(find(view, src, src_dir_fd, follow=False), find(view, dst, dst_dir_fd, follow=False))

    def link(
        self, real: Any, /, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **kwargs: Any
    ) -> None:
        view = self._view
        with _Naming(src, dst):
            source = view.to_alter(find(view, src, src_dir_fd, kwargs.get("follow_symlinks", True)))
            real(source, view.to_create(find(view, dst, dst_dir_fd, follow=False)), **kwargs)

    def symlink(
        self, real: Any, /, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        with _Naming(src, dst):
            real(src, self._view.to_create(find(self._view, dst, dir_fd, follow=False)))


class _Listing:
    """What `os.scandir` gives for a folder that has changed."""

    def __init__(self, given: Any, folder: str, names: list[str]) -> None:
        self._entries = (_ListedEntry(given, folder, name) for name in names)

    def __iter__(self) -> Iterator[_ListedEntry]:
        return self

    def __next__(self) -> _ListedEntry:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _ListedEntry:
    """Behaves as an `os.DirEntry`, which Python code cannot make."""

    def __init__(self, given: Any, folder: str, name: str) -> None:
        self.name = _like(given, name)
        self.path = self.name if isinstance(given, int) else os.path.join(given, self.name)
        self._absolute = os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False


def _like(given: Any, text: str) -> Any:
    """Return text as bytes if the script's own path was bytes."""
    return os.fsencode(text) if not isinstance(given, int) and isinstance(os.fspath(given), bytes) else text


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_LONGEST_PATH)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def _is_named_file(descriptor: int) -> bool:
    status = posix.fstat(descriptor)
    return status.st_nlink > 0 and (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
