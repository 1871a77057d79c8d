"""What a node pulls and checks before its turn, so that no upgrade or rollback stalls half-way."""

from kmm.api.nmc import Entry
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import plugin_of, same_driver
from kmm.rules.node.assignment import Purpose
from kmm.rules.node.model import Decision, ModuleOnNode, Turn
from kmm.rules.node.pulling import Pull, driver_image
from kmm.rules.pods import WORKER_IMAGE, Image


def pull_ahead(module: ResolvedModule, node: ModuleOnNode, decision: Decision) -> list[Pull]:
    turn, runs = decision.turn, decision.revision
    if turn is None:
        return []
    goal, entry, is_forward = turn.goal, module.entry(turn.goal), turn.purpose is Purpose.UPGRADE
    reloads = not same_driver(goal, runs)
    images = _for_reload(module, node, turn) if reloads else []
    if turn.repair in ("Reload", "Reboot"):
        # The kubelet may have collected the image of a driver that was loaded long ago.
        images = _for_load(entry)

    rollout = module.rollout
    # While nothing may start, the time is used to pull.
    waits = rollout and not rollout.failure and (module.paused or rollout.next_window)
    due = node.node.metadata.name in module.upgrades or bool(waits)

    snapshot = goal.id.plugin and module.plugin_sets.stored.get(goal.id.plugin)
    plugin = plugin_of(snapshot) if snapshot and goal.id.plugin != runs.id.plugin else None
    second_pod = []
    if plugin:
        containers = {"plugin": plugin.container, "plugin-init": plugin.init_container}
        its = [Image(name, c.image, c.image_pull_policy) for name, c in containers.items() if c]
        # Another ServiceAccount may bring pull Secrets, and a Pod has only one.
        if (account := plugin.service_account_name or "default") == module.spec.service_account:
            images += its
        else:
            second_pod = [Pull(tuple(its), due=due, account=account)]
    if (check := module.policy.health_check) and not turn.purpose.goes_back:
        container = check.container
        images.append(Image("health-check", container.image, container.image_pull_policy))
    checks = reloads and is_forward and entry is not None
    return [Pull(tuple(images), entry, due, checks), *second_pod]


def _for_load(entry: Entry | None) -> list[Image]:
    return [*([driver_image(entry)] if entry else []), Image("worker-image", WORKER_IMAGE)]


def _for_reload(module: ResolvedModule, node: ModuleOnNode, turn: Turn) -> list[Image]:
    images, had = _for_load(module.entry(turn.goal)), node.recorded
    if had and same_driver(had, turn.fallback) and turn.purpose is Purpose.UPGRADE:
        policy = "Never" if had.config.image_pull_policy == "Never" else "IfNotPresent"
        images.insert(-1, Image("rollback", had.config.container_image, policy))
    return images
