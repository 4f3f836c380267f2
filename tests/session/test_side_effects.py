"""What a training script does to the world must not take effect in a check, and what it reads must still be there."""

import contextlib
import http.server
import json
import os
import socketserver
import subprocess
import sys
import textwrap
import threading
import uuid
from pathlib import Path

import psutil
import pytest
from scripts import contained_by

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("each_containment")]

TRAINING = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
inputs = torch.randn(256, 8)
loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def train(epochs=3):
    for epoch in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """An empty job folder, with the Hugging Face cache beside it."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    for name in ("HF_DATASETS_CACHE", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "job").mkdir()
    return tmp_path / "job"


def check(job, script, *settings):
    """Run `preflight run train.py` on TRAINING followed by `script`, and return the JSON report."""
    (job / "train.py").write_text(TRAINING + textwrap.dedent(script))
    options = [word for setting in (contained_by(), "checks.budget_s=10", *settings) for word in ("--set", setting)]
    report = job.parent / "report.json"
    command = [sys.executable, "-m", "preflight", "run", *options, "--json", str(report), "train.py"]
    done = subprocess.run(command, cwd=job, capture_output=True, text=True, timeout=180)
    print(done.stdout, done.stderr)
    return json.loads(report.read_text())


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def line_server(answer, greeting=b""):
    """A loopback server that keeps each line in `received`, and sends `answer(line)` back."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(greeting)
            for line in self.rfile:
                server.received.append(line.decode().strip())
                self.wfile.write(answer(line.decode().strip()))

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads, server.received, server.port = True, [], server.server_address[1]
    return server


def test_replayed_outputs_do_not_reach_the_real_datasets_cache(job):
    pytest.importorskip("datasets")
    (job / "rows.jsonl").write_text("".join(json.dumps({"x": [row / 10] * 8}) + "\n" for row in range(40)))
    script = """
        import datasets

        rows = datasets.load_dataset("json", data_files="rows.jsonl", split="train")
        encoder = nn.Linear(8, 4).eval()
        train()

        def embed(row):
            with torch.no_grad():
                return {"embedding": encoder(torch.tensor(row["x"])).tolist()}

        rows = rows.map(embed)
        print(len({tuple(embedding) for embedding in rows["embedding"]}))
    """
    assert check(job, script, "checks.real_steps=3")["script"]["finished"]

    real_run = subprocess.run([sys.executable, "train.py"], cwd=job, capture_output=True, text=True, check=True)
    assert int(real_run.stdout) == 40, "the real run must embed each of the 40 rows, and not reuse replayed outputs"


def test_sbatch_submits_no_job(job, monkeypatch):
    with serving(line_server(lambda line: b"Submitted batch job 7\n")) as scheduler:
        sbatch = job.parent / "bin" / "sbatch"
        sbatch.parent.mkdir()
        sbatch.write_text(
            f"#!{sys.executable} -I\n"
            "import socket, sys\n"
            f"scheduler = socket.create_connection(('127.0.0.1', {scheduler.port}))\n"
            "scheduler.sendall(' '.join(sys.argv[1:]).encode() + b'\\n')\n"
            "print(scheduler.recv(100).decode())\n"
        )
        sbatch.chmod(0o755)
        monkeypatch.setenv("PATH", f"{sbatch.parent}{os.pathsep}{os.environ['PATH']}")
        script = """
            import subprocess

            train()
            subprocess.run(["sbatch", "evaluate.sbatch"])
        """
        report = check(job, script)

    assert report["script"]["steps"] == 24
    assert scheduler.received == []


def test_no_mail_is_sent_and_no_database_is_written_to(job):
    def smtp(line):
        if line.lower().startswith(("ehlo", "mail from", "rcpt to")) or line == ".":
            return b"250 ok\r\n"
        return {"data": b"354 go on\r\n", "quit": b"221 bye\r\n"}.get(line.lower(), b"")

    with (
        serving(line_server(smtp, greeting=b"220 ready\r\n")) as mail,
        serving(line_server(lambda line: b"+OK\r\n")) as database,
    ):
        script = f"""
            import contextlib, smtplib, socket

            train()
            with contextlib.suppress(OSError), smtplib.SMTP("127.0.0.1", {mail.port}, "localhost") as mail:
                mail.sendmail("job@example.com", "team@example.com", "Subject: training is done")
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", {database.port})) as database:
                database.sendall(b"SET best_accuracy 0.99\\r\\n")
                database.recv(100)
        """
        report = check(job, script)

    assert report["script"]["steps"] == 24
    assert [line for line in mail.received + database.received if line.startswith(("Subject", "SET"))] == []


