"""Run a script contained, as an ordinary user, among folders made for the test."""

import functools
import json
import os
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
# Not `nobody`, as whom a user namespace shows the files of all other users.
USER = 54321
AS_USER = {"user": USER, "group": USER, "extra_groups": []} if os.geteuid() == 0 else {}
LIBRARIES = os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")])

# The script finds these modules, `containment` and `blame_for` among its globals, and may set `result`.
DRIVER = """
import errno, glob, json, os, pathlib, shutil, subprocess, sys, tempfile
from pathlib import Path
from preflight._system.containment.contain import CannotContain, contain
from preflight._system.containment.keeper import main as keeper

mode, scratch, layer, keep, connect, script = json.loads(sys.argv[1])
keeper.start(scratch, keep, connect)
try:
    containment = contain(mode, scratch, layer)
except CannotContain as error:
    print(json.dumps({"refused": str(error)}))
    sys.exit()

def blame_for(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except Exception as error:
        return containment.blame(error)
    raise AssertionError(f"{action} did not fail on {args}")

result = None
exec(compile(script, "script", "exec"))
writes = {write.path: write.bytes for write in containment.writes()}
print(json.dumps({"result": result, "writes": writes, "held": containment.held_back}))
"""

# Has the kernel refuse Landlock, namespaces and seccomp's listeners, as gVisor and older kernels do.
WITHOUT_THE_KERNEL = """
import ctypes, platform, struct

def _refuse(numbers, load=0x20, jump_if_equal=0x15, give=0x06, enosys=0x50026, allow=0x7FFF0000):
    tests = [each for number in numbers for each in ((jump_if_equal, 0, 1, number), (give, 0, 0, enosys))]
    steps = [(load, 0, 0, 0), *tests, (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0

_refuse([444, 445, 446, *{"x86_64": (272, 317), "aarch64": (97, 277)}[platform.machine()]])
"""


@functools.cache
def users_python():
    """This Python, or the system's of the same version if this one is installed in root's home."""
    for python in (sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info)):
        command = [python, "-c", "import ctypes, preflight, pytest"]
        try:
            tried = subprocess.run(command, env={"PYTHONPATH": LIBRARIES}, cwd="/", capture_output=True, **AS_USER)
        except OSError:
            continue
        if tried.returncode == 0:
            return python
    return None


@functools.cache
def kernels_objection(method, as_root):
    """Asked without preflight's own code, so that a bug in it is a failure and not a skip."""
    if method == "redirect":
        probe = "import ctypes; assert ctypes.CDLL(None).syscall(444, None, 0, 1) > 0, 'no Landlock'"
        command = [sys.executable, "-c", probe]
    elif not shutil.which("unshare"):
        return "there is no `unshare` to ask it with"
    else:
        mount = "mkdir l u w m && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w,userxattr overlay m"
        command = ["unshare", "-m" if as_root else "-rm", "sh", "-c", mount + " && chmod -R u+rwx w"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        who = {} if as_root or method == "redirect" else AS_USER
        tried = subprocess.run(command, cwd=folder, capture_output=True, text=True, **who)
    return (tried.stderr.strip() or "refused").splitlines()[-1] if tried.returncode else None


class World:
    """A job's folder, a home, a temporary folder and one elsewhere, all of one user."""

    def __init__(self, top, method, as_root=False):
        if as_root and os.geteuid() != 0:
            pytest.skip("needs root")
        self.python = sys.executable if as_root else users_python()
        if not self.python:
            pytest.skip("an ordinary user cannot read this Python or its packages")
        if method in ("overlay", "redirect") and (objection := kernels_objection(method, as_root)):
            pytest.skip(f"the kernel refuses {method}: {objection}")
        self.top, self.method, self._who = top, method, {} if as_root else AS_USER
        self.job, self.home, self.elsewhere, self.tmp, self.scratch = folders = [
            top / name for name in ("job", "home", "elsewhere", "tmp", "scratch")
        ]
        for folder in folders:
            folder.mkdir()
        self.environment = {
            "PATH": os.defpath,
            "PYTHONPATH": LIBRARIES,
            "HOME": str(self.home),
            "TMPDIR": str(self.tmp),
            "USER": "tester",
            "PYTHONDONTWRITEBYTECODE": "1",
            "ELSEWHERE": str(self.elsewhere),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        self.put({})

    def put(self, files):
        """Make files, by their paths from the job's folder. A `Path` makes a symbolic link."""
        for name, content in files.items():
            (path := self.job / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_text(textwrap.dedent(content))
        for path in (self.top, *self.top.rglob("*")) if self._who else ():
            os.lchown(path, USER, USER)

    def state(self):
        """All that can be seen of the user's files from outside."""
        found = {}
        for path in (*self.job.rglob("*"), *self.elsewhere.rglob("*"), self.job, self.elsewhere):
            status = path.lstat()
            content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
            found[path] = (status.st_mode, status.st_mtime_ns, content)
        loose = [path for folder in (self.home, self.tmp) for path in folder.rglob("*") if not path.is_dir()]
        return found | dict.fromkeys(loose)

    def start(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [self.python, "-c", *arguments]
        return subprocess.Popen(command, cwd=self.job, env=self.environment, **pipes, **self._who, **options)

    def run(self, script, layer="first", keep=(), connect=(), before=""):
        """The script's `result`, its writes and what was held back."""
        settings = json.dumps([self.method, str(self.scratch), layer, keep, connect, textwrap.dedent(script)])
        before = WITHOUT_THE_KERNEL * (self.method == "python") + textwrap.dedent(before)
        with self.start(before + DRIVER, settings) as process:
            try:
                output, errors = process.communicate(timeout=200)
            finally:
                process.kill()
        assert process.returncode == 0, errors
        return json.loads(output.splitlines()[-1])

    def run_unseen(self, script, **options):
        """As `run`, and nothing may have changed outside."""
        before = self.state()
        answer = self.run(script, **options)
        assert "refused" not in answer, answer
        assert self.state() == before
        return answer
