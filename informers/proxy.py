"""Chooses the proxy for an API server as kubectl does, where the Python client differs."""

import ipaddress
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes, urlsplit

from kubernetes.client import Configuration
from kubernetes.client.rest import should_bypass_proxies
from kubernetes.config import ConfigException

_SCHEMES = ("http", "https", "socks5", "socks5h")


def from_environment(server: str, env: Mapping[str, str]) -> str | None:
    """Upper case wins, ALL_PROXY does not count, and this machine is always reached directly."""

    def variable(name: str) -> str:
        return env.get(name.upper()) or env.get(name) or ""

    url = urlsplit(server)
    host = url.hostname or ""
    with_port = server if url.port else f"//{url.netloc}:{443 if url.scheme == 'https' else 80}"
    # .example.com and *.example.com stand for the subdomains alone.
    entries = (each.strip().lower().replace("*.", ".") for each in variable("no_proxy").split(","))
    exceptions = ",".join(each for each in entries if each.partition(":")[0] != f".{host}")
    if _is_loopback(host) or should_bypass_proxies(with_port, exceptions):
        return None
    return variable(f"{url.scheme}_proxy") or None


def use(settings: Configuration, address: str | None) -> None:
    """Send every request through this proxy, or through none."""
    settings.proxy, settings.no_proxy = None, ""
    if not address:
        return
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        is_valid = url.scheme in _SCHEMES and bool(url.hostname) and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        # The address may hold a password, so it is not quoted.
        raise ConfigException("the proxy's address is no http, https or socks5 URL")
    # For kubectl, a SOCKS proxy always resolves the server's name.
    scheme = "socks5h" if url.scheme == "socks5" else url.scheme
    settings.proxy = f"{scheme}://{url.netloc}"
    if url.username is not None and scheme != "socks5h":
        login = unquote_to_bytes(f"{url.username}:{url.password or ''}")
        settings.proxy = f"{scheme}://{url.netloc.rpartition('@')[2]}"
        settings.proxy_headers = {"Proxy-Authorization": f"Basic {b64encode(login).decode()}"}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
