"""When a Module is refused. The chart's admission policy is generated from these same rules."""

from collections.abc import Iterator

import msgspec

from kmm.api.loader import LoaderContainer
from kmm.api.module import Module
from kmm.api.rollout import UpgradePolicy
from kmm.rules.images import patterns
from kmm.rules.pod_selector import parse_selector
from kmm.rules.validation.checks import (
    Rule,
    Text,
    at_most,
    between,
    number_or_percentage,
    one_of,
    optional,
    required,
)
from kmm.rules.validation.window_rules import DURATION, window_rules

_LOADER = "spec.moduleLoader.container"
_MAPPING = f"{_LOADER}.kernelMappings[]"
_FALLBACK = f"{_LOADER}.fallbackKernelMappings[]"
_MODPROBE = f"{_LOADER}.modprobe"
_PLUGINS = ("spec.dra", "spec.devicePlugin")
_PULL_POLICIES = ("Always", "IfNotPresent", "Never")
_MAX_SECONDS = 2**31 - 1

_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DOMAIN = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = r"[[:alnum:]]([-\w.]{0,61}[[:alnum:]])?"
_STEP_UP = r"(^|/)\.\.(/|$)"
_SUBDOMAIN = Text((f"^{_DOMAIN}$",), never=".{254}")
_LABEL_NAME = Text((f"^({_DOMAIN}/)?{_WORD}$",), never=".{254}/")
_LABEL_VALUE = Text((f"^({_WORD})?$",))
_RESOURCE_NAME = Text((f"^{_DOMAIN}/{_WORD}$",), never=".{254}/")
_HOST_PATH = Text((r"^(/+\.)*/+(dev|sys|var|opt|run)(/|$)",), never=_STEP_UP)
_CLEAN_PATH = Text(("^(/[^/]+)+$",), never=r"/\.\.?(/|$)")
# It becomes an argument of modprobe and a word of softdep.conf.
_KERNEL_MODULE = Text(("^[^-]",), never=r"[[:space:][:cntrl:]\\]")
TEMPLATE = Text((r"^([^$]|\$[^{]|\$\{\w+(:?[-=+]([^$}]|\$[^{}])*\$?)?\})*\$?$",))
"""What kmm.rules.templates can expand, whichever variables are set."""

_NO_SUBDOMAIN = "is no DNS subdomain; use up to 253 lower-case letters, digits, '-' and '.'"
_WORD_REMEDY = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_NO_LABEL_VALUE = f"is no label value; use {_WORD_REMEDY}"
_NO_KERNEL_MODULE = "is no kernel module's name; give one word that does not start with '-'"
_UNREADABLE_STATUS = (
    "another release of KMM may have written it; run that release,"
    " or remove the field with kubectl edit --subresource=status"
)

CEL_VARIABLES = {
    "loader": "object.spec.moduleLoader.container",
    "dirName": "variables.loader.modprobe.?dirName.orValue('')",
    "root": "variables.dirName == '' ? '/opt/' :"
    " variables.dirName + (variables.dirName.endsWith('/') ? '' : '/')",
}
"""Evaluated only by the rules that use them."""

VERSION_TOGGLED = (
    f"{_LOADER}.version: cannot be set or cleared on an existing moduleLoader;"
    " delete the Module and create it again"
)


def problems(module: Module) -> list[str]:
    """Return what is wrong with the Module, each as "path.to.field: fault; remedy"."""
    if module.unreadable:
        return [unreadable_problem(module.unreadable)]
    oversize = [problem for rule in LIMITS for problem in rule.problems(module)]
    oversize = oversize or _oversize_regexps(module)
    found = oversize or [problem for rule in RULES for problem in rule.problems(module)]
    return found or _malformed_pod_selector(module)


