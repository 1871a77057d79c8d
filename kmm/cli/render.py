"""kmm render: what the manager would make of a manifest, by the manager's own builders."""

from collections.abc import Iterator
from typing import Any

import click

from informers.resource import Key, Meta, Resource
from kmm.api.core import DAEMON_SETS, PODS, Json, Node, NodeInfo, NodeStatus
from kmm.api.dra import DEVICE_CLASSES
from kmm.api.images import ImageSpec
from kmm.api.module import Module
from kmm.api.nmc import NMCS, Entry
from kmm.cli import manifests
from kmm.cli.explain import describe_mapping
from kmm.cli.terminal import dump, plain, warn
from kmm.manager.config import Config
from kmm.manifests.daemonset import daemon_set
from kmm.manifests.device_class import device_class
from kmm.manifests.image_pods import build_arguments, job_pods
from kmm.manifests.worker_pod import worker_pod
from kmm.rules.images.distributions import caveat
from kmm.rules.images.dockerfiles import missing_arguments
from kmm.rules.images.kernels import ARCHITECTURE_LABEL, architecture_in, unknown_variables
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import snapshot_of

NODE = "example-node"


def render(
    filename: str, kernel: str | None, architecture: str | None, namespace: str, output: str
) -> None:
    file = manifests.read(filename, namespace)
    architecture = architecture or architecture_in(kernel or "") or "amd64"
    node = Node(
        Meta(NODE, labels={ARCHITECTURE_LABEL: architecture}),
        status=NodeStatus(NodeInfo(kernel or "")),
    )
    notes, objects, entries, unmapped = [], list[Json](), [], []
    for module in file.modules:
        key, snapshot = module.metadata.key, snapshot_of(module.spec)
        if module.spec.module_loader is None:
            notes.append(f"{key}: loads no kernel module")
        elif not kernel:
            raise click.UsageError(f"{key} loads a kernel module, so --kernel is needed")
        else:
            resolved = ResolvedModule(key, module, (snapshot,))
            mapping = f"{key}: {describe_mapping(snapshot.container, node.kernel)}"
            for note in unknown_variables(snapshot.container):
                warn(f"{key}: {note}")
            entry = resolved.entry(resolved.current(node))
            if entry is None:
                unmapped.append(mapping)
                continue
            notes += [mapping, f"{key}: the image is {entry.config.container_image}"]
            for note in _missing_arguments(file, key, resolved.image_of(entry, node)):
                warn(f"{key}: {note}")
            image = resolved.image_of(entry, node)
            if image and image.build and image.build.node_headers and (note := caveat(node.kernel)):
                warn(f"{key}: {node.kernel} is built from a node's headers, but {note}")
            entries.append(entry)
            objects += _pods(resolved, module, entry, node)
        objects += _plugin(module)
    if entries:
        objects.insert(0, _typed(NMCS, {"metadata": {"name": NODE}, "spec": {"modules": entries}}))

    if output == "yaml":
        for note in notes:
            click.echo(f"# {plain(note)}")
        for each in objects:
            dump(each, output)
    elif notes:
        dump({"apiVersion": "v1", "kind": "List", "items": objects}, output)
    if unmapped:
        raise click.ClickException(plain("; ".join(unmapped)))


def _missing_arguments(
    file: manifests.Manifests, module: Key, image: ImageSpec | None
) -> list[str]:
    """Check the image's Dockerfile, if its ConfigMap is in the same file."""
    if image is None or image.build is None:
        return []
    config_map = Key(module.namespace, image.build.dockerfile_config_map.name)
    return missing_arguments(file.dockerfiles.get(config_map, ""), build_arguments(module, image))


def _pods(resolved: ResolvedModule, module: Module, entry: Entry, node: Node) -> Iterator[Json]:
    settings, image = Config().settings({}), resolved.image_of(entry, node)
    jobs = job_pods(module, image, settings) if image else []
    loader = worker_pod("Load", entry, node, module.spec.image_repo_secret, settings)
    return (_typed(PODS, pod) for pod in (*jobs, loader))


def _plugin(module: Module) -> Iterator[Json]:
    key, spec = module.metadata.key, module.spec
    if plugin := spec.dra or spec.device_plugin:
        yield _typed(
            DAEMON_SETS,
            daemon_set(key, spec, plugin, spec.version, has_loader=bool(spec.module_loader)),
        )
    for template in spec.dra.device_classes if spec.dra else ():
        yield _typed(DEVICE_CLASSES, device_class(key, template))


def _typed(resource: Resource[Any], body: Json) -> Json:
    return {"apiVersion": resource.api_version(), "kind": resource.kind, **body}
