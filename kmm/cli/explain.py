"""kmm explain: the facts that the rules weigh for a Module on a node, and the result."""

from collections.abc import Iterator
from typing import Literal

import click
from msgspec import field, to_builtins
from rich.text import Text

from informers.resource import Key, Value
from kmm import labels
from kmm.api.core import Node
from kmm.api.loader import LoaderContainer
from kmm.api.module import Condition
from kmm.cli.cluster import ClusterState, belongs_to
from kmm.cli.leader import Leadership, describe_vacancy
from kmm.cli.report import (
    COMPUTED_STATES,
    Devices,
    NodeReport,
    Reporter,
    colour,
    further_problems,
    observed,
)
from kmm.cli.status import UNOBSERVED
from kmm.cli.target import Target
from kmm.cli.terminal import dump, show, styled, table
from kmm.rules import pods, taints
from kmm.rules.images import distributions, kernels
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver
from kmm.rules.node import repair
from kmm.rules.node.assignment import Assignment, Failed, NoVerdict, Origin
from kmm.rules.node.kernel_state import rebooted
from kmm.rules.node.model import (
    ModuleOnNode,
    NodePlan,
    StartCheck,
    StartPull,
    StartWorker,
    StopMode,
    StopPod,
    name_users,
)
from kmm.rules.node.workers import unbuilt
from kmm.rules.states import State
from kmm.rules.text import join_first

Result = Literal["ok", "no", "wait", "fail"]
_COLOURS = {"ok": "green", "no": "", "wait": "yellow", "fail": "red"}
_ORIGINS = {
    Origin.SPEC: "the spec asked for it, and no canary was needed",
    Origin.LEDGER: "it was known to work when the node had no driver",
    Origin.UPGRADE: "the rollout upgraded the node to it",
    Origin.ROLLBACK: "the node was taken back to it",
    Origin.ADOPTED: "the node was found with it",
}
_WORKERS = {"Load": "loader", "Unload": "unloader", "Reboot": "rebooter"}


class Step(Value, frozen=True):
    step: str
    result: Result
    detail: str


class Explanation(Value, frozen=True, omit_defaults=False):
    namespace: str
    name: str
    result: NodeReport = field(name="verdict")
    steps: list[Step]
    next: list[str]
    conditions: tuple[Condition, ...]


def explain(target: Target, name: str | None, node_name: str, output: str | None) -> None:
    """Without a name, explain every Module that selects the node or has something on it."""
    named = target.module(name).metadata.key if name else None
    cluster = ClusterState(target, node=node_name)
    node = cluster.caches.nodes.get(Key("", node_name))
    if node is None:
        hint = "; to explain a Module, add a node's name" if named is None else ""
        raise click.ClickException(f"no node {node_name}{hint}")
    cached = cluster.caches.snapshot(node)
    known = sorted({*(each.metadata.key for each in cluster.caches.modules.all()), *cached.traces})
    keys = [named] if named else [key for key in known if belongs_to(cached, key)]
    found = [_explain(cluster, key, node) for key in keys]
    vacancy = Leadership(target.client).vacancy()
    if output:
        data = to_builtins(found[0]) if named else {"node": node_name, "modules": found}
        dump(data | ({"noLeader": vacancy} if vacancy else {}), output)
        return
    if vacancy:
        show(styled(f"Note: {describe_vacancy(vacancy)}", "yellow"), "")
    for each in found:
        show(*([] if each is found[0] else [""]))
        _print(each, cached.resolve(Key(each.namespace, each.name)))
    if not named:
        others = [f"{k} on {node_name} is {cached.plan(k).reason}" for k in known if k not in keys]
        if not found:
            show(f"No Module selects {node_name}.")
        show(*([""] if others else []), *others)


def _explain(cluster: ClusterState, key: Key, node: Node) -> Explanation:
    snapshot = cluster.snapshot(key, node)
    module, seen, plan = snapshot.resolve(key), snapshot.view(key), snapshot.plan(key)
    report = Reporter(cluster).node(key, snapshot)
    steps = [
        *_selection(module, seen, plan),
        *_driver(module, seen, plan),
        *_kernel_module(module, seen, plan),
        *_plugin(module, seen, plan, report.devices),
        *_health(module, seen, plan),
    ]
    conditions = module.module.status.conditions if module.module else ()
    return Explanation(*key, report, steps, list(_actions(plan)), conditions)


def _print(explanation: Explanation, module: ResolvedModule) -> None:
    result, steps = explanation.result, explanation.steps
    state = styled(result.state, colour(result.state))
    cause = styled(f": {result.detail}" if result.detail else "")
    rows = ((each.step, styled(each.result, _COLOURS[each.result]), each.detail) for each in steps)
    show(Text.assemble(f"{module.key} on {result.node} is ", state, cause), "")
    show(table(("STEP", "RESULT", "DETAIL"), rows))
    notes = [f"Next, the manager will {action}." for action in explanation.next]
    notes += [f"Note: {UNOBSERVED}"] if module.module and not observed(module.module) else []
    notes += [
        f"The Module reports {each.reason}: {each.message}"
        for each in further_problems(explanation.conditions, COMPUTED_STATES)
    ]
    show(*([""] if notes else []), *notes)