def _malformed_pod_selector(module: Module) -> list[str]:
    """It may have either of two forms, which its schema cannot say."""
    try:
        parse_selector(module.spec.upgrade_policy.pod_selector)
    except msgspec.ValidationError as error:
        remedy = "give matchLabels and matchExpressions, or plain labels"
        return [f"spec.upgradePolicy.podSelector: {error}; {remedy}"]
    return []


def unreadable_problem(decoding_error: str) -> str:
    fault, _, path = decoding_error.partition(" - at `$.")
    remedy = _UNREADABLE_STATUS if path.startswith("status") else "correct the field"
    return f"{path.rstrip('`') or 'spec'}: {fault}; {remedy}"


def _set(field: str, of: str = "self") -> str:
    """CEL for a string or a list that is present and not empty."""
    return f"{of}.?{field.replace('.', '.?')}.optMap(it, size(it) > 0).orValue(false)"


def _oversize_regexps(module: Module) -> list[str]:
    """CEL cannot measure a regexp, so this rule alone is not in the admission policy."""
    if module.spec.module_loader is None:
        return []
    container = _loader(module)
    first, fallback = container.kernel_mappings, container.fallback_kernel_mappings
    index = patterns.first_past_limit(mapping.regexp for mapping in first + fallback)
    if index is None:
        return []
    field = "kernelMappings"
    if index >= len(first):
        field, index = "fallbackKernelMappings", index - len(first)
    return [
        f"{_LOADER}.{field}[{index}].regexp: with this one, the regexps compile to more than"
        f" {patterns.MAX_SIZE:,} instructions; use smaller repeat counts, and [a-z] for \\pL"
    ]


def selector_rules(path: str) -> Iterator[Rule]:
    yield Rule(
        path,
        f"has a key that is no label name; use an optional DNS prefix and '/', then {_WORD_REMEDY}",
        lambda labels, _: all(map(_LABEL_NAME.holds, labels)),
        f"self.all(key, {_LABEL_NAME.cel('key')})",
    )
    yield Rule(
        path,
        f"has a value that {_NO_LABEL_VALUE}",
        lambda labels, _: all(map(_LABEL_VALUE.holds, labels.values())),
        f"self.all(key, {_LABEL_VALUE.cel('self[key]')})",
    )


def _limits() -> Iterator[Rule]:
    yield at_most("spec.selector", 64, "labels")
    yield at_most("spec.tolerations", 128)
    for path in (_MAPPING, _FALLBACK):
        yield at_most(path.removesuffix("[]"), 512)
        yield at_most(f"{path}.regexp", 4096, "characters")
    yield at_most(f"{_MODPROBE}.parameters", 256)
    yield at_most(f"{_MODPROBE}.modulesLoadingOrder", 128)
    for path in (_LOADER, _MAPPING, _FALLBACK):
        yield at_most(f"{path}.containerImage", 1024, "characters")
        yield at_most(f"{path}.inTreeModulesToRemove", 128)
        yield at_most(f"{path}.sign.filesToSign", 256)
    for path in _PLUGINS:
        yield at_most(f"{path}.volumes", 128)
    yield at_most("spec.upgradePolicy.windows", 32)
    yield at_most("spec.upgradePolicy.windows[].schedule", 256, "characters")
    yield at_most("spec.dra.deviceClasses", 128)
    yield at_most("spec.dra.deviceClasses[].selectors", 32)
    yield at_most("spec.dra.deviceClasses[].config", 32)


