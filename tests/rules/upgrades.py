"""The node "a" as its upgrade from old:1 to new:1 sees it, and the Module that has admitted it."""

from kmm.api.rollout import Failure, Upgrade
from kmm.rules.node.assignment import Baseline
from kmm.rules.node.health_check import Check, CheckState
from kmm.rules.node.model import Decision, NodePlan, Turn
from kmm.rules.rollout.judge import UpgradingNode
from kmm.rules.states import Reason, State
from tests.rules.values import GROUP, KEY, NEW, OLD, entry, node, rolling, with_rollout

RUNNING = Check(CheckState.RUNNING, "its health check is running")
TWO_DEVICES = Baseline(devices=2, best_devices=2)


def module(listed="Pulling", policy=None, image="new:1", stopped=False, **rollout):
    nodes = (Upgrade("a", listed, entry(OLD)),) if listed else ()
    failure = Failure("another", "it broke") if stopped else None
    spec = rolling(image, proven=[OLD], earlier=[NEW] * (image != "new:1"), **policy or {})
    return with_rollout(spec, nodes=nodes, failure=failure, **rollout)


def waiting(pulled=True, has_turn=True, **seen):
    turn = Turn(NEW.current(node()), OLD.current(node())) if has_turn else None
    reason = Reason(State.WAITING_FOR_TURN)
    plan = NodePlan(reason, decision=Decision(turn=turn), running=True, pulled=pulled)
    return UpgradingNode("a", plan, GROUP, **seen)


def tainted(**seen):
    return waiting(taint_holder=KEY, **seen)


def healthy(**seen):
    plan = NodePlan(Reason(State.VERIFYING), running=True)
    return UpgradingNode("a", plan, GROUP, **{"taint_holder": KEY, **seen})


def stuck(state=State.LOAD_FAILED, **seen):
    return UpgradingNode("a", NodePlan(Reason(state, "why")), GROUP, taint_holder=KEY, **seen)
