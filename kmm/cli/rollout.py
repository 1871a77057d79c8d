"""kmm rollout pause, resume, retry, approve and abort"""

import time
from datetime import UTC, datetime

import click

from kmm import labels
from kmm.api.module import MODULES, Module
from kmm.cli.history import last_proven, revisions_of
from kmm.cli.report import observed
from kmm.cli.target import Target
from kmm.cli.terminal import show
from kmm.rules.module.resolved import ResolvedModule, resolve_module

STATUS_SECONDS = 10
"""How long `approve` waits for the manager to report on an edit."""


def set_paused(target: Target, name: str, paused: bool) -> None:
    module = target.module(name)
    key, word = module.metadata.key, "paused" if paused else "resumed"
    if paused:
        _require_rolling(module)
    if module.spec.upgrade_policy.paused == paused:
        show(f"{key} is {'already' if paused else 'not'} paused")
        return
    # Resuming removes the field, which leaves the spec as the user's manifest has it.
    change = {"spec": {"upgradePolicy": {"paused": paused or None}}}
    target.client.patch(MODULES, module, change, if_unchanged=False)
    show(f"{key} {word}")


def retry(target: Target, name: str) -> None:
    module = target.module(name)
    key, rollout = module.metadata.key, module.status.rollout
    _require_rolling(module)
    if not (rollout and rollout.failure):
        raise click.ClickException(f"the rollout of {key} has not failed: nothing to retry")
    _annotate(target, module, labels.ROLLOUT_RETRY, datetime.now(UTC).isoformat())
    show(f"{key} starts afresh" + (" once resumed" if module.spec.upgrade_policy.paused else ""))


def approve(target: Target, name: str) -> None:
    """The approval names the generation and the nodes, so it covers nothing that nobody saw."""
    deadline = time.monotonic() + STATUS_SECONDS
    while not observed(module := target.module(name)):
        if time.monotonic() > deadline:
            raise click.ClickException("the manager has not reported on the spec; is it running?")
        time.sleep(0.2)
    key, held = module.metadata.key, module.status.held_removal
    if held is None:
        raise click.ClickException(f"maxRemovals holds no node of {key}: nothing to approve")
    _annotate(target, module, labels.APPROVE_REMOVAL, held.approval)
    show(f"{key} approved: {held.message.partition('; undo')[0]}")


def abort(target: Target, name: str) -> None:
    module = target.module(name)
    key, revisions = module.metadata.key, revisions_of(target, module)
    _require_rolling(module)
    resolved = resolve_module(key, module, revisions)
    if module.metadata.annotations.get(labels.ROLLOUT_ABORT) == resolved.attempt:
        show(f"{key} is already aborted")
        return
    proven = last_proven(resolved, revisions)
    if proven is None:
        raise click.ClickException(f"{key} has no other proven revision to go back to")
    _annotate(target, module, labels.ROLLOUT_ABORT, resolved.attempt)
    show(f"{key} aborted: its nodes go back to revision {proven.revision}, and the spec stays")


def _annotate(target: Target, module: Module, annotation: str, value: str) -> None:
    change = {"metadata": {"annotations": {annotation: value}}}
    target.client.patch(MODULES, module, change, if_unchanged=False)


def _require_rolling(module: Module) -> None:
    if (strategy := ResolvedModule(module.metadata.key, module).strategy) in ("Manual", "OnReboot"):
        message = f"the upgrade strategy of {module.metadata.key} is {strategy}, not Rolling"
        raise click.ClickException(message)