def _placement() -> Iterator[Rule]:
    yield Rule(
        "metadata.name",
        "with the namespace it passes 41 characters, too many for a node label; shorten either",
        lambda name, module: len(name + module.metadata.namespace) <= 41,
        "size(self) + size(request.namespace) <= 41",
    )
    yield required("metadata.name", _SUBDOMAIN, _NO_SUBDOMAIN)
    yield from selector_rules("spec.selector")
    yield optional("spec.startupTaint", _LABEL_NAME, "is no taint key; write it as a label name")
    yield optional(
        "spec.startupTaint",
        Text(("",), never=r"^(node\.kubernetes\.io/|kmm\.node\.kubernetes\.io/upgrading$)"),
        "is a taint that Kubernetes or KMM manages; name one that only new nodes carry",
    )
    path = "spec.tolerations[]"
    yield optional(f"{path}.key", _LABEL_NAME, "is no taint key; write it as a label name")
    yield optional(f"{path}.value", _LABEL_VALUE, _NO_LABEL_VALUE)
    yield one_of(f"{path}.operator", "Equal", "Exists")
    yield one_of(f"{path}.effect", "NoSchedule", "PreferNoSchedule", "NoExecute")
    yield Rule(
        path,
        "has no key; give one, or set operator to Exists",
        lambda t, _: t.key or t.operator == "Exists",
        f"{_set('key')} || self.?operator.orValue('') == 'Exists'",
    )
    yield Rule(
        path,
        "has a value that the operator Exists would ignore; remove it, or use Equal",
        lambda t, _: not (t.value and t.operator == "Exists"),
        f"!({_set('value')} && self.?operator.orValue('') == 'Exists')",
    )
    yield Rule(
        path,
        "has tolerationSeconds; remove it, or set effect to NoExecute",
        lambda t, _: t.toleration_seconds is None or t.effect == "NoExecute",
        "!has(self.tolerationSeconds) || self.?effect.orValue('') == 'NoExecute'",
    )


def _plugins() -> Iterator[Rule]:
    yield Rule(
        "spec.dra",
        "is set along with spec.devicePlugin; remove one of them",
        lambda _, module: not module.spec.device_plugin,
        "!has(object.spec.devicePlugin)",
    )
    yield required("spec.dra.driverName", _SUBDOMAIN, _NO_SUBDOMAIN)
    yield required("spec.dra.deviceClasses[].name", _SUBDOMAIN, _NO_SUBDOMAIN)
    yield Rule(
        "spec.dra.deviceClasses",
        "repeats a name; give each class its own",
        lambda classes, _: len({c.name for c in classes}) == len(classes),
        "self.all(a, self.exists_one(b, a.name == b.name))",
    )
    for path in ("dra.deviceClasses[].extendedResourceName", "upgradePolicy.resourceNames[]"):
        message = "is no extended resource's name; write it like example.com/gpu"
        yield optional(f"spec.{path}", _RESOURCE_NAME, message)
    for path in _PLUGINS:
        message = "is not allowed; use a path in /dev, /sys, /var, /opt or /run with no '..' step"
        yield required(f"{path}.volumes[].hostPath.path", _HOST_PATH, message)
        yield one_of(f"{path}.container.imagePullPolicy", *_PULL_POLICIES)
        yield one_of(f"{path}.initContainer.imagePullPolicy", *_PULL_POLICIES)
        for probe in ("startupProbe", "livenessProbe"):
            message = "is not allowed on an init container; move it to the container"
            yield Rule(f"{path}.initContainer.{probe}", message, lambda *_: False, "false")


def _container() -> Iterator[Rule]:
    yield optional(f"{_LOADER}.version", _LABEL_VALUE, _NO_LABEL_VALUE)
    yield one_of(f"{_LOADER}.imagePullPolicy", *_PULL_POLICIES)
    yield Rule(
        f"{_LOADER}.kernelMappings", "is empty; add a mapping", lambda m, _: m, "size(self) > 0"
    )


def _mapping(path: str) -> Iterator[Rule]:
    yield Rule(
        path,
        "has both or neither of literal and regexp; set exactly one",
        lambda m, _: bool(m.literal) != bool(m.regexp),
        f"{_set('literal')} != {_set('regexp')}",
    )
    message = "does not compile; use RE2 syntax, which has no look-around or back-references"
    yield Rule(
        f"{path}.regexp",
        message,
        lambda regexp, _: patterns.compile_pattern(regexp).program,
        # CEL cannot catch an error. The server then quotes the expression, this message with it.
        f"string(''.matches(self)) != '{path}.regexp: {message}'",
    )
    yield Rule(
        path,
        "has no image; set containerImage here or on the container",
        lambda m, module: m.container_image or _loader(module).container_image,
        f"{_set('containerImage')} || {_set('containerImage', 'variables.loader')}",
    )


