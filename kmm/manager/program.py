"""The start-up that the manager and the hub share: settings, servers and leader election."""

import argparse
import gc
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import structlog
from kubernetes.client import Configuration

from controllers.runtime.controller import Controller
from controllers.runtime.election import Elector
from controllers.runtime.events import Recorder
from controllers.runtime.manager import Manager
from informers.cache import Cache
from informers.client import Client
from informers.resource import Key
from informers.throttle import Throttle
from informers.transport import ApiError, Transport, credentials
from kmm import __version__, labels
from kmm.api.core import CONFIG_MAPS
from kmm.manager import logs, servers
from kmm.manager.access import Authorizer
from kmm.manager.config import (
    CONFIG_KEY,
    Config,
    address,
    environment_problems,
    own_namespace,
    parse,
)
from kmm.manifests.settings import Settings

log = structlog.get_logger()


@dataclass(frozen=True)
class Program:
    package: str
    description: str
    controllers: Callable[[Cache, Client, Recorder, Settings], list[Controller[Any]]]
    defaults: Config = field(default_factory=Config)


def run(program: Program) -> int:
    """Run until a signal or a failure, and return the exit code."""
    command = f"python -m {program.package}"
    parser = argparse.ArgumentParser(command, description=program.description)
    parser.add_argument(
        "--config", metavar="NAME", help="a ConfigMap in $OPERATOR_NAMESPACE with the settings"
    )
    arguments = parser.parse_args()
    logs.configure()
    try:
        manager = _assemble(program, arguments.config)
    except (ApiError, OSError) as error:
        log.critical("cannot start", error=str(error))
        return 1
    gc.freeze()  # Imported objects live for ever, so the garbage collector can skip them.
    gc.set_threshold(20_000)  # A plan makes many values, and nearly none of them forms a cycle.
    return manager.run()


def _assemble(program: Program, config_name: str | None) -> Manager:
    namespace = own_namespace(os.environ)
    account = credentials()
    if not account.verify_ssl:
        log.warning("insecure-skip-tls-verify is set: the API server's identity is not checked")
    # The elector has its own client, so that the reconcilers' backlog delays no Lease renewal.
    direct = Client(Transport(account, timeout=5))
    for problem in environment_problems(os.environ):
        log.error("ignoring a wrong setting", error=problem)
    config = program.defaults
    if config_name:
        config = _read_config(direct, Key(namespace, config_name), program.defaults)
    client = Client(Transport(account, Throttle(config.qps, config.burst)))
    cache, recorder = Cache(client), Recorder(client)
    controllers = program.controllers(cache, client, recorder, config.settings(os.environ))
    lease, marks = Key(namespace, config.lease), {labels.LEASE_OF: program.package}
    elector = Elector(direct, lease, labels=marks, version=__version__) if config.election else None
    manager = Manager(client.transport, cache, recorder, controllers, elector)
    for server in _listen(config, account):
        manager.spawn("server", server.serve_forever)
    return manager


def _read_config(client: Client, key: Key, defaults: Config) -> Config:
    found = client.get(CONFIG_MAPS, key)
    if found is None or CONFIG_KEY not in found.data:
        log.warning(f"no {CONFIG_KEY} found: using the defaults", config_map=str(key))
        return defaults
    config, problems = parse(found.data[CONFIG_KEY], defaults)
    for problem in problems:
        log.error("ignoring a wrong setting", config_map=str(key), error=problem)
    return config


def _listen(config: Config, account: Configuration) -> Iterator[servers.Server]:
    setting = "healthProbeBindAddress"
    try:
        if where := address(config.probe_address):
            yield servers.Server(where, servers.probes())
        setting = "metrics.bindAddress"
        if where := address(config.metrics_address):
            authorizer = Authorizer(Transport(account, timeout=5)) if config.metrics_auth else None
            tls = servers.self_signed_tls() if config.metrics_tls else None
            yield servers.Server(where, servers.metrics(authorizer), tls)
    except OSError as error:
        raise OSError(f"{setting}: cannot listen on {where}: {error.strerror}") from error
