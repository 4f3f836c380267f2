"""A copy-on-write view of the file system, worked out in Python.

`files/` mirrors the root and holds what was written. A mark in `hidden/` says that the real thing at a path, with all
under it, was deleted. Both are on disk, so every process that uses the layer has the same view. The calls here are
`posix`'s, since those of `os` are redirected.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import mmap
import os
import posix
import shutil
import stat
from collections.abc import Sequence
from typing import NamedTuple

from preflight._system.containment.places import SHARED_MEMORY

_MOST_LINKS = 40  # as in the kernel
_MOST_CACHED_FOLDERS = 100_000  # about 50 MB, in each reader
_UNTOUCHED = bytes(8)


class Entry(NamedTuple):
    path: str  # as the script knows it, with no link in it
    actual: str  # where to read it
    status: os.stat_result | None  # None if there is nothing
    has_copy: bool = False  # in the layer. A folder with a copy may show real entries too
    is_hidden: bool = False  # whatever is really at this path does not show
    is_kept: bool = False  # changes are real

    @property
    def is_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)

    @property
    def is_link(self) -> bool:
        return self.status is not None and stat.S_ISLNK(self.status.st_mode)


class View:
    def __init__(self, layer: str, kept: Sequence[str]) -> None:
        """Changes under the `kept` folders are real, but for those in shared memory."""
        self.files = f"{layer}/files"
        self._marks = f"{layer}/hidden"
        self._kept = frozenset(kept)
        for folder in (self.files, self._marks):
            with contextlib.suppress(FileExistsError):
                posix.mkdir(folder)
        # Any process that changes the layer's structure changes these bytes, and so empties the others' caches.
        shared = posix.open(f"{layer}/stamp", os.O_RDWR | os.O_CREAT, 0o600)
        posix.ftruncate(shared, len(_UNTOUCHED))
        self._stamp = mmap.mmap(shared, len(_UNTOUCHED))
        posix.close(shared)
        self._folders: dict[str, Entry] = {}
        self._cached_at = _UNTOUCHED

    def __reduce__(self) -> tuple[type[View], tuple[str, list[str]]]:
        return View, (os.path.dirname(self.files), list(self._kept))

    def is_untouched(self) -> bool:
        return self._stamp[:] == _UNTOUCHED

    def as_known(self, actual: str) -> str:
        """Return the path by which the script knows something that may be in the layer."""
        if actual.startswith(self.files) and actual[len(self.files) : len(self.files) + 1] in ("", "/"):
            return actual[len(self.files) :] or "/"
        return actual

    def find(self, path: str, follow: bool = True) -> Entry:
        """Look up an absolute path. Raise as the kernel would if the way to it is broken."""
        if (stamp := self._stamp[:]) != self._cached_at or len(self._folders) > _MOST_CACHED_FOLDERS:
            self._folders, self._cached_at = {}, stamp
        return self._find(self.as_known(path), follow, _MOST_LINKS)

    def names_in(self, folder: Entry) -> list[str]:
        names = posix.listdir(folder.actual)
        if folder.actual != folder.path or not folder.has_copy:
            return names
        if marks := set(posix.listdir(self._marks)):
            names = [name for name in names if _digest(os.path.join(folder.path, name)) not in marks]
        return list(dict.fromkeys([*names, *posix.listdir(self.files + folder.path)]))

    def to_write(self, entry: Entry, with_content: bool = True) -> str:
        """Return where to write a file, which need not exist."""
        if entry.status is None:
            return self.to_create(entry)
        if entry.is_kept or entry.actual != entry.path or not stat.S_ISREG(entry.status.st_mode):
            return entry.actual
        _require(entry.actual, os.W_OK)
        return self._copy_up(entry, with_content)

    def to_create(self, entry: Entry) -> str:
        """Return where to make something new."""
        if entry.status is not None:
            raise _error(errno.EEXIST)
        if entry.is_kept:
            return entry.path
        self._open_parent(entry)
        return self.files + entry.path

    def to_alter(self, entry: Entry) -> str:
        """Return where to change the mode, owner or times of something, or to link to it."""
        if entry.status is None:
            raise _error(errno.ENOENT)
        if entry.is_kept:
            return entry.path
        return self.files + entry.path if entry.has_copy else self._copy_up(entry)

    def remove(self, entry: Entry, as_folder: bool) -> None:
        self._check_removal(entry, as_folder)
        if entry.is_kept or entry.has_copy:
            (posix.rmdir if as_folder else posix.unlink)(entry.path if entry.is_kept else self.files + entry.path)
        self._hide(entry)

    def rename(self, source: Entry, target: Entry) -> None:
        if source.status is None:
            raise _error(errno.ENOENT)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + "/"):
            raise _error(errno.EINVAL)
        self._open_parent(source)
        if target.status is None:
            self._open_parent(target)
        else:
            self._check_removal(target, source.is_folder)
        origin = source.path if source.is_kept else self.copy_all_up(source)
        destination = target.path if target.is_kept else self.files + target.path
        try:
            posix.rename(origin, destination)
        except OSError as error:
            # The layer may be on another disk than a kept folder.
            if error.errno != errno.EXDEV or (source.is_kept and target.is_kept):
                raise
            _move_by_copying(origin, destination)
        self._hide(source)
        self._hide(target)

    def copy_all_up(self, entry: Entry) -> str:
        """Return a place in the layer that holds all of a file or folder."""
        if entry.actual == entry.path:
            self._copy_up(entry)
            for name in self.names_in(entry) if entry.is_folder else ():
                self.copy_all_up(self._child(entry, name))
        return self.files + entry.path

    def refresh(self) -> None:
        """Take note that files of the layer may now really exist too."""
        if not self.is_untouched():
            self.note_change()

    def note_change(self) -> None:
        self._stamp[:] = os.urandom(len(_UNTOUCHED))

    def _find(self, path: str, follow: bool, links_left: int) -> Entry:
        if not (path := path.rstrip("/")):
            return Entry("/", "/", posix.lstat("/"), has_copy=True, is_kept="/" in self._kept)
        above, _, name = path.rpartition("/")
        parent = self._folder(above, links_left)
        if name == ".":
            return parent
        if name == "..":
            return self._folder(os.path.dirname(parent.path), links_left)
        entry = self._child(parent, name)
        # Only the kernel can follow the links in /proc.
        if not (follow and entry.is_link) or entry.path.startswith("/proc/"):
            return entry
        if not links_left:
            raise _error(errno.ELOOP)
        return self._find(os.path.join(parent.path, posix.readlink(entry.actual)), True, links_left - 1)

    def _folder(self, path: str, links_left: int = _MOST_LINKS) -> Entry:
        folders = self._folders
        if (folder := folders.get(path)) is None:
            folder = self._find(path, True, links_left)
            if not folder.is_folder and not folder.is_link:
                raise _error(errno.ENOTDIR if folder.status else errno.ENOENT)
            if not folder.is_kept:  # where compiled code may change things unseen
                folders[path] = folder
        return folder

    def _child(self, parent: Entry, name: str) -> Entry:
        path = f"{parent.path.rstrip('/')}/{name}"
        if (parent.is_kept and path != SHARED_MEMORY) or path in self._kept:
            return Entry(path, path, _status(path), is_kept=True)
        if not parent.has_copy and not parent.is_kept:
            return Entry(path, path, _status(path))
        is_hidden = parent.is_hidden or posix.access(f"{self._marks}/{_digest(path)}", os.F_OK)
        real, copy = None if is_hidden else _status(path), _status(self.files + path)
        if real is None:
            return Entry(path, self.files + path, copy, copy is not None, is_hidden=True)
        if copy is None or (stat.S_ISDIR(real.st_mode) and stat.S_ISDIR(copy.st_mode)):
            return Entry(path, path, real, copy is not None)
        return Entry(path, self.files + path, copy, has_copy=True)

    def _check_removal(self, entry: Entry, as_folder: bool) -> None:
        if entry.status is None:
            raise _error(errno.ENOENT)
        parent = self._open_parent(entry)
        if parent.status and parent.status.st_mode & stat.S_ISVTX:
            if os.geteuid() not in (0, parent.status.st_uid, entry.status.st_uid):
                raise _error(errno.EPERM)
        if entry.is_folder != as_folder:
            raise _error(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and self.names_in(entry):
            raise _error(errno.ENOTEMPTY)

    def _open_parent(self, entry: Entry) -> Entry:
        """Check that the user may change the folder that holds an entry, and give that folder a copy."""
        if entry.path in self._kept:
            raise _error(errno.EBUSY)
        parent = self._folder(os.path.dirname(entry.path))
        _require(parent.actual, os.W_OK | os.X_OK)
        if not parent.is_kept:
            self._mirror(parent.path)
        return parent

    def _mirror(self, folder: str) -> None:
        if _status(self.files + folder) is None:
            self._mirror(os.path.dirname(folder))
            with contextlib.suppress(FileExistsError):
                posix.mkdir(self.files + folder)
            self.note_change()
        elif self.is_untouched():
            self.note_change()

    def _copy_up(self, entry: Entry, with_content: bool = True) -> str:
        copy = self.files + entry.path
        self._mirror(entry.path if entry.is_folder else os.path.dirname(entry.path))
        if not entry.is_folder:
            # Other processes must not see half a copy, nor lose what they wrote to theirs.
            draft = f"{self._marks}/draft-{os.urandom(8).hex()}"
            _copy(entry.actual, draft, with_content)
            if _status(copy) is None:
                posix.rename(draft, copy)
            else:
                posix.unlink(draft)
        return copy

    def _hide(self, entry: Entry) -> None:
        if not entry.is_kept and not entry.is_hidden:
            posix.close(posix.open(f"{self._marks}/{_digest(entry.path)}", os.O_WRONLY | os.O_CREAT, 0o600))
        self.note_change()


def _digest(path: str) -> str:
    return hashlib.blake2b(os.fsencode(path), digest_size=16).hexdigest()


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _status(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _require(path: str, rights: int) -> None:
    """Raise what the kernel would if the user lacks these rights. Landlock has no say in `access`."""
    if not posix.access(path, rights):
        raise _error(errno.EROFS if posix.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES)


def _copy(source: str, target: str, with_content: bool = True) -> None:
    """Copy anything but a folder, with its mode and times."""
    status = posix.lstat(source)
    if stat.S_ISLNK(status.st_mode):
        posix.symlink(posix.readlink(source), target)
        return
    if stat.S_ISREG(status.st_mode):
        posix.close(posix.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    else:
        posix.mknod(target, stat.S_IFMT(status.st_mode) | 0o600)
    if with_content and stat.S_ISREG(status.st_mode):
        with open(posix.open(source, os.O_RDONLY), "rb") as old, open(posix.open(target, os.O_WRONLY), "wb") as new:
            shutil.copyfileobj(old, new)
        posix.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    # The copy is ours, so the owner's bits must allow what the group's did.
    posix.chmod(target, stat.S_IMODE(status.st_mode) | (stat.S_IWUSR if posix.access(source, os.W_OK) else 0))


def _move_by_copying(source: str, target: str) -> None:
    if stat.S_ISDIR(posix.lstat(source).st_mode):
        with contextlib.suppress(FileExistsError):
            posix.mkdir(target)
        for name in posix.listdir(source):
            _move_by_copying(f"{source}/{name}", f"{target}/{name}")
        posix.rmdir(source)
    else:
        with contextlib.suppress(FileNotFoundError):
            posix.unlink(target)
        _copy(source, target)
        posix.unlink(source)
