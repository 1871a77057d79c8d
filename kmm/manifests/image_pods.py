"""The Pods that look for an image, build it and sign it. They have no owner yet."""

from dataclasses import dataclass, field

from informers.resource import Key
from kmm import labels
from kmm.api.core import Json
from kmm.api.images import ImageSpec, MicSpec
from kmm.api.loader import TLS, Build, Sign
from kmm.api.module import Module
from kmm.manifests import builder, signing
from kmm.manifests.pod_parts import SMALL, app_labels
from kmm.manifests.settings import Settings
from kmm.rules import names, taints
from kmm.rules.images import image_configs
from kmm.rules.images.distributions import SUSE, distribution_of
from kmm.rules.images.jobs import Stage, making_stages
from kmm.rules.images.kernels import ARCHITECTURE_LABEL, tag_safe
from kmm.rules.images.logins import Login
from kmm.rules.images.pipeline import UNSIGNED

COMPONENTS = {
    Stage.PULL: "pull",
    Stage.CHECK: "check",
    Stage.BUILD: "BuildImage",
    Stage.SIGN: "SignImage",
}
"""Each Pod's app.kubernetes.io/component. For a build or a signing it is the resource type too."""
DOCKERFILE_KEY = "dockerfile"
PULL_SECRET_KEY = ".dockerconfigjson"
CA_KEY = "ca.crt"

_CHECK_DOCKERFILE = "ARG IMAGE\nFROM ${IMAGE}\n"


@dataclass(frozen=True)
class Attempt:
    """What is chosen anew for each Pod. A change of it outdates no Pod."""

    node: str = ""
    """The node whose headers the build uses."""
    login: Login | None = field(default=None, repr=False)
    """What the builder gets in place of imageRepoSecret."""


@dataclass(frozen=True)
class ImageRequest:
    """One image of a ModuleImagesConfig, with all that its Pods take from elsewhere."""

    namespace: str
    """Where its Pods run. On a hub that is not the Module's namespace."""
    module: Key
    node_selector: dict[str, str] | None
    """The Module's selector, or None where its nodes are in another cluster."""
    config: MicSpec
    image: ImageSpec
    settings: Settings
    for_preflight: bool = False
    attempt: Attempt = Attempt()

    @property
    def stages(self) -> tuple[Stage, ...]:
        return making_stages(self.image, push=self.config.push_built_image)

    @property
    def unsigned_image(self) -> str:
        """What is signed. A build goes there, so that the final name is never unsigned."""
        if self.image.sign and not self.image.build:
            return self.image.sign.unsigned_image
        repository, tag = builder.split_reference(self.image.image)
        return f"{repository}:{tag[:100]}{UNSIGNED}{names.digest(self.module, tag)}"

    @property
    def proxy_logins(self) -> dict[str, str]:
        return builder.proxy_logins(build_arguments(self.module, self.image), self.settings.proxy)

    @property
    def ca_config_maps(self) -> list[str]:
        """Every builder of the image trusts all of these."""
        image = self.image
        settings = (
            image.registry_tls,
            image.build and image.build.base_image_registry_tls,
            image.sign and image.sign.unsigned_image_registry_tls,
        )
        named = {tls.ca_config_map.name for tls in settings if tls and tls.ca_config_map}
        return sorted(named - {""})

    def pod(self, stage: Stage) -> Json:
        if stage is Stage.BUILD and self.image.build:
            return _build_pod(self, self.image.build)
        if stage is Stage.SIGN and self.image.sign:
            return _sign_pod(self, self.image.sign)
        return _check_pod(self) if stage is Stage.CHECK else _pull_pod(self)


def job_pods(module: Module, image: ImageSpec, settings: Settings) -> list[Json]:
    """Return the build Pod and the sign Pod that a missing image would get, if any."""
    key, config = module.metadata.key, image_configs.config(module.spec, [image])
    request = ImageRequest(key.namespace, key, module.spec.selector, config, image, settings)
    return [request.pod(stage) for stage in request.stages]


def build_arguments(module: Key, image: ImageSpec) -> dict[str, str]:
    own = {arg.name: arg.value for arg in image.build.build_args} if image.build else {}
    return (
        own
        | {
            "KERNEL_FULL_VERSION": image.kernel_version,
            "KERNEL_VERSION": image.kernel_version,
            "MOD_NAME": module.name,
            "MOD_NAMESPACE": module.namespace,
        }
        | ({"KMM_ARCH": image.architecture} if image.architecture else {})
    )


