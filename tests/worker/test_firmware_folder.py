"""The node's firmware folder, shared between the distribution and several Modules."""

import itertools

import pytest

from kmm.worker.firmware import FirmwareFolder


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def listing(folder):
    return {
        str(path.relative_to(folder)): path.read_text() if path.is_file() else None
        for path in folder.rglob("*")
    }


@pytest.fixture
def host(tmp_path):
    return fill(tmp_path / "host", {"vendor/gpu.bin": "the node's", "vendor/other.bin": "other"})


def install(host, module, files, boot="boot-1"):
    folder = FirmwareFolder(host, module, boot)
    return folder, folder.install(fill(host.parent / f"{module}-{boot}", files))


def test_files_links_and_new_folders_come_and_go(host):
    (host / "empty").mkdir()
    before = listing(host)
    source = fill(host.parent / "image", {"vendor/new/a.bin": "a", "empty/b.bin": "b"})
    (source / "latest.bin").symlink_to("vendor/new/a.bin")
    folder = FirmwareFolder(host, "ns.gpu", "boot-1")
    assert folder.install(source) == []
    added = {"vendor/new/a.bin": "a", "latest.bin": "a", "empty/b.bin": "b"}
    assert listing(host).items() >= (before | added).items()
    folder.release()
    assert listing(host) == before


def test_a_link_on_the_node_is_not_written_through_and_comes_back(host):
    (host / "gpu.bin").symlink_to("vendor/other.bin")
    folder, _ = install(host, "ns.gpu", {"gpu.bin": "new"})
    assert listing(host).items() >= {"gpu.bin": "new", "vendor/other.bin": "other"}.items()
    folder.release()
    assert str((host / "gpu.bin").readlink()) == "vendor/other.bin"


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_modules_that_share_a_name_keep_a_file_and_the_last_restores_the_nodes(host, order):
    before = listing(host)
    folders = {
        name: install(host, name, {"vendor/gpu.bin": name, "new/x.bin": name})[0] for name in "abc"
    }
    for name in order:
        assert (host / "vendor/gpu.bin").read_text() in folders
        folders.pop(name).release()
    assert listing(host) == before


def test_only_different_content_is_a_clash(host):
    install(host, "ns.a", {"same.bin": "1", "differs.bin": "1"})
    _, clashes = install(host, "ns.b", {"same.bin": "1", "differs.bin": "2"})
    assert clashes == ["the firmware file differs.bin replaces that of the Module ns.a"]


def test_the_nodes_file_comes_back_after_a_reboot_too(host):
    before = listing(host)
    install(host, "ns.gpu", {"vendor/gpu.bin": "v1", "only-v1.bin": "v1"})
    folder, _ = install(host, "ns.gpu", {"vendor/gpu.bin": "v2"}, boot="boot-2")
    assert not (host / "only-v1.bin").exists()
    folder.release()
    assert listing(host) == before


def test_what_a_module_left_without_an_unload_goes_with_any_load_of_a_later_boot(host):
    install(host, "ns.never-unloaded", {"vendor/gpu.bin": "ours"})
    install(host, "ns.nic", {"nic.bin": "nic"}, boot="boot-2")
    assert (host / "vendor/gpu.bin").read_text() == "the node's"


def test_a_file_that_the_package_manager_has_replaced_stays(host):
    folder, _ = install(host, "ns.gpu", {"vendor/gpu.bin": "ours"})
    fill(host, {"update": "the node's newer one"})
    (host / "update").replace(host / "vendor/gpu.bin")
    folder.release()
    assert (host / "vendor/gpu.bin").read_text() == "the node's newer one"


def test_an_unload_without_a_record_spares_the_files_of_the_node_and_of_another_module(host):
    install(host, "ns.new", {"shared.bin": "old"})
    old_files = {"shared.bin": "old", "own.bin": "old", "vendor/gpu.bin": "old"}
    fill(host, {"own.bin": "old"})
    folder = FirmwareFolder(host, "ns.old", "boot-1")
    folder.adopt(fill(host.parent / "old", old_files))
    folder.release()
    assert listing(host).keys() & old_files.keys() == {"shared.bin", "vendor/gpu.bin"}
