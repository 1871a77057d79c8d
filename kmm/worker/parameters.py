"""Parameters written MODULE.NAME=VALUE, as on the kernel's command line, go to that module."""

import re

from kmm.worker.errors import WorkerError
from kmm.worker.job import Job
from kmm.worker.kernel import module_name
from kmm.worker.needs import Needs

_ADDRESSED = re.compile(r"(?P<module>[-\w]+)\.(?P<name>[-\w.]+)(=(?P<value>.*))?", re.S | re.A)


def hand_out(job: Job, needs: Needs) -> list[str]:
    """Write them as modprobe's options, and return its arguments without them.

    A parameter's own name may have a dot, so only a module of this load counts as an address.
    """
    modules = {module_name(file): name for name, file in (needs.from_node | needs.files).items()}
    file_names = {name: outside for outside, name in modules.items()} | {m: m for m in modules}
    arguments, lines, loaded = job.load_arguments, [], job.kernel.modules()
    for parameter in () if job.spec.raw_args.load else job.spec.parameters:
        found = _ADDRESSED.fullmatch(parameter)
        module = file_names.get(found["module"].replace("-", "_")) if found else None
        if found and module:
            arguments.remove(parameter)
            lines.append(f"options {module} {_option(found['name'], found['value'])}\n")
            if modules[module] in loaded:
                job.warn(f"{module} was already loaded, so it did not get {found['name']}")
    if lines:
        # modprobe reads its files in the order of their names, and the last value wins.
        file = job.root / "run/modprobe.d/~parameters.conf"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(lines))
    return arguments


def _option(name: str, value: str | None) -> str:
    if value is None:
        return name
    if not value.isprintable():
        raise WorkerError(f"the value of the parameter {name} has a control character")
    escaped = value.replace("\\", "\\\\")
    return f'{name}="{escaped}"' if " " in value and '"' not in value else f"{name}={escaped}"
