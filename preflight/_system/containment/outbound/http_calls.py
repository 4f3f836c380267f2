"""Let HTTP requests through that only read. Any other gets an answer that says it has succeeded."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.containment.client import Keeper
from preflight._system.containment.holds import advice_to_open, hold
from preflight._system.containment.outbound.messages import Answer, Request
from preflight._system.containment.outbound.sockets import for_http

# Knows one service. It answers the requests that would write there, and those that read what was never written.
Service = Callable[[Request], Answer | None]

_is_judged = ContextVar("is_judged", default=False)  # by a client that is built on another


def install(keeper: Keeper, services: Sequence[Service]) -> None:
    calls, wrap = _Calls(keeper, services), stand_ins.wrap_on_import
    wrap("http.client", {"HTTPConnection.connect": _connect, "HTTPConnection.request": calls.http_client})
    wrap("http.client", {"HTTPConnection.putrequest": calls.http_client_by_lines})
    wrap("urllib3.connectionpool", {"HTTPConnectionPool.urlopen": calls.urllib3})
    wrap("urllib3.connection", {"HTTPConnection._new_conn": _connect})
    for name in ("httpx", "httpx2"):
        wrap(name, {"HTTPTransport.handle_request": functools.partial(calls.httpx, name)})
        wrap(name, {"AsyncHTTPTransport.handle_async_request": functools.partial(calls.httpx_async, name)})
    wrap("aiohttp", {"ClientSession._request": calls.aiohttp})


def _connect(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    with for_http():
        return real(*args, **kwargs)


@contextlib.contextmanager
def _judged() -> Iterator[None]:
    token = _is_judged.set(True)
    try:
        yield
    finally:
        _is_judged.reset(token)


class _Calls:
    def __init__(self, keeper: Keeper, services: Sequence[Service]) -> None:
        self._keeper, self._services = keeper, services
        self._unwritten: set[tuple[str, str]] = set()  # the servers and paths of the requests that were held back

    def http_client(
        self, real: Any, /, connection: Any, method: str, url: str, body: Any = None, headers: Any = None, **kwargs: Any
    ) -> Any:
        self._divert(connection, method, url, headers, body)
        with _judged():
            return real(connection, method, url, body, headers or {}, **kwargs)

    def http_client_by_lines(self, real: Any, /, connection: Any, method: str, url: str, *args: Any, **kw: Any) -> Any:
        self._divert(connection, method, url, None, None)
        return real(connection, method, url, *args, **kw)

    def urllib3(
        self, real: Any, /, pool: Any, method: str, url: str, body: Any = None, headers: Any = None, *a: Any, **kw: Any
    ) -> Any:
        whole_url = _whole(url, pool.scheme, pool.host, pool.port)
        if (answer := self._answer_to(Request.of(method, whole_url, headers, body))) is None:
            with _judged():
                return real(pool, method, url, body, headers, *a, **kw)
        preloads = kw.get("preload_content", True)
        kind = sys.modules["urllib3.response"].HTTPResponse
        return kind(io.BytesIO(answer.body), answer.headers, answer.status, preload_content=preloads)

    def httpx(self, module: str, real: Any, /, transport: Any, request: Any) -> Any:
        if (response := self._httpx_response(module, request)) is not None:
            return response
        with for_http():
            return real(transport, request)

    async def httpx_async(self, module: str, real: Any, /, transport: Any, request: Any) -> Any:
        if (response := self._httpx_response(module, request)) is not None:
            return response
        with for_http():
            return await real(transport, request)

    async def aiohttp(self, real: Any, /, session: Any, method: str, str_or_url: Any, **kwargs: Any) -> Any:
        url = session._build_url(str_or_url)
        if (answer := self._answer_to(Request.of(method, url, kwargs.get("headers"), kwargs.get("data")))) is None:
            with for_http():
                return await real(session, method, str_or_url, **kwargs)

        # Its responses cannot be made without a connection, so the answer is served on loopback.
        async def serve(reader: Any, writer: Any) -> None:
            await reader.readuntil(b"\r\n\r\n")
            writer.write(answer.on_the_wire())
            writer.close()

        with contextlib.closing(await sys.modules["asyncio"].start_server(serve, "127.0.0.1")) as server:
            return await real(session, "GET", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/")

    def _httpx_response(self, module: str, request: Any) -> Any:
        body, library = getattr(request, "_content", None), sys.modules[module]
        if (answer := self._answer_to(Request.of(request.method, request.url, request.headers, body))) is None:
            return None
        return library.Response(answer.status, headers=answer.headers, stream=library.ByteStream(answer.body))

    def _divert(self, connection: Any, method: str, url: str, headers: Any, body: Any) -> None:
        """Give a connection of `http.client` a socket that has the answer, if the request is held back."""
        if _is_judged.get():
            return
        host, port = connection._tunnel_host or connection.host, connection._tunnel_port or connection.port
        if answer := self._answer_to(Request.of(method, _whole(url, "http", host, port), headers, body)):
            connection.close()
            connection.sock = _AnsweringSocket(answer)

    def _answer_to(self, request: Request) -> Answer | None:
        """Return None if the request may be sent."""
        host, only_reads = str(request.url.hostname), request.only_reads
        if not only_reads and self._keeper.ask("is_open", host, request.port):
            return None
        answer = next(filter(None, (service(request) for service in self._services)), None)
        server = f"[{host}]:{request.port}" if ":" in host else f"{host}:{request.port}"
        if not only_reads:
            self._unwritten.add((server, request.url.path))
            what = f"{answer.what if answer else request.method} {host}"
            hold(self._keeper, what, advice_to_open(server), is_missed=False if answer else None)
        elif answer is None and (server, request.url.path) in self._unwritten and request.method != "POST":
            hold(self._keeper, f"what the script reads back from {host}", advice_to_open(server), is_missed=True)
        return answer if only_reads else answer or Answer()


def _whole(url: str, scheme: str, host: str, port: int | None) -> str:
    """Return a URL with its host. One that goes to a proxy has that already."""
    if not url.startswith("/") and "://" in url:
        return url
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return f"{scheme}://{host}{f':{port}' if port else ''}/{url.removeprefix('/')}"


class _AnsweringSocket:
    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def makefile(self, *_: Any, **__: Any) -> io.BytesIO:
        return io.BytesIO(self._answer.on_the_wire())

    def sendall(self, data: Any) -> None:
        pass

    def close(self) -> None:
        pass
