"""Measures what our manager costs on simulated nodes, and another operator beside it."""

import argparse
import compileall
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from kmm.manager import logs
from kmm.sandbox import SandboxError
from tests.bench import hardships, kernels, recovery, scenarios, upgrades
from tests.bench.rig import Operator, open_rig, say

ROOT = Path(__file__).parents[2]
MANAGER = [sys.executable, "-m", "kmm.manager"]
SCENARIOS = {
    each.__name__: each
    for each in (
        *(scenarios.fleet, scenarios.modules, scenarios.churn),
        *(upgrades.upgrade, upgrades.scale, upgrades.urgent, kernels.patch_day),
        *(recovery.power_cut, recovery.settled),
        *(hardships.restarts, hardships.regexps, hardships.render),
    )
}


def main():
    arguments = _arguments()
    logs.configure()  # The simulated nodes log too, and standard output is for the table.
    with _operators(arguments) as operators:
        table = {}
        try:
            for scenario in arguments.scenarios or ["fleet"]:
                for operator in operators:
                    say(f"{scenario}: {operator.name}")
                    with open_rig(operator) as rig:
                        for what, figure in SCENARIOS[scenario](rig, arguments):
                            say(f"{what}: {_rounded(figure)}")
                            table.setdefault(what, {})[operator.name] = figure
        except SandboxError as error:
            sys.exit(str(error))
        finally:
            _print(table, [operator.name for operator in operators], arguments.nodes)


@contextmanager
def _operators(arguments):
    ours = Operator("ours", MANAGER, ROOT)
    if arguments.operator:
        yield [ours, Operator("other", arguments.operator, None, arguments.crds, arguments.config)]
    elif not arguments.against:
        yield [ours]
    elif Path(arguments.against, "kmm").is_dir():
        yield [ours, Operator("other", MANAGER, Path(arguments.against).absolute())]
    else:
        with tempfile.TemporaryDirectory() as folder:
            archive = subprocess.run(
                ["git", "archive", arguments.against], stdout=subprocess.PIPE, cwd=ROOT
            )
            if archive.returncode:
                sys.exit(f"--against: {arguments.against} is neither a checkout nor a commit")
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
            # Or its first start would also pay for compiling.
            compileall.compile_dir(folder, quiet=1)
            yield [ours, Operator(arguments.against, MANAGER, Path(folder))]


def _arguments():
    about = "\n".join(f"  {name:10}{each.__doc__}" for name, each in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        "python -m tests.bench",
        description=f"{__doc__}\n\nscenarios:\n{about}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help="fleet by default")
    add("--nodes", type=_count, default=100, metavar="N")
    add("--modules", type=_count, default=200, help="for modules: 200 by default")
    add("--cycles", type=_count, default=10_000, help="for churn: 10000 by default")
    add(
        "--against",
        metavar="COMMIT",
        help="also measure this commit of the project, or the checkout in this folder",
    )
    add(
        "--operator",
        type=_command,
        metavar="COMMAND",
        help="another operator. It gets --config=NAME, $KUBECONFIG and $OPERATOR_NAMESPACE, and "
        "only the process that is started is measured",
    )
    add(
        "--crds",
        type=lambda text: Path(text).absolute(),
        metavar="PATH",
        help="a file or folder with its CRDs. It then runs as cluster-admin, without our chart",
    )
    add(
        "--config",
        type=json.loads,
        default={},
        metavar="JSON",
        help='sections of its settings, such as {"leaderElection": {"enabled": false}}',
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - SCENARIOS.keys():
        parser.error(f"no such scenario: {', '.join(unknown)}")
    if (arguments.crds or arguments.config) and not arguments.operator:
        parser.error("--crds and --config go with --operator")
    if arguments.against and arguments.operator:
        parser.error("give either --against or --operator")
    return arguments


def _count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _command(text):
    program, *rest = shlex.split(text)
    if not (found := shutil.which(program)):
        raise argparse.ArgumentTypeError(f"{program} is not a program")
    return [os.path.abspath(found), *rest]


def _print(table, names, nodes):
    head = [f"N = {nodes}, {os.cpu_count()} cores", *names]
    head += [" / ".join(names)] if len(names) == 2 else []
    rows = [head, ["---"] * len(head)]
    for what, by_name in table.items():
        figures = [by_name.get(name) for name in names]
        if len(by_name) == 2 and figures[1]:
            figures.append(figures[0] / figures[1])
        rows.append([what, *("" if each is None else _rounded(each) for each in figures)])
    for row in rows:
        print("|", " | ".join(row + [""] * (len(head) - len(row))), "|")


def _rounded(figure):
    return f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}"


if __name__ == "__main__":
    main()
