"""kmm init: print the manifests that build and load a vendor's DKMS source."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kmm.cli import options
from kmm.cli.dkms.distributions import NODE_HEADERS, RELEASES

if TYPE_CHECKING:
    from kmm.api.core import Json
    from kmm.cli.dkms.conf import Package
    from kmm.cli.dkms.generate import Driver
    from kmm.cli.dkms.source import Source

_HOST = r"([A-Za-z0-9][-A-Za-z0-9.]*|\[[0-9a-f:]+\])(:[0-9]+)?/"
_REPOSITORY = rf"({_HOST})?[a-z0-9][-a-z0-9._]*(/[a-z0-9][-a-z0-9._]*)*"
_RECIPES = sorted({each.recipe for each in RELEASES})
_DISTRIBUTIONS = sorted({*_RECIPES, *(each.name for each in (*RELEASES, NODE_HEADERS))})
_RELEASES = {"fallback": (*RELEASES, NODE_HEADERS), "only": (NODE_HEADERS,), "never": RELEASES}
"""By the value of --node-headers."""
_MAX_GIVEN_CONF = 32 * 1024
"""It travels as a build argument, and Linux limits the size of one."""


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        # The text is not repeated, as a URL may hold a password.
        if len(text) > 2048 or not re.fullmatch(pattern, text, re.A):
            raise ValueError(f"expected {expected}")
        return text

    return check


_repository = _matching(_REPOSITORY, "a repository without a tag, such as registry.example.com/gpu")
_image = _matching(
    rf"{_REPOSITORY}(:\w[-\w.]*)?(@sha256:[0-9a-f]{{64}})?", "an image such as example.com/a:v1"
)
_word = _matching(r"[A-Za-z0-9][-+~.:\w]{0,63}", "letters, digits and any of - + ~ . : _")
_url = _matching(r"https?://[^/@\s]+/[!-~]*", "an http or https URL without a user or a password")
_sha256 = _matching("[0-9a-fA-F]{64}", "64 hexadecimal digits, as sha256sum prints them")
_path = _matching(r"(/[-+~.\w]+)*/?", "an absolute path of letters, digits and any of - + ~ . _")
_mirror = _matching(
    rf"https?://{_HOST.removesuffix('/')}(/[-+~.%\w]*)*",
    "an http or https URL without a user, a password or a query",
)
_parameter = _matching(r"\w[-.\w]*(=[^\x00-\x1f\x7f]*)?", "NAME=VALUE or MODULE.NAME=VALUE")


def _extra_package(text: str) -> tuple[str, str]:
    recipe, _, package = text.rpartition("=")
    if recipe not in ("", *_RECIPES):
        raise ValueError(f"expected PACKAGE or NAME=PACKAGE, with one of {', '.join(_RECIPES)}")
    return recipe, _word(package)


def _base_image(text: str) -> tuple[str, str]:
    distribution, _, image = text.partition("=")
    if distribution not in _DISTRIBUTIONS:
        raise ValueError(f"expected NAME=IMAGE, where NAME is one of {', '.join(_DISTRIBUTIONS)}")
    return distribution, _image(image)


def _flag(name: str, metavar: str, kind: Any, text: str, **more: Any) -> Callable[[Any], Any]:
    return click.option(*name.split(), metavar=metavar, type=kind, help=text, **more)


_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@_flag("--dkms", "DIR", _FOLDER, "The folder with dkms.conf and the source.", required=True)
@_flag("--conf", "FILE", _FILE, "A dkms.conf from elsewhere. Its paths start from the source.")
@_flag("--image", "REPOSITORY", _repository, "Where the built images are pushed.", required=True)
@_flag(
    "--selector", "KEY=VALUE", options.labels, "The nodes' labels.", required=True, multiple=True
)
@_flag("--name", "NAME", options.name, "The Module's name. Default: the package's.")
@_flag("-n --namespace", "NAME", options.name, "Default: whichever kubectl applies it to.")
@_flag("--image-secret", "SECRET", options.name, "The credentials with which to push and pull.")
@_flag(
    "--load", "MODULE", _word, "A module to load. If repeated, each needs the next.", multiple=True
)
@_flag(
    "--parameter",
    "[MODULE.]NAME=VALUE",
    _parameter,
    "A parameter of the driver, or of MODULE.",
    multiple=True,
)
@_flag(
    "--remove-in-tree", "MODULE", _word, "A module of the node's to unload first.", multiple=True
)
@_flag("--package-name", "NAME", _word, "Replaces PACKAGE_NAME.")
@_flag("--package-version", "VERSION", _word, "Replaces PACKAGE_VERSION.")
@_flag("--source-url", "URL", _url, "For a large source: a tar archive to download.")
@_flag("--source-sha256", "HEX", _sha256, "The checksum of that archive.")
@_flag("--source-image", "IMAGE", _image, "For a large source: an image that holds it.")
@_flag("--source-path", "PATH", _path, "Its folder in that image. Default: /usr/src.")
@_flag("--base-image", "NAME=IMAGE", _base_image, "Another image to build on.", multiple=True)
@click.option(
    "--node-headers",
    type=click.Choice(list(_RELEASES)),
    default="fallback",
    help="When to build from a node's own headers and tools. Default: if no other recipe matches.",
)
@_flag(
    "--extra-package", "[NAME=]PACKAGE", _extra_package, "One more for the builds.", multiple=True
)
@_flag("--package-mirror", "URL", _mirror, "Takes the place of the public package repositories.")
@_flag("--ca-certificate", "FILE", _FILE, "A private CA of the registry, the mirror or the source.")
@_flag("--sign-key", "SECRET", options.name, "Sign with this Secret's `key`.")
@_flag("--sign-cert", "SECRET", options.name, "The Secret with its `cert`. Default: the same.")
@_flag("--device-plugin", "IMAGE", _image, "Run this device plugin.")
@_flag("--dra-driver", "IMAGE", _image, "Run this DRA driver, and make a DeviceClass for it.")
@_flag("--dra-driver-name", "NAME", options.name, "The name that the DRA driver registers.")
@_flag("--service-account", "NAME", options.name, "The plugin's ServiceAccount.")
@click.pass_context
def init(context: click.Context, /, **flags: Any) -> None:
    """Print a Module and its build recipes for a DKMS source. Needs no cluster.

    Debian, Ubuntu, RHEL 9 and its rebuilds, and Amazon Linux 2023 are built from their packages,
    and any other kernel from a node's own headers. dkms.conf is read, but it is run only in the
    cluster's builds.
    """
    from kmm.cli.dkms.conf import read_conf
    from kmm.cli.dkms.generate import manifests
    from kmm.cli.dkms.source import find_conf
    from kmm.cli.manifests import valid_module
    from kmm.cli.terminal import dump, plain, warn

    _check_combinations(flags)
    flags["namespace"] = flags["namespace"] or context.ensure_object(dict).get("namespace")
    try:
        conf = read_conf(flags["conf"] or find_conf(flags["dkms"]))
        driver = _driver(flags, conf)
        warnings = [*_warnings(driver, flags), *_conf_warnings(driver, flags, conf)]
        objects = manifests(driver)
        valid_module(objects[-1], "default")
    except OSError as error:
        raise click.ClickException(plain(f"{error.filename}: {error.strerror}")) from None
    except ValueError as error:
        message = "\n".join(map(plain, str(error).split("\n")))
        hint = "\nGive another name with --name." if "metadata.name" in message else ""
        raise click.ClickException(message + hint) from None
    for message in warnings:
        warn(message)
    for each in objects:
        dump(each, "yaml")


def _warnings(driver: "Driver", flags: dict[str, Any]) -> Iterator[str]:
    from kmm.cli.dkms.conf import builds
    from kmm.cli.dkms.source import Embedded, holds_source
    from kmm.rules.text import join_first

    package, source = driver.package, driver.source
    if package.others and not flags["load"]:
        yield (
            f"{package.load[0]} is loaded, with the modules that it depends on. The package also"
            f" builds {join_first(package.others)}: name those that you need with --load"
        )
    if isinstance(source, Embedded) and source.broken_links:
        links = join_first(source.broken_links)
        yield f"these links lead out of the source, so the build cannot follow them: {links}"
    if isinstance(source, Embedded) and not holds_source(flags["dkms"]):
        yield f"{flags['dkms']} holds no source, so the build must fetch its own"
    for parameter in driver.parameters:
        module, dot, _ = parameter.partition("=")[0].partition(".")
        if dot and not builds(package, module):
            yield f"the package builds no {module}; its parameter counts if the driver needs it"
    if flags["dra_driver"] and not flags["service_account"]:
        yield "a DRA driver must be allowed to publish ResourceSlices; see --service-account"


def _conf_warnings(driver: "Driver", flags: dict[str, Any], conf: bytes) -> list[str]:
    from kmm.cli.dkms import review
    from kmm.cli.dkms.source import Embedded

    variables, packages = driver.package.variables, [name for _, name in driver.extra_packages]
    found = list(review.warnings(conf.decode(errors="replace"), variables, packages))
    if isinstance(driver.source, Embedded):
        found += review.missing_files(variables, flags["dkms"])
    return [f"dkms.conf: {each}" for each in found]


def _check_combinations(flags: dict[str, Any]) -> None:
    def given(flag: str) -> bool:
        return bool(flags[flag.removeprefix("--").replace("-", "_")])

    for flag, *any_of in (
        ("--source-url", "--source-sha256"),
        ("--source-sha256", "--source-url"),
        ("--source-path", "--source-image"),
        ("--sign-cert", "--sign-key"),
        ("--dra-driver", "--dra-driver-name"),
        ("--dra-driver-name", "--dra-driver"),
        ("--service-account", "--dra-driver", "--device-plugin"),
    ):
        if given(flag) and not any(map(given, any_of)):
            raise click.UsageError(f"{flag} needs {' or '.join(any_of)}")
    for one, other in (("--source-url", "--source-image"), ("--device-plugin", "--dra-driver")):
        if given(one) and given(other):
            raise click.UsageError(f"give {one} or {other}, not both")
    for flag in filter(given, ("--extra-package", "--package-mirror")):
        if flags["node_headers"] == "only":
            raise click.UsageError(f"--node-headers only installs no package; leave out {flag}")


def _driver(flags: dict[str, Any], conf: bytes) -> "Driver":
    from kmm.cli.dkms.certificates import read_certificates
    from kmm.cli.dkms.conf import package_of
    from kmm.cli.dkms.generate import Driver

    name, version = flags["package_name"], flags["package_version"]
    package = package_of(conf, name or "", version or "", flags["load"])
    given_conf = conf if flags["conf"] and (flags["source_url"] or flags["source_image"]) else b""
    if len(given_conf) > _MAX_GIVEN_CONF:
        raise ValueError(f"{flags['conf']} is larger than {_MAX_GIVEN_CONF // 1024} KiB")
    key, cert = flags["sign_key"], flags["sign_cert"] or flags["sign_key"]
    return Driver(
        name=flags["name"] or re.sub("[^a-z0-9]+", "-", package.name.lower()).strip("-"),
        namespace=flags["namespace"],
        package=package,
        overrides_conf=bool(name or version),
        source=_source(flags, conf, package),
        given_conf=given_conf,
        repository=flags["image"],
        selector={label: value for labels in flags["selector"] for label, value in labels.items()},
        releases=_RELEASES[flags["node_headers"]],
        base_images=dict(flags["base_image"]),
        extra_packages=flags["extra_package"],
        package_mirror=(flags["package_mirror"] or "").rstrip("/"),
        certificates=read_certificates(flags["ca_certificate"]) if flags["ca_certificate"] else "",
        parameters=flags["parameter"],
        in_tree_modules=flags["remove_in_tree"],
        registry_secret=flags["image_secret"],
        signing={"keySecret": {"name": key}, "certSecret": {"name": cert}} if key else None,
        plugin=_plugin(flags),
    )


def _source(flags: dict[str, Any], conf: bytes, package: "Package") -> "Source":
    from kmm.cli.dkms.review import points_to_parent
    from kmm.cli.dkms.source import Download, FromImage, embed, holds_source

    if flags["source_url"]:
        return Download(flags["source_url"], flags["source_sha256"].lower())
    if flags["source_image"]:
        return FromImage(flags["source_image"], (flags["source_path"] or "/usr/src").rstrip("/"))
    folder = flags["dkms"]
    path = flags["conf"] or folder / "dkms.conf"
    # Naming the folder's own conf insists on that folder, for a build that fetches its source.
    insists = flags["conf"] and path.parent.samefile(folder) and path.name == "dkms.conf"
    if not insists and (not holds_source(folder) or points_to_parent(package.variables, folder)):
        raise ValueError(
            f"the source is not in {folder}. Give the folder that the paths in dkms.conf start"
            f" from, as in --dkms {os.path.normpath(folder / '..')} --conf {path},"
            " or give --source-url or --source-image"
        )
    return embed(folder, conf)


def _plugin(flags: dict[str, Any]) -> "Json":
    account = {"serviceAccountName": flags["service_account"]} if flags["service_account"] else {}
    if flags["device_plugin"]:
        return {"devicePlugin": {"container": {"image": flags["device_plugin"]}, **account}}
    if name := flags["dra_driver_name"]:
        selector = {"cel": {"expression": f'device.driver == "{name}"'}}
        driver = {"driverName": name, "container": {"image": flags["dra_driver"]}, **account}
        return {"dra": driver | {"deviceClasses": [{"name": name, "selectors": [selector]}]}}
    return {}