def _images(path: str) -> Iterator[Rule]:
    """The fields that the container and each of its mappings both have."""
    yield optional(f"{path}.containerImage", Text(("[:@]",)), "has no tag or digest; add one")
    for field in ("containerImage", "sign.unsignedImage", "sign.filesToSign[]"):
        message = "has a ${ that starts no variable; write ${NAME} or ${NAME:-default}"
        yield optional(f"{path}.{field}", TEMPLATE, message)
    for field in ("inTreeModuleToRemove", "inTreeModulesToRemove[]"):
        yield optional(f"{path}.{field}", _KERNEL_MODULE, _NO_KERNEL_MODULE)
    one, many = "inTreeModuleToRemove", "inTreeModulesToRemove"
    yield Rule(
        path,
        f"mixes {one} with {many}, here or on the container; use only {many}",
        lambda own, module: (
            not any(c.in_tree_module_to_remove for c in (own, _loader(module)))
            or not any(c.in_tree_modules_to_remove for c in (own, _loader(module)))
        ),
        " || ".join(f"!({_set(f)} || {_set(f, 'variables.loader')})" for f in (one, many)),
    )
    yield from selector_rules(f"{path}.build.selector")
    yield Rule(
        f"{path}.sign",
        "has no filesToSign; list the kernel modules to sign",
        lambda sign, _: sign.files_to_sign,
        _set("filesToSign"),
    )
    yield Rule(
        f"{path}.sign.filesToSign[]",
        "is outside modprobe.dirName; give a path under it (/opt by default) with no '..' step",
        lambda file, module: (
            file.startswith(_loader(module).modprobe.root.removesuffix("/") + "/")
            and "/../" not in file + "/"
        ),
        "self.startsWith(variables.root) && !(self + '/').contains('/../')",
    )


def _modprobe() -> Iterator[Rule]:
    name, load, unload = _set("moduleName"), _set("rawArgs.load"), _set("rawArgs.unload")
    yield Rule(
        _MODPROBE,
        "has both moduleName and rawArgs; remove one of them",
        lambda m, _: not (m.module_name and (m.raw_args.load or m.raw_args.unload)),
        f"!({name} && ({load} || {unload}))",
    )
    yield Rule(
        _MODPROBE,
        "has no moduleName; set it, or both rawArgs.load and rawArgs.unload",
        lambda m, _: m.module_name or (m.raw_args.load and m.raw_args.unload),
        f"{name} || {load} && {unload}",
    )
    yield optional(f"{_MODPROBE}.moduleName", _KERNEL_MODULE, _NO_KERNEL_MODULE)
    message = "is no absolute, clean path; write it like /etc/modprobe.d, with no '.' or '..' step"
    yield optional(f"{_MODPROBE}.modprobedDir", _CLEAN_PATH, message)
    path = f"{_MODPROBE}.modulesLoadingOrder"
    yield required(f"{path}[]", _KERNEL_MODULE, _NO_KERNEL_MODULE)
    yield Rule(
        path,
        "has one name; list at least two, or remove it",
        lambda order, _: len(order) != 1,
        "size(self) != 1",
    )
    yield Rule(
        path,
        "repeats a name; list each once",
        lambda order, _: len(set(order)) == len(order),
        "self.all(a, self.exists_one(b, a == b))",
    )
    yield Rule(
        path,
        "does not start with moduleName; put that first",
        lambda order, module: not order or order[0] == _loader(module).modprobe.module_name,
        "size(self) == 0 || self[0] == variables.loader.modprobe.?moduleName.orValue('')",
    )


