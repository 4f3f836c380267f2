"""An ordinary user, on a kernel that refuses Landlock, namespaces and seccomp's listeners."""

import json
import shutil
import subprocess
import sysconfig

import pytest
from contained import WITHOUT_THE_KERNEL
from scripts import STEPS, loop

EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME"};
PyMODINIT_FUNC PyInit_NAME(void) { BODY; return PyModule_Create(&module); }
"""


@pytest.fixture
def world(new_world):
    return new_world("python")


def test_auto_falls_back_and_a_method_that_was_asked_for_does_not(new_world):
    world = new_world("auto")
    assert world.run_unseen("result = containment.method", before=WITHOUT_THE_KERNEL)["result"] == "python"
    world.method = "redirect"
    refusal = world.run("Path('ran').touch()", before=WITHOUT_THE_KERNEL)["refused"]
    assert "no Landlock" in refusal and not (world.job / "ran").exists()


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run(['cp', 'best.pt', 'copy.pt'], check=True)",
        "subprocess.run('cat best.pt | tee copy.pt', shell=True)",
        "os.system('cat best.pt > copy.pt')",
        "os.system('X=1 cp best.pt copy.pt')",
        "subprocess.run(['env', 'cp', 'best.pt', 'copy.pt'])",
        "subprocess.run(['/usr/bin/git', 'init', 'copy.pt'])",
        "os.spawnlp(os.P_WAIT, 'cp', 'cp', 'best.pt', 'copy.pt')",
        "subprocess.run([sys.executable, '-I', '-c', 'open(\"copy.pt\", \"w\")'])",
        "subprocess.run([sys.executable, '-c', 'open(\"copy.pt\", \"w\")'], env={})",
    ],
)
def test_a_program_that_may_write_is_not_started_and_not_blamed(world, start):
    world.put({"best.pt": "real"})
    answer = world.run_unseen(f"{start}\nresult = blame_for(open, 'copy.pt')")
    assert "checks.writes: allow" in answer["result"] and len(answer["held"]) == 1


def test_programs_that_only_read_run(world):
    world.put({"notes.txt": "a\nb\n"})
    answer = world.run_unseen("result = subprocess.getoutput('cat notes.txt 2>/dev/null | wc -l')")
    assert (answer["result"].strip(), answer["held"]) == ("2", [])


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_unknown_extension_is_loaded_only_if_it_cannot_write(world):
    for name, body in {"writer": 'fopen("best.pt", "w")', "adder": ""}.items():
        source, include = EXTENSION.replace("NAME", name).replace("BODY", body), sysconfig.get_path("include")
        command = ["cc", "-shared", "-fPIC", f"-I{include}", "-xc", "-", "-o", world.job / f"{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)
    world.put({"best.pt": "real"})
    answer = world.run_unseen("""
        import adder, ctypes
        result = [blame_for(__import__, "writer"), blame_for(lambda: ctypes.CDLL(None).fopen(b"best.pt", b"w"))]
    """)
    assert all("checks.writes: allow" in blame for blame in answer["result"])


def test_compiled_writers_of_known_libraries_are_redirected_or_refused(world):
    for library in ("pandas", "pyarrow", "lmdb"):
        pytest.importorskip(library)
    answer = world.run_unseen("""
        import lmdb, pandas, pyarrow.dataset, pyarrow.feather, pyarrow.parquet, shelve, socket

        frame = pandas.DataFrame({"x": [1, 2]})
        frame.to_parquet("a.parquet"), frame.to_feather("a.feather")
        pyarrow.parquet.write_table(table := pyarrow.table(frame), "b.parquet")
        assert pandas.read_parquet("a.parquet").equals(frame) and pyarrow.parquet.read_table("b.parquet") == table
        with shelve.open("shelf") as shelf:
            shelf["a"] = 1
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
            listener.bind("own.sock"), listener.listen(), client.connect("own.sock")
        result = [blame_for(lmdb.open, "db"), blame_for(pyarrow.dataset.write_dataset, table, "parts", format="csv")]
    """)
    assert all("checks.writes: allow" in blame for blame in answer["result"])


@pytest.mark.heavy
def test_a_whole_check_runs(world):
    save = 'os.makedirs("runs", exist_ok=True); torch.save(model.state_dict(), "runs/last.pt")'
    world.put({"train.py": loop("shuffle=True", "shuffle=True, num_workers=1", validated=save)})
    before, report = world.state(), world.scratch / "report.json"
    command = WITHOUT_THE_KERNEL + "from preflight._cli.main import main; main()"
    with world.start(command, "run", "--json", str(report), "train.py") as process:
        output = process.communicate(timeout=200)
    script = json.loads(report.read_text())["script"]
    assert (process.returncode, script["steps"], script["contained_by"]) == (0, STEPS, "python"), output
    assert (script["held_uploads"], script["written_files"]) == ([], 1) and world.state() == before
