"""One table of Modules, each with the field that gets it refused, or None if it is valid."""

import pytest

from tests.harness.build import device_plugin, dra, loader, module

C = "spec.moduleLoader.container"
M = f"{C}.kernelMappings"
ORDER = f"{C}.modprobe.modulesLoadingOrder"
POLICY = "spec.upgradePolicy"
ONE, MANY = {"inTreeModuleToRemove": "a"}, {"inTreeModulesToRemove": ["b"]}
RAW = {"load": ["gpu"], "unload": ["-r", "gpu"]}
BUILD = {"dockerfileConfigMap": {"name": "d"}}


def container(**fields):
    return module(moduleLoader=loader(**fields))


def mapping(on_container=None, **fields):
    """The second mapping, so that a message must get the index right."""
    mappings = [{"literal": "6.1.0"}, {"regexp": ".", **fields}]
    return container(kernelMappings=mappings, **on_container or {})


def modprobe(**fields):
    return container(modprobe={"moduleName": "gpu", **fields})


def sign(*files, **fields):
    return {"keySecret": {"name": "k"}, "certSecret": {"name": "c"}, "filesToSign": files, **fields}


def signing(file, **fields):
    return container(sign=sign(file), modprobe={"moduleName": "gpu", **fields})


def toleration(**fields):
    return module(tolerations=[fields])


def host_path(path):
    volumes = [{"name": "a", "emptyDir": {}}, {"name": "b", "hostPath": {"path": path}}]
    return module(dra=dra(volumes=volumes))


def classes(*items):
    return module(dra=dra(deviceClasses=items))


def plugin_container(**fields):
    return module(devicePlugin=device_plugin(container={"image": "plugin", **fields}))


def policy(**fields):
    return module(upgradePolicy=fields)


_LARGEST = container(
    kernelMappings=[
        {
            "regexp": rf"^6\.1\.{n}-.*\.x86_64$",
            "containerImage": f"registry.example.com/drivers/gpu:{n}-${{KERNEL_FULL_VERSION}}",
            "inTreeModulesToRemove": ["a", "b", "c", "d"],
            "build": BUILD | {"selector": {"example.com/builder": "true"}},
            "sign": sign(*(f"/opt/lib/modules/$KERNEL_FULL_VERSION/{k}.ko" for k in range(8))),
        }
        for n in range(512)
    ]
)
_OPAQUE = {"opaque": {"driver": "a.b", "parameters": {"any": {"thing": [1]}}}}
_SECRET_ENV = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}


def window(**fields):
    return policy(windows=[{"schedule": "0 2 * * 1-5", "duration": "3h", **fields}])


