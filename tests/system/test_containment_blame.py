"""A failure that containment caused is never the script's, and one of the script's own is never excused."""

import os

import pytest

# `fopen` stands for any compiled library that preflight does not know.
NATIVE_OPEN = """
import ctypes

def native_open(path, mode):
    if not ctypes.CDLL(None, use_errno=True).fopen(path.encode(), mode.encode()):
        raise RuntimeError(f"{path}: {__import__('os').strerror(ctypes.get_errno())}")
"""


def test_the_scripts_own_failures_are_its_own(world):
    world.put({"data/a.txt": "a"})
    blames = world.run_unseen("""
        Path("log.txt").write_text("")
        subprocess.run(["uname", "-a"])
        result = [
            blame_for(int, "x"),
            blame_for(open, "missing/best.pt", "w"),
            blame_for(open, "data", "w"),
            blame_for(os.mkdir, "data"),
            blame_for(os.rmdir, "data"),
            blame_for(subprocess.run, ["false"], check=True),
            blame_for(subprocess.run, [sys.executable, "-c", "1 / 0"], check=True),
        ]
    """)["result"]
    assert blames == [None] * 7


@pytest.mark.parametrize("method", ["overlay", "redirect"])
def test_what_the_user_may_not_write_still_fails(new_world, method):
    world = new_world(method)
    world.put({"locked/best.pt": "real"})
    (world.job / "locked/best.pt").chmod(0o444)
    (world.job / "locked").chmod(0o555)
    script = """
        result = [blame_for(open, f"locked/{name}", "w") for name in ("best.pt", "new.pt")]
        result += [blame_for(os.remove, "locked/best.pt"), blame_for(native_open, "locked/new.pt", "w")]
    """
    assert world.run_unseen(script, before=NATIVE_OPEN)["result"] == [None] * 4


def test_compiled_code_that_cannot_be_redirected(new_world):
    world = new_world("redirect")
    world.put({"best.pt": "real"})
    script = """
        def wrapped():
            try:
                native_open("best.pt", "w")
            except RuntimeError as error:
                raise ValueError("saving failed") from error

        Path("vocab.txt").write_text("words")
        result = [blame_for(wrapped), blame_for(native_open, "vocab.txt", "r"), blame_for(native_open, "no.txt", "r")]
    """
    refused, unseen, missing = world.run_unseen(script, before=NATIVE_OPEN)["result"]
    assert "refuses the writes" in refused and "do not see it" in unseen and missing is None


def test_a_program_that_was_refused_is_blamed_then_and_later(new_world):
    later, at_once = new_world("redirect").run_unseen("""
        os.system("touch labels.txt")
        result = [blame_for(open, "labels.txt"), blame_for(subprocess.run, "echo > a", shell=True, check=True)]
    """)["result"]
    assert "had started touch" in later and "refuses the writes" in at_once


def test_a_full_disk_may_be_the_scratch_space(world):
    assert "scratch space" in world.run_unseen("result = blame_for(Path('/dev/full').write_text, 'x')")["result"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
@pytest.mark.parametrize("method", ["overlay", "auto"])
def test_a_writable_file_of_another_user(new_world, method):
    world = new_world(method if method == "overlay" else "redirect")
    world.method = method
    world.put({"shared.log": "real"})
    os.chown(world.job / "shared.log", 0, 0)
    os.chmod(world.job / "shared.log", 0o666)
    if method == "overlay":
        assert "another user" in world.run_unseen("result = blame_for(open, 'shared.log', 'a')")["result"]
    else:
        assert world.run_unseen("Path('shared.log').write_text('new')")["writes"] == {"shared.log": 3}
