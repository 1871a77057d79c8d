"""The worker's image copies only a part of the source, and building it needs root."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRINT_FILES = """\
import sys, kmm.worker.main
for name, module in sys.modules.items():
    if name.partition(".")[0] in ("kmm", "informers", "controllers", "workqueue"):
        print(module.__file__)
"""


def test_the_image_has_every_file_of_ours_that_the_worker_imports():
    stage = (ROOT / "Containerfile").read_text().split(" AS worker\n")[1].split("\nFROM ")[0]
    sources = " ".join(re.findall(r"^COPY --from=source (.+) \S+$", stage, re.MULTILINE))
    copied = [ROOT / each.removeprefix("/opt/kmm/") for each in sources.split()]
    printed = subprocess.check_output([sys.executable, "-c", PRINT_FILES], cwd=ROOT, text=True)
    imported = [Path(each) for each in printed.splitlines()]
    assert ROOT / "kmm/worker/main.py" in imported
    assert [file for file in imported if not any(map(file.is_relative_to, copied))] == []