VALID = {
    "repair": module(repair={"steps": ["RestartPlugin", "Reload", "Reboot"], "maxUnhealthy": 2}),
    "kernel updates": module(kernelUpdates={"prepare": True, "holdReboots": "72h"}),
    "kernel updates turned off": module(kernelUpdates={"prepare": False, "holdReboots": ""}),
    "a window with ranges that wrap": window(schedule="50-10/5 22-2 28-3 nov-feb sat-sun"),
    "a window": window(schedule="*/15 2,14 1-7 jan-Mar SUN", timeZone="America/Port-au-Prince"),
    "every control of a rollout": policy(
        strategy="Rolling",
        maxRemovals=0,
        topologyKey="topology.kubernetes.io/zone",
        drainTimeoutSeconds=3600,
        reload="Reboot",
        healthCheck={"container": {"image": "diag:v1"}, "resourceClaimTemplateName": "gpu"},
    ),
    "a startup taint": module(startupTaint="startup-taint.cluster-autoscaler.kubernetes.io/gpu"),
    "a selector alone": module(),
    "an empty selector": module(selector={}),
    "a selector with an empty value": module(selector={"node-role.kubernetes.io/worker": ""}),
    "41 characters with the namespace": module("a" * 34),
    "a name with dots": module("gpu.example.com"),
    "a loader with DRA": module(moduleLoader=loader(version="v1.2_3"), dra=dra()),
    "null for a section": module(dra=None, tolerations=None, devicePlugin=device_plugin()),
    "empty strings for unset fields": mapping(
        {"imagePullPolicy": "", "version": "", "inTreeModuleToRemove": ""},
        literal="",
        containerImage="",
        **MANY,
    ),
    "a relative firmwarePath": modprobe(firmwarePath="firmwareDir/updates"),
    "a parameter with quotes": modprobe(parameters=['cpu_pattern=""']),
    "rawArgs alone": container(modprobe={"rawArgs": RAW}),
    "a modprobedDir": modprobe(modprobedDir="/opt/.config/modprobe.d"),
    "a loading order": modprobe(modulesLoadingOrder=["gpu", "gpu-core", "gpu_bus"]),
    "an image by digest": container(image="gpu@sha256:" + "0" * 64),
    "an image with variables": container(image="gpu:$KERNEL_XYZ-${MOD_NAME}"),
    "images only on the mappings": container(
        image="", kernelMappings=[{"literal": "6", "containerImage": "a:1"}]
    ),
    "each in-tree field on its own mapping": container(
        kernelMappings=[{"literal": "6", **ONE}, {"literal": "7", **MANY}]
    ),
    "an empty build argument": container(build=BUILD | {"buildArgs": [{"name": "A", "value": ""}]}),
    "signing under the default dirName": signing("/opt/lib/modules/*/*.ko"),
    "signing under a dirName that ends in a slash": signing("/d/gpu.ko", dirName="/d/"),
    "signing under the root": signing("/lib/gpu.ko", dirName="/"),
    "tolerating everything": toleration(operator="Exists"),
    "tolerating for a while": toleration(key="a.b/c", effect="NoExecute", tolerationSeconds=0),
    "an allowed hostPath itself": host_path("/dev"),
    "a hostPath with redundant steps": host_path("//./var/lib/a..b/"),
    "quantities as numbers and as strings": plugin_container(
        resources={"limits": {"cpu": 1, "memory": "1Gi"}}, env=[_SECRET_ENV]
    ),
    "probes on a port's name and number, and a security context": plugin_container(
        startupProbe={"httpGet": {"port": "health"}, "failureThreshold": 60},
        livenessProbe={"tcpSocket": {"port": 8080}},
        securityContext={"capabilities": {"drop": ["ALL"]}},
    ),
    "a security context on an init container": module(
        dra=dra(initContainer={"image": "init", "securityContext": {"runAsUser": 1}})
    ),
    "a class with opaque config": classes(
        {"name": "a", "config": [_OPAQUE], "extendedResourceName": "example.com/gpu"}
    ),
    "a percentage of nodes": policy(strategy="Rolling", maxUnavailable="100%", minReadySeconds=0),
    "the most mappings, each with a build and signing": _LARGEST,
}

