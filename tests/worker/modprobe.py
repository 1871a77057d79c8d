"""Stands in for modprobe and rmmod: records each call, and edits a proc/modules of the test's.

The folder $NODE holds `scenario.json`: `needs` (module: its dependencies), `aliases`, `errors`
(module: why it can be neither inserted nor removed) and `hold` (wait for the file `go`).
"""

import json
import os
import sys
import time
from pathlib import Path

node = Path(os.environ["NODE"])
scenario = json.loads((node / "scenario.json").read_text())
modules = node / "proc/modules"
program, *args = sys.argv[1:]
operands = args[args.index("--") + 1 :] if "--" in args else args[-1:]
names = [scenario.get("aliases", {}).get(name, name).replace("-", "_") for name in operands]

if "R" in args[0]:
    print(*names)
    sys.exit()
with (node / "calls").open("a") as calls:
    print(json.dumps([program, *args]), file=calls)
while scenario.get("hold") and not (node / "go").exists():
    time.sleep(0.01)

removing = program == "rmmod" or args[0].startswith("-r")
for name in names if removing else [*scenario.get("needs", {}).get(names[0], []), names[0]]:
    lines = modules.read_text().splitlines(keepends=True)
    others = [line for line in lines if line.split()[0] != name]
    if not removing and others == lines:
        print(f"insmod /tmp/opt/lib/modules/any/{name.replace('_', '-')}.ko.xz ")
    if name in scenario.get("errors", {}):
        sys.exit(scenario["errors"][name])
    modules.write_text("".join(others if removing else [*others, f"{name} 4096 0 - Live 0x0\n"]))
