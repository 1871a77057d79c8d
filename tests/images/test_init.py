"""`kmm init`, from a dkms.conf to manifests. real_dkms.py builds and loads what it prints."""

import base64
import io
import random
import re
import subprocess
import tarfile

import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from kmm.api.module import MODULES
from kmm.cli import documents
from kmm.cli.dkms.conf import package_of
from kmm.cli.dkms.shell import read_assignments
from kmm.cli.main import main
from kmm.manifests.image_pods import build_arguments
from kmm.rules.images.dockerfiles import missing_arguments
from kmm.rules.images.kernels import resolve, unknown_variables
from kmm.sandbox.binaries import program

CONF = 'PACKAGE_NAME="gpu"\nPACKAGE_VERSION="1.2"\nBUILT_MODULE_NAME[0]="gpu_drv"\n'
HEAD = "PACKAGE_NAME=gpu\nPACKAGE_VERSION=1.2\n"
SHA256 = "0" * 64
URL = ("--source-url", "https://example.com/gpu.tar.gz?a=$(id)", "--source-sha256", SHA256)
WITHOUT_PACKAGES = {
    "5.10.228-219.884.amzn2.x86_64": "Amazon Linux 2",
    "4.18.0-553.el8_10.x86_64": "RHEL",
    "5.14.0-474.el9.x86_64": "RHEL",
    "6.12.0-211.56.1.el10_2.x86_64": "RHEL",
    "5.15.0-200.131.27.el9uek.x86_64": "Oracle Linux",
    "6.8.12-4-pve": "Proxmox",
    "6.6.92.2-1.azl3": "Azure Linux",
    "6.4.0-150600.23.25-default": "SUSE",
    "5.15.0-1070-azure-fips": "Ubuntu",
    "5.15.0-1040-realtime": "Ubuntu",
    "6.2.0-060200-generic": "Ubuntu",
    "6.1.132": "Bottlerocket",
    "6.6.72+": "Container-Optimized OS",
    "6.1.61-talos": "Talos",
    "6.6.74-flatcar": "Flatcar",
}
WITHOUT_COMPILER = ("Bottlerocket", "Container-Optimized OS", "Talos", "Flatcar")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "gpu.c").write_text("int gpu;\n")
    (tmp_path / "dkms.conf").write_text(CONF)
    return tmp_path


def init(source, *flags):
    required = ["--dkms", str(source), "--image", "registry.example.com/gpu", "--selector", "a=b"]
    return CliRunner().invoke(main, ["init", *required, *flags], catch_exceptions=False)


def printed(source, *flags):
    result = init(source, *flags)
    assert result.exit_code == 0, result.stderr
    return documents.parse(result.stdout.encode())


def image_for(objects, kernel, architecture="amd64"):
    module = MODULES.decode(msgspec.json.encode(objects[-1]))
    container = module.spec.module_loader.container
    assert unknown_variables(container) == []
    found = resolve(module.metadata.key, container, kernel, architecture)
    return found and found.image


def packed(objects):
    parts = (each["data"].values() for each in objects if each["kind"] == "Secret")
    return tarfile.open(fileobj=io.BytesIO(b"".join(base64.b64decode(p) for (p,) in parts)))