REFUSED = {
    "42 characters with the namespace": (module("a" * 35), "metadata.name"),
    "a name in capitals": (module("GPU"), "metadata.name"),
    "no spec": (module() | {"spec": None}, "spec"),
    "a null selector": (module(selector=None), "spec.selector"),
    "a selector key with a comma": (module(selector={"a,b": "c"}), "spec.selector"),
    "a selector prefix of 254": (module(selector={"a" * 254 + "/b": "c"}), "spec.selector"),
    "a selector value with a newline": (module(selector={"a": "b\n"}), "spec.selector"),
    "a selector value that is no string": (module(selector={"a": True}), "spec.selector.a"),
    "both plugins": (module(dra=dra(), devicePlugin=device_plugin()), "spec.dra"),
    "a toleration without a key": (toleration(value="a"), "spec.tolerations[0]"),
    "a toleration key with a space": (toleration(key="a b"), "spec.tolerations[0].key"),
    "a toleration value of 64": (toleration(key="a", value="v" * 64), "spec.tolerations[0].value"),
    "Exists with a value": (toleration(operator="Exists", value="a"), "spec.tolerations[0]"),
    "an unknown operator": (toleration(key="a", operator="In"), "spec.tolerations[0].operator"),
    "an unknown effect": (toleration(key="a", effect="Never"), "spec.tolerations[0].effect"),
    "seconds without NoExecute": (toleration(key="a", tolerationSeconds=0), "spec.tolerations[0]"),
    "an empty driverName": (module(dra=dra(driverName="")), "spec.dra.driverName"),
    "a driverName of 254": (module(dra=dra(driverName="a" * 254)), "spec.dra.driverName"),
    "a class name with _": (classes({"name": "a_b"}), "spec.dra.deviceClasses[0].name"),
    "a repeated class": (classes({"name": "a"}, {"name": "a"}), "spec.dra.deviceClasses"),
    "33 selectors": (
        classes({"name": "a", "selectors": [{"cel": {"expression": "true"}}] * 33}),
        "spec.dra.deviceClasses[0].selectors",
    ),
    "33 configs": (
        classes({"name": "a", "config": [_OPAQUE] * 33}),
        "spec.dra.deviceClasses[0].config",
    ),
    "an extended resource without a domain": (
        classes({"name": "a", "extendedResourceName": "gpu"}),
        "spec.dra.deviceClasses[0].extendedResourceName",
    ),
    **{
        f"the hostPath {path!r}": (host_path(path), "spec.dra.volumes[1].hostPath.path")
        for path in ("/etc", "/", "", "dev", "/device", "/var/../etc", "/var/..")
    },
    "a device plugin's hostPath": (
        module(devicePlugin=device_plugin(volumes=[{"name": "a", "hostPath": {"path": "/etc"}}])),
        "spec.devicePlugin.volumes[0].hostPath.path",
    ),
    "a plugin's pull policy": (
        plugin_container(imagePullPolicy="always"),
        "spec.devicePlugin.container.imagePullPolicy",
    ),
    **{
        f"a {probe} on the init container of {field}": (
            module(**{field: plugin(initContainer={"image": "init", probe: {}})}),
            f"spec.{field}.initContainer.{probe}",
        )
        for probe in ("startupProbe", "livenessProbe")
        for field, plugin in (("dra", dra), ("devicePlugin", device_plugin))
    },
    "a number for an env value": (
        plugin_container(env=[{"name": "A", "value": 1}]),
        "spec.devicePlugin.container.env[0].value",
    ),
    "a misspelt field of a core type": (
        plugin_container(resources={"limit": {}}),
        "spec.devicePlugin.container.resources.limit",
    ),
    "a misplaced field": (modprobe(**ONE), f"{C}.modprobe.inTreeModuleToRemove"),
    "a version with a plus": (container(version="1+2"), f"{C}.version"),
    "a loader's pull policy": (container(imagePullPolicy="Maybe"), f"{C}.imagePullPolicy"),
    "no mappings": (container(kernelMappings=[]), M),
    "513 mappings": (container(kernelMappings=[{"literal": "6"}] * 513), M),
    "literal and regexp": (mapping(literal="6"), f"{M}[1]"),
    "neither literal nor regexp": (mapping(regexp=""), f"{M}[1]"),
    "an unclosed group": (mapping(regexp="("), f"{M}[1].regexp"),
    "a look-ahead": (mapping(regexp="(?!6)"), f"{M}[1].regexp"),
    "no image": (container(image=""), f"{M}[0]"),
    "an image without a tag": (container(image="gpu"), f"{C}.containerImage"),
    "a mapping's image without a tag": (mapping(containerImage="gpu"), f"{M}[1].containerImage"),
    "an unclosed brace": (container(image="gpu:${KERNEL_XYZ"), f"{C}.containerImage"),
    "both in-tree fields on the container": (container(**ONE, **MANY), C),
    "both in-tree fields on a mapping": (mapping(**ONE, **MANY), f"{M}[1]"),
    "one on the container, many on a mapping": (mapping(ONE, **MANY), f"{M}[1]"),
    "many on the container, one on a mapping": (mapping(MANY, **ONE), f"{M}[1]"),
    "an option for an in-tree module": (
        container(inTreeModulesToRemove=["--all"]),
        f"{C}.inTreeModulesToRemove[0]",
    ),
    "moduleName and rawArgs": (modprobe(rawArgs={"load": ["a"]}), f"{C}.modprobe"),
    "rawArgs without unload": (container(modprobe={"rawArgs": {"load": ["a"]}}), f"{C}.modprobe"),
    "two words for moduleName": (modprobe(moduleName="a b"), f"{C}.modprobe.moduleName"),
    **{
        f"the modprobedDir {path}": (modprobe(modprobedDir=path), f"{C}.modprobe.modprobedDir")
        for path in ("etc", "/", "/etc/", "/a//b", "/a/./b", "/a/..")
    },
    "an order of one": (modprobe(modulesLoadingOrder=["gpu"]), ORDER),
    "an order with a repeat": (modprobe(modulesLoadingOrder=["gpu", "a", "a"]), ORDER),
    "an order that starts elsewhere": (modprobe(modulesLoadingOrder=["a", "gpu"]), ORDER),
    "an order with a new line": (modprobe(modulesLoadingOrder=["gpu", "a\nb"]), f"{ORDER}[1]"),
    "an order that joins lines": (modprobe(modulesLoadingOrder=["gpu", "a\\"]), f"{ORDER}[1]"),
    "a build selector": (container(build=BUILD | {"selector": {"": "a"}}), f"{C}.build.selector"),
    "nothing to sign": (container(sign=sign()), f"{C}.sign"),
    "signing beside dirName": (signing("/optional/gpu.ko"), f"{C}.sign.filesToSign[0]"),
    "signing above dirName": (signing("/opt/../gpu.ko"), f"{C}.sign.filesToSign[0]"),
    "a mapping signing elsewhere": (
        mapping(sign=sign("/opt/a.ko", "/opt/b.ko", "/c.ko")),
        f"{M}[1].sign.filesToSign[2]",
    ),
    **{
        f"maxUnavailable {most!r}": (policy(maxUnavailable=most), f"{POLICY}.maxUnavailable")
        for most in (0, "0%", "101%", "2")
    },
    **{
        f"maxRemovals {most!r}": (policy(maxRemovals=most), f"{POLICY}.maxRemovals")
        for most in (-1, "0%", "2")
    },
    **{
        f"a window's {field} of {text!r}": (window(**{field: text}), f"{POLICY}.windows[0].{field}")
        for field, texts in {
            "schedule": ("", "0 2 * *", "0 24 * * *", "0 0 2 * * *", "*/0 * * * *"),
            "duration": ("", "0h", "3", "1d"),
            "timeZone": ("Europe/Atlantis", "+02:00", "Local", "../UTC"),
        }.items()
        for text in texts
    },
    **{
        f"a hold of {text!r}": (
            module(kernelUpdates={"prepare": True, "holdReboots": text}),
            "spec.kernelUpdates.holdReboots",
        )
        for text in ("0h", "72", "3d", "-1h")
    },
    "a repair without steps": (module(repair={"steps": []}), "spec.repair.steps"),
    "a repair step twice": (module(repair={"steps": ["Reload"] * 2}), "spec.repair.steps"),
    "a repair of no node": (
        module(repair={"steps": ["Reload"], "maxUnhealthy": "0%"}),
        "spec.repair.maxUnhealthy",
    ),
    "a repair without a rollout": (
        module(repair={"steps": ["Reload"]}, upgradePolicy={"strategy": "Manual"}),
        "spec",
    ),
    "a hold without prepare": (module(kernelUpdates={"holdReboots": "1h"}), "spec.kernelUpdates"),
    "no time to drain": (policy(drainTimeoutSeconds=0), f"{POLICY}.drainTimeoutSeconds"),
    "a topology key with a space": (policy(topologyKey="a b"), f"{POLICY}.topologyKey"),
    "a reboot without a rollout": (policy(strategy="Manual", reload="Reboot"), POLICY),
    "a check without an image": (
        policy(healthCheck={"container": {"image": ""}}),
        f"{POLICY}.healthCheck.container.image",
    ),
    "a startup taint with its effect": (module(startupTaint="a:NoSchedule"), "spec.startupTaint"),
    "Kubernetes' own taint at startup": (
        module(startupTaint="node.kubernetes.io/unschedulable"),
        "spec.startupTaint",
    ),
    "an unknown strategy": (policy(strategy="rolling"), f"{POLICY}.strategy"),
    "no time at all": (policy(progressDeadlineSeconds=0), f"{POLICY}.progressDeadlineSeconds"),
    "negative minReadySeconds": (policy(minReadySeconds=-1), f"{POLICY}.minReadySeconds"),
    "minReadySeconds at the default deadline": (policy(minReadySeconds=600), POLICY),
    "a resource name with a space": (policy(resourceNames=["a b"]), f"{POLICY}.resourceNames[0]"),
}

valid = pytest.mark.parametrize("manifest", VALID.values(), ids=VALID)
refused = pytest.mark.parametrize(("manifest", "field"), REFUSED.values(), ids=REFUSED)