def describe_mapping(container: LoaderContainer, kernel: str) -> str:
    """Say which of a valid container's mappings a kernel gets."""
    mapping = kernels.mapping_for(container, kernel)
    if mapping is None:
        tried = join_first(each.literal or each.regexp for each in container.kernel_mappings)
        advice = distributions.advice(kernel)
        # A long list of regexps would only hide the advice.
        listed = "" if advice and len(tried) > 80 else tried
        unmatched = f"{kernel} matches none of the kernel mappings {listed}".rstrip()
        return f"{unmatched}; {advice}" if advice else unmatched
    rule = f"literal {mapping.literal}" if mapping.literal else f"regexp {mapping.regexp}"
    return f"{kernel} matches kernelMappings[{container.kernel_mappings.index(mapping)}], {rule}"


def _selection(module: ResolvedModule, seen: ModuleOnNode, plan: NodePlan) -> Iterator[Step]:
    node, selector = seen.node, module.spec.selector
    if module.gone:
        yield Step("Module", "no", "it is being deleted")
    elif module.problems:
        yield Step("Module", "fail", f"nodes keep what they have: {'; '.join(module.problems)}")
    elif module.frozen:
        yield Step("Module", "wait", "nodes keep what they have until the manager has its spec")
    else:
        yield Step("Module", "ok", f"it is valid, and its upgrade strategy is {module.strategy}")
    if node.up_since is None:
        yield Step("Node", "wait", "it is not ready")
    lacking = [f"{k}={v}" for k, v in selector.items() if node.metadata.labels.get(k) != v]
    if lacking:
        yield Step("Selector", "wait" if plan.selected else "no", f"it lacks {join_first(lacking)}")
    else:
        having = join_first(f"{key}={value}" for key, value in selector.items())
        yield Step("Selector", "ok", f"the node has {having}" if having else "it takes every node")
    for each in seen.missing:
        how = "is loaded, but its label is withdrawn" if each.loaded else "is not loaded yet"
        yield Step("Dependency", "wait", f"{each.module} {how}")
    if foreign := taints.untolerated(node, module.spec.pod_tolerations):
        yield Step(
            "Taints", "no", f"it does not tolerate {join_first(map(taints.describe, foreign))}"
        )
    else:
        yield Step("Taints", "ok", "all are tolerated" if node.spec.taints else "the node has none")


def _driver(module: ResolvedModule, seen: ModuleOnNode, plan: NodePlan) -> Iterator[Step]:
    if not plan.selected:
        return
    node, current = seen.node, module.current(seen.node).config
    if module.spec.module_loader:
        mapping = describe_mapping(module.snapshot.container, node.kernel)
        yield Step("Kernel", "ok" if current else "fail", mapping)
    if (version := module.spec.version) and module.follows_version_label:
        label = labels.version_module(*module.key)
        asked = node.metadata.labels.get(label)
        detail = f"the spec has {version}, and the label {label} is {asked or 'not set'}"
        yield Step("Version", "ok" if asked == version else "wait", detail)
    if seen.rival:
        yield Step("Owner", "wait", f"the Module {seen.rival.module} has {seen.rival.driver}")
    if (assignment := plan.decision.assignment) and module.rolling and plan.wanted:
        assigned = plan.wanted.config.container_image
        yield Step("Assignment", "ok", f"{assigned}: {_ORIGINS[assignment.origin]}")
    if upgrade := module.upgrades.get(node.metadata.name):
        phase = f"{'rolling back, ' if upgrade.rolling_back else ''}{upgrade.phase}"
        phase = f"the repair {upgrade.repair}, {phase}" if upgrade.repair else phase
        yield Step("Rollout", "wait", f"{phase}: {upgrade.waiting_for}".removesuffix(": "))
    elif plan.turn or plan.state in (State.SKIPPED, State.OPTED_OUT):
        yield Step("Rollout", "wait", "its turn is to come" if plan.turn else "it is passed over")
    # A rollout also needs the image that is loaded and the one to go back to. Show the next one.
    entry = module.entry(plan.turn.goal) if plan.turn else plan.wanted
    image = module.image_of(entry, node) if entry else None
    if wait := image and unbuilt(module, image):
        yield Step("Image", "fail" if wait.state.failed else "wait", wait.detail)
    elif entry:
        yield Step("Image", "ok", f"the node is to have {entry.config.container_image}")
    for each in plan.findings:
        yield Step("Check", "fail", f"a fault of the {each.fault.name.lower()}: {each.message}")
    # The check's Pod goes once the node has been judged, and its findings with it.
    verdict = None if plan.findings or assignment is None else assignment.verdict
    if isinstance(verdict, Failed | NoVerdict) and verdict.attempt == module.attempt:
        yield Step("Verdict", "fail" if isinstance(verdict, Failed) else "wait", verdict.message)


