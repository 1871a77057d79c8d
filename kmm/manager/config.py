"""The manager's settings, from its ConfigMap and its environment.

A wrong setting is reported by name and keeps its default, so that it stops no Module.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, field

from kmm import __version__
from kmm.manifests.settings import KUBELET_ROOT_DIR, Settings
from kmm.rules.durations import parse_duration
from kmm.rules.images.proxy import proxy_variables

CONFIG_KEY = "controller_config.yaml"
DEFAULT_NAMESPACE = "kmm-operator-system"
DEFAULT_IMAGES = {
    "RELATED_IMAGE_WORKER": f"localhost/kmm-worker:{__version__}",
    "RELATED_IMAGE_BUILD": "ghcr.io/osscontainertools/kaniko:v1.28.3",
    "RELATED_IMAGE_SIGN": f"localhost/kmm-signer:{__version__}",
}
_GO_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_GO_FALSE = ("0", "f", "F", "false", "False", "FALSE")
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"


class Config(msgspec.Struct, frozen=True):
    probe_address: str | int = field(name="healthProbeBindAddress", default=":8081")
    metrics_address: str | int = field(name="metrics.bindAddress", default="0.0.0.0:8443")
    metrics_tls: bool = field(name="metrics.secureServing", default=True)
    metrics_auth: bool = field(name="metrics.enableAuthnAuthz", default=True)
    election: bool = field(name="leaderElection.enabled", default=True)
    lease: Annotated[str, Meta(pattern=rf"^{_LABEL}(\.{_LABEL})*\Z", max_length=253)] = field(
        name="leaderElection.resourceID", default="kmm.sigs.x-k8s.io"
    )
    gc_delay: str | int = field(name="job.gcDelay", default="0s")
    run_as_user: Annotated[int, Meta(ge=0, lt=2**31)] = field(name="worker.runAsUser", default=0)
    se_linux_type: str = field(name="worker.seLinuxType", default="spc_t")
    firmware_host_path: Annotated[str, Meta(pattern="^/")] = field(
        name="worker.firmwareHostPath", default="/lib/firmware"
    )
    kubelet_root_dir: Annotated[str, Meta(pattern=r"^(/(?!\.\.(/|\Z))[^/:$\s]+)+/?\Z")] = field(
        name="kubeletRootDir", default=KUBELET_ROOT_DIR
    )
    qps: Annotated[float, Meta(ge=1, le=1e6)] = field(name="client.qps", default=200)
    burst: Annotated[int, Meta(ge=1, le=10**6)] = field(name="client.burst", default=300)
    unused_webhook_port: int = field(name="webhookPort", default=0)

    def __post_init__(self) -> None:
        address(self.probe_address)
        address(self.metrics_address)
        _seconds(self.gc_delay)

    def settings(self, env: Mapping[str, str]) -> Settings:
        worker, build, sign = (env.get(name) or image for name, image in DEFAULT_IMAGES.items())
        return Settings(
            worker_image=worker,
            build_image=build,
            sign_image=sign,
            run_as_user=self.run_as_user,
            se_linux_type=self.se_linux_type,
            firmware_host_path=self.firmware_host_path,
            gc_delay=_seconds(self.gc_delay),
            proxy=proxy_variables(env),
            kubelet_root_dir=self.kubelet_root_dir.rstrip("/"),
            managed=env.get("KMM_MANAGED") in _GO_TRUE,
            own_node=env.get("NODE_NAME", ""),
            startup_taints=tuple(env.get("KMM_STARTUP_TAINTS", "").split()),
        )


KEYS = [each.encode_name for each in msgspec.structs.fields(Config)]
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def environment_problems(env: Mapping[str, str]) -> list[str]:
    if env.get("KMM_MANAGED", "") in ("", *_GO_TRUE, *_GO_FALSE):
        return []
    return ["KMM_MANAGED: expected true or false"]


def own_namespace(env: Mapping[str, str]) -> str:
    return env.get("OPERATOR_NAMESPACE") or DEFAULT_NAMESPACE


def parse(text: str, defaults: Config | None = None) -> tuple[Config, list[str]]:
    """Return the config, and what was wrong with the settings that it leaves out."""
    defaults = defaults or Config()
    try:
        documents = [each for each in yaml.safe_load_all(text) if each is not None] or [{}]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        return defaults, [f"{CONFIG_KEY}: not YAML: {error}"]
    if len(documents) > 1 or not isinstance(documents[0], dict):
        return defaults, [f"{CONFIG_KEY}: expected one YAML document that holds a mapping"]
    accepted, problems = msgspec.to_builtins(defaults), []
    for key, value in _flatten(documents[0]):
        if key in _SECTIONS:
            problems.append(f"{key}: expected a mapping")
        elif key not in KEYS:
            problems.append(f"{key}: no such setting")
        else:
            try:
                msgspec.convert({key: value}, Config)
                accepted[key] = value
            except msgspec.ValidationError as error:
                problems.append(f"{key}: {str(error).partition(' - at `$')[0]}")
    return msgspec.convert(accepted, Config), problems


def address(text: str | int) -> tuple[str, int] | None:
    """Split host:port. None means that nothing is to be served."""
    if str(text) == "0":
        return None
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):([0-9]{1,5})", str(text))
    if not match or int(match[3]) > 65535:
        raise ValueError("expected host:port, :port, or 0 to turn it off")
    return match[1] or match[2], int(match[3])


def _seconds(duration: str | int) -> float:
    return parse_duration(str(duration)).total_seconds()


def _flatten(document: dict[Any, Any]) -> Iterator[tuple[str, object]]:
    for name, value in document.items():
        settings = {str(name): value}
        if name in _SECTIONS and isinstance(value, dict):
            settings = {f"{name}.{inner}": each for inner, each in value.items()}
        yield from ((key, each) for key, each in settings.items() if each not in (None, ""))
