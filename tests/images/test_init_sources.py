"""`kmm init` on the traits of real DKMS sources, and for builds without the internet."""

import base64
import subprocess

import pytest

from tests.images.test_init import CONF, URL, image_for, init, packed, printed
from tests.rules.values import table

DEBIAN, RHEL = "6.1.0-25-amd64", "5.14.0-427.13.1.el9_4.x86_64"


@pytest.fixture
def tree(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def refusal(source, *flags):
    result = init(source, *flags)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def arguments(objects, kernel=DEBIAN):
    return {each.name: each.value for each in image_for(objects, kernel).build.build_args}


@pytest.mark.parametrize("conf", ["conf/dkms.conf", "debian/gpu.dkms", "dkms.conf.in"])
def test_a_conf_that_is_not_beside_the_source_is_packed_with_it(tree, conf):
    source = tree({conf: CONF, "src/gpu.c": ""})
    assert f"add --conf {source / conf}" in refusal(source)
    tar = packed(printed(source, f"--conf={source / conf}"))
    assert {"dkms.conf", "src/gpu.c"} <= set(tar.getnames())
    assert tar.extractfile("dkms.conf").read().decode() == CONF


@pytest.mark.parametrize("beside_it", ["conf/configure.sh", "conf/probe.c"])
def test_the_confs_folder_alone_is_refused_with_the_flags_that_work(tree, beside_it):
    conf = CONF + "BUILT_MODULE_LOCATION=src\n"
    source = tree({"conf/dkms.conf": conf, beside_it: "", "src/gpu.c": ""})
    assert f"--dkms {source} --conf {source}/conf/dkms.conf" in refusal(source / "conf")
    (source / "filled-in").write_text(conf)
    assert "the source is not in" in refusal(source / "conf", f"--conf={source}/filled-in")
    assert printed(source / "conf", f"--conf={source}/conf/dkms.conf")


def test_a_source_that_is_fetched_gets_the_given_conf_and_a_tag_for_it(tree):
    source = tree({"dkms.conf": CONF, "other.conf": CONF + "STRIP=no\n"})
    own, given = printed(source, *URL), printed(source, *URL, f"--conf={source}/other.conf")
    assert base64.b64decode(arguments(given)["DKMS_CONF_BASE64"]).decode() == CONF + "STRIP=no\n"
    assert image_for(own, DEBIAN).image != image_for(given, DEBIAN).image


REFUSED = {
    "autoconf's placeholders": (
        'MAKE="make V=@RELEASE@"\n@MODULE_LIST@',
        "@RELEASE@ (line 4), @MODULE_LIST@ (line 5)",
    ),
    "NVIDIA's": ('MAKE="make -j__JOBS X=__EXCLUDE"\n__DKMS_MODULES', "__DKMS_MODULES (line 5)"),
    "one in a value": ("MAKE=\"make X='__EXCLUDE_MODULES'\"", "__EXCLUDE_MODULES (line 4)"),
    "one joined to a flag": ('MAKE="make -j__JOBS"', "__JOBS (line 4)"),
    "Debian's": ('MAKE="make \\\n M=gpu/#MODULE_VERSION#"', "#MODULE_VERSION# (line 5)"),
    "one that reads as a comment": ("#MODULES#", "#MODULES# (line 4)"),
    "Jinja's": ('MAKE="make V={{ version }}"', "{{ version }} (line 4)"),
    "another package": (
        "BUILD_DEPENDS=(core)",
        "BUILD_DEPENDS (line 4) needs the DKMS package core",
    ),
    "a file's name": ("DEST_MODULE_NAME=gpu.ko", "DEST_MODULE_NAME (line 4) ends in .ko"),
}


@pytest.mark.parametrize(("lines", "named"), table(REFUSED))
def test_what_stops_every_build_is_refused(tree, lines, named):
    assert named in refusal(tree({"dkms.conf": CONF + lines, "gpu.c": ""}), "--package-version=2")


WARNED = {
    "BUILD_EXCLUSIVE_KERNEL='^6'": "fails for a kernel whose name does not match ^6",
    "BUILD_EXCLUSIVE_KERNEL_MIN=5.4": "fails for a kernel before 5.4",
    "BUILD_EXCLUSIVE_KERNEL_MAX=6.1": "fails for a kernel after 6.1",
    "OBSOLETE_BY=6.1": "fails for a kernel after 6.1",
    "BUILD_EXCLUSIVE_ARCH=x86_64": "fails for an architecture that does not match x86_64",
    "BUILD_EXCLUSIVE_CONFIG='CONFIG_A !CONFIG_B'": "does not meet CONFIG_A !CONFIG_B",
    "[ -f x ] && BUILD_DEPENDS=core": "needs the DKMS package core",
    "POST_INSTALL=firmware.sh": "POST_INSTALL (line 4) is not run",
    "POST_BUILD=copy.sh": "only the kernel modules reach the nodes",
    "REMAKE_INITRD=yes": "REMAKE_INITRD (line 4) is dropped",
    "MODULES_CONF[0]='options gpu a=1'": "--parameter",
    "PATCH[0]=fix.patch": "the source has no patches/fix.patch",
    "PRE_BUILD='gpu.c --now'": "DKMS skips gpu.c",
    "MAKE='cmake . && make'": "runs cmake; add it with --extra-package",
    'MAKE="make KVER=$(uname -r)"': "line 4 asks `uname -r`",
    ". ./more.conf": "has not been checked",
}


@pytest.mark.parametrize(("line", "named"), WARNED.items())
def test_what_limits_a_build_or_is_dropped_is_named(tree, line, named):
    result = init(tree({"dkms.conf": CONF + line, "gpu.c": ""}))
    assert (result.exit_code, named in result.stderr) == (0, True)


def test_an_ordinary_conf_gets_no_warning(tree):
    lines = """# Filled in from @VERSION@.
        __ALL=(a b); AUTOINSTALL=yes; REMAKE_INITRD=no; CLEAN="make clean"; PATCH[0]=fix.patch
        MAKE="make CFLAGS='-D__FAST -D __KERNEL__' ${__ALL[@]} ${kernelver##V} M=$dkms_tree/git/x"
        PRE_BUILD="configure $kernelver"; X=$(sed 's/@V@/1/' a.in)"""
    source = tree(
        {"dkms.conf": CONF + lines, "gpu.c": "", "patches/fix.patch": "", "configure": ""}
    )
    (source / "configure").chmod(0o755)
    result = init(source)
    assert (result.exit_code, result.stderr) == (0, "")


def test_a_parameter_may_name_its_module(tree):
    source = tree({"dkms.conf": CONF + "BUILT_MODULE_NAME[1]=gpu-core", "gpu.c": ""})
    flags = ("--load=gpu_drv", "--parameter=gpu_core.a=1.5", "--parameter=b=x.y")
    modprobe = printed(source, *flags)[-1]["spec"]["moduleLoader"]["container"]["modprobe"]
    assert modprobe["parameters"] == ["gpu_core.a=1.5", "b=x.y"]
    assert init(source, *flags).stderr == ""
    assert "builds no gpu_cor;" in init(source, flags[0], "--parameter=gpu_cor.a=1").stderr


def test_packages_go_to_their_distributions_and_only_they_change_the_tag(tree):
    source = tree({"dkms.conf": CONF, "gpu.c": ""})
    extra = printed(source, "--extra-package=bc", "--extra-package=rhel=python3-devel")
    mirrored = printed(source, "--package-mirror=https://example.com:8443/linux/")
    assert arguments(extra)["EXTRA_PACKAGES"] == "bc"
    assert arguments(extra, RHEL)["EXTRA_PACKAGES"] == "bc python3-devel"
    assert arguments(mirrored, RHEL)["PACKAGE_MIRROR"] == "https://example.com:8443/linux"
    tags = [image_for(each, DEBIAN).image for each in (printed(source), mirrored, extra)]
    assert tags[0] == tags[1] != tags[2]


def test_a_source_keeps_the_tag_that_it_had_in_the_last_release(tree):
    image = image_for(printed(tree({"dkms.conf": CONF, "gpu.c": ""})), DEBIAN).image
    assert image == f"registry.example.com/gpu:1.2-57416b35-{DEBIAN}-amd64"


def test_only_the_certificates_of_a_ca_file_are_printed(tree, tmp_path_factory):
    source, file = tree({"dkms.conf": CONF, "gpu.c": ""}), tmp_path_factory.mktemp("ca") / "ca.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=ca -keyout -"
    both = subprocess.run(request.split(), capture_output=True, text=True, check=True).stdout
    file.write_bytes(("\ufeff" + both.replace("\n", "\r\n")).encode())
    objects = printed(source, f"--ca-certificate={file}")
    [stored] = (each["data"] for each in objects if each["metadata"]["name"] == "gpu-ca")
    assert stored == {"ca.crt": both[both.index("-----BEGIN CERTIFICATE") :]}
    assert "PRIVATE KEY" in both
    assert image_for(objects, DEBIAN).registry_tls.ca_config_map.name == "gpu-ca"
