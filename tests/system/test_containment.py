"""What every method promises: the script sees its own changes, and nobody else does."""

import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest


def test_writes_read_back_and_the_originals_stay(world):
    world.put({"best.pt": "weeks of training", "log.txt": "old\n", "notes.txt": "mine"})
    answer = world.run_unseen("""
        assert containment.method == mode
        Path("best.pt").write_text("three steps")
        with open("log.txt", "a") as log:
            log.write("new\\n")
            assert log.name == "log.txt"
        os.makedirs("runs/1")
        Path("runs/1/last.pt").write_bytes(bytes(100))
        open("notes.txt", "r+").close()
        os.chmod("notes.txt", 0o600)

        assert Path("best.pt").read_text() == "three steps" and Path("log.txt").read_text() == "old\\nnew\\n"
        assert sorted(os.listdir()) == ["best.pt", "log.txt", "notes.txt", "runs"]
        assert sorted(glob.glob("**/*.pt", recursive=True)) == ["best.pt", "runs/1/last.pt"]
        assert sorted(map(str, Path().rglob("*.pt"))) == ["best.pt", "runs/1/last.pt"]
        assert [files for _, _, files in os.walk("runs")] == [[], ["last.pt"]]
        assert os.stat("notes.txt").st_mode & 0o777 == 0o600
    """)
    assert answer["writes"] == {"best.pt": 11, "log.txt": 8, "runs/1/last.pt": 100}


def test_deletions_and_renames(world):
    world.put({"a.pt": "a", "b.pt": "b", "c.pt": "c", "runs/old/x.pt": "x", "logs/deep/y.txt": "y"})
    answer = world.run_unseen("""
        os.remove("a.pt")
        os.rename("b.pt", "renamed.pt")
        Path("c.tmp").write_text("new c")
        os.replace("c.tmp", "c.pt")
        shutil.rmtree("runs")
        assert not os.path.exists("runs/old/x.pt")
        os.mkdir("runs")
        shutil.move("logs", "archive")

        assert sorted(os.listdir()) == ["archive", "c.pt", "renamed.pt", "runs"] and os.listdir("runs") == []
        assert [Path(name).read_text() for name in ("renamed.pt", "c.pt", "archive/deep/y.txt")] == ["b", "new c", "y"]
        assert blame_for(open, "a.pt") is None
    """)
    assert answer["writes"]["c.pt"] == 5 and "a.pt" not in answer["writes"]


def test_symbolic_links(world):
    world.put({"../elsewhere/best.pt": "real", "out": world.elsewhere, "best.pt": Path("../elsewhere/best.pt")})
    answer = world.run_unseen("""
        Path("best.pt").write_text("through")
        assert Path("out/best.pt").read_text() == "through" and os.path.islink("best.pt")
        Path("out/new.pt").write_text("new")
        os.symlink("out/new.pt", "latest.pt")
        assert Path("latest.pt").read_text() == "new"
        assert os.path.realpath("latest.pt") == os.environ["ELSEWHERE"] + "/new.pt"
        os.remove("out")
        assert not os.path.exists("latest.pt") and os.path.exists("../elsewhere/new.pt")
    """)
    assert answer["writes"] == {f"{world.elsewhere}/best.pt": 7, f"{world.elsewhere}/new.pt": 3}


def test_absolute_paths_outside_the_jobs_folder(world):
    world.put({"../elsewhere/results.csv": "real", "../elsewhere/gone.csv": "real"})
    answer = world.run_unseen("""
        elsewhere = Path(os.environ["ELSEWHERE"])
        (elsewhere / "results.csv").write_text("1")
        (elsewhere / "gone.csv").unlink()
        (Path.home() / "notes").write_text("22")
        with tempfile.NamedTemporaryFile(delete=False) as temporary:
            temporary.write(b"4444")
        shutil.copy(temporary.name, elsewhere / "copy")
        tempfile.NamedTemporaryFile(dir=elsewhere).close()
        assert sorted(os.listdir(elsewhere)) == ["copy", "results.csv"]
    """)
    expected = {world.elsewhere / "results.csv": 1, world.home / "notes": 2, world.elsewhere / "copy": 4}
    assert answer["writes"] == {str(path): size for path, size in expected.items()}


