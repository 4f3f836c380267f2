import http.server
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from contained import World


@pytest.fixture
def new_world():
    """Makes a `World`. It is not under `tmp_path`, which only the user who runs the tests may enter."""
    if sys.platform != "linux":
        pytest.skip("containment needs Linux")
    top = Path(tempfile.mkdtemp(prefix="world-", dir="/tmp")).resolve()
    yield lambda method, **options: World(top, method, **options)
    subprocess.run(["chmod", "-R", "u+rwX", top], check=True)  # an overlay leaves a folder that nobody may read
    subprocess.run(["rm", "-rf", top], check=True)


@pytest.fixture(params=["overlay", "redirect", "python", "overlay-as-root"])
def world(request, new_world):
    return new_world(request.param.partition("-")[0], as_root=request.param.endswith("root"))


class _Recorder(http.server.BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.seen.append(f"{self.command} {self.path}")
        self.server.bodies.append(body)
        status, headers, content = self.server.answer(self.command, self.path, body)
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *details):
        pass


@pytest.fixture
def server():
    """An HTTP server on loopback that notes its requests in `seen`. A test may replace its `answer`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Recorder) as server:
        server.seen, server.bodies, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        server.answer = lambda method, path, body: (200, {}, b"weights")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
