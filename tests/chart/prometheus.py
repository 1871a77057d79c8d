import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import urllib3

from kmm.sandbox.binaries import install
from kmm.sandbox.processes import Workspace
from tests.harness.waiting import eventually


@contextmanager
def running(config, rules):
    """Run a real Prometheus on loopback. Yields a function that calls its API."""
    workspace = Workspace()
    address = f"127.0.0.1:{workspace.reserve_port()}"
    try:
        (workspace.path / "rules.json").write_text(json.dumps(rules))
        config = config | {"rule_files": ["rules.json"]}
        (workspace.path / "config.json").write_text(json.dumps(config))
        flags = ["--config.file=config.json", f"--web.listen-address={address}"]
        command = [install("prometheus") / "prometheus", *flags]
        workspace.spawn("prometheus", command, env={})
        eventually(lambda: "Server is ready" in workspace.log("prometheus").read_text())
        yield partial(_ask, address)
    finally:
        workspace.close()


@contextmanager
def remembering(samples, rules):
    """Run a Prometheus whose past is these (time in seconds, series, value).

    conda-forge has no promtool, so they come in by its first scrape, the only one that may be old.
    """
    lines = [f"{series} {value} {at * 1000}\n" for at, series, value in sorted(samples)]

    class Exporter(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(lines).encode())

    with HTTPServer(("127.0.0.1", 0), Exporter) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        scrape = {
            "job_name": "past",
            "honor_labels": True,
            "scrape_interval": "5s",
            "static_configs": [{"targets": [f"127.0.0.1:{server.server_port}"]}],
        }
        # No rule may write a sample of the present before that scrape.
        config = {"global": {"evaluation_interval": "1000d"}, "scrape_configs": [scrape]}
        try:
            with running(config, rules) as ask:
                eventually(lambda: ask("query", query='up{job="past"} == 1')["result"])
                yield ask
        finally:
            server.shutdown()


def _ask(address, path, **fields):
    response = urllib3.request("GET", f"http://{address}/api/v1/{path}", fields=fields, timeout=60)
    assert response.status == 200, response.data
    return response.json()["data"]
