"""What a kernel watcher's containers would report."""

from kmm.sandbox.nodes.machine import Machine
from kmm.sandbox.nodes.podrun import RUNNING, ContainerRun, Exit, Outcome, PodRun


def watch_kernels(machine: Machine, run: PodRun, container: ContainerRun) -> Outcome:
    """A container ends to report. After a boot the main one does, in the init container's place."""
    found = " ".join(sorted({machine.kernel, *machine.installed_kernels}))
    exits = (each.last_exit for each in run.containers[::-1])
    last = next(filter(None, exits), Exit())
    if container in run.main and last.message.startswith(f"{found} #"):
        container.forget_last_state()
        return RUNNING
    machine.kernel_reports += 1
    return Exit(0, f"{found} #{machine.kernel_reports}\n")
