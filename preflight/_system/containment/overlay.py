"""Contain writes with a new root folder, in which each part of the real one is overlaid or else read-only.

The new root starts empty and is filled from the top down, so a part that is missed is absent and never writable.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence

from preflight._core import debug
from preflight._system.containment import mounts
from preflight._system.containment.method import Method, Unavailable
from preflight._system.containment.places import DEVICES, SHARED_MEMORY, is_within

# /run holds the sockets of the GPU driver and the name service, which do not answer through an overlay.
_NEVER_OVERLAID = ("/sys", "/run")
# systemd mounts these on demand on most machines, and no job reads them.
_SYSTEM_AUTOMOUNTS = ("/proc", "/sys", "/boot", "/efi")
# Each entry of a folder that holds a mount costs a mount of its own, at about 0.3 ms.
_MOST_ENTRIES = 1000
# In such a folder a file can be changed only if it was copied beforehand. This covers code, settings and logs.
_LARGEST_COPY = 2**20

_CAUSES = {
    errno.EROFS: "preflight could not overlay that place, and made it read-only",
    errno.EOVERFLOW: "preflight's overlay cannot change what belongs to another user or group",
    errno.EXDEV: "preflight's overlay cannot move or link a file from one of its mounts to another",
    errno.EBUSY: "preflight's overlay has a mount there, which cannot be moved or removed",
}


class Overlay(Method):
    name = "overlay"

    def __init__(self, scratch: str, layer: str, sockets: Sequence[str]) -> None:
        """Move this process into the new root. A fork tries it first, since there is no way back."""
        if sys.platform != "linux":
            raise Unavailable("it needs Linux")
        if failure := _failure_in_a_fork(scratch, sockets):
            raise Unavailable(failure)
        root = _Root(scratch, layer, sockets)
        try:
            root.leave_shared_mounts()
        except OSError as error:
            raise Unavailable(str(error)) from error
        self._real_root = os.open("/", os.O_PATH)
        root.enter()
        self._uppers = root.uppers

    def __getstate__(self) -> tuple[str, dict[str, str]]:
        """Go to a process that this one has started, which is in the same root."""
        return f"/proc/{os.getpid()}/fd/{self._real_root}", self._uppers

    def __setstate__(self, state: tuple[str, dict[str, str]]) -> None:
        self._real_root, self._uppers = os.open(state[0], os.O_PATH), state[1]

    def changes(self) -> dict[str, str]:
        return self._uppers

    def real_stat(self, path: str) -> os.stat_result:
        return os.lstat("." + path, dir_fd=self._real_root)

    def blame(self, error: BaseException) -> str | None:
        number = getattr(error, "errno", None)
        if isinstance(error, OSError) and number == errno.EROFS and isinstance(error.filename, str):
            if not self._is_really_writable(os.path.realpath(error.filename)):
                return None
        said = f"{error} {getattr(error, 'stderr', '')}"
        return next((cause for code, cause in _CAUSES.items() if code == number or os.strerror(code) in said), None)

    def _is_really_writable(self, path: str) -> bool:
        while path != "/" and not os.access("." + path, os.F_OK, dir_fd=self._real_root):
            path = os.path.dirname(path)
        return os.access("." + path, os.W_OK, dir_fd=self._real_root)


def fits_badly() -> bool:
    """Return whether an overlay would refuse this job things that are common in its place."""
    if sys.platform != "linux":
        return True
    job, table = os.getcwd(), mounts.table()
    if any(mount.kind == "autofs" and not is_within(point, _SYSTEM_AUTOMOUNTS) for point, mount in table.items()):
        return True  # what is mounted on demand does not appear in a private namespace
    if mounts.is_privileged():
        return False
    holds_a_mount = any(point != job and is_within(point, [job]) for point in table)
    return holds_a_mount or any(_is_foreign(path) and os.access(path, os.W_OK) for path in (job, *_entries(job)))


class _Root:
    def __init__(self, scratch: str, layer: str, sockets: Sequence[str]) -> None:
        self.uppers: dict[str, str] = {}
        self._scratch, self._layer, self._sockets = scratch, layer, sockets
        self._job = os.getcwd()
        self._mounts = mounts.table()
        # Owners are read now: in a user namespace all but one's own look alike.
        self._behind_others = [] if mounts.is_privileged() else _writable_folders(self._job)
        self._is_unprivileged = False
        self._parts = tempfile.mkdtemp(prefix="mounts-", dir=layer)
        self._root = tempfile.mkdtemp(dir=self._parts)

    def leave_shared_mounts(self) -> None:
        self._is_unprivileged = mounts.enter_namespace()

    def enter(self) -> None:
        self._cover("/")
        if os.path.isdir(SHARED_MEMORY):
            self._cover_shared_memory()
        if not self._is_overlaid(self._job):  # as under /dev/shm or /run
            self._overlay(self._job, self._job)
            self._cover_all(self._mounts_under(self._job))
        for path in self._sockets:  # none answers through an overlay
            if os.path.exists(self._root + path):
                mounts.bind(path, self._root + path)
        mounts.bind(self._scratch, self._root + self._scratch, with_mounts=False)
        os.chroot(self._root)
        os.chdir(self._job)
        if self._is_unprivileged and os.geteuid() != 0:
            mounts.drop_capabilities()

    def check_deletions(self) -> None:
        """Raise unless the scratch space can record that a folder was replaced, which takes extended attributes."""
        lower, upper, work, target = (tempfile.mkdtemp(dir=self._parts) for _ in range(4))
        os.mkdir(f"{lower}/folder")
        mounts.overlay(lower, upper, work, target, self._is_unprivileged)
        os.rmdir(f"{target}/folder")
        os.mkdir(f"{target}/folder")

    def _cover(self, path: str) -> None:
        """Put a path, and all under it, into the new root."""
        if path in DEVICES:
            mounts.bind(path, self._root + path)
        elif path in _NEVER_OVERLAID:
            self._bind_read_only(path)
        elif not self._mount_of(path)[1].is_read_only and os.path.isdir(path) and os.access(path, os.X_OK):
            self._cover_folder(path)
        else:
            self._bind_read_only(path)
            self._cover_all(self._mounts_under(path))

    def _cover_shared_memory(self) -> None:
        """Keep its changes in memory, where a loader's workers need them, with as much room as the real one has."""
        memory, real = tempfile.mkdtemp(dir=self._parts), os.path.realpath(SHARED_MEMORY)
        mounts.tmpfs(memory, max(1, shutil.disk_usage(real).free))
        os.mkdir(work := f"{memory}/work")
        self._mirror(real, upper := f"{memory}/upper")
        try:
            mounts.overlay(real, upper, work, self._root + real, self._is_unprivileged)
        except OSError as error:  # the script then finds it empty
            debug.record(error)
            mounts.bind(upper, self._root + real)

    def _cover_folder(self, path: str) -> None:
        inside = self._mounts_under(path)
        try:
            # The kernel lets only a privileged user overlay a folder that holds a mount.
            if inside and self._is_unprivileged:
                stand_in, inside = self._stand_in_for(path)
                self._overlay(path, stand_in)
            else:
                self._overlay(path, path)
        except OSError as error:
            debug.record(error)
            self._bind_read_only(path)
        self._cover_all(inside)

    def _cover_all(self, paths: list[str]) -> None:
        for path in paths:
            # Not there if it is out of this user's reach, hidden by a later mount, or deleted in this layer.
            if os.path.exists(path) and os.path.exists(self._root + path):
                self._cover(path)

    def _stand_in_for(self, folder: str) -> tuple[str, list[str]]:
        """Return a new folder with the same entries, and those of them that are only placeholders."""
        names = os.listdir(folder)
        if len(names) > _MOST_ENTRIES:
            raise OSError(errno.E2BIG, "too many entries beside a mount", folder)
        stand_in, placeholders = tempfile.mkdtemp(dir=self._parts), []
        for name in names:
            path, copy = os.path.join(folder, name), os.path.join(stand_in, name)
            if os.path.islink(path) or _is_small_and_writable(path):
                shutil.copy2(path, copy, follow_symlinks=False)
                continue
            placeholders.append(path)
            if os.path.isdir(path):
                os.mkdir(copy)
            else:
                os.mknod(copy)
        return stand_in, placeholders

    def _overlay(self, path: str, lower: str) -> None:
        upper = os.path.join(self._layer, "upper-" + hashlib.sha256(os.fsencode(path)).hexdigest()[:16])
        if not os.path.exists(upper):
            self._mirror(path, upper)
        if lower == path:
            self._mirror_ways_in(path, upper)
        mounts.overlay(lower, upper, tempfile.mkdtemp(dir=self._parts), self._root + path, self._is_unprivileged)
        self.uppers[path] = upper

    def _mirror_ways_in(self, top: str, upper: str) -> None:
        """Copy up the folders that lead to where the user may write. The kernel would refuse those of other owners."""
        for folder in self._behind_others:
            if folder != top and is_within(folder, [top]):
                for way in itertools.accumulate(os.path.relpath(folder, top).split("/"), os.path.join):
                    with contextlib.suppress(FileExistsError, NotADirectoryError):  # from an earlier use of the layer
                        self._mirror(os.path.join(top, way), os.path.join(upper, way))

    def _mirror(self, folder: str, copy: str) -> None:
        """Make an empty folder that gives this user the same rights as the real one."""
        real = os.stat(folder)
        mode = stat.S_IMODE(real.st_mode)
        os.mkdir(copy)
        if self._is_unprivileged:
            rights = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(folder, right))
            mode = mode & ~stat.S_IRWXU | rights << 6
        else:
            with contextlib.suppress(OSError):  # root in a container may not know the owner
                os.chown(copy, real.st_uid, real.st_gid)
        os.chmod(copy, mode)

    def _bind_read_only(self, path: str) -> None:
        mounts.bind(path, self._root + path)
        mounts.make_read_only(self._root + path)

    def _mount_of(self, path: str) -> tuple[str, mounts.Mount]:
        point = max((point for point in self._mounts if is_within(path, [point])), key=len, default="/")
        return point, self._mounts.get(point, mounts.Mount("unknown", is_read_only=False))

    def _mounts_under(self, folder: str) -> list[str]:
        """Return the outermost mount points in a folder."""
        inside = [point for point in self._mounts if point != folder and is_within(point, [folder])]
        return [point for point in inside if not is_within(os.path.dirname(point), inside)]

    def _is_overlaid(self, path: str) -> bool:
        """Return whether a path is under an overlay, or needs none since its mount is read-only."""
        point, mount = self._mount_of(path)
        if mount.is_read_only:
            return True
        if is_within(path, (*DEVICES, *_NEVER_OVERLAID)):
            return False
        devices = {os.stat(self._root + top).st_dev for top in self.uppers if is_within(top, [point])}
        return os.stat(self._root + path).st_dev in devices