def _upgrade_policy() -> Iterator[Rule]:
    path = "spec.upgradePolicy"
    yield number_or_percentage(f"{path}.maxUnavailable", 1)
    for field, least in (("progressDeadlineSeconds", 1), ("minReadySeconds", 0)):
        yield between(f"{path}.{field}", least, _MAX_SECONDS)
    yield number_or_percentage(f"{path}.maxRemovals", 0)
    yield between(f"{path}.drainTimeoutSeconds", 1, _MAX_SECONDS)
    yield optional(f"{path}.topologyKey", _LABEL_NAME, "is no label name; give a node label's key")
    yield Rule(
        path,
        "has reload: Reboot, which only a rollout does; set strategy to Rolling",
        lambda policy, _: policy.reload != "Reboot" or policy.strategy not in ("", "Manual"),
        "self.?reload.orValue('') != 'Reboot' || !(self.?strategy.orValue('') in ['', 'Manual'])",
    )
    check = f"{path}.healthCheck"
    yield required(f"{check}.container.image", Text((r"^\S+$",)), "is no image; give one")
    yield one_of(f"{check}.container.imagePullPolicy", *_PULL_POLICIES)
    yield optional(f"{check}.resourceClaimTemplateName", _SUBDOMAIN, _NO_SUBDOMAIN)
    yield from window_rules(f"{path}.windows[]")
    default = UpgradePolicy()
    yield Rule(
        path,
        "no node could be healthy in time; make progressDeadlineSeconds"
        f" ({default.progress_deadline_seconds} by default) greater than minReadySeconds"
        f" ({default.min_ready_seconds} by default)",
        lambda policy, _: policy.min_ready_seconds < policy.progress_deadline_seconds,
        f"self.?minReadySeconds.orValue({default.min_ready_seconds})"
        f" < self.?progressDeadlineSeconds.orValue({default.progress_deadline_seconds})",
    )


def _repair() -> Iterator[Rule]:
    yield at_most("spec.repair.steps", 3)
    yield Rule(
        "spec.repair.steps",
        "is empty or names a step twice; list some of RestartPlugin, Reload and Reboot",
        lambda steps, _: 0 < len(steps) == len(set(steps)),
        "size(self) > 0 && self.all(step, self.exists_one(other, other == step))",
    )
    yield number_or_percentage("spec.repair.maxUnhealthy", 1)
    strategy = "self.?upgradePolicy.?strategy.orValue('')"
    version = "self.?moduleLoader.?container.?version.orValue('')"
    yield Rule(
        "spec",
        "has repair, which only a rollout does; set upgradePolicy.strategy to Rolling",
        lambda spec, _: (
            not spec.repair
            or spec.upgrade_policy.strategy == "Rolling"
            or not (spec.upgrade_policy.strategy or spec.version)
        ),
        f"!has(self.repair) || {strategy} == 'Rolling' || {strategy} + {version} == ''",
    )


def _kernel_updates() -> Iterator[Rule]:
    path = "spec.kernelUpdates"
    yield optional(f"{path}.holdReboots", DURATION, "is no duration; write it like 72h or 1h30m")
    yield Rule(
        path,
        "has holdReboots, but nothing looks for the kernels to hold; set prepare to true",
        lambda updates, _: updates.prepare or not updates.hold_reboots,
        f"self.?prepare.orValue(false) || !{_set('holdReboots')}",
    )


def _loader(module: Module) -> LoaderContainer:
    assert module.spec.module_loader
    return module.spec.module_loader.container


LIMITS = tuple(_limits())
RULES = (
    *_placement(),
    *_plugins(),
    *_container(),
    *_mapping(_MAPPING),
    *_mapping(_FALLBACK),
    *_images(_LOADER),
    *_images(_MAPPING),
    *_images(_FALLBACK),
    *_modprobe(),
    *_upgrade_policy(),
    *_repair(),
    *_kernel_updates(),
)