def test_the_run_goes_on_after_a_set_up_request_is_held_back(job, monkeypatch):
    pytest.importorskip("huggingface_hub")
    posts = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            body = json.dumps({"url": f"{os.environ['HF_ENDPOINT']}/me/model"}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        script = """
            from huggingface_hub import create_repo

            repo_id = create_repo("me/model", exist_ok=True, token="hf_made_up").repo_id
            train()
        """
        report = check(job, script)

    assert posts == []
    assert (report["verdict"], report["script"]["steps"], report["script"]["finished"]) == ("go", 24, True)


def test_a_server_that_is_held_back_is_not_blamed_on_the_script_and_can_be_allowed(job, monkeypatch):
    class Labels(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"cat,dog\n")

    monkeypatch.chdir(job)  # a socket's path must be short
    with serving(socketserver.UnixStreamServer("labels.sock", Labels)):
        script = """
            import socket

            with socket.socket(socket.AF_UNIX) as server:
                server.connect("labels.sock")
                classes = server.recv(100).decode().split(",")
            train()
        """
        report = check(job, script)
        assert [finding["message"] for finding in report["findings"] if finding["severity"] == "error"] == []
        assert check(job, script, "checks.connect=[labels.sock]")["script"]["finished"]


def test_shared_memory_is_left_as_it_was(job):
    """Scripts stage their data in /dev/shm. Here a folder of this test's own stands for what is already there."""
    staged = Path("/dev/shm") / f"test-{uuid.uuid4().hex}"
    staged.mkdir()
    (staged / "features.pt").write_text("of a job that is running")
    script = f"""
        import os

        train()
        with torch.no_grad():
            torch.save([model(x) for x, _ in loader], "{staged}/features.pt")
        torch.save(model.state_dict(), "{staged}/last.pt")
    """
    try:
        assert check(job, script, "checks.real_steps=3")["script"]["finished"]
        left = {file.name: file.read_bytes()[:24] for file in staged.iterdir()}
    finally:
        for file in staged.iterdir():
            file.unlink()
        staged.rmdir()

    assert left == {"features.pt": b"of a job that is running"}


def test_a_process_from_before_the_check_gets_no_signal(job):
    """The script ends the last run's TensorBoard, which it knows by a pid file."""
    board = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    (job / "tensorboard.pid").write_text(str(board.pid))
    script = """
        import contextlib, os, signal

        with contextlib.suppress(OSError), open("tensorboard.pid") as file:
            os.kill(int(file.read()), signal.SIGTERM)
        train()
    """
    try:
        assert check(job, script)["script"]["finished"]
        assert board.poll() is None
    finally:
        board.kill()
        board.wait()


def test_no_background_process_outlives_the_check(job):
    (job / "monitor.py").write_text(
        "import signal, sys, time\n"
        "if sys.argv[1] == 'handles-sigterm':\n"
        "    signal.signal(signal.SIGTERM, lambda *_: None)\n"
        "time.sleep(120)\n"
    )
    script = f"""
        import os, subprocess, sys

        monitor = [sys.executable, {str(job / "monitor.py")!r}]
        subprocess.Popen([*monitor, "plain"])
        subprocess.Popen([*monitor, "handles-sigterm"])
        subprocess.Popen([*monitor, "own-session"], start_new_session=True)
        os.system("nohup " + " ".join(monitor) + " nohup > monitor.log 2>&1 &")
        train(epochs=20)
    """
    try:
        report = check(job, script)
    finally:
        everyone = psutil.process_iter(["cmdline"])
        monitors = [each for each in everyone if str(job / "monitor.py") in (each.info["cmdline"] or ())]
        _, alive = psutil.wait_procs(monitors, timeout=3)
        for monitor in alive:
            monitor.kill()

    assert report["script"]["finished"]
    assert [monitor.info["cmdline"][-1] for monitor in alive] == []


def test_cleaning_a_cache_deletes_no_real_file(job):
    """Download caches are there to be filled. What was in them must stay."""
    datasets = pytest.importorskip("datasets")
    (job / "rows.jsonl").write_text("".join(json.dumps({"x": row}) + "\n" for row in range(40)))
    cache = job.parent / "huggingface" / "datasets"
    rows = datasets.load_dataset("json", data_files=str(job / "rows.jsonl"), split="train", cache_dir=str(cache))
    tokenized = Path(rows.map(lambda row: {"y": row["x"] + 1}).cache_files[0]["filename"])
    script = f"""
        import datasets

        rows = datasets.load_dataset("json", data_files={str(job / "rows.jsonl")!r}, split="train")
        train()
        rows.cleanup_cache_files()
    """
    assert check(job, script)["script"]["finished"]
    assert tokenized.exists()
