"""A proxy on loopback, in front of the real API server, that misbehaves on request."""

import http.client
import json
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    body: bytes
    status: int | None = None
    """What the API server answered, if the request got that far."""

    @property
    def is_watch(self):
        return "watch" in self.query

    @property
    def is_write(self):
        return self.method != "GET"


def status(code, retry_after=None):
    """The fault of answering with an error in the server's place."""
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    body = json.dumps({"kind": "Status", "code": code, "message": "injected"}).encode()
    return lambda exchange: exchange.reply(code, headers, body)


def expired(exchange):
    """The fault of a watch whose version is too old, as the server reports it: inside a 200."""
    event = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}}
    exchange.reply(200, {}, json.dumps(event).encode() + b"\n")


def drop(exchange):
    """The fault of hanging up before the request reaches the server."""
    exchange.close_connection = True


def hang(exchange):
    """The fault of saying nothing until the client gives up."""
    exchange.rfile.read(1)
    drop(exchange)


def lose_reply(exchange):
    """The fault of hanging up after the server has acted."""
    exchange.ask_server().read()
    drop(exchange)


@dataclass
class Injection:
    fault: Callable
    when: Callable[[Request], bool]
    left: float
    hits: int = 0

    def end(self):
        self.left = 0


class Proxy(ThreadingHTTPServer):
    """Speaks plain HTTP and passes the client's token on."""

    request_queue_size = 128

    def __init__(self, plane):
        super().__init__(("127.0.0.1", 0), _Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self._plane = plane
        self._tls = ssl.create_default_context(cafile=plane.ca_file)
        self._lock = threading.Condition()
        self._injections: list[Injection] = []
        self._watches: set[_Exchange] = set()
        self._lagging: Callable[[Request], bool] | None = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.cut_watches()
        self.server_close()

    def inject(self, fault, when=lambda _: True, times=float("inf")):
        """Let the fault handle the next requests that match. The earliest injection wins."""
        with self._lock:
            self._injections.append(injection := Injection(fault, when, times))
        return injection

    def seen(self, when):
        return [request for request in list(self.requests) if when(request)]

    @contextmanager
    def lagging(self, when=lambda _: True):
        """Hold the watches' events back, and deliver them afterwards."""
        self._lagging = when
        try:
            yield
        finally:
            with self._lock:
                self._lagging = None
                self._lock.notify_all()

    def silence_watches(self):
        """Leave the open watches open, and deliver nothing on them ever again."""
        for exchange in list(self._watches):
            exchange.silent = True

    def cut_watches(self):
        for exchange in list(self._watches):
            for end in (exchange.connection, exchange.upstream.sock):
                with suppress(OSError, TypeError):  # It ended by itself meanwhile.
                    socket.socket.shutdown(end, socket.SHUT_RDWR)

    def _fault_for(self, request):
        with self._lock:
            self.requests.append(request)
            for injection in self._injections:
                if injection.left and injection.when(request):
                    injection.left -= 1
                    injection.hits += 1
                    return injection.fault
        return _Exchange.forward

    def _await_turn(self, request):
        with self._lock:
            self._lock.wait_for(lambda: not (self._lagging and self._lagging(request)))


class _Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    silent = False

    def handle(self):
        proxy = self.server
        self.upstream = http.client.HTTPSConnection(
            "127.0.0.1", proxy._plane.port, context=proxy._tls
        )
        # When either side hangs up, so do we on the other.
        with closing(self.upstream), suppress(OSError, ValueError, http.client.HTTPException):
            super().handle()

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.asked = Request(self.command, url.path, dict(parse_qsl(url.query)), body)
        self.server._fault_for(self.asked)(self)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def ask_server(self):
        self.upstream.request(self.command, self.path, self.asked.body or None, dict(self.headers))
        response = self.upstream.getresponse()
        self.asked.status = response.status
        return response

    def forward(self):
        if self.asked.is_watch:
            self.server._watches.add(self)
        try:
            response = self.ask_server()
            if self.asked.is_watch and response.status == 200:
                self._stream(response)
            else:
                after = response.getheader("Retry-After")
                self.reply(
                    response.status, {"Retry-After": after} if after else {}, response.read()
                )
        finally:
            self.server._watches.discard(self)

    def reply(self, code, headers, body):
        self._begin(code, {**headers, "Content-Length": len(body)})
        self.wfile.write(body)

    def _begin(self, code, headers):
        self.send_response(code)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _stream(self, response):
        self._begin(200, {"Transfer-Encoding": "chunked"})
        while chunk := response.read1(65536):
            self.server._await_turn(self.asked)
            if not self.silent:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