def _kernel_module(module: ResolvedModule, seen: ModuleOnNode, plan: NodePlan) -> Iterator[Step]:
    for worker in filter(None, [seen.worker]):
        failure, pod = pods.failure_message(worker.pod), worker.pod
        result: Result = "ok" if worker.succeeded else "fail" if failure else "wait"
        how = failure if result == "fail" else pod.status.phase
        yield Step("Worker", result, f"the {_WORKERS[worker.action]} {pod.metadata.name}: {how}")
    if plan.state is State.NEEDS_REBOOT:
        yield Step("Oops", "fail", plan.detail)
    loaded, wanted = plan.loaded, plan.wanted
    if loaded:
        stays = wanted and same_driver(loaded, wanted) and not plan.leaving
        fate = "" if stays else ", to be unloaded" if plan.leaving else ", kept for now"
        yield Step("Loaded", "ok" if stays else "wait", loaded.config.container_image + fate)
    elif module.spec.module_loader or wanted:
        why = "nothing since the node booted" if rebooted(seen) else "nothing"
        yield Step("Loaded", "wait" if wanted else "no", why)
    else:
        return
    label = labels.ready(*module.key)
    if label in seen.node.metadata.labels:
        yield Step("Label", "ok", f"the node has {label}")
    else:
        yield Step("Label", "no", f"the node lacks {label}")


def _plugin(
    module: ResolvedModule, seen: ModuleOnNode, plan: NodePlan, devices: Devices | None
) -> Iterator[Step]:
    for pod in seen.plugins:
        name, failure = pod.metadata.name, pods.failure_message(pod)
        if pod.ready:
            yield Step("Plugin", "ok", f"{name} is ready")
        elif failure and not pod.metadata.deleting:
            yield Step("Plugin", "fail", f"{name}: {failure}")
        else:
            how = "stopping" if pod.metadata.deleting else "not ready"
            yield Step("Plugin", "wait", f"{name} is {how}")
    if module.role and not seen.plugins:
        yield Step("Plugin", "no", f"there is no {module.role} Pod on the node")
    if devices and devices.published is not None:
        yield _devices(devices, plan)
    if devices and devices.unhealthy:
        yield Step("Health", "fail", f"reported unhealthy: {join_first(devices.unhealthy)}")
    if seen.users:
        result: Result = "wait" if plan.state is State.WAITING_FOR_HOLDERS else "ok"
        yield Step("Holders", result, f"devices are held by {name_users(seen.users)}")
    if seen.dependents:
        result = "wait" if plan.state is State.WAITING_FOR_DEPENDENTS else "ok"
        yield Step("Dependents", result, f"it is needed by {join_first(seen.dependents)}")


def _devices(devices: Devices, plan: NodePlan) -> Step:
    counts = f"{devices.published} published, {devices.tainted} tainted"
    if devices.resources:
        counts = f"{devices.published} allocatable as {join_first(devices.resources)}"
    if devices.best:
        return Step("Devices", "fail" if plan.fault else "wait", f"{counts}; it had {devices.best}")
    return Step("Devices", "ok" if devices.published else "no", counts)


def _health(module: ResolvedModule, seen: ModuleOnNode, plan: NodePlan) -> Iterator[Step]:
    assignment = plan.decision.assignment or Assignment()
    if unhealthy := assignment.unhealthy:
        why = plan.fault or "it has yet to stay healthy"
        yield Step("Health", "fail", f"unhealthy since {unhealthy.since:%FT%TZ}: {why}")
    elif plan.health and not assignment.upgrade:
        yield Step("Health", "fail" if plan.health.state.failed else "wait", plan.health.detail)
    tried = f"tried {', '.join(assignment.repairs.tried)}" if assignment.repairs else ""
    if unhealthy and unhealthy.quarantined:
        retry = f"kmm repair retry {seen.node.metadata.name}"
        yield Step("Repair", "fail", f"{tried}; quarantined until it recovers, or `{retry}`")
    elif unhealthy and unhealthy.own_fault:
        step = repair.next_step(module, seen)
        following = f"next is {step}" if step else "spec.repair has no further step for it"
        yield Step("Repair", "wait" if step else "no", f"{tried}; {following}".removeprefix("; "))
    elif tried:
        yield Step("Repair", "ok", tried)


def _actions(plan: NodePlan) -> Iterator[str]:
    for label, value in plan.labels.items():
        yield f"remove the label {label}" if value is None else f"set the label {label}={value}"
    for step in plan.steps:
        match step:
            case StartWorker(action, entry):
                yield f"start the {_WORKERS[action]} of {entry.config.container_image}"
            case StartPull(images):
                yield f"pull {join_first(each.image for each in images if each.image)}"
            case StartCheck(name):
                yield f"start the health check {name}"
            case StopPod(pod, mode):
                verb = {
                    StopMode.DELETE: "delete",
                    StopMode.CANCEL: "cancel",
                    StopMode.RETRY: "replace",
                    StopMode.RECHECK: "in a while replace",
                }
                yield f"{verb[mode]} the Pod {pod.metadata.name}"