def test_a_new_folder_as_the_working_directory(world):
    world.put({"data.txt": "data"})
    answer = world.run_unseen("""
        job = os.getcwd()
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        assert os.getcwd() == job + "/outputs/today"
        Path("copy.txt").write_text(Path("../../data.txt").read_text())
    """)
    assert answer["writes"] == {"outputs/today/copy.txt": 4}


def test_a_module_that_the_script_wrote_is_imported(world):
    answer = world.run_unseen("""
        import importlib
        os.mkdir("generated")
        Path("generated/__init__.py").write_text("")
        Path("generated/settings.py").write_text("RATE = 3")
        importlib.invalidate_caches()
        from generated.settings import RATE as result
    """)
    assert answer["result"] == 3


def test_native_writers(world):
    for library in ("h5py", "safetensors"):
        pytest.importorskip(library)
    names = ["model.pt", "model.safetensors", "array.npy", "image.png", "data.h5"]
    world.put(dict.fromkeys(names, "real"))
    answer = world.run_unseen("""
        import sqlite3
        import cv2, h5py, numpy as np, safetensors.torch, torch

        values = np.arange(12, dtype=np.uint8).reshape(3, 4)
        os.mkdir("new")
        for folder in (".", "new"):
            torch.save(torch.tensor(values), f"{folder}/model.pt")
            safetensors.torch.save_file({"x": torch.tensor(values)}, f"{folder}/model.safetensors")
            np.save(f"{folder}/array.npy", values)
            assert cv2.imwrite(f"{folder}/image.png", values)
            with h5py.File(f"{folder}/data.h5", "w") as file:
                file["x"] = values
            with sqlite3.connect(f"{folder}/runs.db") as database:
                database.execute("create table runs as select 7")
            with h5py.File(f"{folder}/data.h5") as file:
                read = [
                    file["x"][:],
                    torch.load(f"{folder}/model.pt", mmap=True).numpy(),
                    safetensors.torch.load_file(f"{folder}/model.safetensors")["x"].numpy(),
                    np.load(f"{folder}/array.npy", mmap_mode="r"),
                    cv2.imread(f"{folder}/image.png", cv2.IMREAD_GRAYSCALE),
                ]
            assert all((each == values).all() for each in read)
            assert sqlite3.connect(f"{folder}/runs.db").execute("select * from runs").fetchall() == [(7,)]

        assert blame_for(torch.save, 1, "missing/model.pt") is None
        assert blame_for(h5py.File, "missing/data.h5", "w") is None
        assert blame_for(sqlite3.connect, "missing/runs.db") is None
        assert sum(torch.utils.data.DataLoader(range(8), num_workers=1)) == 28
    """)
    assert set(answer["writes"]) == {folder + name for folder in ("", "new/") for name in (*names, "runs.db")}


def test_forks_and_python_subprocesses_share_the_view(world):
    world.put({"log.txt": "real "})
    answer = world.run_unseen("""
        if (pid := os.fork()) == 0:
            with open("log.txt", "a") as log:
                log.write("fork ")
            os._exit(0)
        os.waitpid(pid, 0)
        Path("child.py").write_text("open('log.txt', 'a').write('child')")
        subprocess.run([sys.executable, "child.py"], check=True)
        result = Path("log.txt").read_text()
    """)
    assert answer["result"] == "real fork child"


def test_other_programs_change_nothing(world):
    world.put({"best.pt": "real", "runs/last.pt": "real"})
    answer = world.run_unseen("""
        os.system("echo new > best.pt; rm -rf runs; mkdir made; echo new > $ELSEWHERE/new")
        result = [Path("best.pt").read_text(), sorted(os.listdir())]
    """)
    refused, overlaid = ["real", ["best.pt", "runs"]], ["new\n", ["best.pt", "made"]]
    assert answer["result"] == (overlaid if world.method == "overlay" else refused)


@pytest.mark.parametrize("method", ["overlay", "redirect"])
def test_the_usual_shell_commands_of_a_script_work(new_world, method):
    world = new_world(method)
    world.put({"train.py": "code"})
    answer = world.run_unseen("""
        assert os.system("mkdir -p runs/1") == 0
        subprocess.run(["cp", "train.py", "runs/1/"], check=True)
        result = subprocess.check_output(["cat", "runs/1/train.py"], text=True)
    """)
    assert answer["result"] == "code" and answer["writes"] == {"runs/1/train.py": 4}


