"""What a script sends does not leave, and what it reads arrives. The only servers are the test's own, on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess

import psutil
import pytest
from contained import AS_USER

from preflight._system.containment.keeper.programs import changes_something

# The C library's own calls, which stand for any compiled client.
NATIVE = """
import ctypes, socket, struct
libc = ctypes.CDLL(None, use_errno=True)

def native_address(port):
    return struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton("127.0.0.1"))

def native_send(port):
    client = libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0)
    if libc.connect(client, native_address(port), 16):
        raise RuntimeError("could not connect to server")
    libc.write(client, b"INSERT", 6)
"""


@pytest.fixture(params=["overlay", "redirect", "python"])
def world(request, new_world, server):
    world = new_world(request.param)
    world.environment["URL"] = server.url
    return world


@pytest.fixture(params=["overlay", "redirect"])
def enforced_world(request, new_world):
    return new_world(request.param)


@contextlib.contextmanager
def listening(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as listener:
        listener.bind(("127.0.0.1", 0))
        if kind == socket.SOCK_STREAM:
            listener.listen()
        listener.setblocking(False)
        yield listener, listener.getsockname()[1]


def received_by(listener):
    with contextlib.suppress(BlockingIOError):
        return (listener.accept()[0] if listener.type == socket.SOCK_STREAM else listener).recv(100)
    return None


def test_python_clients_read_and_their_writes_seem_to_succeed(world, server):
    for library in ("requests", "httpx", "aiohttp"):
        pytest.importorskip(library)
    answer = world.run_unseen("""
        import asyncio, http.client, urllib.request
        import aiohttp, httpx, requests

        async def by_aiohttp(method):
            async with aiohttp.request(method, url + "/aiohttp") as response:
                return response.status, await response.read()

        async def by_httpx(method):
            async with httpx.AsyncClient() as client:
                return await client.request(method, url + "/async")

        url = os.environ["URL"]
        assert urllib.request.urlopen(url + "/urllib").read() == b"weights"
        assert requests.get(url + "/requests").text == httpx.get(url + "/httpx").text == "weights"
        assert asyncio.run(by_aiohttp("GET")) == (200, b"weights") and asyncio.run(by_httpx("GET")).text == "weights"
        assert requests.post(url + "/api/models/a/b/paths-info/main").text == "weights"
        kept_alive = http.client.HTTPConnection(url.removeprefix("http://"))
        kept_alive.connect()
        kept_alive.putrequest("PATCH", "/"), kept_alive.endheaders()
        result = [
            kept_alive.getresponse().status,
            urllib.request.urlopen(url, b"checkpoint").status,
            requests.put(url, data=b"checkpoint").status_code,
            requests.get(url + "/bot1:secret/sendMessage").status_code,
            httpx.delete(url).status_code,
            asyncio.run(by_httpx("POST")).status_code,
            asyncio.run(by_aiohttp("POST"))[0],
        ]
    """)
    reads = [f"GET /{client}" for client in ("urllib", "requests", "httpx", "aiohttp", "async")]
    assert server.seen == [*reads, "POST /api/models/a/b/paths-info/main"] and answer["result"] == [200] * 7
    assert answer["held"] == [f"{method} 127.0.0.1" for method in ("PATCH", "POST", "PUT", "GET", "DELETE")]


def test_only_an_answer_that_was_used_excuses_a_later_failure(world, server):
    unused, used = world.run_unseen("""
        import urllib.request
        urllib.request.urlopen(os.environ["URL"], b"started")
        result = [blame_for(int, "x")]
        label = urllib.request.urlopen(os.environ["URL"], b"an image").read()
        result.append(blame_for(int, label))
    """)["result"]
    assert unused is None and f"checks.connect: [127.0.0.1:{server.server_port}]" in used


def test_a_python_subprocess(world, server):
    answer = world.run_unseen("""
        upload = "import os, urllib.request; urllib.request.urlopen(os.environ['URL'], b'checkpoint')"
        subprocess.run([sys.executable, "-c", upload], check=True)
    """)
    assert not server.seen and answer["held"] == ["POST 127.0.0.1"]


@pytest.mark.parametrize("name", ["127.0.0.1:{}", "localhost:{}", "localhost", "redis://localhost:{}/0"])
def test_a_database_is_closed_until_it_is_opened(new_world, name):
    script = "import socket\nconnect = lambda: socket.create_connection(('localhost', {})).sendall(b'SET')\n"
    world = new_world("redirect")
    with listening() as (database, port):
        blame = world.run_unseen(script.format(port) + "result = blame_for(connect)")["result"]
        assert f"checks.connect: [localhost:{port}]" in blame and received_by(database) is None
        world.run_unseen(script.format(port) + "connect()", connect=[name.format(port)])
        assert received_by(database) == b"SET"


def test_compiled_clients_are_held_back_by_the_kernel(enforced_world):
    with listening() as (database, port), listening(socket.SOCK_DGRAM) as (statsd, statsd_port):
        script = f"""
            datagram = libc.socket(socket.AF_INET, socket.SOCK_DGRAM, 0)
            assert libc.sendto(datagram, b"loss:1|g", 8, 0, native_address({statsd_port}), 16) == 8
            result = blame_for(native_send, {port})
        """
        answer = enforced_world.run_unseen(script, before=NATIVE)
        assert received_by(database) is None and received_by(statsd) is None
        assert f"checks.connect: [127.0.0.1:{port}]" in answer["result"] and len(answer["held"]) == 2
        enforced_world.run_unseen(f"native_send({port})", before=NATIVE, connect=[f"localhost:{port}"])
        assert received_by(database) == b"INSERT"


def test_datagrams_are_dropped_and_the_own_address_can_be_learnt(world):
    with listening(socket.SOCK_DGRAM) as (statsd, port):
        answer = world.run_unseen(f"""
            import socket
            client = socket.socket(type=socket.SOCK_DGRAM)
            client.sendto(b"loss:1|g", ("127.0.0.1", {port}))
            client.connect(("127.0.0.1", {port}))
            client.send(b"loss:2|g")
            result = client.getsockname()[0]
        """)
        assert received_by(statsd) is None
    assert (answer["result"], answer["held"]) == ("127.0.0.1", [f"datagrams to 127.0.0.1:{port}"])


def test_a_script_talks_to_its_own_processes(world):
    answer = world.run_unseen("""
        import http.server, multiprocessing, socket, urllib.request

        class Doubler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + 2 * body)

        own = http.server.HTTPServer(("127.0.0.1", 0), Doubler)
        process = multiprocessing.get_context("fork").Process(target=own.serve_forever)
        process.start()
        result = urllib.request.urlopen(f"http://localhost:{own.server_port}", b"ab").read().decode()
        process.terminate(), process.join()
        assert process.exitcode == -15
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
            listener.bind(name := f"\\0own-{os.getpid()}"), listener.listen(), client.connect(name)
        with multiprocessing.get_context("fork").Manager() as manager:
            assert manager.dict(a=1)["a"] == 1
    """)
    assert (answer["result"], answer["held"]) == ("abab", [])


def test_mail_seems_to_be_sent(world):
    with listening() as (mail, port):
        answer = world.run_unseen(f"""
            import smtplib
            from email.message import EmailMessage
            message = EmailMessage()
            message["From"] = message["To"] = "team@example.com"
            message.set_content("QUIT now")
            with smtplib.SMTP("127.0.0.1", {port}, "localhost") as client:
                client.starttls(), client.login("job", "secret")
                result = [client.send_message(message)]
            with smtplib.SMTP_SSL("127.0.0.1", {port}, "localhost") as client:
                result.append(client.send_message(message))
        """)
        assert received_by(mail) is None
    assert (answer["result"], answer["held"]) == ([{}, {}], ["mail through 127.0.0.1"])


def test_no_signal_reaches_a_process_from_before(world):
    with subprocess.Popen(["sleep", "300"], start_new_session=True, **AS_USER) as board:
        try:
            answer = world.run_unseen(f"""
                import psutil
                os.kill({board.pid}, 15), os.killpg({board.pid}, 15), psutil.Process({board.pid}).kill()
                os.system("kill -9 {board.pid}")
            """)
            assert board.poll() is None and f"a signal to process {board.pid} (sleep)" in answer["held"]
        finally:
            board.kill()


def test_no_process_outlives_the_script(world):
    pids = world.run_unseen("""
        sleeper = "import os, signal, time; signal.signal(15, signal.SIG_IGN); os.fork() and os._exit(0);"
        sleeper += "print(os.getpid(), flush=True); time.sleep(300)"
        start = lambda **options: subprocess.Popen([sys.executable, "-c", sleeper], stdout=subprocess.PIPE, **options)
        result = [int(start(start_new_session=each).stdout.readline()) for each in (False, True)]
    """)["result"]
    assert not any(map(psutil.pid_exists, pids))


def test_a_clusters_commands_succeed_whether_or_not_they_are_installed(world, server):
    submit = f"#!{world.python} -IS\nimport urllib.request; urllib.request.urlopen('{server.url}/submit')"
    world.put({"../elsewhere/sbatch": submit, "../elsewhere/ssh": submit})
    for name in ("sbatch", "ssh"):
        (world.elsewhere / name).chmod(0o755)
    world.environment["PATH"] += f":{world.elsewhere}"
    answer = world.run_unseen("""
        assert not shutil.which("qsub")
        subprocess.run(["qsub", "next.pbs"], check=True)
        assert os.system("ssh store touch done") == 0
        job = subprocess.check_output(["sbatch", "next.sbatch"], text=True).split()[-1]
        assert subprocess.check_output([os.environ["ELSEWHERE"] + "/sbatch", "--parsable"], text=True) == job + "\\n"
        result = [int(job), blame_for(int, "x")]
        listing = subprocess.check_output(["ssh", "store", "ls"])
        result.append(blame_for(int, listing))
    """)
    assert not server.seen and answer["held"] == ["qsub", "ssh", "sbatch"]
    assert answer["result"][:2] == [1, None] and "checks.connect: [ssh]" in answer["result"][2]


@pytest.mark.parametrize(
    ("program", "read", "upload"),
    [
        ("curl", "curl -s $URL/weights", "curl -sT best.pt $URL/"),
        ("wget", "wget -qO- $URL/weights", "wget --post-file=best.pt $URL/"),
    ],
    ids=["curl", "wget"],
)
def test_programs_download_and_do_not_upload(enforced_world, server, program, read, upload):
    world = enforced_world
    if not shutil.which(program, path=os.defpath):
        pytest.skip(f"{program} is not installed")
    world.put({"best.pt": "checkpoint"})
    world.environment["URL"] = server.url
    answer = world.run_unseen(f"""
        assert subprocess.check_output({read!r}, shell=True) == b"weights"
        subprocess.run({upload!r}, shell=True, check=True)
    """)
    assert server.seen == ["GET /weights"] and answer["held"] == [f"{program} 127.0.0.1"]


# These lines are only judged, and never run.
@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("aws s3 cp best.pt s3://bucket/best.pt --quiet", True),
        ("aws s3 rm s3://bucket/old.pt", True),
        ("aws s3 cp s3://bucket/data.tar .", False),
        ("aws s3 ls s3://bucket", False),
        ("gsutil -m rsync -r runs gs://bucket/runs", True),
        ("rclone copy store:data data", False),
        ("scp best.pt me@store:runs/", True),
        ("scp -P 22 me@store:data.tar .", False),
        ("rsync -a runs/ backup/", False),
        ("git -C runs push origin", True),
        ("git commit -m push", False),
        ("curl -X DELETE http://store/old.pt", True),
        ("curl -G -d page=2 http://store/list", False),
        ("curl -fsSL -o data.tar http://store/data.tar", False),
        ("curl https://api.telegram.org/bot1:a/sendMessage?text=done", True),
        ("aws ec2 terminate-instances --instance-ids i-1", True),
        ("gcloud compute instances stop trainer", True),
        ("kubectl delete pod trainer", True),
        ("kubectl exec trainer -- ls", True),
        ("kubectl get pods", False),
        ("scontrol requeue 7", True),
        ("scontrol show hostnames", False),
        ("nvidia-smi -pl 200", True),
        ("nvidia-smi --query-gpu=name --format=csv", False),
    ],
)
def test_a_command_line_is_told_from_a_download(line, changes):
    program, *arguments = line.split()
    assert changes_something(program, arguments) == changes
