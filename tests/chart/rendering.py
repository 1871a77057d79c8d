import json
import subprocess

import yaml

from kmm.sandbox.binaries import program
from kmm.sandbox.manager import NAMESPACE, chart


class HelmError(Exception):
    pass


def render(values=None, path=None):
    """Return the objects that `helm template` makes, by kind and name."""
    command = [program("helm"), "template", "kmm", path or chart(), "-n", NAMESPACE, "-f", "-"]
    result = subprocess.run(
        command, input=json.dumps(values or {}), capture_output=True, text=True, env={}
    )
    if result.returncode:
        raise HelmError(result.stderr)
    objects = list(filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader)))
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    assert len(by_name) == len(objects), "two objects have one name"
    return by_name