def _failure_in_a_fork(scratch: str, sockets: Sequence[str]) -> str:
    """Return why a fork could not enter a new root, or nothing if it could."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            root = _Root(scratch, tempfile.mkdtemp(prefix="trial-", dir=scratch), sockets)
            root.leave_shared_mounts()
            root.check_deletions()
            root.enter()
            os.write(writing, b"entered")
        except Exception as error:
            os.write(writing, str(error).encode(errors="replace"))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
        os.waitpid(pid, 0)
    return "" if answer == "entered" else answer or "the process that tried it was killed"


def _writable_folders(job: str) -> list[str]:
    """Return the likely places for output: the job's folders, those that variables name, and those near the root."""
    named = [value for value in (*os.environ.values(), *sys.argv) if value.startswith("/")]
    near_the_root = [
        folder
        for top in _entries("/")
        if not is_within(top, (*DEVICES, *_NEVER_OVERLAID, "/usr")) and not os.path.islink(top)
        for entry in _entries(top)
        if _is_foreign(entry)
        for folder in (entry, os.path.join(entry, os.environ.get("USER", "")))
    ]
    found = set()
    for path in map(os.path.realpath, (job, *_entries(job), *named, *near_the_root)):
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        if os.access(path, os.W_OK):
            found.add(path)
    return sorted(found)


def _entries(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in itertools.islice(entries, _MOST_ENTRIES))


def _is_foreign(path: str) -> bool:
    try:
        found = os.stat(path)
    except OSError:
        return False
    return (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid())


def _is_small_and_writable(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_COPY and os.access(path, os.R_OK | os.W_OK)
