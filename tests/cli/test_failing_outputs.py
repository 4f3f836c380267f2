"""One output that cannot be written costs neither the others nor the verdict."""

import os
import subprocess
import sys

import pytest
from support import cli, write


@pytest.fixture
def job(tmp_path):
    rows = "def rows():\n    return [float(index) for index in range(20)]"
    return write(tmp_path, pipeline_py=rows, job_yaml="dataset: {_target_: pipeline.py:rows}")


@pytest.mark.heavy
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_for_one_file_loses_no_other(job, tmp_path):
    done = cli("run", job, "--json", "/dev/full", "--html", tmp_path / "page.html")
    assert done.returncode == 2 and "--json /dev/full: cannot write there" in done.stderr
    assert done.stdout.startswith("GO") and "GO" in (tmp_path / "page.html").read_text()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("overrides", "status"), [((), 0), (("dataset._target_=json.loads", "dataset.s=broken"), 1)], ids=["go", "no-go"]
)
def test_the_exit_code_is_the_verdicts_when_nobody_reads_stdout(job, overrides, status):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "wb") as stdout:
        command = [sys.executable, "-m", "preflight", "run", job, *overrides]
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, timeout=200)
    assert done.returncode == status and b"BrokenPipe" not in done.stderr