def kernel_label(kernel: str) -> str:
    return tag_safe(kernel)[:63].strip("._-")


def _node_selector(request: ImageRequest, stage: Stage) -> dict[str, str]:
    """Kaniko builds for its own architecture, whatever a FROM says, so that is selected too."""
    image = request.image
    builders = image.build.selector if image.build else {}
    architecture = {ARCHITECTURE_LABEL: image.architecture} if image.architecture else {}
    # A check runs where the build does, as other nodes may reach only a mirror.
    if request.node_selector is None or (builders and stage in (Stage.BUILD, Stage.CHECK)):
        return builders if f"beta.{ARCHITECTURE_LABEL}" in builders else architecture | builders
    return request.node_selector | architecture


def _pod(request: ImageRequest, stage: Stage, container: Json) -> Json:
    config, module = request.config, request.module
    if stage.makes_image:
        purpose = {
            labels.RESOURCE_TYPE: COMPONENTS[stage],
            labels.POD_TYPE: stage.value,
            labels.TARGET_KERNEL: kernel_label(request.image.kernel_version),
        }
    else:
        purpose = {labels.IMAGE_OWNER: module.name}
    pressure = taints.PRESSURE if stage is Stage.PULL else ()
    return {
        "metadata": {
            "name": names.unique(f"{module.name}-{stage}", request.image.image),
            "namespace": request.namespace,
            "labels": {labels.MODULE_NAME: module.name, **app_labels(COMPONENTS[stage]), **purpose},
            "annotations": {},
        },
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "imagePullSecrets": [each for each in [config.image_repo_secret] if each and each.name],
            "nodeSelector": _node_selector(request, stage),
            "tolerations": [*config.tolerations, taints.UPGRADING, *pressure],
            "containers": [{**container, "terminationMessagePolicy": "FallbackToLogsOnError"}],
        },
    }


def _pull_policy(request: ImageRequest) -> str:
    if request.config.image_pull_policy == "Never":
        return "Never"
    # One node's copy says nothing of what the others can get. But where no build or verdict
    # depends on the answer, an image that was put on the nodes by hand should leave no failing Pod.
    return "Always" if request.stages or request.for_preflight else "IfNotPresent"


def _pull_pod(request: ImageRequest) -> Json:
    container = {
        "name": "puller",
        "image": request.image.image,
        "imagePullPolicy": _pull_policy(request),
        "command": ["/bin/sh", "-c", "exit 0"],
        "resources": SMALL,
    }
    return _pod(request, Stage.PULL, container)


def _check_pod(request: ImageRequest) -> Json:
    """The builder fetches the image's manifest, with the credentials that it would push with."""
    image, settings = request.image, request.settings
    flags = ["--no-push", "--digest-file", "/dev/termination-log"]
    program = _builder_image(request)
    arguments = {"IMAGE": image.image}
    container = builder.container(program, flags, image.registry_tls, arguments, settings.proxy)
    return _builder_pod(request, Stage.CHECK, container, {}, {"Dockerfile": _CHECK_DOCKERFILE})


def _build_pod(request: ImageRequest, build: Build) -> Json:
    image = request.image
    container = builder.container(
        _builder_image(request),
        _push_flags(request, request.unsigned_image if image.sign else image.image),
        build.base_image_registry_tls,
        build_arguments(request.module, image),
        request.settings.proxy,
    )
    container |= {"resources": build.resources} if build.resources else {}
    dockerfile = {
        "name": build.dockerfile_config_map.name,
        "items": [{"key": DOCKERFILE_KEY, "path": "Dockerfile"}],
    }
    volumes: dict[str, Json] = {builder.CONTEXT: {"name": "dockerfile", "configMap": dockerfile}}
    for path, kind in _host_folders(request, build).items():
        name = path.strip("/").replace("/", "-")
        volumes[f"/host{path}"] = {"name": name, "hostPath": {"path": path, "type": kind}}
    for number, secret in enumerate(build.secrets):
        volumes[f"/run/secrets/{secret.name}"] = _secret(f"secret-{number}", secret.name, {})
    pod = _builder_pod(request, Stage.BUILD, container, volumes, {})
    if node := request.attempt.node:
        # Unlike nodeName, this lets the scheduler wait until the node has room.
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        pod["spec"]["affinity"] = {"nodeAffinity": required}
    return pod