SCRIPTS = {
    "quotes": """A='x y'"z" B=$A'$A'"$A ${A}x" C=a\\ b D="it's" E='say "hi"' """,
    "comments": 'A=x#y # B="\n# C=\'\nD="#"',
    "a continued line": 'A="x \\\n y"\nB=a\\\nb',
    "appending": "A=x\nA+=y\nB=(a b)\nB+=(c)",
    "an array with comments": "A=(\n a # it's first\n 'b c'\n)\nB=${A[1]}",
    "indices": "i=2\nA[$i]=x; A[i]=y; A[0]=z\nB=$A",
    "export": "export A=x\ndeclare -a B=(y)",
    "a default": 'A=${UNSET:-x}\nB="${A:-y}"',
    "a command's own variable": "A=x\nA=y true",
    "a here-document": "cat > /dev/null <<EOF\nA=it's\nEOF\nA=x",
    "after blocks": "if true; then :; fi\nf() { :; }\nfunction g { :; }\n"
    "case x in a|b) : ;; *) : ;; esac\nfor _ in 1; do :; done\ntrue && :\nA=x",
    "after a substitution with quotes": 'true "$(echo ")" \'"\')" `echo \'\'`\nA=x',
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_assignments_are_read_as_bash_runs_them(script):
    show = """for n in A B C D E; do declare -n v=$n; for i in "${!v[@]}"; do
        printf '%s\\0' "$n[$i]=${v[$i]}"; done; done"""
    ran = subprocess.check_output(["bash", "-c", f"{script}\n{show}"], text=True, env={})
    arrays = read_assignments(script).arrays
    read = {
        f"{name}[{index}]={value.text}"
        for name in "ABCDE"
        for index, value in arrays.get(name, {}).items()
        if value.is_certain
    }
    assert read == set(ran.split("\0")[:-1]) != set()


@settings(derandomize=True, max_examples=500, database=None, deadline=None)
@given(st.lists(st.sampled_from([*"A=\"'`$(){}[]\\#;&|< \n\r\x0b+", "if ", "fi", "A=", "${A"])))
def test_any_text_is_read_or_refused_with_its_line(pieces):
    try:
        read_assignments("".join(pieces))
    except ValueError as error:
        assert str(error).startswith("line ")  # noqa: PT017


@pytest.mark.parametrize(
    ("modules", "load", "others"),
    [
        pytest.param("", "gpu", (), id="the package's name by default"),
        pytest.param('BUILT_MODULE_NAME="${PACKAGE_NAME}_x"', "gpu_x", (), id="no index"),
        pytest.param("BUILT_MODULE_NAME=(core gpu)", "gpu", ("core",), id="the namesake"),
        pytest.param("BUILT_MODULE_NAME=a\nDEST_MODULE_NAME[0]=b", "b", (), id="renamed"),
        pytest.param(
            "i=0\nBUILT_MODULE_NAME[$i]=a\ni=$((i+1))\nBUILT_MODULE_NAME[$i]=b\n"
            "DEST_MODULE_NAME[$i]=c\n((i++))\nBUILT_MODULE_NAME[$i]=d\nlet i++\n"
            "BUILT_MODULE_NAME[$i]=gpu",
            "gpu",
            ("a", "c", "d"),
            id="a counter",
        ),
        pytest.param(
            "PACKAGE_NAME=a-b-dkms\nBUILT_MODULE_NAME=(core a_b)",
            "a_b",
            ("core",),
            id="the namesake of a packager's name",
        ),
    ],
)
def test_the_module_to_load(modules, load, others):
    package = package_of((HEAD + modules).encode(), "", "", ())
    assert (package.load, package.others) == ((load,), others)


@pytest.mark.parametrize(
    "modules",
    [
        pytest.param("BUILT_MODULE_NAME=(a b)", id="the first may be a helper"),
        pytest.param("BUILT_MODULE_NAME[1]=b\nBUILT_MODULE_NAME[0]=a", id="in any order"),
        pytest.param("BUILT_MODULE_NAME=b\nBUILT_MODULE_NAME[1]=$(c)", id="one is computed"),
        pytest.param(
            "[ -f x ] && BUILT_MODULE_NAME[0]=gpu\nBUILT_MODULE_NAME[1]=b",
            id="the namesake may not be built",
        ),
    ],
)
def test_the_driver_is_not_guessed_among_several_modules(modules):
    conf = (HEAD + modules).encode()
    with pytest.raises(ValueError, match=r"it builds .*b.*; give --load MODULE"):
        package_of(conf, "", "", ())
    assert package_of(conf, "", "", ["b"]).load == ("b",)


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("PACKAGE_VERSION=#MODULE_VERSION#", "--package-version"),
        ('PACKAGE_VERSION="@VERSION@"', "--package-version"),
        ("PACKAGE_VERSION=$(touch ran)", "--package-version"),
        ("PACKAGE_VERSION=`touch ran`", "--package-version"),
        ("PACKAGE_VERSION=1-$kernelver", "--package-version"),
        ("[ -f x ] && PACKAGE_VERSION=2", "--package-version"),
        ("A=x\n" + "A=$A$A\n" * 80 + "PACKAGE_VERSION=$A", "--package-version"),
        ('PACKAGE_NAME="a; b"', "--package-name"),
        ("BUILT_MODULE_NAME[0]=$(touch ran)", "--load"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_flag(source, monkeypatch, line, flag):
    monkeypatch.chdir(source)
    (source / "dkms.conf").write_text(f"{CONF}{line}\n")
    result = init(source)
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"(line {len(line.splitlines()) + 3})" in result.stderr
    assert f"give {flag} " in result.stderr
    assert printed(source, flag, "x")
    assert not (source / "ran").exists()


@pytest.mark.parametrize(
    "line",
    [
        "PACKAGE_VERSION=@V@; MAKE=make",
        "export PACKAGE_NAME=nic MAKE=make",
        "PACKAGE_VERSION=$(cat VERSION |\n  head -n 1)",
    ],
)
def test_a_flag_replaces_no_line_that_holds_more_or_goes_on(line):
    with pytest.raises(ValueError, match=r"\(line 1\) must have one line to itself"):
        package_of(f"{line}\nPACKAGE_NAME=nic; # A comment.\n".encode(), "", "2", ())
    assert package_of(b"PACKAGE_NAME=nic; # A comment.\n", "", "2", ()).version == "2"


def test_a_given_package_name_is_used_in_module_names_and_written_to_the_conf(source):
    (source / "dkms.conf").write_text(f"{HEAD}PACKAGE_NAME=@N@\nBUILT_MODULE_NAME=$PACKAGE_NAME")
    *_, recipe, module = printed(source, "--package-name", "nic")
    assert module["spec"]["moduleLoader"]["container"]["modprobe"] == {"moduleName": "nic"}
    assert "PACKAGE_NAME=$DKMS_NAME" in recipe["data"]["dockerfile"]


@pytest.mark.parametrize(
    "content", [CONF.replace("\n", "\r\n"), "\ufeff" + CONF, CONF.strip()], ids=repr
)
def test_a_conf_as_an_editor_saves_it_gives_the_same_output(source, content):
    clean = init(source).stdout
    (source / "dkms.conf").write_bytes(content.encode())
    assert init(source).stdout == clean != ""


@pytest.mark.parametrize(
    ("kernel", "recipe", "base"),
    [
        ("5.10.0-33-cloud-arm64", "debian", "debian:11-slim"),
        ("6.1.0-0.deb11.21-amd64", "debian", "debian:11-slim"),
        ("6.1.0-25-amd64", "debian", "debian:12-slim"),
        ("6.12.43+deb12-rt-amd64", "debian", "debian:12-slim"),
        ("6.12.48+deb13-cloud-amd64", "debian", "debian:13-slim"),
        ("6.12.57+deb13+1-arm64-16k", "debian", "debian:13-slim"),
        ("5.15.0-1070-aws", "ubuntu", "ubuntu:22.04"),
        ("6.8.0-45-generic", "ubuntu", "ubuntu:24.04"),
        ("6.14.0-1010-nvidia-64k", "ubuntu", "ubuntu:24.04"),
        ("5.14.0-427.13.1.el9_4.x86_64", "rhel", "almalinux:9"),
        ("5.14.0-427.42.1.el9_4.0.1.aarch64+64k", "rhel", "almalinux:9"),
        ("6.1.112-122.189.amzn2023.aarch64", "amazonlinux", "amazonlinux:2023"),
        ("5.15.0-1055-intel-iotg", "ubuntu", "ubuntu:22.04"),
        ("6.8.0-1021-azure-nvidia", "ubuntu", "ubuntu:24.04"),
        *((kernel, "node", "busybox:1.37-musl") for kernel in WITHOUT_PACKAGES),
    ],
)
def test_each_kernel_gets_its_distributions_recipe(source, kernel, recipe, base):
    image = image_for(printed(source), kernel)
    assert image.build.dockerfile_config_map.name == f"gpu-{recipe}"
    assert image.build.build_args[-1].value.rpartition("/")[2] == base
    assert image.build.node_headers is (recipe == "node")


@pytest.mark.parametrize(("kernel", "distribution"), WITHOUT_PACKAGES.items())
def test_a_kernel_without_a_recipe_has_its_distribution_named(source, kernel, distribution):
    def render(*flags):
        command = ["render", "-f-", f"--kernel={kernel}"]
        return CliRunner().invoke(main, command, input=init(source, *flags).stdout)

    refused, hopeless = render("--node-headers=never"), distribution in WITHOUT_COMPILER
    assert (refused.exit_code, distribution in refused.stderr) == (1, True)
    assert ("kmm init" in refused.stderr, "\\d" in refused.stderr) == (not hopeless, False)
    assert (distribution in render().stderr) is hopeless


def test_the_nodes_headers_can_be_the_only_recipe(source):
    objects = printed(source, "--node-headers=only")
    assert [each["metadata"]["name"] for each in objects[1:]] == ["gpu-node", "gpu"]
    assert image_for(objects, "6.1.0-25-amd64").build.node_headers


def test_coming_kernels_are_prepared_and_flux_substitutes_nothing(source):
    objects = printed(source)
    assert objects[-1]["spec"]["kernelUpdates"] == {"prepare": True}
    for each in objects:
        assert each["metadata"]["annotations"] == {
            "kustomize.toolkit.fluxcd.io/substitute": "disabled"
        }


@pytest.mark.parametrize(
    "flags",
    [
        (),
        URL,
        ("--source-image", "example.com/source:1"),
        (*URL, "--conf=dkms.conf", "--package-mirror=https://example.com", "--extra-package=bc"),
    ],
)
def test_every_recipe_gets_the_arguments_that_it_declares(source, monkeypatch, flags):
    monkeypatch.chdir(source)
    objects = printed(source, *flags)
    arguments = build_arguments(
        MODULES.decode(b'{"metadata":{}}').metadata.key, image_for(objects, "6.1.0-25-amd64")
    )
    recipes = [each["data"]["dockerfile"] for each in objects if each["kind"] == "ConfigMap"]
    assert len(recipes) == 5
    for recipe in recipes:
        assert missing_arguments(recipe, arguments) == []
        declared = {line[4:] for line in recipe.splitlines() if line.startswith("ARG ")}
        assert {name for name in declared if "=" not in name} <= arguments.keys()
        assert "example.com" not in recipe
        steps = re.findall(r"^RUN (.*)", recipe.replace("\\\n", ""), re.M)
        subprocess.run(["sh", "-n"], input="\n".join(steps), text=True, check=True)


def test_render_takes_the_output_and_warns_of_what_an_edit_has_broken(source):
    def render(text):
        command = ["render", "-f-", "--kernel=6.8.0-45-generic", "--arch=arm64"]
        result = CliRunner().invoke(main, command, input=text, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result

    output = init(source).stdout
    assert "-6.8.0-45-generic-arm64\n" in render(output).stdout
    assert render(output).stderr == ""
    edited = output.replace("${KMM_ARCH}", "${ARCH}").replace("${BASE_IMAGE} AS", "${DTK_AUTO} AS")
    assert "${ARCH} is not a known variable" in render(edited).stderr
    assert "needs the build argument DTK_AUTO" in render(edited).stderr


def test_each_architecture_source_key_and_base_gets_its_own_tag(source):
    def tag(*flags, architecture="amd64"):
        return image_for(printed(source, *flags), "6.8.0-45-generic", architecture).image

    tags = [tag(), tag(architecture="arm64"), tag("--sign-key", "k"), tag(*URL)]
    tags.append(tag("--base-image", "ubuntu=example.com/ubuntu:22.04"))
    (source / "gpu.c").touch()
    (source / ".git").mkdir()
    assert tag() == tags[0]
    (source / "gpu.c").write_text("int patched;\n")
    assert len({*tags, tag()}) == 6


def test_the_source_is_packed_whole_but_no_link_is_followed_out(source, tmp_path_factory):
    secret = tmp_path_factory.mktemp("elsewhere") / "id_rsa"
    secret.write_text("private")
    (source / "key").symlink_to(secret)
    (source / "alias.c").symlink_to(source / "gpu.c")
    (source / "sub").mkdir()
    (source / "sub/configure").touch(0o700)
    tar = packed(printed(source))
    assert tar.getnames() == ["alias.c", "dkms.conf", "gpu.c", "key", "sub", "sub/configure"]
    assert tar.extractfile("alias.c").read() == b"int gpu;\n"
    assert (tar.getmember("key").size, tar.getmember("sub/configure").mode) == (0, 0o755)
    assert "cannot follow them: key" in init(source).stderr


def test_a_signed_url_reaches_the_build_through_a_secret(source):
    url = "https://example.com/gpu.tar.gz?sig=hunter2x9"
    secret, *others = printed(source, "--source-url", url, *URL[2:])
    assert "hunter2x9" not in str(others)
    assert base64.b64decode(secret["data"]["source.url"]).decode() == url
    mounted = image_for(others, "6.1.0-25-amd64").build.secrets
    assert [each.name for each in mounted] == [secret["metadata"]["name"]]


def test_a_large_source_needs_a_url_or_an_image(source):
    (source / "blob").write_bytes(random.Random(0).randbytes(1_100_000))
    result = init(source)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "give --source-url with --source-sha256, or --source-image" in result.stderr
    assert "Secret" not in [each["kind"] for each in printed(source, *URL)]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--image", "example.com/gpu:v1"), "without a tag"),
        (("--selector", "gpu"), "KEY=VALUE"),
        (("--selector", "a/b/c=d"), "spec.selector"),
        (("--name", "a" * 40), "--name"),
        (("--load", "gpu"), "builds only gpu_drv"),
        (URL[:2], "needs --source-sha256"),
        (("--source-url", "https://me:hunter2@example.com/a", *URL[2:]), "without a user"),
        (("--dra-driver", "example.com/dra:1"), "needs --dra-driver-name"),
        (("--package-mirror", "https://me:hunter2@example.com"), "without a user"),
        (("--package-mirror", "https://example.com/#;e"), "URL"),
        (("--extra-package", "a b"), "letters, digits"),
        (("--extra-package", "suse=bc"), "NAME=PACKAGE"),
        (("--node-headers=only", "--extra-package=bc"), "installs no package"),
        (("--parameter", "a=1\ninstall b"), "NAME=VALUE"),
        (("--ca-certificate", __file__), "no valid PEM certificate"),
        (("--base-image", "suse=example.com/suse"), "NAME is one of"),
    ],
)
def test_a_wrong_flag_is_named_and_nothing_is_printed(source, flags, complaint):
    result = init(source, *flags)
    assert (result.exit_code != 0, result.stdout) == (True, "")
    assert complaint in result.stderr
    assert "hunter2" not in result.stderr


def test_kubectl_applies_the_largest_output_and_a_mixed_fleet_loads_it(cluster, source):
    blob = random.Random(0).randbytes(1_000_000)
    (source / "blob").write_bytes(blob)
    flags = ("--sign-key=signing", "--dra-driver=example.com/dra:1", "--dra-driver-name=gpu.io")
    output = init(source, *flags).stdout
    assert packed(documents.parse(output.encode())).extractfile("blob").read() == blob
    keys = {"key": "stand-in", "cert": "stand-in"}
    cluster.create({"kind": "Secret", "metadata": {"name": "signing"}, "stringData": keys})
    cluster.faults.missing_image("registry.example.com/gpu:*")
    fleet = [
        ("6.8.0-45-generic", "amd64"),
        ("6.8.0-45-generic", "arm64"),
        ("6.1.0-25-amd64", "amd64"),
    ]
    nodes = [cluster.add_node(kernel=k, arch=arch, labels={"a": "b"}) for k, arch in fleet]

    kubectl = [program("kubectl"), f"--kubeconfig={cluster.plane.kubeconfig}"]
    apply = [*kubectl, "apply", "-n", cluster.namespace, "-f-"]
    subprocess.run(apply, input=output, text=True, check=True, capture_output=True)
    try:
        cluster.wait_ready()
        for node, (kernel, architecture) in zip(nodes, fleet, strict=True):
            assert node.loaded[cluster.key()].endswith(f"-{kernel}-{architecture}")
    finally:
        cluster.edit(deletionProtection=False)
