import pytest

from kmm.api.loader import Modprobe
from kmm.api.nmc import Entry, ModuleConfig
from kmm.api.worker_report import MAX_BYTES, Fault, Finding, WorkerReport


def entry(parameters):
    modprobe = Modprobe("gpu", parameters, firmware_path="/firmware")
    config = ModuleConfig("6.8.0", "example.org/gpu:1", False, modprobe)
    return Entry("gpu", "drivers", "", config, version="1", revision="abc")


def test_a_report_that_fits_arrives_whole():
    report = WorkerReport(True, entry(("a=1",)), "careful")
    assert WorkerReport.decode(report.encode().decode()) == report


def test_a_report_that_is_too_long_still_names_the_build():
    message = WorkerReport(True, entry(("a=" + "1" * 100,) * 256), "é" * 9000).encode()
    assert len(message) <= MAX_BYTES
    earlier = WorkerReport.decode(message.decode()).earlier
    assert earlier.config.container_image == "example.org/gpu:1"
    assert (earlier.version, earlier.revision) == ("1", "abc")
    assert earlier.config.modprobe == Modprobe(firmware_path="/firmware")


@pytest.mark.parametrize("message", ["", "done", "[]", '{"recorded": 3}'])
def test_any_other_message_reports_nothing(message):
    assert WorkerReport.decode(message) == WorkerReport()


@pytest.mark.parametrize("character", ["a", "é", "\x01"])
def test_long_findings_are_cut_and_those_of_the_image_are_kept(character):
    text = character * 9000
    findings = (*[Finding(Fault.NODE, text)] * 50, Finding(Fault.IMAGE, text))
    message = WorkerReport(warning=text, findings=findings, oops=text).encode()
    assert len(message) <= MAX_BYTES
    report = WorkerReport.decode(message.decode())
    assert [each.fault for each in report.findings[:2]] == [Fault.IMAGE, Fault.NODE]
    assert report.oops.startswith(character * 100)