def _host_folders(request: ImageRequest, build: Build) -> dict[str, str]:
    """Return the node's folders that the build can read, each with its hostPath type."""
    if request.node_selector is None:
        return {}  # A hub's nodes have nothing that a build for another cluster needs.
    if not build.node_headers:
        return {"/lib/modules": "Directory"}
    # Not all of / or /etc, which hold the node's credentials.
    folders = ["/usr", "/bin", "/sbin", "/lib"]
    # Debian on arm64 has no /lib64. Elsewhere it is a link into /usr, which the build can make.
    if (
        request.image.architecture == "amd64"
        or distribution_of(request.image.kernel_version) is SUSE
    ):
        folders.append("/lib64")
    # Programs such as cc, ld and awk are links that lead through /etc/alternatives.
    return dict.fromkeys(folders, "Directory") | {"/etc/alternatives": "DirectoryOrCreate"}


def _sign_pod(request: ImageRequest, sign: Sign) -> Json:
    image, settings = request.image, request.settings
    pull: TLS = image.registry_tls if image.build else sign.unsigned_image_registry_tls
    container = builder.container(
        settings.build_image,
        _push_flags(request, image.image),
        pull,
        signing.build_args(image, request.unsigned_image, settings.sign_image),
        settings.proxy,
    )
    volumes = {
        "/run/secrets/key": _secret("key", sign.key_secret.name, {"key": "key"}),
        "/run/secrets/cert": _secret("cert", sign.cert_secret.name, {"cert": "cert"}),
    }
    files = {"Dockerfile": signing.DOCKERFILE, "sign.sh": signing.script(image, sign)}
    return _builder_pod(request, Stage.SIGN, container, volumes, files)


def _builder_image(request: ImageRequest) -> str:
    tag = request.image.build.kaniko_params.tag if request.image.build else ""
    return builder.builder_image(request.settings.build_image, tag)


def _push_flags(request: ImageRequest, destination: str) -> list[str]:
    pushing = request.config.push_built_image
    return builder.push_flags(destination if pushing else None, request.image.registry_tls)


def _builder_pod(
    request: ImageRequest,
    stage: Stage,
    container: Json,
    volumes: dict[str, Json],
    context_files: dict[str, str],
) -> Json:
    """The volumes are keyed by their mount paths. The context's files travel as annotations."""
    if context_files:
        items = [
            {"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{name.lower()}']"}}
            for name in context_files
        ]
        context = {"name": "dockerfile", "downwardAPI": {"items": items}}
        volumes = {builder.CONTEXT: context, **volumes}
    volumes = volumes | _login(request)
    if authorities := _authorities(request):
        volumes, container = volumes | authorities, builder.trusting(container, authorities)
    if stage.makes_image:
        container = container | {"securityContext": builder.UNPACKING_RIGHTS}
    mounts = [{"name": v["name"], "mountPath": at, "readOnly": True} for at, v in volumes.items()]
    pod = _pod(request, stage, {**container, "volumeMounts": mounts})
    pod["spec"]["volumes"] = list(volumes.values())
    pod["metadata"]["annotations"] = {name.lower(): text for name, text in context_files.items()}
    return pod


def _login(request: ImageRequest) -> dict[str, Json]:
    secret, copy = request.config.image_repo_secret, request.attempt.login
    if not (secret and secret.name):
        return {}
    name, key = (builder.PROXY_SECRET, copy.key) if copy else (secret.name, PULL_SECRET_KEY)
    return {builder.LOGIN_FOLDER: _secret("registry-login", name, {key: "config.json"})}


def _authorities(request: ImageRequest) -> dict[str, Json]:
    items = [{"key": CA_KEY, "path": CA_KEY}]
    return {
        f"{builder.CA_FOLDER}/{name}": {
            "name": f"ca-{number}",
            "configMap": {"name": name, "items": items},
        }
        for number, name in enumerate(request.ca_config_maps)
    }


def _secret(volume: str, name: str, files: dict[str, str]) -> Json:
    items = [{"key": key, "path": path} for key, path in files.items()]
    return {"name": volume, "secret": {"secretName": name, **({"items": items} if items else {})}}
