"""Stands in for kaniko, of which no package exists, and knows only what `kmm init` writes.

Like kaniko, it unpacks the base image over its container's root and runs each step there, with the
Pod's own mounts and rights. The host's registry answers for every name.
"""

import argparse
import gzip
import hashlib
import http.client
import io
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from string import Template

REGISTRY = "10.96.0.5"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"


def ask(method, path, body=None, kind="application/octet-stream"):
    connection = http.client.HTTPConnection(REGISTRY, timeout=120)
    connection.request(method, path, body, {"Accept": MANIFEST, "Content-Type": kind})
    response = connection.getresponse()
    content = response.read()
    if response.status >= 300:
        errors = json.loads(content)["errors"]
        sys.exit(f"{method} {path}: {errors[0]['code']}: {errors[0]['message']}")
    return content, response.headers


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Image:
    def __init__(self, name):
        repository, self.tag = name.split("/", 1)[1].split(":")
        self.path = f"/v2/{repository}"

    def manifest(self):
        return ask("GET", f"{self.path}/manifests/{self.tag}")[0]

    def blob(self, descriptor):
        return ask("GET", f"{self.path}/blobs/{descriptor['digest']}")[0]

    def upload(self, content):
        location = ask("POST", f"{self.path}/blobs/uploads/")[1]["Location"]
        ask("PUT", f"{location.split(REGISTRY)[1]}&digest={digest(content)}", content)
        return {"digest": digest(content), "size": len(content)}

    def push(self, base, folder):
        """Push the base image with one more layer, which holds the folder."""
        with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
            archive.add(folder)
        manifest = json.loads(base.manifest())
        config = json.loads(base.blob(manifest["config"]))
        config["rootfs"]["diff_ids"].append(digest(layer.getvalue()))
        config["history"].append({"created_by": f"COPY {folder}"})
        for each in manifest["layers"]:
            self.upload(base.blob(each))
        added = self.upload(gzip.compress(layer.getvalue()))
        manifest["layers"].append({"mediaType": LAYER, **added})
        manifest["config"] |= self.upload(json.dumps(config).encode())
        ask("PUT", f"{self.path}/manifests/{self.tag}", json.dumps(manifest), MANIFEST)


def instructions():
    text = re.sub(r"(?m)^\s*#.*\n", "", Path("/workspace/Dockerfile").read_text())
    return [line.split(None, 1) for line in text.replace("\\\n", "").splitlines() if line.strip()]


def build(arguments, destination):
    variables, base = {}, None
    for instruction, rest in instructions():
        match instruction, rest.split():
            case "ARG", [name]:
                variables[name] = arguments[name]
            case "ENV", [assignment]:
                variables.update([assignment.split("=", 1)])
            case "FROM", [name, *stage]:
                base = Image(Template(name).substitute(variables))
                for layer in json.loads(base.manifest())["layers"] if stage else ():
                    with tarfile.open(fileobj=io.BytesIO(base.blob(layer))) as archive:
                        archive.extractall("/", filter="fully_trusted")
            case "RUN", _:
                command = json.loads(rest) if rest.startswith('["') else ["/bin/sh", "-c", rest]
                if code := subprocess.run(command, env=variables, check=False).returncode:
                    sys.exit(f"error building image: exit status {code}")
            case "COPY", ["--from=build", folder, target] if folder == target:
                Image(destination).push(base, folder)
            case _:
                sys.exit(f"this builder does not know {instruction} {rest}")


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--build-arg", action="append", default=[])
    parser.add_argument("--destination")
    parser.add_argument("--digest-file", type=Path)
    parser.add_argument("--no-push", action="store_true")
    options = parser.parse_args()
    arguments = dict(each.split("=", 1) for each in options.build_arg if "=" in each)
    if options.digest_file:
        options.digest_file.write_text(digest(Image(arguments["IMAGE"]).manifest()))
    else:
        build(arguments, options.destination)


if __name__ == "__main__":
    main()
