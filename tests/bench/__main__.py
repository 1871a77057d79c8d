"""Measures what our manager costs on simulated nodes, and another operator beside it."""

import argparse
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from kmm.sandbox import SandboxError
from tests.bench import scenarios
from tests.bench.rig import Operator, open_rig, say

SCENARIOS = {each.__name__: each for each in (scenarios.fleet, scenarios.modules, scenarios.churn)}


def main():
    arguments = _arguments()
    operators = [Operator("ours", [sys.executable, "-m", "kmm.manager"])]
    if arguments.operator:
        operators.append(Operator("other", arguments.operator, arguments.crds, arguments.config))
    table = {}
    try:
        for scenario in arguments.scenarios or ["fleet"]:
            for operator in operators:
                say(f"{scenario}: {shlex.join(operator.command)}")
                with open_rig(operator) as rig:
                    for what, figure in SCENARIOS[scenario](rig, arguments):
                        say(f"{what}: {_rounded(figure)}")
                        table.setdefault(what, []).append(figure)
    except SandboxError as error:
        sys.exit(str(error))
    finally:
        _print(table, operators, arguments.nodes)


def _arguments():
    about = "\n".join(f"  {name:9}{each.__doc__}" for name, each in SCENARIOS.items())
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


def _print(table, operators, nodes):
    compared = len(operators) == 2
    head = [f"N = {nodes}, {os.cpu_count()} cores", *(each.name for each in operators)]
    head += ["ours / other"] if compared else []
    rows = [head, ["---"] * len(head)]
    for what, figures in table.items():
        ratio = [figures[0] / figures[1]] if len(figures) == 2 and figures[1] else []
        rows.append([what, *map(_rounded, figures + ratio)])
    for row in rows:
        print("|", " | ".join(row + [""] * (len(head) - len(row))), "|")


def _rounded(figure):
    return f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}"


if __name__ == "__main__":
    main()
