"""HTTP to the API server: credentials, time-outs, the rate limit and the one retry policy."""

import os
import ssl
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec
import urllib3
from kubernetes import config
from kubernetes.client import ApiClient, Configuration
from prometheus_client import Counter
from urllib3.connection import HTTPSConnection
from urllib3.util.ssl_ import create_urllib3_context, resolve_cert_reqs

from informers import proxy
from informers.kubeconfig import Credentials, load
from informers.throttle import Throttle

REQUESTS = Counter("rest_client_requests", "Requests to the API server", ["code", "method", "host"])
RETRIES = 10
TOKEN_SECONDS = 30
OUTAGE_RETRY_SECONDS = 2.0
"""While the server is away, nothing backs off for longer: no watch would tell of its return."""
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_NO_RETRIES = urllib3.Retry(False)


class ApiError(Exception):
    """A request failed. The code is the HTTP status, or 0 when no answer came."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_outage(self) -> bool:
        """Whether the server is away or still starting, whatever the request was."""
        return self.code in (0, 503)


class ServerDownError(ApiError):
    """No connection could be made."""


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


def status_error(body: bytes | msgspec.Raw, code: int = 0) -> ApiError:
    """Turn the server's Status, or a proxy's plain text, into an error."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except msgspec.DecodeError:
        status = _Status(message=bytes(body)[:200].decode(errors="replace").strip())
    return ApiError(code or status.code, status.message or f"HTTP {code}")


def credentials(kubeconfig: str | None = None, context: str | None = None) -> Credentials:
    """Read the given file or $KUBECONFIG, else the Pod's own account, else ~/.kube/config."""
    paths = kubeconfig or os.environ.get("KUBECONFIG")
    try:
        if paths or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            paths = paths or str(Path.home() / ".kube/config")
            return load(paths, context)
        settings = Credentials()
        config.load_incluster_config(settings)
        # A Pod's proxy variables are for the world outside the cluster.
        proxy.use(settings, None)
        with suppress(FileNotFoundError):
            settings.namespace = _OWN_NAMESPACE.read_text().strip()
        return settings
    except Exception as error:  # The loader raises whatever a malformed file leads it to.
        # A YAML error quotes the file, which holds secrets.
        cause = error if isinstance(error, config.ConfigException) else type(error).__name__
        raise ApiError(0, f"no usable credentials in {paths or 'this Pod'}: {cause}") from None


class _KubectlTLS(HTTPSConnection):
    """Verifies the server's certificate by kubectl's standards.

    Python 3.13 by default also demands extensions, such as key identifiers, that the authorities of
    many older clusters lack.
    """

    def connect(self) -> None:
        context = self.ssl_context = create_urllib3_context(
            cert_reqs=resolve_cert_reqs(self.cert_reqs)
        )
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if not (self.ca_certs or self.ca_cert_data):
            context.load_default_certs()
        super().connect()


class Transport:
    """Sends requests. Safe to share between threads."""

    def __init__(
        self, settings: Configuration, throttle: Throttle | None = None, timeout: float = 30
    ) -> None:
        settings.keep_alive = True
        settings.retries = False
        settings.connection_pool_maxsize = 64
        self.timeout = timeout
        self.may_write: Callable[[], bool] = lambda: True
        """Asked at the last moment before each write, so that a deposed leader sends none."""
        self.stopping = threading.Event()
        """Once set, requests fail instead of starting or waiting."""
        self._settings = settings
        self._throttle = throttle
        url = urllib3.util.parse_url(settings.host)
        self._host = url.netloc
        self._prefix = (url.path or "").rstrip("/")
        self._pool = ApiClient(settings).rest_client.pool_manager.connection_from_url(settings.host)
        if url.scheme == "https":
            # The pool's own class may be the one that speaks SOCKS.
            self._pool.ConnectionCls = type("HTTPS", (_KubectlTLS, self._pool.ConnectionCls), {})
        elif self._pool.proxy:
            # Without TLS there is no tunnel, and the proxy needs the whole URL.
            self._prefix = settings.host.rstrip("/")
        if not settings.verify_ssl:
            # The kubeconfig asks for it, and urllib3 warns at each request.
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        self._impersonation = settings.impersonation if isinstance(settings, Credentials) else ()
        self._token_lock = threading.Lock()
        self._token: dict[str, str] = {}
        self._token_expiry = 0.0

    def request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        body: object = None,
        content_type: str = "application/json",
        stream_timeout: float | None = None,
        retries: int = RETRIES,
    ) -> urllib3.BaseHTTPResponse:
        """Return a successful response, still unread if a stream time-out is given."""
        target = self._prefix + path + (f"?{urlencode(query)}" if query else "")
        payload = None if body is None else msgspec.json.encode(body)
        while True:
            if self._throttle and (delay := self._throttle.reserve()):
                self.stopping.wait(delay)
            response = self._send(method, target, payload, content_type, stream_timeout)
            if response.status < 300:
                return response
            if response.status == 401:
                self._token_expiry = 0
            after = response.headers.get("Retry-After", "")
            overloaded = response.status == 429 or response.status >= 500
            if not (overloaded and after.isdecimal() and retries):
                raise status_error(response.data, response.status)
            retries -= 1
            if self._throttle and response.status == 429:
                self._throttle.pause(int(after))
            # A server that is starting asks for five seconds, and is often ready much sooner.
            self.stopping.wait(min(int(after), 1) if response.status == 503 else int(after))

    def _send(
        self, method: str, target: str, body: bytes | None, content_type: str, stream: float | None
    ) -> urllib3.BaseHTTPResponse:
        headers: Mapping[str, str]
        headers = {"Content-Type": content_type, "User-Agent": "kmm", **self._authorization()}
        if self._impersonation:
            headers = urllib3.HTTPHeaderDict([*headers.items(), *self._impersonation])
        if self.stopping.is_set():
            raise ApiError(0, "shutting down")
        if method != "GET" and not self.may_write():
            raise ApiError(0, "not the leader")
        try:
            response: urllib3.BaseHTTPResponse = self._pool.urlopen(
                method,
                target,
                body=body,
                headers=headers,
                retries=_NO_RETRIES,
                redirect=False,
                assert_same_host=False,
                timeout=urllib3.Timeout(connect=min(5, self.timeout), read=stream or self.timeout),
                preload_content=stream is None,
            )
            if response.status >= 300:
                response.read(cache_content=stream is not None)
        except urllib3.exceptions.HTTPError as error:
            REQUESTS.labels("<error>", method, self._host).inc()
            down = isinstance(error, urllib3.exceptions.ConnectTimeoutError)  # Refusals too.
            failure = ServerDownError if down else ApiError
            route = f"{self._host} through the proxy" if self._settings.proxy else self._host
            raise failure(0, f"cannot reach {route}: {error.__cause__ or error}") from error
        REQUESTS.labels(response.status, method, self._host).inc()
        return response

    def _authorization(self) -> dict[str, str]:
        with self._token_lock:
            if time.monotonic() >= self._token_expiry:
                # A client certificate needs no header.
                if bearer := self._settings.auth_settings().get("BearerToken"):
                    self._token = {"Authorization": str(bearer["value"])}
                self._token_expiry = time.monotonic() + TOKEN_SECONDS
            return self._token