def test_a_layer_is_seen_by_its_next_user_and_by_no_other(world):
    world.put({"old.pt": "old"})
    world.run_unseen("os.mkdir('runs'); Path('runs/last.pt').write_text('step 9'); os.remove('old.pt')")
    look = "result = {name: Path(name).read_text() for name in glob.glob('**/*.pt', recursive=True)}"
    assert world.run_unseen(look)["result"] == {"runs/last.pt": "step 9"}
    assert world.run_unseen(look, layer="second")["result"] == {"old.pt": "old"}


def test_the_space_used_is_measured_against_a_bound(world):
    used, limit = world.run_unseen("""
        Path("large").write_bytes(bytes(8 * 2**20))
        result = containment.used_bytes(), containment.limit_bytes
    """)["result"]
    disk = os.statvfs(world.scratch)
    assert 8 * 2**20 <= used < 12 * 2**20
    assert 0 < limit <= min(64 * 2**30, disk.f_blocks * disk.f_frsize / 2)


SUPERVISED = """
import os, sys, time
from preflight._system.containment.contain import contain, scratch_space
from preflight._system.containment.keeper import main as keeper

with scratch_space() as scratch:
    lifeline, held = os.pipe()
    if os.fork() == 0:
        os.close(held)
        os.setsid()
        keeper.start(scratch, [], [], lifeline)
        contain(sys.argv[1], scratch, "first")
        os.remove("old.pt")
        os.makedirs("locked/inner")
        os.chmod("locked", 0)
        with open("best.pt", "w") as file:
            print("half", file=file, flush=True)
            print(scratch, flush=True)
            time.sleep(float(sys.argv[2]))
        os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize("is_killed", [False, True], ids=["finished", "killed"])
def test_the_scratch_space_goes_however_the_run_ends(world, is_killed):
    world.put({"best.pt": "real", "old.pt": "real"})
    before = world.state()
    with world.start(SUPERVISED, world.method, "60" if is_killed else "0", start_new_session=True) as process:
        scratch = process.stdout.readline().strip()
        assert scratch, process.stderr.read()
        if is_killed:
            existed = os.path.isdir(scratch)
            os.killpg(process.pid, signal.SIGKILL)
            assert existed
    deadline = time.monotonic() + 20 * is_killed
    while os.path.exists(scratch) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not os.path.exists(scratch) and world.state() == before


def test_auto_picks_a_method_that_contains(new_world):
    world = new_world("redirect")
    world.method = "auto"
    answer = world.run_unseen("Path('best.pt').write_text('new'); result = containment.method")
    assert answer["result"] in ("overlay", "redirect") and answer["writes"] == {"best.pt": 3}


NO_NAMESPACES = """
from preflight._system.containment import mounts

def refuse():
    raise PermissionError(1, "Operation not permitted", "a user namespace")

mounts.enter_namespace = refuse
"""


def test_auto_redirects_where_namespaces_are_refused(new_world):
    world = new_world("redirect")
    world.method = "auto"
    assert world.run_unseen("result = containment.method", before=NO_NAMESPACES)["result"] == "redirect"


def test_shared_memory_is_seen_and_left_as_it_was(world):
    staged = Path(tempfile.mkdtemp(dir="/dev/shm"))
    (staged / "features").write_text("real")
    for path in (staged, staged / "features"):
        os.chown(path, world.job.stat().st_uid, world.job.stat().st_gid)
    try:
        world.run_unseen(f"""
            from multiprocessing import Lock, shared_memory
            assert Path("{staged}/features").read_text() == "real"
            Path("{staged}/features").write_text("made up")
            Path("{staged}/new").write_text("made up")
            assert Path("{staged}/features").read_text() == "made up"
            os.system("cp /etc/passwd {staged}/copy; rm {staged}/features")
            with Lock():
                blocks = [shared_memory.SharedMemory("{staged.name}-block", new, 8) for new in (True, False)]
            blocks[0].buf[0] = 7
            assert blocks[1].buf[0] == 7
        """)
        assert {path.name: path.read_text() for path in staged.iterdir()} == {"features": "real"}
        assert not Path(f"{staged}-block").exists()
    finally:
        shutil.rmtree(staged)


def test_allow_writes_for_real(new_world):
    world = new_world("allow")
    assert world.run("Path('best.pt').write_text('new'); result = containment.method")["result"] == "allow"
    assert (world.job / "best.pt").read_text() == "new"
